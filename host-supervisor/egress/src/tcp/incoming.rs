//! A connection that the guest has asked for, and the table of all its connections.

use std::collections::HashMap;
use std::net::SocketAddrV4;
use std::pin::pin;
use std::sync::{Arc, Mutex};

use airlock_common::locks::lock;
use airlock_protocol::net::Segment;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::outbox::Outbox;
use super::socket::{CloseReason, PEER_TIMEOUT, RESET_GRACE, Socket, Stream, Traffic};

/// The key is the guest's port and the destination. A connection has no socket until it is allowed.
pub type SocketTable = Arc<Mutex<HashMap<(u16, SocketAddrV4), Option<Arc<Socket>>>>>;

/// Dropping this without accepting it refuses the connection.
pub struct IncomingConnection {
    syn: Segment,
    packet: Vec<u8>,
    outbox: Arc<Outbox>,
    sockets: SocketTable,
    is_finished: bool,
    _slot: OwnedSemaphorePermit,
}

impl IncomingConnection {
    /// Enters the connection in `sockets`, so that a repeated SYN is ignored.
    pub fn new(
        syn: Segment,
        packet: &[u8],
        outbox: Arc<Outbox>,
        sockets: SocketTable,
        slot: OwnedSemaphorePermit,
    ) -> Self {
        let incoming = Self { syn, packet: packet.into(), outbox, sockets, is_finished: false, _slot: slot };
        lock(&incoming.sockets).insert(incoming.key(), None);
        incoming
    }

    pub fn to(&self) -> SocketAddrV4 {
        self.syn.to
    }

    fn key(&self) -> (u16, SocketAddrV4) {
        (self.syn.from.port(), self.syn.to)
    }

    /// Accepts the connection, and returns once it is over. If the guest resets it, `serve` is dropped.
    pub async fn accept<F: Future<Output = ()>>(
        mut self,
        send_bytes: usize,
        traffic: Arc<Traffic>,
        serve: impl FnOnce(Stream) -> F,
    ) {
        let socket = Socket::from_syn(&self.syn, &self.packet, self.outbox.clone(), send_bytes);
        lock(&self.sockets).insert(self.key(), Some(socket.clone()));
        let mut serving = pin!(async {
            if let Some(stream) = socket.established(traffic).await {
                serve(stream).await;
            }
            socket.abandon();
        });
        let mut driving = pin!(socket.drive());
        let unfinished = tokio::select! {
            biased;
            () = &mut serving => {
                driving.await;
                None
            }
            close_reason = &mut driving => Some(close_reason),
        };
        // The guest may use the port again now.
        lock(&self.sockets).remove(&self.key());
        self.is_finished = true;
        if let Some(close_reason) = unfinished {
            let _ = timeout(
                if close_reason == CloseReason::Closed { PEER_TIMEOUT } else { RESET_GRACE },
                serving,
            )
            .await;
        }
    }
}

impl Drop for IncomingConnection {
    fn drop(&mut self) {
        if !self.is_finished {
            lock(&self.sockets).remove(&self.key());
            self.outbox.push(&self.syn.refusal().to_packet(&[]));
        }
    }
}
