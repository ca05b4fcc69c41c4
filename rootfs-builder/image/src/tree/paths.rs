//! Splits and joins the paths of an image, which are bytes and never paths on the host.

pub(super) fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

pub(crate) fn join(folder: &[u8], name: &[u8]) -> Vec<u8> {
    if folder.is_empty() { name.to_vec() } else { [folder, b"/", name].concat() }
}

/// Normalises `path`: no slash at either end, and no `.` or `..`.
pub(crate) fn clean(path: &str) -> String {
    let mut kept = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => drop(kept.pop()),
            _ => kept.push(name),
        }
    }
    kept.join("/")
}

/// Resolves `path` against the folder `start`, and cleans it.
pub(crate) fn resolve(start: &str, path: &str) -> String {
    if path.starts_with('/') { clean(path) } else { clean(&format!("{start}/{path}")) }
}
