//! Finds the secret that an agent logs in with.

use airlock_client::Client;
use airlock_client::internal::reply_of;
use airlock_common::api_level;
use airlock_common::config::agents::Key;
use airlock_common::error::{Error, Result, error};
use airlock_protocol::guest::Empty;
use airlock_protocol::host::set_secret_request::Source;
use airlock_protocol::host::{Secret, SetSecretRequest};

use super::definition::Definition;
use crate::print;

/// Adds the agent's secret to `granted`, unless the user has named one that will do.
pub async fn grant(client: &Client, agent: &Definition, granted: &mut Vec<String>) -> Result<()> {
    let keys = agent.fields.keys.as_deref().unwrap_or_default();
    let stored = reply_of(client.api().list_secrets(Empty {}).await)?.secrets;
    let mut named = stored.iter().filter(|secret| granted.contains(&secret.name));
    if keys.is_empty() || named.any(|secret| keys.iter().any(|key| serves(secret, key))) {
        return Ok(());
    }
    let name = match choose(keys, &stored)? {
        Some(name) => name,
        None => store_from_environment(client, keys).await?.ok_or_else(|| no_key(&agent.name, keys))?,
    };
    granted.push(name);
    Ok(())
}

fn serves(secret: &Secret, key: &Key) -> bool {
    secret.name == key.variable || key.service.as_ref() == Some(&secret.service)
}

/// The first key that has a secret wins. Among its secrets, the one with its variable's name does.
fn choose(keys: &[Key], stored: &[Secret]) -> Result<Option<String>> {
    for key in keys {
        let fitting = stored.iter().filter(|secret| serves(secret, key));
        match &Vec::from_iter(fitting.map(|secret| secret.name.clone()))[..] {
            [] => {}
            [only] => return Ok(Some(only.clone())),
            names if names.contains(&key.variable) => return Ok(Some(key.variable.clone())),
            names => {
                let names = names.join(", ");
                return Err(error!(Invalid, "several secrets fit: {names}; choose one with --secret NAME"));
            }
        }
    }
    Ok(None)
}

/// Only a key with a service can be stored, since that says where it may be sent.
async fn store_from_environment(client: &Client, keys: &[Key]) -> Result<Option<String>> {
    let found = keys.iter().find_map(|key| {
        let value = std::env::var_os(&key.variable).filter(|value| !value.is_empty())?;
        Some((&key.variable, key.service.as_ref()?, value))
    });
    let Some((name, service, value)) = found else { return Ok(None) };
    let value =
        value.into_string().map_err(|_| error!(Invalid, "${name} is not UTF-8 text; set it again"))?;
    let request = SetSecretRequest {
        name: name.clone(),
        service: service.clone(),
        source: Some(Source::Value(value)),
        ..Default::default()
    };
    reply_of(client.api().set_secret(api_level::request(request, Some(2))).await)
        .map_err(|error| error.with_prefix(format_args!("storing ${name}")))?;
    print::note(format_args!(
        "stored ${name} as a secret, which stays on the host; to change it: airlock secret set {name} --for {service}"
    ));
    Ok(Some(name.clone()))
}

fn no_key(agent: &str, keys: &[Key]) -> Error {
    let ways = keys.iter().map(|Key { variable, service }| match service {
        Some(service) => {
            format!("\n  set ${variable}, or run: airlock secret set {variable} --for {service}")
        }
        None => format!("\n  run: airlock secret set {variable} --host HOST"),
    });
    error!(
        NotFound,
        "{agent} needs a key, which will stay out of the sandbox. To give it one:{}",
        String::from_iter(ways)
    )
}

#[test]
fn a_secret_is_chosen_by_the_keys_order_and_then_by_name() {
    let keys = [("KEY", "api"), ("TOKEN", "oauth")]
        .map(|(variable, service)| Key { variable: variable.into(), service: Some(service.into()) });
    let chosen = |stored: &[(&str, &str)]| {
        let secret = |&(name, service): &(&str, &str)| Secret {
            name: name.into(),
            service: service.into(),
            ..Secret::default()
        };
        choose(&keys, &Vec::from_iter(stored.iter().map(secret)))
            .map_or_else(|error| error.to_string(), Option::unwrap_or_default)
    };
    assert_eq!(chosen(&[("OTHER", ""), ("GIT", "github")]), "");
    assert_eq!(chosen(&[("A", "oauth"), ("B", "api")]), "B");
    assert_eq!(chosen(&[("A", "api"), ("KEY", ""), ("B", "api")]), "KEY");
    assert!(chosen(&[("A", "api"), ("B", "api")]).contains("A, B; choose one"));
}
