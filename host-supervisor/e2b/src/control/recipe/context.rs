//! Unpacks a build's uploads into its context.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use airlock_common::error::{Context, Result, error, from_failure};
use airlock_common::files::PAGE;
use airlock_common::space;
use airlock_common::units::GIB;
use airlock_core::template::Budget;
use airlock_protocol::archive::{self, Origin};
use airlock_protocol::guest;
use flate2::bufread::MultiGzDecoder;

use crate::control::uploads;

const MAX_CONTEXT: u64 = 32 * GIB;
const MAX_HEADER_BYTES: u64 = 1 << 20;

/// Unpacks an upload into a folder that is named after its hash. No link in it is followed.
pub fn unpack(budget: &Budget, hash: &str, context: &Path) -> Result<()> {
    let upload = budget.pin(&uploads::file_name(hash)?);
    let folder = context.join(hash);
    if folder.exists() {
        return Ok(());
    }
    let file = File::open(upload).map_err(|_| {
        error!(
            Invalid,
            "the files {hash} were not uploaded, or have been evicted to keep within this key's quota for \
             storage; upload them again"
        )
    })?;
    let unpacking = "unpacking an upload";
    let bytes = charge_for(tar_stream(&file).context(unpacking)?, budget)?;
    let disk = make_folder(&folder).and_then(|()| File::open(&folder)).context(unpacking)?;
    space::ensure_room(&disk, bytes).context(unpacking)?;
    let tar = StopWhenDiskFull(tar_stream(&file).context(unpacking)?, disk);
    let prepare = |name: &Path, _| {
        make_parents(&folder, name);
        true
    };
    archive::unpack_some(tar, &folder, None, Origin::Guest, prepare).map_err(|failure| {
        let reason = from_failure(failure).to_string();
        error!(Invalid, "{}", reason.replace(&*folder.to_string_lossy(), "the build's context"))
    })
}

fn tar_stream(mut file: &File) -> io::Result<impl Read> {
    file.rewind()?;
    let mut file = BufReader::new(file);
    let is_gzip = file.fill_buf()?.starts_with(b"\x1f\x8b");
    let tar: Box<dyn Read + '_> = if is_gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    Ok(tar.take(MAX_CONTEXT))
}

/// Charges what an archive will take once it is unpacked, and returns that. Its own length doesn't tell: a sparse
/// file is written whole, and each part of a name may be a new folder.
fn charge_for(tar: impl Read, budget: &Budget) -> Result<u64> {
    let mut total = 0_u64;
    let mut previous = PathBuf::new();
    let mut refusal = None;
    let read = archive::each_entry(tar, MAX_HEADER_BYTES, |entry| {
        let name = entry.path().map(PathBuf::from).unwrap_or_default();
        let shared = name.components().zip(previous.components()).take_while(|(a, b)| a == b).count();
        let new_names = (name.components().count() - shared).max(1) as u64;
        previous = name;
        let bytes = entry.size().saturating_add(new_names * PAGE);
        total = total.saturating_add(bytes);
        refusal = match total > MAX_CONTEXT {
            true => Some(error!(Invalid, "an upload unpacks to over 32 GiB; copy less")),
            false => budget.charge(bytes).err(),
        };
        refusal.as_ref().map_or(Ok(()), |_| Err(guest::Failure::default()))
    });
    let malformed = |failure| error!(Invalid, "{}", from_failure(failure));
    read.map(|()| total).map_err(|failure| refusal.unwrap_or_else(|| malformed(failure)))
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
