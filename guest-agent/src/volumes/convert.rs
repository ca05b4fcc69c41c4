//! Converts between the host's messages and FUSE's.

use std::time::{Duration, UNIX_EPOCH};

use airlock_protocol::CHUNK;
use airlock_protocol::volume::{Attributes, NOW, Reply};
use fuser::{
    Errno, FileAttr, FileType, Generation, INodeNo, ReplyAttr, ReplyData, ReplyEmpty, ReplyEntry, TimeOrNow,
};

use super::listing::CACHE_TIME;

pub const BLOCK: u64 = 4096;

pub fn to_nanos(time: TimeOrNow) -> i64 {
    let TimeOrNow::SpecificTime(time) = time else { return NOW };
    let clamped = |span: Duration| span.as_nanos().try_into().unwrap_or(i64::MAX);
    time.duration_since(UNIX_EPOCH).map_or_else(|before| -clamped(before.duration()), clamped)
}

pub fn to_kernel(node: u64, file: &Attributes) -> FileAttr {
    let time = |nanos: i64| match Duration::from_nanos(nanos.unsigned_abs()) {
        span if nanos < 0 => UNIX_EPOCH - span,
        span => UNIX_EPOCH + span,
    };
    FileAttr {
        ino: INodeNo(node),
        size: file.size,
        blocks: file.size.div_ceil(BLOCK) * (BLOCK / 512),
        atime: time(file.accessed_nanos),
        mtime: time(file.modified_nanos),
        ctime: time(file.changed_nanos),
        crtime: UNIX_EPOCH,
        kind: match file.mode & libc::S_IFMT {
            libc::S_IFDIR => FileType::Directory,
            libc::S_IFLNK => FileType::Symlink,
            libc::S_IFIFO => FileType::NamedPipe,
            libc::S_IFSOCK => FileType::Socket,
            libc::S_IFCHR => FileType::CharDevice,
            libc::S_IFBLK => FileType::BlockDevice,
            _ => FileType::RegularFile,
        },
        perm: (file.mode & 0o7777) as u16,
        nlink: file.links,
        uid: file.uid,
        gid: file.gid,
        rdev: 0,
        // Programs size their buffers by this, and each small write is a round trip.
        blksize: (CHUNK / 2) as u32,
        flags: 0,
    }
}

pub fn reply_entry(reply: ReplyEntry, outcome: Result<(u64, Attributes), Errno>) {
    match outcome {
        Ok((node, file)) => reply.entry(&CACHE_TIME, &to_kernel(node, &file), Generation(0)),
        Err(error) => reply.error(error),
    }
}

pub fn reply_attr(reply: ReplyAttr, node: INodeNo, outcome: Result<Attributes, Errno>) {
    match outcome {
        Ok(file) => reply.attr(&CACHE_TIME, &to_kernel(node.0, &file)),
        Err(error) => reply.error(error),
    }
}

pub fn reply_data(reply: ReplyData, outcome: Result<Reply, Errno>) {
    match outcome {
        Ok(answer) => reply.data(&answer.data),
        Err(error) => reply.error(error),
    }
}

pub fn reply_empty(reply: ReplyEmpty, outcome: Result<(), Errno>) {
    match outcome {
        Ok(()) => reply.ok(),
        Err(error) => reply.error(error),
    }
}
