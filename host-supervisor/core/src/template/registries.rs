//! Turns the `[registry]` table into what the builder takes.

use airlock_common::OPERATOR;
use airlock_common::config::{Place, Registry};
use airlock_common::error::{Context, Result, error};
use airlock_common::home::Home;
use airlock_egress::{check_pull, classify};
use airlock_image::{RegistrySettings, Sources, docker_config};

use super::request::BuildRequest;
use crate::image::from_builder;

pub fn sources(home: &Home, table: &Registry, request: &BuildRequest) -> Sources {
    Sources {
        this_host: request.owner == OPERATOR,
        docker_config: request.docker_config.clone(),
        plain_http: table.plain_http.clone(),
        ca_files: table.ca_files.iter().map(|file| home.path().join(file)).collect(),
    }
}

/// An error may quote the operator's file, so no other owner gets to read it.
pub fn settings(home: &Home, table: &Registry, owner: &str) -> Result<RegistrySettings> {
    parse(home, table).map_err(|error| match owner {
        OPERATOR => error,
        _ => error!(Other, "config.toml has an error, which the operator's next build shows"),
    })
}

fn parse(home: &Home, table: &Registry) -> Result<RegistrySettings> {
    let mut settings = RegistrySettings::default();
    settings.mirrors_only = table.mirrors_only;
    settings.address_policy = Some(match table.block_private {
        true => |address| check_pull(classify(address.to_canonical()), true),
        false => |address| check_pull(classify(address.to_canonical()), false),
    });
    let opened = settings.open_hosts(&table.open_to_keys).map_err(from_builder);
    opened.context(Place(home, &["registry", "open_to_keys"]))?;
    for (registry, mirrors) in &table.mirrors {
        let set = settings.set_mirrors(registry, mirrors).map_err(from_builder);
        set.context(Place(home, &["registry", "mirrors", registry]))?;
    }
    let file = table.docker_config.as_ref().map(|file| home.path().join(file)).or_else(docker_config);
    let shared = settings.share_logins(file, &table.shared_logins).map_err(from_builder);
    shared.context(Place(home, &["registry", "shared_logins"]))?;
    Ok(settings)
}
