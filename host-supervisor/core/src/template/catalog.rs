//! The records of templates.

use std::sync::Arc;

use airlock_common::error::Result;
use airlock_common::locks::KeyedLocks;
use airlock_common::task::blocking;

use super::builtin::{BASE, BuiltIn, is_built_in_record};
use super::debian::DebianBuilder;
use super::kernel::Kernel;
use crate::records::TemplateRecord;
use crate::store::Store;

pub struct Catalog {
    store: Arc<Store>,
    /// Two requests at once for a built-in template build it once.
    building: KeyedLocks,
}

impl Catalog {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, building: KeyedLocks::default() }
    }

    /// Returns the owner's templates and the built-in ones, by name.
    pub fn visible_to(&self, owner: &str) -> Result<Vec<TemplateRecord>> {
        let mut templates = self.store.all::<TemplateRecord>()?;
        templates.retain(|template| template.owner == owner || is_built_in_record(template));
        templates.sort_by_key(|template| (template.name.clone(), is_built_in_record(template)));
        templates.dedup_by(|later, first| later.name == first.name && is_built_in_record(later));
        Ok(templates)
    }

    pub fn find(&self, owner: &str, name: &str) -> Result<Option<TemplateRecord>> {
        Ok(self.visible_to(owner)?.into_iter().find(|template| template.name == name))
    }

    /// Returns every tag of an owner's template.
    pub fn tags(&self, owner: &str, name: &str) -> Result<Vec<TemplateRecord>> {
        let mut templates = self.store.all::<TemplateRecord>()?;
        templates.retain(|template| template.owner == owner && template.name_without_tag() == name);
        Ok(templates)
    }

    /// Returns every tag of the template `OWNER/NAME`, each under such a name, or none if it is private. One
    /// private tag makes all of them so, since another node may have added a tag while it was being withdrawn.
    pub fn published(&self, wanted: &str) -> Result<Vec<TemplateRecord>> {
        let Some((owner, name)) = wanted.split_once('/') else { return Ok(Vec::new()) };
        let tags = self.tags(owner, name.split(':').next().unwrap_or(name))?;
        let qualified = |tag: TemplateRecord| {
            tag.is_public.then(|| TemplateRecord { name: format!("{owner}/{}", tag.name), ..tag })
        };
        Ok(tags.into_iter().map(qualified).collect::<Option<_>>().unwrap_or_default())
    }

    /// Builds the template if this is its first use.
    pub async fn built_in(&self, wanted: BuiltIn, debian: DebianBuilder) -> Result<TemplateRecord> {
        let name = wanted.name();
        let on_wait =
            || debian.progress.report(format!("waiting for the {name} template, which is being built"));
        let _building = self.building.lock(name, on_wait).await;
        let is_it = |template: &TemplateRecord| template.name == name && is_built_in_record(template);
        if let Some(template) = self.store.all()?.into_iter().find(is_it) {
            return Ok(template);
        }
        let template = wanted.record(blocking(move || wanted.image(&debian)).await?);
        self.store.put(&template).await.map(|()| template)
    }

    /// Finds or fetches Debian's kernel, which a build of `base` that is under way would bring. It blocks.
    pub fn debian_kernel(&self, debian: &DebianBuilder) -> Result<Kernel> {
        let on_wait = || debian.progress.report("waiting for the kernel, which is being fetched");
        let _fetching = tokio::runtime::Handle::current().block_on(self.building.lock(BASE, on_wait));
        Kernel::debian(debian)
    }
}
