//! Starts one download from an index, to learn which other hosts serve its files.
//!
//! The requests obey the operator's settings as a guest's do. Only an index that is itself private may lead to
//! another private address, and only to one that the operator has opened.

use airlock_common::error::{Context, Result, error};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Incoming;
use hyper::header::{ACCEPT, HOST, LOCATION, USER_AGENT};
use hyper::{Request, Response};
use reqwest::Url;
use serde_json::Value;

use super::tools::{Index, Kind};
use crate::dial;
use crate::http_client::{self, Protocol};
use crate::policy::rule::{Rule, host_name};
use crate::policy::{Destination, Policy, Target};
use crate::settings::Settings;
use crate::share::Share;

const MAX_REDIRECTS: usize = 5;
const MAX_PAGE_BYTES: usize = 4 << 20;

pub struct Probe<'a> {
    settings: &'a Settings,
    served_ports: &'a [u16],
    /// This is set by the first request to each index.
    is_index_public: Option<bool>,
    /// A guest's download would go to each of these, whether or not it answered now.
    pub visited: Vec<Destination>,
}

/// Returns `None` unless the URL is for HTTP, and names one host that a guest could dial.
pub fn destination(url: &Url) -> Option<Destination> {
    let host = url.host_str().filter(|_| ["http", "https"].contains(&url.scheme()))?;
    let target = host.parse().ok().map(Target::Address).or_else(|| host_name(host).map(Target::Name))?;
    Some(Destination { target, port: url.port_or_known_default().filter(|&port| port != 0)? })
}

fn below(base: &Url, path: &str) -> Result<Url> {
    Url::parse(&format!("{}/{path}", base.as_str().trim_end_matches('/'))).context("making a URL")
}

impl<'a> Probe<'a> {
    pub fn new(settings: &'a Settings, served_ports: &'a [u16]) -> Self {
        Self { settings, served_ports, is_index_public: None, visited: Vec::new() }
    }

    /// Each package here is small, and so common that any mirror has it.
    pub async fn follow_a_download(&mut self, Index { url, kind }: &Index) -> Result<()> {
        self.is_index_public = None;
        let (base, link) = match kind {
            // Apt finds its files under the index, and a git index would have to be cloned.
            Kind::Apt | Kind::Git => return Ok(()),
            Kind::Pip => self.page(below(url, "pip/")?, "text/html", last_file_link).await?,
            Kind::Npm => self.page(below(url, "ms")?, "application/json", last_tarball).await?,
            Kind::Sparse => self.page(below(url, "config.json")?, "application/json", crate_link).await?,
        };
        let link = link.and_then(|link: String| base.join(&link).ok());
        self.get(link.ok_or_else(|| error!(NotFound, "it lists no file"))?, "*/*").await.map(drop)
    }

    /// Returns where the page was in the end, and the link that `find` takes from it.
    async fn page(
        &mut self,
        url: Url,
        accept: &str,
        find: fn(&str) -> Option<String>,
    ) -> Result<(Url, Option<String>)> {
        let (url, response) = self.get(url, accept).await?;
        let body = Limited::new(response.into_body(), MAX_PAGE_BYTES).collect().await;
        let body = body.map_err(|cause| error!(Unavailable, "reading its page: {cause}"))?.to_bytes();
        Ok((url, find(&String::from_utf8_lossy(&body))))
    }

    async fn get(&mut self, mut url: Url, accept: &str) -> Result<(Url, Response<Incoming>)> {
        for _ in 0..=MAX_REDIRECTS {
            let response = self.request(&url, accept).await?;
            let location = response.headers().get(LOCATION).and_then(|to| url.join(to.to_str().ok()?).ok());
            match (response.status(), location) {
                (status, Some(location)) if status.is_redirection() => url = location,
                (status, _) if status.is_success() => return Ok((url, response)),
                (status, _) => return Err(error!(Unavailable, "the answer was {status}")),
            }
        }
        Err(error!(Unavailable, "there were over {MAX_REDIRECTS} redirects"))
    }

    async fn request(&mut self, url: &Url, accept: &str) -> Result<Response<Incoming>> {
        let to = destination(url).ok_or_else(|| error!(Invalid, "a link is not to a host's HTTP server"))?;
        let policy_of = |rule: &str| {
            let limits = self.settings.limits.clone();
            Rule::parse(rule, &[]).map(|rule| Policy { allow: vec![rule], limits, ..Policy::default() })
        };
        let public = policy_of("*:*")?;
        let policy =
            if self.is_index_public == Some(true) { public.clone() } else { policy_of(&to.to_string())? };
        policy.check_connection(&to, None).context(&to)?;
        let resolved = dial::resolve(self.settings, &to.target).await?;
        let addresses: Vec<_> = resolved.into_iter().map(dial::classify).collect();
        let asked = crate::policy::Request { method: "GET".into(), path: url.path().into(), over_tls: true };
        for &address in &addresses {
            policy.check_request(&to, address, &asked).context(&to)?;
            if self.served_ports.contains(&to.port) && address.is_local() {
                return Err(error!(Refused, "{to} leads to the supervisor itself"));
            }
        }
        let is_public = addresses.iter().any(|&address| public.check_connection(&to, Some(address)).is_ok());
        self.is_index_public.get_or_insert(is_public);
        if !addresses.is_empty() {
            self.visited.push(to.clone());
        }
        let protocol = Protocol { is_http2: false, over_tls: url.scheme() == "https" };
        let sender = http_client::open(self.settings, &to, addresses, protocol, &Share::default()).await?;
        let target = url.query().map_or_else(|| url.path().into(), |query| format!("{}?{query}", url.path()));
        let host = if url.port().is_some() { to.to_string() } else { to.target.to_string() };
        let request =
            Request::get(target).header(HOST, host).header(ACCEPT, accept).header(USER_AGENT, "airlock");
        let body = Empty::<Bytes>::new().map_err(|never| match never {}).boxed();
        let request = request.body(body).context("making a request")?;
        sender.send(request).await.context(&to)
    }
}

/// Reads a page of PEP 503's simple API.
fn last_file_link(page: &str) -> Option<String> {
    let links = page.split("href=").skip(1).filter_map(|rest| rest.split(['"', '\'']).nth(1));
    links
        .filter(|link| link.contains(".whl") || link.contains(".tar.gz"))
        .last()
        .map(|link| link.replace("&amp;", "&"))
}

fn last_tarball(page: &str) -> Option<String> {
    let package: Value = serde_json::from_str(page).ok()?;
    let mut versions = package["versions"].as_object()?.values();
    Some(versions.next_back()?["dist"]["tarball"].as_str()?.into())
}

/// Fills in the `dl` template of a cargo registry.
fn crate_link(page: &str) -> Option<String> {
    let config: Value = serde_json::from_str(page).ok()?;
    let template = config["dl"].as_str()?;
    if !template.contains('{') {
        return Some(format!("{template}/cfg-if/1.0.0/download"));
    }
    let markers =
        [("{crate}", "cfg-if"), ("{version}", "1.0.0"), ("{prefix}", "cf/g-"), ("{lowerprefix}", "cf/g-")];
    Some(markers.iter().fold(template.into(), |link: String, (marker, text)| link.replace(marker, text)))
}

#[test]
fn a_link_gives_one_host_and_never_a_pattern() {
    let rule = |url: &str| destination(&url.parse().ok()?).map(|to| to.to_string());
    assert_eq!(rule("https://user:hush@Files.test/a").unwrap(), "files.test:443");
    for url in
        ["https://*/a", "https://*.test/", "ftp://a.test/", "file:///a", "http://[::1]/", "http://a.test:0/"]
    {
        assert_eq!(rule(url), None, "{url}");
    }
}
