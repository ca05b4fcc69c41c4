//! Files in the bucket, as compressed and encrypted chunks that are known by their hashes.
//!
//! An upload packs the chunks that its base lacks into objects, and ends with a manifest. Every object's name
//! begins with `UPLOAD/`, so no two uploads write the same one, and ends with `.enc` if it is encrypted.
//!
//! Nothing that the bucket returns is trusted. etcd holds a manifest's name, which holds the SHA-256 of the
//! object. The manifest holds its packs' names and its chunks' hashes. So whoever can write to the bucket can
//! destroy data, but can't change it, swap it, or have it read as if it were not encrypted.

mod cipher;
mod client;
mod download;
mod manifest;
#[cfg(test)]
mod tests;
mod upload;

pub use self::cipher::{Key, RootKey, is_encrypted};
pub use self::client::Bucket;
pub use self::manifest::Manifest;
