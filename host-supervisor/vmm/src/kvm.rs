//! Tests whether KVM can really run a guest, and measures the TSC that an emulated guest gets.

#![allow(unsafe_code)]

use std::fmt;
use std::sync::{Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use airlock_common::locks::lock;
use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{Kvm, VcpuExit};

use crate::cpu;

const PROBE_TIMEOUT: Duration = Duration::from_millis(1500);

#[derive(Clone, Debug, PartialEq)]
pub enum Unusable {
    Missing(&'static str),
    /// The host has KVM, but it was denied, slow or wrong.
    Failing(String),
}

impl fmt::Display for Unusable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Missing(why) => why,
            Self::Failing(why) => why,
        })
    }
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
pub fn probe() -> Result<(), Unusable> {
    // A software KVM such as PVM opens and may pass the test below, but can't run a stock kernel.
    if !cpu::has_virtualization() {
        return Err(Unusable::Missing("the CPU has no hardware virtualisation (vmx or svm)"));
    }
    let kvm = Kvm::new().map_err(|error| match error.errno() {
        libc::ENOENT => Unusable::Missing("there is no /dev/kvm"),
        // A process keeps the groups that it started with.
        libc::EACCES => Unusable::Failing(
            "this user may not open /dev/kvm (join the kvm group, log in again, and run `airlock restart`)"
                .into(),
        ),
        _ => Unusable::Failing(format!("/dev/kvm does not open: {error}")),
    })?;
    static OVERDUE: Mutex<Option<JoinHandle<()>>> = Mutex::new(None);
    match within(PROBE_TIMEOUT, &mut lock(&OVERDUE), move || run_tiny_guest(&kvm)) {
        Some(Ok(true)) => Ok(()),
        Some(Ok(false)) => Err(Unusable::Failing("KVM ran a test guest wrongly".into())),
        Some(Err(error)) => Err(Unusable::Failing(format!("KVM could not run a test guest: {error}"))),
        None => Err(Unusable::Failing("a test guest hung under KVM".into())),
    }
}

/// Runs `work` in a thread. One that is late is kept in `overdue`, and none starts until it has ended.
fn within<T: Send + 'static>(
    limit: Duration,
    overdue: &mut Option<JoinHandle<()>>,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    if overdue.as_ref().is_some_and(|thread| !thread.is_finished()) {
        return None;
    }
    let (sender, outcome) = mpsc::channel();
    let thread = std::thread::spawn(move || drop(sender.send(work())));
    let outcome = outcome.recv_timeout(limit).ok();
    *overdue = outcome.is_none().then_some(thread);
    outcome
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

#[test]
fn a_hung_probe_blocks_others_only_while_it_hangs() {
    let (release, released) = mpsc::channel::<()>();
    let mut overdue = None;
    assert_eq!(within(Duration::from_millis(1), &mut overdue, move || released.recv().is_ok()), None);
    assert_eq!(within(Duration::from_secs(60), &mut overdue, || true), None);
    drop(release);
    while !overdue.as_ref().unwrap().is_finished() {
        std::thread::yield_now();
    }
    assert_eq!(within(Duration::from_secs(60), &mut overdue, || true), Some(true));
}
