//! Unpacks a build's uploads into its context.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path};

use airlock_common::error::{Context, Result, error, from_failure};
use airlock_common::space;
use airlock_common::units::GIB;
use airlock_core::tenant::Tenant;
use airlock_protocol::archive::{self, Origin};
use flate2::bufread::MultiGzDecoder;

use crate::control::uploads;

const MAX_CONTEXT: u64 = 32 * GIB;

/// Unpacks an upload into a folder that is named after its hash. No link in it is followed.
pub fn unpack(tenant: &Tenant, hash: &str, context: &Path) -> Result<()> {
    let upload = uploads::path(tenant, hash)?;
    let folder = context.join(hash);
    if folder.exists() {
        return Ok(());
    }
    let file = File::open(upload).map_err(|_| error!(Invalid, "the files {hash} were not uploaded"))?;
    let disk = make_folder(&folder).and_then(|()| File::open(&folder)).context("unpacking an upload")?;
    let mut file = BufReader::new(file);
    let is_gzip = file.fill_buf().is_ok_and(|start| start.starts_with(b"\x1f\x8b"));
    let tar: Box<dyn Read> = if is_gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    let tar = StopWhenDiskFull(tar.take(MAX_CONTEXT), disk);
    let prepare = |name: &Path, _| {
        make_parents(&folder, name);
        true
    };
    archive::unpack_some(tar, &folder, None, Origin::Guest, prepare).map_err(|failure| {
        let reason = from_failure(failure).to_string();
        error!(Invalid, "{}", reason.replace(&*folder.to_string_lossy(), "the build's context"))
    })
}

/// The mode reaches the image, so the supervisor's umask must not decide it.
fn make_folder(path: &Path) -> io::Result<()> {
    fs::create_dir(path).and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o755)))
}

/// An SDK lists only what its pattern matches, and not the folders above that. This stops at anything but a folder,
/// and leaves it to the unpacking to refuse the entry.
fn make_parents(top: &Path, name: &Path) {
    let mut folder = top.to_path_buf();
    for part in name.parent().into_iter().flat_map(Path::components).filter(|part| *part != Component::CurDir)
    {
        let Component::Normal(part) = part else { return };
        folder.push(part);
        if !folder.symlink_metadata().map_or_else(|_| make_folder(&folder).is_ok(), |found| found.is_dir()) {
            return;
        }
    }
}

/// Stops an archive short of filling the host's disk.
struct StopWhenDiskFull<R>(R, File);

impl<R: Read> Read for StopWhenDiskFull<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        space::ensure_room(&self.1, buffer.len() as u64).and_then(|()| self.0.read(buffer))
    }
}
