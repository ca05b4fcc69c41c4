//! Checks each back end and its confinement, for `airlock doctor`.

use airlock_common::config::{BackendChoice, Config};
use airlock_common::home::Home;

use crate::finding::Finding;
use crate::select::{EMULATION_WARNING, auto_select};
use crate::version::Backend;
use crate::{cgroup, confine, firecracker, kvm, qemu};

pub fn examine(home: &Home, config: &Config, choice: BackendChoice) -> Vec<(&'static str, Finding)> {
    let kvm = kvm::probe();
    let (backend, reason) = match choice {
        BackendChoice::Auto => auto_select(&kvm),
        BackendChoice::Firecracker => (Backend::Firecracker, "using Firecracker, as asked".into()),
        BackendChoice::Qemu => (Backend::Qemu, format!("using QEMU, as asked; {EMULATION_WARNING}")),
    };
    // A problem with a back end that is not in use is only a warning.
    let problem = |affected: Backend, text: String| {
        if affected == backend { Finding::Bad(text) } else { Finding::Warning(text) }
    };
    let is_root = confine::is_root();
    let confinement = match (backend, is_root) {
        (Backend::Firecracker, true) => Finding::Good("each VM runs under the jailer, with a uid of its own".into()),
        (Backend::Firecracker, false) => Finding::Warning(
            "not root, so Firecracker runs unjailed, as you, with its seccomp filters; run as root for the jailer".into(),
        ),
        (Backend::Qemu, true) => Finding::Good("each VM runs with -sandbox on, no network, and a uid of its own".into()),
        (Backend::Qemu, false) => Finding::Good("each VM runs as you, with -sandbox on and no network".into()),
    };
    let landlock = match confine::landlock(&[], &[]) {
        Ok(Some(_)) => Finding::Good("a VMM that is not jailed can open only its own files".into()),
        _ => Finding::Warning(
            "this kernel has none, so a VMM that is not jailed can open what its user can".into(),
        ),
    };
    let qemu = qemu::locate(config)
        .map(|vmm| Finding::Good(format!("{} at {}", vmm.build.version, vmm.binary.display())));
    vec![
        ("back end", if backend == Backend::Qemu { Finding::Warning(reason) } else { Finding::Good(reason) }),
        (
            "kvm",
            kvm.map_or_else(
                |why| problem(Backend::Firecracker, why),
                |()| Finding::Good("ran a test guest".into()),
            ),
        ),
        (
            "firecracker",
            firecracker::install::examine(home, config)
                .unwrap_or_else(|e| problem(Backend::Firecracker, e.to_string())),
        ),
        ("qemu", qemu.unwrap_or_else(|e| problem(Backend::Qemu, e.to_string()))),
        ("confinement", confinement),
        ("landlock", landlock),
        ("limits", limits(config)),
    ]
}

fn limits(config: &Config) -> Finding {
    let parents = cgroup::Parents::find(&config.limits);
    match parents.controllers() {
        (enforced, missing) if missing.is_empty() => Finding::Good(format!(
            "each VM has a cgroup for {}; its VMM bounds its disk's size and rate",
            enforced.join(", ")
        )),
        (_, missing) => Finding::Warning(format!(
            "no cgroup for {}, so only the VMM bounds a guest; run as root, or name a delegated one as `cgroup` under [limits]",
            missing.join(", ")
        )),
    }
}
