//! Finds Firecracker: in the config, on PATH, or else by a download. A copy of each binary is kept for as long as
//! its snapshots are.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use airlock_common::config::Config;
use airlock_common::error::{Context, Result, error};
use airlock_common::files;
use airlock_common::home::{Folder, Home};
use airlock_common::progress::Progress;
use airlock_common::spawn::find_program;
use airlock_common::task::blocking;
use rustix::fs::{StatVfsMountFlags, statvfs};

use super::download::{self, FOLDER_PREFIX, RELEASES, download};
use crate::finding::Finding;
use crate::hypervisor::Vmm;
use crate::version::{Backend, VmmVersion, ask_version, is_before, release_of};
use crate::{confine, cpu};

const OLDEST_VERSION: &str = "1.16.1";

fn provided_by_host(config: &Config) -> Option<PathBuf> {
    config.firecracker.binary.clone().or_else(|| find_program("firecracker"))
}

fn installed(home: &Home, config: &Config) -> Option<PathBuf> {
    provided_by_host(config).or_else(|| download::wanted(home, config))
}

pub fn is_installed(home: &Home, config: &Config) -> bool {
    installed(home, config).is_some()
}

/// Root runs every VM under the jailer, and never goes without.
fn jailer(config: &Config, binary: &Path) -> Result<Option<PathBuf>> {
    if !confine::is_root() {
        return Ok(None);
    }
    let sibling = || Some(binary.with_file_name("jailer")).filter(|path| path.exists());
    let found = config.firecracker.jailer.clone().or_else(sibling).or_else(|| find_program("jailer"));
    found.map(Some).ok_or_else(|| {
        error!(
            Refused,
            "there is no jailer beside {} or on PATH; install the one from the same release",
            binary.display()
        )
    })
}

fn supported_version(binary: &Path) -> Result<String> {
    let version = ask_version(binary, "--version")?;
    if is_before(&version, OLDEST_VERSION) {
        let path = binary.display();
        return Err(error!(
            Refused,
            "{path} is Firecracker {version}, and vsock hangs after a restore before {OLDEST_VERSION}; upgrade it, or take it off PATH"
        ));
    }
    Ok(version)
}

/// Firecracker runs from a copy in the home, and the jailer makes its `/dev/kvm` there.
fn check_mount(home: &Home) -> Result<()> {
    let flags = statvfs(home.folder(Folder::Vms))
        .or_else(|_| statvfs(home.path()))
        .context("examining AIRLOCK_HOME")?
        .f_flag;
    let (option, consequence) = if flags.contains(StatVfsMountFlags::NOEXEC) {
        ("noexec", "Firecracker can't run from it")
    } else if confine::is_root() && flags.contains(StatVfsMountFlags::NODEV) {
        ("nodev", "the jail's /dev/kvm would not open")
    } else {
        return Ok(());
    };
    Err(error!(
        Refused,
        "AIRLOCK_HOME is on a {option} mount, so {consequence}; put it on another, or remount without {option}"
    ))
}

pub async fn locate(home: &Home, config: &Config, progress: &Progress) -> Result<Vmm> {
    check_mount(home)?;
    let found = match installed(home, config) {
        Some(binary) => binary,
        // An upgrade must not stop a host that has an older release and no way to the newer.
        None => download(home, config, &RELEASES[0], progress).await.or_else(|error| {
            let older = RELEASES.iter().find_map(|release| release.downloaded(home));
            let older = older.filter(|_| config.firecracker.sha256.is_none());
            older
                .inspect(|_| progress.report(format!("keeping to the older Firecracker: {error}")))
                .ok_or(error)
        })?,
    };
    keep(home, config, found).await
}

/// Copies the binary into the home, and asks it what it is.
async fn keep(home: &Home, config: &Config, found: PathBuf) -> Result<Vmm> {
    let home = home.clone();
    let config = config.clone();
    blocking(move || {
        let version = supported_version(&found)?;
        let format = Some(ask_version(&found, "--snapshot-version")?);
        let features = Some(cpu::Features::offered_by_kvm().context("reading KVM's CPUID")?);
        let jailer = jailer(&config, &found)?;
        let keeping = format!("keeping a copy of {}", found.display());
        let version = format!("{version}+{}", &files::sha256(&found).context(&keeping)?[..12]);
        // Only the binary that made a snapshot is sure to load it, and an upgrade may replace this one.
        let cached = home.entry(Folder::Vmms, &version);
        if !cached.exists() {
            let scratch = home.scratch()?;
            fs::copy(&found, scratch.path().join("firecracker")).context(&keeping)?;
            let kept = files::commit(scratch.path(), &cached);
            kept.or_else(|error| if cached.exists() { Ok(()) } else { Err(error) }).context(&keeping)?;
        }
        let build = VmmVersion { format, features, ..VmmVersion::new(Backend::Firecracker, version) };
        Ok(Vmm::new(build, cached.join("firecracker"), jailer, &config))
    })
    .await
}

/// Finds the binary that wrote `saved`, or else one with the same format.
pub async fn for_snapshot(
    saved: &VmmVersion,
    current: &Vmm,
    home: &Home,
    config: &Config,
) -> Result<Option<Vmm>> {
    let copies = home.ids(Folder::Vmms);
    let use_copy = |version: &String| Vmm {
        binary: home.entry(Folder::Vmms, version).join("firecracker"),
        build: VmmVersion { version: version.clone(), ..saved.clone() },
        ..current.clone()
    };
    if copies.contains(&saved.version) {
        return Ok(Some(use_copy(&saved.version)));
    }
    if current.build.reads_format_of(saved) {
        return Ok(Some(current.clone()));
    }
    for copy in copies.iter().filter(|copy| release_of(copy) == saved.release()).map(use_copy) {
        let format = Some(ask_version(&copy.binary, "--snapshot-version")?);
        if (VmmVersion { format, ..copy.build.clone() }).reads_format_of(saved) {
            return Ok(Some(copy));
        }
    }
    let Some(release) = RELEASES.iter().find(|release| release.version == saved.release()) else {
        return Ok(None);
    };
    // A host that chooses its own Firecracker gets no other from the network.
    let may_download = provided_by_host(config).is_none() && config.firecracker == Default::default();
    let binary = match release.downloaded(home) {
        Some(binary) => binary,
        None if may_download => download(home, config, release, &Progress::silent()).await?,
        None => return Ok(None),
    };
    keep(home, config, binary).await.map(Some)
}

/// Lists the releases that this home has a binary of.
pub fn kept_releases(home: &Home) -> BTreeSet<String> {
    let copies = home.ids(Folder::Vmms).into_iter().filter(|id| !id.starts_with(FOLDER_PREFIX));
    let downloads = RELEASES.iter().filter(|release| release.downloaded(home).is_some());
    copies.map(|id| release_of(&id).into()).chain(downloads.map(|release| release.version.into())).collect()
}

/// Lists the folders of the copies that none of `versions` needs. Downloaded releases always stay.
pub fn unused_binaries(home: &Home, versions: &[VmmVersion]) -> Vec<PathBuf> {
    let is_needed = |id: &String| {
        id.starts_with(FOLDER_PREFIX) || versions.iter().any(|used| used.release() == release_of(id))
    };
    let unused = home.ids(Folder::Vmms).into_iter().filter(|id| !is_needed(id));
    unused.map(|id| home.entry(Folder::Vmms, &id)).collect()
}

pub fn examine(home: &Home, config: &Config) -> Result<Finding> {
    check_mount(home)?;
    let Some(binary) = installed(home, config) else {
        let version = RELEASES[0].version;
        if let Some(older) = RELEASES.iter().find(|release| release.downloaded(home).is_some()) {
            let older = older.version;
            return Ok(Finding::Warning(format!(
                "only {older} is here; a new supervisor downloads {version}, and keeps to {older} if that fails"
            )));
        }
        return Ok(Finding::Good(format!(
            "not installed; {version} is downloaded and verified when first needed"
        )));
    };
    let version = supported_version(&binary)?;
    let format = ask_version(&binary, "--snapshot-version")?;
    let found = format!("{version}, with snapshot format {format}, at {}", binary.display());
    jailer(config, &binary)?;
    Ok(if RELEASES.iter().any(|release| release.downloaded(home).as_ref() == Some(&binary)) {
        Finding::Good(format!("{found}; it is a pinned release"))
    } else {
        Finding::Warning(format!(
            "{found}; it is not the pinned release that Airlock verifies, and only official builds are sure to have seccomp filters"
        ))
    })
}
