//! The bucket's keys, and AES-256-GCM under them.
//!
//! HKDF-SHA256 leads from `keys/secrets.key` to a key for each owner and each image, and from that and a random
//! value to a key for each object. A nonce is an offset in its object, so none is used twice, and no key
//! encrypts more than one pack, however many chunks an owner stores.

use airlock_common::error::{Context, Result};
use airlock_common::home::Home;
use airlock_common::{ids, key_files};
use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::hkdf::{HKDF_SHA256, KeyType, Okm, Prk, Salt};
use sha2::{Digest, Sha256};

pub(super) const ENCRYPTED_SUFFIX: &str = ".enc";
const SALT_LEN: usize = 32;

pub fn is_encrypted(object: &str) -> bool {
    object.ends_with(ENCRYPTED_SUFFIX)
}

fn derive<L: KeyType, K: for<'a> From<Okm<'a, L>>>(from: &Prk, purpose: &str, name: &[u8], len: L) -> K {
    let info = [purpose.as_bytes(), &b"\0"[..], name];
    K::from(from.expand(&info, len).expect("HKDF can give one key's length"))
}

pub struct RootKey {
    root: Prk,
    secret_hash: [u8; 32],
}

impl RootKey {
    /// On a new home this runs before the gateway, which would make the same file.
    pub fn open(home: &Home) -> Result<Self> {
        let secret = key_files::load_or_create(home, "secrets.key", || Ok(ids::random::<32>().into()))?;
        Ok(Self::new(&secret))
    }

    pub(super) fn new(secret: &[u8]) -> Self {
        let root = Salt::new(HKDF_SHA256, b"airlock bucket").extract(secret);
        Self { root, secret_hash: Sha256::digest(secret).into() }
    }

    pub fn is_from(&self, secret: &[u8]) -> bool {
        Sha256::digest(secret)[..] == self.secret_hash
    }

    pub fn of_owner(&self, owner: &str) -> Key {
        Key(derive(&self.root, "owner", owner.as_bytes(), HKDF_SHA256))
    }

    /// Owners share built-in and published images, so an image has a key of its own, and is stored once.
    pub fn of_image(&self, image: &str) -> Key {
        Key(derive(&self.root, "image", image.as_bytes(), HKDF_SHA256))
    }
}

/// The key of one owner, or of one image.
#[derive(Clone)]
pub struct Key(Prk);

impl Key {
    fn cipher(&self, purpose: &str, name: &[u8]) -> Cipher {
        let key: UnboundKey = derive(&self.0, purpose, name, &AES_256_GCM);
        Cipher(LessSafeKey::new(key))
    }

    /// A pack's name is random.
    pub(super) fn for_pack(&self, name: &str) -> Cipher {
        self.cipher("pack", name.as_bytes())
    }

    /// A manifest's name is the hash of the result, so the random value goes in front instead.
    pub(super) fn encrypt_manifest(&self, mut data: Vec<u8>) -> Result<Vec<u8>> {
        let salt = ids::random::<SALT_LEN>();
        self.cipher("manifest", &salt).encrypt(0, &mut data)?;
        Ok([&salt[..], &data].concat())
    }

    pub(super) fn decrypt_manifest<'a>(&self, object: &'a mut [u8]) -> Option<&'a [u8]> {
        let (salt, data) = object.split_at_mut_checked(SALT_LEN)?;
        self.cipher("manifest", salt).decrypt(0, data)
    }
}

/// The key of one object.
pub(super) struct Cipher(LessSafeKey);

fn nonce(offset: u64) -> Nonce {
    let mut nonce = [0; NONCE_LEN];
    nonce[NONCE_LEN - 8..].copy_from_slice(&offset.to_be_bytes());
    Nonce::assume_unique_for_key(nonce)
}

impl Cipher {
    /// Appends the tag, so the next offset is always greater.
    pub fn encrypt(&self, offset: u64, data: &mut Vec<u8>) -> Result<()> {
        self.0.seal_in_place_append_tag(nonce(offset), Aad::empty(), data).context("encrypting")
    }

    pub fn decrypt<'a>(&self, offset: u64, data: &'a mut [u8]) -> Option<&'a [u8]> {
        self.0.open_in_place(nonce(offset), Aad::empty(), data).ok().map(|data| &*data)
    }
}
