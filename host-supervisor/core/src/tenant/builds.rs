//! Runs an owner's template builds in the background.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use airlock_common::config::BackendChoice;
use airlock_common::error::{Context, Error, Result};
use airlock_common::progress::Progress;
use airlock_common::task::{spawn_detached, spawn_uncancellable};
use airlock_egress::Rules;
use airlock_image::{Dockerfile, Inputs};
use airlock_vmm::{Machine, Size};
use tempfile::TempDir;
use tokio::task::block_in_place;

use super::build_jobs::BuildJob;
use super::scope::Tenant;
use crate::records::TemplateRecord;
use crate::template::{Budget, BuildRequest, SdkBuild, Source, build_stopped};

/// Builds may also reach what the operator lists in this profile, since `*` covers no private mirror.
const BUILDS_PROFILE: &str = "e2b-builds";
/// A step may bring a script of ours with it.
const STEP_BYTES: usize = 8 << 10;

/// Puts the files that the recipe copies into an empty folder, and returns what they are charged to. It may block.
type FillContext = Box<dyn FnOnce(&Path) -> Result<Budget> + Send>;

/// The files that a recipe copies. They are charged until they are gone.
struct BuildContext {
    folder: TempDir,
    _budget: Option<Budget>,
}

impl Drop for BuildContext {
    fn drop(&mut self) {
        block_in_place(|| airlock_common::files::discard(self.folder.path()));
    }
}

pub struct BuildSpec {
    pub recipe: Dockerfile,
    pub sdk: SdkBuild,
    pub fill_context: FillContext,
    pub no_cache: bool,
    /// The text of a Docker config.
    pub login: Option<String>,
    pub backend: BackendChoice,
    pub start: String,
    pub ready: String,
    /// The length of the request that this was read from.
    pub request_bytes: usize,
}

impl BuildSpec {
    /// Estimates the memory that this holds. The request's text is in two recipes and in `fill_context`.
    fn bytes(&self) -> usize {
        let steps: usize = self.recipe.recipe.stages.iter().map(|stage| stage.steps.len()).sum();
        4 * self.request_bytes + steps * STEP_BYTES
    }
}

impl Tenant {
    /// Registers a build of `name`, which waits to be started.
    pub fn add_build(&self, name: &str, aliases: BTreeSet<String>, size: Size) -> Result<Arc<BuildJob>> {
        size.machine()?;
        self.check_build_fits(size)?;
        Ok(self.all.builds.add(&self.owner, name, aliases, size))
    }

    pub fn builds(&self) -> Vec<Arc<BuildJob>> {
        self.all.builds.of(&self.owner)
    }

    /// Stops a template's queued builds, and forgets the others that don't run. Returns whether there were any.
    pub fn forget_builds(&self, name: &str) -> bool {
        self.all.builds.forget(&self.owner, name)
    }

    /// Queues a build. `describe` words a failure for the owner, once.
    pub fn start_build(
        &self,
        job: Arc<BuildJob>,
        spec: BuildSpec,
        describe: fn(Error) -> String,
    ) -> Result<()> {
        let least = self.least_size(job.size, spec.sdk.parent.as_deref())?;
        self.check_build_fits(least)?;
        self.all.builds.enqueue(&job, spec.bytes(), self.config()?.builds.running.get())?;
        let all = self.all.clone();
        let building = self.clone().build_in_turn(job.clone(), spec, least);
        spawn_detached(Box::pin(async move {
            // A build that panics must still leave the queue.
            let outcome = spawn_uncancellable(building).await;
            all.builds.finish(&job, outcome.map_err(describe));
        }));
        Ok(())
    }

    /// A stop ends the builds that run, and so gives the queued ones their turn, which they then give up.
    async fn build_in_turn(self, job: Arc<BuildJob>, spec: BuildSpec, least: Size) -> Result<()> {
        let waiting = async {
            self.all.builds.wait_for_turn(&job).await;
            self.wait_for_room(&job, least).await
        };
        let (_room, machine) = job.unless_stopped(waiting).await.ok_or_else(build_stopped)??;
        self.build(&job, spec, machine).await
    }

    /// The template is built under a temporary name, so that only the aliases that were asked for move.
    async fn build(&self, job: &Arc<BuildJob>, spec: BuildSpec, reserved: Machine) -> Result<()> {
        let mut context = BuildContext { folder: self.supervisor().home().scratch()?, _budget: None };
        let private = self.supervisor().home().scratch()?;
        context._budget = Some(block_in_place(|| (spec.fill_context)(context.folder.path()))?);
        let docker_config = private.path().join("config.json");
        if let Some(login) = &spec.login {
            std::fs::write(&docker_config, login).context("keeping the login")?;
        }
        let inputs = Inputs {
            context: context.folder.path().into(),
            no_cache: spec.no_cache,
            args: Default::default(),
            target: None,
        };
        let mut allow = self.config()?.egress.profiles.remove(BUILDS_PROFILE).unwrap_or_default();
        allow.push("*:*".into());
        let request = BuildRequest {
            source: Source::Dockerfile(spec.recipe, inputs),
            docker_config: spec.login.map(|_| docker_config),
            backend: Some(spec.backend),
            size: job.size,
            reserved: Some(reserved),
            egress: Rules { allow, ..Rules::default() },
            sdk: Some(spec.sdk),
            start: spec.start,
            ready: spec.ready,
            ..BuildRequest::of_image(&self.owner, &format!("build-{}", job.id))
        };
        let logged = job.clone();
        let templates = self.supervisor().templates();
        let (built, _) = templates.build(request, &Progress::new(move |line| logged.log(line))).await?;
        let aliased =
            templates.alias(&TemplateRecord { build: job.id.clone(), ..built.clone() }, &job.aliases).await;
        templates.delete(&built).await?;
        aliased
    }
}
