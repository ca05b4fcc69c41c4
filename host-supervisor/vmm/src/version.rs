//! Identifies a VMM, since a snapshot loads only on one like the one that saved it.

use std::fmt;
use std::path::Path;

use airlock_common::error::{Context, Result, error};
use serde::{Deserialize, Serialize};

use crate::kvm;

/// Raise this whenever a back end's devices or kernel arguments change, since snapshots bake them in.
const DEVICE_SET: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    Firecracker,
    Qemu,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Firecracker => "firecracker",
            Self::Qemu => "qemu",
        })
    }
}

/// These must match for one VMM to load a snapshot that another saved.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VmmVersion {
    pub backend: Backend,
    pub version: String,
    /// The CPU's model, and a hash of its features.
    pub cpu: String,
    pub(crate) devices: u32,
}

impl VmmVersion {
    pub(crate) fn new(backend: Backend, version: String) -> Self {
        Self { backend, version, cpu: kvm::cpu(), devices: DEVICE_SET }
    }
}

/// Returns the first word of `--version` that begins with a digit, or with `v` and a digit.
pub fn version_of(binary: &Path) -> Result<String> {
    let output = std::process::Command::new(binary).arg("--version").output();
    let output = output.context(format_args!("running {}", binary.display()))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let mut words = text.split_whitespace().map(|word| word.trim_start_matches('v'));
    let version = words.find(|word| word.starts_with(|c: char| c.is_ascii_digit()));
    version.map(String::from).ok_or_else(|| {
        error!(Refused, "{} --version gave no version; is it the right program?", binary.display())
    })
}

pub fn is_before(version: &str, other: &str) -> bool {
    let numbers =
        |version: &str| version.split(['.', '-']).map_while(|part| part.parse().ok()).collect::<Vec<u32>>();
    numbers(version) < numbers(other)
}
