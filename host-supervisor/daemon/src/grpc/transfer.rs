//! Exports and imports as gRPC streams, so that no request names a file on the host.

use std::io::{self, Write};
use std::sync::Arc;

use airlock_common::error::{Context, Result, error};
use airlock_common::home::Home;
use airlock_common::{OPERATOR, space};
use airlock_core::snapshot::{Snapshot, archive};
use airlock_core::supervisor::Supervisor;
use airlock_protocol::CHUNK;
use airlock_protocol::host::{Chunk, ImportRequest};
use tokio::sync::mpsc;
use tokio::task::block_in_place;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use super::reply::status;

pub type Chunks = ReceiverStream<Result<Chunk, Status>>;

struct Sender(mpsc::Sender<Result<Chunk, Status>>);

impl Write for Sender {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let data = &data[..data.len().min(CHUNK)];
        self.0.blocking_send(Ok(Chunk { data: data.into() })).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn export(home: Home, snapshot: Arc<Snapshot>) -> Chunks {
    let (chunks, stream) = mpsc::channel(4);
    tokio::task::spawn_blocking(move || {
        if let Err(error) = archive::export(&home, &snapshot, Sender(chunks.clone())).context("exporting") {
            let _ = chunks.blocking_send(Err(status(error)));
        }
    });
    stream.into()
}

/// The export is received whole, so that its checksum is checked before any of it is parsed.
pub async fn import(
    supervisor: Arc<Supervisor>,
    mut requests: Streaming<ImportRequest>,
) -> Result<Arc<Snapshot>> {
    let mut next =
        async || requests.message().await.map_err(|_| error!(Unavailable, "the upload was cut off"));
    let ImportRequest { name, trust, data } = next().await?.unwrap_or_default();
    supervisor.snapshots().check_name(&name)?;
    let scratch = supervisor.home().scratch()?;
    let receiving = "receiving the export";
    let path = scratch.path().join("export");
    let mut file = std::fs::File::create(&path).context(receiving)?;
    let mut data = Some(data);
    while let Some(chunk) = data {
        block_in_place(|| {
            space::ensure_room(&file, chunk.len() as u64).and_then(|()| file.write_all(&chunk))
        })
        .context(receiving)?;
        data = next().await?.map(|request| request.data);
    }
    supervisor.import(path, OPERATOR.into(), name, trust).await
}
