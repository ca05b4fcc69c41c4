//! Passes HTTP and WebSockets to a port of a guest, through the control link.

use airlock_common::fence::Fence;
use airlock_common::job::{Item, Job};
use airlock_core::sandbox::{GuestHandle, Sandbox};
use airlock_http::PendingUpgrade;
use airlock_protocol::guest::work;
use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{COOKIE, HOST};
use axum::http::{HeaderValue, StatusCode, Uri, Version};
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

use super::envd::guest_of;
use super::failure::{Failure, Outcome};
use super::notes::Notes;
use super::wire::{ACCESS_TOKEN, API_KEY, INTERPRETER_PORT, TRAFFIC_TOKEN, authority};

const BUFFER: usize = 64 << 10;
/// The interpreter began before the sandbox did, so this is how it learns the sandbox's variables.
const ENVIRONMENT: &str = "x-airlock-env";

pub async fn forward(sandbox: &Sandbox, port: u16, mut request: Request, fence: Fence) -> Outcome<Response> {
    let guest = guest_of(sandbox).await?;
    let closed = |error| {
        Failure::new(
            StatusCode::BAD_GATEWAY,
            format_args!("the sandbox runs, but the port is not open: {error}"),
        )
    };
    let job = guest.start(work::Kind::Connect(port.into())).await.map_err(closed)?;
    let (http_side, guest_side) = tokio::io::duplex(BUFFER);
    tokio::spawn(fence.while_open(relay(job, guest_side, guest)));

    let upgrade = PendingUpgrade::take_from(&mut request);
    prepare(&mut request, sandbox, port);
    let broken = |error| {
        Failure::new(StatusCode::BAD_GATEWAY, format_args!("port {port} gave no HTTP answer: {error}"))
    };
    let (mut sender, connection) = http1::handshake(TokioIo::new(http_side)).await.map_err(broken)?;
    tokio::spawn(connection.with_upgrades());
    let mut response = sender.send_request(request).await.map_err(broken)?;
    upgrade.splice(&mut response);
    *response.version_mut() = Version::HTTP_11;
    Ok(response.map(Body::new))
}

/// Makes it an HTTP/1.1 request that holds no credential of this API.
fn prepare(request: &mut Request, sandbox: &Sandbox, port: u16) {
    let mask = sandbox.with_record(|record| Notes::masked_host_of(record).map(String::from));
    let host = mask.map_or(authority(request).into(), |mask| mask.replace("${PORT}", &port.to_string()));
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    *request.version_mut() = Version::HTTP_11;
    let headers = request.headers_mut();
    [API_KEY, ACCESS_TOKEN, TRAFFIC_TOKEN, ENVIRONMENT]
        .into_iter()
        .for_each(|name| drop(headers.remove(name)));
    // HTTP/2 may split cookies over several fields.
    let cookies =
        headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect::<Vec<_>>().join(&b"; "[..]);
    let environment = (port == INTERPRETER_PORT).then(|| {
        BASE64_STANDARD.encode(sandbox.with_record(|record| serde_json::json!(record.setup.env).to_string()))
    });
    for (name, value) in [
        (HOST.as_str(), host.into()),
        (COOKIE.as_str(), cookies),
        (ENVIRONMENT, environment.unwrap_or_default().into()),
    ] {
        if let Some((name, value)) =
            name.parse::<axum::http::HeaderName>().ok().zip(HeaderValue::from_bytes(&value).ok())
            && !value.is_empty()
        {
            headers.insert(name, value);
        }
    }
}

/// Copies until either side has no more to say: HTTP has no use for half a connection.
async fn relay(job: Job, stream: DuplexStream, _awake: GuestHandle) -> Option<()> {
    let (mut job, mut input) = job.with_input().ok()?;
    let (mut from_client, mut to_client) = tokio::io::split(stream);
    let inward = async {
        loop {
            let mut data = Vec::with_capacity(BUFFER);
            if from_client.read_buf(&mut data).await.ok()? == 0 {
                return input.flush().await.ok();
            }
            // A server that has stopped reading may still be answering.
            let _ = input.write(data).await;
        }
    };
    let outward = async {
        while let Item::Output(output) = job.next().await.ok()? {
            to_client.write_all(&output.data).await.ok()?;
        }
        Some(())
    };
    tokio::select! {
        ended = inward => ended,
        ended = outward => ended,
    }
}
