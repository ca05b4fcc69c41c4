//! Dispatches the guest's IP packets. None is forwarded: an allowed connection gets a socket on the host.

pub mod datagram;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};

use airlock_common::ids;
use airlock_common::locks::lock;
use airlock_protocol::net::{GUEST, Segment, StackId};
use smoltcp::wire::{IpProtocol, Ipv4Packet, Ipv4Repr, TcpControl};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use self::datagram::Datagram;
use crate::audit::{Entry, Outcome};
use crate::session::Session;
use crate::tcp::{IncomingConnection, Outbox, SocketTable};
use crate::{connection, dns};

const MAX_CONNECTIONS: usize = 512;

/// Dropping this ends every connection.
pub struct Stack {
    pub id: StackId,
    pub outbox: Arc<Outbox>,
    pub session: Arc<Session>,
    sockets: SocketTable,
    slots: Arc<Semaphore>,
    tasks: Mutex<JoinSet<()>>,
}

impl Stack {
    pub fn new(session: Session) -> Self {
        Self {
            id: ids::random(),
            outbox: Arc::default(),
            session: Arc::new(session),
            sockets: SocketTable::default(),
            slots: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            tasks: Mutex::default(),
        }
    }

    /// Returns once every connection's task has ended.
    pub async fn end(&self) {
        let mut tasks = std::mem::take(&mut *lock(&self.tasks));
        tasks.shutdown().await;
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let mut tasks = lock(&self.tasks);
        while tasks.try_join_next().is_some() {}
        tasks.spawn(self.session.egress.share.turns.run(task));
    }

    /// Accepts arbitrary bytes, and never waits.
    pub fn receive(&self, packet: &[u8]) {
        let Ok(ip) = Ipv4Packet::new_checked(packet) else { return };
        let is_unicast_from_guest = |header: Ipv4Repr| {
            let to = header.dst_addr;
            header.src_addr == GUEST && !(to.is_multicast() || to.is_broadcast() || to.is_unspecified())
        };
        if !Ipv4Repr::parse(&ip, &Default::default()).is_ok_and(is_unicast_from_guest)
            || ip.frag_offset() != 0
        {
            return;
        }
        if ip.next_header() == IpProtocol::Tcp {
            return Segment::parse(packet).into_iter().for_each(|segment| self.receive_tcp(segment, packet));
        }
        match Datagram::parse(&ip) {
            Some(query) if query.to.port() == dns::PORT => return self.receive_query(query),
            Some(other) => {
                let to = self.session.destination(other.to);
                self.session.record(
                    Entry::about("connect", &to).denied("it is UDP, and only TCP and DNS are carried"),
                );
            }
            None => {}
        }
        datagram::refusal(&ip).into_iter().for_each(|refusal| self.outbox.push(&refusal));
    }

    fn receive_query(&self, Datagram { guest_port, to, payload }: Datagram) {
        let outbox = self.outbox.clone();
        let answering = dns::answer(&self.session, payload);
        let send = move |answer: Vec<u8>| outbox.push(&datagram::reply(to, guest_port, &answer));
        match answering {
            Ok(pending) => self.spawn(async move { pending.await.into_iter().for_each(send) }),
            Err(refusal) => refusal.into_iter().for_each(send),
        }
    }

    fn receive_tcp(&self, segment: Segment, packet: &[u8]) {
        let key = (segment.from.port(), segment.to);
        let known = lock(&self.sockets).get(&key).cloned();
        let refuse = || self.outbox.push(&segment.refusal().to_packet(&[]));
        match (known, segment.control, segment.ack) {
            (Some(Some(socket)), ..) => socket.receive(&segment, packet),
            (Some(None), ..) | (None, TcpControl::Rst, _) => {}
            (None, TcpControl::Syn, None) if segment.to.port() != 0 => {
                let Ok(slot) = self.slots.clone().try_acquire_owned() else {
                    let entry = Entry::about("connect", &self.session.destination(segment.to));
                    self.session
                        .record(entry.denied(format_args!("{MAX_CONNECTIONS} connections are open already")));
                    return refuse();
                };
                let incoming =
                    IncomingConnection::new(segment, packet, self.outbox.clone(), self.sockets.clone(), slot);
                self.spawn(connection::serve(self.session.clone(), incoming));
            }
            (None, ..) => refuse(),
        }
    }
}
