use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use tar::{EntryType, Header};

use crate::on_path;

const APPLETS: &str = "cat chmod chown echo env find head id ln ls mkdir mkfifo mknod mv pwd readlink rm \
                       sh sha256sum sleep sort stat test touch xargs";

/// Finds the host's busybox, if it is static.
pub fn busybox() -> Option<PathBuf> {
    let needs_loader = |bytes: Vec<u8>| bytes[..4096].windows(8).any(|text| text == b"ld-linux");
    on_path("busybox").filter(|path| !needs_loader(std::fs::read(path).unwrap()))
}

/// A tar stream that is being built. Like some tools' layers, it has no end marker.
pub struct Layer {
    tar: tar::Builder<Vec<u8>>,
    owner: (u64, u64),
}

impl Default for Layer {
    fn default() -> Self {
        Self { tar: tar::Builder::new(Vec::new()), owner: (0, 0) }
    }
}

impl Layer {
    /// Busybox and its links, and the user `app`.
    pub fn of_busybox() -> Self {
        let layer = Self::default().file("bin/busybox", 0o755, std::fs::read(busybox().unwrap()).unwrap());
        let layer = layer.file("etc/passwd", 0o644, "root:x:0:0::/:/bin/sh\napp:x:1234:2345::/:/bin/sh\n");
        APPLETS.split(' ').fold(layer, |layer, applet| layer.symlink(&format!("bin/{applet}"), "busybox"))
    }

    pub fn bytes(&self) -> &[u8] {
        self.tar.get_ref()
    }

    /// Sets the owner of the entries that follow.
    pub fn owner(self, uid: u64, gid: u64) -> Self {
        Self { owner: (uid, gid), ..self }
    }

    /// Sets an xattr of the next entry.
    pub fn xattr(mut self, name: &str, value: &[u8]) -> Self {
        self.tar.append_pax_extensions([(&*format!("SCHILY.xattr.{name}"), value)]).unwrap();
        self
    }

    pub fn file(self, path: impl AsRef<[u8]>, mode: u32, data: impl AsRef<[u8]>) -> Self {
        let header = self.header(EntryType::Regular, mode);
        self.add(header, path.as_ref(), data.as_ref())
    }

    pub fn folder(self, path: &str, mode: u32) -> Self {
        let header = self.header(EntryType::Directory, mode);
        self.add(header, path.as_bytes(), b"")
    }

    pub fn whiteout(self, path: &str) -> Self {
        self.file(path, 0, "")
    }

    /// A device or a FIFO.
    pub fn node(self, path: &str, kind: EntryType, major: u32, minor: u32) -> Self {
        let mut header = self.header(kind, 0o660);
        header.set_device_major(major).and_then(|()| header.set_device_minor(minor)).unwrap();
        self.add(header, path.as_bytes(), b"")
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.link(EntryType::Symlink, path, target)
    }

    pub fn hard_link(self, path: &str, target: &str) -> Self {
        self.link(EntryType::Link, path, target)
    }

    fn link(mut self, kind: EntryType, path: &str, target: &str) -> Self {
        let mut header = self.header(kind, 0o777);
        self.tar.append_link(&mut header, path, target).unwrap();
        self
    }

    fn header(&self, kind: EntryType, mode: u32) -> Header {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(self.owner.0);
        header.set_gid(self.owner.1);
        header.set_mtime(1_600_000_000 + self.bytes().len() as u64);
        header.set_size(0);
        header
    }

    fn add(mut self, mut header: Header, path: &[u8], data: &[u8]) -> Self {
        header.set_size(data.len() as u64);
        self.tar.append_data(&mut header, OsStr::from_bytes(path), data).unwrap();
        self
    }
}
