//! Encrypts secrets' sources at rest, with AES-256-GCM.

use airlock_common::error::{Context, Result, error};
use airlock_common::home::Home;
use airlock_common::{ids, key_files};
use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

use super::record::SecretRecord;
use super::source::Source;

const KEY_FILE: &str = "secrets.key";

pub struct Seal(LessSafeKey);

/// Whoever can change the records but not read the key can't aim a value at another host.
fn associated_data(record: &SecretRecord) -> Aad<String> {
    let mut data = serde_json::json!([record.id, record.hosts, record.header, record.basic_user]).to_string();
    // A record from before these two fields must still open.
    if record.query.is_some() || record.service.is_some() {
        data += &serde_json::json!([record.query, record.service]).to_string();
    }
    Aad::from(data)
}

impl Seal {
    pub fn open(home: &Home) -> Result<Self> {
        let key = key_files::load_or_create(home, KEY_FILE, || Ok(ids::random::<32>().into()))?;
        let damaged = |_| {
            error!(
                Invalid,
                "keys/{KEY_FILE} in {} is damaged; restore it, or delete it and set each secret again",
                home.path().display()
            )
        };
        UnboundKey::new(&AES_256_GCM, &key).map(|key| Self(LessSafeKey::new(key))).map_err(damaged)
    }

    /// Returns the nonce, then the ciphertext, in hex.
    pub fn seal(&self, record: &SecretRecord, source: &Source) -> Result<String> {
        let nonce = ids::random::<NONCE_LEN>();
        let mut text = serde_json::to_vec(source).context("sealing the secret")?;
        self.0
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), associated_data(record), &mut text)
            .context("sealing the secret")?;
        Ok(hex::encode([&nonce[..], &text].concat()))
    }

    pub fn unseal(&self, record: &SecretRecord) -> Result<Source> {
        let open = || {
            let mut sealed = hex::decode(&record.sealed).ok()?;
            let (nonce, text) = sealed.split_first_chunk_mut()?;
            let text = self
                .0
                .open_in_place(Nonce::assume_unique_for_key(*nonce), associated_data(record), text)
                .ok()?;
            serde_json::from_slice(text).ok()
        };
        open().ok_or_else(|| {
            error!(Refused, "keys/{KEY_FILE} does not open it; restore that file, or set the secret again")
        })
    }
}

#[test]
fn a_sealed_value_opens_only_for_its_own_hosts() {
    let folder = tempfile::tempdir().unwrap();
    let seal = Seal::open(&Home::at(folder.path()).unwrap()).unwrap();
    let mut record = SecretRecord { hosts: vec!["a.test".into()], ..SecretRecord::default() };
    record.sealed = seal.seal(&record, &Source::Value("hush".into())).unwrap();
    assert!(matches!(seal.unseal(&record), Ok(Source::Value(value)) if value == "hush"));
    assert!(seal.unseal(&SecretRecord { query: Some("q".into()), ..record.clone() }).is_err());
    record.hosts.push("b.test".into());
    assert!(seal.unseal(&record).is_err());
}
