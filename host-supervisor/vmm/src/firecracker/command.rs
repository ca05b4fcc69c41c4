//! Fills Firecracker's root folder, and builds its command line.

use std::fs;
use std::io;
use std::path::Path;
use std::process::Command;

use airlock_common::error::{Context, Result};

use super::paths::{API_SOCKET, DISK, IMAGE, INITRAMFS, KERNEL, MEMORY, STATE, root};
use crate::capture::STATE_FILE;
use crate::confine;
use crate::hypervisor::Vmm;
use crate::launch::{Launch, Source};
use crate::metadata::VmMetadata;
use crate::spawn::Preparation;

pub fn command(vmm: &Vmm, vm: &VmMetadata, launch: &Launch) -> Result<(Command, Preparation)> {
    let root = root(vm);
    let filling = "filling Firecracker's folder";
    let mut shared = vec![(IMAGE, launch.image.clone())];
    shared.extend(match &launch.source {
        Source::Boot { kernel, initramfs, .. } => [(KERNEL, kernel.clone()), (INITRAMFS, initramfs.clone())],
        Source::Snapshot(snapshot) => [(MEMORY, vm.base()), (STATE, snapshot.join(STATE_FILE))],
    });
    fs::create_dir_all(&root).context(filling)?;
    fs::hard_link(&launch.disk, root.join(DISK)).context(filling)?;
    if let Source::Snapshot(_) = launch.source {
        fs::hard_link(vm.base(), vm.mapped()).context(filling)?;
    }
    shared.iter().try_for_each(|(name, path)| share_file(vm, name, path)).context(filling)?;

    let mut preparation = Preparation::default();
    let mut command = Command::new(vmm.jailer.as_ref().unwrap_or(&vmm.binary));
    command.args(["--id", &vm.id]).current_dir(&root);
    if let Some(uid) = vm.uid {
        command.arg("--exec-file").arg(&vmm.binary).arg("--chroot-base-dir").arg(&vm.folder);
        command.args(["--uid", &uid.to_string(), "--gid", &uid.to_string(), "--"]);
    } else {
        let mut readable: Vec<&Path> =
            shared.iter().map(|(_, path)| path.as_path()).chain([vmm.binary.as_path()]).collect();
        // The roots of a build's other stages are beside the first, in a folder of that build's own.
        if let Source::Boot { is_build_step: true, .. } = launch.source {
            readable.extend(launch.image.parent());
        }
        preparation.landlock = confine::landlock(&readable, &[&root, Path::new("/dev/kvm")])?;
        preparation.seccomp = vec![confine::no_connections()?];
    }
    command.args(["--api-sock", API_SOCKET, "--level", "Error"]);
    Ok((command, preparation))
}

/// Lets Firecracker read `path` as `name`, and not change it.
pub fn share_file(vm: &VmMetadata, name: &str, path: &Path) -> io::Result<()> {
    match vm.uid {
        // The file stays root's, and only root may write it.
        Some(_) => fs::hard_link(path, root(vm).join(name)),
        // A hard link would put it under the folder that Landlock lets Firecracker write.
        None => std::os::unix::fs::symlink(path, root(vm).join(name)),
    }
}
