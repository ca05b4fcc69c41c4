//! `/metrics` and `/health`, on the address that the config names. They need no key, and name no sandbox.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use airlock_common::config::{Config, Place};
use airlock_common::error::{Context, Result};
use airlock_core::supervisor::Supervisor;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

const MAX_CONNECTIONS: usize = 64;
const DEADLINE: Duration = Duration::from_secs(30);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub async fn start(supervisor: Arc<Supervisor>, address: SocketAddr) -> Result<()> {
    let place = || Place(supervisor.home(), &["monitor", "listen"]);
    let listener = TcpListener::bind(address).await.context(place())?;
    let address = listener.local_addr().context(place())?;
    supervisor.gateway().set_served(address.port(), true);
    tracing::info!(%address, "serving /metrics and /health");
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    tokio::spawn(async move {
        while let Ok(permit) = permits.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let supervisor = supervisor.clone();
            let service = service_fn(move |request| {
                std::future::ready(Ok::<_, Infallible>(answer(&supervisor, request.uri().path())))
            });
            let serving =
                http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
            tokio::spawn(async move { (tokio::time::timeout(DEADLINE, serving).await, permit) });
        }
    });
    Ok(())
}

fn answer(supervisor: &Supervisor, path: &str) -> Response {
    match path {
        "/metrics" => ([(CONTENT_TYPE, OPEN_METRICS)], supervisor.metrics()).into_response(),
        "/health" => match Config::load(supervisor.home())
            .map(|config| supervisor.fence().check().and_then(|()| supervisor.check_room(&config)))
        {
            Ok(Ok(())) => "ok\n".into_response(),
            Ok(Err(error)) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n")).into_response(),
            // The error would quote the file.
            Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "config.toml has an error\n").into_response(),
        },
        _ => (StatusCode::NOT_FOUND, "there are /metrics and /health\n").into_response(),
    }
}
