//! `forward`: relays a port of this host to a port of the guest, over the control link.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use airlock_client::Sandbox;
use airlock_common::error::{Context, ErrorKind, Result};
use airlock_common::job::Item;
use airlock_protocol::CHUNK;
use airlock_protocol::guest::work;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::client::connect;
use crate::print;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ports {
    local: SocketAddr,
    guest: u16,
}

pub fn parse_ports(text: &str) -> Result<Ports, String> {
    let (local, guest) = text.rsplit_once(':').unwrap_or((text, text));
    let loopback = |port| SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), port);
    let local = local.parse().ok().or(local.trim_start_matches("localhost:").parse().ok().map(loopback));
    let ports =
        local.zip(guest.parse().ok().filter(|&port| port != 0)).map(|(local, guest)| Ports { local, guest });
    ports.ok_or_else(|| "give PORT, LOCAL:PORT or ADDRESS:LOCAL:PORT, such as 8080:80".into())
}

/// Runs until it is killed, or finds the sandbox or the supervisor gone.
pub async fn forward(wanted: &str, ports: Ports) -> Result<()> {
    let sandbox = connect().await?.sandbox(wanted).await?;
    let listening =
        format!("listening on {} (LOCAL:PORT picks another port, and 0:PORT any free one)", ports.local);
    let listener = TcpListener::bind(ports.local).await.context(&listening)?;
    print::line(listener.local_addr().context(listening)?);
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => {
                let stream = accepted.context("accepting a connection")?.0;
                let sandbox = sandbox.clone();
                connections.spawn(async move { forward_connection(&sandbox, stream, ports.guest).await });
            }
            Some(ended) = connections.join_next() => match ended {
                Ok(Err(gone)) if matches!(gone.kind(), ErrorKind::NotFound | ErrorKind::Unavailable) => return Err(gone),
                Ok(Err(error)) => print::note(error),
                _ => {}
            },
        }
    }
}

async fn forward_connection(sandbox: &Sandbox, mut stream: TcpStream, port: u16) -> Result<()> {
    let _ = stream.set_nodelay(true);
    let outcome = relay(sandbox, &mut stream, port).await;
    if outcome.is_err() {
        // The connection is reset, so that the client can't mistake a partial reply for a whole one.
        let _ = rustix::net::sockopt::set_socket_linger(&stream, Some(std::time::Duration::ZERO));
    }
    outcome
}

/// A client that disconnects abruptly is not an error.
async fn relay(sandbox: &Sandbox, stream: &mut TcpStream, port: u16) -> Result<()> {
    let (mut job, mut input) = sandbox.start(work::Kind::Connect(port.into())).await?.with_input()?;
    let (mut from_client, mut to_client) = stream.split();
    let to_guest = async {
        loop {
            let mut data = Vec::with_capacity(CHUNK / 4);
            if from_client.read_buf(&mut data).await? == 0 {
                input.close();
                return std::io::Result::Ok(());
            }
            if input.write(data).await.is_err() {
                return Ok(());
            }
        }
    };
    let from_guest = async {
        loop {
            let written = match job.next().await? {
                Item::Output(output) => to_client.write_all(&output.data).await,
                Item::OutputEnd => to_client.shutdown().await,
                Item::Done(_) => return Ok(()),
            };
            if written.is_err() {
                return Ok(());
            }
        }
    };
    tokio::select! {
        Err(_) = to_guest => Ok(()),
        outcome = from_guest => outcome,
    }
}

#[test]
fn ports_default_to_loopback() {
    for (text, local, guest) in
        [("80", "127.0.0.1:80", 80), ("0:80", "127.0.0.1:0", 80), ("[::1]:8080:80", "[::1]:8080", 80)]
    {
        assert_eq!(parse_ports(text), Ok(Ports { local: local.parse().unwrap(), guest }));
    }
    assert!(["", "0", "http", "1:70000", "host:1:2"].iter().all(|text| parse_ports(text).is_err()));
}
