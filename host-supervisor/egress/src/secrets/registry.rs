//! Holds every owner's secrets in memory. The caller stores their records.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use airlock_common::error::{Context, Result, error};
use airlock_common::home::Home;
use airlock_common::locks::lock;
use airlock_common::refusal::Refusal;
use airlock_common::units;
use hyper::header::AUTHORIZATION;

use super::place::{DEFAULT_HEADER, Spec, VALUE_MARK};
use super::record::SecretRecord;
use super::seal::Seal;
use super::secret::{Revealed, Secret};
use super::services;
use super::source::Source;
use super::value::check_line;

pub struct NewSecret {
    pub owner: String,
    pub name: String,
    /// With no hosts, the secret goes only where a header rule names it.
    pub hosts: Vec<String>,
    /// If this is empty, the secret is sent as a bearer token.
    pub header: String,
    pub basic_user: Option<String>,
    pub query: Option<String>,
    /// This names a preset. Its hosts are used unless `hosts` has any.
    pub service: Option<String>,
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

    /// Returns the owners whose secrets have changed. An unchanged secret keeps its cached value.
    pub(crate) fn replace_all(&self, records: Vec<SecretRecord>) -> Result<BTreeSet<String>> {
        let mut by_id = lock(&self.by_id);
        let mut changed = BTreeSet::new();
        let mut next = BTreeMap::new();
        for record in records {
            let secret = match by_id.get(&record.id).filter(|secret| secret.record == record) {
                Some(unchanged) => unchanged.clone(),
                None => {
                    changed.insert(record.owner.clone());
                    let source = self.seal.unseal(&record);
                    Arc::new(Secret::new(record, source)?)
                }
            };
            next.insert(secret.record.id.clone(), secret);
        }
        let removed = by_id.values().filter(|secret| !next.contains_key(&secret.record.id));
        changed.extend(removed.map(|secret| secret.record.owner.clone()));
        *by_id = next;
        Ok(changed)
    }

    pub fn find(&self, owner: &str, name: &str) -> Result<Arc<Secret>> {
        let found = lock(&self.by_id).get(&secret_id(owner, name)).cloned();
        found.ok_or_else(|| Refusal::NoSecret(name.into()).into_error())
    }

    pub fn list(&self) -> Vec<Arc<Secret>> {
        lock(&self.by_id).values().cloned().collect()
    }

    /// Returns the name and value of each of the owner's secrets, so that the caller can keep them out of a log.
    /// It runs no command, and may block on a file.
    pub fn known_values(&self, owner: &str) -> Vec<(String, String)> {
        let mut values = Vec::new();
        for secret in self.list().iter().filter(|secret| secret.record.owner == owner) {
            let Some(Revealed { name, value, tokens, .. }) = secret.peek() else { continue };
            values.extend([value].into_iter().chain(tokens).map(|value| (name.clone(), value)));
        }
        values
    }

    /// Checks and seals a new secret, and tests that its source gives a usable value. Nothing changes until
    /// [`crate::Gateway::insert_secret`].
    pub async fn prepare(&self, new: NewSecret) -> Result<Arc<Secret>> {
        let NewSecret { owner, name, mut hosts, header, basic_user, query, service, labels, source } = new;
        let service = service.as_deref().map(services::find).transpose()?;
        if let Some(service) = service.filter(|_| hosts.is_empty()) {
            hosts = service.hosts.iter().map(|&host| host.into()).collect();
        }
        if !hosts.is_empty() {
            check_name(&name)?;
        }
        let old = self.find(&owner, &name).ok();
        let header = match (header.as_str(), &basic_user, &query, service.map(|service| service.places[0])) {
            ("", None, None, None) => DEFAULT_HEADER.into(),
            (header, None, None, None) | ("", None, None, Some(Spec::Header(header))) => header.into(),
            ("", Some(user), None, None) if user.contains(':') => {
                return Err(error!(Invalid, "Basic takes a user with no colon"));
            }
            ("", Some(_), None, None) => format!("{AUTHORIZATION}: Basic {VALUE_MARK}"),
            ("", None, Some(_), None) | ("", None, None, Some(_)) => String::new(),
            _ => {
                return Err(error!(
                    Invalid,
                    "give only one of a service, a header, a Basic user and a query parameter"
                ));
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
            query,
            service: service.map(|service| service.name.into()),
            source: source.kind().into(),
            sealed: String::new(),
        };
        record.sealed = self.seal.seal(&record, &source)?;
        let secret = Arc::new(Secret::new(record, Ok(source))?);
        check_line(&secret.reveal().await?.value).context(format_args!("secret {}", secret.record.name))?;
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
