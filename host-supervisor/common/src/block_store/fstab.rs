//! Lets a user who isn't root mount the store, now and after any reboot, by a line in `/etc/fstab`.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use sha2::{Digest, Sha256};

use super::tools::{run, tool};
use crate::error::{Context, Result};

/// Root must own the mount point's parent. Otherwise a link put in its place would let the user mount over /etc.
const MOUNT_POINTS: &str = "/var/lib/airlock-stores";
const AS_ROOT: &str =
    r#"umask 022; mkdir -p "$1"; grep -qxF "$2" /etc/fstab || printf '\n%s\n' "$2" >>/etc/fstab"#;

/// Makes `root` a link to the image's mount point.
pub fn allow_mount(image: &Path, root: &Path, options: &str) -> Result<()> {
    let image = fs::canonicalize(image).context(image.display())?;
    let hash = Sha256::digest(image.as_os_str().as_bytes());
    let mount_point = Path::new(MOUNT_POINTS).join(hex::encode(&hash[..8]));
    let line = format!("{} {} xfs noauto,user,exec,{options} 0 0", escape(&image), mount_point.display());
    let is_listed = fs::read_to_string("/etc/fstab").is_ok_and(|fstab| fstab.lines().any(|old| old == line));
    if !is_listed || !mount_point.exists() {
        run(tool("sudo").args(["sh", "-ec", AS_ROOT, "airlock"]).arg(&mount_point).arg(&line))
            .context("adding the block store to /etc/fstab, which needs root once")?;
    }
    if fs::read_link(root).is_ok_and(|target| target == mount_point) {
        return Ok(());
    }
    let _ = fs::remove_file(root).or_else(|_| fs::remove_dir(root));
    std::os::unix::fs::symlink(mount_point, root).context(root.display())
}

fn escape(path: &Path) -> String {
    let escape_byte = |&byte: &u8| match byte.is_ascii_graphic() && byte != b'\\' {
        true => char::from(byte).to_string(),
        false => format!("\\{byte:03o}"),
    };
    path.as_os_str().as_bytes().iter().map(escape_byte).collect()
}

#[test]
fn a_path_stays_one_field_of_one_line() {
    assert_eq!(escape(Path::new("/a b\n\\é")), r"/a\040b\012\134\303\251");
}
