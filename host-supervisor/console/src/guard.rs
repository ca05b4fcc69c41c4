//! Keeps other sites from using the console, and the page from loading or running anything but its own files.

use airlock_http::{authority, header, host_of};
use axum::extract::Request;
use axum::http::header::{ORIGIN, UPGRADE};
use axum::http::{HeaderValue, Method, StatusCode};
use axum::response::Response;

use crate::failure::{Failure, Outcome};

/// With no trusted type, the browser refuses every call that would parse text as markup.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(&str, &str); 7] = [
    ("content-security-policy", CONTENT_POLICY),
    ("cache-control", "no-store"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("origin-agent-cluster", "?1"),
    ("referrer-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
];

/// Any other name may be a stranger's that resolves to loopback. The port may be a tunnel's.
pub fn check_loopback(request: &Request) -> Outcome<()> {
    match host_of(request).as_str() {
        "127.0.0.1" | "localhost" => Ok(()),
        _ => Err(Failure::new(StatusCode::MISDIRECTED_REQUEST, "open the console as 127.0.0.1 or localhost")),
    }
}

/// Browsers leave the origin out only of a plain read. The scheme is free, since a proxy may have ended TLS.
pub fn check_origin(request: &Request) -> Outcome<()> {
    let headers = request.headers();
    let is_own = match headers.contains_key(ORIGIN) {
        true => header(headers, ORIGIN.as_str())
            .and_then(|origin| origin.strip_prefix("http://").or(origin.strip_prefix("https://")))
            .is_some_and(|origin| origin.eq_ignore_ascii_case(authority(request))),
        false => request.method() == Method::GET && !headers.contains_key(UPGRADE),
    };
    if is_own {
        Ok(())
    } else {
        Err(Failure::new(StatusCode::FORBIDDEN, "only the console's own page may ask"))
    }
}

pub fn protect(mut response: Response) -> Response {
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

#[test]
fn only_the_pages_own_origin_passes() {
    let request = |method: &str, headers: &[(&str, &str)]| {
        let with = |request: axum::http::request::Builder, &(name, value): &(&str, &str)| {
            request.header(name, value)
        };
        headers.iter().fold(Request::builder().method(method), with).body(Default::default()).unwrap()
    };
    let passes = |method, more: &[_]| {
        check_origin(&request(method, &[&[("host", "localhost:80")], more].concat())).is_ok()
    };
    assert!(passes("GET", &[]) && passes("POST", &[("origin", "https://localhost:80")]));
    assert!(!passes("POST", &[]) && !passes("GET", &[("upgrade", "websocket")]));
    for origin in ["null", "", "http://localhost:8080", "http://localhost:80.example.com", "localhost:80"] {
        assert!(!passes("GET", &[("origin", origin)]), "{origin}");
    }
    let is_loopback = |host| check_loopback(&request("GET", &[("host", host)])).is_ok();
    assert!(["127.0.0.1:1", "LOCALHOST:2"].into_iter().all(is_loopback));
    assert!(
        !["", "example.com", "127.0.0.1.example.com:1", "80-a.sbx.localhost"].into_iter().any(is_loopback)
    );
}
