//! A VM's size.

use std::ops::RangeInclusive;

use airlock_common::error::{Result, error};
use airlock_common::refusal::Refusal;
use airlock_common::units::{self, GIB, MIB};
use serde::{Deserialize, Serialize};

const CPU_RANGE: RangeInclusive<u32> = 1..=32;
const MEMORY_RANGE: RangeInclusive<u64> = 192 * MIB..=256 * GIB;
const DISK_RANGE: RangeInclusive<u64> = 64 * MIB..=1024 * GIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Machine {
    pub cpus: u32,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
}

/// A requested size, in which zero means unspecified.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Size {
    pub cpus: u32,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
}

impl Size {
    pub const DEFAULT: Self = Self { cpus: 1, memory_bytes: 512 * MIB, disk_bytes: 8 * GIB };

    pub fn or(self, other: Self) -> Self {
        let pick = |own, other| if own == 0 { other } else { own };
        Self {
            cpus: if self.cpus == 0 { other.cpus } else { self.cpus },
            memory_bytes: pick(self.memory_bytes, other.memory_bytes),
            disk_bytes: pick(self.disk_bytes, other.disk_bytes),
        }
    }

    pub fn machine(self) -> Result<Machine> {
        Machine::new(self.cpus, self.memory_bytes, self.disk_bytes)
    }
}

impl Machine {
    /// Applies what `size` specifies.
    pub fn resized(self, size: Size) -> Result<Self> {
        let Self { cpus, memory_bytes, disk_bytes } = self;
        let resized = size.or(Size { cpus, memory_bytes, disk_bytes }).machine()?;
        if resized.disk_bytes < disk_bytes {
            let size = units::size(disk_bytes);
            return Err(error!(Invalid, "a disk can't shrink; give a size of at least {size}"));
        }
        Ok(resized)
    }

    /// Says whether a guest that has booted as one of the two can go on as the other.
    pub fn has_cpus_and_memory_of(self, other: Self) -> bool {
        self.cpus == other.cpus && self.memory_bytes == other.memory_bytes
    }

    /// Zero means the default. Sizes are rounded up to whole MiB.
    pub fn new(cpus: u32, memory_bytes: u64, disk_bytes: u64) -> Result<Self> {
        let cpus = cpus.max(1);
        if !CPU_RANGE.contains(&cpus) {
            return Err(Refusal::TooManyCpus { given: cpus, max: *CPU_RANGE.end() }.into_error());
        }
        let checked = |what: &'static str, bytes: u64, default: u64, range: RangeInclusive<u64>| match bytes {
            0 => Ok(default),
            _ if range.contains(&bytes) => Ok(bytes.next_multiple_of(MIB)),
            _ => Err(Refusal::SizeOutOfRange { what, given: bytes, min: *range.start(), max: *range.end() }
                .into_error()),
        };
        Ok(Self {
            cpus,
            memory_bytes: checked("memory", memory_bytes, Size::DEFAULT.memory_bytes, MEMORY_RANGE)?,
            disk_bytes: checked("disk", disk_bytes, Size::DEFAULT.disk_bytes, DISK_RANGE)?,
        })
    }
}
