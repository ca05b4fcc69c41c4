//! A snapshot as one file: a zstd-compressed tar, between a header and a SHA-256 of all before it.
//!
//! The header and the checksum are frames that zstd skips, so `tar --zstd -tf` lists an export.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use airlock_common::error::{Context, Result, error, from_failure};
use airlock_common::home::{Folder, Home};
use airlock_common::refusal::Refusal;
use airlock_common::units::{GIB, MIB};
use airlock_common::{space, text};
use airlock_egress::Rules;
use airlock_image::{KERNEL_FILE, MODULES_FILE, ROOT_FILE};
use airlock_protocol::{CHUNK, Describe};
use airlock_vmm::{MEMORY_FILE, Machine, STATE_FILE};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::catalog::Snapshot;
use crate::layout::DISK_FILE;
use crate::records::SnapshotRecord;
use crate::{image, integrity};

const HEADER: &[u8] = b"\x50\x2a\x4d\x18\x11\0\0\0airlock-snapshot";
const FORMAT: u8 = 1;
const TRAILER: &[u8] = b"\x51\x2a\x4d\x18\x20\0\0\0";
const TRAILER_LEN: usize = TRAILER.len() + 32;
const RECORD_FILE: &str = "snapshot.json";
const MAX_RECORD: u64 = 8 * MIB;
const MAX_ROOT: u64 = 256 * GIB;
const MAX_BOOT_FILE: u64 = 256 * MIB;
/// A sparse file's map is part of its header.
const MAX_HEADER: u64 = 256 * MIB;

struct Hashing<W>(W, Sha256);

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let len = self.0.write(data)?;
        self.1.update(&data[..len]);
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// The template's image goes too: the disk holds only what differs from it.
pub fn export(home: &Home, snapshot: &Snapshot, out: impl Write) -> io::Result<()> {
    let mut out = Hashing(BufWriter::with_capacity(CHUNK, out), Sha256::new());
    out.write_all(&[HEADER, &[FORMAT]].concat())?;
    let mut archive = tar::Builder::new(zstd::Encoder::new(out, 1)?);
    archive.sparse(true);

    let mut record = snapshot.record.clone();
    record.setup.egress = Rules::default();
    record.setup.mounts.clear();
    record.trigger = None;
    let record = serde_json::to_vec(&record)?;
    let mut header = tar::Header::new_gnu();
    header.set_size(record.len() as u64);
    header.set_mode(0o444);
    archive.append_data(&mut header, RECORD_FILE, &record[..])?;
    let image = home.entry(Folder::Images, &snapshot.record.setup.image);
    let memory = if snapshot.record.has_memory { &[MEMORY_FILE, STATE_FILE][..] } else { &[] };
    for (folder, names) in
        [(&image, &image::FILES[..]), (&snapshot.folder, &[DISK_FILE]), (&snapshot.folder, memory)]
    {
        for name in names {
            archive.append_file(name, &mut File::open(folder.join(name))?)?;
        }
    }
    let Hashing(mut out, hash) = archive.into_inner()?.finish()?;
    out.write_all(&[TRAILER, &hash.finalize()].concat())?;
    out.flush()
}

/// Checks a whole export, and returns the length of what the checksum covers.
fn verify(file: &File) -> Result<u64> {
    let reading = "reading the export";
    let mut start = [0; HEADER.len() + 1];
    let len = file.read_at(&mut start, 0).context(reading)?;
    if len == 0 || !HEADER.starts_with(&start[..len.min(HEADER.len())]) {
        return Err(Refusal::NotAnExport.into_error());
    }
    let mut trailer = [0; TRAILER_LEN];
    let body = file.metadata().context(reading)?.len().saturating_sub(TRAILER_LEN as u64);
    if file.read_exact_at(&mut trailer, body).is_err() || !trailer.starts_with(TRAILER) {
        return Err(error!(Invalid, "it is truncated: it does not end in its checksum; copy it again"));
    }
    let mut hash = Hashing(io::sink(), Sha256::new());
    io::copy(&mut io::BufReader::with_capacity(CHUNK, file.take(body)), &mut hash).context(reading)?;
    if hash.1.finalize()[..] != trailer[TRAILER.len()..] {
        return Err(error!(Invalid, "it was altered: its checksum does not match; copy or export it again"));
    }
    match start[HEADER.len()] {
        FORMAT => Ok(body),
        newer => Err(error!(Refused, "it is in format {newer}, from a newer Airlock; upgrade this one")),
    }
}

/// Unpacks an export: its image into the home, and the rest into a folder that is ready to commit.
/// A checksum is no signature, so all of it is a stranger's. Only `trust` lets the VMM's state in.
pub fn import(home: &Home, path: &Path, trust: bool) -> Result<(SnapshotRecord, TempDir)> {
    let open = || File::open(path).context("reading the export");
    let body = verify(&open()?)?;
    let image_folder = home.scratch()?;
    let folder = home.scratch()?;
    let mut record = None;
    let stream = zstd::Decoder::new(open()?.take(body)).context("reading the export")?;
    let mut seen = HashSet::new();
    let unpacked = airlock_protocol::archive::each_entry(stream, MAX_HEADER, |entry| {
        let name = text::line(&entry.path_bytes());
        let mut unpack = || {
            let Some(SnapshotRecord { setup, .. }) = &record else {
                if entry.size() > MAX_RECORD {
                    return Err(io::Error::other("it is too large"));
                }
                record = Some(
                    sanitize(serde_json::from_reader(entry.by_ref())?, trust).map_err(io::Error::other)?,
                );
                return Ok(());
            };
            let (into, sizes) = match name.as_str() {
                MEMORY_FILE => (&folder, setup.machine.memory_bytes..=setup.machine.memory_bytes),
                STATE_FILE => (&folder, 1..=MIB),
                DISK_FILE => (&folder, setup.machine.disk_bytes..=setup.machine.disk_bytes),
                ROOT_FILE => (&image_folder, 0..=MAX_ROOT),
                KERNEL_FILE | MODULES_FILE => (&image_folder, 0..=MAX_BOOT_FILE),
                _ => return Err(io::Error::other("no export has such a file")),
            };
            // A PAX record could give a size other than the one that is checked here.
            let kind = entry.header().entry_type();
            let plain = (kind.is_file() || kind.is_gnu_sparse()) && entry.pax_extensions()?.is_none();
            if !plain || !sizes.contains(&entry.size()) || !seen.insert(name.clone()) {
                return Err(io::Error::other("it is repeated, or its type or size is wrong"));
            }
            if !trust && [MEMORY_FILE, STATE_FILE].contains(&name.as_str()) {
                return Ok(());
            }
            // An image is hashed whole, so its holes count too.
            let needed = if name == ROOT_FILE { entry.size() } else { entry.header().entry_size()? };
            space::ensure_room(&File::open(into.path())?, needed)?;
            entry.unpack(into.path().join(&name))?;
            fs::set_permissions(into.path().join(&name), PermissionsExt::from_mode(0o600))
        };
        unpack().describe(format_args!("unpacking {name}"))
    });
    unpacked.map_err(from_failure)?;

    let has = |name: &str| folder.path().join(name).exists();
    let mut record = record.filter(|_| has(DISK_FILE)).ok_or_else(|| error!(Invalid, "it holds no disk"))?;
    record.has_memory &= has(MEMORY_FILE) && has(STATE_FILE);
    integrity::add_checksums(folder.path()).context("reading the export's files")?;
    record.setup.image = image::add(home, image_folder.path()).context("adding the export's image")?;
    Ok((record, folder))
}

/// Checks the sizes, and escapes the text that tables show.
fn sanitize(mut record: SnapshotRecord, trust: bool) -> Result<SnapshotRecord> {
    let machine = record.setup.machine;
    if Machine::new(machine.cpus, machine.memory_bytes, machine.disk_bytes)? != machine {
        return Err(error!(Invalid, "its machine has a size that no sandbox can have"));
    }
    crate::records::check_env(&record.setup.env)?;
    record.setup.config.check().map_err(image::from_builder)?;
    // No file may open the way out, or claim a secret, a volume or a folder of this host.
    record.setup.egress = Rules::default();
    record.setup.mounts.clear();
    record.manifest = None;
    // An import stays until it is removed, whatever took the checkpoint.
    record.trigger = None;
    record.setup.keep_checkpoints = None;
    if !trust {
        record.names.clear();
        // Labels decide what an operator's scripts act on.
        record.setup.labels.clear();
        record.setup.idle_pause_ms = None;
    }
    let build = record.saved.iter_mut().flat_map(|saved| [&mut saved.build.version, &mut saved.build.cpu]);
    for text in [&mut record.sandbox, &mut record.setup.template, &mut record.setup.agent]
        .into_iter()
        .chain(&mut record.parent)
        .chain(build)
    {
        *text = text::line(text.as_bytes());
    }
    Ok(record)
}

#[cfg(test)]
mod tests {
    use super::*;

    const RECORD: &str = r#"{"id": "", "owner": "", "name": "", "created_ms": 0, "sandbox": "a\u001b", "parent": null,
        "saved": null, "has_memory": true, "stopped_ms": 0, "setup": {"template": "", "image": "../..", "backend": "qemu",
        "mounts": [{"source": {"folder": "/etc"}, "path": "/a", "read_only": false}],
        "agent": "", "env": {}, "labels": {"team": "ops"}, "idle_pause_ms": 0,
        "egress": {"allow": ["*"], "deny": [], "secrets": ["KEY"]},
        "machine": {"cpus": 1, "memory_bytes": 268435456, "disk_bytes": 67108864}}}"#;

    /// Imports a stranger's file, whose checksum is right and whose entries are holes of these sizes.
    fn import_of(entries: &[(&str, u64)]) -> Result<SnapshotRecord> {
        let folder = tempfile::tempdir().unwrap();
        let home = Home::at(&folder.path().join("home"))?;
        let path = folder.path().join("entry");
        home.prepare()?;
        let mut archive = tar::Builder::new(Vec::new());
        fs::write(&path, RECORD).unwrap();
        archive.append_path_with_name(&path, RECORD_FILE).unwrap();
        for &(name, size) in entries {
            File::create(&path).unwrap().set_len(size).unwrap();
            archive.append_path_with_name(&path, name).unwrap();
        }
        let body =
            [HEADER, &[FORMAT], &zstd::encode_all(&archive.into_inner().unwrap()[..], 1).unwrap()].concat();
        fs::write(&path, [&body, TRAILER, &Sha256::digest(&body)].concat()).unwrap();
        import(&home, &path, false).map(|(record, _)| record)
    }

    #[test]
    fn a_strangers_record_is_made_safe() {
        let files =
            [(KERNEL_FILE, 1), (MODULES_FILE, 1), (ROOT_FILE, 1), (DISK_FILE, 64 * MIB), (STATE_FILE, 1)];
        let record = import_of(&files).unwrap();
        assert_eq!(
            (record.has_memory, record.sandbox.as_str(), record.setup.image.len()),
            (false, "a\\u{1b}", 32)
        );
        assert!(record.setup.labels.is_empty() && record.setup.idle_pause_ms.is_none());
        assert_eq!(record.setup.egress, Rules::default());
        assert!(record.setup.mounts.is_empty());
    }

    #[test]
    fn odd_entries_are_refused() {
        for (entries, why) in [
            (&[(MODULES_FILE, GIB)][..], "size is wrong"),
            (&[(DISK_FILE, MIB)], "size is wrong"),
            (&[(STATE_FILE, 1), (STATE_FILE, 1)], "repeated"),
            (&[("recipe", 1)], "no export has such a file"),
            (&[(KERNEL_FILE, 1)], "holds no disk"),
        ] {
            assert!(import_of(entries).unwrap_err().to_string().contains(why), "{entries:?}");
        }
    }
}
