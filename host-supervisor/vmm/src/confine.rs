//! Isolates a VMM from the host with a uid of its own, and with Landlock and seccomp where it isn't jailed.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Mutex, MutexGuard};

use airlock_common::config::Uids;
use airlock_common::error::{Context, Result, error};
use airlock_common::locks::lock;
use landlock::{
    ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetCreatedAttr, Scope, path_beneath_rules,
};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    TargetArch,
};

/// A dynamically linked program needs these to start.
const SYSTEM_PATHS: [&str; 8] = [
    "/usr",
    "/lib",
    "/lib64",
    "/nix/store",
    "/etc/ld.so.cache",
    "/etc/localtime",
    "/dev/urandom",
    "/sys/devices/system/cpu",
];

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// No other VM of this supervisor gets this uid until it is dropped.
pub struct Uid(pub u32);

fn uids_in_use() -> MutexGuard<'static, BTreeSet<u32>> {
    static IN_USE: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());
    lock(&IN_USE)
}

impl Uid {
    /// The search starts at random, so that supervisors of other homes are unlikely to pick the same.
    pub fn allocate(range: Uids) -> Result<Self> {
        let count = u64::from(range.count.get());
        let start = u64::from(u32::from_ne_bytes(airlock_common::ids::random()));
        let mut in_use = uids_in_use();
        let mut candidates =
            (0..count).filter_map(|step| range.first.get().checked_add(((start + step) % count) as u32));
        let free = candidates.find(|&uid| uid != u32::MAX && in_use.insert(uid));
        free.map(Self)
            .ok_or_else(|| error!(Exhausted, "every VM uid is in use; widen vm_uids in config.toml"))
    }

    pub fn adopt(uid: u32) -> Self {
        uids_in_use().insert(uid);
        Self(uid)
    }

    /// Never call this on a file that VMs share, since its owner could change it.
    pub fn chown(&self, path: &Path) -> Result<()> {
        std::os::unix::fs::chown(path, Some(self.0), Some(self.0)).context(format_args!(
            "using uid {} (in a container, set vm_uids in config.toml to uids that it has)",
            self.0
        ))
    }
}

impl Drop for Uid {
    fn drop(&mut self) {
        uids_in_use().remove(&self.0);
    }
}

/// Builds rules that allow only these paths and the system's, and no TCP. Returns `None` if the kernel
/// has no Landlock.
pub fn landlock(read: &[&Path], write: &[&Path]) -> Result<Option<OwnedFd>> {
    let abi = ABI::V6;
    let readable = SYSTEM_PATHS.iter().map(Path::new).chain(read.iter().copied());
    let build = || {
        Ruleset::default()
            .handle_access(AccessFs::from_all(abi))?
            .handle_access(AccessNet::from_all(abi))?
            .scope(Scope::from_all(abi))?
            .create()?
            .add_rules(path_beneath_rules(readable, AccessFs::from_read(abi)))?
            .add_rules(path_beneath_rules(write, AccessFs::from_all(abi)))
    };
    build().map(Into::into).context("making Landlock rules")
}

/// Builds a filter that leaves a VMM only Unix stream sockets to listen on. Landlock doesn't cover connecting to
/// a socket by its path, and the supervisor's socket would give a VMM all that its user has.
pub fn no_connections() -> Result<BpfProgram> {
    const SOCKET_TYPE_MASK: u64 = 0xf;
    let rule = |argument: u8, test: SeccompCmpOp, value: i32| {
        SeccompRule::new(vec![SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value as u64)?])
    };
    let build = || {
        // A datagram socket can send to an address with no `connect`. Unix sockets treat raw as datagram.
        let is_type = |kind: i32| rule(1, SeccompCmpOp::MaskedEq(SOCKET_TYPE_MASK), kind);
        let refused = vec![
            rule(0, SeccompCmpOp::Ne, libc::AF_UNIX)?,
            is_type(libc::SOCK_DGRAM)?,
            is_type(libc::SOCK_RAW)?,
        ];
        let calls = [
            (libc::SYS_connect, Vec::new()),
            // A ring could connect without a system call of its own.
            (libc::SYS_io_uring_setup, Vec::new()),
            (libc::SYS_socket, refused.clone()),
            (libc::SYS_socketpair, refused),
        ];
        // The x32 ABI has the same calls under other numbers.
        const X32: i64 = 1 << 30;
        let x32 = calls.each_ref().map(|(number, _)| (number | X32, Vec::new()));
        let rules: BTreeMap<_, _> = calls.into_iter().chain(x32).collect();
        let denied = SeccompAction::Errno(libc::EPERM as u32);
        BpfProgram::try_from(SeccompFilter::new(rules, SeccompAction::Allow, denied, TargetArch::x86_64)?)
    };
    build().context("making the VMM's seccomp filter")
}
