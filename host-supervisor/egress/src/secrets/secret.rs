//! One secret: the hosts that it may go to, and its places in a request.

use std::sync::Arc;

use airlock_common::error::{Context, Result};
use airlock_common::refusal::Refusal;
use aws_credential_types::Credentials;
use hyper::http::request::Parts;

use super::place::{Place, Spec};
use super::record::SecretRecord;
use super::source::{Fetcher, Source};
use super::{services, value};
use crate::policy::Grant;
use crate::policy::rule::{Hosts, Rule, TLS_PORT};

/// This is the `source` of a header rule that holds its own text.
pub const TEXT_SOURCE: &str = "text";
/// This is the `source` of a header rule that names a secret.
pub const REFERENCE_SOURCE: &str = "reference";
/// This is the `source` of a header rule that sets nothing.
pub const NO_SOURCE: &str = "none";
pub const PLACEHOLDER_PREFIX: &str = "airlock-secret-";

/// The guest gets this in place of the value.
pub fn placeholder(name: &str) -> String {
    format!("{PLACEHOLDER_PREFIX}{name}")
}

pub struct Secret {
    pub record: SecretRecord,
    pub grant: Grant,
    /// There is at least one, and only a service has more.
    places: Vec<Place>,
    git_place: Option<Place>,
    /// The header rules that name a secret share this with it.
    pub(super) fetcher: Result<Arc<Fetcher>>,
}

/// A value, ready to send. It has no `Debug`, so it can't slip into a log.
#[derive(Clone, Default, PartialEq)]
pub struct Revealed {
    pub name: String,
    pub value: String,
    /// These are as secret as the value: its Basic encoding, or a session token.
    pub tokens: Vec<String>,
    /// This is set if the secret signs requests. The value is then its secret key.
    pub aws: Option<Credentials>,
    /// A header rule's own text is not scrubbed, since it may be short and common.
    pub is_scrubbed: bool,
}

impl Revealed {
    pub(crate) fn size(&self) -> usize {
        self.value.len() + self.tokens.iter().map(String::len).sum::<usize>()
    }
}

impl Secret {
    pub(super) fn new(record: SecretRecord, source: Result<Source>) -> Result<Self> {
        Self::with_fetcher(record, source.map(|source| Arc::new(Fetcher::new(source))))
    }

    pub(super) fn with_fetcher(record: SecretRecord, fetcher: Result<Arc<Fetcher>>) -> Result<Self> {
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
        let service = record.service.as_deref().map(services::find).transpose()?;
        let specs = match (service, &record.query, &record.basic_user) {
            (Some(service), ..) => service.places.to_vec(),
            (None, Some(name), _) => vec![Spec::Query(name)],
            (None, None, Some(user)) => vec![Spec::Basic(user)],
            (None, None, None) => vec![Spec::Header(&record.header)],
        };
        let places = specs.into_iter().map(Place::parse).collect::<Result<_>>()?;
        let git_place =
            service.and_then(|service| service.git_user).map(|user| Place::Basic { user: user.into() });
        let grant = Grant { secret: record.name.clone(), hosts, allows: true };
        Ok(Self { record, grant, places, git_place, fetcher })
    }

    pub(crate) fn signs(&self) -> bool {
        matches!(self.places[0], Place::Signature)
    }

    pub(crate) fn place_in(&self, head: &Parts) -> &Place {
        let placeholder = placeholder(&self.record.name);
        let for_git = self.git_place.as_ref().filter(|_| services::is_git_path(head.uri.path()));
        let expected = || self.places.iter().find(|place| place.holds(head, &placeholder));
        for_git.or_else(expected).unwrap_or(&self.places[0])
    }

    pub async fn reveal(&self) -> Result<Revealed> {
        let revealing = async { self.parse(&self.fetcher.as_ref().map_err(Clone::clone)?.fetch().await?) };
        revealing.await.context(format_args!("secret {}", self.record.name))
    }

    pub(super) fn peek(&self) -> Option<Revealed> {
        self.parse(&self.fetcher.as_ref().ok()?.peek()?).ok()
    }

    fn parse(&self, bytes: &[u8]) -> Result<Revealed> {
        let text = value::decode(bytes)?;
        let name = self.record.name.clone();
        let is_scrubbed = self.record.source != TEXT_SOURCE;
        if !self.signs() {
            // A stored value is checked once, when it is set. One from before that check must still be sent.
            if !["value", TEXT_SOURCE, REFERENCE_SOURCE].contains(&self.record.source.as_str()) {
                value::check_line(text)?;
            }
            let tokens =
                self.places.iter().chain(&self.git_place).filter_map(|place| place.encoded(text)).collect();
            return Ok(Revealed { name, value: text.into(), tokens, aws: None, is_scrubbed });
        }
        let keys = value::aws_credentials(text)?;
        // S3's error for a bad signature quotes the request, both as text and as hex bytes.
        let in_hex =
            |token: &str| token.bytes().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(" ");
        let tokens =
            keys.session_token().into_iter().flat_map(|token| [token.into(), in_hex(token)]).collect();
        Ok(Revealed { name, value: keys.secret_access_key().into(), tokens, aws: Some(keys), is_scrubbed })
    }

    /// Makes the next request fetch the value again, after a server has refused it.
    pub fn invalidate(&self) {
        self.fetcher.iter().for_each(|fetcher| fetcher.invalidate());
    }
}
