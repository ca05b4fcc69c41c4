//! Resolves a request's path, and runs the work with its user's permissions.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use airlock_protocol::Describe;
use airlock_protocol::guest::failure::Kind;
use airlock_protocol::guest::{Failure, UserPath};
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::account::Account;

/// A path in the guest, and the home that relative paths start from.
pub struct Place {
    pub path: PathBuf,
    home: PathBuf,
    /// The uid and gid that get what root creates on a user's behalf.
    pub(super) beneficiary: Option<(u32, u32)>,
}

impl Place {
    pub(super) fn resolve(&self, path: &[u8]) -> PathBuf {
        self.home.join(OsStr::from_bytes(path))
    }

    pub(super) fn make_folders(&self, folder: &Path) -> std::io::Result<()> {
        let missing: Vec<_> = folder.ancestors().take_while(|folder| !folder.exists()).collect();
        std::fs::create_dir_all(folder)?;
        let Some((uid, gid)) = self.beneficiary else { return Ok(()) };
        // A path that ends in `..` is some other folder, which may have been there before.
        let mut made = missing.iter().filter(|folder| folder.file_name().is_some());
        made.try_for_each(|folder| std::os::unix::fs::lchown(folder, Some(uid), Some(gid)))
    }
}

/// Runs `work` with the permissions of the path's user.
pub async fn as_user<T: Send + 'static>(
    path: Option<UserPath>,
    work: impl FnOnce(&Place) -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let wanted = path
        .filter(|path| !path.path.is_empty())
        .ok_or_else(|| Failure::new(Kind::Invalid, "the path is empty"))?;
    crate::blocking::run(move || {
        let account = Account::find(&wanted.user)?;
        let place = Place {
            path: Path::new(&account.home).join(OsStr::from_bytes(&wanted.path)),
            home: account.home.clone().into(),
            beneficiary: wanted.elevated.then_some((account.uid, account.gid)),
        };
        if wanted.elevated || (account.uid, account.gid) == (0, 0) {
            return work(&place);
        }
        // A thread that ends with the work, so that no later work can run as this user by mistake.
        let thread = std::thread::Builder::new().spawn(move || {
            assume(&account).describe(format_args!("acting as {}", account.name))?;
            work(&place)
        });
        thread
            .describe("starting a thread")?
            .join()
            .map_err(|_| Failure::new(Kind::Other, "a thread of the agent failed"))?
    })
    .await
}

/// Only the effective ids change, so the user can't signal this thread.
fn assume(account: &Account) -> rustix::io::Result<()> {
    set_thread_groups(&account.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
    set_thread_res_gid(None, Gid::from_raw(account.gid), None)?;
    set_thread_res_uid(None, Uid::from_raw(account.uid), None)
}
