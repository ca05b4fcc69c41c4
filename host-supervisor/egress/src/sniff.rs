//! Reads a connection's first bytes, to learn whether it is TLS, and for which name.

use std::io;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_rustls::rustls::server::Acceptor;

const MAX_HELLO_BYTES: usize = 64 << 10;
/// This counts from the first byte, since the server may be the one to speak first.
const HELLO_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq)]
pub enum Preamble {
    Tls {
        name: Option<String>,
        protocols: Vec<Vec<u8>>,
    },
    /// It is some other protocol, or has no bytes at all.
    Other,
    /// It begins as TLS, but its SNI can't be read. The reason follows "its TLS hello".
    Unreadable(&'static str),
}

/// Also returns the bytes that it read, which the caller must pass on.
pub async fn sniff(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<(Preamble, Bytes)> {
    let mut buffer = BytesMut::with_capacity(4096);
    if stream.read_buf(&mut buffer).await? == 0 {
        return Ok((Preamble::Other, Bytes::new()));
    }
    let reading = tokio::time::timeout(HELLO_TIMEOUT, read_hello(stream, &mut buffer)).await;
    Ok((reading.unwrap_or(Ok(Preamble::Unreadable("was too slow")))?, buffer.freeze()))
}

async fn read_hello(stream: &mut (impl AsyncRead + Unpin), buffer: &mut BytesMut) -> io::Result<Preamble> {
    let mut acceptor = Acceptor::default();
    let mut fed = 0;
    loop {
        // Any kind of record counts, since some servers skip others that come before the hello.
        if !matches!(buffer[..], [20..=23] | [20..=23, 3, ..]) {
            return Ok(Preamble::Other);
        }
        while fed < buffer.len() {
            let Ok(len @ 1..) = acceptor.read_tls(&mut &buffer[fed..]) else {
                return Ok(Preamble::Unreadable("is too long"));
            };
            fed += len;
            match acceptor.accept() {
                Ok(None) => {}
                Ok(Some(accepted)) => {
                    let hello = accepted.client_hello();
                    let name =
                        hello.server_name().map(|name| name.trim_end_matches('.').to_ascii_lowercase());
                    let protocols = hello.alpn().into_iter().flatten().map(Vec::from).collect();
                    return Ok(Preamble::Tls { name, protocols });
                }
                Err(_) => return Ok(Preamble::Unreadable("is malformed, or older than TLS 1.2")),
            }
        }
        if buffer.len() > MAX_HELLO_BYTES {
            return Ok(Preamble::Unreadable("is too long"));
        }
        if stream.read_buf(buffer).await? == 0 {
            return Ok(if buffer.len() == 1 {
                Preamble::Other
            } else {
                Preamble::Unreadable("was cut short")
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;
    use tokio_rustls::rustls::{ClientConnection, RootCertStore};

    use super::*;

    fn hello() -> Vec<u8> {
        let config = crate::settings::tls_client(RootCertStore::empty());
        let mut client = ClientConnection::new(config.into(), "A.test".try_into().unwrap()).unwrap();
        let mut hello = Vec::new();
        client.write_tls(&mut hello).unwrap();
        hello
    }

    /// Sends the bytes one at a time.
    async fn preamble_of(bytes: Vec<u8>) -> Preamble {
        let (mut writer, mut reader) = tokio::io::duplex(1);
        tokio::spawn(async move { writer.write_all(&bytes).await });
        sniff(&mut reader).await.unwrap().0
    }

    #[tokio::test]
    async fn no_way_of_sending_a_hello_hides_its_name() {
        let hello = hello();
        let named = Preamble::Tls { name: Some("a.test".into()), protocols: Vec::new() };
        let in_small_records =
            hello[5..].chunks(7).flat_map(|part| [&[22, 3, 1, 0, part.len() as u8], part].concat()).collect();
        assert_eq!(preamble_of(hello.clone()).await, named);
        assert_eq!(preamble_of(in_small_records).await, named);
        assert_ne!(preamble_of([&[21, 3, 3, 0, 2, 1, 90], &hello[..]].concat()).await, Preamble::Other);
        assert_eq!(preamble_of(hello[..50].into()).await, Preamble::Unreadable("was cut short"));
        assert_eq!(preamble_of(b"SSH-2.0\r\n".into()).await, Preamble::Other);
    }
}
