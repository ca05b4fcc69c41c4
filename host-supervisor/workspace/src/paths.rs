//! The rules for a path or a link that a guest reports. A path is relative, and its bytes need not be text.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const MAX_PATH_BYTES: usize = 3000;
const MAX_NAME_BYTES: usize = 255;
const MAX_DEPTH: usize = 100;

pub fn as_path(path: &[u8]) -> &Path {
    OsStr::from_bytes(path).as_ref()
}

pub fn names(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> + Clone {
    path.split(|&byte| byte == b'/')
}

pub fn join(folder: &[u8], name: &[u8]) -> Vec<u8> {
    if folder.is_empty() { name.into() } else { [folder, b"/", name].concat() }
}

/// Returns the folder, which is empty at the top, and the name.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    path.iter().rposition(|&byte| byte == b'/').map_or((&[], path), |at| (&path[..at], &path[at + 1..]))
}

/// Returns the folders above a path, from the top, which is empty.
pub fn parents(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    let slashes = path.iter().enumerate().filter(|&(_, &byte)| byte == b'/');
    std::iter::once(&path[..0]).chain(slashes.map(|(at, _)| &path[..at]))
}

/// Says whether some file system takes this name for `.git`: one that ignores case, HFS+, or a Windows one.
fn means_dot_git(name: &[u8]) -> bool {
    let is_ignorable = |c: &char| matches!(c, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    let name: String = String::from_utf8_lossy(name).chars().filter(|c| !is_ignorable(c)).collect();
    name.to_ascii_lowercase().split('\\').any(|part| {
        let file = part.split(':').next().unwrap_or_default().trim_end_matches(['.', ' ']);
        file == ".git" || file == "git~1"
    })
}

/// Returns why the host must not take this path.
pub fn check(path: &[u8]) -> Result<(), &'static str> {
    if path.len() > MAX_PATH_BYTES
        || names(path).count() > MAX_DEPTH
        || names(path).any(|name| name.len() > MAX_NAME_BYTES)
    {
        Err("its path is too long")
    } else if path.contains(&0) || names(path).any(|name| matches!(name, b"" | b"." | b"..")) {
        Err("it is not a path inside the workspace")
    } else if names(path).any(means_dot_git) {
        Err("it could be taken for a git folder")
    } else {
        Ok(())
    }
}

/// Returns why the host must not make this link. After a name, `..` could follow another link anywhere.
pub fn check_link(path: &[u8], target: &[u8]) -> Result<(), &'static str> {
    let steps = names(target).filter(|name| !matches!(*name, b"" | b"."));
    let ups = steps.clone().take_while(|name| name == b"..").count();
    let mut rest = steps.skip(ups);
    if target.is_empty() || target.len() > MAX_PATH_BYTES || target.contains(&0) {
        Err("it is not a usable link")
    } else if target.starts_with(b"/") || ups >= names(path).count() || rest.clone().any(|name| name == b"..")
    {
        Err("it is a link that could lead out of the workspace")
    } else if rest.any(means_dot_git) {
        Err("it is a link into a git folder")
    } else {
        Ok(())
    }
}

/// Git takes any folder with these entries for a repository, whatever its name, and obeys the config in it.
pub fn is_git_folder(has: impl Fn(&str) -> bool) -> bool {
    has("HEAD") && (has("commondir") || has("objects") && has("refs"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_of_a_git_folder_or_of_the_outside_passes() {
        let bad = [
            "",
            "/etc/passwd",
            "../x",
            "a/../../x",
            "a//b",
            "a/",
            "./a",
            "a\0b",
            ".git",
            ".git/hooks/pre-commit",
            "a/.GIT/config",
            ".git./x",
            ".git /x",
            "GIT~1/x",
            ".git::$INDEX_ALLOCATION/x",
            "a\\.git\\x",
            ".g\u{200c}it/x",
        ];
        for path in bad {
            assert!(check(path.as_bytes()).is_err(), "{path:?}");
        }
        for path in [&b".gitignore"[..], b".github/a", b"a.git/b", b"git", b"..a", b"a\nb", b"\xff", b"-rf"] {
            assert_eq!(check(path), Ok(()));
        }
    }

    #[test]
    fn a_link_stays_inside() {
        let check = |path: &str, target: &str| check_link(path.as_bytes(), target.as_bytes()).is_ok();
        assert!(check("a", "b/c") && check("a/b", "../c") && check("a/b/c", "./../../d/") && check("a", "."));
        assert!(!check("a", "/etc") && !check("a", "..") && !check("a/b", "../..") && !check("a", "b/../c"));
        assert!(!check("a", ".git/hooks") && !check("a/b", "../.Git") && !check("a", ""));
    }
}
