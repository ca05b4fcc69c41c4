//! The newc archives that the kernel unpacks at boot.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use cpio::newc::{self, Builder, Reader};

use crate::Error;
use crate::error::At;

const FOLDER: u32 = 0o040_755;

/// Writes an uncompressed initramfs: the contents of `modules` (a `MODULES_FILE`), `agent` as
/// `/init`, and `/dev/console`.
pub fn write_initramfs(modules: &Path, agent: &[u8], out: &Path) -> Result<(), Error> {
    let archive = fs::read(modules).and_then(|archive| with_agent(archive, agent)).at(modules)?;
    fs::write(out, archive).at(out)
}

/// Archives modules, given as (name, contents), so that sorting their paths keeps their order.
pub(crate) fn pack_modules(modules: &[(String, Vec<u8>)]) -> io::Result<Vec<u8>> {
    let mut archive = Vec::new();
    append(&mut archive, Builder::new("modules").mode(FOLDER), &[])?;
    for (index, (name, elf)) in modules.iter().enumerate() {
        append(&mut archive, Builder::new(&format!("modules/{index:02}-{name}.ko")).mode(0o100_644), elf)?;
    }
    newc::trailer(archive)
}

fn with_agent(mut archive: Vec<u8>, agent: &[u8]) -> io::Result<Vec<u8>> {
    archive.truncate(trailer_offset(&archive)?);
    append(&mut archive, Builder::new("dev").mode(FOLDER), &[])?;
    append(&mut archive, Builder::new("dev/console").mode(0o020_600).rdev_major(5).rdev_minor(1), &[])?;
    append(&mut archive, Builder::new("init").mode(0o100_755), agent)?;
    newc::trailer(archive)
}

fn trailer_offset(archive: &[u8]) -> io::Result<usize> {
    let mut rest = archive;
    loop {
        let reader = Reader::new(rest)?;
        if reader.entry().is_trailer() {
            return Ok(archive.len() - rest.len());
        }
        rest = reader.finish()?;
    }
}

fn append(archive: &mut Vec<u8>, entry: Builder, contents: &[u8]) -> io::Result<()> {
    let mut writer = entry.write(archive, contents.len().try_into().map_err(io::Error::other)?);
    writer.write_all(contents)?;
    writer.finish().map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_agent_joins_the_modules_in_one_archive() {
        let modules = pack_modules(&[("b".into(), vec![1; 5]), ("a".into(), vec![2; 2])]).unwrap();
        assert!(with_agent(modules[..200].to_vec(), b"agent").is_err());

        let archive = with_agent(modules, b"agent").unwrap();
        let mut rest = &archive[..];
        for name in ["modules", "modules/00-b.ko", "modules/01-a.ko", "dev", "dev/console", "init"] {
            let reader = Reader::new(rest).unwrap();
            assert_eq!(reader.entry().name(), name);
            rest = reader.finish().unwrap();
        }
        assert!(Reader::new(rest).unwrap().entry().is_trailer());
    }
}
