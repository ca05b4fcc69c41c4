//! QEMU with software emulation. It is handed descriptors, and opens nothing in the home.

mod memory;
mod qmp;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use self::qmp::Qmp;
use super::capture::{Capture, STATE_FILE};
use super::vm::Facts;
use super::{
    Backend, Build, Launch, Pace, Source, Vmm, confine, is_before, kernel_arguments, kvm, version_of,
};
use crate::config::Config;
use crate::error::{Context, Result, blocking, error};
use crate::socket;
use crate::spawn::{Preparation, find_program};
use crate::units::MIB;

const PROGRAM: &str = "qemu-system-x86_64";

/// Emulation does `rep movsb` a byte at a time, and five-level paging makes each TLB miss dearer. The PIT
/// would wake an idle QEMU 36 times a second, though the guest has no use for it.
const FIXED_ARGUMENTS: &str = "
    -machine microvm,pit=off,rtc=on,memory-backend=ram,suppress-vmdesc=on -rtc clock=vm
    -cpu max,erms=off,fsrm=off,la57=off
    -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny
    -nodefaults -no-user-config -nic none -display none -no-reboot
    -global virtio-mmio.force-legacy=false -global migration.send-configuration=off
    -mon chardev=qmp,mode=control -serial chardev:console
    -device virtio-blk-device,drive=image -device virtio-blk-device,drive=throttled,werror=report
    -device virtio-serial-device,max_ports=3
    -device virtserialport,chardev=control,name=control -device virtserialport,chardev=net,name=net
    -device virtio-balloon-device,deflate-on-oom=on,free-page-reporting=on
    -device virtio-rng-device";

/// Emulation promises no isolation, and pays most for these. With random addresses, it translates every
/// program and library again at each exec.
const WITHOUT_HARDENING: &str = "mitigations=off norandmaps init_on_alloc=0 hardened_usercopy=off";

pub fn locate(config: &Config) -> Result<Vmm> {
    let binary = config.qemu.binary.clone().or_else(|| find_program(PROGRAM));
    let binary = binary.ok_or_else(|| {
        error!(Refused, "{PROGRAM} is not on PATH; install Debian's qemu-system-x86 package")
    })?;
    Ok(Vmm::new(Build::new(Backend::Qemu, version_of(&binary)?), binary, None, config))
}

pub fn socket_path(vm: &Facts, name: &str) -> PathBuf {
    vm.folder.join(format!("{name}.sock"))
}

pub fn command(vmm: &Vmm, vm: &Facts, launch: &Launch) -> Result<(Command, Preparation)> {
    let mut command = Command::new(&vmm.binary);
    let mut inherit = Vec::new();
    add_arguments(&mut command, &mut inherit, vm, launch).context("opening the VM's files")?;
    let limits =
        serde_json::json!({"bps-total": vmm.limits.disk_rate.0, "iops-total": vmm.limits.disk_operations});
    command
        .arg("-object")
        .arg(serde_json::json!({"qom-type": "throttle-group", "id": "rate", "limits": limits}).to_string());
    command.args(["-blockdev", "driver=throttle,node-name=throttled,throttle-group=rate,file=disk"]);
    if launch.pace == Pace::Stopped && matches!(launch.source, Source::Snapshot(_)) {
        command.arg("-S");
    }
    // Before 8.1, one CPU can go on running code that another has patched, and the guest's kernel panics.
    let threads = if is_before(&vmm.build.version, "8.1") { "single" } else { "multi" };
    command.args(["-accel", &format!("tcg,tb-size=256,thread={threads}")]).current_dir("/");
    if let Some(uid) = vm.uid {
        command.uid(uid).gid(uid);
    }
    let mut readable = vec![vmm.binary.clone()];
    // A QEMU outside /usr has its libraries and firmware beside it.
    if let Some(prefix) =
        fs::canonicalize(&vmm.binary).ok().as_deref().and_then(|binary| binary.ancestors().nth(2))
    {
        readable.extend([prefix.join("lib"), prefix.join("share/qemu")]);
    }
    if let Source::Boot { kernel, initramfs } = &launch.source {
        readable.extend([kernel.clone(), initramfs.clone()]);
    }
    let landlock = confine::landlock(&readable.iter().map(PathBuf::as_path).collect::<Vec<_>>(), &[])?;
    let seccomp = Some(memory::read_only_filter().context("making QEMU's seccomp filter")?);
    Ok((command, Preparation { pid_file: None, inherit, readable_memory: true, landlock, seccomp }))
}

fn add_arguments(
    command: &mut Command,
    inherit: &mut Vec<OwnedFd>,
    vm: &Facts,
    launch: &Launch,
) -> io::Result<()> {
    let mut pass = |fd: OwnedFd| {
        let number = fd.as_raw_fd();
        inherit.push(fd);
        number
    };
    let (cpus, memory_mib) = (vm.machine.cpus, vm.machine.memory_bytes / MIB);
    let mut words = format!(
        "-name {} -smp {cpus} -m {memory_mib} -object memory-backend-file,id=ram,size={memory_mib}M,mem-path=/dev/stdin,share=off
         -add-fd fd={},set=0 -chardev file,id=console,path=/dev/fdset/0,append=on {FIXED_ARGUMENTS}",
        vm.id,
        pass(super::console::Console::open_for_writing(&vm.folder)?),
    );
    for name in ["qmp", "control", "net"] {
        let listener = pass(socket::bind(&socket_path(vm, name))?.into());
        words += &format!(" -chardev socket,id={name},fd={listener},server=on,wait=off");
    }
    for (set, name, path, read_only) in [(1, "image", &launch.image, "on"), (2, "disk", &launch.disk, "off")]
    {
        let file = pass(File::options().read(true).write(read_only == "off").open(path)?.into());
        words += &format!(
            " -add-fd fd={file},set={set} -blockdev driver=file,node-name={name},filename=/dev/fdset/{set},\
             read-only={read_only},locking=off,drop-cache=off"
        );
    }
    match &launch.source {
        Source::Boot { kernel, initramfs } => {
            let (kernel, initramfs) = (pass(File::open(kernel)?.into()), pass(File::open(initramfs)?.into()));
            words += &format!(" -kernel /proc/self/fd/{kernel} -initrd /proc/self/fd/{initramfs}");
            // In 7.2, cmpxchg16b can leave garbage in the flags, and an interrupt then panics the kernel.
            let avoided = if is_before(&vm.build.version, "8.0") { "clearcpuid=cx16" } else { "" };
            let more = format!(
                "reboot=t tsc=reliable no_timer_check tsc_early_khz={} {WITHOUT_HARDENING} {avoided}",
                kvm::tsc_khz()
            );
            command.arg("-append").arg(kernel_arguments("serial", &more));
        }
        Source::Snapshot(snapshot) => {
            words += &format!(" -incoming fd:{}", pass(piped(&snapshot.join(STATE_FILE))?))
        }
    }
    command.args(words.split_whitespace()).stdin(File::open(vm.base())?);
    Ok(())
}

/// Newer QEMUs take no plain file for `-incoming fd:`.
fn piped(state: &Path) -> io::Result<OwnedFd> {
    let state = fs::read(state)?;
    let (reader, mut writer) = io::pipe()?;
    rustix::pipe::fcntl_setpipe_size(&writer, state.len())?;
    writer.write_all(&state)?;
    Ok(reader.into())
}

async fn monitor(vm: &Facts) -> Result<Qmp> {
    Qmp::connect(&socket_path(vm, "qmp")).await
}

/// Waits until the state has been read, so that a bad one is known before anything relies on it.
pub async fn loaded(vm: &Facts) -> Result<()> {
    let mut qmp = monitor(vm).await?;
    while qmp.run("query-status").await?["status"] == "inmigrate" {
        tokio::task::yield_now().await;
    }
    Ok(())
}

pub async fn proceed(vm: &Facts) -> Result<()> {
    monitor(vm).await?.run("cont").await.map(drop)
}

pub async fn capture(vm: &Facts, pid: u32) -> Result<Capture> {
    let mut qmp = monitor(vm).await?;
    qmp.run("stop").await?;
    crate::crash::point("snapshot.stopped");
    // A stopped QEMU still hands the guest what was left in a serial port's socket. If that happens
    // while memory is being read, the devices' state shows it.
    let mut state = qmp.device_state().await?;
    for _ in 0..10 {
        let facts = vm.clone();
        let (pages, changed) =
            blocking(move || memory::changed_pages(&facts, pid).context("reading QEMU's memory")).await?;
        let before = std::mem::replace(&mut state, qmp.device_state().await?);
        if before == state {
            return Ok(Capture {
                state,
                pages,
                changed,
                base: Some(File::open(vm.base()).context("opening the base memory")?),
                memory_bytes: vm.machine.memory_bytes,
            });
        }
    }
    Err(error!(Unavailable, "QEMU's devices did not come to rest"))
}
