//! The download of one blob into the cache, over as many attempts as it takes.

use std::io::Write;
use std::time::{Duration, Instant};

use reqwest::StatusCode;

use super::endpoint::Endpoint;
use super::retry::Failure;
use crate::cache::{BlobWriter, Cache};
use crate::digest::Digest;
use crate::error::At;
use crate::{Error, Host};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct BlobRequest<'a> {
    pub digest: &'a Digest,
    pub size: u64,
    /// Progress lines and errors call the blob by this.
    pub name: String,
}

pub(super) struct Download<'a> {
    blob: &'a BlobRequest<'a>,
    cache: &'a Cache,
    host: &'a dyn Host,
    writer: BlobWriter,
}

impl<'a> Download<'a> {
    pub(super) fn start(
        blob: &'a BlobRequest<'a>,
        cache: &'a Cache,
        host: &'a dyn Host,
    ) -> Result<Self, Error> {
        host.progress(&format!("{}: downloading {}", blob.name, format_size(blob.size)));
        Ok(Self { blob, cache, host, writer: cache.blob_writer()? })
    }

    /// Goes on where the last attempt ended, if the endpoint supports ranges.
    pub(super) async fn resume(&mut self, endpoint: &Endpoint) -> Result<(), Failure> {
        let BlobRequest { digest, size, name } = self.blob;
        let mut response = endpoint.blob(digest, self.writer.length).await?;
        if response.status() != StatusCode::PARTIAL_CONTENT && self.writer.length > 0 {
            self.writer = self.cache.blob_writer()?;
        }
        let is_resumed = self.writer.length > 0;
        let mut reported = Instant::now();
        while self.writer.length < *size {
            let Ok(Some(chunk)) = response.chunk().await else {
                return Err(Failure::busy(format!("the download from {} ended early", endpoint.peer.name)));
            };
            self.writer.write_all(&chunk).at(self.cache.folder())?;
            if reported.elapsed() > PROGRESS_INTERVAL {
                reported = Instant::now();
                let done = format_size(self.writer.length);
                self.host.progress(&format!("{name}: {done} of {}", format_size(*size)));
            }
        }
        if self.writer.digest() == **digest {
            return Ok(());
        }
        self.writer = self.cache.blob_writer()?;
        let mismatch = endpoint.mismatch(digest);
        // The bad bytes may be those of an earlier attempt, from another endpoint.
        Err(if is_resumed { Failure::busy(mismatch.to_string()) } else { mismatch })
    }

    pub(super) fn commit(self) -> Result<(), Error> {
        self.cache.commit(self.writer).map(drop)
    }
}

fn format_size(bytes: u64) -> String {
    match bytes {
        ..1_000_000 => format!("{} kB", bytes.div_ceil(1000)),
        _ => format!("{:.1} MB", bytes as f64 / 1e6),
    }
}
