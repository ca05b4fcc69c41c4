//! Combines a sandbox's rules with the secrets and the operator's settings, as they are at one moment.

use std::sync::Arc;

use crate::policy::Policy;
use crate::policy::rule::{ALL_PORTS, Rule, TLS_PORT, WEB_PORTS};
use crate::rules::Rules;
use crate::secrets::{NO_SOURCE, Secret, SecretRecord, Secrets};
use crate::settings::Settings;
use crate::share::Reservation;

pub struct EffectivePolicy {
    pub policy: Policy,
    /// These are in the order of the policy's grants.
    pub secrets: Vec<Arc<Secret>>,
    pub settings: Arc<Settings>,
    /// Each request in flight may keep a policy that has since been replaced.
    _memory: Reservation,
}

impl EffectivePolicy {
    /// A secret or an allowed profile that has been removed grants nothing. If a denied profile has been
    /// removed, nothing is allowed, since what it denied is unknown.
    pub fn new(
        owner: &str,
        rules: &Rules,
        settings: Arc<Settings>,
        registry: &Secrets,
        mut memory: Reservation,
    ) -> Self {
        let mut policy = Policy { limits: settings.limits.clone(), ..Policy::default() };
        let mut secrets = Vec::new();
        if let Ok(deny) = settings.rules(&expand(&rules.deny, rules, &settings, true), ALL_PORTS) {
            policy.deny = deny;
            policy.ask = rules.ask;
            let known = |texts: &[String]| {
                let texts = expand(texts, rules, &settings, false);
                texts.chunks(1).filter_map(|rule| settings.rules(rule, WEB_PORTS).ok()).flatten().collect()
            };
            policy.allow = known(&rules.allow);
            policy.checkpoint_on = known(&rules.checkpoint_on);
            secrets.extend(rules.secrets.iter().filter_map(|name| registry.find(owner, name).ok()));
            for rule in &rules.headers {
                if rule.source == NO_SOURCE {
                    policy.no_headers.extend(rule.hosts.iter().flat_map(|host| Rule::parse(host, TLS_PORT)));
                } else {
                    secrets.extend(registry.as_secret(rule).ok().map(Arc::new));
                }
            }
            policy.grants = secrets.iter().map(|secret| secret.grant.clone()).collect();
        }
        memory.add(policy.size() + rules.headers.iter().map(header_rule_size).sum::<usize>());
        Self { policy, secrets, settings, _memory: memory }
    }

    pub fn deny_all(reason: &str) -> Self {
        let settings = Arc::new(Settings::deny_all(reason));
        let policy = Policy { limits: settings.limits.clone(), ..Policy::default() };
        Self { policy, secrets: Vec::new(), settings, _memory: Reservation::default() }
    }
}

/// A policy has its own copy of each header rule, both as it is stored and ready for use.
fn header_rule_size(rule: &SecretRecord) -> usize {
    size_of::<Secret>() + 2 * (rule.header.len() + rule.sealed.len())
}

/// Replaces each built-in profile with its stored rules. A denied one loses its methods, and so denies all.
fn expand(texts: &[String], rules: &Rules, settings: &Settings, is_denied: bool) -> Vec<String> {
    let mut expanded = Vec::new();
    for text in texts {
        let name = text.strip_prefix('@').filter(|name| !settings.has_profile(name));
        match name.and_then(|name| rules.profiles.get(name)) {
            None => expanded.push(text.clone()),
            Some(profile) => expanded.extend(profile.rules.iter().map(|rule| match rule.split_once(' ') {
                Some((_methods, location)) if is_denied => location.to_owned(),
                _ => rule.clone(),
            })),
        }
    }
    expanded
}
