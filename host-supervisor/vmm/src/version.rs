//! Identifies a VMM, since a snapshot loads only on one like the one that saved it.

use std::fmt;
use std::io::{self, Read};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use airlock_common::error::{Context, Result, error};
use serde::{Deserialize, Serialize};

use crate::cpu;

/// Raise this whenever a back end's devices or kernel arguments change, since snapshots bake them in.
const DEVICE_SET: u32 = 1;
const ANSWER_DEADLINE: Duration = Duration::from_secs(60);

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

/// Decides whether one VMM can load a snapshot that another saved. This is a stored format, and the oldest
/// records lack the fields that have a default.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VmmVersion {
    pub backend: Backend,
    /// Firecracker's is followed by `+` and a hash of the binary.
    pub version: String,
    pub cpu: String,
    pub(crate) devices: u32,
    /// The version of Firecracker's snapshot format, as its binary states it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) format: Option<String>,
    /// Only Firecracker has these. An emulated CPU is the same on every host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) features: Option<cpu::Features>,
    /// The guest is offered neither VMX nor SVM.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub hides_virtualization: bool,
}

impl VmmVersion {
    pub(crate) fn new(backend: Backend, version: String) -> Self {
        Self {
            backend,
            version,
            cpu: cpu::description(),
            devices: DEVICE_SET,
            format: None,
            features: None,
            hides_virtualization: true,
        }
    }

    /// Returns the version without the binary's hash.
    pub fn release(&self) -> &str {
        release_of(&self.version)
    }

    /// Fails unless the guest in `saved` would find the machine that it knows.
    pub fn check_machine(&self, saved: &Self) -> Result<()> {
        if saved.backend != self.backend || saved.devices != self.devices {
            return Err(error!(Refused, "it was saved by a version of Airlock whose VMs have other devices"));
        }
        let model = cpu::model(&self.cpu);
        let saved_model = cpu::model(&saved.cpu);
        let difference = match self.features.as_ref().zip(saved.features.as_ref()) {
            Some((own, saved)) => own.lack_of(saved),
            // An emulated guest needs the same TSC rate. An old record says no more than the model.
            None => (model != saved_model).then(|| format!("is {model}")),
        };
        difference.map_or(Ok(()), |difference| {
            Err(error!(Refused, "it was saved on the CPU {saved_model}, and this one {difference}"))
        })
    }

    pub fn reads_format_of(&self, saved: &Self) -> bool {
        match (self.backend, &self.format, &saved.format) {
            // QEMU keeps its format within a minor release. Firecracker may change its own in any.
            (Backend::Qemu, ..) => self.version.split('.').take(2).eq(saved.version.split('.').take(2)),
            (Backend::Firecracker, Some(own), Some(saved)) => own == saved,
            (Backend::Firecracker, ..) => self.release() == saved.release(),
        }
    }
}

pub fn release_of(version: &str) -> &str {
    version.split_once('+').map_or(version, |(release, _)| release)
}

/// Runs `binary` with `flag`, and returns the first word that begins with a digit, or with `v` and a digit.
pub fn ask_version(binary: &Path, flag: &str) -> Result<String> {
    let output = output_of(binary, flag).context(format_args!("running {}", binary.display()))?;
    let text = String::from_utf8_lossy(&output);
    let mut words = text.split_whitespace().map(|word| word.trim_start_matches('v'));
    let version = words.find(|word| word.starts_with(|c: char| c.is_ascii_digit()));
    version.map(String::from).ok_or_else(|| {
        error!(Refused, "{} {flag} gave no version; is it the right program?", binary.display())
    })
}

fn output_of(binary: &Path, flag: &str) -> io::Result<Vec<u8>> {
    let (reader, writer) = std::os::unix::net::UnixStream::pair()?;
    reader.set_read_timeout(Some(ANSWER_DEADLINE))?;
    let stdout = std::os::fd::OwnedFd::from(writer);
    let mut child =
        Command::new(binary).arg(flag).stdin(Stdio::null()).stdout(stdout).stderr(Stdio::null()).spawn()?;
    let mut output = Vec::new();
    let read = reader.take(4096).read_to_end(&mut output);
    let _ = child.kill();
    child.wait()?;
    read.map(|_| output).map_err(|_| io::Error::other("it did not answer"))
}

pub fn is_before(version: &str, other: &str) -> bool {
    let numbers =
        |version: &str| version.split(['.', '-']).map_while(|part| part.parse().ok()).collect::<Vec<u32>>();
    numbers(version) < numbers(other)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn firecracker(version: &str, format: Option<&str>) -> VmmVersion {
        VmmVersion {
            format: format.map(String::from),
            ..VmmVersion::new(Backend::Firecracker, version.into())
        }
    }

    #[test]
    fn firecrackers_format_is_not_guessed_from_its_minor_version() {
        let saved = firecracker("1.16.1+aa", Some("10.0.0"));
        assert!(!firecracker("1.16.2+bb", Some("10.1.0")).reads_format_of(&saved));
        assert!(firecracker("1.16.2+bb", Some("10.0.0")).reads_format_of(&saved));
        let unstated = firecracker("1.16.1+aa", None);
        assert!(!firecracker("1.16.2+bb", Some("10.0.0")).reads_format_of(&unstated));
        assert!(firecracker("1.16.1+bb", Some("10.0.0")).reads_format_of(&unstated));
    }

    #[test]
    fn the_kernels_flags_do_not_matter_to_a_record_without_features() {
        let on = |cpu: &str| VmmVersion { cpu: cpu.into(), ..firecracker("1.16.1", None) };
        assert!(on("Xeon (R) (0001)").check_machine(&on("Xeon (R) (0002)")).is_ok());
        let refusal = on("EPYC (0001)").check_machine(&on("Xeon (0001)")).unwrap_err();
        assert_eq!(refusal.to_string(), "it was saved on the CPU Xeon, and this one is EPYC");
    }
}
