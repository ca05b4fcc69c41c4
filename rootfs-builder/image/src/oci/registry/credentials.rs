//! Logins, from Docker's `config.json` and the helpers that it names.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use serde::Deserialize;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::Error;
use crate::error::{At, printable};
use crate::oci::names::{DOCKER_HUB, canonical, registry_of};

/// A helper may wait for someone to unlock a keyring.
const HELPER_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(PartialEq)]
pub(super) enum Credential {
    Password {
        user: String,
        password: String,
    },
    /// This is an OAuth 2 refresh token, for the token server.
    IdentityToken(String),
    /// This is a bearer token, for the registry itself.
    RegistryToken(String),
}

pub(super) struct Login {
    pub credential: Option<Credential>,
    /// The user sees this if the registry refuses access.
    pub advice: String,
}

impl Login {
    pub(super) fn anonymous(advice: String) -> Self {
        Self { credential: None, advice }
    }

    pub(super) fn none() -> Self {
        Self::anonymous("no login was sent".into())
    }
}

/// The Docker configs that may have a host's login.
pub(super) struct Logins {
    pub own: Option<PathBuf>,
    pub shared: Option<PathBuf>,
}

impl Logins {
    /// A missing login is not yet an error, since the image may be public.
    pub(super) async fn find(&self, host: &str) -> Result<Login, Error> {
        let own = match &self.own {
            Some(path) => login_in(path, host).await?,
            None => Login::none(),
        };
        let Some(shared) = self.shared.as_ref().filter(|_| own.credential.is_none()) else { return Ok(own) };
        // The operator's paths are not for a key to see.
        Ok(match login_in(shared, host).await {
            Ok(Login { credential: credential @ Some(_), .. }) => {
                Login { credential, advice: "check the image's name, and the operator's shared login".into() }
            }
            _ => Login::anonymous(format!(
                "{}, and the operator's registry.docker_config gave none for {host}",
                own.advice
            )),
        })
    }
}

async fn login_in(path: &Path, host: &str) -> Result<Login, Error> {
    let file = path.display();
    let json = match std::fs::read(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => Vec::new(),
        json => json.at(path)?,
    };
    let config = DockerConfig::parse(&json);
    let config = config.ok_or_else(|| Error::Image(format!("{file} is not valid; mend or remove it")))?;
    let mut advice = format!("{file} has no login for it; `docker login {host}` adds one");
    if let Some((helper, key)) = config.helper(host) {
        let program = format!("docker-credential-{helper}");
        let name = printable(&program);
        match ask_helper(&program, &key).await {
            Ok(None) => {}
            Ok(credential) => {
                let advice = format!("check the image's name, and the login that {name} has");
                return Ok(Login { credential, advice });
            }
            Err(why) => advice = format!("{name}, which {file} names, {why}"),
        }
    }
    // Docker would stop at the helper. But a service often can't run its user's helper, and has the file.
    Ok(match config.stored(host) {
        None => Login::anonymous(advice),
        credential => {
            Login { credential, advice: format!("check the image's name, and the login in {file}") }
        }
    })
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct DockerConfig {
    auths: Option<BTreeMap<String, Entry>>,
    creds_store: Option<String>,
    cred_helpers: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct Entry {
    auth: Option<String>,
    username: Option<String>,
    password: Option<String>,
    #[serde(alias = "identityToken")]
    identitytoken: Option<String>,
    #[serde(alias = "registryToken")]
    registrytoken: Option<String>,
}

impl DockerConfig {
    fn parse(json: &[u8]) -> Option<Self> {
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json).trim_ascii();
        if json.is_empty() { Some(Self::default()) } else { serde_json::from_slice(json).ok() }
    }

    /// Returns the helper for `host`, and the name that it knows the host by. An empty name means no helper.
    fn helper(&self, host: &str) -> Option<(&str, String)> {
        let (helper, key) = match entries_for(&self.cred_helpers, host).next() {
            Some((key, helper)) => (helper, key.clone()),
            None => (self.creds_store.as_ref()?, docker_key(host)),
        };
        (!helper.is_empty()).then_some((helper.as_str(), key))
    }

    fn stored(&self, host: &str) -> Option<Credential> {
        entries_for(&self.auths, host).find_map(|(_, entry)| entry.credential())
    }
}

impl Entry {
    fn credential(&self) -> Option<Credential> {
        let given = |field: &Option<String>| field.clone().filter(|text| !text.is_empty());
        let password = || {
            let Some(encoded) = given(&self.auth) else {
                return given(&self.username).zip(self.password.clone());
            };
            let encoded: String = encoded.chars().filter(|&c| c != '=' && !c.is_whitespace()).collect();
            let decoded = String::from_utf8(BASE64_STANDARD_NO_PAD.decode(encoded).ok()?).ok()?;
            decoded.split_once(':').map(|(user, password)| (user.into(), password.into()))
        };
        given(&self.registrytoken)
            .map(Credential::RegistryToken)
            .or_else(|| given(&self.identitytoken).map(Credential::IdentityToken))
            .or_else(|| password().map(|(user, password)| Credential::Password { user, password }))
    }
}

/// Returns the key that `docker login` stores the host's login under.
fn docker_key(host: &str) -> String {
    match registry_of("image").filter(|_| canonical(host) == DOCKER_HUB) {
        Some(hub) => format!("https://{hub}/v1/"),
        None => host.into(),
    }
}

/// Returns the entries whose keys name `host`: Docker's own key, then those with no path, then the rest.
fn entries_for<'a, T>(
    table: &'a Option<BTreeMap<String, T>>,
    host: &str,
) -> impl Iterator<Item = (&'a String, &'a T)> + use<'a, T> {
    let exact = docker_key(host);
    let host = canonical(host);
    let rank = |key: &str| {
        let address = key.split_once("://").map_or(key, |(_, rest)| rest);
        let (name, path) = address.split_once('/').unwrap_or((address, ""));
        let has_path = !matches!(path.trim_end_matches('/'), "" | "v1" | "v2");
        // Docker keeps the tokens of its own account under paths of the Hub's key. They are not logins.
        let fits = canonical(name) == host && !(has_path && host == DOCKER_HUB);
        fits.then_some((key != exact, has_path))
    };
    let mut found: Vec<_> =
        table.iter().flatten().filter_map(|entry| Some((rank(entry.0)?, entry))).collect();
    found.sort_by_key(|(rank, _)| *rank);
    found.into_iter().map(|(_, entry)| entry)
}

/// Returns `None` if the helper has no login. An error leaves out what it printed, which may be secret.
async fn ask_helper(program: &str, key: &str) -> Result<Option<Credential>, &'static str> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Reply {
        #[serde(default)]
        username: String,
        secret: String,
    }

    let mut command = Command::new(program);
    command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
    let mut child = command.spawn().map_err(|_| "can't be run; put it on the supervisor's PATH")?;
    if let Some(mut stdin) = child.stdin.take() {
        // A helper with one login may end without reading.
        let _ = stdin.write_all(key.as_bytes()).await;
    }
    let output = tokio::time::timeout(HELPER_TIMEOUT, child.wait_with_output()).await;
    let output = output.ok().and_then(Result::ok).ok_or("did not answer")?;
    if output.stdout.trim_ascii() == b"credentials not found in native keychain" {
        return Ok(None);
    }
    let reply = serde_json::from_slice(&output.stdout).ok().filter(|_| output.status.success());
    let Reply { username, secret } = reply.ok_or("failed; check that `docker pull` can use it")?;
    Ok(match &*username {
        _ if secret.is_empty() => None,
        "<token>" => Some(Credential::IdentityToken(secret)),
        _ => Some(Credential::Password { user: username, password: secret }),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn config(json: Value) -> DockerConfig {
        DockerConfig::parse(format!("\u{feff}{json}\r\n").as_bytes()).unwrap()
    }

    /// Returns which of the keys has its login chosen.
    fn chosen(keys: &[&str], host: &str) -> Option<String> {
        let auths: BTreeMap<_, _> = keys.iter().map(|key| (key, json!({"identitytoken": key}))).collect();
        let Credential::IdentityToken(key) = config(json!({"auths": auths})).stored(host)? else { panic!() };
        Some(key)
    }

    #[test]
    fn the_key_that_docker_would_write_wins() {
        let hub = registry_of("python").unwrap();
        let keys = ["", "access-token", "refresh-token"].map(|path| format!("https://{hub}/v1/{path}"));
        let [login, access, refresh] = keys.each_ref().map(String::as_str);
        assert_eq!(chosen(&[access, hub.as_str(), login, refresh], &hub).unwrap(), login);
        assert_eq!(chosen(&[access, hub.as_str()], &hub).unwrap(), hub);
        assert_eq!(chosen(&[access, refresh], &hub), None);

        let keys =
            ["r.example.com", "https://r.example.com/v2/", "http://r.example.com/a", "r.example.com/b"];
        for best in 0..keys.len() {
            assert_eq!(chosen(&keys[best..], "r.example.com").unwrap(), keys[best]);
        }
        assert_eq!(chosen(&keys, "r.example.com:5000").or(chosen(&keys, "example.com")), None);
    }

    #[test]
    fn a_hosts_own_helper_comes_before_the_store() {
        let helpers = json!({"a.example.com": "own", "b.example.com": ""});
        let config = config(json!({"auths": null, "credsStore": "store", "credHelpers": helpers}));
        assert_eq!(config.helper("a.example.com"), Some(("own", "a.example.com".into())));
        assert_eq!(config.helper("b.example.com"), None);
        let hub = registry_of("python").unwrap();
        assert_eq!(config.helper(&hub), Some(("store", format!("https://{hub}/v1/"))));
    }

    #[test]
    fn an_entry_gives_its_strongest_credential() {
        let stored = |entry: Value| config(json!({"auths": {"example.com": entry}})).stored("example.com");
        let password = Some(Credential::Password { user: "u".into(), password: "p:q".into() });
        assert!(stored(json!({"auth": "dTpwOnE=", "identitytoken": ""})) == password);
        assert!(stored(json!({"username": "u", "password": "p:q"})) == password);
        assert!(
            stored(json!({"auth": "dTo", "identitytoken": "i"}))
                == Some(Credential::IdentityToken("i".into()))
        );
        let both = json!({"registrytoken": "r", "identitytoken": "i"});
        assert!(stored(both) == Some(Credential::RegistryToken("r".into())));
        assert!(stored(json!({})).is_none() && stored(json!({"auth": "!"})).is_none());
        assert!(DockerConfig::parse(b" \n").is_some() && DockerConfig::parse(b"{").is_none());
    }
}
