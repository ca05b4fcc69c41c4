//! The names and numbers that E2B's SDKs use, and where a request carries them.

use axum::extract::Request;
use axum::http::HeaderMap;
use axum::http::header::HOST;

/// This is the newest that SDKs look for, so it opens every feature.
pub const ENVD_VERSION: &str = "0.6.4";
pub const ENVD_PORT: u16 = 49983;
pub const INTERPRETER_PORT: u16 = 49999;
pub const API_KEY: &str = "x-api-key";
pub const ACCESS_TOKEN: &str = "x-access-token";
pub const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
pub const SANDBOX_ID: &str = "e2b-sandbox-id";
pub const SANDBOX_PORT: &str = "e2b-sandbox-port";

pub const FILES_ROUTE: &str = "/files";
pub const IDEMPOTENCY_KEY: &str = "idempotency-key";

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// Returns the host with its port. HTTP/2 has it in the target.
pub fn authority(request: &Request) -> &str {
    let in_target = request.uri().authority().map(|authority| authority.as_str());
    in_target.or(header(request.headers(), HOST.as_str())).unwrap_or_default()
}

/// This is the purpose of the bearer token that opens one volume's contents.
pub const VOLUME_TOKEN: &str = "volume";
