//! Requests to a registry or a token server: redirects, bounds, and what each failure means.

use std::path::PathBuf;
use std::time::Duration;

use reqwest::header::LOCATION;
use reqwest::redirect::Policy;
use reqwest::{Certificate, Client, RequestBuilder, Response, Url};
use tokio::time::timeout;

use super::guard::{Guard, Pins};
use super::retry::{Failure, retry_after};
use crate::Error;
use crate::error::{At, printable};
use crate::oci::names::authority;

/// This limits the wait for a connection, a reply, a whole document, or more of a blob.
const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 10;
const MAX_ERROR_BYTES: u64 = 64 << 10;

pub(super) fn client(ca_files: &[PathBuf], pins: &Pins) -> Result<Client, Error> {
    let failed = |error: reqwest::Error| Error::Image(format!("setting up TLS: {}", root_cause(&error)));
    let mut builder = Client::builder()
        .dns_resolver(pins.clone())
        .redirect(Policy::none())
        .connect_timeout(TIMEOUT)
        .read_timeout(TIMEOUT)
        .user_agent(concat!("airlock/", env!("CARGO_PKG_VERSION")));
    for path in ca_files {
        let roots = Certificate::from_pem_bundle(&std::fs::read(path).at(path)?).map_err(failed)?;
        builder = builder.tls_certs_merge(roots);
    }
    builder.build().map_err(failed)
}

/// A server that a pull talks to.
#[derive(Clone)]
pub(super) struct Peer {
    pub client: Client,
    /// Messages call the server by this.
    pub name: String,
    /// A pull that may use this host has none.
    pub guard: Option<Guard>,
}

impl Peer {
    /// Follows redirects. `request` makes each hop's request anew, so a credential goes only where it puts one.
    pub(super) async fn send(
        &self,
        mut url: Url,
        request: impl Fn(Url) -> RequestBuilder,
    ) -> Result<Response, Failure> {
        let name = &self.name;
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send_once(&url, &request).await?.map_err(|error| self.failed(error))?;
            let location = response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
            let Some(location) = location else { return Ok(response) };
            let next = url.join(&String::from_utf8_lossy(location.as_bytes()));
            url = next.map_err(|_| Failure::Refused(format!("{name} redirects to what is not a URL")))?;
        }
        Err(Failure::Refused(format!("{name} redirects more than {MAX_REDIRECTS} times")))
    }

    /// Every request passes here. The outer error is the guard's.
    async fn send_once(
        &self,
        url: &Url,
        request: impl Fn(Url) -> RequestBuilder,
    ) -> Result<reqwest::Result<Response>, Failure> {
        let Some(guard) = &self.guard else { return Ok(request(url.clone()).send().await) };
        guard.admit(url).await.map_err(|kind| {
            Failure::Refused(format!(
                "{} leads to {kind}, which can't be used; the operator can add {} to registry.open_to_keys",
                self.name,
                printable(authority(url))
            ))
        })?;
        Ok(request(url.clone()).send().await.inspect_err(|_| guard.note_failure(url)))
    }

    /// A server with a bad certificate does speak TLS.
    pub(super) async fn speaks_tls(&self, url: Url) -> Result<bool, Failure> {
        match self.send_once(&url, |url| self.client.get(url)).await? {
            Ok(_) => Ok(true),
            Err(error) if error.is_connect() && !error.is_timeout() && !is_about_certificate(&error) => {
                Ok(false)
            }
            Err(error) => Err(self.failed(error)),
        }
    }

    /// Returns the body. One that is over `max_bytes` is cut soon after.
    pub(super) async fn read(&self, mut response: Response, max_bytes: u64) -> Result<Vec<u8>, Failure> {
        let read = async {
            let mut body = Vec::new();
            while body.len() as u64 <= max_bytes
                && let Some(chunk) = response.chunk().await.map_err(|error| self.failed(error))?
            {
                body.extend_from_slice(&chunk);
            }
            Ok(body)
        };
        timeout(TIMEOUT, read).await.map_err(|_| self.timed_out())?
    }

    /// Describes a status that says nothing of the login or the image.
    pub(super) async fn unexpected(&self, response: Response) -> Failure {
        let status = response.status();
        let retry_after = retry_after(response.headers());
        let body = self.read(response, MAX_ERROR_BYTES).await.unwrap_or_default();
        let body: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let detail = body["errors"][0]["message"].as_str().map(|text| format!(" ({})", printable(text)));
        let why = format!("{} answered {status}{}", self.name, detail.unwrap_or_default());
        match status.as_u16() {
            408 | 429 | 500..600 => Failure::Busy { why, retry_after },
            _ => Failure::Refused(why),
        }
    }

    pub(super) fn timed_out(&self) -> Failure {
        Failure::Unreachable(format!("{} did not answer", self.name))
    }

    /// The URL is left out, since a redirect's may hold a signature.
    fn failed(&self, error: reqwest::Error) -> Failure {
        let error = error.without_url();
        let why = format!("{} can't be reached: {}", self.name, root_cause(&error));
        if is_about_certificate(&error) {
            Failure::Refused(format!("{why}; to trust a private CA, add it to the registry's ca_files"))
        } else if error.is_builder() {
            Failure::Refused(why)
        } else if error.is_timeout() {
            self.timed_out()
        } else {
            Failure::Unreachable(why)
        }
    }
}

/// Returns the URL's scheme, host and port. A credential belongs to one origin.
pub(super) fn origin(url: &Url) -> String {
    url.origin().ascii_serialization()
}

fn is_about_certificate(error: &reqwest::Error) -> bool {
    root_cause(error).contains("certificate")
}

/// Only the innermost error says what happened.
fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let deepest = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    printable(deepest.to_string())
}
