//! Picks the modules that the agent loads at boot, and puts them in order.

use std::collections::{HashMap, HashSet};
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

/// Each needed module under `dir` as (name, uncompressed contents), after those that it depends on.
pub(super) fn for_boot(dir: &Path) -> Result<Vec<(String, Vec<u8>)>, Error> {
    let list = |file: &str| fs::read_to_string(dir.join(file)).at(dir.join(file));
    let built_in = list("modules.builtin")?;
    let modular = list("modules.order")?;
    let paths: HashMap<_, _> = modular.lines().map(|path| (module_name(path), path)).collect();
    let read = |name: &str| {
        let path = paths.get(name).ok_or_else(|| Error::Kernel(format!("it lacks the module {name}")))?;
        let path = dir.join(path).with_extension("ko.xz");
        let mut elf = Vec::new();
        let unpacked = XzReader::new(&fs::read(&path).at(&path)?[..], false).read_to_end(&mut elf);
        let needs = unpacked.ok().and_then(|_| binary::dependencies(&elf));
        Ok((elf, needs.ok_or_else(|| Error::Kernel(format!("its module {name} is malformed")))?))
    };
    let mut seen = built_in.lines().map(module_name).collect();
    let mut ordered = Vec::new();
    BOOT_MODULES.iter().try_for_each(|name| visit(name, &read, &mut seen, &mut ordered))?;
    Ok(ordered)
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
