//! Builds, finds and removes templates. A record changes last, so a failure leaves the earlier build as it was.

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use airlock_common::config::Config;
use airlock_common::error::{Result, error};
use airlock_common::home::Folder;
use airlock_common::locks::KeyedLocks;
use airlock_common::progress::Progress;
use airlock_common::refusal::Refusal;
use airlock_common::task::{BoxFuture, blocking};
use airlock_common::{OPERATOR, ids, units};
use airlock_image::Tally;
use airlock_vmm::{Machine, Size, Vmm};
use tokio::sync::{OwnedMutexGuard, RwLock, RwLockWriteGuard};

use super::boot::BootSnapshots;
use super::boot_cache::BootSnapshot;
use super::budget::Budget;
use super::build::ImageBuild;
use super::build_log::{self, BuildLog};
use super::build_vm::{BuildVms, Payer};
use super::builder_memory;
use super::builtin::{BuiltIn, is_reserved};
use super::cache::{Caches, RecentUploads};
use super::catalog::Catalog;
use super::debian::DebianBuilder;
use super::images::{Images, PinnedImages};
use super::request::BuildRequest;
use crate::account::{self, Allocation, Resource, Usage};
use crate::records::TemplateRecord;
use crate::remote::RemoteStorage;
use crate::store::Store;

pub struct Templates {
    catalog: Arc<Catalog>,
    images: Arc<Images>,
    boots: BootSnapshots,
    _recent_uploads: Arc<RecentUploads>,
    vms: BuildVms,
    store: Arc<Store>,
    storage: Option<Arc<dyn RemoteStorage>>,
    /// Builds of one owner's name take turns.
    names: KeyedLocks,
    /// Each build holds this for reading. Builds are too long to count as the supervisor's work, which creates
    /// queue behind.
    builds: RwLock<()>,
    stopping: Arc<AtomicBool>,
    /// Whatever rewrites the records of a template's tags holds that template's lock.
    tagging: KeyedLocks,
}

impl Templates {
    pub(crate) fn new(vms: BuildVms, store: Arc<Store>, storage: Option<Arc<dyn RemoteStorage>>) -> Self {
        build_log::recover(&vms.home);
        let images = Images::load(&vms.home, store.clone());
        let catalog = Arc::new(Catalog::new(store.clone(), images.clone()));
        vms.ledger.add_meter(&catalog);
        // Meters evict in this order, and an unused image is worth less than a cache.
        vms.ledger.add_meter(&images);
        vms.ledger.add_meter(&vms.caches);
        let boots = BootSnapshots::new(vms.clone());
        let recent_uploads = Arc::new(RecentUploads(vms.caches.clone()));
        vms.ledger.add_meter(&recent_uploads);
        Self {
            catalog,
            images,
            boots,
            _recent_uploads: recent_uploads,
            vms,
            store,
            storage,
            names: KeyedLocks::default(),
            builds: RwLock::default(),
            stopping: Arc::default(),
            tagging: Default::default(),
        }
    }

    /// Takes in a change to the records, here or on another node.
    pub(crate) fn reload(&self) -> Result<()> {
        self.catalog.reload()
    }

    pub(crate) fn caches(&self) -> &Caches {
        &self.vms.caches
    }

    /// Keeps an image from being evicted, for work that will write a record that refers to it.
    pub(crate) fn pin_image(&self, id: &str) -> PinnedImages {
        let pinned = PinnedImages::new(&self.images);
        pinned.add(id);
        pinned
    }

    /// Holds room for those of the names that the owner doesn't have yet.
    pub(crate) fn reserve_names(&self, owner: &str, names: &BTreeSet<String>) -> Result<Allocation> {
        let new =
            names.iter().filter(|name| self.catalog.find(owner, name).is_none_or(|old| old.owner != owner));
        let new = new.count();
        self.vms.ledger.reserve(&Config::load(&self.vms.home)?, owner, Resource::Templates, new as u64)
    }

    async fn put_all(&self, templates: &[TemplateRecord]) -> Result<()> {
        self.store.put_all(&Vec::from_iter(templates)).await?;
        self.reload()?;
        self.store.sync()
    }

    async fn lock_tags(&self, owner: &str, name: &str) -> OwnedMutexGuard<()> {
        self.tagging.lock(&format!("{owner} {}", name.split(':').next().unwrap_or(name)), || {}).await
    }

    pub(crate) fn find(&self, owner: &str, name: &str) -> Option<TemplateRecord> {
        self.catalog.find(owner, name)
    }

    /// Returns the owner's templates and the built-in ones, by name.
    pub fn list(&self, owner: &str) -> Result<Vec<TemplateRecord>> {
        Ok(self.catalog.visible_to(owner))
    }

    /// Returns the names of the templates, of any owner, whose images are on this host.
    pub fn cached(&self) -> impl Iterator<Item = String> {
        let all = self.store.all::<TemplateRecord>().unwrap_or_default().into_iter();
        all.filter(|template| self.vms.home.entry(Folder::Images, &template.image).exists())
            .map(|template| template.name)
    }

    /// What was made from the template is not affected. Its files stay until `gc` or an eviction.
    pub async fn remove(&self, owner: &str, name: &str) -> Result<TemplateRecord> {
        let template = self.catalog.find(owner, name).filter(|template| template.owner == owner);
        let template = template.ok_or_else(|| Refusal::NoTemplate(name.into()).into_error())?;
        self.delete(&template).await?;
        if owner == OPERATOR {
            build_log::remove(&self.vms.home, name);
        }
        Ok(template)
    }

    /// Builds a template under a name that a user chose. It must run to its end, since it ends its VMs.
    pub async fn build(&self, request: BuildRequest, progress: &Progress) -> Result<(TemplateRecord, Tally)> {
        ids::check_name(&request.name)?;
        if is_reserved(&request.name) {
            return Err(error!(Invalid, "the name {:?} is reserved; choose another", request.name));
        }
        let _name = self.lock_name(&request, progress).await;
        self.build_logged(request, true, progress).await
    }

    /// Finds the template that `wanted` names. Built-in ones and images are built on their first use. `size` is
    /// what the create asks for.
    pub(crate) async fn get_or_build(
        &self,
        config: &Config,
        vmm: &Arc<Vmm>,
        wanted: BuildRequest,
        size: Size,
        progress: &Progress,
    ) -> Result<TemplateRecord> {
        let BuildRequest { owner, name, .. } = &wanted;
        if let Some(template) = self.catalog.find(owner, name) {
            return Ok(template);
        }
        if let Some(built_in) = BuiltIn::named(name) {
            // The operator pays for the build, so none is made for a key that could not run the result.
            account::check_fits(config, owner, Usage::of(size.or(built_in.size()).machine()?, true))?;
            let _building = self.builds.read().await;
            self.vms.launcher.check_open()?;
            // Others may be waiting for it, so it goes on when this client leaves.
            let client = progress.clone();
            let progress = self.until_stopped(Progress::new(move |line| client.show(line)));
            let debian =
                DebianBuilder { vms: self.vms.clone(), vmm: vmm.clone(), config: config.clone(), progress };
            return self.catalog.built_in(built_in, debian).await;
        }
        if owner != OPERATOR && name.contains('/') {
            let found = self.catalog.published(name).into_iter().find(|template| template.name == *name);
            return found.ok_or_else(|| Refusal::NoTemplate(name.clone()).into_error());
        }
        // A mistyped name must not fetch a stranger's image.
        if !name.contains([':', '/', '@']) {
            return Err(Refusal::NoTemplateOrImage(name.clone()).into_error());
        }
        let _name = self.lock_name(&wanted, progress).await;
        match self.catalog.find(owner, name) {
            Some(template) => Ok(template),
            None => Ok(self.build_logged(wanted, false, progress).await?.0),
        }
    }

    fn until_stopped(&self, progress: Progress) -> Progress {
        let stopping = self.stopping.clone();
        progress.cancelled_if(move || stopping.load(SeqCst))
    }

    async fn lock_name(&self, request: &BuildRequest, progress: &Progress) -> OwnedMutexGuard<()> {
        let on_wait = || progress.report("waiting for another build of this template");
        self.names.lock(&format!("{} {}", request.owner, request.name), on_wait).await
    }

    /// An owner's build has a job, which keeps its log.
    async fn build_logged(
        &self,
        request: BuildRequest,
        boot: bool,
        progress: &Progress,
    ) -> Result<(TemplateRecord, Tally)> {
        if request.owner != OPERATOR {
            return self.build_locked(request, boot, progress).await;
        }
        let (log, progress) = BuildLog::start(&self.vms.home, &request.name, progress);
        log.finish(self.build_locked(request, boot, &progress).await)
    }

    fn build_locked<'a>(
        &'a self,
        request: BuildRequest,
        boot: bool,
        progress: &'a Progress,
    ) -> BoxFuture<'a, Result<(TemplateRecord, Tally)>> {
        Box::pin(async move {
            let config = Config::load(&self.vms.home)?;
            request.size.machine()?;
            // An SDK's build gets its names afterwards, by `alias`.
            let names = request.sdk.is_none().then(|| request.name.clone()).into_iter().collect();
            let _room = self.reserve_names(&request.owner, &names)?;
            let egress = self.vms.gateway.prepare(&request.owner, request.egress.clone())?;
            let request = BuildRequest { egress, ..request };
            let vmm = self.vms.launcher.vmm(request.backend, &config, progress).await?;
            let _building = self.builds.read().await;
            let progress = self.until_stopped(progress.clone());
            self.vms.launcher.check_open()?;

            let reserved = request.reserved;
            let pinned = Arc::new(PinnedImages::new(&self.images));
            let image = ImageBuild {
                images: self.images.clone(),
                pinned: pinned.clone(),
                budget: Arc::new(Budget::new(self.vms.caches.of(&request.owner), config.clone())),
                catalog: self.catalog.clone(),
                vms: self.vms.clone(),
                config,
                vmm: vmm.clone(),
                request,
                progress: progress.clone(),
                kernel: Default::default(),
                parent: Default::default(),
                steps: Default::default(),
                failure: Default::default(),
            };
            let (template, tally) =
                blocking(move || builder_memory::charged(&image, || image.build())).await?;
            if boot {
                let payer = Payer { owner: &template.owner, reserved, is_create: false };
                self.boots.get_or_boot(&vmm, &template, template.size.machine()?, payer, &progress).await?;
            }
            let _upload = match self.storage.as_ref().filter(|_| template.owner != OPERATOR) {
                Some(storage) => {
                    progress.report("sending the image to the cluster's bucket");
                    Some(storage.upload_image(&template.image).await?)
                }
                None => None,
            };
            self.put_all(std::slice::from_ref(&template)).await.map(|()| (template, tally))
        })
    }

    /// Gives a template more names, each a record of its own. A template that had one of them is replaced.
    pub(crate) async fn alias(&self, template: &TemplateRecord, names: &BTreeSet<String>) -> Result<()> {
        // The names are tags of one template.
        let first = names.first().map_or("", String::as_str);
        let _tagging = self.lock_tags(&template.owner, first).await;
        let _image = self.pin_image(&template.image);
        let _room = self.reserve_names(&template.owner, names)?;
        let known = self.list(&template.owner)?;
        // A tag must not bring back an image that was evicted since the caller read the template.
        if !known.iter().any(|known| known.image == template.image) {
            return Err(Refusal::NoTemplate(template.name.clone()).into_error());
        }
        let public_name = format!("{}/{first}", template.owner);
        let is_public = !self.published(&public_name)?.is_empty();
        let record = |name: &String| {
            let old = known.iter().find(|old| old.owner == template.owner && old.name == *name);
            let id = old.map_or_else(ids::new, |old| old.id.clone());
            TemplateRecord {
                id,
                name: name.clone(),
                created_ms: units::now_ms(),
                is_public,
                ..template.clone()
            }
        };
        let records: Vec<_> = names.iter().map(record).collect();
        self.put_all(&records).await
    }

    pub(crate) fn published(&self, wanted: &str) -> Result<Vec<TemplateRecord>> {
        Ok(self.catalog.published(wanted))
    }

    /// Changes every tag of a template. Later tags and builds keep the choice.
    pub(crate) async fn set_public(&self, owner: &str, name: &str, is_public: bool) -> Result<()> {
        let _tagging = self.lock_tags(owner, name).await;
        let mut tags = self.catalog.tags(owner, name);
        tags.iter_mut().for_each(|tag| tag.is_public = is_public);
        self.store.check_write_rate(owner)?;
        self.store.put_always(&Vec::from_iter(&tags)).await?;
        self.reload()?;
        self.store.sync()
    }

    pub(crate) async fn delete(&self, template: &TemplateRecord) -> Result<()> {
        self.delete_all(std::slice::from_ref(template)).await
    }

    pub(crate) async fn delete_all(&self, templates: &[TemplateRecord]) -> Result<()> {
        let deleting = async {
            for template in templates {
                let _tagging = self.lock_tags(&template.owner, &template.name).await;
                self.store.delete(template).await?;
            }
            Ok(())
        };
        deleting.await.and(self.reload())
    }

    /// Returns the snapshot that sandboxes of this template and size start from.
    pub(crate) async fn boot_snapshot(
        &self,
        vmm: &Vmm,
        template: &TemplateRecord,
        machine: Machine,
        payer: Payer<'_>,
        progress: &Progress,
    ) -> Result<Arc<BootSnapshot>> {
        self.boots.get_or_boot(vmm, template, machine, payer, progress).await
    }

    pub(crate) fn discard_boot_if_damaged(&self, folder: &std::path::Path) -> bool {
        self.boots.discard_if_damaged(folder)
    }

    pub(crate) fn take_stale_boots(
        &self,
        images: &HashSet<String>,
        templates: &[TemplateRecord],
        sizes_in_use: &[(String, Machine)],
    ) -> Vec<PathBuf> {
        self.boots.take_stale(images, templates, sizes_in_use)
    }

    /// Ends every build. None starts while the result is held.
    pub(crate) async fn stop_builds(&self) -> RwLockWriteGuard<'_, ()> {
        self.stopping.store(true, SeqCst);
        let stopped = self.builds.write().await;
        self.stopping.store(false, SeqCst);
        stopped
    }

    /// Waits for a stop that is under way, and fails if the supervisor is shutting down.
    pub(crate) async fn check_not_stopped(&self) -> Result<()> {
        let _building = self.builds.read().await;
        self.vms.launcher.check_open()
    }

    /// Fails if a build is under way. None starts while the result is held.
    pub(crate) fn block_builds(&self) -> Result<RwLockWriteGuard<'_, ()>> {
        self.builds
            .try_write()
            .map_err(|_| error!(Refused, "a template is being built; try again after that"))
    }
}
