//! Chooses a back end, and finds its VMM.

use std::sync::Arc;

use airlock_common::config::{BackendChoice, Config};
use airlock_common::error::{Result, error};
use airlock_common::home::Home;
use airlock_common::locks::lock;
use airlock_common::progress::Progress;
use airlock_common::refusal::Refusal;
use airlock_common::task::blocking;
use tokio::sync::Mutex;

use crate::hypervisor::Vmm;
use crate::kvm::{self, Unusable};
use crate::version::{Backend, VmmVersion};
use crate::{cpu, firecracker, qemu};

pub const EMULATION_WARNING: &str = "emulation is slow, and does not promise to isolate hostile code";

/// Caches the VMMs found so far, each with the config that it was found under.
#[derive(Default)]
pub struct Backends {
    /// This is the last probe's result. Only a success is reused, so a fallback ends with its cause.
    kvm: std::sync::Mutex<Option<Result<(), Unusable>>>,
    ready: Mutex<Vec<(Config, Arc<Vmm>)>>,
}

/// Returns the back end that `auto` means on this host, and why.
pub fn auto_select(kvm: &Result<(), Unusable>) -> (Backend, String) {
    match kvm {
        Ok(()) => (Backend::Firecracker, "using Firecracker, since KVM works".into()),
        Err(why) => (Backend::Qemu, format!("using QEMU, since {why}; {EMULATION_WARNING}")),
    }
}

impl Backends {
    pub async fn choose(&self, choice: BackendChoice, progress: &Progress) -> Result<Backend> {
        match choice {
            BackendChoice::Firecracker => Ok(Backend::Firecracker),
            BackendChoice::Qemu => Ok(Backend::Qemu),
            BackendChoice::Auto => Ok(self.choose_after(self.probe().await?, progress)),
        }
    }

    /// Once `auto` has meant Firecracker, it always does.
    pub fn has_chosen_firecracker(&self) -> bool {
        matches!(*lock(&self.kvm), Some(Ok(())))
    }

    pub(crate) async fn probe(&self) -> Result<Result<(), Unusable>> {
        if self.has_chosen_firecracker() {
            return Ok(Ok(()));
        }
        // Without the CPU's support the probe returns at once, so it needs no thread.
        if cpu::has_virtualization() { blocking(|| Ok(kvm::probe())).await } else { Ok(kvm::probe()) }
    }

    /// A host that has no KVM hears so once. One whose KVM fails hears it every time.
    fn choose_after(&self, kvm: Result<(), Unusable>, progress: &Progress) -> Backend {
        let is_news = lock(&self.kvm).replace(kvm.clone()).as_ref() != Some(&kvm);
        let (backend, reason) = auto_select(&kvm);
        if is_news || matches!(kvm, Err(Unusable::Failing(_))) {
            progress.report(reason);
        }
        backend
    }

    /// Returns why `auto` last chose emulation, if it did so on a host that has KVM.
    pub fn fallback_warning(&self) -> Option<String> {
        let kvm = lock(&self.kvm).clone().filter(|kvm| matches!(kvm, Err(Unusable::Failing(_))))?;
        Some(auto_select(&kvm).1)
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
                self.probe().await?.map_err(|why| Refusal::NoKvm(why.to_string()).into_error())?;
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
        let current = self.get(saved.backend, home, config, &Progress::silent()).await?;
        current.build.check_machine(saved)?;
        let found = match saved.backend {
            Backend::Qemu => current.build.reads_format_of(saved).then(|| Vmm::clone(&current)),
            Backend::Firecracker => firecracker::install::for_snapshot(saved, &current, home, config).await?,
        };
        let vmm = found.ok_or_else(|| {
            error!(
                Refused,
                "it was saved by {backend} {}, and this one is {}; name that release as `binary` under \
                 [{backend}] in config.toml",
                saved.release(),
                current.build.release(),
                backend = saved.backend
            )
        })?;
        // The guest keeps the CPU that it booted on, and so do its later snapshots.
        let build = VmmVersion {
            version: vmm.build.version.clone(),
            format: vmm.build.format.clone(),
            ..saved.clone()
        };
        Ok(Arc::new(Vmm { build, ..vmm }))
    }

    pub async fn in_use(&self) -> Vec<VmmVersion> {
        self.ready.lock().await.iter().map(|(_, vmm)| vmm.build.clone()).collect()
    }
}

#[test]
fn a_failing_kvm_warns_each_time_and_a_missing_one_once() {
    let backends = Backends::default();
    let choose = |kvm: Result<(), Unusable>| {
        let (sender, lines) = std::sync::mpsc::channel();
        let backend = backends.choose_after(kvm, &Progress::new(move |line| sender.send(line).unwrap()));
        (backend, lines.iter().count(), backends.fallback_warning().is_some())
    };
    let missing = Err(Unusable::Missing("there is none"));
    let slow = Err(Unusable::Failing("a test guest hung".into()));
    assert_eq!(choose(missing.clone()), (Backend::Qemu, 1, false));
    assert_eq!(choose(missing), (Backend::Qemu, 0, false));
    assert_eq!(choose(slow.clone()), (Backend::Qemu, 1, true));
    assert_eq!(choose(slow), (Backend::Qemu, 1, true));
    assert_eq!(choose(Ok(())), (Backend::Firecracker, 1, false));
    assert_eq!(choose(Ok(())), (Backend::Firecracker, 0, false));
}
