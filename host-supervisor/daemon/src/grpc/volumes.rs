//! Converts volumes and mounts.

use airlock_common::config::Config;
use airlock_common::error::{Result, error};
use airlock_core::mounts::{Location, Mount, Mounted, VolumeRecord, Wanted};
use airlock_core::supervisor::Supervisor;
use airlock_protocol::host::{self, mount};

pub fn wanted(host::Mount { source, path, read_only }: host::Mount) -> Result<Mount<Wanted>> {
    let source = match source {
        Some(mount::Source::Volume(name)) => Wanted::Volume(name),
        Some(mount::Source::Folder(folder)) if folder.starts_with('/') => Wanted::Folder(folder.into()),
        _ => {
            return Err(error!(
                Invalid,
                "the mount at {path:?} needs a volume's name, or a folder's absolute path"
            ));
        }
    };
    Ok(Mount { source, path, read_only })
}

pub fn mount(Mount { source, path, read_only }: Mount) -> host::Mount {
    let source = match source {
        Mounted::Volume(volume) => mount::Source::Volume(volume.name),
        Mounted::Folder(folder) => mount::Source::Folder(folder),
    };
    host::Mount { source: Some(source), path, read_only }
}

pub fn describe(volume: VolumeRecord, used_bytes: Option<u64>) -> host::Volume {
    let VolumeRecord { id, owner, name, created_ms, bytes, location } = volume;
    let node = if let Location::Node(node) = location { node } else { String::new() };
    host::Volume { id, name, owner, size_bytes: bytes, used_bytes, created_unix_ms: created_ms, node }
}

/// It reads the disk.
pub fn list(supervisor: &Supervisor) -> Result<host::VolumeList> {
    let config = Config::load(supervisor.home())?;
    let with_use = |volume| {
        let used_bytes = supervisor.volumes().used_bytes(&volume, &config);
        describe(volume, used_bytes)
    };
    Ok(host::VolumeList { volumes: supervisor.volumes().list(|_| true).into_iter().map(with_use).collect() })
}
