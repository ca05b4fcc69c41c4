//! SHA-256 digests, which name all that is cached.

use std::fmt;
use std::io::{self, Read, Write};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::error::printable;

/// A digest is always 64 hex digits, so it is safe in a path.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Digest(String);

impl Digest {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self(hex::encode(Sha256::digest(bytes)))
    }

    pub(crate) fn of_json(value: &impl Serialize) -> Self {
        Self::of(&serde_json::to_vec(value).expect("keys are strings"))
    }

    pub(crate) fn hex(&self) -> &str {
        &self.0
    }

    pub(crate) fn short(&self) -> &str {
        &self.0[..12]
    }
}

impl TryFrom<String> for Digest {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let valid =
            |hex: &&str| hex.len() == 64 && hex.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'));
        let hex = text.strip_prefix("sha256:").filter(valid);
        hex.map(|hex| Self(hex.into()))
            .ok_or_else(|| format!("\"{}\" is not a sha256 digest", printable(&text)))
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "sha256:{}", self.0)
    }
}

/// Hashes and counts what is read from a stream, or written to it.
pub(crate) struct Hashing<S> {
    pub stream: S,
    pub length: u64,
    hash: Sha256,
}

impl<S> Hashing<S> {
    pub(crate) fn new(stream: S) -> Self {
        Self { stream, length: 0, hash: Sha256::new() }
    }

    pub(crate) fn digest(&self) -> Digest {
        Digest(hex::encode(self.hash.clone().finalize()))
    }

    fn record(&mut self, data: &[u8]) -> usize {
        self.hash.update(data);
        self.length += data.len() as u64;
        data.len()
    }
}

impl<S: Read> Read for Hashing<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.read(buffer).map(|count| self.record(&buffer[..count]))
    }
}

impl<S: Write> Write for Hashing<S> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.stream.write(data).map(|count| self.record(&data[..count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}
