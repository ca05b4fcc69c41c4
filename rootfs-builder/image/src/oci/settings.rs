//! The operator's mirrors and shared logins, and where strangers' pulls may go.

use std::collections::btree_map::{BTreeMap, Entry};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use super::names::{DOCKER_HUB, canonical, is_listed, is_loopback_address, parse_host};
use crate::Error;
use crate::error::printable;

const ANY_REGISTRY: &str = "*";

/// Refuses an address by saying what it is, as in "this host".
pub type AddressPolicy = fn(IpAddr) -> Result<(), &'static str>;

pub(super) fn refuse_loopback(address: IpAddr) -> Result<(), &'static str> {
    if is_loopback_address(address) { Err("this host") } else { Ok(()) }
}

/// These settings add to [`Sources`](crate::Sources), whose fields are fixed by its release.
#[derive(Clone, Debug, Default)]
pub struct RegistrySettings {
    /// No registry itself is contacted, unless it is on this host.
    pub mirrors_only: bool,
    /// This judges the addresses of a pull that may not use this host. With none, only loopback is refused.
    pub address_policy: Option<AddressPolicy>,
    pub(super) open: Vec<String>,
    mirrors: BTreeMap<String, Vec<Mirror>>,
    shared_config: Option<PathBuf>,
    shared_logins: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Mirror {
    /// Without a scheme, the rules for any registry decide.
    pub scheme: Option<&'static str>,
    pub host: String,
    /// This is empty, or ends in a slash.
    pub prefix: String,
}

impl RegistrySettings {
    /// Sets the mirrors of `registry`, each as `[SCHEME://]HOST[:PORT][/PREFIX]`.
    pub fn set_mirrors(&mut self, registry: &str, mirrors: &[String]) -> Result<(), Error> {
        if registry != ANY_REGISTRY {
            check_name(registry)?;
        }
        let mirrors = mirrors.iter().map(|mirror| Mirror::parse(mirror)).collect::<Result<_, _>>()?;
        let Entry::Vacant(entry) = self.mirrors.entry(canonical(registry)) else {
            return Err(Error::Image("another entry names the same registry; keep one".into()));
        };
        entry.insert(mirrors);
        Ok(())
    }

    /// Lets a pull that has no login of its own for one of `hosts` use the one in `docker_config`.
    pub fn share_logins(&mut self, docker_config: Option<PathBuf>, hosts: &[String]) -> Result<(), Error> {
        hosts.iter().try_for_each(|host| check_name(host))?;
        self.shared_config = docker_config;
        self.shared_logins = hosts.into();
        Ok(())
    }

    /// Lets every pull use `hosts`, whatever their addresses are.
    pub fn open_hosts(&mut self, hosts: &[String]) -> Result<(), Error> {
        hosts.iter().try_for_each(|host| check_name(host))?;
        self.open = hosts.into();
        Ok(())
    }

    pub(super) fn mirrors_of(&self, registry: &str) -> &[Mirror] {
        let listed = self.mirrors.get(&canonical(registry)).or_else(|| self.mirrors.get(ANY_REGISTRY));
        listed.map(Vec::as_slice).unwrap_or_default()
    }

    pub(super) fn shared_config_for(&self, host: &str) -> Option<&Path> {
        self.shared_config.as_deref().filter(|_| is_listed(&self.shared_logins, host))
    }
}

/// A name that no reference can have would be ignored in silence.
fn check_name(name: &str) -> Result<(), Error> {
    let is_host = parse_host(name).is_some() && (name.contains(['.', ':']) || name == "localhost");
    if is_host || name == DOCKER_HUB {
        return Ok(());
    }
    let name = printable(name);
    Err(Error::Image(format!("\"{name}\" names no registry; give HOST[:PORT] or {DOCKER_HUB}")))
}

impl Mirror {
    fn parse(text: &str) -> Result<Self, Error> {
        if text.contains('@') {
            return Err(Error::Image("a mirror's address takes no login; use `docker login`".into()));
        }
        let (scheme, rest) = match text.split_once("://") {
            Some(("http", rest)) => (Some("http"), rest),
            Some(("https", rest)) => (Some("https"), rest),
            _ => (None, text),
        };
        let mut parts = rest.trim_end_matches('/').split('/');
        let host = parts.next().unwrap_or_default();
        let is_name = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric())
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        };
        if parse_host(host).is_none() || !parts.clone().all(is_name) {
            let form = "[http[s]://]HOST[:PORT][/PREFIX]";
            return Err(Error::Image(format!("\"{}\" is not a mirror; give {form}", printable(text))));
        }
        Ok(Self { scheme, host: host.into(), prefix: parts.map(|part| format!("{part}/")).collect() })
    }
}

#[test]
fn a_registry_has_its_own_mirrors_or_else_those_of_any() {
    let mut settings = RegistrySettings::default();
    let mut set = |registry, mirror: &str| settings.set_mirrors(registry, &[mirror.into()]).is_ok();
    assert!(set("docker-hub", "https://hub.example.com/") && set("A.example.com", "[::1]:5000/a/b"));
    assert!(set("*", "any.example.com") && !set("a.example.com", "twice.example.com"));
    assert!(
        !["default", "https://b.example.com", "b.example.com/team", ""]
            .map(|name| set(name, "m"))
            .contains(&true)
    );
    for mirror in ["", "ftp://m", "m/../x", "m//x", "m?x", "m:port", "user:secret@m"] {
        assert!(!set("c.example.com", mirror), "{mirror}");
    }
    let hub = super::names::registry_of("python").unwrap();
    let mirror =
        |scheme, host: &str, prefix: &str| [Mirror { scheme, host: host.into(), prefix: prefix.into() }];
    assert_eq!(settings.mirrors_of(&hub), mirror(Some("https"), "hub.example.com", ""));
    assert_eq!(settings.mirrors_of("a.example.com"), mirror(None, "[::1]:5000", "a/b/"));
    assert_eq!(settings.mirrors_of("a.example.com:5000"), mirror(None, "any.example.com", ""));
}
