//! A header rule sets one header in a sandbox's requests to one host.
//!
//! Each is kept as a secret's record inside the sandbox's record, since its text may well be a credential.

use airlock_common::error::{Context, Result, error};
use hyper::header::HeaderValue;

use super::place::VALUE_MARK;
use super::record::SecretRecord;
use super::registry::Secrets;
use super::secret::{NO_SOURCE, REFERENCE_SOURCE, Secret, TEXT_SOURCE};
use super::source::Source;

pub enum Filling {
    /// The rule sets no header, and so only keeps wider rules from its host.
    Nothing,
    Text(String),
    /// The header gets the current value of one of the owner's secrets, at each request.
    Secret {
        before: String,
        name: String,
        after: String,
    },
}

impl Secrets {
    pub fn header_rule(
        &self,
        owner: &str,
        host: &str,
        header: &str,
        filling: Filling,
    ) -> Result<SecretRecord> {
        let subject = || format!("the header {header:?} for {host:?}");
        let mut record = SecretRecord {
            id: owner.into(),
            owner: owner.into(),
            hosts: vec![host.into()],
            ..SecretRecord::default()
        };
        match filling {
            Filling::Nothing => return Ok(SecretRecord { source: NO_SOURCE.into(), ..record }),
            _ if header.contains(':') => {
                return Err(error!(Invalid, "{}: a name can't hold a colon", subject()));
            }
            Filling::Text(text)
                if !text.trim().is_empty() && HeaderValue::from_bytes(text.as_bytes()).is_ok() =>
            {
                record.name = header.into();
                record.source = TEXT_SOURCE.into();
                record.header = format!("{header}: {VALUE_MARK}");
                record.sealed = self.seal.seal(&record, &Source::Value(text))?;
            }
            Filling::Secret { before, name, after }
                if !before.contains(VALUE_MARK) && !after.contains(VALUE_MARK) =>
            {
                self.find(owner, &name).map_err(|_| {
                    error!(Invalid, "{}: no secret is named {name:?}; create it first", subject())
                })?;
                record.name = name;
                record.source = REFERENCE_SOURCE.into();
                record.header = format!("{header}: {before}{VALUE_MARK}{after}");
            }
            _ => {
                return Err(error!(
                    Invalid,
                    "{}: give one line of text, with no {VALUE_MARK} beside a secret",
                    subject()
                ));
            }
        }
        self.as_secret(&record).map(|_| record).context(subject())
    }

    pub(crate) fn as_secret(&self, rule: &SecretRecord) -> Result<Secret> {
        let mut secret = match rule.source.as_str() {
            TEXT_SOURCE => Secret::new(rule.clone(), self.seal.unseal(rule))?,
            _ => {
                let fetcher = self.find(&rule.owner, &rule.name).and_then(|named| named.fetcher.clone());
                Secret::with_fetcher(rule.clone(), fetcher)?
            }
        };
        secret.grant.allows = false;
        Ok(secret)
    }
}
