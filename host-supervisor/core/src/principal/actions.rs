//! The requests that change a sandbox. Each runs to its end, even if the caller goes away.

use std::collections::BTreeMap;

use airlock_common::config::BackendChoice;
use airlock_common::error::{Error, Result, error};
use airlock_common::ids::Named;
use airlock_common::progress::Progress;
use airlock_common::refusal::Refusal;
use airlock_common::task::spawn_uncancellable;
use airlock_egress::{Rules, RulesUpdate};

use super::scope::Principal;
use crate::launcher::RestoreOptions;
use crate::records::{SandboxRecord, State, TimeoutPolicy};
use crate::sandbox::{Request, Sandbox};
use crate::supervisor::{CreateRequest, ForkRequest};
use crate::template;
use crate::tenant::{NewSandbox, StartFrom};

/// Every sandbox of an owner has a timeout. A person is slower than a program, and so gets a long one.
const TTL_MS: u64 = 60 * 60 * 1000;
const PAUSES: TimeoutPolicy = TimeoutPolicy {
    pauses: true,
    keeps_memory: true,
    wakes: false,
    renewal_ms: TTL_MS,
    retention_ms: None,
    is_suspended: false,
};

pub struct SandboxSpec {
    pub template: String,
    /// Only the operator's sandboxes have names.
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub allow: Vec<String>,
    pub ask: bool,
}

impl Principal {
    fn restore_options(&self) -> RestoreOptions {
        RestoreOptions { backend: self.backend, ..RestoreOptions::default() }
    }

    fn check_may_write(&self) -> Result<()> {
        self.tenant
            .as_ref()
            .map_or(Ok(()), |tenant| tenant.check_config().and_then(|()| tenant.check_write_rate()))
    }

    /// A profile may name the operator's private mirrors.
    fn check_rules(&self, allow: &[String]) -> Result<()> {
        match allow.iter().find(|rule| rule.starts_with('@')) {
            Some(profile) if self.tenant.is_some() => Err(error!(
                Invalid,
                "{profile:?} is a profile, which only the operator can use; name the hosts"
            )),
            _ => Ok(()),
        }
    }

    fn has_template(&self, name: &str) -> Result<bool> {
        Ok(template::is_built_in(name) || self.templates()?.iter().any(|known| known.name == name))
    }

    pub async fn create(&self, spec: SandboxSpec) -> Result<SandboxRecord> {
        let SandboxSpec { template, name, labels, allow, ask } = spec;
        self.check_may_write()?;
        self.check_rules(&allow)?;
        // The supervisor would take an unknown name for an image, and fetch that.
        if !self.has_template(&template)? {
            return Err(Refusal::NoTemplate(template).into_error());
        }
        let egress = Rules { allow, ask, ..Rules::default() };
        let Some(tenant) = &self.tenant else {
            let owner = self.owner().into();
            let backend = self.backend;
            let request =
                CreateRequest { owner, name, template, backend, labels, egress, ..Default::default() };
            let supervisor = self.supervisor.clone();
            let creating =
                async move { Ok(supervisor.create(request, &Progress::silent()).await?.view().record) };
            return spawn_uncancellable(creating).await;
        };
        if !name.is_empty() {
            return Err(error!(Invalid, "a key's sandboxes have no names; give a label"));
        }
        let backend = self.backend.unwrap_or(BackendChoice::Auto);
        let new = NewSandbox {
            from: StartFrom::Template { name: template, size: Default::default(), backend },
            env: BTreeMap::new(),
            labels,
            egress,
            mounts: Vec::new(),
            ttl_ms: TTL_MS,
            timeout_policy: PAUSES,
            notes: serde_json::json!({}),
        };
        tenant.create::<Error>(None, || Ok(new)).await
    }

    pub async fn pause(&self, id: &str) -> Result<()> {
        let sandbox = self.sandbox(id)?;
        let Some(tenant) = &self.tenant else {
            return sandbox.request(Request::Pause { wakes: false }).await;
        };
        tenant.check_write_rate()?;
        sandbox.request(Request::Suspend { keep_memory: true }).await
    }

    /// A sandbox that is lost boots from its disk.
    pub async fn resume(&self, id: &str) -> Result<()> {
        let sandbox = self.sandbox(id)?;
        let options = self.restore_options();
        match &self.tenant {
            Some(tenant) => tenant.connect(&sandbox, options, TTL_MS).await.map(drop),
            None => {
                let cold = sandbox.with_record(|record| matches!(record.state, State::Lost { .. }));
                sandbox.request(Request::Resume(RestoreOptions { cold, ..options })).await
            }
        }
    }

    pub async fn remove(&self, id: &str) -> Result<()> {
        self.sandbox(id)?.request(Request::Remove).await
    }

    /// Returns the checkpoint's id.
    pub async fn take_checkpoint(&self, id: &str, name: String) -> Result<String> {
        let sandbox = self.sandbox(id)?;
        self.check_may_write()?;
        // An owner starts sandboxes from either by the same field.
        if self.tenant.is_some() && self.has_template(&name)? {
            return Err(error!(AlreadyExists, "a template is named {name:?}; choose another name"));
        }
        Ok(sandbox.snapshot(Some(name)).await?.record.id.clone())
    }

    pub async fn roll_back(&self, id: &str, checkpoint: &str) -> Result<()> {
        let sandbox = self.sandbox(id)?;
        let checkpoint = self.checkpoint(checkpoint)?;
        self.check_may_write()?;
        let supervisor = self.supervisor.clone();
        let options = self.restore_options();
        spawn_uncancellable(
            async move { supervisor.roll_back(&sandbox, checkpoint.id(), options, false).await },
        )
        .await
    }

    pub async fn fork(&self, id: &str, count: u32, name_prefix: String) -> Result<Vec<SandboxRecord>> {
        let sandbox = self.sandbox(id)?;
        match &self.tenant {
            Some(tenant) => tenant.fork(sandbox, count, TTL_MS).await,
            None => self.fork_as_operator(id, count, name_prefix).await,
        }
    }

    pub async fn fork_checkpoint(
        &self,
        id: &str,
        count: u32,
        name_prefix: String,
    ) -> Result<Vec<SandboxRecord>> {
        let checkpoint = self.checkpoint(id)?;
        match &self.tenant {
            Some(tenant) => tenant.fork_snapshot(checkpoint, count, TTL_MS, PAUSES).await,
            None => self.fork_as_operator(id, count, name_prefix).await,
        }
    }

    async fn fork_as_operator(
        &self,
        id: &str,
        count: u32,
        name_prefix: String,
    ) -> Result<Vec<SandboxRecord>> {
        let options = self.restore_options();
        let request =
            ForkRequest { source: id.into(), count, name_prefix, options, with_secrets: true, hold: false };
        let supervisor = self.supervisor.clone();
        let children = spawn_uncancellable(async move { supervisor.fork(request).await }).await?;
        Ok(children.iter().map(|child: &Sandbox| child.view().record).collect())
    }

    /// Approves or rejects what waits and matches the rule.
    pub async fn answer(&self, id: &str, rule: &str, approve: bool) -> Result<()> {
        let sandbox = self.sandbox(id)?;
        if !approve {
            return sandbox.egress.reject(rule);
        }
        self.set_egress(&sandbox, sandbox.egress.approval(rule)?).await
    }

    pub async fn allow(&self, id: &str, allow: Vec<String>) -> Result<()> {
        let sandbox = self.sandbox(id)?;
        self.check_rules(&allow)?;
        self.set_egress(&sandbox, RulesUpdate::Add(Rules { allow, ..Rules::default() })).await
    }

    async fn set_egress(&self, sandbox: &Sandbox, update: RulesUpdate) -> Result<()> {
        self.check_may_write()?;
        let request = if self.tenant.is_some() { Request::SetEgressWithinQuota } else { Request::SetEgress };
        sandbox.request(request(update)).await
    }
}
