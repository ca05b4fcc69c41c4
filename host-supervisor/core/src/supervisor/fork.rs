//! Makes sandboxes that go on from another's memory and disk, each under a new identity.

use std::collections::BTreeMap;
use std::sync::Arc;

use airlock_common::config::Config;
use airlock_common::error::{ErrorKind, Result, error};
use airlock_common::ids::Named;
use airlock_common::procfs;
use airlock_common::refusal::Refusal;
use airlock_common::task::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tracing::Instrument;

use super::launch::new_record;
use super::registry::Supervisor;
use crate::launcher::RestoreOptions;
use crate::layout::DISK_FILE;
use crate::records::{ForkedFrom, SandboxRecord, TimeoutPolicy, with_idempotency_key};
use crate::sandbox::Sandbox;
use crate::snapshot::Snapshot;

pub const MAX_FORKS: u32 = 256;

type Adjust = Arc<dyn Fn(&mut SandboxRecord) + Send + Sync>;

/// What forks are copies of.
pub enum ForkSource {
    Sandbox(Sandbox),
    Snapshot(Arc<Snapshot>),
}

/// The operator's request for forks.
pub struct ForkRequest {
    /// This names a sandbox or a checkpoint.
    pub source: String,
    pub count: u32,
    /// Unless this is empty, the children are named PREFIX-1, PREFIX-2 and so on.
    pub name_prefix: String,
    pub options: RestoreOptions,
    pub with_secrets: bool,
    pub hold: bool,
}

/// What an owner's forks get, besides their source's state. Nodes send it to each other.
#[derive(Clone, Serialize, Deserialize)]
pub struct ForkOptions {
    #[serde(rename = "lease")]
    pub timeout_policy: Option<TimeoutPolicy>,
    pub notes: serde_json::Value,
    pub expires_ms: Option<u64>,
}

impl ForkOptions {
    /// A cluster records the children of one key only once.
    pub fn under_key(self, idempotency_key: &str) -> Self {
        Self { notes: with_idempotency_key(self.notes, Some(idempotency_key)), ..self }
    }
}

/// Forks must run to their end, since they clean up after a failure.
impl Supervisor {
    /// Forks a sandbox or a checkpoint. It makes all of the children, or none.
    pub async fn fork(self: &Arc<Self>, request: ForkRequest) -> Result<Vec<Sandbox>> {
        let ForkRequest { source, count, name_prefix, options, with_secrets, hold } = request;
        let adjust = move |record: &mut SandboxRecord| {
            record.setup.egress.secrets.retain(|_| with_secrets);
            record.setup.egress.headers.retain(|_| with_secrets);
            record.is_held = hold;
        };
        self.fork_from(self.find_fork_source(&source)?, count, &name_prefix, options, Arc::new(adjust)).await
    }

    /// Makes all of the children, or none, and returns their records.
    pub async fn fork_with(
        self: &Arc<Self>,
        source: ForkSource,
        count: u32,
        options: ForkOptions,
    ) -> Result<Vec<SandboxRecord>> {
        let adjust = move |record: &mut SandboxRecord| {
            record.timeout_policy = options.timeout_policy;
            record.notes = options.notes.clone();
            record.expires_ms = options.expires_ms;
        };
        let children = self.fork_from(source, count, "", RestoreOptions::default(), Arc::new(adjust)).await?;
        Ok(children.iter().map(|child| child.view().record).collect())
    }

    /// `adjust` sees each child's record before the child starts.
    pub(crate) fn fork_from<'a>(
        self: &'a Arc<Self>,
        source: ForkSource,
        count: u32,
        name_prefix: &'a str,
        options: RestoreOptions,
        adjust: Adjust,
    ) -> BoxFuture<'a, Result<Vec<Sandbox>>> {
        Box::pin(async move {
            if count > MAX_FORKS {
                return Err(error!(Invalid, "{count} forks are too many; make up to {MAX_FORKS} at a time"));
            }
            let name = |number| {
                if name_prefix.is_empty() { String::new() } else { format!("{name_prefix}-{number}") }
            };
            let names: Vec<String> = (1..=count.max(1)).map(name).collect();
            let _names = names.iter().map(|name| self.reserve(name)).collect::<Result<Vec<_>>>()?;
            let (owner, machine) = match &source {
                ForkSource::Sandbox(sandbox) => (sandbox.owner(), sandbox.view().record.setup.machine),
                ForkSource::Snapshot(snapshot) => {
                    (snapshot.record.owner.clone(), snapshot.record.setup.machine)
                }
            };
            let machine = machine.resized(options.size)?;
            let config = Config::load(&self.home)?;
            let mut allocations: Vec<_> = names.iter().map(|_| self.ledger.allocation(&owner)).collect();
            let mut claim = |machine| {
                allocations
                    .iter_mut()
                    .try_for_each(|allocation| allocation.claim(&self.home, &config, machine))
            };
            claim(machine)?;
            let _working = self.begin_work().await?;
            let (source_id, snapshot) = match source {
                ForkSource::Sandbox(sandbox) => (sandbox.id().to_owned(), sandbox.snapshot(None).await?),
                ForkSource::Snapshot(snapshot) => (snapshot.id().to_owned(), snapshot),
            };
            let _image = self.templates.pin_image(&snapshot.record.setup.image);
            self.snapshots.fetch_files(&snapshot).await?;
            let mut setup = snapshot.record.setup.clone();
            let disk = snapshot.folder.join(DISK_FILE);
            let saved = snapshot.record.memory();
            let plan =
                Arc::new(self.launcher.plan(&mut setup, saved, &snapshot.folder, &disk, options).await?);
            // The source may have been resized while this waited for its snapshot.
            if setup.machine != machine {
                claim(setup.machine)?;
            }

            // More at once would only make each so slow as to miss its deadlines.
            let permits = Arc::new(Semaphore::new(2 * procfs::cpus()));
            let mut starting = JoinSet::new();
            let forked_from = ForkedFrom {
                sandbox: snapshot.record.sandbox.clone(),
                checkpoint: (source_id == snapshot.id()).then(|| source_id.clone()),
            };
            for (number, (name, allocation)) in names.into_iter().zip(allocations).enumerate() {
                let mut record = SandboxRecord {
                    name,
                    parent: snapshot.as_parent(),
                    forked_from: Some(forked_from.clone()),
                    ..new_record(owner.clone(), setup.clone())
                };
                let supervisor = self.clone();
                let snapshot = snapshot.clone();
                let plan = plan.clone();
                let permits = permits.clone();
                let adjust = adjust.clone();
                starting.spawn(
                    async move {
                        let _permit = permits.acquire().await.ok()?;
                        adjust(&mut record);
                        let started =
                            supervisor.start(&record, &snapshot.folder, &snapshot.record.names, &plan).await;
                        let started = started.inspect_err(|_| permits.close());
                        Some((number, started.map(|started| (started, allocation))))
                    }
                    .in_current_span(),
                );
            }
            let in_order: BTreeMap<_, _> = starting.join_all().await.into_iter().flatten().collect();
            self.commit_new(in_order.into_values().collect(), Some(&source_id)).await
        })
    }

    fn find_fork_source(&self, source: &str) -> Result<ForkSource> {
        let is_exact = |found: &dyn Named| [found.id(), found.name()].contains(&source);
        match (self.find(source), self.snapshots.find(source)) {
            (Ok(sandbox), Ok(checkpoint)) if is_exact(&sandbox) == is_exact(&checkpoint) => {
                let one = sandbox.id();
                let other = checkpoint.id();
                Err(error!(
                    Invalid,
                    "{source:?} is both sandbox {one} and checkpoint {other}; give one of those ids"
                ))
            }
            (Ok(sandbox), Ok(_)) if is_exact(&sandbox) => Ok(ForkSource::Sandbox(sandbox)),
            (_, Ok(checkpoint)) => Ok(ForkSource::Snapshot(checkpoint)),
            (Ok(sandbox), Err(_)) => Ok(ForkSource::Sandbox(sandbox)),
            (Err(error), _) | (_, Err(error)) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => Err(Refusal::NoForkSource(source.into()).into_error()),
        }
    }
}
