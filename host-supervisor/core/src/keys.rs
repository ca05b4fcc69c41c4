//! Who may use the HTTP API: keys, of which only hashes are stored, and the tokens of their sandboxes.

use std::collections::HashMap;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Duration;

use airlock_common::error::{Result, error};
use airlock_common::home::Home;
use airlock_common::ids::{self, Named};
use airlock_common::refusal::Refusal;
use airlock_common::{OPERATOR, key_files, units};
use aws_lc_rs::{constant_time, hmac};
use sha2::{Digest, Sha256};

use crate::records::KeyRecord;
use crate::store::Store;

const SESSION: &str = "session";
const SESSION_LIFETIME: Duration = Duration::from_hours(12);

pub struct Keys {
    store: Arc<Store>,
    signer: hmac::Key,
    index: RwLock<Index>,
}

/// Every request looks here, so nothing in it takes a scan.
#[derive(Default)]
struct Index {
    by_hash: HashMap<String, KeyRecord>,
    counts_by_owner: HashMap<String, usize>,
}

impl Index {
    fn insert(&mut self, key: KeyRecord) {
        self.remove(&key.hash);
        *self.counts_by_owner.entry(key.owner.clone()).or_default() += 1;
        self.by_hash.insert(key.hash.clone(), key);
    }

    fn remove(&mut self, hash: &str) {
        if let Some(key) = self.by_hash.remove(hash) {
            *self.counts_by_owner.entry(key.owner).or_default() -= 1;
        }
    }
}

impl Named for KeyRecord {
    fn id(&self) -> &str {
        &self.id
    }

    fn name(&self) -> &str {
        ""
    }
}

/// A key has 160 random bits, so a quick hash is enough.
fn hash(key: &str) -> String {
    hex::encode(Sha256::digest(key))
}

pub fn constant_time_eq(given: &str, expected: &str) -> bool {
    constant_time::verify_slices_are_equal(given.as_bytes(), expected.as_bytes()).is_ok()
}

impl Keys {
    pub(crate) fn load(home: &Home, store: Arc<Store>) -> Result<Self> {
        let secret = key_files::load_or_create(home, "tokens.key", || Ok(ids::random::<32>().into()))?;
        if secret.len() < 32 {
            return Err(error!(
                Invalid,
                "keys/tokens.key in {} is damaged; delete it to get new tokens",
                home.path().display()
            ));
        }
        let keys =
            Self { store, signer: hmac::Key::new(hmac::HMAC_SHA256, &secret), index: RwLock::default() };
        keys.reload().map(|()| keys)
    }

    pub(crate) fn reload(&self) -> Result<()> {
        let mut index = self.index_mut();
        let keys = self.store.all::<KeyRecord>()?;
        *index = Index::default();
        keys.into_iter().for_each(|key| index.insert(key));
        Ok(())
    }

    fn index(&self) -> RwLockReadGuard<'_, Index> {
        self.index.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn index_mut(&self) -> RwLockWriteGuard<'_, Index> {
        self.index.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the key itself, which can't be had again. With no `owner`, the key is its own owner.
    pub async fn create(&self, owner: &str) -> Result<(KeyRecord, String)> {
        let id = ids::new();
        let key = format!("e2b_{}", hex::encode(ids::random::<20>()));
        let owner = if owner.is_empty() { id.clone() } else { owner.into() };
        ids::check_name(&owner)?;
        if owner == OPERATOR {
            return Err(error!(Invalid, "no key can act as {OPERATOR:?}; choose another owner"));
        }
        let record = KeyRecord { id, owner, hash: hash(&key), created_ms: units::now_ms() };
        self.store.put_always(&[&record]).await?;
        self.store.sync()?;
        self.index_mut().insert(record.clone());
        Ok((record, key))
    }

    /// The oldest comes first.
    pub fn list(&self) -> Vec<KeyRecord> {
        let mut keys: Vec<_> = self.index().by_hash.values().cloned().collect();
        keys.sort_by_key(|key| key.created_ms);
        keys
    }

    pub async fn remove(&self, wanted: &str) -> Result<KeyRecord> {
        let found = ids::find(wanted, self.index().by_hash.values())?.cloned();
        let key = found.ok_or_else(|| Refusal::NoKey.into_error())?;
        self.store.delete(&key).await?;
        self.index_mut().remove(&key.hash);
        self.store.sync().map(|()| key)
    }

    pub fn owner_of(&self, key: &str) -> Option<String> {
        self.index().by_hash.get(&hash(key)).map(|key| key.owner.clone())
    }

    /// Returns a token that a browser can keep in place of the key. It is signed, so every node takes it.
    pub fn open_session(&self, key: &str) -> Option<String> {
        self.owner_of(key)?;
        let claims = format!("{}.{}", hash(key), units::now_ms() + units::millis(SESSION_LIFETIME));
        Some(format!("{claims}.{}", self.token(SESSION, &claims)))
    }

    /// A session ends when it expires, or when its key is removed.
    pub fn owner_of_session(&self, session: &str) -> Option<String> {
        let (claims, signature) = session.rsplit_once('.')?;
        let (hash, expires_ms) = claims.split_once('.')?;
        let is_valid = constant_time_eq(signature, &self.token(SESSION, claims))
            && units::now_ms() < expires_ms.parse().ok()?;
        self.index().by_hash.get(hash).filter(|_| is_valid).map(|key| key.owner.clone())
    }

    /// An owner's tokens work only while it has a key. The operator never has one.
    pub fn has_key(&self, owner: &str) -> bool {
        self.index().counts_by_owner.get(owner).is_some_and(|&count| count > 0)
    }

    /// A token for one purpose. It follows from its subject, so it is not stored, and a fork's differs.
    pub fn token(&self, purpose: &str, subject: &str) -> String {
        hex::encode(hmac::sign(&self.signer, format!("{purpose}\0{subject}").as_bytes()))
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_session_ends_with_its_time_or_its_key() {
    let folder = tempfile::tempdir().unwrap();
    let home = Home::at(folder.path()).unwrap();
    let keys = Keys::load(&home, Store::open(&home).unwrap().into()).unwrap();
    let (record, key) = keys.create("team").await.unwrap();
    keys.create("team").await.unwrap();
    let session = keys.open_session(&key).unwrap();
    assert_eq!(keys.owner_of_session(&session).as_deref(), Some("team"));
    assert!(!session.contains(&key) && keys.open_session("e2b_other").is_none());

    let expired = format!("{}.1", record.hash);
    let signature = keys.token(SESSION, &expired);
    for refused in [format!("{expired}.{signature}"), format!("{expired}9999999999999.{signature}"), key] {
        assert_eq!(keys.owner_of_session(&refused), None);
    }
    keys.remove(&record.id).await.unwrap();
    assert_eq!(keys.owner_of_session(&session), None);
}
