//! Decides on each lookup, connection and request.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::destination::{Destination, ResolvedAddress, Target};
use super::rule::{Hosts, Rule};
use super::{address, path};

/// An address that the operator has given a name. With a port, it opens only that.
#[derive(Clone, Copy, Debug)]
pub struct Pin {
    pub address: IpAddr,
    pub port: Option<u16>,
}

/// Names the hosts that a secret may be sent to.
#[derive(Clone, Debug)]
pub struct Grant {
    pub secret: String,
    pub hosts: Vec<Rule>,
    /// If this is set, those hosts need no allow rule. It is unset for a header rule.
    pub allows: bool,
}

/// The operator's part of every policy.
#[derive(Clone, Debug, Default)]
pub struct Limits {
    pub deny: Vec<Rule>,
    pub private: Vec<Rule>,
    pub plain: Vec<Rule>,
    pub pins: BTreeMap<String, Pin>,
}

#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub allow: Vec<Rule>,
    pub deny: Vec<Rule>,
    pub grants: Vec<Grant>,
    /// These hosts have a set of header rules that is empty.
    pub no_headers: Vec<Rule>,
    pub checkpoint_on: Vec<Rule>,
    /// A connection that no rule covers waits for an answer.
    pub ask: bool,
    pub limits: std::sync::Arc<Limits>,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("no rule allows it")]
    NoRule,
    #[error("the rule {0:?} denies it")]
    DeniedBy(String),
    #[error("{0} is not a public address; only config.toml can open it, for a rule that names the host")]
    NotPublic(IpAddr),
    #[error(
        "it is pinned only for port {0}; dial that port, or change its entry under [egress.hosts] in config.toml"
    )]
    PinnedPort(u16),
    #[error(
        "{0} is not a public address, and `private` in config.toml opens it only as {1:?}; add this port there"
    )]
    PrivatePort(IpAddr, String),
    #[error("the secret {0} is sent only over TLS; use https, or list the host under `plain` in config.toml")]
    NeedsTls(String),
    #[error("a rule on paths applies, and this path could be read in more than one way")]
    AmbiguousPath,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ConnectionApproval {
    pub rule: String,
    /// Each request must be checked too.
    pub inspect: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RequestApproval<'a> {
    pub rule: &'a Rule,
    /// These index the grants whose secrets are sent with the request.
    pub secrets: Vec<usize>,
    /// The request must wait for a checkpoint.
    pub checkpoint: bool,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub over_tls: bool,
}

impl Policy {
    /// Returns about how many bytes of memory the sandbox's own rules take.
    pub fn size(&self) -> usize {
        let lists = [&self.allow, &self.deny, &self.no_headers, &self.checkpoint_on];
        lists.into_iter().flatten().chain(self.secret_hosts()).map(Rule::size).sum()
    }

    fn deny_rules(&self) -> impl Iterator<Item = &Rule> + Clone {
        self.limits.deny.iter().chain(&self.deny)
    }

    fn secret_hosts(&self) -> impl Iterator<Item = &Rule> + Clone {
        self.grants.iter().flat_map(|grant| &grant.hosts)
    }

    fn granted_hosts(&self) -> impl Iterator<Item = &Rule> + Clone {
        self.grants.iter().filter(|grant| grant.allows).flat_map(|grant| &grant.hosts)
    }

    /// A name may be looked up if some port of it may be reached. Returns the rule.
    pub fn check_lookup(&self, name: &str) -> Result<&str, Refusal> {
        let target = Target::Name(name.into());
        let deny_rules: Vec<_> =
            self.deny_rules().filter(|rule| !rule.is_http() && rule.matches_host(&target)).collect();
        // An open port, if there is one, begins an allowed range or follows a denied one.
        let after_denied =
            deny_rules.iter().flat_map(|rule| &rule.ports).filter_map(|ports| ports.end().checked_add(1));
        let leaves_a_port = |rule: &&Rule| {
            let mut ports = rule.ports.iter().map(|ports| *ports.start()).chain(after_denied.clone());
            ports.any(|port| rule.has_port(port) && !deny_rules.iter().any(|denial| denial.has_port(port)))
        };
        let mut allowing =
            self.allow.iter().chain(self.granted_hosts()).filter(|rule| rule.matches_host(&target));
        match (allowing.find(leaves_a_port), deny_rules.first()) {
            (Some(rule), _) => Ok(&rule.text),
            (None, Some(denial)) => Err(Refusal::DeniedBy(denial.text.clone())),
            (None, None) => Err(Refusal::NoRule),
        }
    }

    /// Returns the deny rules that apply to a connection, by its name or by its address.
    fn deny_rules_for(
        &self,
        to: &Destination,
        resolved: Option<ResolvedAddress>,
    ) -> impl Iterator<Item = &Rule> + Clone {
        let addresses = resolved.map(|resolved| [resolved.address, address::unwrap_ipv4(resolved.address)]);
        self.deny_rules().filter(move |rule| {
            let matches_address =
                || addresses.iter().flatten().any(|&address| rule.matches_host(&Target::Address(address)));
            rule.has_port(to.port) && (rule.matches_host(&to.target) || matches_address())
        })
    }

    /// `*` stands for the public internet alone.
    fn allow_rules_for(
        &self,
        to: &Destination,
        resolved: Option<ResolvedAddress>,
    ) -> impl Iterator<Item = &Rule> + Clone {
        let is_private = private_address(resolved).is_some();
        self.allow.iter().filter(move |rule| rule.covers(to) && !(is_private && rule.hosts == Hosts::Any))
    }

    /// Call this first with no address, to learn whether a name may be resolved, and then for each address.
    pub fn check_connection(
        &self,
        to: &Destination,
        resolved: Option<ResolvedAddress>,
    ) -> Result<ConnectionApproval, Refusal> {
        let mut deny_rules = self.deny_rules_for(to, resolved);
        if let Some(rule) = deny_rules.clone().find(|rule| !rule.is_http()) {
            return Err(Refusal::DeniedBy(rule.text.clone()));
        }
        if let Some(address) =
            private_address(resolved).filter(|&address| !self.limits.opens_private(to, address))
        {
            return Err(self.limits.private_refusal(to, address));
        }
        let mut allow_rules = self.allow_rules_for(to, resolved);
        let connection_rule = allow_rules.clone().find(|rule| !rule.is_http());
        let granted = self.granted_hosts().find(|rule| rule.covers(to));
        let has_secret = self.secret_hosts().any(|rule| rule.covers(to));
        let has_checkpoints = self.checkpoint_on.iter().any(|rule| rule.covers(to));
        let rule = connection_rule.or(allow_rules.next()).or(granted).ok_or(Refusal::NoRule)?;
        Ok(ConnectionApproval {
            rule: rule.text.clone(),
            inspect: connection_rule.is_none()
                || has_secret
                || has_checkpoints
                || deny_rules.next().is_some(),
        })
    }

    /// Returns whether a connection waits for an answer. `known` is its address, if that needs no lookup.
    pub fn asks_about(&self, to: &Destination, known: Option<ResolvedAddress>) -> bool {
        let is_private = matches!(to.target, Target::Address(_)) && private_address(known).is_some();
        // A name that `*` covers and that is pinned to a private address still needs a rule of its own.
        let pinned =
            self.limits.pin_of(to).map(|pin| ResolvedAddress { address: pin.address, is_own: false });
        self.ask && !is_private && self.check_connection(to, known.or(pinned)) == Err(Refusal::NoRule)
    }

    /// Returns whether a connection to some port of this name could be approved.
    pub fn may_ask_about(&self, name: &str) -> bool {
        let target = Target::Name(name.into());
        let deny_rules: Vec<_> =
            self.deny_rules().filter(|rule| !rule.is_http() && rule.matches_host(&target)).collect();
        let after_denied =
            deny_rules.iter().flat_map(|rule| &rule.ports).filter_map(|ports| ports.end().checked_add(1));
        self.ask && after_denied.chain([1]).any(|port| !deny_rules.iter().any(|denial| denial.has_port(port)))
    }

    /// A connection by address can't be held to a name's HTTP rules, so any deny rule for its SNI refuses it.
    pub fn check_sni(&self, name: &str, port: u16) -> Result<(), Refusal> {
        let named = Destination { target: Target::Name(name.into()), port };
        let denial = self.deny_rules().find(|rule| rule.covers(&named));
        denial.map_or(Ok(()), |rule| Err(Refusal::DeniedBy(rule.text.clone())))
    }

    pub fn check_request(
        &self,
        to: &Destination,
        resolved: ResolvedAddress,
        request: &Request,
    ) -> Result<RequestApproval<'_>, Refusal> {
        let Request { method, path, over_tls } = request;
        let resolved = Some(resolved);
        self.check_connection(to, resolved)?;
        let mut deny_rules = self.deny_rules_for(to, resolved);
        let mut allow_rules = self.allow_rules_for(to, resolved);
        let secret_hosts = self.secret_hosts().filter(|rule| rule.covers(to));
        if deny_rules.clone().chain(allow_rules.clone()).chain(secret_hosts).any(Rule::has_path)
            && path::is_ambiguous(path)
        {
            return Err(Refusal::AmbiguousPath);
        }
        if let Some(rule) = deny_rules.find(|rule| rule.may_match(method, path)) {
            return Err(Refusal::DeniedBy(rule.text.clone()));
        }
        // TRACE asks the server to echo the headers.
        let in_scope = |rule: &&Rule| {
            rule.covers(to) && rule.surely_matches(method, path) && !method.eq_ignore_ascii_case("TRACE")
        };
        let scopes = self.grants.iter().map(|grant| grant.hosts.iter().find(in_scope));
        let mut granted: Vec<(usize, &Rule)> =
            scopes.enumerate().filter_map(|(index, rule)| Some((index, rule?))).collect();
        // Header rules don't merge: only those of the exact host, or else of the longest wildcard, apply.
        let header_rules =
            granted.iter().filter(|(index, _)| !self.grants[*index].allows).map(|(_, rule)| *rule);
        let narrowest =
            header_rules.chain(self.no_headers.iter().filter(in_scope)).map(Rule::specificity).max();
        granted.retain(|(index, rule)| self.grants[*index].allows || Some(rule.specificity()) == narrowest);
        let is_safe = *over_tls || self.limits.plain.iter().any(|rule| rule.covers(to));
        let rule = match (
            allow_rules.find(|rule| rule.surely_matches(method, path)),
            granted.iter().find(|(index, _)| self.grants[*index].allows),
        ) {
            (Some(rule), _) => rule,
            (None, Some((_, rule))) if is_safe => rule,
            (None, Some((index, _))) => return Err(Refusal::NeedsTls(self.grants[*index].secret.clone())),
            (None, None) => return Err(Refusal::NoRule),
        };
        Ok(RequestApproval {
            rule,
            secrets: granted.iter().filter(|_| is_safe).map(|(index, _)| *index).collect(),
            checkpoint: self.checkpoint_on.iter().any(|rule| rule.covers(to) && rule.may_match(method, path)),
        })
    }
}

fn private_address(resolved: Option<ResolvedAddress>) -> Option<IpAddr> {
    resolved
        .filter(|resolved| resolved.is_own || !address::is_public(resolved.address))
        .map(|resolved| resolved.address)
}

impl Limits {
    pub fn pin_of(&self, to: &Destination) -> Option<&Pin> {
        match &to.target {
            Target::Name(name) => self.pins.get(name),
            Target::Address(_) => None,
        }
    }

    /// Says why a private address is closed, which may be only for its port.
    fn private_refusal(&self, to: &Destination, address: IpAddr) -> Refusal {
        let pinned = self.pin_of(to).filter(|pin| pin.address == address).and_then(|pin| pin.port);
        match (pinned, self.private.iter().find(|rule| rule.matches_host(&Target::Address(address)))) {
            (Some(port), _) => Refusal::PinnedPort(port),
            (None, Some(rule)) => Refusal::PrivatePort(address, rule.text.clone()),
            (None, None) => Refusal::NotPublic(address),
        }
    }

    fn opens_private(&self, to: &Destination, address: IpAddr) -> bool {
        let pin = self.pin_of(to);
        let real = Destination { target: Target::Address(address), port: to.port };
        pin.is_some_and(|pin| pin.address == address && pin.port.is_none_or(|port| port == to.port))
            || self.private.iter().any(|rule| rule.covers(&real))
    }
}
