//! What a client of this API can do about a refusal. It has no command line, and is not the operator.

use airlock_common::refusal::Refusal;
use airlock_common::units::MIB;

pub fn advice(refusal: &Refusal) -> String {
    match refusal {
        Refusal::Paused { .. } | Refusal::InterruptedByPause { .. } => "; connect to it to resume it".into(),
        Refusal::Lost { .. } => "; connect to it to boot it from its disk".into(),
        Refusal::Hung { .. } => "; wait, or kill it".into(),
        Refusal::MemoryUnusable => " (connecting with memory: false boots from the disk instead)".into(),
        Refusal::SizeNeedsColdBoot => "; connect with memory: false, which SDKs call reboot".into(),
        Refusal::TooManyCpus { max, .. } => format!("; give a cpuCount from 1 to {max}"),
        Refusal::SizeOutOfRange { what: "memory", min, max, .. } => {
            format!("; give a memoryMB from {} to {}", min / MIB, max / MIB)
        }
        Refusal::SizeOutOfRange { .. } => "; give a smaller minFreeDiskMb".into(),
        Refusal::BuildOutOfMemory(_) => "; give a larger memoryMB".into(),
        _ => String::new(),
    }
}
