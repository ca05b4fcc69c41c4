//! A GET that the host makes for a build, which is checked and given secrets as a guest's would be.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use airlock_common::error::{Context, Error, Result, error};
use airlock_common::link::Io;
use airlock_common::text;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::{Body as _, Incoming};
use hyper::header::{ACCEPT, AUTHORIZATION, HOST, LAST_MODIFIED, LOCATION, USER_AGENT};
use hyper::{Request, Response, StatusCode};
use percent_encoding::percent_decode_str;
use reqwest::Url;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::egress::Egress;
use crate::flow::Flow;
use crate::http_client::{self, Body, HTTP1};
use crate::policy::Destination;
use crate::session::Session;
use crate::{connection, inspect, profiles};

const MAX_REDIRECTS: usize = 10;
const MAX_BYTES: u64 = 16 << 30;
/// The server may be silent for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const PIPE_BYTES: usize = 64 << 10;
const MAX_REASON_BYTES: usize = 1024;

/// Passes the file to `write`, and returns its `Last-Modified`. Errors name only the host, since the rest of a
/// URL may hold a token.
pub async fn download(
    egress: &Arc<Egress>,
    url: &str,
    write: &mut dyn FnMut(&[u8]) -> Result<()>,
) -> Result<Option<SystemTime>> {
    // No guest looks names up, so the session needs no file for them.
    let session = Arc::new(Session::new(egress.clone(), PathBuf::new()));
    let mut url = Url::parse(url).context("the URL is not valid")?;
    for _ in 0..=MAX_REDIRECTS {
        let to = profiles::destination(&url)
            .ok_or_else(|| error!(Invalid, "the URL, or a redirect, is not to a host's HTTP server"))?;
        let reply = Reply::get(&session, &url, &to).await.context(&to)?;
        let header = |name| reply.response.headers().get(name)?.to_str().ok();
        match header(LOCATION).filter(|_| reply.response.status().is_redirection()) {
            Some(location) => {
                url = url.join(location).context(format_args!("{to}: its redirect is not valid"))?
            }
            None => {
                let modified = header(LAST_MODIFIED).and_then(|date| httpdate::parse_http_date(date).ok());
                return reply.read(write).await.context(&to).map(|()| modified);
            }
        }
    }
    Err(error!(Unavailable, "there were over {MAX_REDIRECTS} redirects"))
}

struct Reply {
    response: Response<Incoming>,
    flow: Arc<Flow>,
    /// These drive the connection, and end with the reply.
    _tasks: JoinSet<()>,
}

impl Reply {
    async fn get(session: &Arc<Session>, url: &Url, to: &Destination) -> Result<Self> {
        let (flow, upstream) = connection::open(session, to.clone()).await.map_err(|entry| {
            let error = error!(Refused, "{}", entry.reason);
            session.record(*entry);
            error
        })?;
        let flow = Arc::new(flow);
        let over_tls = url.scheme() == "https";
        let mut server: Box<dyn Io> = if over_tls {
            let effective = session.egress.effective_policy();
            let host = to.target.to_string();
            let tls = http_client::start_tls(&effective.settings, &host, vec![HTTP1.into()], upstream).await;
            Box::new(tls.map_err(|cause| {
                error!(Unavailable, "TLS failed: {cause}; a private CA goes under `ca_files` in config.toml")
            })?)
        } else {
            Box::new(upstream)
        };
        let turns = &session.egress.share.turns;
        let mut tasks = JoinSet::new();
        if flow.approval.inspect {
            let (near, far) = tokio::io::duplex(PIPE_BYTES);
            let upstream = std::mem::replace(&mut server, Box::new(near));
            let flow = flow.clone();
            let inspecting =
                async move { drop(inspect::serve_local(&flow, Box::new(far), upstream, over_tls).await) };
            tasks.spawn(turns.run(inspecting));
        }
        let (sender, driver) =
            http_client::start_http(server, false, turns).await.context("starting HTTP")?;
        tasks.spawn(turns.run(driver));
        let response =
            patiently(sender.send(request(url, to)?)).await?.context("the server gave no answer")?;
        Ok(Self { response, flow, _tasks: tasks })
    }

    async fn read(self, write: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let status = self.response.status();
        let mut body = self.response.into_body();
        if !status.is_success() {
            return Err(failure(status, body).await);
        }
        let copy = async {
            let mut total = 0;
            while body.size_hint().lower().saturating_add(total) <= MAX_BYTES {
                let Some(frame) = patiently(body.frame()).await? else { return Ok(()) };
                let data = frame.context("the download broke off")?.into_data().unwrap_or_default();
                total += data.len() as u64;
                write(&data)?;
            }
            Err(error!(Exhausted, "the file is over the limit of {} GiB", MAX_BYTES >> 30))
        };
        tokio::select! {
            copied = copy => copied,
            _ = self.flow.revoked() => Err(error!(Refused, "the rules no longer allow it")),
        }
    }
}

fn request(url: &Url, to: &Destination) -> Result<Request<Body>> {
    let target = url.query().map_or_else(|| url.path().into(), |query| format!("{}?{query}", url.path()));
    let host = if url.port().is_some() { to.to_string() } else { to.target.to_string() };
    let mut request =
        Request::get(target).header(HOST, host).header(ACCEPT, "*/*").header(USER_AGENT, "airlock");
    // A redirect keeps these only if it names no host.
    if !url.username().is_empty() || url.password().is_some() {
        let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let login = BASE64_STANDARD.encode(percent_decode_str(&login).collect::<Vec<u8>>());
        request = request.header(AUTHORIZATION, format!("Basic {login}"));
    }
    request.body(Empty::<Bytes>::new().map_err(|never| match never {}).boxed()).context("making a request")
}

/// The gateway's own replies say why in their body.
async fn failure(status: StatusCode, body: Incoming) -> Error {
    let body = patiently(Limited::new(body, MAX_REASON_BYTES).collect()).await;
    let body = body.ok().and_then(|body| body.ok()).map(|body| body.to_bytes()).unwrap_or_default();
    match body.strip_prefix(b"airlock: ") {
        Some(reason) => error!(Refused, "{}", text::line(reason.trim_ascii())),
        None => error!(Unavailable, "the answer was {status}"),
    }
}

async fn patiently<T>(work: impl Future<Output = T>) -> Result<T> {
    let silent = |_| error!(Unavailable, "the server was silent for {} s", IDLE_TIMEOUT.as_secs());
    timeout(IDLE_TIMEOUT, work).await.map_err(silent)
}
