//! Checks each back end and its confinement, for `airlock doctor`. The results hold for the calling process.

use std::io;
use std::path::Path;

use airlock_common::config::{BackendChoice, Config};
use airlock_common::error::Result;
use airlock_common::home::Home;
use airlock_common::progress::Progress;
use airlock_common::task::BoxFuture;

use crate::finding::Finding;
use crate::select::{Backends, EMULATION_WARNING, auto_select};
use crate::version::Backend;
use crate::{cgroup, confine, firecracker, hardening, qemu, trial};

pub fn examine<'a>(
    backends: &'a Backends,
    home: &'a Home,
    config: &'a Config,
    choice: BackendChoice,
) -> BoxFuture<'a, Result<Vec<(&'static str, Finding)>>> {
    Box::pin(async move {
        let kvm = backends.probe().await?;
        let (backend, reason) = match choice {
            BackendChoice::Auto => auto_select(&kvm),
            BackendChoice::Firecracker => (Backend::Firecracker, "using Firecracker, as asked".into()),
            BackendChoice::Qemu => (Backend::Qemu, format!("using QEMU, as asked; {EMULATION_WARNING}")),
        };
        // A problem with a back end that is not in use is only a warning.
        let problem = |affected: Backend, text: String| {
            if affected == backend { Finding::Bad(text) } else { Finding::Warning(text) }
        };
        let is_in_use = backends.in_use().await.iter().any(|build| build.backend == backend);
        let can_try = match backend {
            Backend::Firecracker => {
                kvm.is_ok() && (is_in_use || firecracker::install::is_installed(home, config))
            }
            Backend::Qemu => qemu::locate(config).is_ok(),
        };
        let trial = async {
            let vmm = backends.get(backend, home, config, &Progress::silent()).await?;
            trial::run(home, &vmm).await.map(|moved| (vmm.cgroups.clone(), moved))
        };
        // Nothing may be written to a home that is not this user's.
        let tried = if can_try && home.prepare().is_ok() { Some(trial.await) } else { None };

        let reason = if backend == Backend::Qemu { Finding::Warning(reason) } else { Finding::Good(reason) };
        let kvm = kvm.map_or_else(
            |why| problem(Backend::Firecracker, why.to_string()),
            |()| Finding::Good("ran a test guest".into()),
        );
        let firecracker = firecracker::install::examine(home, config)
            .unwrap_or_else(|error| problem(Backend::Firecracker, error.to_string()));
        let qemu = qemu::locate(config).map_or_else(
            |error| problem(Backend::Qemu, error.to_string()),
            |vmm| Finding::Good(format!("{} at {}", vmm.build.version, vmm.binary.display())),
        );
        let mut findings = vec![
            ("back end", reason),
            ("kvm", kvm),
            ("firecracker", firecracker),
            ("qemu", qemu),
            ("confinement", confinement(backend, tried.as_ref())),
            ("landlock", landlock()),
            ("limits", limits(config, tried.and_then(Result::ok))),
        ];
        findings.extend(hardening::examine(Path::new("/")));
        Ok(findings)
    })
}

fn confinement<T>(backend: Backend, tried: Option<&Result<T>>) -> Finding {
    match (tried, backend, confine::is_root()) {
        (None, ..) => Finding::Warning(format!("not tried, since {backend} can't be started yet")),
        (Some(Err(error)), ..) => Finding::Bad(format!("a test VM failed: {error}")),
        (_, Backend::Firecracker, true) => {
            Finding::Good("a test VM ran under the jailer, with a uid of its own".into())
        }
        (_, Backend::Firecracker, false) => Finding::Warning(
            "a test VM ran unjailed, as you, with seccomp filters and no network; run as root for the jailer"
                .into(),
        ),
        (_, Backend::Qemu, true) => {
            Finding::Good("a test VM ran with -sandbox on, no network, and a uid of its own".into())
        }
        (_, Backend::Qemu, false) => {
            Finding::Good("a test VM ran as you, with -sandbox on and no network".into())
        }
    }
}

fn landlock() -> Finding {
    match confine::landlock(&[], &[]) {
        Ok(Some(_)) => Finding::Good("a VMM that is not jailed can open only its own files".into()),
        _ => Finding::Warning(
            "this kernel has none, so a VMM that is not jailed can open what its user can".into(),
        ),
    }
}

/// `tried` holds the cgroups that the test VM was given, and the result of moving it there.
fn limits(config: &Config, tried: Option<(cgroup::Parents, io::Result<()>)>) -> Finding {
    let (parents, moved) = tried.unzip();
    let parents = parents.unwrap_or_else(|| cgroup::Parents::find(&config.limits));
    let (enforced, missing) = parents.controllers();
    match (parents.warning(), moved) {
        (Some(warning), _) => Finding::Warning(warning.into()),
        _ if !missing.is_empty() => Finding::Warning(format!(
            "no cgroup for {}, so only the VMM bounds a guest; run as root, or name a delegated one as `cgroup` under [limits]",
            missing.join(", ")
        )),
        (_, None) => Finding::Warning("not tried, since no test VM ran".into()),
        (_, Some(Err(error))) => {
            Finding::Warning(format!("a test VM could not be put in its cgroup: {error}"))
        }
        (_, Some(Ok(()))) => Finding::Good(format!(
            "each VM has a cgroup for {}; its VMM bounds its disk's size and rate",
            enforced.join(", ")
        )),
    }
}
