//! The checks of owner.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use airlock_common::config::Config;
use airlock_common::error::{Result, error};
use airlock_common::locks::KeyedLocks;
use airlock_common::task::spawn_uncancellable;
use airlock_egress::secrets::{Filling, NewSecret, Secret, Source};
use airlock_egress::{Rules, SecretRecord};

use super::build_jobs::BuildJobs;
use crate::cluster::Cluster;
use crate::history::{Entry, Page};
use crate::records::{SandboxRecord, TemplateRecord};
use crate::sandbox::Sandbox;
use crate::snapshot::Snapshot;
use crate::supervisor::Supervisor;
use crate::template::Budget;

/// What all owners' requests share.
pub struct Tenants {
    pub(super) supervisor: Arc<Supervisor>,
    pub(super) cluster: Option<Arc<dyn Cluster>>,
    /// There is a lock for each idempotency key under way, so that a retry waits for the first try.
    pub(super) creating: KeyedLocks,
    pub(super) builds: BuildJobs,
}

/// An owner whose credentials have been checked.
#[derive(Clone)]
pub struct Tenant {
    pub(super) all: Arc<Tenants>,
    pub(super) owner: String,
}

impl Tenants {
    pub fn new(supervisor: Arc<Supervisor>, cluster: Option<Arc<dyn Cluster>>) -> Arc<Self> {
        if let Some(cluster) = cluster.as_ref().map(Arc::downgrade) {
            let count_nodes = move || cluster.upgrade().map_or(1, |cluster| cluster.live_nodes().len());
            supervisor.requests().share_among(Box::new(count_nodes));
        }
        Arc::new(Self { supervisor, cluster, creating: KeyedLocks::default(), builds: BuildJobs::default() })
    }

    pub fn authenticate(self: &Arc<Self>, key: &str) -> Option<Tenant> {
        self.supervisor.keys().owner_of(key).map(|owner| Tenant { all: self.clone(), owner })
    }

    /// Admits the holder of a session that [`crate::keys::Keys::open_session`] gave.
    pub fn by_session(self: &Arc<Self>, session: &str) -> Option<Tenant> {
        self.supervisor.keys().owner_of_session(session).map(|owner| Tenant { all: self.clone(), owner })
    }

    /// Admits an owner whom the caller knows by a token. Tokens work only while their owner has a key.
    pub fn by_token(self: &Arc<Self>, owner: &str) -> Option<Tenant> {
        self.supervisor.keys().has_key(owner).then(|| Tenant { all: self.clone(), owner: owner.into() })
    }

    /// Finds a sandbox on this node, for a caller who has checked its token. The operator's are never found.
    pub fn sandbox_by_token(&self, id: &str) -> Option<Sandbox> {
        self.supervisor.get(id).filter(|sandbox| self.supervisor.keys().has_key(&sandbox.owner()))
    }

    /// Returns the records that `wanted` picks, of any owner and on every node.
    pub fn records(&self, wanted: impl Fn(&SandboxRecord) -> bool) -> Vec<SandboxRecord> {
        let is_local_only = |record: &SandboxRecord| self.cluster.is_none() || record.node().is_none();
        let local = self.supervisor.list().into_iter().filter_map(|sandbox| {
            sandbox.with_record(|record| (wanted(record) && is_local_only(record)).then(|| record.clone()))
        });
        let mut records: Vec<_> = local.collect();
        if let Some(cluster) = &self.cluster {
            let shared = cluster.sandboxes().into_iter().filter(|record| wanted(record));
            records.extend(shared.map(|record| cluster.effective_record(&record)));
        }
        records
    }
}

impl Tenant {
    pub fn owner(&self) -> &str {
        &self.owner
    }

    pub(crate) fn supervisor(&self) -> &Arc<Supervisor> {
        &self.all.supervisor
    }

    /// This comes before work that reads the config, whose errors quote it and so are not for a key's eyes.
    pub fn check_config(&self) -> Result<()> {
        self.config().map(drop)
    }

    pub fn config(&self) -> Result<Config> {
        let supervisor = self.supervisor();
        Config::load(supervisor.home())
            .and_then(|config| supervisor.gateway().check("", &Rules::default()).map(|_| config))
            .map_err(|_| error!(Other, "config.toml has an error, which the operator's next create shows"))
    }

    /// Finds a sandbox on this node, by its whole id.
    pub fn sandbox(&self, id: &str) -> Option<Sandbox> {
        self.all.sandbox_by_token(id).filter(|sandbox| sandbox.owner() == self.owner)
    }

    /// Returns the owner's sandboxes on every node.
    pub fn sandboxes(&self) -> Vec<SandboxRecord> {
        self.all.records(|record| record.owner == self.owner)
    }

    /// Reads this node's history of a sandbox, which may be gone. Returns `None` unless it is or was the owner's.
    pub async fn history(&self, id: &str, page: Page) -> Result<Option<Vec<Entry>>> {
        let entries = self.supervisor().history_page(self.owner.clone(), id.into(), page).await?;
        Ok(entries.or_else(|| self.sandbox(id).map(|_| Vec::new())))
    }

    /// The oldest comes first.
    pub fn snapshots(&self) -> Vec<Arc<Snapshot>> {
        let mut snapshots = self.supervisor().snapshots().list();
        snapshots.retain(|snapshot| snapshot.record.owner == self.owner);
        snapshots
    }

    pub async fn remove_snapshot(&self, snapshot: Arc<Snapshot>) -> Result<()> {
        self.check_owns(&snapshot.record.owner)?;
        self.supervisor().snapshots().remove(snapshot).await
    }

    /// Returns the owner's templates and the built-in ones, by name.
    pub fn templates(&self) -> Result<Vec<TemplateRecord>> {
        self.supervisor().templates().list(&self.owner)
    }

    /// Returns the tags of the public template `OWNER/NAME`, under such names. Its owner must still have a key.
    pub fn published_templates(&self, wanted: &str) -> Result<Vec<TemplateRecord>> {
        let mut tags = self.supervisor().templates().published(wanted)?;
        tags.retain(|tag| self.supervisor().keys().has_key(&tag.owner));
        Ok(tags)
    }

    pub async fn set_template_public(&self, name: String, is_public: bool) -> Result<()> {
        let tenant = self.clone();
        spawn_uncancellable(async move {
            tenant.supervisor().templates().set_public(&tenant.owner, &name, is_public).await
        })
        .await
    }

    /// Gives a template more names. A template that had one of them is replaced.
    pub async fn alias_template(&self, template: TemplateRecord, names: BTreeSet<String>) -> Result<()> {
        self.check_owns(&template.owner)?;
        self.check_config()?;
        let supervisor = self.supervisor().clone();
        spawn_uncancellable(async move { supervisor.templates().alias(&template, &names).await }).await
    }

    pub async fn remove_templates(&self, templates: Vec<TemplateRecord>) -> Result<()> {
        templates.iter().try_for_each(|template| self.check_owns(&template.owner))?;
        let supervisor = self.supervisor().clone();
        spawn_uncancellable(async move { supervisor.templates().delete_all(&templates).await }).await
    }

    /// Refuses names that the owner's quota has no room for now.
    pub fn check_template_names(&self, names: &BTreeSet<String>) -> Result<()> {
        self.check_config()?;
        self.supervisor().templates().reserve_names(&self.owner, names).map(drop)
    }

    /// Says whether the owner's cache has a file, which then counts as just used.
    pub fn is_cached(&self, name: &str) -> bool {
        tokio::task::block_in_place(|| self.supervisor().templates().caches().of(&self.owner).touch(name))
    }

    /// Returns an empty budget, for what the caller is about to store.
    pub fn budget(&self) -> Result<Budget> {
        Ok(Budget::new(self.supervisor().templates().caches().of(&self.owner), self.config()?))
    }

    pub fn secrets(&self) -> Vec<Arc<Secret>> {
        let mut secrets = self.supervisor().secrets().list();
        secrets.retain(|secret| secret.record.owner == self.owner);
        secrets
    }

    pub fn secret(&self, name: &str) -> Option<Arc<Secret>> {
        self.supervisor().secrets().find(&self.owner, name).ok()
    }

    /// A key's secret is always a plain value, since any other source would read or run something on the host.
    /// It goes only where a sandbox's header rules name it.
    pub async fn set_secret(
        &self,
        name: String,
        value: String,
        labels: BTreeMap<String, String>,
    ) -> Result<Arc<Secret>> {
        if self.secret(&name).is_none() {
            self.check_config()?;
        }
        let new = NewSecret {
            owner: self.owner.clone(),
            name,
            hosts: Vec::new(),
            header: String::new(),
            basic_user: None,
            query: None,
            service: None,
            labels,
            source: Source::Value(value),
        };
        let supervisor = self.supervisor().clone();
        spawn_uncancellable(async move { supervisor.secrets().set(new).await }).await
    }

    pub async fn remove_secret(&self, name: &str) -> Result<()> {
        let tenant = self.clone();
        let name = name.to_owned();
        spawn_uncancellable(async move { tenant.supervisor().secrets().remove(&tenant.owner, &name).await })
            .await
            .map(drop)
    }

    pub fn header_rule(&self, host: &str, header: &str, filling: Filling) -> Result<SecretRecord> {
        self.supervisor().gateway().secrets.header_rule(&self.owner, host, header, filling)
    }

    pub fn check_rules(&self, rules: &Rules) -> Result<()> {
        self.supervisor().gateway().check(&self.owner, rules)
    }

    pub(super) fn check_owns(&self, owner: &str) -> Result<()> {
        if owner == self.owner { Ok(()) } else { Err(error!(NotFound, "it was not found")) }
    }
}
