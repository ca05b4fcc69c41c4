//! `config.toml`. It is read again for each create, so a change needs no restart.

pub mod agents;
mod amounts;
mod builds;
mod cluster;
mod e2b;
mod egress;
mod quota;
mod registry;
mod volumes;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fmt, fs, io};

use serde::Deserialize;
use toml::de::DeTable;

pub use self::amounts::{Bytes, Time};
pub use self::builds::Builds;
pub use self::cluster::{Bucket, Cluster, Etcd};
pub use self::e2b::E2b;
pub use self::egress::Egress;
pub use self::quota::Quota;
pub use self::registry::Registry;
pub use self::volumes::Volumes;
use crate::OPERATOR;
use crate::error::{Context, Result, error};
use crate::home::Home;
use crate::units::{GIB, MIB};

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub backend: BackendChoice,
    pub vm_uids: Uids,
    pub firecracker: Firecracker,
    pub qemu: Qemu,
    pub debian: Debian,
    pub egress: Egress,
    pub registry: Registry,
    pub builds: Builds,
    pub e2b: E2b,
    pub pool: Pool,
    pub storage: Storage,
    pub volumes: Volumes,
    pub history: History,
    pub limits: Limits,
    /// These are by owner. Each key that an owner's table lacks comes from the one named `default`.
    pub quota: BTreeMap<String, Quota>,
    pub monitor: Monitor,
    pub agents: BTreeMap<String, agents::Agent>,
    pub cluster: Option<Cluster>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum BackendChoice {
    /// Firecracker if KVM can run a guest, else QEMU
    #[default]
    Auto,
    Firecracker,
    /// Software emulation, which does not promise isolation
    Qemu,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Pool {
    /// What all spares may hold of their own.
    pub memory: Bytes,
    /// This counts for each template and size.
    pub spares: usize,
    pub idle: Time,
    /// This many spares of each template are kept, whatever the demand.
    pub warm: BTreeMap<String, usize>,
}

impl Default for Pool {
    fn default() -> Self {
        Self { memory: Bytes(GIB), spares: 16, idle: Time(Duration::from_secs(300)), warm: BTreeMap::new() }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Storage {
    /// Root's new home gets a block store by itself, unless it has reflinks.
    pub auto_init: bool,
}

impl Default for Storage {
    fn default() -> Self {
        Self { auto_init: true }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct History {
    /// An entry is removed when it is this old.
    pub keep: Time,
}

impl Default for History {
    fn default() -> Self {
        Self { keep: Time(Duration::from_secs(30 * 86_400)) }
    }
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// The sum of the running guests' sizes.
    pub memory: Option<Bytes>,
    pub free_memory: Bytes,
    pub free_disk: Bytes,
    /// These three are for each VM, in a second. Zero means no limit.
    pub disk_rate: Bytes,
    pub disk_operations: u32,
    pub network_rate: Bytes,
    pub hang_after: Time,
    /// A guest that has rested this long gives back its caches.
    pub reclaim_after: Time,
    /// A folder of cgroup v2 that has been delegated to the supervisor's user.
    pub cgroup: Option<PathBuf>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            memory: None,
            free_memory: Bytes(256 * MIB),
            free_disk: Bytes(256 * MIB),
            disk_rate: Bytes(512 * MIB),
            disk_operations: 20_000,
            network_rate: Bytes(0),
            hang_after: Time(Duration::from_secs(60)),
            reclaim_after: Time(Duration::from_secs(60)),
            cgroup: None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Monitor {
    pub listen: Option<SocketAddr>,
}

/// The user ids that VMMs get when the supervisor is root.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Uids {
    pub first: std::num::NonZeroU32,
    pub count: std::num::NonZeroU32,
}

impl Default for Uids {
    /// These ids are above the ranges that accounts, /etc/subuid and systemd's containers draw from.
    fn default() -> Self {
        const {
            Self {
                first: std::num::NonZeroU32::new(0x7100_0000).unwrap(),
                count: std::num::NonZeroU32::new(1 << 24).unwrap(),
            }
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Firecracker {
    pub binary: Option<PathBuf>,
    pub jailer: Option<PathBuf>,
    pub url: Option<String>,
    pub sha256: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Qemu {
    pub binary: Option<PathBuf>,
    /// Guests get an emulated SVM, and so can run KVM.
    pub nested: bool,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Debian {
    pub mirror: Option<String>,
    /// These keys replace Debian's, for a mirror that signs its own index.
    pub keyring: Option<PathBuf>,
}

impl Config {
    pub fn path(home: &Home) -> PathBuf {
        home.path().join("config.toml")
    }

    pub fn load(home: &Home) -> Result<Self> {
        let path = Self::path(home);
        let text = match fs::read_to_string(&path) {
            Err(missing) if missing.kind() == io::ErrorKind::NotFound => String::new(),
            text => text.context(format_args!("reading {} as UTF-8 text", path.display()))?,
        };
        let mut config: Self = toml::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|cause| error!(Invalid, "{}: {}", path.display(), cause.to_string().trim_end()))?;
        for path in [
            &mut config.firecracker.binary,
            &mut config.firecracker.jailer,
            &mut config.qemu.binary,
            &mut config.debian.keyring,
            config.cluster.as_mut().map_or(&mut None, |cluster| &mut cluster.volumes),
        ] {
            *path = path.take().map(|relative| home.path().join(relative));
        }
        Ok(config)
    }

    pub fn shared_volumes(&self) -> Option<&Path> {
        self.cluster.as_ref()?.volumes.as_deref()
    }

    /// The operator has no quota.
    pub fn quota_of(&self, owner: &str) -> Quota {
        if owner == OPERATOR {
            return Quota::default();
        }
        let [own, default] = [owner, "default"].map(|name| self.quota.get(name).copied().unwrap_or_default());
        own.or(default).or(Quota::BUILT_IN)
    }
}

/// Names a key with its line, for an error that is found after parsing.
pub struct Place<'a>(pub &'a Home, pub &'a [&'a str]);

impl Place<'_> {
    fn line(&self) -> Option<usize> {
        let text = fs::read_to_string(Config::path(self.0)).ok()?;
        let text = text.trim_start_matches('\u{feff}');
        let root = DeTable::parse(text).ok()?;
        let (last, tables) = self.1.split_last()?;
        let table =
            tables.iter().try_fold(root.get_ref(), |table, name| table.get(*name)?.get_ref().as_table())?;
        Some(text[..table.get(*last)?.span().start].matches('\n').count() + 1)
    }
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.line().map(|line| format!(", line {line}")).unwrap_or_default();
        write!(f, "{}{line}: {}", Config::path(self.0).display(), self.1.join("."))
    }
}
