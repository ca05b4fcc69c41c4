//! Kernels: the user's own, or Debian's cloud kernel, which is fetched and unpacked but never installed.

pub(crate) mod binary;
mod modules;

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use self::modules::Modules;
use crate::debian::{Archive, data_tar};
use crate::erofs::Sealed;
use crate::error::At;
use crate::root::Root;
use crate::tree::{Files, Kind, join};
use crate::{Error, KERNEL_FILE, MODULES_FILE, initramfs};

const MAX_KERNEL_BYTES: u64 = 1 << 30;
/// This package depends on the current kernel's, whose name has its version.
const METAPACKAGE: &str = "linux-image-cloud-amd64";
const MODULES_DIR: &str = "lib/modules";
/// With these, `depmod` can run in the guest.
const LISTS: [&str; 3] = ["modules.builtin", "modules.builtin.modinfo", "modules.order"];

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
    pub(crate) fn fetch(archive: &Archive, root: &Path) -> Result<Self, Error> {
        let is_kernel = |name: &str| name.starts_with("linux-image-") && name != METAPACKAGE;
        let deb = archive.download_dependency(METAPACKAGE, is_kernel)?;
        tar::Archive::new(data_tar(&deb)?).unpack(root).at(root)?;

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

        let modules = Modules::open(&self.modules_dir())?.for_boot()?;
        let path = out.join(MODULES_FILE);
        initramfs::pack_modules(&modules).and_then(|archive| fs::write(&path, archive)).at(&path)
    }

    /// Writes a root image that has only the modules.
    pub(crate) fn write_modules(&self, out: &Path) -> Result<(), Error> {
        let dir = self.modules_dir();
        let modules = Modules::open(&dir)?;
        let mut root = Root::create(out)?;
        let mut add = |name: &str, contents: &[u8]| {
            root.add_file(&format!("{MODULES_DIR}/{}/{name}", self.release), contents)
        };
        for name in modules.files.values().map(String::as_str).chain(LISTS) {
            add(name, &fs::read(dir.join(name)).at(&dir)?)?;
        }
        modules.indexes()?.iter().try_for_each(|(name, text)| add(name, text.as_bytes()))?;
        root.finish()
    }

    fn modules_dir(&self) -> PathBuf {
        self.root.join("usr").join(MODULES_DIR).join(&self.release)
    }
}

/// Gives `root` the modules that the root image `from` has, unless it has that kernel's already.
pub(crate) fn add_modules(root: &mut Root, from: &Path) -> Result<(), Error> {
    let source = Sealed::read(from)?;
    let Some(dir) = source.tree().follow(MODULES_DIR.as_bytes())? else { return Ok(()) };
    for (release, id) in source.tree().children(dir) {
        let path = join(MODULES_DIR.as_bytes(), release);
        let is_free = |path: &[u8]| match root.tree().follow(path) {
            Ok(found) => found.is_none_or(|id| root.tree().node(id).is_dir()),
            Err(_) => false,
        };
        if is_free(b"lib") && is_free(MODULES_DIR.as_bytes()) && root.tree().find(&path)?.is_none() {
            for (name, id) in source.tree().descendants(id) {
                if let Kind::File(extent) = source.tree().node(id).kind {
                    root.store_file(&join(&path, &name), &mut source.open(extent)?, extent.size)?;
                }
            }
        }
    }
    Ok(())
}
