//! One running VM's network: its stack, and the link that feeds it.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use airlock_common::link::{Dialer, Io};
use airlock_common::locks::lock;
use airlock_common::task::BoxFuture;
use airlock_protocol::net;
use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::egress::Egress;
use crate::session::Session;
use crate::stack::Stack;

const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
const MIN_BACKOFF: Duration = Duration::from_millis(5);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
const READ_SIZE: usize = 64 << 10;

pub struct Network {
    stack: Arc<Stack>,
    dialer: Dialer,
    /// This holds the link's one task, and is empty between `hold` and `release`.
    link: Mutex<JoinSet<()>>,
}

impl Network {
    /// The guest resets the connections that it had through any earlier network. `names_file` holds its
    /// table of synthetic IPs, and `first_link` is a link that has been dialled already.
    pub fn start(
        egress: Arc<Egress>,
        names_file: PathBuf,
        dialer: Dialer,
        first_link: Option<Box<dyn Io>>,
    ) -> Self {
        let stack = Arc::new(Stack::new(Session::new(egress, names_file)));
        let mut link = JoinSet::new();
        link.spawn(link_task(&stack, &dialer, first_link));
        Self { stack, dialer, link: Mutex::new(link) }
    }

    pub async fn dial(dialer: &Dialer) -> Option<Box<dyn Io>> {
        Some(timeout(DIAL_TIMEOUT, dialer.dial()).await.ok()?.ok()?.0)
    }

    /// Drops the link, for a snapshot. Connections wait, and TCP resends what was lost.
    pub async fn hold(&self) {
        let mut link = std::mem::take(&mut *lock(&self.link));
        link.shutdown().await;
    }

    pub fn release(&self) {
        let mut link = lock(&self.link);
        if link.is_empty() {
            link.spawn(link_task(&self.stack, &self.dialer, None));
        }
    }

    /// Ends every connection.
    pub async fn end(self) {
        self.hold().await;
        self.stack.end().await;
        lock(&self.stack.session.names).close();
    }
}

fn link_task(stack: &Arc<Stack>, dialer: &Dialer, first_link: Option<Box<dyn Io>>) -> BoxFuture<'static, ()> {
    stack.session.egress.share.turns.run(maintain_link(stack.clone(), dialer.clone(), first_link))
}

async fn maintain_link(stack: Arc<Stack>, dialer: Dialer, mut first_link: Option<Box<dyn Io>>) {
    let mut backoff = MIN_BACKOFF;
    loop {
        let link = if first_link.is_some() { first_link.take() } else { Network::dial(&dialer).await };
        if let Some(mut link) = link {
            let opened = Instant::now();
            if link.write_all(&stack.id).await.is_ok() && link.flush().await.is_ok() {
                let (from_guest, to_guest) = tokio::io::split(link);
                tokio::select! {
                    _ = receive(&stack, from_guest) => {}
                    _ = send(&stack, to_guest) => {}
                }
            }
            if opened.elapsed() > MAX_BACKOFF {
                backoff = MIN_BACKOFF;
            }
        }
        sleep(backoff).await;
        backoff = (2 * backoff).min(MAX_BACKOFF);
    }
}

async fn receive(stack: &Stack, mut link: impl AsyncRead + Unpin) -> io::Result<()> {
    let mut buffer = BytesMut::new();
    loop {
        buffer.reserve(READ_SIZE);
        if link.read_buf(&mut buffer).await? == 0 {
            return Ok(());
        }
        while let Some(packet) = net::take_packet(&mut buffer) {
            stack.receive(&packet);
            // A turn can end only between polls, so a flood must not make one long.
            tokio::task::coop::consume_budget().await;
        }
    }
}

async fn send(stack: &Stack, mut link: impl AsyncWrite + Unpin) -> io::Result<()> {
    let mut buffer = BytesMut::new();
    loop {
        stack.outbox.take(&mut buffer).await;
        for run in net::runs(&buffer) {
            link.write_all(run).await?;
        }
        link.flush().await?;
        buffer.clear();
    }
}
