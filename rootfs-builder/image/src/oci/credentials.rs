//! Logins, from Docker's `config.json` and the helpers that it names.

use std::io::ErrorKind;
use std::path::Path;

use docker_credential::{CredentialRetrievalError as Failure, DockerCredential, get_credential_from_reader};
use oci_client::secrets::RegistryAuth;

use crate::Error;
use crate::error::At;

pub(super) struct Login {
    pub auth: RegistryAuth,
    /// The user sees this if the registry refuses access.
    pub advice: String,
}

/// A missing login is not yet an error, since the image may be public.
pub(super) fn login(config: Option<&Path>, registry: &str) -> Result<Login, Error> {
    let anonymous = |advice| Ok(Login { auth: RegistryAuth::Anonymous, advice });
    let Some(path) = config else { return anonymous("no login was sent".into()) };
    let file = path.display();
    let none = format!("{file} has no login for it; `docker login {registry}` adds one");
    let json = match std::fs::read(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => {
            return anonymous(none);
        }
        json => json.at(path)?,
    };
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&json);
    // Helpers know Docker's own registry by the second name.
    let found = get_credential_from_reader(json, registry).or_else(|first| {
        get_credential_from_reader(json, &format!("https://{registry}/v1/")).map_err(|_| first)
    });
    match found {
        Ok(DockerCredential::UsernamePassword(user, password)) => Ok(Login {
            auth: RegistryAuth::Basic(user, password),
            advice: format!("check the image's name, and the login in {file}"),
        }),
        Ok(DockerCredential::IdentityToken(_)) => {
            anonymous(format!("{file} has an identity token, which is unsupported; log in with a password"))
        }
        Err(Failure::NoCredentialConfigured) => anonymous(none),
        Err(Failure::ConfigReadError) => Err(Error::Image(format!("{file} is not valid; mend or remove it"))),
        // What a helper printed may be secret.
        Err(_) => anonymous(format!("no login for it could be had from {file} or its credential helper")),
    }
}
