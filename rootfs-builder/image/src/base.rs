//! The recipe of the `base` template.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use crate::debian::{Archive, Customization, in_vm, mmdebstrap};
use crate::error::At;
use crate::{Debian, DebianBuild, Error, ROOT_FILE, kernel};

/// Names what [`build_base`] makes. It is bumped when the recipe changes.
pub const BASE_RECIPE: &str = "base-2";

pub(crate) const BASE: Customization = Customization {
    packages: &[
        "adduser",
        "apt",
        "bash",
        "ca-certificates",
        "coreutils",
        "curl",
        "git",
        "gzip",
        "iproute2",
        "kmod",
        "less",
        "procps",
        "python-is-python3",
        "python3",
        "python3-pip",
        "python3-venv",
        "rsync",
        "sudo",
        "tar",
    ],
    copy: Some(("kernel/usr/lib/modules", "/usr/lib")),
    script: "base.sh",
};

/// Writes the kernel, its boot modules and the root image into the existing, empty folder `out`.
/// Scratch files go under `scratch`, apart from the chroot, which is held in memory.
pub fn build_base(
    debian: &Debian,
    out: &Path,
    scratch: &Path,
    progress: &(dyn Fn(&str) + Sync),
) -> Result<(), Error> {
    DebianBuild::without_vm(debian, progress).base(out, scratch)
}

/// Does what [`build_base`] does, but writes no root image.
pub fn build_kernel(
    debian: &Debian,
    out: &Path,
    scratch: &Path,
    progress: &(dyn Fn(&str) + Sync),
) -> Result<(), Error> {
    DebianBuild::without_vm(debian, progress).write_kernel(out, work_folder(scratch)?.path()).map(drop)
}

pub(crate) fn work_folder(scratch: &Path) -> Result<TempDir, Error> {
    fs::create_dir_all(scratch).and_then(|()| tempfile::tempdir_in(scratch)).at(scratch)
}

impl DebianBuild<'_> {
    pub fn base(&self, out: &Path, scratch: &Path) -> Result<(), Error> {
        self.write_all(&[BASE], out, work_folder(scratch)?.path())
    }

    /// The root image has nothing but the kernel's modules.
    pub fn kernel(&self, out: &Path, scratch: &Path) -> Result<(), Error> {
        let work = work_folder(scratch)?;
        let (_, kernel) = self.write_kernel(out, work.path())?;
        kernel.write_modules(&out.join(ROOT_FILE))
    }

    /// Leaves the package's files in `kernel`, under `work`.
    fn write_kernel(&self, out: &Path, work: &Path) -> Result<(Archive<'_>, kernel::Package), Error> {
        let archive = Archive::open(self, work)?;
        (self.progress)("Downloading Debian's cloud kernel");
        let kernel = kernel::Package::fetch(&archive, &work.join("kernel"))?;
        (self.progress)(&format!("Unpacking Linux {}", kernel.release()));
        kernel.write_boot_files(out).map(|()| (archive, kernel))
    }

    pub(crate) fn write_all(
        &self,
        customizations: &[Customization],
        out: &Path,
        work: &Path,
    ) -> Result<(), Error> {
        fs::write(work.join(BASE.script), include_str!("base.sh")).at(work)?;
        let Some(installer) = self.installer else {
            mmdebstrap::check_host(work)?;
            self.write_kernel(out, work)?;
            return mmdebstrap::install(self, customizations, out, work);
        };
        let (archive, _) = self.write_kernel(out, work)?;
        if installer.is_emulated() {
            // mmdebstrap trusts the host's keyring, and not a mirror's own.
            if self.keyring.is_none() && mmdebstrap::check_host(work).is_ok() {
                match mmdebstrap::install(self, customizations, out, work) {
                    // An old keyring is one cause. The VM does without it, and names any cause that remains.
                    Err(Error::Tool { .. }) => {
                        (self.progress)("This host's mmdebstrap failed");
                        fs::remove_file(out.join(ROOT_FILE)).at(out)?;
                    }
                    done => return done,
                }
            }
            (self.progress)(
                "Installing in an emulated VM, which takes several minutes longer than KVM or mmdebstrap",
            );
        }
        in_vm::install(self, installer, &archive, customizations, out, work)
    }
}
