//! The requests about a cluster's nodes.

use airlock_cluster::{Load, LocalNode};
use airlock_common::error::{Result, error};
use airlock_protocol::host;

async fn joined(node: Option<&LocalNode>) -> Result<&LocalNode> {
    let alone =
        || error!(Refused, "this host is in no cluster; add [cluster] to config.toml, and `airlock restart`");
    let cluster = node.ok_or_else(alone)?;
    cluster.joined().await.map(|()| cluster)
}

fn describe(cluster: &LocalNode, name: String, load: Load) -> host::Node {
    let node = cluster.node(&name);
    let state = match &node {
        None => "lost",
        Some(node) if node.is_draining => "draining",
        Some(node) if node.build.is_none() => "idle",
        Some(node) if node.is_full => "full",
        Some(_) => "ready",
    };
    let build = node.as_ref().and_then(|node| node.build.as_ref());
    host::Node {
        name,
        state: state.into(),
        address: node.as_ref().map(|node| node.address.to_string()).unwrap_or_default(),
        vmm: build.map(|build| format!("{} {}", build.backend, build.version)).unwrap_or_default(),
        cpu: build.map(|build| build.cpu.clone()).unwrap_or_default(),
        sandboxes: load.sandboxes,
        running: load.running,
        memory_bytes: load.memory,
        encryption: node.as_ref().map_or("", |node| cluster.encryption(node)).into(),
        memory_limit_bytes: node.map_or(0, |node| node.memory_limit),
    }
}

/// A node with no lease is listed for as long as it owns a sandbox.
pub async fn list(node: Option<&LocalNode>) -> Result<host::NodeList> {
    let cluster = joined(node).await?;
    let mut loads = cluster.loads();
    cluster.nodes().into_iter().for_each(|node| _ = loads.entry(node.name).or_default());
    Ok(host::NodeList {
        nodes: loads.into_iter().map(|(name, load)| describe(cluster, name, load)).collect(),
    })
}

pub async fn drain(node: Option<&LocalNode>, request: host::DrainRequest) -> Result<host::Drained> {
    let cluster = joined(node).await?;
    let name = if request.node.is_empty() { cluster.name() } else { &request.node };
    let moved = cluster.drain(name, request.undo).await?;
    Ok(host::Drained {
        moved: moved
            .iter()
            .map(|record| (record.id.clone(), record.node().unwrap_or_default().into()))
            .collect(),
    })
}
