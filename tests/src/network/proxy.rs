//! An HTTP proxy that takes CONNECT, for loopback only.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};

/// `user:pass`
const CREDENTIALS: &str = "Basic dXNlcjpwYXNz";

type Targets = Arc<Mutex<Vec<String>>>;

pub struct Proxy {
    pub address: SocketAddr,
    targets: Targets,
}

impl Proxy {
    pub(super) async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let targets = Targets::default();
        let shared = targets.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(tunnel(BufReader::new(client), shared.clone()));
            }
        });
        Self { address, targets }
    }

    /// Returns the targets that clients have asked for since the last call.
    pub fn take_targets(&self) -> Vec<String> {
        std::mem::take(&mut self.targets.lock().unwrap())
    }
}

async fn tunnel(mut client: BufReader<TcpStream>, targets: Targets) -> io::Result<()> {
    let mut head = String::new();
    while client.read_line(&mut head).await? > 2 {}
    let target = head.strip_prefix("CONNECT ").and_then(|rest| rest.split(' ').next()).unwrap_or(&head);
    targets.lock().unwrap().push(target.into());
    let target = target.parse().ok().filter(|target: &SocketAddr| target.ip().is_loopback());
    let Some(target) = target.filter(|_| head.contains(CREDENTIALS)) else {
        return client.write_all(b"HTTP/1.1 407 Who are you\r\n\r\n").await;
    };
    let mut server = TcpStream::connect(target).await?;
    client.write_all(b"HTTP/1.1 200 Connected\r\n\r\n").await?;
    copy_bidirectional(&mut client, &mut server).await.map(drop)
}
