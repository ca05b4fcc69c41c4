//! Implements the file operations that finish in one call.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use airlock_protocol::Describe;
use airlock_protocol::guest::file_op::Kind;
use airlock_protocol::guest::{Failure, reply};
use rustix::fs::{XattrFlags, removexattr, setxattr};

use super::details::Describer;
use super::metadata::{file_info, xattrs};
use super::user::ResolvedPath;

pub fn apply(resolved: &ResolvedPath, operation: Kind) -> Result<Option<reply::Kind>, Failure> {
    let path = &resolved.path;
    let shown = path.display();
    let result = match operation {
        Kind::Stat(_) => {
            return Ok(Some(reply::Kind::File(file_info(
                path,
                &fs::symlink_metadata(path).describe(shown)?,
            ))));
        }
        Kind::Describe(_) => {
            return Ok(Some(reply::Kind::File(Describer::new().describe(path).describe(shown)?)));
        }
        Kind::GetXattrs(_) => return Ok(Some(reply::Kind::Xattrs(xattrs(path).describe(shown)?))),
        Kind::MakeDir(_) => resolved.create_dirs(path),
        Kind::MoveTo(to) => {
            let to = resolved.resolve(&to);
            if let Some(dir) =
                to.parent().filter(|_| resolved.new_owner.is_some() && path.symlink_metadata().is_ok())
            {
                resolved.create_dirs(dir).describe(dir.display())?;
            }
            return fs::rename(path, &to)
                .describe(format_args!("moving {shown} to {}", to.display()))
                .map(|()| None);
        }
        Kind::Remove(_) => fs::symlink_metadata(path)
            .and_then(|old| if old.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }),
        Kind::Chmod(mode) => fs::set_permissions(path, Permissions::from_mode(mode & 0o7777)),
        Kind::SetXattr(xattr) => {
            setxattr(path, xattr.name, &xattr.value, XattrFlags::empty()).map_err(Into::into)
        }
        Kind::RemoveXattr(name) => removexattr(path, name).map_err(Into::into),
    };
    result.describe(shown).map(|()| None)
}
