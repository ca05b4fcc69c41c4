//! Describes this host's CPU, and tests whether KVM can really run a guest on it.

#![allow(unsafe_code)]

use std::sync::{LazyLock, mpsc};
use std::time::{Duration, Instant};

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{Kvm, VcpuExit};
use sha2::{Digest, Sha256};

const PROBE_TIMEOUT: Duration = Duration::from_millis(1500);

fn cpu_field(name: &str) -> &'static str {
    static INFO: LazyLock<String> =
        LazyLock::new(|| std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default());
    let mut fields = INFO.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.trim() == name).map_or("", |(_, value)| value.trim())
}

pub fn cpu() -> String {
    format!("{} ({})", cpu_field("model name"), hex::encode(&Sha256::digest(cpu_field("flags"))[..4]))
}

/// Under emulation the guest's TSC is the host's, and the guest's own calibration can hang.
pub fn tsc_khz() -> u64 {
    // SAFETY: every x86-64 CPU has this instruction, and it touches no memory.
    let ticks = || unsafe { std::arch::x86_64::_rdtsc() };
    // The thread can be preempted between the two clocks, so take the tightest of several readings.
    let sample = || {
        let readings = (0..8).map(|_| (ticks(), Instant::now(), ticks()));
        readings.min_by_key(|(before, _, after)| after.wrapping_sub(*before)).expect("there are eight")
    };
    let (first, start, _) = sample();
    std::thread::sleep(Duration::from_millis(20));
    let (last, end, _) = sample();
    (u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos()) as u64
}

/// Fails with the reason if KVM can't run a guest.
pub fn probe() -> Result<(), String> {
    let kvm = Kvm::new().map_err(|error| match error.errno() {
        libc::ENOENT => "there is no /dev/kvm".to_string(),
        libc::EACCES => "this user may not open /dev/kvm (join the kvm group)".to_string(),
        _ => format!("/dev/kvm does not open: {error}"),
    })?;
    // A software KVM such as PVM opens and may pass the test below, but can't run a stock kernel.
    if !cpu_field("flags").split(' ').any(|flag| flag == "vmx" || flag == "svm") {
        return Err("/dev/kvm opens, but the CPU has no hardware virtualisation (vmx or svm)".into());
    }
    let (sender, outcome) = mpsc::channel();
    std::thread::spawn(move || sender.send(run_tiny_guest(&kvm)));
    match outcome.recv_timeout(PROBE_TIMEOUT) {
        Ok(Ok(true)) => Ok(()),
        Ok(Ok(false)) => Err("KVM ran a test guest wrongly".into()),
        Ok(Err(error)) => Err(format!("KVM could not run a test guest: {error}")),
        Err(_) => Err("a test guest hung under KVM".into()),
    }
}

fn run_tiny_guest(kvm: &Kvm) -> Result<bool, kvm_ioctls::Error> {
    #[repr(C, align(4096))]
    struct Page([u8; 4096]);
    let mut page = Box::new(Page([0; 4096]));
    // mov al, 42; out 0x10, al
    page.0[..4].copy_from_slice(&[0xb0, 42, 0xe6, 0x10]);

    let vm = kvm.create_vm()?;
    let userspace_addr = page.0.as_mut_ptr() as u64;
    let region = kvm_userspace_memory_region { memory_size: 4096, userspace_addr, ..Default::default() };
    // SAFETY: the region is one aligned page that nothing else uses, and it is dropped after the VM.
    unsafe { vm.set_user_memory_region(region) }?;
    let mut vcpu = vm.create_vcpu(0)?;
    let mut segments = vcpu.get_sregs()?;
    segments.cs.base = 0;
    segments.cs.selector = 0;
    vcpu.set_sregs(&segments)?;
    vcpu.set_regs(&kvm_bindings::kvm_regs { rflags: 2, ..Default::default() })?;
    Ok(matches!(vcpu.run()?, VcpuExit::IoOut(0x10, [42])))
}
