//! Holds every owner's secrets in memory. The caller stores their records.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use airlock_common::error::{Result, error};
use airlock_common::home::Home;
use airlock_common::locks::lock;
use airlock_common::refusal::Refusal;
use airlock_common::units;
use hyper::header::AUTHORIZATION;

use super::record::SecretRecord;
use super::seal::Seal;
use super::secret::{DEFAULT_HEADER, Secret, VALUE_MARK};
use super::source::Source;

pub struct NewSecret {
    pub owner: String,
    pub name: String,
    /// With no hosts, the secret goes only where a header rule names it.
    pub hosts: Vec<String>,
    /// If this is empty, the secret is sent as a bearer token.
    pub header: String,
    pub basic_user: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub source: Source,
}

pub struct Secrets {
    pub(super) seal: Seal,
    by_id: Mutex<BTreeMap<String, Arc<Secret>>>,
}

fn secret_id(owner: &str, name: &str) -> String {
    format!("{owner}/{name}")
}

impl Secrets {
    pub(crate) fn open(home: &Home) -> Result<Self> {
        Ok(Self { seal: Seal::open(home)?, by_id: Mutex::default() })
    }

    /// Returns whether any secret has changed. An unchanged one keeps its cached value.
    pub(crate) fn replace_all(&self, records: Vec<SecretRecord>) -> Result<bool> {
        let mut by_id = lock(&self.by_id);
        let is_unchanged =
            |record: &SecretRecord| by_id.get(&record.id).is_some_and(|secret| secret.record == *record);
        if records.len() == by_id.len() && records.iter().all(is_unchanged) {
            return Ok(false);
        }
        let open = |record: SecretRecord| {
            let id = record.id.clone();
            let source = self.seal.unseal(&record);
            let secret = if is_unchanged(&record) {
                by_id[&id].clone()
            } else {
                Arc::new(Secret::new(record, source)?)
            };
            Ok((id, secret))
        };
        *by_id = records.into_iter().map(open).collect::<Result<_>>()?;
        Ok(true)
    }

    pub fn find(&self, owner: &str, name: &str) -> Result<Arc<Secret>> {
        let found = lock(&self.by_id).get(&secret_id(owner, name)).cloned();
        found.ok_or_else(|| Refusal::NoSecret(name.into()).into_error())
    }

    pub fn list(&self) -> Vec<Arc<Secret>> {
        lock(&self.by_id).values().cloned().collect()
    }

    /// Checks and seals a new secret, and tests that its source gives a usable value. Nothing changes until
    /// [`crate::Gateway::insert_secret`].
    pub async fn prepare(&self, new: NewSecret) -> Result<Arc<Secret>> {
        let NewSecret { owner, name, hosts, header, basic_user, labels, source } = new;
        if !hosts.is_empty() {
            check_name(&name)?;
        }
        let old = self.find(&owner, &name).ok();
        let header = match (&basic_user, header.is_empty()) {
            (None, true) => DEFAULT_HEADER.into(),
            (None, false) => header,
            (Some(user), true) if !user.contains(':') => format!("{AUTHORIZATION}: Basic {VALUE_MARK}"),
            (Some(_), _) => {
                return Err(error!(Invalid, "Basic takes a user with no colon, and no header of your own"));
            }
        };
        let mut record = SecretRecord {
            id: secret_id(&owner, &name),
            owner,
            name,
            created_ms: old.as_ref().map_or_else(units::now_ms, |old| old.record.created_ms),
            updated_ms: units::now_ms(),
            version: old.map_or(0, |old| old.record.version) + 1,
            labels,
            hosts,
            header,
            basic_user,
            source: source.kind().into(),
            sealed: String::new(),
        };
        record.sealed = self.seal.seal(&record, &source)?;
        let secret = Arc::new(Secret::new(record, Ok(source))?);
        secret.reveal().await?;
        Ok(secret)
    }

    pub(crate) fn insert(&self, secret: Arc<Secret>) {
        lock(&self.by_id).insert(secret.record.id.clone(), secret);
    }

    pub(crate) fn remove(&self, secret: &Secret) {
        lock(&self.by_id).remove(&secret.record.id);
    }
}

fn check_name(name: &str) -> Result<()> {
    let is_variable = name.starts_with(|c: char| !c.is_ascii_digit())
        && name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_');
    if is_variable && name.len() <= 128 {
        return Ok(());
    }
    Err(error!(
        Invalid,
        "{name:?} can't name a secret, which becomes a variable: use up to 128 letters, digits and '_', as in API_KEY"
    ))
}
