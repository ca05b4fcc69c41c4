//! The recipe of the `base` template.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use crate::archive::Form;
use crate::error::At;
use crate::root::Root;
use crate::tools::{self, MMDEBSTRAP};
use crate::{Debian, Error, Progress, ROOT_FILE, debian, kernel};

/// Names what [`build_base`] makes. It is bumped when the recipe changes.
pub const BASE_RECIPE: &str = "base-1";

const OPTIONS: [&str; 13] = [
    "--variant=minbase",
    "--format=tar",
    "--include=bash,coreutils,procps,curl,git,tar,gzip,adduser,sudo,ca-certificates,less,kmod,iproute2",
    "--include=python3,python-is-python3,python3-pip,python3-venv",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-include=/usr/share/doc/*/copyright",
    "--dpkgopt=path-exclude=/usr/share/info/*",
    "--dpkgopt=path-exclude=/usr/share/man/*",
    // Packages that are installed later put links to their manuals in these folders.
    "--dpkgopt=path-include=/usr/share/man/man[1-9]",
    "--dpkgopt=path-exclude=/usr/share/locale/*",
    "--dpkgopt=path-include=/usr/share/locale/locale.alias",
    r#"--customize-hook=cp -R --preserve=timestamps kernel/usr/lib/modules "$1/usr/lib""#,
    r#"--customize-hook=chroot "$1" sh -eu < base.sh"#,
];

/// Each pair is a prefix of an mmdebstrap message, and the progress line that replaces it.
const STAGES: [(&str, &str); 7] = [
    ("I: running apt-get update", "Reading Debian's package lists"),
    ("I: downloading packages", "Downloading the essential packages"),
    ("I: extracting archives", "Unpacking the essential packages"),
    ("I: installing essential", "Installing the essential packages"),
    ("I: installing remaining", "Installing Python, git and the other tools"),
    (
        r#"I: running --customize-hook in shell: sh -c 'chroot "$1" sh -eu < base"#,
        "Setting up the user and the kernel's modules",
    ),
    ("I: creating tarball", "Writing the root image"),
];

/// Writes the kernel, its boot modules and the root image into the existing, empty folder `out`.
/// Scratch files go under `scratch`, apart from the chroot, which is held in memory.
pub fn build_base(
    debian: &Debian,
    out: &Path,
    scratch: &Path,
    progress: &(dyn Fn(&str) + Sync),
) -> Result<(), Error> {
    let work = fetch_kernel(debian, out, scratch, progress)?;
    write_root(debian, &[], out, work.path(), progress)
}

/// Does what [`build_base`] does, but writes no root image.
pub fn build_kernel(
    debian: &Debian,
    out: &Path,
    scratch: &Path,
    progress: &(dyn Fn(&str) + Sync),
) -> Result<(), Error> {
    fetch_kernel(debian, out, scratch, progress).map(drop)
}

/// Returns a folder that has the package's files under `kernel`.
pub(crate) fn fetch_kernel(
    debian: &Debian,
    out: &Path,
    scratch: &Path,
    progress: Progress,
) -> Result<TempDir, Error> {
    debian::check_host()?;
    fs::create_dir_all(scratch).at(scratch)?;
    let work = tempfile::tempdir_in(scratch).at(scratch)?;

    progress("Downloading Debian's cloud kernel");
    let kernel = kernel::Package::fetch(debian, &work.path().join("kernel"))?;
    progress(&format!("Unpacking Linux {}", kernel.release()));
    kernel.write_boot_files(out)?;
    Ok(work)
}

/// `extra_options` are mmdebstrap's options for what goes on top of `base`.
pub(crate) fn write_root(
    debian: &Debian,
    extra_options: &[&str],
    out: &Path,
    work: &Path,
    progress: Progress,
) -> Result<(), Error> {
    fs::write(work.join("base.sh"), include_str!("base.sh")).at(work)?;
    let report = |line: &str| {
        if let Some((_, stage)) = STAGES.iter().find(|(start, _)| line.starts_with(start)) {
            progress(stage);
        }
    };
    let mut root = Root::create(&out.join(ROOT_FILE))?;
    let mut command = debian.bootstrap(&[&OPTIONS[..], extra_options].concat(), "-", work)?;
    tools::stream(MMDEBSTRAP, &mut command, &report, |tar| root.unpack(tar, Form::Plain))?;
    root.finish()
}
