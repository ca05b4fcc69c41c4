//! One mount's requests to the host, by the nodes that the kernel knows.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use airlock_protocol::volume::request::Kind;
use airlock_protocol::volume::{Attributes, Empty, Remove, Rename, Reply, Request, Write};
use fuser::{Errno, RenameFlags};

use super::nodes::{Name, Nodes, ROOT};
use super::queue::Queue;
use super::unlinked::Unlinked;

#[derive(Default)]
struct OpenFile {
    count: usize,
    unlinked: Option<Unlinked>,
    /// Some writes have been confirmed to the kernel before the host has answered them.
    has_early_writes: bool,
    /// The error of such a write waits here for the next write or sync. A close reports it and leaves it, since a child
    /// process closes what it has inherited, and ignores the result.
    late_error: Arc<AtomicI32>,
    /// The agent made this file for an upload, after so many restores.
    upload_began: Option<u64>,
}

pub struct Client {
    mount: u64,
    pub queue: Arc<Queue>,
    scratch: PathBuf,
    pub nodes: Nodes,
    open: HashMap<u64, OpenFile>,
    /// This counts the changes that the guest has asked for. Each outdates the listings that were fetched before it.
    pub changes: u64,
}

impl Client {
    pub fn new(mount: u64, queue: Arc<Queue>, scratch: PathBuf) -> Self {
        Self { mount, queue, scratch, nodes: Nodes::default(), open: HashMap::new(), changes: 0 }
    }

    fn request(&mut self, path: Vec<u8>, id: u64, kind: Kind) -> Request {
        self.changes += u64::from(kind.is_change());
        Request { number: 0, mount: self.mount, path, id, kind: Some(kind) }
    }

    fn request_about(&mut self, node: u64, kind: Kind) -> Result<Request, Errno> {
        let id = if node == ROOT { 0 } else { self.nodes.get(node)?.attributes.id };
        Ok(self.request(self.nodes.path(node)?, id, kind))
    }

    fn unlinked(&mut self, node: u64) -> Option<&mut Unlinked> {
        self.open.get_mut(&node)?.unlinked.as_mut()
    }

    pub fn call(&mut self, node: u64, kind: Kind) -> Result<Reply, Errno> {
        if let Some(unlinked) = self.unlinked(node) {
            return unlinked.answer(kind);
        }
        loop {
            let request = self.request_about(node, kind.clone());
            match (request.and_then(|request| self.queue.call(request)), self.nodes.names(node)) {
                // Another sandbox has removed one of its hard links.
                (Err(Errno::ESTALE), [_, .., newest]) => _ = self.nodes.unname(&newest.clone()),
                (outcome, _) => return outcome,
            }
        }
    }

    /// As [`Self::call`], but the next request need not wait for this one's reply.
    pub fn send(
        &mut self,
        node: u64,
        kind: Kind,
        on_reply: impl FnOnce(Result<Reply, Errno>) + Send + 'static,
    ) {
        if self.nodes.names(node).len() != 1 {
            return on_reply(self.call(node, kind));
        }
        match self.request_about(node, kind) {
            Ok(request) => self.queue.send(request, on_reply),
            Err(error) => on_reply(Err(error)),
        }
    }

    fn call_at(&mut self, name: &Name, kind: Kind) -> Result<Reply, Errno> {
        let request = self.request(self.nodes.path_to(name)?, 0, kind);
        self.queue.call(request)
    }

    /// Sends a request that the host answers with the node's attributes.
    pub fn describe(&mut self, node: u64, kind: Kind) -> Result<Attributes, Errno> {
        let file = self.call(node, kind)?.attributes.ok_or(Errno::EIO)?;
        self.nodes.get(node)?.attributes = file;
        Ok(file)
    }

    /// Finds or makes what has a name, and counts one lookup of it.
    pub fn look_up(&mut self, name: Name, kind: Kind) -> Result<(u64, Attributes), Errno> {
        let file = self.call_at(&name, kind)?.attributes.ok_or(Errno::EIO)?;
        Ok((self.nodes.insert(name, file), file))
    }

    pub fn link(&mut self, node: u64, name: Name) -> Result<(u64, Attributes), Errno> {
        let file = self.describe(node, Kind::Link(self.nodes.path_to(&name)?))?;
        Ok((self.nodes.insert(name, file), file))
    }

    /// Sends a request that takes `doomed` from its file. If that is open and has no other name, it lives on here.
    fn unlinking(&mut self, doomed: Option<&Name>, at: &Name, kind: Kind) -> Result<(), Errno> {
        let node = doomed.and_then(|name| self.nodes.at(name));
        let node = node.filter(|node| self.open.contains_key(node) && self.nodes.names(*node).len() == 1);
        let copy =
            node.and_then(|node| Unlinked::copy(&self.scratch.clone(), |kind| self.call(node, kind)).ok());
        self.call_at(at, kind)?;
        if let Some(open) = node.and_then(|node| self.open.get_mut(&node)) {
            open.unlinked = copy;
        }
        Ok(())
    }

    pub fn remove(&mut self, name: Name, directory: bool) -> Result<(), Errno> {
        self.unlinking(Some(&name), &name, Kind::Remove(Remove { directory }))?;
        self.nodes.remove(&name);
        Ok(())
    }

    pub fn rename(&mut self, from: Name, to: Name, flags: RenameFlags) -> Result<(), Errno> {
        let rename = Rename { to: self.nodes.path_to(&to)?, flags: flags.bits() };
        self.unlinking(flags.is_empty().then_some(&to), &from, Kind::Rename(rename))?;
        self.nodes.rename(from, to, flags.contains(RenameFlags::RENAME_EXCHANGE));
        Ok(())
    }

    pub fn open(&mut self, node: u64) {
        self.open.entry(node).or_default().count += 1;
    }

    pub fn note_upload(&mut self, node: u64) {
        self.open.entry(node).or_default().upload_began = Some(self.queue.restores.load(Relaxed));
    }

    /// A restore gives up the uploads in its snapshot, but their files are those of the snapshot's source.
    pub fn is_inherited_upload(&self, name: &Name) -> bool {
        let began = self.nodes.at(name).and_then(|node| self.open.get(&node)?.upload_began);
        began.is_some_and(|began| began != self.queue.restores.load(Relaxed))
    }

    pub fn release(&mut self, node: u64) {
        if let Some(mut open) = self.open.remove(&node).filter(|open| open.count > 1) {
            open.count -= 1;
            self.open.insert(node, open);
        }
    }

    /// A write that `may_confirm_early` returns once it is queued. Later requests still see it, since they follow it.
    pub fn write(&mut self, node: u64, write: Write, may_confirm_early: bool) -> Result<(), Errno> {
        self.late_error(node, |error| error.swap(0, Relaxed))?;
        let Some(open) = self.open.get_mut(&node).filter(|_| may_confirm_early) else {
            return self.call(node, Kind::Write(write)).map(drop);
        };
        open.has_early_writes = true;
        let late_error = open.late_error.clone();
        self.send(node, Kind::Write(write), move |reply| {
            reply.err().into_iter().for_each(|error| late_error.store(error.code(), Relaxed));
        });
        Ok(())
    }

    fn late_error(&self, node: u64, read: fn(&AtomicI32) -> i32) -> Result<(), Errno> {
        match self.open.get(&node).map_or(0, |open| read(&open.late_error)) {
            0 => Ok(()),
            code => Err(Errno::from_i32(code)),
        }
    }

    /// Returns once the host has all that was written to the file.
    pub fn flush(&mut self, node: u64) -> Result<(), Errno> {
        if self.open.get_mut(&node).is_some_and(|open| std::mem::take(&mut open.has_early_writes)) {
            let barrier = self.request(Vec::new(), 0, Kind::Stat(Empty {}));
            self.queue.call(barrier)?;
        }
        self.late_error(node, |error| error.load(Relaxed))
    }

    pub fn sync(&mut self, node: u64) -> Result<(), Errno> {
        self.call(node, Kind::Sync(Empty {}))
            .and_then(|_| self.late_error(node, |error| error.swap(0, Relaxed)))
    }
}
