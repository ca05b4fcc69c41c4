//! Looks up users and groups in an image's own /etc/passwd and /etc/group.

use std::io::Read;

use crate::error::{At, printable};
use crate::tree::{Files, Kind};
use crate::{Error, Host};

const MAX_TABLE_BYTES: u64 = 16 << 20;

/// Takes `USER[:GROUP]`. With no group, a name has its own group, and a number the same number.
pub(super) fn find(owner: &str, files: &dyn Files, host: &dyn Host) -> Result<(u32, u32), Error> {
    let (user, group) = owner.split_once(':').unwrap_or((owner, ""));
    let (uid, gid) = ids(user, "/etc/passwd", files, host)?;
    Ok((uid, if group.is_empty() { gid } else { ids(group, "/etc/group", files, host)?.0 }))
}

/// Returns the third and fourth fields of the row for `name`.
fn ids(name: &str, path: &str, files: &dyn Files, host: &dyn Host) -> Result<(u32, u32), Error> {
    if let Some(id) = name.parse().ok().or(matches!(name, "" | "root").then_some(0)) {
        return Ok((id, id));
    }
    let tree = files.tree();
    let mut table = Vec::new();
    if let Some(Kind::File(extent)) = tree.follow(path.as_bytes())?.map(|id| &tree.node(id).kind) {
        files.open(*extent)?.take(MAX_TABLE_BYTES).read_to_end(&mut table).at(path)?;
    }
    let row = |line: &str| {
        let mut fields =
            line.strip_prefix(name)?.strip_prefix(':')?.split(':').skip(1).map(|id| id.parse().ok());
        Some((fields.next()??, fields.next().flatten().unwrap_or(0)))
    };
    let found = String::from_utf8_lossy(&table).lines().find_map(row);
    // BuildKit does the same, and published Dockerfiles count on it.
    Ok(found.unwrap_or_else(|| {
        host.progress(&format!("the image's {path} has no \"{}\", so root is used instead", printable(name)));
        (0, 0)
    }))
}
