//! Who is signed in, and how the host, the cluster and each account stand.

use airlock_common::task::spawn_uncancellable;
use airlock_core::supervisor::ResourceUse;
use airlock_protocol::host::Node;
use axum::Extension;
use serde_json::{Value, json};

use super::reply::{Caller, Reply, reply, rows};
use crate::failure::Failure;

pub async fn me(Extension(visitor): Caller) -> Reply {
    let owner = visitor.principal.owner();
    reply(json!({"owner": owner, "is_operator": visitor.is_operator(), "version": env!("CARGO_PKG_VERSION")}))
}

/// An owner's session is only a signature, so there is nothing of it here to end.
pub async fn sign_out(Extension(visitor): Caller) -> Reply {
    if visitor.is_operator() {
        visitor.access.close();
    }
    reply(())
}

fn describe_use(line: &ResourceUse) -> Value {
    let ResourceUse { resource, used, limit } = line;
    json!({"resource": resource.name(), "used": used, "limit": limit, "is_bytes": resource.is_bytes()})
}

fn describe_node(node: Node) -> Value {
    json!({
        "name": node.name,
        "state": node.state,
        "vmm": node.vmm,
        "sandboxes": node.sandboxes,
        "running": node.running,
        "memory_bytes": node.memory_bytes,
        "memory_limit_bytes": node.memory_limit_bytes,
    })
}

/// An owner sees only its own account.
pub async fn health(Extension(visitor): Caller) -> Reply {
    let accounts = visitor.principal.accounts()?.into_iter();
    let accounts = accounts
        .map(|(owner, account)| json!({"owner": owner, "lines": Value::from_iter(account.iter().map(describe_use))}));
    let mut health = json!({"accounts": Value::from_iter(accounts)});
    if let Some(host) = visitor.principal.host() {
        health["host"] = json!(host.capacity());
        health["fallback_warning"] = host.launcher().backends().fallback_warning().into();
        match visitor.operator()?.nodes().await {
            Ok(nodes) => health["nodes"] = nodes.into_iter().map(describe_node).collect(),
            Err(error) => health["cluster_error"] = error.to_string().into(),
        }
    }
    reply(health)
}

/// Runs `doctor`'s checks, which start a VM.
pub async fn examine(Extension(visitor): Caller) -> Reply {
    let host = visitor.principal.host().ok_or_else(Failure::for_operator_alone)?.clone();
    let findings = spawn_uncancellable(async move { host.examine(None).await }).await?;
    let messages = findings.into_iter().map(airlock_vmm::to_message);
    rows(messages.map(|found| json!({"check": found.check, "status": found.status, "detail": found.detail})))
}
