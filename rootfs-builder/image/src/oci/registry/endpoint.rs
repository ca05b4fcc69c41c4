//! One host that serves an image: its registry, or a mirror. It answers the host's challenges.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use oci_client::{Reference, manifest as media};
use reqwest::header::{ACCEPT, AUTHORIZATION, HeaderName, RANGE};
use reqwest::{Client, Method, Response, StatusCode, Url};
use tokio::sync::Mutex;

use super::credentials::{Credential, Login, Logins};
use super::guard::{Guard, Pins};
use super::http::{Peer, origin};
use super::retry::Failure;
use super::token::Challenge;
use crate::digest::Digest;
use crate::limits;
use crate::oci::documents;
use crate::oci::names::{authority, is_listed, is_loopback};
use crate::oci::settings::{Mirror, RegistrySettings, refuse_loopback};
use crate::oci::sources::Sources;

const MANIFEST_TYPES: [&str; 4] = [
    media::OCI_IMAGE_INDEX_MEDIA_TYPE,
    media::OCI_IMAGE_MEDIA_TYPE,
    media::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    media::IMAGE_MANIFEST_MEDIA_TYPE,
];

pub(super) struct Endpoint {
    pub peer: Peer,
    host: String,
    repository: String,
    /// A mirror is told which registry the image is from, as containerd tells it.
    mirrored: Option<String>,
    /// This is `None` until a host that may use plain HTTP has answered.
    scheme: Cell<Option<&'static str>>,
    plain_http: Vec<String>,
    logins: Logins,
    /// The `Authorization` header for each origin that has asked for one.
    authorizations: RefCell<HashMap<String, String>>,
    /// Downloads that find the token expired at the same time share one renewal.
    renewal: Mutex<()>,
    /// The user sees this if access is refused.
    advice: RefCell<String>,
    /// This holds the time that the last `Retry-After` named, and what came with it.
    busy_until: RefCell<Option<(Instant, String)>>,
}

impl Endpoint {
    pub(super) fn new(
        client: &Client,
        pins: &Pins,
        image: &Reference,
        mirror: Option<&Mirror>,
        sources: &Sources,
        settings: &RegistrySettings,
    ) -> Self {
        let host = mirror.map_or(image.resolve_registry(), |mirror| &mirror.host);
        let prefix = mirror.map_or("", |mirror| &mirror.prefix);
        let name = match mirror {
            Some(_) => format!("the mirror {host}/{prefix}").trim_end_matches('/').into(),
            None => "the registry".into(),
        };
        let may_be_plain = is_loopback(host) || is_listed(&sources.plain_http, host);
        let guard = (!sources.this_host).then(|| Guard {
            pins: pins.clone(),
            policy: settings.address_policy.unwrap_or(refuse_loopback),
            // The operator chose the mirror, whoever chose the image.
            open: settings.open.iter().chain(mirror.map(|mirror| &mirror.host)).cloned().collect(),
        });
        Self {
            peer: Peer { client: client.clone(), name, guard },
            host: host.into(),
            repository: format!("{prefix}{}", image.repository()),
            mirrored: mirror.map(|_| image.registry().into()),
            scheme: Cell::new(mirror.and_then(|mirror| mirror.scheme).or((!may_be_plain).then_some("https"))),
            plain_http: sources.plain_http.clone(),
            logins: Logins {
                own: sources.docker_config.clone(),
                shared: settings.shared_config_for(host).map(Into::into),
            },
            authorizations: RefCell::default(),
            renewal: Mutex::new(()),
            advice: RefCell::new(Login::none().advice),
            busy_until: RefCell::default(),
        }
    }

    pub(super) fn is_mirror(&self) -> bool {
        self.mirrored.is_some()
    }

    /// Awaits `request`, unless the host has asked to be left alone until later.
    pub(super) async fn unless_busy<T>(
        &self,
        request: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        if let Some((until, why)) = self.busy_until.borrow().clone()
            && let Some(left) = until.checked_duration_since(Instant::now())
        {
            return Err(Failure::Busy { why, retry_after: Some(Duration::from_secs(left.as_secs() + 1)) });
        }
        request.await.inspect_err(|failure| {
            if let Failure::Busy { why, retry_after: Some(wait) } = failure {
                self.busy_until.replace(Some((Instant::now() + *wait, why.clone())));
            }
        })
    }

    /// Asks with `HEAD`, which registries don't count as a pull. Returns `None` if that doesn't tell.
    pub(super) async fn digest_of(&self, tag: &str) -> Result<Option<Digest>, Failure> {
        let accept = (ACCEPT, MANIFEST_TYPES.join(", "));
        let response = self.request(Method::HEAD, &format!("manifests/{tag}"), Some(accept)).await?;
        if matches!(response.status().as_u16(), 400 | 405 | 501) {
            return Ok(None);
        }
        let response = self.check(response).await?;
        let digest = response.headers().get("docker-content-digest").and_then(|value| value.to_str().ok());
        Ok(digest.and_then(|text| text.to_owned().try_into().ok()))
    }

    pub(super) async fn manifest(&self, tag_or_digest: &str) -> Result<Vec<u8>, Failure> {
        let accept = (ACCEPT, MANIFEST_TYPES.join(", "));
        let response = self.request(Method::GET, &format!("manifests/{tag_or_digest}"), Some(accept)).await?;
        let json = self.peer.read(self.check(response).await?, limits::DOCUMENT.max).await?;
        // A mirror's address may lead to a web page, and the next endpoint to the image.
        let parsed = documents::parse::<documents::Manifest>(&json);
        parsed.map(|_| json).map_err(|error| Failure::Refused(format!("from {}: {error}", self.peer.name)))
    }

    pub(super) async fn blob(&self, digest: &Digest, offset: u64) -> Result<Response, Failure> {
        let range = (offset > 0).then(|| (RANGE, format!("bytes={offset}-")));
        self.check(self.request(Method::GET, &format!("blobs/{digest}"), range).await?).await
    }

    pub(super) fn mismatch(&self, digest: &Digest) -> Failure {
        Failure::Refused(format!("from {}: {}", self.peer.name, documents::mismatch(digest)))
    }

    async fn check(&self, response: Response) -> Result<Response, Failure> {
        match response.status().as_u16() {
            200..300 => Ok(response),
            401 | 403 => {
                Err(Failure::Refused(format!("{} refused access: {}", self.peer.name, self.advice.borrow())))
            }
            404 => {
                Err(Failure::Refused(format!("{} has no such image; check its name and tag", self.peer.name)))
            }
            _ => Err(self.peer.unexpected(response).await),
        }
    }

    /// Sends a request, and sends it again if it meets a challenge, as it does once a token has expired.
    async fn request(
        &self,
        method: Method,
        path: &str,
        header: Option<(HeaderName, String)>,
    ) -> Result<Response, Failure> {
        let scheme = match self.scheme.get() {
            Some(scheme) => scheme,
            None if self.peer.speaks_tls(self.url("https", "")?).await? => "https",
            None => "http",
        };
        let mut url = self.url(scheme, &format!("{}/{path}", self.repository))?;
        if let Some(registry) = &self.mirrored {
            url.query_pairs_mut().append_pair("ns", registry);
        }
        let request = |url: Url| {
            let authorization = self.authorizations.borrow().get(&origin(&url)).cloned();
            let headers = header.clone().into_iter().chain(authorization.map(|value| (AUTHORIZATION, value)));
            let request = self.peer.client.request(method.clone(), url);
            headers.fold(request, |request, (name, value)| request.header(name, value))
        };
        let base = self.url(scheme, "")?;
        let mut is_fresh = false;
        loop {
            let sent = self.authorizations.borrow().clone();
            let response = self.peer.send(url.clone(), &request).await?;
            self.scheme.set(Some(scheme));
            let status = response.status().as_u16();
            if is_fresh || !(status == 401 || (matches!(status, 403 | 404 | 429) && sent.is_empty())) {
                return Ok(response);
            }
            let _renewing = self.renewal.lock().await;
            if *self.authorizations.borrow() != sent {
                continue;
            }
            is_fresh = match status {
                401 => self.authorize(&base, &response).await?,
                429 if self.logins.find(&self.host).await?.credential.is_none() => false,
                _ => match self.authorize_at_base(&base).await {
                    Err(Failure::Refused(_)) => false,
                    // The first reply says how long to wait.
                    Err(Failure::Busy { .. }) if status == 429 => false,
                    outcome => outcome?,
                },
            };
            if !is_fresh {
                return Ok(response);
            }
        }
    }

    /// Some registries hide their images from strangers, or ration them, and challenge only at their base URL.
    async fn authorize_at_base(&self, base: &Url) -> Result<bool, Failure> {
        let response = self.peer.send(base.clone(), |url| self.peer.client.get(url)).await?;
        Ok(response.status() == StatusCode::UNAUTHORIZED && self.authorize(base, &response).await?)
    }

    fn url(&self, scheme: &str, path: &str) -> Result<Url, Failure> {
        let url = Url::parse(&format!("{scheme}://{}/v2/{path}", self.host));
        url.map_err(|error| Failure::Refused(format!("{} has a bad address: {error}", self.peer.name)))
    }

    /// Answers the challenge in `response`. Returns whether there is a new header to try.
    async fn authorize(&self, base: &Url, response: &Response) -> Result<bool, Failure> {
        let challenger = origin(response.url());
        let Some(challenge) = Challenge::find(response.headers()) else { return Ok(false) };
        // The login is read anew, since a helper's may have expired too.
        let login = match challenger == origin(base) {
            true => self.logins.find(&self.host).await?,
            false => Login::anonymous(format!("it redirects to {challenger}, which gets no login")),
        };
        let Some(authorization) = self.answer(base, challenge, login).await? else { return Ok(false) };
        self.authorizations.borrow_mut().insert(challenger, authorization);
        Ok(true)
    }

    /// Returns the `Authorization` header that the login earns.
    async fn answer(
        &self,
        base: &Url,
        challenge: Challenge,
        login: Login,
    ) -> Result<Option<String>, Failure> {
        self.advice.replace(login.advice);
        let (server, mut credential) = match (challenge, login.credential) {
            (_, Some(Credential::RegistryToken(token))) => return Ok(Some(format!("Bearer {token}"))),
            (Challenge::Basic, Some(Credential::Password { user, password })) => {
                return Ok(Some(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))));
            }
            (Challenge::Basic, _) => return Ok(None),
            (Challenge::Bearer(server), credential) => (server, credential),
        };
        if credential.is_some() && !may_have_login(&server.realm, base, &self.plain_http) {
            credential = None;
            let host = authority(&server.realm);
            self.advice.replace(format!(
                "its token server uses plain HTTP, so it got no login; to allow that, add {host} to registry.plain_http"
            ));
        }
        let peer = Peer { name: format!("the token server of {}", self.peer.name), ..self.peer.clone() };
        let token = server.token(&peer, &self.repository, credential.as_ref()).await?;
        Ok(token.map(|token| format!("Bearer {token}")))
    }
}

/// A login goes in clear only to a host that already gets the pull in clear, or that the operator has listed.
fn may_have_login(realm: &Url, base: &Url, plain_http: &[String]) -> bool {
    let is_same_host =
        realm.host_str() == base.host_str() || [realm, base].iter().all(|url| is_loopback(&authority(url)));
    realm.scheme() == "https"
        || (base.scheme() == "http" && is_same_host)
        || is_listed(plain_http, &authority(realm))
}

#[test]
fn a_token_server_gets_no_login_in_clear_unless_the_operator_allowed_it() {
    let may = |realm: &str, base: &str| {
        may_have_login(&realm.parse().unwrap(), &base.parse().unwrap(), &["listed.example.com:81".into()])
    };
    assert!(may("https://auth.example.com", "https://example.com"));
    assert!(
        may("http://example.com:81", "http://example.com") && may("http://localhost", "http://127.0.0.1")
    );
    assert!(may("http://listed.example.com:81", "https://example.com"));
    assert!(
        !may("http://example.com", "https://example.com") && !may("http://localhost", "https://localhost")
    );
    assert!(
        !may("http://auth.example.com", "http://example.com")
            && !may("http://example.com", "http://localhost")
    );
    assert!(!may("http://listed.example.com", "https://example.com"));
}
