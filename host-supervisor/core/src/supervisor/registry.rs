//! Puts the core's parts together, and keeps the list of sandboxes.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use airlock_common::config::Config;
use airlock_common::error::{Context, Result};
use airlock_common::fence::Fence;
use airlock_common::home::{Folder, Home};
use airlock_common::ids::{self, Named};
use airlock_common::locks::lock;
use airlock_common::refusal::Refusal;
use airlock_egress::{Egress, Gateway};
use tokio::sync::{RwLock, RwLockReadGuard, mpsc, watch};
use tokio::task::JoinSet;

use super::new_disks;
use crate::account::{self, Ledger, Requests};
use crate::disk_guard::DiskGuard;
use crate::history::History;
use crate::keys::Keys;
use crate::launcher::Launcher;
use crate::live_vm::LiveVm;
use crate::monitor::Monitor;
use crate::mounts::VolumeRecord;
use crate::pool::Pool;
use crate::records::SandboxRecord;
use crate::remote::{Remote, RemoteStorage};
use crate::sandbox::{Dependencies, Hooks, Initial, Origin, Request, Sandbox};
use crate::secrets::Secrets;
use crate::snapshot::Snapshots;
use crate::store::Store;
use crate::template::{BuildVms, Caches, Templates};
use crate::volumes::Volumes;

/// The supervisor owns the parts, and gives each what it needs. No part sees the supervisor.
pub struct Supervisor {
    pub(super) home: Home,
    pub(super) store: Arc<Store>,
    pub(super) launcher: Arc<Launcher>,
    pub(super) gateway: Arc<Gateway>,
    pub(super) ledger: Ledger,
    pub(super) monitor: Arc<Monitor>,
    pub(super) history: Arc<History>,
    pub(super) snapshots: Arc<Snapshots>,
    pub(super) templates: Templates,
    pub(super) volumes: Arc<Volumes>,
    pub(super) pool: Arc<Pool>,
    pub(super) new_disks: mpsc::UnboundedSender<PathBuf>,
    pub(super) storage: Option<Arc<dyn RemoteStorage>>,
    /// This host's name in its cluster.
    pub(super) node: Option<String>,
    keys: Keys,
    secrets: Arc<Secrets>,
    fence: Fence,
    for_sandboxes: Arc<Dependencies>,
    registry: Mutex<Registry>,
    /// Work that creates unrecorded files holds this for reading. `shutdown` and `gc` write, and so wait.
    pub(super) work: RwLock<()>,
    /// Each dependent checkpoint's task holds a receiver until the checkpoint is removed.
    pub(super) exiting: watch::Sender<bool>,
}

#[derive(Default)]
pub(super) struct Registry {
    pub sandboxes: HashMap<String, Sandbox>,
    /// The names of sandboxes that are being made.
    pub reserved: HashSet<String>,
}

/// Holds a name for a sandbox that is being made.
pub(super) struct Reservation<'a>(&'a Supervisor, String);

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.0.registry().reserved.remove(&self.1);
    }
}

impl Supervisor {
    /// Takes over what the last supervisor left. `agent` is the binary that each cold boot gets as its init.
    pub async fn open(
        home: Home,
        store: Store,
        agent: &'static [u8],
        remote: Option<Remote>,
    ) -> Result<Arc<Self>> {
        let store = Arc::new(store.with_shared(remote.as_ref().map(|remote| remote.records.clone())));
        let ledger = store.ledger().clone();
        ledger.add_meter(&store);
        let storage = remote.as_ref().map(|remote| remote.storage.clone());
        let fence = remote.as_ref().map(|remote| remote.fence.clone()).unwrap_or_default();
        let snapshots = Arc::new(Snapshots::load(&home, store.clone(), storage.clone())?);
        let keys = Keys::load(&home, store.clone())?;
        let gateway = Gateway::open(&home, fence.clone())?;
        let launcher = Arc::new(Launcher::new(home.clone(), agent, storage.clone()));
        let monitor = Arc::new(Monitor::default());
        let for_history = gateway.clone();
        let history =
            History::new(home.clone(), Box::new(move |owner| for_history.secrets.known_values(owner)));
        ledger.add_meter(&snapshots);
        ledger.add_meter(&history);
        let build_vms = BuildVms {
            caches: Caches::load(&home, &ledger),
            home: home.clone(),
            launcher: launcher.clone(),
            ledger: ledger.clone(),
            gateway: gateway.clone(),
            cache_locks: Arc::default(),
        };
        let for_sandboxes = Arc::new(Dependencies {
            home: home.clone(),
            store: store.clone(),
            launcher: launcher.clone(),
            snapshots: snapshots.clone(),
            monitor: monitor.clone(),
            storage: storage.clone(),
            disk_guard: DiskGuard::start(&home).context("watching the host's disk")?,
        });
        let supervisor = Arc::new(Self {
            secrets: Secrets::load(&home, store.clone(), gateway.clone(), &ledger)?,
            templates: Templates::new(build_vms, store.clone(), storage.clone()),
            volumes: Volumes::load(&home, store.clone(), remote.as_ref().map(|remote| remote.node.clone()))?,
            pool: Arc::new(Pool::new(home.clone(), gateway.clone(), monitor.clone())),
            new_disks: new_disks::start(store.clone()),
            node: remote.map(|remote| remote.node),
            registry: Mutex::default(),
            work: RwLock::default(),
            exiting: watch::Sender::new(false),
            home,
            store,
            launcher,
            gateway,
            ledger,
            monitor,
            history,
            snapshots,
            storage,
            keys,
            fence,
            for_sandboxes,
        });
        supervisor.ledger.add_meter(&supervisor.pool);
        supervisor.templates.reload()?;
        supervisor.recover().await?;
        tokio::spawn(supervisor.history.clone().maintain());
        tokio::spawn(supervisor.pool.clone().maintain());
        tokio::spawn(supervisor.clone().keep_templates_warm());
        Ok(supervisor)
    }

    pub fn home(&self) -> &Home {
        &self.home
    }

    pub fn launcher(&self) -> &Launcher {
        &self.launcher
    }

    pub fn gateway(&self) -> &Gateway {
        &self.gateway
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn requests(&self) -> &Requests {
        self.store.requests()
    }

    pub fn monitor(&self) -> &Monitor {
        &self.monitor
    }

    pub fn snapshots(&self) -> &Arc<Snapshots> {
        &self.snapshots
    }

    pub fn templates(&self) -> &Templates {
        &self.templates
    }

    pub fn keys(&self) -> &Keys {
        &self.keys
    }

    pub fn secrets(&self) -> &Secrets {
        &self.secrets
    }

    pub fn volumes(&self) -> &Arc<Volumes> {
        &self.volumes
    }

    /// Unless `is_forced`, it refuses while a sandbox on this host has the volume mounted.
    pub async fn remove_volume(&self, volume: &VolumeRecord, is_forced: bool) -> Result<()> {
        let has_it =
            |record: &SandboxRecord| record.setup.mounts.iter().any(|mount| mount.volume() == Some(volume));
        match self.list().iter().find(|sandbox| !is_forced && sandbox.with_record(has_it)) {
            Some(user) => {
                Err(Refusal::VolumeInUse { name: volume.name.clone(), sandbox: user.id().into() }
                    .into_error())
            }
            None => self.volumes.remove(volume).await,
        }
    }

    pub fn fence(&self) -> &Fence {
        &self.fence
    }

    /// Returns the templates that the pool keeps spares of.
    pub fn pooled_templates(&self) -> BTreeSet<String> {
        self.pool.templates_in_demand()
    }

    /// Fails if no create would be admitted, however small.
    pub fn check_room(&self, config: &Config) -> Result<()> {
        self.launcher.check_open().and_then(|()| account::check_free(&self.home, &config.limits, true))
    }

    /// Takes in what other nodes have changed.
    pub async fn reload_shared(&self) -> Result<()> {
        tokio::task::block_in_place(|| self.keys.reload())?;
        self.secrets.reload()?;
        self.volumes.reload()?;
        self.templates.reload()?;
        self.snapshots.reload()
    }

    pub(super) fn new_egress(&self, record: &SandboxRecord) -> (Arc<Egress>, Hooks) {
        let folder = self.home.entry(Folder::Sandboxes, &record.id);
        let egress = Egress::new(&self.gateway, &record.owner, record.setup.egress.clone(), folder);
        let hooks = Hooks::install(&egress, self.history.clone(), record);
        (egress, hooks)
    }

    pub(super) fn registry(&self) -> MutexGuard<'_, Registry> {
        lock(&self.registry)
    }

    /// An empty name needs no reservation.
    pub(super) fn reserve(&self, name: &str) -> Result<Option<Reservation<'_>>> {
        if name.is_empty() {
            return Ok(None);
        }
        ids::check_name(name)?;
        let mut registry = self.registry();
        let taken =
            registry.sandboxes.values().any(|sandbox| sandbox.name() == name && !sandbox.is_removed());
        if taken || !registry.reserved.insert(name.into()) {
            return Err(Refusal::SandboxNameTaken(name.into()).into_error());
        }
        Ok(Some(Reservation(self, name.into())))
    }

    pub(super) async fn begin_work(&self) -> Result<RwLockReadGuard<'_, ()>> {
        let working = self.work.read().await;
        self.launcher.check_open().map(|()| working)
    }

    pub(super) fn register(self: &Arc<Self>, initial: Initial) -> Sandbox {
        let (sandbox, task) = Sandbox::new(self.for_sandboxes.clone(), initial);
        let supervisor = self.clone();
        let id = sandbox.id().to_owned();
        self.registry().sandboxes.insert(id.clone(), sandbox.clone());
        tokio::spawn(async move {
            task.await;
            // It may have left for another node, and come back.
            if let Entry::Occupied(entry) = supervisor.registry().sandboxes.entry(id)
                && entry.get().is_removed()
            {
                entry.remove();
            }
        });
        sandbox
    }

    /// Prepares a sandbox that has a record already, and so passes no admission.
    pub(super) fn existing(&self, record: SandboxRecord, live: Option<LiveVm>) -> Initial {
        let (egress, hooks) = self.new_egress(&record);
        let allocation = self.ledger.allocation(&record.owner);
        Initial { record, live, egress, hooks, allocation, origin: Origin::Record }
    }

    /// Announces what happened to a sandbox before it had a task.
    pub(super) fn emit_event(&self, initial: &Initial, kind: &'static str, detail: &str) {
        self.monitor.emit_event(kind, &initial.record, detail);
        initial.hooks.recorder.event(kind, detail);
    }

    /// Adds a sandbox that has come from another node, without its files.
    pub async fn receive(self: &Arc<Self>, record: SandboxRecord) -> Result<Sandbox> {
        std::fs::create_dir_all(self.home.entry(Folder::Sandboxes, &record.id))
            .context("making the sandbox's folder")?;
        self.store.put_local(&record).await?;
        let initial = self.existing(record, None);
        self.emit_event(&initial, "arrived", "");
        Ok(self.register(initial))
    }

    pub fn list(&self) -> Vec<Sandbox> {
        self.registry().sandboxes.values().filter(|sandbox| !sandbox.is_removed()).cloned().collect()
    }

    /// Finds a sandbox by its whole id only.
    pub fn get(&self, id: &str) -> Option<Sandbox> {
        self.registry().sandboxes.get(id).filter(|sandbox| !sandbox.is_removed()).cloned()
    }

    /// Finds a sandbox by its id, its name, or a prefix of its id.
    pub fn find(&self, wanted: &str) -> Result<Sandbox> {
        if let Some(sandbox) = self.get(wanted) {
            return Ok(sandbox);
        }
        let registry = self.registry();
        let found = ids::find(wanted, registry.sandboxes.values().filter(|sandbox| !sandbox.is_removed()))?;
        found.cloned().ok_or_else(|| Refusal::NoSandbox(wanted.into()).into_error())
    }

    /// Removes what no later supervisor would use, and stores the last of the history. The process must end next.
    pub async fn prepare_to_exit(&self) {
        std::mem::forget(self.pool.close().await);
        self.remove_dependent_checkpoints().await;
        self.launcher.reaper.finish().await;
        tokio::task::block_in_place(|| self.history.flush());
    }

    /// Pauses every sandbox. If one can't be paused, the supervisor stays open.
    pub async fn shut_down(&self) -> Result<()> {
        let _no_builds = self.templates.stop_builds().await;
        let _no_work = self.work.write().await;
        self.launcher.set_shutting_down(true);
        let mut stopping = JoinSet::new();
        for sandbox in self.list() {
            let request = if sandbox.with_record(|record| record.ephemeral) {
                Request::Remove
            } else {
                Request::Pause { wakes: true }
            };
            stopping.spawn(async move {
                let outcome = sandbox.request(request).await;
                if sandbox.is_removed() {
                    Ok(())
                } else {
                    outcome.map_err(|error| error.with_prefix(sandbox.id()))
                }
            });
        }
        let outcome: Result<()> = stopping.join_all().await.into_iter().collect();
        self.launcher.reaper.finish().await;
        self.launcher.set_shutting_down(outcome.is_ok());
        outcome
    }
}
