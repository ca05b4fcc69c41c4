//! An owner's sandboxes, each of which has a timeout: making, forking and waking them.

use std::collections::BTreeMap;
use std::sync::Arc;

use airlock_common::config::BackendChoice;
use airlock_common::error::{Error, Result, error};
use airlock_common::progress::Progress;
use airlock_common::task::spawn_uncancellable;
use airlock_common::units;
use airlock_egress::Rules;
use airlock_vmm::Size;

use super::scope::Tenant;
use crate::account::{self, Usage};
use crate::launcher::RestoreOptions;
use crate::mounts::{Mount, Wanted};
use crate::records::{SandboxRecord, State, TimeoutPolicy, check_env_over, with_idempotency_key};
use crate::sandbox::{Request, Sandbox};
use crate::snapshot::Snapshot;
use crate::supervisor::{CreateRequest, ForkOptions, ForkSource};

/// SDKs send none that is longer.
const MAX_IDEMPOTENCY_KEY: usize = 255;

pub enum StartFrom {
    Template {
        name: String,
        size: Size,
        backend: BackendChoice,
    },
    /// The sandbox shows `shown_as` for its template.
    Snapshot {
        snapshot: Arc<Snapshot>,
        shown_as: String,
    },
}

pub struct NewSandbox {
    pub from: StartFrom,
    pub env: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
    pub egress: Rules,
    /// If there are none, a sandbox from a snapshot has that one's.
    pub mounts: Vec<Mount<Wanted>>,
    pub ttl_ms: u64,
    pub timeout_policy: TimeoutPolicy,
    /// The front end's own fields, as an object.
    pub notes: serde_json::Value,
}

impl Tenant {
    /// Makes a sandbox, unless one was made under the same idempotency key, on any node. `prepare` runs only if
    /// none was, so a retry succeeds even if the request would no longer be valid.
    pub async fn create<E: From<Error>>(
        &self,
        idempotency_key: Option<&str>,
        prepare: impl FnOnce() -> Result<NewSandbox, E>,
    ) -> Result<SandboxRecord, E> {
        let mut first_try = None;
        if let Some(key) = idempotency_key {
            if key.len() > MAX_IDEMPOTENCY_KEY {
                return Err(error!(
                    Invalid,
                    "give an idempotency key of up to {MAX_IDEMPOTENCY_KEY} characters"
                )
                .into());
            }
            first_try = Some(self.all.creating.lock(&format!("{} {key}", self.owner), || {}).await);
            if let Some(earlier) = self.earlier_create(key).await? {
                return Ok(earlier);
            }
        }
        // The store would refuse it too, but only once its VM had started.
        self.check_write_rate()?;
        let mut new = prepare()?;
        new.notes = with_idempotency_key(new.notes, idempotency_key);
        let tenant = self.clone();
        let creating = spawn_uncancellable(async move {
            let _first_try = first_try;
            Ok(tenant.create_now(new).await?.view().record)
        });
        let outcome = creating.await;
        if let (Err(_), Some(cluster), Some(key)) = (&outcome, &self.all.cluster, idempotency_key)
            && let Some(winner) = cluster.made_under(&self.owner, key)
            && winner.node() != Some(cluster.this_node())
        {
            return Ok(cluster.effective_record(&winner));
        }
        Ok(outcome?)
    }

    async fn earlier_create(&self, key: &str) -> Result<Option<SandboxRecord>> {
        let is_it =
            |record: &SandboxRecord| record.owner == self.owner && record.idempotency_key() == Some(key);
        if let Some(local) = self.supervisor().list().into_iter().find(|sandbox| sandbox.with_record(is_it)) {
            return Ok(Some(local.view().record));
        }
        let Some(cluster) = &self.all.cluster else { return Ok(None) };
        Ok(cluster.begin_create(&self.owner, key).await?.map(|record| cluster.effective_record(&record)))
    }

    async fn create_now(&self, new: NewSandbox) -> Result<Sandbox> {
        let NewSandbox { from, env, labels, egress, mounts, ttl_ms, timeout_policy, notes } = new;
        match from {
            StartFrom::Template { name, size, backend } => {
                let request = CreateRequest {
                    owner: self.owner.clone(),
                    template: name,
                    backend: Some(backend),
                    ttl_ms: Some(ttl_ms),
                    timeout_policy: Some(timeout_policy),
                    size,
                    env,
                    labels,
                    egress,
                    mounts,
                    notes,
                    ..CreateRequest::default()
                };
                self.supervisor().create(request, &Progress::silent()).await
            }
            StartFrom::Snapshot { snapshot, shown_as } => {
                self.check_owns(&snapshot.record.owner)?;
                let setup = &snapshot.record.setup;
                check_env_over(&[&setup.config.env, &setup.env], &env)?;
                let volumes = self.supervisor().volumes();
                let mounts = match mounts.is_empty() {
                    true => {
                        volumes.check_here(&setup.mounts, &self.config()?).map(|()| setup.mounts.clone())?
                    }
                    false => volumes.resolve(&self.owner, mounts, &self.config()?)?,
                };
                let adjust = move |record: &mut SandboxRecord| {
                    record.setup.mounts = mounts.clone();
                    record.setup.env.extend(env.clone());
                    record.setup.labels = labels.clone();
                    record.setup.egress = egress.clone();
                    record.setup.template = shown_as.clone();
                    record.timeout_policy = Some(timeout_policy);
                    record.notes = notes.clone();
                    record.expires_ms = Some(units::now_ms() + ttl_ms);
                };
                let source = ForkSource::Snapshot(snapshot);
                Ok(self
                    .supervisor()
                    .fork_from(source, 1, "", RestoreOptions::default(), Arc::new(adjust))
                    .await?
                    .remove(0))
            }
        }
    }

    /// In a cluster it may make fewer than `count`, though never none.
    pub async fn fork(&self, source: Sandbox, count: u32, ttl_ms: u64) -> Result<Vec<SandboxRecord>> {
        let parent = source.view().record;
        self.check_owns(&parent.owner)?;
        let config = self.config()?;
        let wanted = Usage::of(parent.setup.machine, true).times(count.into());
        account::check_fits(&config, &self.owner, wanted)?;
        // The nodes of a cluster would each admit their own part, and so make only some of the children.
        if self.all.cluster.is_some() {
            self.supervisor().ledger().check_room(&config, &self.owner, wanted)?;
        }
        let options = ForkOptions {
            timeout_policy: parent
                .timeout_policy
                .map(|policy| TimeoutPolicy { is_suspended: false, ..policy }),
            notes: with_idempotency_key(parent.notes, None),
            expires_ms: Some(units::now_ms() + ttl_ms),
        };
        let all = self.all.clone();
        spawn_uncancellable(async move {
            match &all.cluster {
                Some(cluster) => cluster.fork(source, count, options).await,
                None => all.supervisor.fork_with(ForkSource::Sandbox(source), count, options).await,
            }
        })
        .await
    }

    /// Makes all of the children on this node, or none.
    pub(crate) async fn fork_snapshot(
        &self,
        snapshot: Arc<Snapshot>,
        count: u32,
        ttl_ms: u64,
        timeout_policy: TimeoutPolicy,
    ) -> Result<Vec<SandboxRecord>> {
        self.check_owns(&snapshot.record.owner)?;
        self.check_write_rate()?;
        let supervisor = self.supervisor().clone();
        supervisor.volumes().check_here(&snapshot.record.setup.mounts, &self.config()?)?;
        let options = ForkOptions {
            timeout_policy: Some(timeout_policy),
            notes: with_idempotency_key(snapshot.record.notes.clone(), None),
            expires_ms: Some(units::now_ms() + ttl_ms),
        };
        let source = ForkSource::Snapshot(snapshot);
        spawn_uncancellable(async move { supervisor.fork_with(source, count, options).await }).await
    }

    /// Sees that a sandbox runs, with at least `ttl_ms` left. One that is lost boots from its disk. Returns
    /// whether it had to be started.
    pub async fn connect(&self, sandbox: &Sandbox, mut options: RestoreOptions, ttl_ms: u64) -> Result<bool> {
        // A pause that is under way must end first.
        sandbox.request(Request::Barrier).await?;
        let record = sandbox.view().record;
        if !record.is_running() {
            self.check_config()?;
            options.cold |= matches!(record.state, State::Lost { .. });
            sandbox.request(Request::Resume(options)).await?;
        }
        // The end of a suspension brings a default time, which the caller's replaces.
        sandbox.set_timeout(ttl_ms, record.is_suspended()).await?;
        Ok(!record.is_running())
    }
}
