//! Kernels: the user's own, or Debian's cloud kernel, which is fetched and unpacked but never installed.

pub(crate) mod binary;
mod modules;

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::error::At;
use crate::tools::{self, DPKG_DEB, MMDEBSTRAP};
use crate::{Debian, Error, KERNEL_FILE, MODULES_FILE, initramfs};

const MAX_KERNEL_BYTES: u64 = 1 << 30;

/// mmdebstrap installs nothing here. It provides an apt that knows the suite and checks signatures.
const DOWNLOAD: &str = r#"--extract-hook=set -e
export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"
package=$(apt-cache depends linux-image-cloud-amd64 | sed -n 's/^ *Depends: \(linux-image-\)/\1/p')
apt-get -o APT::Sandbox::User=root download "$package"
mv "$package"_*.deb kernel.deb"#;

/// Writes the boot files of the user's own kernel into `out`. `kernel` is a folder that has them, or else
/// an ELF file or a bzImage that needs no modules.
pub fn copy_kernel(kernel: &Path, out: &Path) -> Result<(), Error> {
    let (image, modules) = if kernel.is_dir() {
        let modules = kernel.join(MODULES_FILE);
        (kernel.join(KERNEL_FILE), fs::read(&modules).at(&modules)?)
    } else {
        (kernel.to_owned(), initramfs::pack_modules(&[]).at(out)?)
    };
    let mut bytes = Vec::new();
    File::open(&image).and_then(|file| file.take(MAX_KERNEL_BYTES).read_to_end(&mut bytes)).at(&image)?;
    let elf = match bytes.starts_with(b"\x7fELF") {
        true => Some(bytes).filter(|elf| (elf.len() as u64) < MAX_KERNEL_BYTES),
        false => binary::unpack_bzimage(&bytes),
    };
    let elf = elf.ok_or_else(|| {
        let image = image.display();
        Error::Kernel(format!("{image} is neither a vmlinux under 1 GiB nor a bzImage with a zstd payload"))
    })?;
    fs::write(out.join(KERNEL_FILE), elf).and_then(|()| fs::write(out.join(MODULES_FILE), modules)).at(out)
}

/// The files of the kernel's package.
pub(crate) struct Package {
    root: PathBuf,
    release: String,
}

impl Package {
    /// Downloads the package, and unpacks it into the new folder `root`.
    pub(crate) fn fetch(debian: &Debian, root: &Path) -> Result<Self, Error> {
        fs::create_dir(root).at(root)?;
        let options = ["--variant=extract", "--format=null", DOWNLOAD];
        let mut download = debian.bootstrap(&options, "-", root)?;
        let mut unpack = DPKG_DEB.command()?;
        unpack.args(["--extract", "kernel.deb", "."]).current_dir(root);
        tools::run(MMDEBSTRAP, &mut download)
            .and_then(|()| tools::run(DPKG_DEB, &mut unpack))
            .map_err(|error| error.or_disk_full(root))?;

        let modules = root.join("usr/lib/modules");
        let folder = fs::read_dir(&modules).and_then(|mut all| all.next().transpose()).at(&modules)?;
        let folder = folder.ok_or_else(|| Error::Kernel("it holds no modules".into()))?;
        Ok(Self { root: root.to_owned(), release: folder.file_name().to_string_lossy().into_owned() })
    }

    /// Returns what `uname -r` prints.
    pub(crate) fn release(&self) -> &str {
        &self.release
    }

    /// Writes [`KERNEL_FILE`] and [`MODULES_FILE`] into `out`.
    pub(crate) fn write_boot_files(&self, out: &Path) -> Result<(), Error> {
        let image = self.root.join(format!("boot/vmlinuz-{}", self.release));
        let elf = binary::unpack_bzimage(&fs::read(&image).at(&image)?)
            .ok_or_else(|| Error::Kernel("its image is not a bzImage with a zstd payload".into()))?;
        let path = out.join(KERNEL_FILE);
        fs::write(&path, elf).at(&path)?;

        let modules = modules::for_boot(&self.root.join("usr/lib/modules").join(&self.release))?;
        let path = out.join(MODULES_FILE);
        initramfs::pack_modules(&modules).and_then(|archive| fs::write(&path, archive)).at(&path)
    }
}
