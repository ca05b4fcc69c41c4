//! Templates with their builds, volumes, and secrets by name.

use airlock_core::mounts::Location;
use airlock_core::template::built_in_names;
use axum::Extension;
use axum::extract::Query;
use serde::Deserialize;
use serde_json::{Value, json};

use super::reply::{Caller, Reply, reply, rows, shown, shown_as_lines};

/// A built-in template is listed before its first use too, with no time.
pub async fn templates(Extension(visitor): Caller) -> Reply {
    let built = visitor.principal.templates()?;
    let unbuilt = built_in_names().filter(|name| built.iter().all(|template| template.name != *name));
    let described = built.iter().map(|template| {
        json!({"name": shown(&template.name), "source": shown(&template.source), "created_ms": template.created_ms})
    });
    rows(described.chain(unbuilt.map(|name| json!({"name": name, "source": "", "created_ms": null}))))
}

pub async fn builds(Extension(visitor): Caller) -> Reply {
    reply(json!(visitor.principal.builds()))
}

#[derive(Deserialize)]
pub struct Build {
    id: String,
}

pub async fn build_log(Extension(visitor): Caller, Query(Build { id }): Query<Build>) -> Reply {
    let reading = async move { visitor.principal.build_log(&id).map(|log| shown_as_lines(log.as_bytes())) };
    reply(visitor.share.read_log(reading).await?)
}

pub async fn volumes(Extension(visitor): Caller) -> Reply {
    rows(visitor.principal.volumes()?.into_iter().map(|(volume, used_bytes)| {
        json!({
            "id": volume.id,
            "name": shown(&volume.name),
            "owner": volume.owner,
            "bytes": volume.bytes,
            "used_bytes": used_bytes,
            "node": if let Location::Node(node) = volume.location { Some(node) } else { None },
            "created_ms": volume.created_ms,
        })
    }))
}

/// A header's pattern is left out, since someone may have typed a value into it.
pub async fn secrets(Extension(visitor): Caller) -> Reply {
    rows(visitor.principal.secrets().into_iter().map(|secret| {
        json!({
            "name": shown(&secret.name),
            "owner": secret.owner,
            "hosts": Value::from_iter(secret.hosts.iter().map(|host| shown(host))),
            "service": secret.service,
            "source": secret.source,
            "created_ms": secret.created_ms,
        })
    }))
}
