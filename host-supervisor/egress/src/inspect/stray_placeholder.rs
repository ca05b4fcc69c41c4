//! Finds a placeholder that is about to go out as it is, and says how to have the value sent instead.

use hyper::http::request::Parts;

use crate::policy::Target;
use crate::secrets::place::{basic_login, can_carry_secret, is_plain_word, parameters};
use crate::secrets::{PLACEHOLDER_PREFIX, Secret, placeholder};

/// The guest chose these words and a user may paste them into a shell, so only plain ones are repeated.
#[derive(Debug, PartialEq)]
pub struct Stray {
    place: String,
    /// This flag of `secret set` would fill the place.
    flag: Option<String>,
}

/// Returns what comes before the placeholder. A longer name is another secret's.
fn text_before<'a>(text: &'a [u8], placeholder: &str) -> Option<&'a str> {
    let text = str::from_utf8(text).ok()?;
    let is_whole = |(at, _): &(usize, &str)| {
        !text[at + placeholder.len()..].starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
    };
    text.match_indices(placeholder).find(is_whole).map(|(at, _)| &text[..at])
}

pub fn find(head: &Parts, placeholder: &str) -> Option<Stray> {
    let named = |kind: &str, name: &str, flag: Option<String>| match is_plain_word(name) {
        true => Stray { place: format!("the {kind} {name}"), flag },
        false => Stray { place: format!("a {kind}"), flag: None },
    };
    let in_header = head.headers.iter().find_map(|(name, value)| {
        let name = name.as_str();
        let flag = match basic_login(value) {
            Some(login) => {
                let user =
                    text_before(&login, placeholder)?.strip_suffix(':').filter(|user| is_plain_word(user));
                user.filter(|_| name == "authorization").map(|user| format!("--basic {user}"))
            }
            None => {
                let before = text_before(value.as_bytes(), placeholder)?;
                let is_plain = before.is_empty() || is_plain_word(&before.replace([' ', '='], "-"));
                (is_plain && can_carry_secret(name)).then(|| format!("--header '{name}: {before}{{}}'"))
            }
        };
        Some(named("header", name, flag))
    });
    in_header.or_else(|| {
        let (name, _) =
            parameters(head).find(|(_, value)| text_before(value.as_bytes(), placeholder).is_some())?;
        Some(named("query parameter", name, Some(format!("--query {name}"))))
    })
}

/// This is a quick test, for the usual request that has none.
pub fn may_have_any(head: &Parts) -> bool {
    let has_prefix = |text: &[u8]| str::from_utf8(text).is_ok_and(|text| text.contains(PLACEHOLDER_PREFIX));
    has_prefix(head.uri.query().unwrap_or_default().as_bytes())
        || head
            .headers
            .values()
            .any(|value| has_prefix(basic_login(value).as_deref().unwrap_or(value.as_bytes())))
}

pub fn advice(head: &Parts, host: &Target, secret: &Secret, is_in_scope: bool) -> Option<String> {
    let name = &secret.record.name;
    let Stray { place, flag } = find(head, &placeholder(name))?;
    let mend = match flag {
        _ if !is_in_scope => "; the value goes only to the secret's own hosts and paths, over TLS".into(),
        _ if secret.signs() => {
            "; only a SigV4 Authorization header is signed again, not a presigned URL, SigV2 or SigV4a".into()
        }
        Some(flag) if secret.record.service.is_some() => format!(
            ", which no secret sets; only if the service documents that place, set {name} again with --host and {flag} instead of --for"
        ),
        Some(flag) => {
            format!(
                ", which no secret sets; only if the service documents that place, set {name} again with {flag}"
            )
        }
        None => ", which no secret sets".into(),
    };
    Some(format!("the placeholder of {name} went to {host} in {place}{mend}"))
}

#[test]
fn each_place_gets_its_flag_unless_the_guests_words_are_unsafe() {
    for (target, name, value, flag) in [
        ("/", "x-key", "airlock-secret-K", Some("--header 'x-key: {}'")),
        ("/", "authorization", "token airlock-secret-K", Some("--header 'authorization: token {}'")),
        ("/", "authorization", "Basic Ym90OmFpcmxvY2stc2VjcmV0LUs=", Some("--basic bot")),
        ("/?a=1&key=airlock-secret-K", "x-key", "airlock-secret-K2", Some("--query key")),
        ("/", "x-key", "'$(id)airlock-secret-K", None),
        ("/", "x'`id`", "airlock-secret-K", None),
    ] {
        let head = hyper::Request::get(target).header(name, value).body(()).unwrap().into_parts().0;
        assert!(may_have_any(&head));
        assert_eq!(find(&head, "airlock-secret-K").unwrap().flag.as_deref(), flag, "{value}");
    }
}
