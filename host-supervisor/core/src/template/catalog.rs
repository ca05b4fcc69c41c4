//! The records of templates.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use airlock_common::OPERATOR;
use airlock_common::error::Result;
use airlock_common::locks::{KeyedLocks, lock};
use airlock_common::task::blocking;

use super::build_log::BuildLog;
use super::builtin::{BASE, BuiltIn, is_built_in_record};
use super::debian::DebianBuilder;
use super::images::Images;
use super::kernel::Kernel;
use crate::account::{Meter, Resource};
use crate::records::TemplateRecord;
use crate::store::{Reloads, Store};

pub struct Catalog {
    store: Arc<Store>,
    images: Arc<Images>,
    /// Two requests at once for a built-in template build it once.
    building: KeyedLocks,
    /// The records as of the last [`Self::reload`], so that one owner's many templates slow no other's creates.
    by_owner: Mutex<HashMap<String, Arc<Vec<TemplateRecord>>>>,
    reloads: Reloads,
}

impl Meter for Catalog {
    fn measure(&self, owner: &str, resource: Resource) -> u64 {
        // An SDK's build has a temporary name, until it gets its id and the names that were asked for.
        let counts = |template: &&TemplateRecord| template.build_env.is_none() || !template.build.is_empty();
        match resource {
            Resource::Templates => self.of(owner).iter().filter(counts).count() as u64,
            _ => 0,
        }
    }
}

impl Catalog {
    /// The catalog is empty until its first reload.
    pub fn new(store: Arc<Store>, images: Arc<Images>) -> Self {
        let building = KeyedLocks::default();
        Self { store, images, building, by_owner: Mutex::default(), reloads: Reloads::default() }
    }

    /// Takes in a change to the records, here or on another node, and charges their images.
    pub fn reload(&self) -> Result<()> {
        self.reloads.run(|| {
            let templates = self.store.all::<TemplateRecord>()?;
            self.images.sync_with(&templates);
            let mut by_owner = HashMap::<_, Arc<Vec<_>>>::new();
            for template in templates {
                Arc::make_mut(by_owner.entry(template.owner.clone()).or_default()).push(template);
            }
            std::mem::swap(&mut *lock(&self.by_owner), &mut by_owner);
            Ok(())
        })
    }

    fn of(&self, owner: &str) -> Arc<Vec<TemplateRecord>> {
        lock(&self.by_owner).get(owner).cloned().unwrap_or_default()
    }

    /// Returns those of the owner's templates and the built-in ones that `wanted` picks, by name.
    fn select(&self, owner: &str, wanted: impl Fn(&TemplateRecord) -> bool) -> Vec<TemplateRecord> {
        let own = self.of(owner);
        let operators = self.of(OPERATOR);
        let built_in = operators.iter().filter(|template| owner != OPERATOR && is_built_in_record(template));
        let mut templates: Vec<_> = own.iter().chain(built_in).filter(|it| wanted(it)).cloned().collect();
        templates.sort_by_cached_key(|template| (template.name.clone(), is_built_in_record(template)));
        templates.dedup_by(|later, first| later.name == first.name && is_built_in_record(later));
        templates
    }

    /// Returns the owner's templates and the built-in ones, by name.
    pub fn visible_to(&self, owner: &str) -> Vec<TemplateRecord> {
        self.select(owner, |_| true)
    }

    pub fn find(&self, owner: &str, name: &str) -> Option<TemplateRecord> {
        self.select(owner, |template| template.name == name).into_iter().next()
    }

    /// Returns every tag of an owner's template.
    pub fn tags(&self, owner: &str, name: &str) -> Vec<TemplateRecord> {
        self.of(owner).iter().filter(|template| template.name_without_tag() == name).cloned().collect()
    }

    /// Returns every tag of the template `OWNER/NAME`, each under such a name, or none if it is private. One
    /// private tag makes all of them so, since another node may have added a tag while it was being withdrawn.
    pub fn published(&self, wanted: &str) -> Vec<TemplateRecord> {
        let Some((owner, name)) = wanted.split_once('/') else { return Vec::new() };
        let tags = self.tags(owner, name.split(':').next().unwrap_or(name));
        let qualified = |tag: TemplateRecord| {
            tag.is_public.then(|| TemplateRecord { name: format!("{owner}/{}", tag.name), ..tag })
        };
        tags.into_iter().map(qualified).collect::<Option<_>>().unwrap_or_default()
    }

    /// Builds the template if this is its first use.
    pub async fn built_in(&self, wanted: BuiltIn, debian: DebianBuilder) -> Result<TemplateRecord> {
        let name = wanted.name();
        let on_wait =
            || debian.progress.report(format!("waiting for the {name} template, which is being built"));
        let _building = self.building.lock(name, on_wait).await;
        let is_it = |template: &&TemplateRecord| template.name == name && is_built_in_record(template);
        if let Some(template) = self.of(OPERATOR).iter().find(is_it) {
            return Ok(template.clone());
        }
        let (log, progress) = BuildLog::start(&debian.vms.home, name, &debian.progress);
        let debian = DebianBuilder { progress, ..debian };
        let template = wanted.record(blocking(move || log.finish(wanted.image(&debian))).await?);
        self.store.put(&template).await?;
        self.reload().map(|()| template)
    }

    /// Finds or fetches Debian's kernel, which a build of `base` that is under way would bring. It blocks.
    pub fn debian_kernel(&self, debian: &DebianBuilder) -> Result<Kernel> {
        let on_wait = || debian.progress.report("waiting for the kernel, which is being fetched");
        let _fetching = tokio::runtime::Handle::current().block_on(self.building.lock(BASE, on_wait));
        Kernel::debian(debian)
    }
}
