//! Answers the kernel's FUSE requests for one mount.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::SystemTime;

use airlock_protocol::volume::request::Kind;
use airlock_protocol::volume::{Attributes, Change, Empty, MAX_WRITE, Make, Read, Write};
use bytes::Bytes;
use fuser::{
    BsdFileFlags, Errno, FileHandle, FopenFlags, Generation, INodeNo, InitFlags, KernelConfig, LockOwner,
    Notifier, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectoryPlus,
    ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs, ReplyWrite, Request, TimeOrNow, WriteFlags,
};

use super::client::Client;
use super::convert::{BLOCK, reply_attr, reply_data, reply_empty, reply_entry, to_kernel, to_nanos};
use super::listing::{CACHE_TIME, Listing};
use super::nodes::{Name, ROOT};

/// A smaller write waits for the host, so that a shell script learns of its error.
const MIN_EARLY_WRITE: usize = 32 << 10;
const STAT: Kind = Kind::Stat(Empty {});

/// One thread makes all the calls, so nobody waits for these locks.
pub struct Filesystem {
    client: Mutex<Client>,
    /// These are by their handles.
    listings: Mutex<HashMap<u64, Listing>>,
    notifier: Arc<OnceLock<Notifier>>,
}

fn name(parent: INodeNo, name: &OsStr) -> Name {
    (parent.0, name.as_bytes().into())
}

fn make(mode: u32, Owner { uid, gid }: Owner, target: &[u8]) -> Kind {
    Kind::Make(Make { mode, uid, gid, target: target.into() })
}

fn is_from_the_agent(request: &Request) -> bool {
    Path::new(&format!("/proc/self/task/{}", request.pid())).exists()
}

/// Only the host knows where an append lands, and what is only written needs no cache.
fn caching(flags: i32) -> FopenFlags {
    match flags & libc::O_ACCMODE {
        libc::O_RDONLY => FopenFlags::FOPEN_NOFLUSH,
        libc::O_RDWR if flags & libc::O_APPEND == 0 => FopenFlags::empty(),
        _ => FopenFlags::FOPEN_DIRECT_IO,
    }
}

impl Filesystem {
    pub fn new(client: Client, notifier: Arc<OnceLock<Notifier>>) -> Self {
        Self { client: client.into(), listings: Mutex::default(), notifier }
    }

    fn client(&self) -> MutexGuard<'_, Client> {
        self.client.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn listings(&self) -> MutexGuard<'_, HashMap<u64, Listing>> {
        self.listings.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Drops what the kernel has cached of a file, if another sandbox may have changed it. After ESTALE, the kernel
    /// looks the name up again.
    fn revalidate(&self, node: INodeNo) -> Result<FopenFlags, Errno> {
        let mut client = self.client();
        let file = client.call(node.0, STAT)?.attributes.ok_or(Errno::EIO)?;
        let known = client.nodes.get(node.0)?;
        if (known.attributes.changed_nanos, known.attributes.size) != (file.changed_nanos, file.size) {
            // A negative offset means only the attributes, which takes no lock that a request could hold.
            let _ = self.notifier.get().map(|notifier| notifier.inval_inode(node, -1, 0));
        }
        let cached_at =
            std::mem::replace(&mut known.cached_at, (!file.is_recent).then_some(file.changed_nanos));
        client.open(node.0);
        Ok(if cached_at == Some(file.changed_nanos) {
            FopenFlags::FOPEN_KEEP_CACHE
        } else {
            FopenFlags::empty()
        })
    }

    fn list(
        &self,
        folder: u64,
        handle: u64,
        cookie: u64,
        reply: &mut ReplyDirectoryPlus,
    ) -> Result<(), Errno> {
        let client = &mut *self.client();
        if client.nodes.is_removed(folder) {
            return Ok(());
        }
        let mut listings = self.listings();
        for entry in listings.get_mut(&handle).ok_or(Errno::EBADF)?.after(client, folder, cookie)? {
            let file = entry.attributes.unwrap_or_default();
            // The kernel counts no lookup for these two.
            let dot = match &entry.name[..] {
                b"." => Some(folder),
                b".." => Some(client.nodes.names(folder).last().map_or(ROOT, |name| name.0)),
                _ => None,
            };
            let node = dot.unwrap_or_else(|| client.nodes.number_for(&file));
            let name = OsStr::from_bytes(&entry.name);
            if reply.add(
                INodeNo(node),
                entry.cookie,
                name,
                &CACHE_TIME,
                &to_kernel(node, &file),
                Generation(0),
            ) {
                break;
            }
            if dot.is_none() {
                client.nodes.insert((folder, entry.name[..].into()), file);
            }
        }
        Ok(())
    }
}

impl fuser::Filesystem for Filesystem {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        let wanted = InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_AUTO_INVAL_DATA
            | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP;
        let _ = config.add_capabilities(wanted & config.capabilities());
        let _ = config.set_max_write(MAX_WRITE as u32);
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, child: &OsStr, reply: ReplyEntry) {
        reply_entry(reply, self.client().look_up(name(parent, child), STAT));
    }

    fn forget(&self, _: &Request, node: INodeNo, lookups: u64) {
        self.client().nodes.forget(node.0, lookups);
    }

    fn getattr(&self, _: &Request, node: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let mut client = self.client();
        let outcome = match client.describe(node.0, STAT) {
            Err(Errno::ESTALE) if client.nodes.is_removed(node.0) => {
                client.nodes.get(node.0).map(|removed| Attributes { links: 0, ..removed.attributes })
            }
            outcome => outcome,
        };
        reply_attr(reply, node, outcome);
    }

    fn setattr(
        &self,
        _: &Request,
        node: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        accessed: Option<TimeOrNow>,
        modified: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let [accessed_nanos, modified_nanos] = [accessed, modified].map(|time| time.map(to_nanos));
        let change = Change { size, mode, uid, gid, accessed_nanos, modified_nanos };
        reply_attr(reply, node, self.client().describe(node.0, Kind::Change(change)));
    }

    fn readlink(&self, _: &Request, node: INodeNo, reply: ReplyData) {
        reply_data(reply, self.client().call(node.0, Kind::ReadLink(Empty {})));
    }

    fn mknod(
        &self,
        _: &Request,
        parent: INodeNo,
        child: &OsStr,
        mode: u32,
        _: u32,
        _: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        reply_entry(reply, self.client().look_up(name(parent, child), make(mode, owner, b"")));
    }

    fn mkdir(
        &self,
        _: &Request,
        parent: INodeNo,
        child: &OsStr,
        mode: u32,
        _: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        reply_entry(
            reply,
            self.client().look_up(name(parent, child), make(libc::S_IFDIR | mode, owner, b"")),
        );
    }

    fn symlink(
        &self,
        _: &Request,
        parent: INodeNo,
        child: &OsStr,
        target: &Path,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let link = make(libc::S_IFLNK | 0o777, owner, target.as_os_str().as_bytes());
        reply_entry(reply, self.client().look_up(name(parent, child), link));
    }

    fn link(&self, _: &Request, node: INodeNo, parent: INodeNo, child: &OsStr, reply: ReplyEntry) {
        reply_entry(reply, self.client().link(node.0, name(parent, child)));
    }

    fn unlink(&self, request: &Request, parent: INodeNo, child: &OsStr, reply: ReplyEmpty) {
        if self.client().is_inherited_upload(&name(parent, child)) && is_from_the_agent(request) {
            return reply.error(Errno::EBUSY);
        }
        reply_empty(reply, self.client().remove(name(parent, child), false));
    }

    fn rmdir(&self, _: &Request, parent: INodeNo, child: &OsStr, reply: ReplyEmpty) {
        reply_empty(reply, self.client().remove(name(parent, child), true));
    }

    fn rename(
        &self,
        _: &Request,
        parent: INodeNo,
        child: &OsStr,
        new_parent: INodeNo,
        new_child: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        reply_empty(reply, self.client().rename(name(parent, child), name(new_parent, new_child), flags));
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        child: &OsStr,
        mode: u32,
        _: u32,
        flags: i32,
        _: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        let mut client = self.client();
        match client.look_up(name(parent, child), make(mode, owner, b"")) {
            Ok((node, file)) => {
                client.open(node);
                if is_from_the_agent(request) {
                    client.note_upload(node);
                }
                reply.created(
                    &CACHE_TIME,
                    &to_kernel(node, &file),
                    Generation(0),
                    FileHandle(0),
                    caching(flags),
                );
            }
            // Another sandbox has just made it. The kernel looks it up again, and checks its permissions.
            Err(Errno::EEXIST) if flags & libc::O_EXCL == 0 => reply.error(Errno::ESTALE),
            Err(error) => reply.error(error),
        }
    }

    fn open(&self, _: &Request, node: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        match self.revalidate(node) {
            Ok(keeps_cache) => reply.opened(FileHandle(0), keeps_cache | caching(flags.0)),
            Err(error) => reply.error(error),
        }
    }

    fn read(
        &self,
        _: &Request,
        node: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        self.client().send(node.0, Kind::Read(Read { offset, length }), |outcome| reply_data(reply, outcome));
    }

    fn write(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        origin: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        // Mapped pages are written after their file's last flush, so nothing would wait for them later.
        let is_mapped = origin.contains(WriteFlags::FUSE_WRITE_CACHE);
        let offset = (is_mapped || flags.0 & libc::O_APPEND == 0).then_some(offset);
        self.client().queue.mapped_writes.fetch_add(is_mapped.into(), Relaxed);
        // An upload must learn of an error before it replaces the old file.
        let may_confirm_early = data.len() >= MIN_EARLY_WRITE
            && !is_mapped
            && flags.0 & libc::O_DSYNC == 0
            && !is_from_the_agent(request);
        match self.client().write(
            node.0,
            Write { offset, data: Bytes::copy_from_slice(data) },
            may_confirm_early,
        ) {
            Ok(()) => reply.written(data.len() as u32),
            Err(error) => reply.error(error),
        }
    }

    fn flush(&self, _: &Request, node: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        reply_empty(reply, self.client().flush(node.0));
    }

    fn fsync(&self, _: &Request, node: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply_empty(reply, self.client().sync(node.0));
    }

    fn release(
        &self,
        _: &Request,
        node: INodeNo,
        _: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.client().release(node.0);
        reply.ok();
    }

    /// The first page is fetched now, since only an open that fails with ESTALE is tried again.
    fn opendir(&self, request: &Request, node: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let handle = request.request_id().0;
        match Listing::fetch(&mut self.client(), node.0, 0) {
            Ok(listing) => {
                self.listings().insert(handle, listing);
                reply.opened(FileHandle(handle), FopenFlags::empty());
            }
            Err(error) => reply.error(error),
        }
    }

    fn readdirplus(
        &self,
        _: &Request,
        node: INodeNo,
        handle: FileHandle,
        cookie: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        match self.list(node.0, handle.0, cookie, &mut reply) {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(error),
        }
    }

    fn fsyncdir(&self, _: &Request, node: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply_empty(reply, self.client().sync(node.0));
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.listings().remove(&handle.0);
        reply.ok();
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        match self.client().call(ROOT, Kind::Space(Empty {})) {
            Ok(space) => {
                let [total, free] = [space.total_bytes, space.free_bytes].map(|bytes| bytes / BLOCK);
                reply.statfs(total, free, free, total, free, BLOCK as u32, 255, BLOCK as u32);
            }
            Err(error) => reply.error(error),
        }
    }
}
