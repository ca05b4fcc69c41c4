//! Makes a sandbox from a template: from the pool, or else as a restore of the template's snapshot.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use airlock_common::config::{BackendChoice, Config};
use airlock_common::error::Result;
use airlock_common::progress::Progress;
use airlock_common::task::BoxFuture;
use airlock_common::units;
use airlock_egress::{Rules, names};
use airlock_vmm::Size;

use super::launch::new_record;
use super::registry::Supervisor;
use crate::launcher::StartPlan;
use crate::layout::NAMES_FILE;
use crate::mounts::{Mount, Wanted};
use crate::pool::SpareSpec;
use crate::records::{SandboxRecord, Setup, TimeoutPolicy, check_env, check_env_over};
use crate::sandbox::Sandbox;
use crate::template::{BuildRequest, Payer};

#[derive(Default)]
pub struct CreateRequest {
    pub owner: String,
    pub name: String,
    pub template: String,
    pub backend: Option<BackendChoice>,
    /// The logins for a template that is an image's reference.
    pub docker_config: Option<PathBuf>,
    pub size: Size,
    pub env: BTreeMap<String, String>,
    /// This replaces the image's WORKDIR.
    pub workdir: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub ephemeral: bool,
    pub ttl_ms: Option<u64>,
    pub idle_pause_ms: Option<u64>,
    pub idle_cpu_percent: Option<u32>,
    pub egress: Rules,
    pub keep_checkpoints: Option<u32>,
    pub trace_commands: bool,
    pub mounts: Vec<Mount<Wanted>>,
    pub timeout_policy: Option<TimeoutPolicy>,
    pub notes: serde_json::Value,
}

impl Supervisor {
    /// It must run to its end, since it cleans up after a failure.
    pub fn create<'a>(
        self: &'a Arc<Self>,
        request: CreateRequest,
        progress: &'a Progress,
    ) -> BoxFuture<'a, Result<Sandbox>> {
        Box::pin(async move {
            let CreateRequest {
                owner,
                name,
                template,
                backend: choice,
                docker_config,
                size,
                env,
                workdir,
                labels,
                ephemeral,
                ttl_ms,
                idle_pause_ms,
                idle_cpu_percent,
                egress,
                keep_checkpoints,
                trace_commands,
                mounts,
                timeout_policy,
                notes,
            } = request;
            let began = Instant::now();
            check_env(&env)?;
            size.machine()?;
            let _name = self.reserve(&name)?;
            let config = Config::load(&self.home)?;
            let egress = self.gateway.prepare(&owner, egress)?;
            let mounts = self.volumes.resolve(&owner, mounts, &config)?;
            let vmm = self.launcher.vmm(choice, &config, progress).await?;
            let wanted =
                BuildRequest { backend: choice, docker_config, ..BuildRequest::of_image(&owner, &template) };
            let template = self.templates.get_or_build(&config, &vmm, wanted, size, progress).await?;
            let _image = self.templates.pin_image(&template.image);
            check_env_over(&[&template.config.env], &env)?;
            let machine = size.or(template.size).machine()?;
            let mut allocation = self.ledger.allocation(&owner);
            allocation.claim(&self.home, &config, machine)?;
            let _working = self.begin_work().await?;
            self.launcher.fetch_image(&template.image).await?;
            let payer = Payer { owner: &owner, reserved: Some(machine), is_create: true };
            let boot = self.templates.boot_snapshot(&vmm, &template, machine, payer, progress).await?;
            let snapshot = &boot.folder;

            let spec = SpareSpec::new(&owner, &template, machine, &vmm, &boot);
            let agent = self.launcher.agent_version().into();
            let mut image_config = template.config.clone();
            image_config.workdir = workdir.unwrap_or(image_config.workdir);
            let setup = Setup {
                template: template.name.clone(),
                image: template.image.clone(),
                config: image_config,
                startup: template.startup.clone(),
                backend: vmm.build.backend,
                machine,
                agent,
                env,
                labels,
                idle_pause_ms,
                idle_cpu_percent,
                egress,
                keep_checkpoints,
                trace_commands,
                mounts,
            };
            let expires_ms = ttl_ms.map(|ttl| units::now_ms().saturating_add(ttl));
            let record = SandboxRecord {
                name,
                ephemeral,
                expires_ms,
                timeout_policy,
                notes,
                ..new_record(owner.clone(), setup)
            };
            let names = names::read(&snapshot.join(NAMES_FILE));
            let from_pool = match self.pool.take(spec) {
                Some(spare) => self.start_spare(spare, &record, &names).await,
                None => None,
            };
            let was_pooled = from_pool.is_some();
            let started = match from_pool {
                Some(started) => started,
                None => {
                    let plan = StartPlan::from_memory(vmm.clone(), snapshot);
                    match self.start(&record, snapshot, &names, &plan).await {
                        Err(_) if self.templates.discard_boot_if_damaged(snapshot) => {
                            let _held = self
                                .templates
                                .boot_snapshot(&vmm, &template, machine, payer, progress)
                                .await?;
                            let names = names::read(&snapshot.join(NAMES_FILE));
                            self.start(&record, snapshot, &names, &plan).await?
                        }
                        started => started?,
                    }
                }
            };
            let sandbox = self.commit_new(vec![Ok((started, allocation))], None).await?.remove(0);
            self.monitor.count_create(began.elapsed(), was_pooled);
            Ok(sandbox)
        })
    }
}
