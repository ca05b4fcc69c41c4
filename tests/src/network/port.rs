//! A TCP listener that a test serves by hand.

use std::net::{TcpListener, TcpStream};

use tokio::net::TcpSocket;

use crate::{DEADLINE, eventually};

pub struct Port(TcpListener);

impl Port {
    pub fn on(address: &str) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        listener.set_nonblocking(true).unwrap();
        Self(listener)
    }

    /// A port on loopback that refuses connections for as long as the socket is kept.
    pub fn closed() -> (TcpSocket, u16) {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let number = socket.local_addr().unwrap().port();
        (socket, number)
    }

    pub fn number(&self) -> u16 {
        self.0.local_addr().unwrap().port()
    }

    #[track_caller]
    pub fn accept(&self) -> TcpStream {
        let mut accepted = None;
        eventually("a connection", || {
            accepted = self.0.accept().ok();
            accepted.is_some()
        });
        let (stream, _) = accepted.unwrap();
        stream.set_read_timeout(Some(DEADLINE / 4)).unwrap();
        stream
    }

    #[track_caller]
    pub fn assert_no_connection(&self) {
        let reached = self.0.accept().map(|(stream, _)| stream.local_addr());
        assert!(reached.is_err(), "a connection got out, to {reached:?}");
    }
}
