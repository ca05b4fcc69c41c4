//! Where in a request a secret's value goes. Only the secret's owner chooses the places.

use airlock_common::error::{Result, error};
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::{AUTHORIZATION, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

pub const VALUE_MARK: &str = "{}";
pub const DEFAULT_HEADER: &str = "Authorization: Bearer {}";
pub const URL_ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// These decide where a request goes or ends.
const RESERVED_HEADERS: [&str; 6] =
    ["host", "connection", "content-length", "transfer-encoding", "upgrade", "te"];

/// A place as it is written, before it is checked.
#[derive(Clone, Copy)]
pub enum Spec<'a> {
    /// The text is "Name: template".
    Header(&'a str),
    /// The value is this user's password.
    Basic(&'a str),
    Query(&'a str),
    Signature,
}

pub enum Place {
    /// The template has [`VALUE_MARK`] where the value goes.
    Header {
        name: HeaderName,
        template: String,
    },
    Basic {
        user: String,
    },
    Query {
        name: String,
    },
    /// The value is not sent, but signs the request by AWS's SigV4.
    Signature,
}

impl Place {
    pub fn parse(spec: Spec) -> Result<Self> {
        match spec {
            // The text is not repeated, since the value may have been typed into it.
            Spec::Header(text) => parse_header(text).ok_or_else(|| {
                error!(Invalid, "give the header as in '{DEFAULT_HEADER}', with {VALUE_MARK} for the value; Host and the framing headers can't carry one")
            }),
            Spec::Basic(user) => Ok(Self::Basic { user: user.into() }),
            Spec::Query(name) if is_plain_word(name) => Ok(Self::Query { name: name.into() }),
            Spec::Query(_) => Err(error!(
                Invalid,
                "give only the query parameter's name, in up to 64 letters, digits, '-', '_' and '.', as in api_key"
            )),
            Spec::Signature => Ok(Self::Signature),
        }
    }

    /// Two secrets can't both fill places that have the same key.
    pub fn key(&self) -> (&'static str, &str) {
        match self {
            Self::Header { name, .. } => ("header", name.as_str()),
            Self::Basic { .. } | Self::Signature => ("header", "authorization"),
            Self::Query { name } => ("query", name),
        }
    }

    /// Returns whether the guest put this placeholder here.
    pub fn holds(&self, head: &Parts, placeholder: &str) -> bool {
        match self.key() {
            ("query", name) => parameters(head).any(|(given, value)| given == name && value == placeholder),
            (_, name) => head.headers.get(name).is_some_and(|given| {
                basic_login(given).as_deref().unwrap_or(given.as_bytes()).ends_with(placeholder.as_bytes())
            }),
        }
    }

    /// Returns what is sent instead of the value, if the scrubber could not derive that.
    pub fn encoded(&self, value: &str) -> Option<String> {
        let Self::Basic { user } = self else { return None };
        Some(BASE64_STANDARD.encode(format!("{user}:{value}")))
    }

    /// Replaces whatever the guest put here. It fails if the request has no room for the value.
    pub fn fill(&self, head: &mut Parts, value: &str) -> Option<()> {
        let (name, text) = match self {
            Self::Header { name, template } => (name.clone(), template.replace(VALUE_MARK, value)),
            Self::Basic { .. } => (AUTHORIZATION, format!("Basic {}", self.encoded(value)?)),
            Self::Query { name } => return set_parameter(head, name, value),
            Self::Signature => return None,
        };
        let mut text = HeaderValue::from_bytes(text.as_bytes()).ok()?;
        text.set_sensitive(true);
        head.headers.insert(name, text);
        Some(())
    }
}

fn parse_header(text: &str) -> Option<Place> {
    let (name, template) = text.split_once(':')?;
    let name = name.trim().parse::<HeaderName>().ok().filter(|name| can_carry_secret(name.as_str()))?;
    (template.contains(VALUE_MARK) && HeaderValue::from_str(template).is_ok())
        .then(|| Place::Header { name, template: template.trim().into() })
}

pub fn can_carry_secret(header: &str) -> bool {
    !RESERVED_HEADERS.contains(&header)
}

/// Such a word needs no escaping, in a URL or in a shell.
pub fn is_plain_word(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_.".contains(&c))
}

/// Returns `USER:PASSWORD`, if the header is for Basic authentication.
pub fn basic_login(header: &HeaderValue) -> Option<Vec<u8>> {
    let (scheme, login) = header.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("basic").then(|| BASE64_STANDARD.decode(login).ok())?
}

/// Returns the query's names and values, still percent-encoded.
pub fn parameters(head: &Parts) -> impl Iterator<Item = (&str, &str)> {
    head.uri.query().unwrap_or_default().split('&').filter_map(|pair| pair.split_once('='))
}

/// The parameter goes first, so that nothing of the guest's can make it part of another.
fn set_parameter(head: &mut Parts, name: &str, value: &str) -> Option<()> {
    let is_other = |pair: &&str| {
        let given = pair.split('=').next().unwrap_or_default();
        !pair.is_empty() && percent_decode_str(given).ne(name.bytes())
    };
    let path = Some(head.uri.path()).filter(|path| path.starts_with('/'))?;
    let mut target = format!("{path}?{name}={}", utf8_percent_encode(value, URL_ESCAPED));
    for pair in head.uri.query().unwrap_or_default().split('&').filter(is_other) {
        target.extend(["&", pair]);
    }
    let mut parts = head.uri.clone().into_parts();
    parts.path_and_query = Some(target.parse().ok()?);
    head.uri = parts.try_into().ok()?;
    Some(())
}

#[test]
fn a_parameter_is_set_once_whatever_the_guest_sent() {
    let filled = |target: &str| {
        let mut head = hyper::Request::get(target).body(()).unwrap().into_parts().0;
        Place::parse(Spec::Query("key")).unwrap().fill(&mut head, "a&b c").map(|()| head.uri.to_string())
    };
    for (target, wanted) in [
        ("/v1", "/v1?key=a%26b%20c"),
        ("/v1?q=x%&key=1&%6bey=2&key&&keys=3", "/v1?key=a%26b%20c&q=x%&keys=3"),
        ("https://a.test/?q=1#", "https://a.test/?key=a%26b%20c&q=1"),
    ] {
        assert_eq!(filled(target).unwrap(), wanted);
    }
    assert_eq!(filled("*"), None);
}
