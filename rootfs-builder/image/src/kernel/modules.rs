//! Works out the order in which modules load, for the boot and for loading on demand.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::io::Read;
use std::path::Path;

use lzma_rust2::XzReader;

use super::binary;
use crate::Error;
use crate::error::At;

/// No symbol leads to crc32c: ext4 and erofs ask for it by name, so it is listed, and first.
const BOOT_MODULES: [&str; 11] = [
    "crc32c_generic",
    "virtio_mmio",
    "virtio_blk",
    "ext4",
    "erofs",
    "overlay",
    "vmw_vsock_virtio_transport",
    "tun",
    "virtio_balloon",
    "virtio_rng",
    "vmgenid",
];

/// A kernel's folder of modules.
pub(super) struct Modules<'a> {
    dir: &'a Path,
    /// Each module's file, by its name.
    pub files: BTreeMap<String, String>,
}

impl<'a> Modules<'a> {
    pub fn open(dir: &'a Path) -> Result<Self, Error> {
        let order = fs::read_to_string(dir.join("modules.order")).at(dir)?;
        Ok(Self { dir, files: order.lines().map(|path| (module_name(path), format!("{path}.xz"))).collect() })
    }

    /// Returns a module's uncompressed contents, and the names of those that it depends on.
    fn read(&self, name: &str) -> Result<(Vec<u8>, Vec<String>), Error> {
        let path = self.dir.join(self.files.get(name).ok_or_else(|| missing(name))?);
        let mut elf = Vec::new();
        let unpacked = XzReader::new(&fs::read(&path).at(&path)?[..], false).read_to_end(&mut elf);
        let needs = unpacked.ok().and_then(|_| binary::dependencies(&elf));
        Ok((elf, needs.ok_or_else(|| Error::Kernel(format!("its module {name} is malformed")))?))
    }

    /// Returns each needed module as (name, uncompressed contents), after those that it depends on.
    pub fn for_boot(&self) -> Result<Vec<(String, Vec<u8>)>, Error> {
        let built_in = fs::read_to_string(self.dir.join("modules.builtin")).at(self.dir)?;
        let mut seen = built_in.lines().map(module_name).collect();
        let mut ordered = Vec::new();
        BOOT_MODULES
            .iter()
            .try_for_each(|name| visit(name, &|name| self.read(name), &mut seen, &mut ordered))?;
        Ok(ordered)
    }

    /// Returns the names and contents of the text indexes that `depmod` would write.
    pub fn indexes(&self) -> Result<[(&'static str, String); 2], Error> {
        let mut aliases = String::new();
        let mut needs = BTreeMap::new();
        for name in self.files.keys() {
            let (elf, direct) = self.read(name)?;
            aliases.extend(binary::info(&elf, "alias=").map(|alias| format!("alias {alias} {name}\n")));
            needs.insert(name.as_str(), direct);
        }
        let read =
            |name: &str| self.files.get(name).zip(needs.get(name).cloned()).ok_or_else(|| missing(name));
        let mut dependencies = String::new();
        for (name, file) in &self.files {
            let mut ordered = Vec::new();
            visit(name, &read, &mut HashSet::new(), &mut ordered)?;
            let needed: String = ordered.iter().rev().skip(1).map(|(_, file)| format!(" {file}")).collect();
            dependencies += &format!("{file}:{needed}\n");
        }
        Ok([("modules.alias", aliases), ("modules.dep", dependencies)])
    }
}

fn missing(name: &str) -> Error {
    Error::Kernel(format!("it lacks the module {name}"))
}

/// Adds `name` after its dependencies. `read` gives a module's contents and what it depends on.
fn visit<T>(
    name: &str,
    read: &impl Fn(&str) -> Result<(T, Vec<String>), Error>,
    seen: &mut HashSet<String>,
    ordered: &mut Vec<(String, T)>,
) -> Result<(), Error> {
    let name = module_name(name);
    if seen.insert(name.clone()) {
        let (contents, needs) = read(&name)?;
        needs.iter().try_for_each(|need| visit(need, read, seen, ordered))?;
        ordered.push((name, contents));
    }
    Ok(())
}

/// Uses the kernel's spelling, in which `kernel/drivers/virtio-rng.ko` is `virtio_rng`.
fn module_name(path: &str) -> String {
    Path::new(path).file_stem().unwrap_or_default().to_string_lossy().replace('-', "_")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dependencies_come_first_and_once_and_built_ins_never() {
        let read = |name: &str| {
            let needs: &[&str] = match name {
                "top" => &["the-middle", "bottom", "built_in"],
                "the_middle" => &["bottom"],
                _ => &[],
            };
            Ok(((), needs.iter().map(|need| need.to_string()).collect()))
        };
        let mut ordered = Vec::new();
        visit("top", &read, &mut [module_name("kernel/built-in.ko")].into(), &mut ordered).unwrap();
        let names: Vec<_> = ordered.into_iter().map(|(name, ())| name).collect();
        assert_eq!(names, ["bottom", "the_middle", "top"]);
    }
}
