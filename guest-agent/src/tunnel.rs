//! Relays a TCP connection to a port of the guest, as a job.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};

use airlock_protocol::Describe;
use airlock_protocol::guest::Failure;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::job::Job;

const READ_SIZE: usize = 64 << 10;

pub async fn run(job: &Job, port: u32) -> Result<(), Failure> {
    let result = job.until_cancelled(async { relay(job, connect(port).await?).await }).await;
    result.flatten().describe(format_args!("port {port} of the sandbox"))
}

async fn connect(port: u32) -> io::Result<TcpStream> {
    let port = u16::try_from(port).map_err(|_| io::ErrorKind::InvalidInput)?;
    match TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await {
        // A server told to bind "localhost" may have taken only ::1.
        Err(first) => TcpStream::connect((Ipv6Addr::LOCALHOST, port)).await.map_err(|_| first),
        connected => connected,
    }
}

async fn relay(job: &Job, mut stream: TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    job.mark_started(0);
    let (mut from_server, mut to_server) = stream.split();
    let upstream = async {
        while let Some(data) = job.read().await? {
            if to_server.write_all(&data).await.is_err() {
                // The server has stopped reading, but its answer may still be on its way.
                job.close_input();
            }
        }
        let _ = to_server.shutdown().await;
        Ok(())
    };
    let downstream = async {
        loop {
            let mut data = Vec::with_capacity(READ_SIZE);
            if from_server.read_buf(&mut data).await? == 0 {
                job.end_output();
                return io::Result::Ok(());
            }
            data.shrink_to_fit();
            job.write(false, data.into()).await?;
        }
    };
    tokio::try_join!(upstream, downstream).map(drop)
}
