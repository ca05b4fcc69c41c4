//! The requests that change a tree. Each can be tried again after a crash, and then happens once.

use std::io::Write as _;
use std::os::unix::fs::FileExt;

use airlock_common::space;
use airlock_protocol::volume::{Change, MAX_WRITE, Make, NOW, Write};
use rustix::fs::{
    self, AtFlags, CWD, FileType, Mode, OFlags, RenameFlags, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT,
};
use rustix::io::{Errno, Result};

use crate::attributes::Ownership;
use crate::journal::Attempt;
use crate::resolve::{Entry, Inode, SET_ID, errno};
use crate::usage::{BLOCK, Meter, cost, rounded};

pub struct Changing<'a> {
    pub ownership: Ownership,
    pub meter: Meter<'a>,
    pub attempt: Attempt<'a>,
}

/// Says whether all that the file has from `offset` on is the start of `data`, or begins with it.
fn has_begun_at(inode: &Inode, offset: u64, data: &[u8]) -> bool {
    let Some(rest) = inode.stat.stx_size.checked_sub(offset) else { return false };
    let mut found = vec![0; data.len().min(rest as usize)];
    inode.open_file(OFlags::RDONLY).is_ok_and(|file| file.read_exact_at(&mut found, offset).is_ok())
        && data.starts_with(&found)
}

fn timespec(nanos: Option<i64>) -> Timespec {
    match nanos {
        None => Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        Some(NOW) => Timespec { tv_sec: 0, tv_nsec: UTIME_NOW },
        Some(nanos) => {
            Timespec { tv_sec: nanos.div_euclid(1_000_000_000), tv_nsec: nanos.rem_euclid(1_000_000_000) }
        }
    }
}

impl Changing<'_> {
    /// Does a change after which the file has at most `end` bytes, or as many as before.
    fn resizing(
        &mut self,
        inode: &Inode,
        end: u64,
        change: impl FnOnce() -> std::io::Result<()>,
    ) -> Result<()> {
        if let growth @ 1.. = rounded(end).saturating_sub(rounded(inode.stat.stx_size)) {
            self.meter.check_room(growth)?;
        }
        let size = || rounded(inode.stat_now().unwrap_or(inode.stat).stx_size);
        self.meter.track(size, change).map_err(errno)
    }

    pub fn write(&mut self, inode: &Inode, Write { offset, data }: Write) -> Result<()> {
        if data.len() > MAX_WRITE {
            return Err(Errno::INVAL);
        }
        let offset =
            offset.or(self.attempt.earlier_note.filter(|&offset| has_begun_at(inode, offset, &data)));
        let mut file =
            inode.open_to_write(if offset.is_none() { OFlags::APPEND } else { OFlags::empty() })?;
        space::ensure_room(&file, data.len() as u64).map_err(errno)?;
        let start = offset.unwrap_or(inode.stat.stx_size);
        let attempt = self.attempt;
        self.resizing(inode, start.saturating_add(data.len() as u64), || {
            attempt.begin(start);
            if offset.is_none() { file.write_all(&data) } else { file.write_all_at(&data, start) }
        })
    }

    pub fn change(&mut self, inode: Inode, change: Change) -> Result<Inode> {
        let Change { size, mode, uid, gid, accessed_nanos, modified_nanos } = change;
        if let Some(size) = size {
            let file = inode.open_to_write(OFlags::empty())?;
            self.resizing(&inode, size, || file.set_len(size))?;
        }
        if mode.is_some() || self.ownership == Ownership::Mapped && uid.or(gid).is_some() {
            let old = self.ownership.attributes(&inode);
            let mode = mode.map_or(old.mode, |mode| old.mode & !0o7777 | mode & 0o7777);
            self.ownership.set(&inode, uid.unwrap_or(old.uid), gid.unwrap_or(old.gid), mode)?;
        }
        if accessed_nanos.or(modified_nanos).is_some() {
            let times = Timestamps {
                last_access: timespec(accessed_nanos),
                last_modification: timespec(modified_nanos),
            };
            fs::utimensat(CWD, inode.path(), &times, AtFlags::empty())?;
        }
        inode.refreshed()
    }

    /// `add` gives the entry its file, unless an earlier try has.
    fn adding(&mut self, entry: &Entry, add: impl FnOnce() -> Result<()>) -> Result<Inode> {
        match entry.inode() {
            Ok(inode) if self.attempt.earlier_note.is_some() => return Ok(inode),
            Ok(_) => return Err(Errno::EXIST),
            Err(_) => {}
        }
        self.meter.check_room(BLOCK)?;
        space::ensure_room(&entry.parent.fd.try_clone().map_err(errno)?.into(), BLOCK).map_err(errno)?;
        self.attempt.begin(0);
        self.meter.track(|| cost(&[entry]), add)?;
        entry.inode()
    }

    pub fn make(&mut self, entry: &Entry, Make { mode, uid, gid, target }: Make) -> Result<Inode> {
        let kind = match FileType::from_raw_mode(mode) {
            kind @ (FileType::RegularFile | FileType::Directory | FileType::Symlink) => kind,
            // Only the guest's kernel gives these a meaning, so an empty file can stand for them.
            FileType::Fifo | FileType::Socket if self.ownership == Ownership::Mapped => FileType::RegularFile,
            _ => return Err(Errno::PERM),
        };
        let Entry { parent, name } = entry;
        let new_file = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let inode = self.adding(entry, || match kind {
            FileType::Directory => fs::mkdirat(&parent.fd, *name, Mode::RWXU),
            FileType::Symlink => fs::symlinkat(&target[..], &parent.fd, *name),
            _ => fs::openat(&parent.fd, *name, new_file, Mode::RUSR | Mode::WUSR).map(drop),
        })?;
        if inode.kind() != kind {
            return Err(Errno::EXIST);
        }
        self.ownership.inherit(&inode, parent);
        self.ownership.set(&inode, uid, gid, mode)?;
        inode.refreshed()
    }

    pub fn link(&mut self, inode: &Inode, entry: &Entry) -> Result<Inode> {
        if !matches!(inode.kind(), FileType::RegularFile | FileType::Symlink)
            || inode.mode().intersects(SET_ID)
        {
            return Err(Errno::PERM);
        }
        self.adding(entry, || {
            fs::linkat(CWD, inode.path(), &entry.parent.fd, entry.name, AtFlags::SYMLINK_FOLLOW)
        })
    }

    /// `take` takes the first entry's file away from it, unless an earlier try has.
    fn taking(&mut self, entries: &[&Entry], take: impl FnOnce() -> Result<()>) -> Result<()> {
        let id = entries[0].inode().map(|inode| inode.id());
        if self.attempt.earlier_note.is_some_and(|earlier| id != Ok(earlier)) {
            return Ok(());
        }
        self.attempt.begin(id?);
        self.meter.track(|| cost(entries), take)
    }

    pub fn remove(&mut self, entry: &Entry, is_folder: bool) -> Result<()> {
        let flags = if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        self.taking(&[entry], || fs::unlinkat(&entry.parent.fd, entry.name, flags))
    }

    pub fn rename(&mut self, from: &Entry, to: &Entry, flags: u32) -> Result<()> {
        let flags = RenameFlags::from_bits_retain(flags);
        // A whiteout would be a device.
        if !(RenameFlags::NOREPLACE | RenameFlags::EXCHANGE).contains(flags) {
            return Err(Errno::INVAL);
        }
        // A rename can make its new folder grow.
        if from.parent.id() != to.parent.id() {
            self.meter.check_room(0)?;
        }
        self.taking(&[from, to], || {
            fs::renameat_with(&from.parent.fd, from.name, &to.parent.fd, to.name, flags)
        })
    }
}
