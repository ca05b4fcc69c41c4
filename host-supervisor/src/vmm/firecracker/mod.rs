//! Firecracker. A snapshot stores the paths of its drives and socket, so every VM has the same names,
//! relative to a root folder of its own.

mod api;
mod arrivals;
pub mod install;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use serde_json::json;

use self::api::Api;
use super::capture::{Capture, STATE_FILE, read_state};
use super::vm::Facts;
use super::{Launch, Pace, Source, Vmm, confine, kernel_arguments};
use crate::error::{Context, Result};
use crate::spawn::Preparation;
use crate::units::MIB;
use crate::{files, procfs};

const API_SOCKET: &str = "api.sock";
const VSOCK_SOCKET: &str = "vsock.sock";
const SAVED_STATE: &str = "saved-state";
const SAVED_MEMORY: &str = "saved-memory";

/// Where the jailer puts it, given the VM's folder as its base.
fn root(vm: &Facts) -> PathBuf {
    vm.folder.join("firecracker").join(&vm.id).join("root")
}

pub fn vsock_path(vm: &Facts) -> PathBuf {
    root(vm).join(VSOCK_SOCKET)
}

async fn api(vm: &Facts) -> Result<Api> {
    Api::connect(&root(vm).join(API_SOCKET)).await
}

pub fn command(vmm: &Vmm, vm: &Facts, launch: &Launch) -> Result<(Command, Preparation)> {
    let (root, filling) = (root(vm), "filling Firecracker's folder");
    let mut shared = vec![("image", launch.image.clone())];
    shared.extend(match &launch.source {
        Source::Boot { kernel, initramfs } => [("kernel", kernel.clone()), ("initramfs", initramfs.clone())],
        Source::Snapshot(snapshot) => [("memory", vm.base()), ("state", snapshot.join(STATE_FILE))],
    });
    fs::create_dir_all(&root).context(filling)?;
    fs::hard_link(&launch.disk, root.join("disk")).context(filling)?;

    let mut preparation = Preparation::default();
    let mut command = Command::new(vmm.jailer.as_ref().unwrap_or(&vmm.binary));
    command.args(["--id", &vm.id]).current_dir(&root).stdin(Stdio::null());
    if let Some(uid) = vm.uid {
        // These stay root's and read-only, so the VM's uid can't change them.
        for (name, path) in &shared {
            fs::hard_link(path, root.join(name)).context(filling)?;
        }
        command.arg("--exec-file").arg(&vmm.binary).arg("--chroot-base-dir").arg(&vm.folder);
        command.args(["--uid", &uid.to_string(), "--gid", &uid.to_string(), "--"]);
    } else {
        // A hard link would put them under the folder that Landlock lets it write.
        for (name, path) in &shared {
            std::os::unix::fs::symlink(path, root.join(name)).context(filling)?;
        }
        let readable: Vec<&Path> =
            shared.iter().map(|(_, path)| path.as_path()).chain([vmm.binary.as_path()]).collect();
        preparation.landlock = confine::landlock(&readable, &[&root, Path::new("/dev/kvm")])?;
    }
    command.args(["--api-sock", API_SOCKET, "--level", "Error"]);
    Ok((command, preparation))
}

pub async fn start(vmm: &Vmm, vm: &Facts, launch: &Launch) -> Result<()> {
    let mut api = api(vm).await?;
    load_or_boot(&mut api, vm, launch).await?;
    // A snapshot has the rates of the day that it was taken.
    let each_second = |size: u64| json!({"size": size, "refill_time": 1000});
    let rates = json!({"bandwidth": each_second(vmm.limits.disk_rate.0), "ops": each_second(vmm.limits.disk_operations.into())});
    api.patch("/drives/disk", json!({"drive_id": "disk", "rate_limiter": rates})).await
}

async fn load_or_boot(api: &mut Api, vm: &Facts, launch: &Launch) -> Result<()> {
    if let Source::Snapshot(_) = launch.source {
        let memory = json!({"backend_type": "File", "backend_path": "memory"});
        let load = json!({"snapshot_path": "state", "mem_backend": memory, "track_dirty_pages": true, "resume_vm": launch.pace != Pace::Stopped});
        return api.put("/snapshot/load", load).await;
    }
    let (cpus, memory_mib) = (vm.machine.cpus, vm.machine.memory_bytes / MIB);
    let arguments = kernel_arguments("vsock", "reboot=k i8042.noaux i8042.nomux i8042.dumbkbd");
    // The default cache type, "Unsafe", ignores the guest's flushes.
    let drive = |name: &str, read_only: bool| json!({"drive_id": name, "path_on_host": name, "is_root_device": false, "is_read_only": read_only, "cache_type": "Writeback"});
    for (path, body) in [
        (
            "/machine-config",
            json!({"vcpu_count": cpus, "mem_size_mib": memory_mib, "track_dirty_pages": true}),
        ),
        (
            "/boot-source",
            json!({"kernel_image_path": "kernel", "initrd_path": "initramfs", "boot_args": arguments}),
        ),
        ("/drives/image", drive("image", true)),
        ("/drives/disk", drive("disk", false)),
        ("/vsock", json!({"guest_cid": 3, "uds_path": VSOCK_SOCKET})),
        ("/balloon", json!({"amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true})),
        ("/entropy", json!({})),
        ("/actions", json!({"action_type": "InstanceStart"})),
    ] {
        api.put(path, body).await?;
    }
    Ok(())
}

/// Each snapshot resets Firecracker's record of dirty pages, so one that is thrown away would corrupt
/// the next. So the link to the base is removed before asking, and is put back only by a snapshot that
/// was kept. Without it, all of memory is taken.
pub async fn capture(vm: &Facts, pid: u32) -> Result<Capture> {
    static EXACT_HOLES: OnceLock<bool> = OnceLock::new();
    let base = fs::File::open(vm.base())
        .ok()
        .filter(|_| *EXACT_HOLES.get_or_init(|| files::holes_are_exact(&vm.folder).unwrap_or(false)));
    // Every page that the guest has written is private to the process, so that bounds a diff.
    let most = base
        .as_ref()
        .and_then(|_| procfs::private_memory(pid))
        .unwrap_or(u64::MAX)
        .min(vm.machine.memory_bytes);
    fs::File::open(&vm.folder)
        .and_then(|folder| files::ensure_room(&folder, most))
        .context("saving the memory")?;
    if vm.base().exists() {
        fs::remove_file(vm.base()).context("preparing the snapshot")?;
    }
    // A supervisor that died may have left these, and a diff would be written on top.
    drop([SAVED_STATE, SAVED_MEMORY].map(|name| take(&root(vm).join(name))));
    let mut api = api(vm).await?;
    api.patch("/vm", json!({"state": "Paused"})).await?;
    crate::crash::point("snapshot.stopped");
    let kind = if base.is_some() { "Diff" } else { "Full" };
    let create = json!({"snapshot_type": kind, "snapshot_path": SAVED_STATE, "mem_file_path": SAVED_MEMORY});
    let created = api.put("/snapshot/create", create).await;
    let [state, pages] = [SAVED_STATE, SAVED_MEMORY].map(|name| take(&root(vm).join(name)));
    created?;
    let reading = "reading Firecracker's snapshot";
    let (state, pages) = (state.and_then(read_state).context(reading)?, pages.context(reading)?);
    let changed = files::data_ranges(&pages).context(reading)?;
    Ok(Capture { state, pages, changed, base, memory_bytes: vm.machine.memory_bytes })
}

pub async fn proceed(vm: &Facts) -> Result<()> {
    api(vm).await?.patch("/vm", json!({"state": "Resumed"})).await
}

/// For a VM that was left at any step of a snapshot. After a resume, vsock waits for the
/// guest to confirm a reset that only a snapshot sends. One that can't be written sends it too.
pub async fn recover(vm: &Facts) -> Result<()> {
    let mut api = api(vm).await?;
    api.patch("/vm", json!({"state": "Paused"})).await?;
    let _ = api.put("/snapshot/create", json!({"snapshot_path": ".", "mem_file_path": "."})).await;
    drop([SAVED_STATE, SAVED_MEMORY].map(|name| take(&root(vm).join(name))));
    Ok(())
}

/// Opens a file that Firecracker wrote, and removes its name.
fn take(path: &Path) -> std::io::Result<fs::File> {
    let file = files::open_untrusted(path);
    let _ = fs::remove_file(path);
    file
}
