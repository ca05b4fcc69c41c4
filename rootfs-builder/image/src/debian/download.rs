//! Reads files from a mirror, through the proxy that the environment names.

use std::error::Error as _;
use std::fs::File;
use std::io;
use std::time::Duration;

use reqwest::{Client, Url};
use tokio::runtime::Runtime;

const MAX_ATTEMPTS: u32 = 4;
const BACKOFF: Duration = Duration::from_millis(500);
/// This limits the wait for a connection, a reply, or more of a file.
const TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Downloader {
    client: Client,
    runtime: Runtime,
}

impl Downloader {
    pub(super) fn new() -> io::Result<Self> {
        let client = Client::builder().connect_timeout(TIMEOUT).read_timeout(TIMEOUT).build();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self { client: client.map_err(io::Error::other)?, runtime })
    }

    /// Returns the file, or its first bytes if it is over `max_bytes`. Only a missing one gives `NotFound`.
    pub(super) fn get(&self, url: &str, max_bytes: u64) -> io::Result<Vec<u8>> {
        let url = Url::parse(url).map_err(io::Error::other)?;
        let mut body = Vec::new();
        // apt has both names for a local mirror.
        if matches!(url.scheme(), "file" | "copy") {
            let path = url.to_file_path().map_err(|()| io::Error::other("it names no local file"))?;
            io::copy(&mut io::Read::take(File::open(path)?, max_bytes), &mut body)?;
            return Ok(body);
        }
        let mut attempt = 1;
        loop {
            let Err(error) = self.runtime.block_on(self.read(&url, max_bytes, &mut body)) else {
                return Ok(body);
            };
            let status = error.status().map(|status| status.as_u16());
            if attempt == MAX_ATTEMPTS || error.is_builder() || matches!(status, Some(400..429)) {
                let kind = if status == Some(404) { io::ErrorKind::NotFound } else { io::ErrorKind::Other };
                let error = error.without_url();
                let cause = std::iter::successors(error.source(), |&cause| cause.source()).last();
                return Err(io::Error::new(kind, cause.unwrap_or(&error).to_string()));
            }
            std::thread::sleep(BACKOFF * attempt);
            attempt += 1;
        }
    }

    async fn read(&self, url: &Url, max_bytes: u64, body: &mut Vec<u8>) -> reqwest::Result<()> {
        body.clear();
        let mut response = self.client.get(url.clone()).send().await?.error_for_status()?;
        while (body.len() as u64) < max_bytes
            && let Some(chunk) = response.chunk().await?
        {
            body.extend_from_slice(&chunk);
        }
        Ok(())
    }
}

/// Returns the URL as it may be shown, or left in an image.
pub(super) fn without_login(url: &str) -> String {
    let Ok(mut parsed) = Url::parse(url) else { return url.into() };
    let _ = parsed.set_username("").and_then(|()| parsed.set_password(None));
    parsed.into()
}
