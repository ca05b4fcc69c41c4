//! Reads and prints the value of `-v`.

use airlock_protocol::host::Mount;
use airlock_protocol::host::mount::Source;

/// As in Docker, a source that looks like a path is a folder of the host.
pub fn parse_mount(text: &str) -> Result<Mount, String> {
    let (rest, read_only) = match text.rsplit_once(':') {
        Some((rest, mode @ ("ro" | "rw"))) => (rest, mode == "ro"),
        _ => (text, false),
    };
    let (source, path) = rest
        .rsplit_once(':')
        .filter(|(source, path)| !source.is_empty() && path.starts_with('/'))
        .ok_or("give NAME:PATH or /HOST/DIR:PATH, with an absolute PATH and an optional :ro")?;
    let source = if source.contains('/') || source.starts_with('.') {
        let folder = std::path::absolute(source).map_err(|error| error.to_string())?;
        Source::Folder(folder.into_os_string().into_string().map_err(|_| "the folder's path is not UTF-8")?)
    } else {
        Source::Volume(source.into())
    };
    let path = format!("/{}", path.trim_matches('/'));
    Ok(Mount { source: Some(source), path, read_only })
}

pub fn to_json(mount: &Mount) -> serde_json::Value {
    let (kind, source) = match &mount.source {
        Some(Source::Volume(name)) => ("volume", Some(name)),
        Some(Source::Folder(folder)) => ("folder", Some(folder)),
        None => ("volume", None),
    };
    serde_json::json!({kind: source, "path": mount.path, "read_only": mount.read_only})
}

#[test]
fn a_mount_is_a_source_a_path_and_a_mode() {
    let parsed =
        |text| parse_mount(text).map(|mount| (mount.source.unwrap(), mount.path, mount.read_only)).ok();
    assert_eq!(parsed("data:/data/:ro"), Some((Source::Volume("data".into()), "/data".into(), true)));
    assert_eq!(parsed("/a:b:/c"), Some((Source::Folder("/a:b".into()), "/c".into(), false)));
    assert_eq!(["data", "/data", "data:data", ":/data", "data:/data:z"].map(parsed), [const { None }; 5]);
}
