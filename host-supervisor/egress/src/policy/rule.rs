//! One rule, as users type it: `[METHOD[,METHOD] ]HOST[:PORTS][/PATH]`.

use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;

use airlock_common::error::{Result, error};
use ipnet::{IpNet, Ipv4Net};

use super::destination::{Destination, Target};
use super::path;

pub type Ports = RangeInclusive<u16>;

pub const WEB_PORTS: &[Ports] = &[80..=80, 443..=443];
pub const TLS_PORT: &[Ports] = &[443..=443];
pub const ALL_PORTS: &[Ports] = &[1..=u16::MAX];
const MAX_RULE_LEN: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// The audit log shows the rule by this text.
    pub text: String,
    pub hosts: Hosts,
    pub ports: Vec<Ports>,
    methods: Vec<String>,
    path: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Hosts {
    Any,
    Name(String),
    /// Matches the names that end in this suffix, which begins with a dot.
    Subdomains(String),
    Addresses(IpNet),
}

/// Returns the lower-case form of a host's name, without a final dot.
pub fn host_name(text: &str) -> Option<String> {
    let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_".contains(&c))
    };
    // Otherwise it is an address, or would be taken for one or for a flag.
    let is_name = !name.rsplit('.').next()?.bytes().all(|c| c.is_ascii_digit()) && !name.starts_with('-');
    (name.len() <= 253 && is_name && name.split('.').all(is_label)).then_some(name)
}

impl Rule {
    /// `default_ports` applies where the rule names no port.
    pub fn parse(text: &str, default_ports: &[Ports]) -> Result<Self> {
        Self::parse_trimmed(text.trim(), default_ports)
            .map_err(|advice| error!(Invalid, "{text:?} is not a rule: {advice}"))
    }

    fn parse_trimmed(text: &str, default_ports: &[Ports]) -> Result<Self, &'static str> {
        if text.len() > MAX_RULE_LEN || !text.bytes().all(|c| c == b' ' || c.is_ascii_graphic()) {
            return Err(
                "use up to 1024 ASCII characters, with names in their xn-- form and paths percent-encoded",
            );
        }
        if text.contains("://") {
            return Err("leave out the scheme, as in example.com or example.com:8443/v1");
        }
        let (methods, location) = text.rsplit_once(' ').unwrap_or(("", text));
        let methods: Vec<_> =
            methods.split([',', ' ']).filter(|word| !word.is_empty()).map(str::to_ascii_uppercase).collect();
        if !methods.iter().all(|method| method.bytes().all(|c| c.is_ascii_alphabetic())) {
            return Err(
                "give one host for each rule, with only HTTP methods before it, as in 'GET,HEAD example.com'",
            );
        }
        let (hosts, rest) = split_hosts(location)
            .ok_or("begin with a name, a wildcard or addresses, such as example.com, *.example.com, * or 192.0.2.0/24")?;
        let (ports, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let ports = match ports {
            "" => default_ports.to_vec(),
            ports => parse_ports(ports).ok_or("give ports as in :443, :80,443, :8000-8100 or :*")?,
        };
        if !path.is_empty() && (path.contains(['?', '#', '*']) || path::is_ambiguous(path)) {
            return Err("a path is a plain prefix, such as /v1, with no wildcard, query or dot segment");
        }
        let path = Some(path.trim_end_matches('/').to_owned()).filter(|path| !path.is_empty());
        Ok(Self { text: text.into(), hosts, ports, methods, path })
    }

    /// Returns whether the rule can be applied only by reading the requests.
    pub fn is_http(&self) -> bool {
        !self.methods.is_empty() || self.has_path()
    }

    pub fn has_path(&self) -> bool {
        self.path.is_some()
    }

    pub fn matches_host(&self, target: &Target) -> bool {
        match (&self.hosts, target) {
            (Hosts::Any, _) => true,
            (Hosts::Name(own), Target::Name(name)) => own == name,
            (Hosts::Subdomains(suffix), Target::Name(name)) => name.ends_with(suffix),
            (Hosts::Addresses(net), Target::Address(address)) => net.contains(&address.to_canonical()),
            _ => false,
        }
    }

    /// Returns about how many bytes of memory it takes. Its host and its path are parts of its text.
    pub fn size(&self) -> usize {
        let methods = 2 * size_of_val(&self.methods[..]);
        size_of::<Self>() + 2 * self.text.len() + size_of_val(&self.ports[..]) + methods
    }

    /// Of two rules that match one host, the one with more is the narrower.
    pub fn specificity(&self) -> usize {
        match &self.hosts {
            Hosts::Any => 0,
            Hosts::Name(_) => usize::MAX,
            Hosts::Subdomains(suffix) => suffix.len(),
            Hosts::Addresses(net) => net.prefix_len().into(),
        }
    }

    pub fn has_port(&self, port: u16) -> bool {
        self.ports.iter().any(|ports| ports.contains(&port))
    }

    pub fn covers(&self, destination: &Destination) -> bool {
        self.matches_host(&destination.target) && self.has_port(destination.port)
    }

    /// An allow rule matches only a request that is spelled as the rule is.
    pub fn surely_matches(&self, method: &str, path: &str) -> bool {
        (self.methods.is_empty() || self.methods.iter().any(|own| own == method))
            && self.path.as_ref().is_none_or(|prefix| path::is_under(path, prefix))
    }

    /// A deny rule matches any request that some server might take for what the rule names.
    pub fn may_match(&self, method: &str, path: &str) -> bool {
        (self.methods.is_empty() || self.methods.iter().any(|own| own.eq_ignore_ascii_case(method)))
            && self.path.as_ref().is_none_or(|prefix| path::may_be_under(path, prefix))
    }
}

/// Returns the hosts that `location` begins with, and what follows them.
fn split_hosts(location: &str) -> Option<(Hosts, &str)> {
    if let Some(hosts) = parse_addresses(location) {
        return Some((hosts, ""));
    }
    if let Some(bracketed) = location.strip_prefix('[') {
        let (inner, rest) = bracketed.split_once(']')?;
        return Some((parse_addresses(inner)?, rest));
    }
    let end_from = |start: usize| location[start..].find([':', '/']).map_or(location.len(), |at| start + at);
    let (host, rest) = location.split_at(end_from(0));
    if host.parse::<Ipv4Addr>().is_ok() {
        let mask_end = if rest.starts_with('/') { end_from(host.len() + 1) } else { host.len() };
        let has_mask = location[host.len()..mask_end].bytes().skip(1).all(|c| c.is_ascii_digit());
        let (net, rest) = location.split_at(if has_mask && rest != "/" { mask_end } else { host.len() });
        return Some((parse_addresses(net)?, rest));
    }
    let hosts = match host.strip_prefix("*.") {
        _ if host == "*" => Hosts::Any,
        Some(parent) => Hosts::Subdomains(format!(".{}", host_name(parent)?)),
        None => Hosts::Name(host_name(host)?),
    };
    Some((hosts, rest))
}

fn parse_addresses(text: &str) -> Option<Hosts> {
    let net = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).ok()?;
    Some(Hosts::Addresses(match (net, net.addr().to_canonical()) {
        (IpNet::V6(net), IpAddr::V4(mapped)) => {
            Ipv4Net::new(mapped, net.prefix_len().checked_sub(96)?).ok()?.into()
        }
        _ => net,
    }))
}

fn parse_ports(text: &str) -> Option<Vec<Ports>> {
    let range = |text: &str| {
        let (first, last) =
            if text == "*" { ("1", "65535") } else { text.split_once('-').unwrap_or((text, text)) };
        Some(first.parse().ok()?..=last.parse().ok()?)
            .filter(|ports: &Ports| !ports.is_empty() && *ports.start() > 0)
    };
    text.strip_prefix(':')?.split(',').map(range).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_parses() {
        let net = |text: &str| Hosts::Addresses(text.parse().unwrap());
        for (text, hosts, ports, path) in [
            ("Example.COM.", Hosts::Name("example.com".into()), WEB_PORTS, None),
            ("*.example.com:*", Hosts::Subdomains(".example.com".into()), ALL_PORTS, None),
            ("get, HEAD *:22,80-90/v1/", Hosts::Any, &[22..=22, 80..=90], Some("/v1")),
            ("10.0.0.0/8:443/a", net("10.0.0.0/8"), TLS_PORT, Some("/a")),
            ("10.0.0.1/v1", net("10.0.0.1/32"), WEB_PORTS, Some("/v1")),
            ("10.0.0.1:443/8", net("10.0.0.1/32"), TLS_PORT, Some("/8")),
            ("2001:db8::/32", net("2001:db8::/32"), WEB_PORTS, None),
            ("[::ffff:10.0.0.0/104]:443", net("10.0.0.0/8"), TLS_PORT, None),
        ] {
            let rule = Rule::parse(text, WEB_PORTS).unwrap();
            assert_eq!((rule.hosts, &rule.ports[..], rule.path.as_deref()), (hosts, ports, path), "{text}");
        }
    }

    #[test]
    fn each_mistake_gets_its_advice() {
        for (text, advice) in [
            ("https://example.com", "scheme"),
            ("a.com b.com", "one host"),
            ("a.com,b.com", "begin with"),
            ("", "begin with"),
            ("a*.com", "begin with"),
            ("127.1", "begin with"),
            ("10.0.0.0/33", "begin with"),
            ("bücher.example", "xn--"),
            ("a.com:0", "ports"),
            ("a.com:9-8", "ports"),
            ("[::1]x", "ports"),
            ("a.com/v1/*", "prefix"),
            ("a.com/v1/../x", "prefix"),
        ] {
            assert!(Rule::parse(text, WEB_PORTS).unwrap_err().to_string().contains(advice), "{text}");
        }
    }
}
