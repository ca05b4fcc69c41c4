//! Chooses a back end, and finds its VMM.

use std::sync::{Arc, OnceLock};

use airlock_common::config::{BackendChoice, Config};
use airlock_common::error::{Result, error};
use airlock_common::home::Home;
use airlock_common::progress::Progress;
use airlock_common::refusal::Refusal;
use airlock_common::task::blocking;
use tokio::sync::Mutex;

use crate::hypervisor::Vmm;
use crate::version::{Backend, VmmVersion};
use crate::{firecracker, kvm, qemu};

pub const EMULATION_WARNING: &str = "emulation is slow, and does not promise to isolate hostile code";

/// Caches the VMMs found so far, each with the config that it was found under.
#[derive(Default)]
pub struct Backends {
    auto: OnceLock<Backend>,
    ready: Mutex<Vec<(Config, Arc<Vmm>)>>,
}

/// Returns the back end that `auto` means on this host, and why.
pub fn auto_select(kvm: &Result<(), String>) -> (Backend, String) {
    match kvm {
        Ok(()) => (Backend::Firecracker, "using Firecracker, since KVM works".into()),
        Err(why) => (Backend::Qemu, format!("using QEMU, since {why}; {EMULATION_WARNING}")),
    }
}

impl Backends {
    pub async fn choose(&self, choice: BackendChoice, progress: &Progress) -> Result<Backend> {
        match (choice, self.auto.get()) {
            (BackendChoice::Firecracker, _) => Ok(Backend::Firecracker),
            (BackendChoice::Qemu, _) => Ok(Backend::Qemu),
            (BackendChoice::Auto, Some(chosen)) => Ok(*chosen),
            (BackendChoice::Auto, None) => {
                let (backend, reason) = blocking(|| Ok(auto_select(&kvm::probe()))).await?;
                Ok(*self.auto.get_or_init(|| {
                    progress.report(reason);
                    backend
                }))
            }
        }
    }

    pub async fn get(
        &self,
        backend: Backend,
        home: &Home,
        config: &Config,
        progress: &Progress,
    ) -> Result<Arc<Vmm>> {
        let mut ready = self.ready.lock().await;
        ready.retain(|(cached_config, _)| cached_config == config);
        if let Some((_, vmm)) = ready.iter().find(|(_, vmm)| vmm.build.backend == backend) {
            return Ok(vmm.clone());
        }
        let vmm = Arc::new(match backend {
            Backend::Qemu => qemu::locate(config)?,
            Backend::Firecracker => {
                blocking(|| kvm::probe().map_err(|why| Refusal::NoKvm(why).into_error())).await?;
                firecracker::install::locate(home, config, progress).await?
            }
        });
        ready.push((config.clone(), vmm.clone()));
        Ok(vmm)
    }

    /// Finds a VMM that can load the snapshots that `saved` wrote.
    pub async fn compatible_with(
        &self,
        saved: &VmmVersion,
        home: &Home,
        config: &Config,
    ) -> Result<Arc<Vmm>> {
        let vmm = self.get(saved.backend, home, config, &Progress::silent()).await?;
        let current = &vmm.build;
        if saved.cpu != current.cpu {
            return Err(error!(
                Refused,
                "it was saved on the CPU {}, and this one is {}", saved.cpu, current.cpu
            ));
        }
        if saved.devices != current.devices {
            return Err(error!(Refused, "it was saved by a version of Airlock whose VMs have other devices"));
        }
        let minor_release =
            |build: &VmmVersion| build.version.split('.').take(2).collect::<Vec<_>>().join(".");
        match firecracker::install::cached_binary(home, &saved.version) {
            Some(binary) => Ok(Arc::new(Vmm { binary, build: saved.clone(), ..Vmm::clone(&vmm) })),
            // Both VMMs keep their formats within a minor release.
            None if minor_release(saved) == minor_release(current) => Ok(vmm),
            None => Err(error!(
                Refused,
                "it was saved by {} {}, and this one is {}", saved.backend, saved.version, current.version
            )),
        }
    }

    pub async fn in_use(&self) -> Vec<VmmVersion> {
        self.ready.lock().await.iter().map(|(_, vmm)| vmm.build.clone()).collect()
    }
}
