//! One sandbox's rules and audit log, which outlast its VMs.

use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use airlock_common::OPERATOR;
use airlock_common::error::{Result, error};
use airlock_common::fence::Fence;
use airlock_common::locks::lock;
use airlock_common::task::BoxFuture;
use tokio::sync::watch;

use crate::audit::Audit;
use crate::effective_policy::EffectivePolicy;
use crate::gateway::{Gateway, check_count};
use crate::owners::{self, Revision};
use crate::policy::rule::{ALL_PORTS, Ports, Rule, WEB_PORTS};
use crate::questions::{Question, Questions};
use crate::rules::{Rules, RulesUpdate};
use crate::share::{Bandwidth, Reservation, Share, Turns};

/// A policy stays valid until the sandbox's revision differs from this one.
type CachedPolicy = (u64, Arc<EffectivePolicy>);

/// The argument is an escaped "METHOD host/path". The future is dropped if the guest hangs up.
pub type RequestHook = Arc<dyn Fn(String) -> BoxFuture<'static, ()> + Send + Sync>;

pub struct Egress {
    pub audit: Audit,
    pub(crate) gateway: Arc<Gateway>,
    pub(crate) questions: Questions,
    pub(crate) share: Share,
    owner: String,
    /// All of the owner's sandboxes add to this.
    reserved_bytes: Arc<AtomicU64>,
    revision: Arc<Revision>,
    rules: Mutex<(Rules, Option<CachedPolicy>)>,
    request_hook: Mutex<Option<RequestHook>>,
}

impl Egress {
    /// The log is kept in `folder`.
    pub fn new(gateway: &Arc<Gateway>, owner: &str, rules: Rules, folder: PathBuf) -> Arc<Self> {
        let (revision, reserved_bytes) = gateway.owners.add_sandbox(owner);
        Arc::new(Self {
            audit: Audit::new(folder),
            gateway: gateway.clone(),
            questions: Questions::default(),
            share: Share { turns: Turns::default(), bandwidth: Bandwidth::new(&gateway.network_rate) },
            owner: owner.into(),
            reserved_bytes,
            revision,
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
        let (given, clear, add) = match update {
            RulesUpdate::Set { rules, clear } => (rules, clear, false),
            RulesUpdate::Add(rules) => (rules, false, true),
        };
        let rules = current.updated(self.gateway.prepare(&self.owner, given)?, clear, add);
        check_count(&rules).map(|()| rules)
    }

    /// Returns what waits for an answer, oldest first.
    pub fn pending(&self) -> Vec<Question> {
        let mut questions = self.questions.list();
        // One that has just been approved may not have left yet.
        let effective = self.effective_policy();
        questions.retain(|question| effective.policy.asks_about(&question.to, None));
        questions
    }

    /// Checks that the rule would allow something that waits, and returns the update that approves it.
    pub fn approval(&self, rule: &str) -> Result<RulesUpdate> {
        let rule = self.answering_rule(rule, WEB_PORTS)?;
        let mut policy = self.effective_policy().policy.clone();
        policy.allow.push(rule.clone());
        if self.pending().iter().all(|question| policy.asks_about(&question.to, None)) {
            return Err(error!(Invalid, "{:?} does not open a private address; name the host", rule.text));
        }
        Ok(RulesUpdate::Add(Rules { allow: vec![rule.text], ..Rules::default() }))
    }

    /// Refuses what waits and matches the rule, and asks about it no more.
    pub fn reject(&self, rule: &str) -> Result<()> {
        let rule = self.answering_rule(rule, ALL_PORTS)?;
        if rule.is_http() {
            return Err(error!(
                Invalid,
                "a whole connection is rejected; leave out the methods and the path"
            ));
        }
        self.questions.reject(rule);
        Ok(())
    }

    fn answering_rule(&self, text: &str, default_ports: &[Ports]) -> Result<Rule> {
        let rule = Rule::parse(text, default_ports)?;
        let pending = self.pending();
        if pending.iter().any(|question| rule.covers(&question.to)) {
            return Ok(rule);
        }
        let waiting: Vec<_> = pending.iter().map(Question::rule).collect();
        Err(match waiting.is_empty() {
            true => error!(NotFound, "nothing waits for an answer"),
            false => error!(NotFound, "{text:?} covers nothing that waits, which is: {}", waiting.join(", ")),
        })
    }

    /// Open connections are checked against the new rules.
    pub fn set_rules(&self, rules: Rules) {
        *lock(&self.rules) = (rules, None);
        owners::revise(&self.revision);
    }

    /// The receiver hears of each change that could alter this sandbox's decisions.
    pub(crate) fn revisions(&self) -> watch::Receiver<u64> {
        self.revision.subscribe()
    }

    /// Returns an empty reservation of the owner's memory.
    pub(crate) fn reservation(&self) -> Reservation {
        Reservation::new(self.reserved_bytes.clone(), self.loaded_policy().settings.memory_quota(&self.owner))
    }

    /// The operator's sandboxes belong to no cluster, so no fence stops them.
    pub fn fence(&self) -> Option<&Fence> {
        (self.owner != OPERATOR).then_some(&self.gateway.fence)
    }

    pub fn check_fence(&self) -> Result<()> {
        self.fence().map_or(Ok(()), Fence::check)
    }

    /// Returns the policy for a new lookup, connection or request, which obeys the config as it is now.
    pub(crate) fn effective_policy(&self) -> Arc<EffectivePolicy> {
        self.gateway.refresh();
        self.loaded_policy()
    }

    /// Returns the policy without a look at the config's file.
    pub(crate) fn loaded_policy(&self) -> Arc<EffectivePolicy> {
        if self.check_fence().is_err() {
            return Arc::new(EffectivePolicy::deny_all("this node has no lease"));
        }
        let revision = *self.revision.borrow();
        let (rules, cached) = &mut *lock(&self.rules);
        cached.take_if(|(cached_revision, _)| *cached_revision != revision);
        let build = || {
            let memory = Reservation::new(self.reserved_bytes.clone(), None);
            (revision, Arc::new(self.gateway.effective_policy(&self.owner, rules, memory)))
        };
        cached.get_or_insert_with(build).1.clone()
    }
}
