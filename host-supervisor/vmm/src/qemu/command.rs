//! Finds QEMU, and builds its command line.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Command;

use airlock_common::config::{Config, Limits};
use airlock_common::error::{Context, Result, error};
use airlock_common::socket;
use airlock_common::spawn::find_program;
use airlock_common::units::MIB;

use super::memory;
use crate::capture::STATE_FILE;
use crate::console::Console;
use crate::hypervisor::Vmm;
use crate::launch::{Launch, Source, StartMode, kernel_arguments};
use crate::metadata::VmMetadata;
use crate::spawn::Preparation;
use crate::version::{Backend, VmmVersion, ask_version, is_before};
use crate::{confine, kvm};

const PROGRAM: &str = "qemu-system-x86_64";

/// Emulation does `rep movsb` a byte at a time, and five-level paging makes each TLB miss slower.
const CPU: &str = "max,erms=off,fsrm=off,la57=off";

/// The PIT would wake an idle QEMU 36 times a second, though the guest has no use for it.
const FIXED_ARGUMENTS: &str = "
    -machine microvm,pit=off,rtc=on,memory-backend=ram,suppress-vmdesc=on -rtc clock=vm
    -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny
    -nodefaults -no-user-config -nic none -display none -no-reboot
    -global virtio-mmio.force-legacy=false -global migration.send-configuration=off
    -mon chardev=qmp,mode=control -serial chardev:console
    -device virtio-blk-device,drive=image -device virtio-blk-device,drive=disk,werror=enospc
    -device virtio-serial-device,max_ports=3
    -device virtserialport,chardev=control,name=control -device virtserialport,chardev=net,name=net
    -device virtio-balloon-device,deflate-on-oom=on,free-page-reporting=on
    -device virtio-rng-device";

/// Emulation promises no isolation, and hardening slows it most. With random addresses, QEMU translates every
/// program and library again at each exec.
const NO_HARDENING_ARGUMENTS: &str = "mitigations=off norandmaps init_on_alloc=0 hardened_usercopy=off";

pub fn locate(config: &Config) -> Result<Vmm> {
    let binary = config.qemu.binary.clone().or_else(|| find_program(PROGRAM));
    let binary = binary.ok_or_else(|| {
        error!(
            Refused,
            "{PROGRAM} is not on PATH; install qemu-system-x86 with apt, or qemu-system-x86-core with dnf"
        )
    })?;
    let build = VmmVersion::new(Backend::Qemu, ask_version(&binary, "--version")?);
    Ok(Vmm::new(VmmVersion { hides_virtualization: !config.qemu.nested, ..build }, binary, None, config))
}

pub fn socket_path(vm: &VmMetadata, name: &str) -> PathBuf {
    vm.folder.join(format!("{name}.sock"))
}

pub fn command(vmm: &Vmm, vm: &VmMetadata, launch: &Launch) -> Result<(Command, Preparation)> {
    let mut command = Command::new(&vmm.binary);
    let mut inherit = Vec::new();
    add_arguments(&mut command, &mut inherit, vm, launch, &vmm.limits).context("opening the VM's files")?;
    command.arg("-cpu").arg(if vm.build.hides_virtualization {
        format!("{CPU},svm=off")
    } else {
        CPU.into()
    });
    if launch.mode == StartMode::Stopped && matches!(launch.source, Source::Snapshot(_)) {
        command.arg("-S");
    }
    // Before 8.1, one CPU can go on running code that another has patched, and the guest's kernel panics.
    let threads = if is_before(&vmm.build.version, "8.1") { "single" } else { "multi" };
    command.args(["-accel", &format!("tcg,tb-size=256,thread={threads}")]).current_dir("/");
    let mut readable = vec![vmm.binary.clone()];
    // A QEMU outside /usr has its libraries and firmware beside it.
    if let Some(prefix) =
        fs::canonicalize(&vmm.binary).ok().as_deref().and_then(|binary| binary.ancestors().nth(2))
    {
        readable.extend([prefix.join("lib"), prefix.join("share/qemu")]);
    }
    if let Source::Boot { kernel, initramfs, .. } = &launch.source {
        readable.extend([kernel.clone(), initramfs.clone()]);
    }
    let landlock = confine::landlock(&readable.iter().map(PathBuf::as_path).collect::<Vec<_>>(), &[])?;
    let seccomp =
        vec![memory::read_only_filter().context("making QEMU's seccomp filter")?, confine::no_connections()?];
    let stdin = Some(File::open(vm.base()).context("opening the VM's memory")?);
    let preparation = Preparation {
        stdin,
        uid: vm.uid,
        inherit,
        readable_memory: true,
        landlock,
        seccomp,
        ..Preparation::default()
    };
    Ok((command, preparation))
}

fn add_arguments(
    command: &mut Command,
    inherit: &mut Vec<OwnedFd>,
    vm: &VmMetadata,
    launch: &Launch,
    limits: &Limits,
) -> io::Result<()> {
    let mut pass_fd = |fd: OwnedFd| {
        let number = fd.as_raw_fd();
        inherit.push(fd);
        number
    };
    let cpus = vm.machine.cpus;
    let memory_mib = vm.machine.memory_bytes / MIB;
    let mut arguments = format!(
        "-name {} -smp {cpus} -m {memory_mib} -object memory-backend-file,id=ram,size={memory_mib}M,mem-path=/dev/stdin,share=off
         -add-fd fd={},set=0 -chardev file,id=console,path=/dev/fdset/0,append=on {FIXED_ARGUMENTS}",
        vm.id,
        pass_fd(Console::open_for_writing(&vm.folder)?),
    );
    for name in ["qmp", "control", "net"] {
        let listener = pass_fd(socket::bind(&socket_path(vm, name))?.into());
        arguments += &format!(" -chardev socket,id={name},fd={listener},server=on,wait=off");
    }
    for (set, name, path, read_only) in [(1, "image", &launch.image, "on"), (2, "disk", &launch.disk, "off")]
    {
        let file = pass_fd(File::options().read(true).write(read_only == "off").open(path)?.into());
        // The `throttle` driver would count a discard's bytes, and ext4 discards up to 128 MiB for each block that it
        // frees. The limits of `-drive` leave discards out.
        arguments += &format!(
            " -add-fd fd={file},set={set} -drive if=none,id={name},driver=file,filename=/dev/fdset/{set},\
             read-only={read_only},auto-read-only=off,locking=off,drop-cache=off,discard=unmap,\
             throttling.bps-total={},throttling.iops-total={}",
            limits.disk_rate.0, limits.disk_operations
        );
    }
    match &launch.source {
        Source::Boot { kernel, initramfs, is_build_step } => {
            let kernel = pass_fd(File::open(kernel)?.into());
            let initramfs = pass_fd(File::open(initramfs)?.into());
            arguments += &format!(" -kernel /proc/self/fd/{kernel} -initrd /proc/self/fd/{initramfs}");
            // In 7.2, cmpxchg16b can leave garbage in the flags, and an interrupt then panics the kernel.
            let workaround = if is_before(&vm.build.version, "8.0") { "clearcpuid=cx16" } else { "" };
            let extra = format!(
                "reboot=t tsc=reliable no_timer_check tsc_early_khz={} {NO_HARDENING_ARGUMENTS} {workaround}",
                kvm::tsc_khz()
            );
            command.arg("-append").arg(kernel_arguments("serial", *is_build_step, &extra));
        }
        Source::Snapshot(snapshot) => {
            arguments += &format!(" -incoming fd:{}", pass_fd(pipe_from_file(&snapshot.join(STATE_FILE))?))
        }
    }
    command.args(arguments.split_whitespace());
    Ok(())
}

/// Newer QEMUs take no plain file for `-incoming fd:`.
fn pipe_from_file(state: &Path) -> io::Result<OwnedFd> {
    let state = fs::read(state)?;
    let (reader, mut writer) = io::pipe()?;
    rustix::pipe::fcntl_setpipe_size(&writer, state.len())?;
    writer.write_all(&state)?;
    Ok(reader.into())
}
