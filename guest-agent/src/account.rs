//! Users and groups, read straight from /etc: a static glibc would load the image's NSS libraries.

use std::collections::HashMap;
use std::fs;

use airlock_protocol::guest::Failure;
use airlock_protocol::guest::failure::Kind;

#[derive(Debug, PartialEq)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
    pub shell: String,
}

impl Account {
    /// Accepts what `docker exec -u` does: a name or a number, with an optional `:group`.
    pub fn find(user: &str) -> Result<Self, Failure> {
        let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        Self::find_in(user, &read("/etc/passwd"), &read("/etc/group"))
    }

    fn find_in(user: &str, passwd: &str, group_file: &str) -> Result<Self, Failure> {
        let (user, group) = user.split_once(':').map_or((user, None), |(user, group)| (user, Some(group)));
        let user = if matches!(user, "" | "root") { "0" } else { user };
        let unknown = |what: &str, name: &str, file: &str| {
            Failure::new(
                Kind::UnknownUser,
                format!("no {what} {name:?} in the sandbox's {file}; add it, or give a number"),
            )
        };
        let entry = rows::<7>(passwd)
            .find(|row| row[0] == user || row[2] == user)
            .and_then(|row| Some((row[0], parse_id(row[2])?, parse_id(row[3])?, row[5], row[6])));
        let (name, uid, mut gid, home, shell) = entry
            .or_else(|| {
                parse_id(user).map(|uid| (if uid == 0 { "root" } else { user }, uid, 0, "/", "/bin/sh"))
            })
            .ok_or_else(|| unknown("user", user, "/etc/passwd"))?;

        let mut groups = Vec::new();
        if let Some(group) = group {
            let listed_gid =
                rows::<4>(group_file).find(|row| row[0] == group).and_then(|row| parse_id(row[2]));
            gid = listed_gid.or(parse_id(group)).ok_or_else(|| unknown("group", group, "/etc/group"))?;
        } else {
            let memberships =
                rows::<4>(group_file).filter(|row| row[3].split(',').any(|member| member == name));
            groups.extend(memberships.filter_map(|row| parse_id(row[2])));
        }
        groups.push(gid);
        Ok(Self { name: name.into(), uid, gid, groups, home: home.into(), shell: shell.into() })
    }
}

/// Maps each id in /etc/passwd or /etc/group to its first name.
pub fn names_by_id(file: &str) -> HashMap<u32, String> {
    let text = String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned();
    let entry = |line: &str| {
        let mut fields = line.split(':');
        let name = fields.next()?.to_owned();
        Some((parse_id(fields.nth(1)?)?, name))
    };
    text.lines().rev().filter_map(entry).collect()
}

/// Rejects -1, which the kernel reads as "no change" and which would keep the process root.
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

fn rows<const N: usize>(text: &str) -> impl Iterator<Item = [&str; N]> {
    text.lines().filter_map(|line| line.split(':').collect::<Vec<_>>().try_into().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(user: &str) -> Result<(u32, u32, Vec<u32>, String), Failure> {
        let passwd = "root:x:0:0::/root:/bin/bash\nbroken\napp:x:1000:100::/home/app:/bin/sh\n";
        Account::find_in(user, passwd, "sudo:x:27:other,app\nstaff:x:50:\n")
            .map(|a| (a.uid, a.gid, a.groups, a.home))
    }

    #[test]
    fn names_numbers_and_groups_resolve() {
        assert_eq!(find(""), Ok((0, 0, vec![0], "/root".into())));
        assert_eq!(find("app"), Ok((1000, 100, vec![27, 100], "/home/app".into())));
        assert_eq!(find("1000:staff"), Ok((1000, 50, vec![50], "/home/app".into())));
        assert_eq!(find("7:8"), Ok((7, 8, vec![8], "/".into())));
    }

    #[test]
    fn unknown_names_are_refused_but_root_needs_no_passwd() {
        for user in ["ghost", "app:ghosts", "4294967295"] {
            assert!(find(user).is_err(), "{user}");
        }
        assert_eq!(Account::find_in("root", "", "").unwrap().uid, 0);
    }
}
