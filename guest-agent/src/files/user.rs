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

/// A request's path, resolved against its user's home.
pub struct ResolvedPath {
    pub path: PathBuf,
    home: PathBuf,
    /// When root works on a user's behalf, this uid and gid own what it creates.
    pub(super) new_owner: Option<(u32, u32)>,
}

impl ResolvedPath {
    pub(super) fn resolve(&self, path: &[u8]) -> PathBuf {
        self.home.join(OsStr::from_bytes(path))
    }

    pub(super) fn create_dirs(&self, dir: &Path) -> std::io::Result<()> {
        let missing: Vec<_> = dir.ancestors().take_while(|dir| !dir.exists()).collect();
        std::fs::create_dir_all(dir)?;
        let Some((uid, gid)) = self.new_owner else { return Ok(()) };
        // A path that ends in `..` names another directory, which may have existed before.
        let mut created = missing.iter().filter(|dir| dir.file_name().is_some());
        created.try_for_each(|dir| std::os::unix::fs::lchown(dir, Some(uid), Some(gid)))
    }
}

/// Runs `work` with the permissions of the path's user.
pub async fn as_user<T: Send + 'static>(
    path: Option<UserPath>,
    work: impl FnOnce(&ResolvedPath) -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let requested = path
        .filter(|path| !path.path.is_empty())
        .ok_or_else(|| Failure::new(Kind::Invalid, "the path is empty"))?;
    crate::blocking::run(move || {
        let account = Account::find(&requested.user)?;
        let resolved = ResolvedPath {
            path: Path::new(&account.home).join(OsStr::from_bytes(&requested.path)),
            home: account.home.clone().into(),
            new_owner: requested.elevated.then_some((account.uid, account.gid)),
        };
        if requested.elevated || (account.uid, account.gid) == (0, 0) {
            return work(&resolved);
        }
        // The thread ends with the work, so that no later work can run as this user by mistake.
        let thread = std::thread::Builder::new().spawn(move || {
            switch_thread_user(&account).describe(format_args!("acting as {}", account.name))?;
            work(&resolved)
        });
        thread
            .describe("starting a thread")?
            .join()
            .map_err(|_| Failure::new(Kind::Other, "a thread of the agent failed"))?
    })
    .await
}

/// Only the effective ids change, so the user can't signal this thread. nix would change every thread's.
fn switch_thread_user(account: &Account) -> rustix::io::Result<()> {
    set_thread_groups(&account.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
    set_thread_res_gid(None, Gid::from_raw(account.gid), None)?;
    set_thread_res_uid(None, Uid::from_raw(account.uid), None)
}
