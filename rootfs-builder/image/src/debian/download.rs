//! Reads files from a mirror, through the proxy that the environment names.

use std::error::Error as _;
use std::fs::File;
use std::io::{self, Read};
use std::sync::mpsc;
use std::time::Duration;

use reqwest::{Client, Url};

const MAX_ATTEMPTS: u32 = 4;
const BACKOFF: Duration = Duration::from_millis(500);
/// This limits the wait for a connection, a reply, or more of a file.
const TIMEOUT: Duration = Duration::from_secs(30);

type Job = (Url, u64, mpsc::Sender<reqwest::Result<Vec<u8>>>);

/// Its runtime has a thread of its own, since a caller may be inside another runtime.
pub(super) struct Downloader(mpsc::Sender<Job>);

impl Downloader {
    pub(super) fn new() -> io::Result<Self> {
        let client = Client::builder().connect_timeout(TIMEOUT).read_timeout(TIMEOUT).build();
        let client = client.map_err(io::Error::other)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (sender, jobs) = mpsc::channel::<Job>();
        std::thread::spawn(move || {
            for (url, max_bytes, reply) in jobs {
                let _ = reply.send(runtime.block_on(read(&client, url, max_bytes)));
            }
        });
        Ok(Self(sender))
    }

    /// Returns the file, or its first bytes if it is over `max_bytes`. Only a missing one gives `NotFound`.
    pub(super) fn get(&self, url: &str, max_bytes: u64) -> io::Result<Vec<u8>> {
        let url = Url::parse(url).map_err(io::Error::other)?;
        // apt has both names for a local mirror.
        if matches!(url.scheme(), "file" | "copy") {
            let path = url.to_file_path().map_err(|()| io::Error::other("it names no local file"))?;
            let mut body = Vec::new();
            return File::open(path)?.take(max_bytes).read_to_end(&mut body).map(|_| body);
        }
        let mut attempt = 1;
        loop {
            let (reply, outcome) = mpsc::channel();
            let _ = self.0.send((url.clone(), max_bytes, reply));
            let error = match outcome.recv().map_err(io::Error::other)? {
                Ok(body) => return Ok(body),
                Err(error) => error.without_url(),
            };
            let status = error.status().map(|status| status.as_u16());
            if attempt == MAX_ATTEMPTS || error.is_builder() || matches!(status, Some(400..429)) {
                let kind = if status == Some(404) { io::ErrorKind::NotFound } else { io::ErrorKind::Other };
                let cause = std::iter::successors(error.source(), |&cause| cause.source()).last();
                return Err(io::Error::new(kind, cause.unwrap_or(&error).to_string()));
            }
            std::thread::sleep(BACKOFF * attempt);
            attempt += 1;
        }
    }
}

async fn read(client: &Client, url: Url, max_bytes: u64) -> reqwest::Result<Vec<u8>> {
    let mut response = client.get(url).send().await?.error_for_status()?;
    let mut body = Vec::new();
    while (body.len() as u64) < max_bytes
        && let Some(chunk) = response.chunk().await?
    {
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

/// Returns the URL as it may be shown, or left in an image.
pub(super) fn without_login(url: &str) -> Option<String> {
    let mut parsed = Url::parse(url).ok()?;
    let _ = parsed.set_username("").and_then(|()| parsed.set_password(None));
    // What is left of a password that has a bare `/`, `?` or `#` would be taken for the path.
    let has_login = parsed.as_str().contains('@') && !matches!(parsed.scheme(), "file" | "copy");
    (!has_login).then(|| parsed.into())
}
