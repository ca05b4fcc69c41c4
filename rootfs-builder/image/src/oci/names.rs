//! The names of registries.

use std::net::IpAddr;

use oci_client::Reference;
use reqwest::Url;

/// The settings' name for the registry that an image has when its reference names none.
pub(super) const DOCKER_HUB: &str = "docker-hub";

/// Returns the host that an image would be pulled from.
pub fn registry_of(reference: &str) -> Option<String> {
    Some(reference.parse::<Reference>().ok()?.resolve_registry().into())
}

/// Returns the one name that all spellings of a registry share.
pub(super) fn canonical(registry: &str) -> String {
    let registry = registry.to_ascii_lowercase();
    let hub: Reference = "image".parse().expect("a bare name is a reference");
    let is_hub = registry == hub.resolve_registry()
        || registry.strip_prefix("registry-1.").unwrap_or(&registry) == hub.registry();
    if is_hub { DOCKER_HUB.into() } else { registry }
}

pub(super) fn is_listed(list: &[String], registry: &str) -> bool {
    let registry = canonical(registry);
    list.iter().any(|name| canonical(name) == registry)
}

/// Parses `HOST[:PORT]` as a request would, so that every way to write an address counts as that address.
pub(super) fn parse_host(text: &str) -> Option<Url> {
    let is_bare = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_:[]".contains(&byte));
    Url::parse(&format!("https://{text}")).ok().filter(|_| is_bare)
}

/// Returns a URL's `HOST[:PORT]`.
pub(super) fn authority(url: &Url) -> String {
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    format!("{}{port}", url.host_str().unwrap_or_default())
}

/// Returns a URL's host, if that is an address.
pub(super) fn address_of(url: &Url) -> Option<IpAddr> {
    url.host_str()?.trim_matches(['[', ']']).parse().ok()
}

/// A connection to the unspecified address reaches this host too.
pub(super) fn is_loopback_address(address: IpAddr) -> bool {
    address.to_canonical().is_loopback() || address.to_canonical().is_unspecified()
}

pub(super) fn is_loopback(registry: &str) -> bool {
    let Some(url) = parse_host(registry) else { return false };
    url.host_str().unwrap_or_default().trim_end_matches('.') == "localhost"
        || address_of(&url).is_some_and(is_loopback_address)
}

#[test]
fn only_loopback_names_count_as_this_host() {
    let usual = ["localhost", "localhost:5000", "127.0.0.9:1", "[::1]", "[::1]:5000"];
    let odd = ["LocalHost:1", "127.1:1", "0x7f.0.0.1", "2130706433:1", "0.0.0.0:1", "[::ffff:127.0.0.1]"];
    assert!(usual.into_iter().chain(odd).all(is_loopback));
    assert!(!["localhost.example.com", "127.0.0.1.example.com:80", "192.0.2.1"].into_iter().any(is_loopback));
}
