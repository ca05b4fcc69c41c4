//! Holds each request to the host until it has its reply. A new job repeats those that have none.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError, mpsc};

use airlock_protocol::MAX_WINDOW;
use airlock_protocol::framing::{self, Decoder};
use airlock_protocol::volume::{MAX_PENDING, Reply, Request};
use bytes::Bytes;
use fuser::Errno;
use rustix::rand::{GetRandomFlags, getrandom};
use tokio::sync::Notify;

use crate::job::Job;

/// This runs on the agent's main thread, and so must not wait.
type OnReply = Box<dyn FnOnce(Result<Reply, Errno>) + Send>;

#[derive(Default)]
struct State {
    /// This is the number of the oldest request that waits. The host answers in order.
    first: u64,
    pending: VecDeque<(Bytes, OnReply)>,
    is_served: bool,
}

#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    has_room: Condvar,
    added: Notify,
    emptied: Notify,
    pub mapped_writes: AtomicU64,
    /// This counts the times that the guest has started from a snapshot.
    pub restores: AtomicU64,
}

impl Queue {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A guest with no mounts gets no job, so whatever waits then must fail.
    pub fn set_served(&self, is_served: bool) {
        let mut state = self.state();
        if std::mem::replace(&mut state.is_served, is_served) == is_served {
            return;
        }
        // The host remembers numbers from before a cold boot.
        let mut random = [0; 8];
        let _ = getrandom(&mut random, GetRandomFlags::empty());
        state.first = u64::from_ne_bytes(random) >> 16;
        state.pending.drain(..).for_each(|(_, on_reply)| on_reply(Err(Errno::ESTALE)));
        self.has_room.notify_all();
    }

    /// Blocks only while the queue is full.
    pub fn send(&self, request: Request, on_reply: impl FnOnce(Result<Reply, Errno>) + Send + 'static) {
        let is_full = |state: &mut State| {
            let bytes: usize = state.pending.iter().map(|(wire, _)| wire.len()).sum();
            state.pending.len() >= MAX_PENDING || bytes >= MAX_WINDOW / 2
        };
        let mut state =
            self.has_room.wait_while(self.state(), is_full).unwrap_or_else(PoisonError::into_inner);
        if !state.is_served {
            return on_reply(Err(Errno::ESTALE));
        }
        let number = state.first + state.pending.len() as u64;
        state.pending.push_back((framing::encode(&Request { number, ..request }), Box::new(on_reply)));
        drop(state);
        self.added.notify_waiters();
    }

    pub fn call(&self, request: Request) -> Result<Reply, Errno> {
        let (sender, reply) = mpsc::sync_channel(1);
        self.send(request, move |reply| drop(sender.send(reply)));
        reply.recv().unwrap_or(Err(Errno::EIO))
    }

    pub async fn emptied(&self) {
        let emptied = self.emptied.notified();
        if !self.state().pending.is_empty() {
            emptied.await;
        }
    }

    /// Returns when the host abandons the job.
    pub async fn serve(&self, job: &Job) -> io::Result<()> {
        job.mark_started(0);
        tokio::select! {
            ended = self.receive(job) => ended,
            ended = self.transmit(job) => ended,
        }
    }

    async fn transmit(&self, job: &Job) -> io::Result<()> {
        let mut next = 0;
        loop {
            let added = self.added.notified();
            let wire = {
                let state = self.state();
                next = state.first.max(next);
                state.pending.get((next - state.first) as usize).map(|(wire, _)| wire.clone())
            };
            match wire {
                Some(wire) => job.write(false, wire).await.map(|()| next += 1)?,
                None => added.await,
            }
        }
    }

    async fn receive(&self, job: &Job) -> io::Result<()> {
        let mut decoder = Decoder::default();
        while let Some(chunk) = job.read().await? {
            decoder.feed(chunk);
            while let Some(reply) = decoder.decode()? {
                self.deliver(reply);
            }
        }
        Ok(())
    }

    fn deliver(&self, reply: Reply) {
        let mut state = self.state();
        // An older job may have brought this reply already.
        if reply.number != state.first {
            return;
        }
        let Some((_, on_reply)) = state.pending.pop_front() else { return };
        state.first += 1;
        if state.pending.is_empty() {
            self.emptied.notify_waiters();
        }
        drop(state);
        on_reply(if reply.errno == 0 { Ok(reply) } else { Err(Errno::from_i32(reply.errno)) });
        self.has_room.notify_all();
    }
}
