//! Reads a registry's challenge, and gets a token from the server that it names.

use http_auth::{ChallengeParser, ChallengeRef};
use reqwest::Url;
use reqwest::header::{CONTENT_TYPE, HeaderMap, WWW_AUTHENTICATE};

use super::credentials::Credential;
use super::http::{Peer, origin};
use super::retry::Failure;

const MAX_REPLY_BYTES: u64 = 1 << 20;

pub(super) enum Challenge {
    Basic,
    Bearer(TokenServer),
}

pub(super) struct TokenServer {
    pub realm: Url,
    service: Option<String>,
    scope: String,
}

impl Challenge {
    /// Prefers a token to sending the password with every request.
    pub(super) fn find(headers: &HeaderMap) -> Option<Self> {
        let values = headers.get_all(WWW_AUTHENTICATE).into_iter().filter_map(|value| value.to_str().ok());
        let offered = values.flat_map(|value| ChallengeParser::new(value).map_while(Result::ok));
        offered.filter_map(|offer| Self::of(&offer)).min_by_key(|challenge| matches!(challenge, Self::Basic))
    }

    fn of(offer: &ChallengeRef) -> Option<Self> {
        let parameter = |wanted: &str| {
            let found = offer.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
            found.map(|(_, value)| value.to_unescaped())
        };
        match &*offer.scheme.to_ascii_lowercase() {
            "basic" => Some(Self::Basic),
            "bearer" => Some(Self::Bearer(TokenServer {
                realm: parameter("realm")?.parse().ok()?,
                service: parameter("service"),
                scope: parameter("scope").unwrap_or_default(),
            })),
            _ => None,
        }
    }
}

impl TokenServer {
    /// Returns a token to pull from `repository`, or `None` if the server refuses the credential.
    pub(super) async fn token(
        &self,
        peer: &Peer,
        repository: &str,
        credential: Option<&Credential>,
    ) -> Result<Option<String>, Failure> {
        let pull = format!("repository:{repository}:pull");
        let mut scopes = vec![pull.as_str()];
        scopes.extend(self.scope.split_whitespace().filter(|scope| *scope != pull));
        let service = self.service.as_deref().map(|service| ("service", service));
        let mut url = self.realm.clone();
        let form = if let Some(Credential::IdentityToken(token)) = credential {
            let scope = scopes.join(" ");
            let grant = [("grant_type", "refresh_token"), ("refresh_token", token.as_str())];
            let fields = [("client_id", "airlock"), ("scope", scope.as_str())];
            let fields: Vec<_> = grant.into_iter().chain(fields).chain(service).collect();
            Some(serde_urlencoded::to_string(fields).expect("pairs of strings make a form"))
        } else {
            url.query_pairs_mut()
                .extend_pairs(service)
                .extend_pairs(scopes.iter().map(|scope| ("scope", *scope)));
            None
        };
        let request = |url: Url| match (&form, credential) {
            _ if origin(&url) != origin(&self.realm) => peer.client.get(url),
            (Some(form), _) => peer
                .client
                .post(url)
                .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
                .body(form.clone()),
            (_, Some(Credential::Password { user, password })) => {
                peer.client.get(url).basic_auth(user, Some(password))
            }
            _ => peer.client.get(url),
        };
        let response = peer.send(url, request).await?;
        match response.status().as_u16() {
            200..300 => {}
            401 | 403 => return Ok(None),
            // OAuth 2 refuses a refresh token with this status.
            400 if form.is_some() => return Ok(None),
            _ => return Err(peer.unexpected(response).await),
        }
        let reply = peer.read(response, MAX_REPLY_BYTES).await?;
        let reply: serde_json::Value = serde_json::from_slice(&reply).unwrap_or_default();
        let field = |name: &str| reply[name].as_str().filter(|token| !token.is_empty()).map(String::from);
        let token = field("access_token").or_else(|| field("token"));
        token.map(Some).ok_or_else(|| Failure::Refused(format!("{} sent no token", peer.name)))
    }
}

#[test]
fn a_bearer_challenge_wins_wherever_it_stands() {
    let find = |values: &[&str]| {
        Challenge::find(&values.iter().map(|value| (WWW_AUTHENTICATE, value.parse().unwrap())).collect())
    };
    let bearer = r#"bearer Realm="https://example.com/t?a=1",scope="repository:a:pull,push""#;
    for values in [&[r#"Basic realm="x""#, bearer][..], &[&format!(r#"Basic realm="x", {bearer}"#)]] {
        let Some(Challenge::Bearer(server)) = find(values) else { panic!("{values:?}") };
        assert_eq!((server.realm.query(), &*server.scope), (Some("a=1"), "repository:a:pull,push"));
    }
    assert!(matches!(find(&["Negotiate", "Basic"]), Some(Challenge::Basic)));
    assert!(find(&["Bearer service=x", r#"Bearer realm=""#]).is_none());
}
