//! One secret: where it may go, and how it is put into a request.

use airlock_common::error::{Context, Result, error};
use airlock_common::refusal::Refusal;
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::{HeaderName, HeaderValue};

use super::record::SecretRecord;
use super::source::{Fetcher, Source};
use crate::policy::Grant;
use crate::policy::rule::{Hosts, Rule, TLS_PORT};

/// This is the `source` of a header rule that holds its own text.
pub const TEXT_SOURCE: &str = "text";
pub const VALUE_MARK: &str = "{}";
pub const DEFAULT_HEADER: &str = "Authorization: Bearer {}";
/// These decide where a request goes or ends.
const RESERVED_HEADERS: [&str; 6] =
    ["host", "connection", "content-length", "transfer-encoding", "upgrade", "te"];

/// The guest gets this in place of the value.
pub fn placeholder(name: &str) -> String {
    format!("airlock-secret-{name}")
}

pub struct Secret {
    pub record: SecretRecord,
    pub grant: Grant,
    pub header: HeaderName,
    /// This is the header's value, with [`VALUE_MARK`] where the secret goes.
    template: String,
    fetcher: Result<Fetcher>,
}

/// A value, ready to send. It has no `Debug`, so it can't slip into a log.
pub struct Revealed {
    pub name: String,
    pub value: String,
    /// The header carries this: the value, or its Basic encoding.
    pub token: String,
    pub header: (HeaderName, HeaderValue),
    /// A header rule's own text is not scrubbed, since it may be short and common.
    pub is_scrubbed: bool,
}

impl Secret {
    pub(super) fn new(record: SecretRecord, source: Result<Source>) -> Result<Self> {
        let mut hosts =
            record.hosts.iter().map(|host| Rule::parse(host, TLS_PORT)).collect::<Result<Vec<_>>>()?;
        let matches_any_host = |rule: &Rule| match &rule.hosts {
            Hosts::Addresses(net) => net.prefix_len() == 0,
            hosts => *hosts == Hosts::Any,
        };
        if hosts.iter().any(matches_any_host) {
            return Err(Refusal::SecretNeedsHosts.into_error());
        }
        hosts.iter_mut().for_each(|rule| rule.text = format!("secret {}", record.name));
        let parts = record.header.split_once(':').and_then(|(name, template)| {
            let name = name
                .trim()
                .parse::<HeaderName>()
                .ok()
                .filter(|name| !RESERVED_HEADERS.contains(&name.as_str()))?;
            (template.contains(VALUE_MARK) && HeaderValue::from_str(template).is_ok())
                .then(|| (name, template.trim().to_owned()))
        });
        // The text is not repeated, since the value may have been typed into it.
        let (header, template) = parts.ok_or_else(|| {
            error!(Invalid, "give the header as in '{DEFAULT_HEADER}', with {VALUE_MARK} for the value; Host and the framing headers can't carry one")
        })?;
        let grant = Grant { secret: record.name.clone(), hosts, allows: true };
        Ok(Self { record, grant, header, template, fetcher: source.map(Fetcher::new) })
    }

    pub async fn reveal(&self) -> Result<Revealed> {
        let name = &self.record.name;
        let fetching = async { self.fetcher.as_ref().map_err(Clone::clone)?.fetch().await };
        let value = fetching.await.context(format_args!("secret {name}"))?;
        let token = match &self.record.basic_user {
            Some(user) => BASE64_STANDARD.encode(format!("{user}:{value}")),
            None => value.clone(),
        };
        let mut header = HeaderValue::from_bytes(self.template.replace(VALUE_MARK, &token).as_bytes())
            .map_err(|_| {
                error!(Invalid, "secret {name}: its value can't go in a header; give one line of text")
            })?;
        header.set_sensitive(true);
        let is_scrubbed = self.record.source != TEXT_SOURCE;
        Ok(Revealed { name: name.clone(), value, token, is_scrubbed, header: (self.header.clone(), header) })
    }

    /// Makes the next request fetch the value again, after a server has refused it.
    pub fn invalidate(&self) {
        self.fetcher.iter().for_each(Fetcher::invalidate);
    }
}
