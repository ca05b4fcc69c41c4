//! Describes this host's CPU, so that saved memory resumes only where its guest's instructions exist.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use kvm_bindings::{KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2};
use kvm_ioctls::Kvm;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// Each pair is a CPUID leaf, and the bit of its ECX that offers VMX or SVM.
pub const VIRTUALIZATION_BITS: [(u32, u32); 2] = [(1, 5), (0x8000_0001, 2)];

/// These registers of a leaf and subleaf hold only feature bits.
const FEATURE_REGISTERS: [(u32, u32, &[&str]); 7] = [
    (1, 0, &["ecx", "edx"]),
    (7, 0, &["ebx", "ecx", "edx"]),
    (7, 1, &["eax", "edx"]),
    (0xd, 0, &["eax"]),
    (0xd, 1, &["eax"]),
    (0x8000_0001, 0, &["ecx", "edx"]),
    (0x8000_0008, 0, &["ebx"]),
];

/// The CPUID features that KVM offers a guest. This is a stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Features {
    vendor: String,
    /// A guest may use every bit of a physical address that it was offered.
    address_bits: u8,
    /// A key is a leaf, a subleaf and a register, as in `0x7.0.ebx`.
    bits: BTreeMap<String, u32>,
}

impl Features {
    /// KVM is asked, and not the CPU, since it holds back what it can't virtualise.
    pub fn offered_by_kvm() -> Result<Self, kvm_ioctls::Error> {
        Ok(Self::from_entries(Kvm::new()?.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?.as_slice()))
    }

    fn from_entries(entries: &[kvm_cpuid_entry2]) -> Self {
        let entry = |leaf: u32, subleaf: u32| {
            let found = entries.iter().find(|entry| entry.function == leaf && entry.index == subleaf);
            let mut entry = found.copied().unwrap_or_default();
            for (_, bit) in VIRTUALIZATION_BITS.iter().filter(|(hidden, _)| *hidden == leaf) {
                entry.ecx &= !(1 << bit);
            }
            entry
        };
        let mut bits = BTreeMap::new();
        for (leaf, subleaf, wanted) in FEATURE_REGISTERS {
            let kvm_cpuid_entry2 { eax, ebx, ecx, edx, .. } = entry(leaf, subleaf);
            let registers = [("eax", eax), ("ebx", ebx), ("ecx", ecx), ("edx", edx)].into_iter();
            for (register, value) in registers.filter(|(register, _)| wanted.contains(register)) {
                bits.insert(format!("{leaf:#x}.{subleaf}.{register}"), value);
            }
        }
        let kvm_cpuid_entry2 { ebx, ecx, edx, .. } = entry(0, 0);
        let vendor = String::from_utf8_lossy([ebx, edx, ecx].map(u32::to_le_bytes).as_flattened()).into();
        Self { vendor, address_bits: entry(0x8000_0008, 0).eax as u8, bits }
    }

    /// Names the first thing that `saved` has and these lack.
    pub fn lack_of(&self, saved: &Self) -> Option<String> {
        if self.vendor != saved.vendor {
            return Some("is another vendor's".into());
        }
        if self.address_bits < saved.address_bits {
            return Some(format!("has {}-bit addresses, not {}", self.address_bits, saved.address_bits));
        }
        saved.bits.iter().find_map(|(register, needed)| {
            let missing = needed & !self.bits.get(register).copied().unwrap_or(0);
            (missing != 0)
                .then(|| format!("lacks the bits {missing:#x} of CPUID {}", register.escape_debug()))
        })
    }
}

fn cpuinfo(name: &str) -> &'static str {
    static INFO: LazyLock<String> =
        LazyLock::new(|| std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default());
    let mut fields = INFO.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.trim() == name).map_or("", |(_, value)| value.trim())
}

/// Returns the model's name and a hash of the kernel's flags. Only older nodes of a cluster compare the hash.
pub fn description() -> String {
    format!("{} ({})", cpuinfo("model name"), hex::encode(&Sha256::digest(cpuinfo("flags"))[..4]))
}

/// Takes the model's name out of a [`description`].
pub fn model(description: &str) -> &str {
    description.rsplit_once(" (").map_or(description, |(model, _)| model)
}

pub fn has_virtualization() -> bool {
    static HAS: LazyLock<bool> =
        LazyLock::new(|| cpuinfo("flags").split(' ').any(|flag| flag == "vmx" || flag == "svm"));
    *HAS
}

#[test]
fn a_superset_is_accepted_and_a_missing_feature_is_named() {
    let cpu = |vendor: u32, ecx: u32, ebx: u32| {
        Features::from_entries(&[
            kvm_cpuid_entry2 { function: 0, ebx: vendor, ..Default::default() },
            // EAX is the model, and EBX holds an APIC id.
            kvm_cpuid_entry2 { function: 1, eax: ebx, ebx, ecx, ..Default::default() },
            kvm_cpuid_entry2 { function: 7, ebx, ..Default::default() },
        ])
    };
    let saved = cpu(1, 1 | 1 << 5, 0b101);
    assert_eq!(cpu(1, 1, 0b111).lack_of(&saved), None);
    assert_eq!(cpu(1, 1, 0b011).lack_of(&saved).unwrap(), "lacks the bits 0x4 of CPUID 0x7.0.ebx");
    let wider = Features { address_bits: 46, ..saved.clone() };
    assert_eq!(wider.lack_of(&saved), None);
    assert_eq!(saved.lack_of(&wider).unwrap(), "has 0-bit addresses, not 46");
    assert_eq!(cpu(2, 1, 0b101).lack_of(&saved).unwrap(), "is another vendor's");
}
