//! Combines a sandbox's rules with the secrets and the operator's settings, as they are at one moment.

use std::sync::Arc;

use crate::policy::Policy;
use crate::policy::rule::{ALL_PORTS, WEB_PORTS};
use crate::rules::Rules;
use crate::secrets::{Secret, Secrets};
use crate::settings::Settings;

pub struct EffectivePolicy {
    pub policy: Policy,
    /// These are in the order of the policy's grants.
    pub secrets: Vec<Arc<Secret>>,
    pub settings: Arc<Settings>,
}

impl EffectivePolicy {
    /// A secret or an allowed profile that has been removed grants nothing. If a denied profile has been
    /// removed, nothing is allowed, since what it denied is unknown.
    pub fn new(owner: &str, rules: &Rules, settings: Arc<Settings>, registry: &Secrets) -> Self {
        let mut policy = Policy { limits: settings.limits.clone(), ..Policy::default() };
        let mut secrets = Vec::new();
        if let Ok(deny) = settings.rules(&rules.deny, ALL_PORTS) {
            policy.deny = deny;
            let known = |texts: &[String]| {
                texts.chunks(1).filter_map(|rule| settings.rules(rule, WEB_PORTS).ok()).flatten().collect()
            };
            policy.allow = known(&rules.allow);
            policy.checkpoint_on = known(&rules.checkpoint_on);
            secrets.extend(rules.secrets.iter().filter_map(|name| registry.find(owner, name).ok()));
            secrets
                .extend(rules.headers.iter().filter_map(|rule| registry.as_secret(rule).ok().map(Arc::new)));
            policy.grants = secrets.iter().map(|secret| secret.grant.clone()).collect();
        }
        Self { policy, secrets, settings }
    }

    pub fn deny_all(reason: &str) -> Self {
        let settings = Arc::new(Settings::deny_all(reason));
        let policy = Policy { limits: settings.limits.clone(), ..Policy::default() };
        Self { policy, secrets: Vec::new(), settings }
    }
}
