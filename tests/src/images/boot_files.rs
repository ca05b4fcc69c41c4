//! The files that boot a guest, for tests that start a VM or the agent without a supervisor.

use std::fs;
use std::path::{Path, PathBuf};

use crate::{Cmd, Folder, Home, binary};

pub const KERNEL_FILE: &str = "vmlinux";
pub const ROOT_FILE: &str = "root.erofs";

/// Returns the base image's folder, in a home that has built no other image.
pub fn base_image(home: &Home) -> PathBuf {
    home.path().join("images").join(&home.entries("images")[0])
}

/// Prepares `airlock-rootfs OUT` with the base image's kernel, so that it downloads none.
pub fn standalone(home: &Home, out: &Path) -> Cmd {
    Cmd::new(binary().with_file_name("airlock-rootfs")).arg("--kernel").arg(base_image(home)).arg(out)
}

/// Returns an initramfs with the base image's modules, and the agent as `/init`.
pub fn initramfs(home: &Home) -> Vec<u8> {
    let work = Folder::with("mkdir context; echo FROM scratch >context/Dockerfile");
    standalone(home, &work.join("out")).arg(work.join("context")).ok();
    fs::read(work.join("out/initramfs")).unwrap()
}

/// Extracts `/init` from an initramfs, which is a newc archive.
pub fn agent_in(mut archive: &[u8]) -> &[u8] {
    const HEADER_BYTES: usize = 110;
    loop {
        assert!(archive.starts_with(b"070701"), "the initramfs has no init");
        let field =
            |at: usize| usize::from_str_radix(str::from_utf8(&archive[at..at + 8]).unwrap(), 16).unwrap();
        let name_end = HEADER_BYTES + field(94);
        let start = name_end.next_multiple_of(4);
        let end = start + field(54);
        if &archive[HEADER_BYTES..name_end] == b"init\0" {
            return &archive[start..end];
        }
        archive = &archive[end.next_multiple_of(4)..];
    }
}

/// Makes an empty ext4 disk of 64 MiB.
pub fn create_disk(out: &Path) {
    // A user who isn't root often has no sbin folder on PATH.
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default());
    Cmd::new("mke2fs")
        .env("PATH", path)
        .words("-q -t ext4 -b 4096 -E root_owner=0:0")
        .arg(out)
        .arg("64M")
        .ok();
}
