//! Hosts that differ from the one that runs the tests: in their tools, KVM, CPU, mounts and init.

mod archive;
mod doctor;
mod first_run;
mod saved_memory;
mod systemd;
mod vmm;

use crate::Test;

pub fn tests() -> Vec<Test> {
    [first_run::tests, archive::tests, vmm::tests, saved_memory::tests, doctor::tests, systemd::tests]
        .into_iter()
        .flat_map(|tests| tests())
        .collect()
}
