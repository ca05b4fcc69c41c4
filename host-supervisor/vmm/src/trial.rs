//! Boots a guest of a few instructions, so that `doctor` has seen the VMM run under its real confinement.

use std::fs::{self, File};
use std::time::Duration;

use airlock_common::error::{Context, Result, error};
use airlock_common::files;
use airlock_common::home::Home;
use airlock_common::units::MIB;

use crate::hypervisor::Vmm;
use crate::launch::{Launch, Source, StartMode};
use crate::machine::Machine;
use crate::vm::Vm;

const GREETING: &str = "the trial guest runs\n";
const DEADLINE: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Returns, once the guest has run, whether its VMM got into its cgroup.
pub async fn run(home: &Home, vmm: &Vmm) -> Result<std::io::Result<()>> {
    let scratch = home.scratch()?;
    let [kernel, image, disk] = ["kernel", "image", "disk"].map(|name| scratch.path().join(name));
    let write = || {
        fs::write(&kernel, kernel_elf())?;
        File::create(&image)?.set_len(MIB)?;
        files::share_all(scratch.path())?;
        File::create(&disk)?.set_len(MIB)
    };
    write().context("writing the trial guest")?;
    let machine = Machine { cpus: 1, memory_bytes: 64 * MIB, disk_bytes: MIB };
    let source = Source::Boot { kernel, initramfs: image.clone(), is_build_step: false };
    let mut vm =
        Vm::start(home, vmm, &Launch { machine, image, disk, source, mode: StartMode::Running }).await?;
    let greeted = async {
        while !vm.console_has(GREETING.trim_end()) {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    };
    let silent = |_| error!(Unavailable, "the trial guest did not run");
    let ran = vm.while_alive(async { tokio::time::timeout(DEADLINE, greeted).await.map_err(silent) }).await;
    let confined = vm.cgroup_error.take().map_or(Ok(()), Err);
    vm.destroy().await;
    ran.map(|()| confined)
}

/// Returns an ELF file that both VMMs boot by the PVH protocol. It writes the greeting to the serial port.
fn kernel_elf() -> Vec<u8> {
    const LOAD_ADDRESS: u64 = MIB;
    const NOTE_OFFSET: u64 = 176;
    const NOTE_BYTES: u64 = 24;
    const FILE_BYTES: u64 = 8192;
    const ENTRY: u64 = LOAD_ADDRESS + NOTE_OFFSET + NOTE_BYTES;
    const PT_LOAD: u64 = 1;
    const PT_NOTE: u64 = 4;
    const XEN_ELFNOTE_PHYS32_ENTRY: u32 = 18;

    let mut elf = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    // This is an executable for x86-64, with two program headers that follow the 64 bytes of this header.
    elf.extend([2u16, 62, 1, 0].map(u16::to_le_bytes).as_flattened());
    elf.extend([ENTRY, 64, 0].map(u64::to_le_bytes).as_flattened());
    elf.extend([0u16, 0, 64, 56, 2, 0, 0, 0].map(u16::to_le_bytes).as_flattened());
    for (kind, offset, size) in [(PT_LOAD, 0, FILE_BYTES), (PT_NOTE, NOTE_OFFSET, NOTE_BYTES)] {
        let address = LOAD_ADDRESS + offset;
        elf.extend([kind, offset, address, address, size, size, 4].map(u64::to_le_bytes).as_flattened());
    }
    elf.extend([4, 8, XEN_ELFNOTE_PHYS32_ENTRY].map(u32::to_le_bytes).as_flattened());
    elf.extend(b"Xen\0");
    elf.extend(ENTRY.to_le_bytes());
    // mov dx, 0x3f8; for each byte, mov al, BYTE and out dx, al; then hlt for ever.
    elf.extend([0x66, 0xba, 0xf8, 0x03]);
    elf.extend(GREETING.bytes().flat_map(|byte| [0xb0, byte, 0xee]));
    elf.extend([0xf4, 0xeb, 0xfd]);
    elf.resize(FILE_BYTES as usize, 0);
    elf
}
