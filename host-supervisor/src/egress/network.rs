//! One running VM's network: its stack, and the link that feeds it.

use std::io;
use std::net::SocketAddrV4;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use airlock_protocol::net;
use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::audit::Entry;
use super::names::Names;
use super::policy::{Destination, Target};
use super::stack::Stack;
use super::{Egress, dns, lock};
use crate::vmm::{Dialer, Io};

const DIAL_DEADLINE: Duration = Duration::from_secs(10);
const SHORTEST_REST: Duration = Duration::from_millis(5);
const LONGEST_REST: Duration = Duration::from_secs(2);
const READ_SIZE: usize = 64 << 10;
pub const MOST_REQUESTS: usize = 512;

/// What a VM's connections share.
pub struct Session {
    pub egress: Arc<Egress>,
    pub names: Mutex<Names>,
    pub lookups: dns::Allowance,
    /// For inspected requests, since one HTTP/2 connection carries many.
    pub requests: Arc<Semaphore>,
}

impl Session {
    pub fn new(egress: Arc<Egress>, names: PathBuf) -> Self {
        let requests = Arc::new(Semaphore::new(MOST_REQUESTS));
        Self { egress, names: Mutex::new(Names::open(names)), lookups: dns::Allowance::default(), requests }
    }

    /// A stand-in address means its name.
    pub fn destination(&self, to: SocketAddrV4) -> Destination {
        let name = lock(&self.names).name_at(*to.ip()).map(|name| Target::Name(name.into()));
        Destination { target: name.unwrap_or(Target::Address((*to.ip()).into())), port: to.port() }
    }

    pub fn record(&self, entry: Entry) {
        self.egress.audit.record(entry);
    }
}

pub struct Network {
    stack: Arc<Stack>,
    dialer: Dialer,
    /// The link's one task, unless it is held.
    link: Mutex<JoinSet<()>>,
}

impl Network {
    /// The guest resets the connections that it had through any earlier network. `names` is the file that
    /// holds its table of stand-in addresses, and `unused` a link that has been dialled already.
    pub fn start(egress: Arc<Egress>, names: PathBuf, dialer: Dialer, unused: Option<Box<dyn Io>>) -> Self {
        let (stack, mut link) = (Arc::new(Stack::new(Session::new(egress, names))), JoinSet::new());
        link.spawn(keep_linked(stack.clone(), dialer.clone(), unused));
        Self { stack, dialer, link: Mutex::new(link) }
    }

    pub async fn dial(dialer: &Dialer) -> Option<Box<dyn Io>> {
        Some(timeout(DIAL_DEADLINE, dialer.dial()).await.ok()?.ok()?.0)
    }

    /// Drops the link, for a snapshot. Connections wait, and TCP resends what was lost.
    pub async fn hold(&self) {
        let mut link = std::mem::take(&mut *lock(&self.link));
        link.shutdown().await;
    }

    pub fn release(&self) {
        let mut link = lock(&self.link);
        if link.is_empty() {
            link.spawn(keep_linked(self.stack.clone(), self.dialer.clone(), None));
        }
    }

    /// Ends every connection.
    pub async fn end(self) {
        self.hold().await;
        self.stack.end().await;
        lock(&self.stack.session.names).close();
    }
}

async fn keep_linked(stack: Arc<Stack>, dialer: Dialer, mut unused: Option<Box<dyn Io>>) {
    let mut rest = SHORTEST_REST;
    loop {
        let link = if unused.is_some() { unused.take() } else { Network::dial(&dialer).await };
        if let Some(mut link) = link {
            let opened = Instant::now();
            if link.write_all(&stack.id).await.is_ok() && link.flush().await.is_ok() {
                let (from_guest, to_guest) = tokio::io::split(link);
                tokio::select! {
                    _ = receive(&stack, from_guest) => {}
                    _ = send(&stack, to_guest) => {}
                }
            }
            if opened.elapsed() > LONGEST_REST {
                rest = SHORTEST_REST;
            }
        }
        sleep(rest).await;
        rest = (2 * rest).min(LONGEST_REST);
    }
}

async fn receive(stack: &Stack, mut link: impl AsyncRead + Unpin) -> io::Result<()> {
    let mut wire = BytesMut::new();
    loop {
        wire.reserve(READ_SIZE);
        if link.read_buf(&mut wire).await? == 0 {
            return Ok(());
        }
        while let Some(packet) = net::take_packet(&mut wire) {
            stack.receive(&packet);
            // A flood from one guest must leave time for the others.
            tokio::task::coop::consume_budget().await;
        }
    }
}

async fn send(stack: &Stack, mut link: impl AsyncWrite + Unpin) -> io::Result<()> {
    let mut wire = BytesMut::new();
    loop {
        stack.outbox.take(&mut wire).await;
        link.write_all(&wire).await?;
        link.flush().await?;
        wire.clear();
    }
}
