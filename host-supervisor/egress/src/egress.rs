//! One sandbox's rules and audit log, which outlast its VMs.

use std::path::PathBuf;
use std::pin::Pin;
use std::sync::{Arc, Mutex};

use airlock_common::OPERATOR;
use airlock_common::error::Result;
use airlock_common::locks::lock;

use crate::audit::Audit;
use crate::effective_policy::EffectivePolicy;
use crate::gateway::Gateway;
use crate::rules::{Rules, RulesUpdate};

/// A policy stays valid until the gateway's revision differs from this one.
type CachedPolicy = (u64, Arc<EffectivePolicy>);

/// The argument is an escaped "METHOD host/path". The future is dropped if the guest hangs up.
pub type RequestHook = Arc<dyn Fn(String) -> Pin<Box<dyn Future<Output = ()> + Send>> + Send + Sync>;

pub struct Egress {
    pub audit: Audit,
    pub(crate) gateway: Arc<Gateway>,
    owner: String,
    rules: Mutex<(Rules, Option<CachedPolicy>)>,
    request_hook: Mutex<Option<RequestHook>>,
}

impl Egress {
    /// The log is kept in `folder`.
    pub fn new(gateway: &Arc<Gateway>, owner: &str, rules: Rules, folder: PathBuf) -> Arc<Self> {
        Arc::new(Self {
            audit: Audit::new(folder),
            gateway: gateway.clone(),
            owner: owner.into(),
            rules: Mutex::new((rules, None)),
            request_hook: Mutex::default(),
        })
    }

    /// Each allowed request that matches [`Rules::checkpoint_on`] waits for the hook before any of it is sent.
    pub fn set_request_hook(&self, hook: RequestHook) {
        *lock(&self.request_hook) = Some(hook);
    }

    pub(crate) fn request_hook(&self) -> Option<RequestHook> {
        lock(&self.request_hook).clone()
    }

    /// Returns the CA that the guest must trust, as PEM.
    pub fn ca_certificate(&self) -> &str {
        self.gateway.ca_certificate()
    }

    /// Checks an update, and returns the rules that it would leave.
    pub fn updated_rules(&self, current: &Rules, update: RulesUpdate) -> Result<Rules> {
        let RulesUpdate::Set { rules: given, clear } = update;
        self.gateway.check(&self.owner, &given)?;
        let mut rules = current.clone();
        for (list, given) in [
            (&mut rules.allow, given.allow),
            (&mut rules.deny, given.deny),
            (&mut rules.secrets, given.secrets),
            (&mut rules.checkpoint_on, given.checkpoint_on),
        ] {
            if clear || !given.is_empty() {
                *list = given;
            }
        }
        rules.headers.retain(|_| !clear);
        Ok(rules)
    }

    /// Open connections are checked against the new rules.
    pub fn set_rules(&self, rules: Rules) {
        *lock(&self.rules) = (rules, None);
        self.gateway.revise();
    }

    /// The operator's sandboxes belong to no cluster, so no fence stops them.
    pub fn check_fence(&self) -> Result<()> {
        if self.owner == OPERATOR { Ok(()) } else { self.gateway.fence.check() }
    }

    pub(crate) fn effective_policy(&self) -> Arc<EffectivePolicy> {
        if self.check_fence().is_err() {
            return Arc::new(EffectivePolicy::deny_all("this node has no lease"));
        }
        let revision = self.gateway.revision();
        let (rules, cached) = &mut *lock(&self.rules);
        cached.take_if(|(cached_revision, _)| *cached_revision != revision);
        cached
            .get_or_insert_with(|| (revision, Arc::new(self.gateway.effective_policy(&self.owner, rules))))
            .1
            .clone()
    }
}
