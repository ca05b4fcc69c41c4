//! Makes a template's image, on a thread that may block.

use std::cell::{Cell, OnceCell, RefCell};
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use airlock_common::config::Config;
use airlock_common::error::{Context, Error, Result, error};
use airlock_common::progress::Progress;
use airlock_common::refusal::Refusal;
use airlock_common::{ids, text, units};
use airlock_image::{self as builder, Builder, Dockerfile, ROOT_FILE, Run, RunOptions, Tally};
use airlock_vmm::Vmm;
use tokio::runtime::Handle;

use super::budget::Budget;
use super::build_vm::BuildVms;
use super::builtin::{BuiltIn, is_built_in_record, is_reserved};
use super::cache::cache_folder;
use super::catalog::Catalog;
use super::debian::DebianBuilder;
use super::download::download;
use super::images::{Images, PinnedImages};
use super::kernel::Kernel;
use super::registries;
use super::request::{BuildRequest, Source};
use super::step::{Step, Steps};
use crate::image::{self, from_builder};
use crate::records::{Startup, TemplateRecord, WarmStart};

const DEFAULT_READY_TIMEOUT: Duration = Duration::from_secs(300);
/// A unit that has failed leaves systemd "degraded". Other inits don't say when they are done.
const INIT_IS_READY: &str = r#"read -r init </proc/1/comm; [ "$init" = systemd ] || [ /sbin/init -ef /lib/systemd/systemd ] || exit 0
case $(systemctl is-system-running --wait) in running | degraded) ;; *) false ;; esac"#;

pub struct ImageBuild {
    pub catalog: Arc<Catalog>,
    pub images: Arc<Images>,
    /// The images that the build reads or makes. They must stay pinned until its record is stored.
    pub pinned: Arc<PinnedImages>,
    pub budget: Arc<Budget>,
    pub vms: BuildVms,
    pub config: Config,
    pub vmm: Arc<Vmm>,
    pub request: BuildRequest,
    pub progress: Progress,
    pub kernel: OnceCell<Kernel>,
    /// The template that an SDK's build has started from.
    pub parent: OnceCell<TemplateRecord>,
    pub steps: RefCell<Steps>,
    /// The builder passes on only the text of an error that it was given, so the rest waits here.
    pub failure: Cell<Option<Error>>,
}

impl ImageBuild {
    /// Makes the image, unless it is there already, and gives the record that would name it.
    pub fn build(&self) -> Result<(TemplateRecord, Tally)> {
        let home = &self.vms.home;
        let request = &self.request;
        let sources = registries::sources(home, &self.config.registry, request);
        let scratch = home.scratch()?;
        let cache = cache_folder(home, &request.owner);
        let mut builder = Builder::new(self, sources, &cache, scratch.path()).map_err(from_builder)?;
        builder::set_budget(&mut builder, self.budget.clone());
        builder::set_registries(
            &mut builder,
            registries::settings(home, &self.config.registry, &request.owner)?,
        );
        let (rootfs, source) = match &request.source {
            Source::Image(reference) => (builder.image(reference), reference),
            Source::Dockerfile(file, inputs) => {
                let built =
                    builder.dockerfile(file, inputs).or_else(|error| match self.fallback_after(&error) {
                        Some(fallback) => builder.dockerfile(fallback, inputs),
                        None => Err(error),
                    });
                (built, &file.recipe.name)
            }
        };
        Handle::current().block_on(self.steps.borrow_mut().finish());
        let rootfs = rootfs.map_err(|error| self.after_builder(error))?;
        let kernel = self.kernel()?;
        let config = rootfs.config.clone();
        let triggers = rootfs.triggers.clone();
        let recipe = format!("{} {} with modules", rootfs.id(), kernel.id);
        let (image, image_bytes) = match image::find_by_recipe(home, &recipe).and_then(|id| self.pin(id)) {
            Some((image, bytes)) if self.images.is_charged(&request.owner, &image) => (image, bytes),
            Some((image, bytes)) => self.budget.charge(bytes).map(|()| (image, bytes))?,
            None => {
                let out = home.scratch()?;
                let root = out.path().join(ROOT_FILE);
                match &kernel.modules {
                    Some(modules) => builder::write_with_modules(&builder, rootfs, modules, &root),
                    None => builder.write(rootfs, &root),
                }
                .map_err(|error| self.after_builder(error))?;
                self.progress.report("saving the image");
                kernel.link_into(out.path()).context("saving the image")?;
                let added = image::add_built(home, out.path(), &recipe).context("saving the image")?;
                self.pin(added)
                    .ok_or_else(|| error!(Refused, "the image was evicted meanwhile; build again"))?
            }
        };
        self.images.charge(&request.owner, &image, image_bytes);
        let warm = WarmStart {
            start: request.start.clone(),
            ready: request.ready.clone(),
            timeout_ms: units::millis(request.timeout.unwrap_or(DEFAULT_READY_TIMEOUT)),
            egress: request.egress.clone(),
            ..WarmStart::default()
        };
        let ready = if request.init { INIT_IS_READY } else { "" };
        let replaced =
            self.catalog.find(&request.owner, &request.name).filter(|old| !is_built_in_record(old));
        let mut template = TemplateRecord {
            id: replaced.map_or_else(ids::new, |old| old.id),
            owner: request.owner.clone(),
            name: request.name.clone(),
            image,
            image_bytes: Some(image_bytes),
            created_ms: units::now_ms(),
            source: text::line(source.as_bytes()),
            config,
            triggers,
            size: request.size,
            warm: Some(warm).filter(|warm| request.init || !(warm.start.is_empty() && warm.ready.is_empty())),
            startup: Startup { init: request.init, ready: ready.into() },
            build: String::new(),
            build_env: None,
            is_public: false,
            cache_files: builder.cache_files(),
        };
        if let Some(sdk) = &request.sdk {
            sdk.finish(&mut template, self.parent.get(), self.config.e2b.drop_build_variables);
        }
        Ok((template, builder.tally()))
    }

    /// Also returns the image's size, unless it is gone.
    fn pin(&self, image: String) -> Option<(String, u64)> {
        self.pinned.add(&image);
        self.images.size(&image).map(|bytes| (image, bytes))
    }

    fn fallback_after(&self, error: &builder::Error) -> Option<&Dockerfile> {
        let fallback = self.request.sdk.as_ref()?.fallback.as_ref()?;
        let may_go_on = matches!(error, builder::Error::Line { line: 0, .. })
            && !self.progress.is_cancelled()
            && self.budget.refusal().is_none();
        // Only a step that ran leaves a failure here. An image that can't be pulled is not tried twice.
        may_go_on.then(|| self.failure.take())?.map(|_| fallback)
    }

    /// The kernel is fetched only when needed, so that a mistake in the request is found first.
    fn kernel(&self) -> Result<&Kernel> {
        if let Some(kernel) = self.kernel.get() {
            return Ok(kernel);
        }
        let kernel = match &self.request.kernel {
            Some(path) => Kernel::copy(&self.vms.home, path)?,
            None => self.catalog.debian_kernel(&self.debian())?,
        };
        Ok(self.kernel.get_or_init(|| kernel))
    }

    fn debian(&self) -> DebianBuilder {
        DebianBuilder {
            vms: self.vms.clone(),
            vmm: self.vmm.clone(),
            config: self.config.clone(),
            progress: self.progress.clone(),
        }
    }

    fn to_builder(&self, error: Error) -> builder::Error {
        let text = error.to_string();
        self.failure.set(Some(error));
        builder::Error::Host(text)
    }

    fn after_builder(&self, error: builder::Error) -> Error {
        if let Some(refusal) = self.budget.refusal() {
            return refusal;
        }
        from_builder(error).with_refusals(self.failure.take().iter().flat_map(Error::refusals).cloned())
    }

    fn base_template(&self, name: &str) -> Result<Option<TemplateRecord>> {
        let runtime = Handle::current();
        let built_in = |wanted| {
            // Its first build may need a VM of its own, and so the memory that the steps' VM holds.
            if self.catalog.find(&self.request.owner, name).is_none() {
                runtime.block_on(self.steps.borrow_mut().finish());
            }
            runtime.block_on(self.catalog.built_in(wanted, self.debian()))
        };
        let parent = self.request.sdk.as_ref().and_then(|sdk| sdk.parent.as_deref());
        let found = match (parent, BuiltIn::named(name).filter(|_| is_reserved(name))) {
            (Some(parent), _) => {
                let found = match (self.catalog.find(&self.request.owner, parent), BuiltIn::named(parent)) {
                    (Some(found), _) => found,
                    (None, Some(wanted)) => built_in(wanted)?,
                    (None, None) => return Err(Refusal::NoTemplate(parent.into()).into_error()),
                };
                Some(self.parent.get_or_init(|| found).clone())
            }
            (None, _) if self.request.sdk.is_some() => None,
            (None, Some(wanted)) => Some(built_in(wanted)?),
            // Building `python` from `python` means the image, and not the last build.
            _ if name == self.request.name => None,
            // `FROM docker` means the image too, since Dockerfiles had it before Airlock did.
            _ => self.catalog.find(&self.request.owner, name).filter(|found| !is_built_in_record(found)),
        };
        if let Some(template) = &found {
            self.pinned.add(&template.image);
            runtime.block_on(self.vms.launcher.fetch_image(&template.image))?;
        }
        Ok(found)
    }
}

impl builder::Host for ImageBuild {
    fn progress(&self, line: &str) {
        self.progress.report(line);
    }

    fn stopped(&self) -> bool {
        self.progress.is_cancelled()
    }

    fn download(&self, url: &str, file: &mut dyn Write) -> Result<Option<SystemTime>, builder::Error> {
        let downloading = download(&self.vms, &self.request, &self.progress, url, file);
        Handle::current().block_on(downloading).map_err(|error| self.to_builder(error))
    }

    fn triggers(&self, name: &str) -> Result<Vec<String>, builder::Error> {
        let found = self.catalog.find(&self.request.owner, name);
        Ok(found.map(|template| template.triggers).unwrap_or_default())
    }

    fn template(&self, name: &str) -> Result<Option<builder::Template>, builder::Error> {
        let found = self.base_template(name).map_err(|error| self.to_builder(error))?;
        Ok(found.map(|template| builder::Template {
            root: image::root(&self.vms.home, &template.image),
            id: template.image,
            config: builder::Config {
                env: template.build_env.unwrap_or_else(|| template.config.env.clone()),
                ..template.config
            },
        }))
    }

    fn run(&self, run: &Run, root: &Path, layer: &mut dyn Write) -> Result<(), builder::Error> {
        self.run_with(run, &RunOptions::default(), root, layer)
    }

    fn run_with(
        &self,
        run: &Run,
        options: &RunOptions,
        root: &Path,
        layer: &mut dyn Write,
    ) -> Result<(), builder::Error> {
        let kernel = &self.kernel().map_err(|error| self.to_builder(error))?.folder;
        let Self { vms, vmm, config, progress, request, .. } = self;
        let step = Step { vms, vmm, config, progress, request, run, options, kernel, root };
        let outcome = Handle::current().block_on(self.steps.borrow_mut().run(step, layer));
        outcome.map_err(|error| self.to_builder(error))
    }
}
