//! Checks a request's head, and normalises it so that the server must read it as the gateway did.

use airlock_common::text;
use hyper::header::{
    ACCEPT_ENCODING, CONNECTION, CONTENT_LENGTH, EXPECT, HOST, HeaderValue, SEC_WEBSOCKET_EXTENSIONS, TE,
    TRANSFER_ENCODING, UPGRADE,
};
use hyper::http::request::Parts;
use hyper::http::uri::Authority;
use hyper::{Request, Uri, Version};

use crate::policy::{Destination, Target};

pub fn asks_for_websocket<B>(request: &Request<B>) -> bool {
    request.version() == Version::HTTP_11
        && request.headers().get(UPGRADE).is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

/// Finds a host that the request names, in its target or in any Host header, and that is not `target`.
pub fn mismatched_host(head: &Parts, target: &Target) -> Option<String> {
    let expected = target.to_string();
    let is_expected = |text: &[u8]| {
        let host = Authority::try_from(text).ok().filter(|authority| !authority.as_str().contains('@'));
        host.is_some_and(|authority| {
            let has_valid_port = authority.port_u16().is_some() || authority.host() == authority.as_str();
            has_valid_port && authority.host().trim_end_matches('.').eq_ignore_ascii_case(&expected)
        })
    };
    let in_target = head.uri.authority().map(|authority| authority.as_str().as_bytes());
    let mut named = in_target.into_iter().chain(head.headers.get_all(HOST).iter().map(HeaderValue::as_bytes));
    named.find(|host| !is_expected(host)).map(|host| text::line(&host[..host.len().min(256)]))
}

/// With `will_scrub`, the request asks for an encoding that the gateway can decode.
pub fn normalize(head: &mut Parts, to: &Destination, is_websocket: bool, will_scrub: bool) {
    let headers = &mut head.headers;
    if head.version != Version::HTTP_2 {
        head.uri = head.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
        if let Some(host) = headers.get(HOST).cloned().or_else(|| to.to_string().parse().ok()) {
            headers.insert(HOST, host);
        }
    }
    // Any other upgrade, such as to h2c, would take later requests out of sight.
    if is_websocket {
        headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
    } else if headers.remove(UPGRADE).is_some() {
        headers.remove("http2-settings");
        headers.remove(CONNECTION);
    }
    // The gateway has said "continue" itself.
    headers.remove(EXPECT);
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        headers.remove(CONTENT_LENGTH);
    }
    if will_scrub {
        let accepts_gzip = headers
            .get(ACCEPT_ENCODING)
            .is_some_and(|accepted| accepted.to_str().is_ok_and(|accepted| accepted.contains("gzip")));
        headers.insert(
            ACCEPT_ENCODING,
            HeaderValue::from_static(if accepts_gzip { "gzip" } else { "identity" }),
        );
        headers.remove(SEC_WEBSOCKET_EXTENSIONS);
        if headers.get_all(TE).iter().any(|codings| codings != "trailers") {
            headers.remove(TE);
        }
    }
}

#[test]
fn every_host_that_a_request_names_must_be_the_flows() {
    let other = |uri: &str, hosts: &[&str]| {
        let request = hosts.iter().fold(Request::get(uri), |request, host| request.header(HOST, *host));
        mismatched_host(&request.body(()).unwrap().into_parts().0, &Target::Name("a.test".into()))
    };
    assert_eq!([other("/", &["A.test.:8443"]), other("https://a.test/", &[])], [None, None]);
    for (uri, hosts) in [
        ("/", &["a.test", "b.test"][..]),
        ("https://b.test/", &["a.test"]),
        ("/", &["b.test@a.test"]),
        ("/", &["a.test:b.test"]),
        ("/", &[""]),
    ] {
        assert!(other(uri, hosts).is_some(), "{uri} {hosts:?}");
    }
}
