//! `node`: a cluster's hosts.

use airlock_client::internal::reply_of;
use airlock_common::error::Result;
use airlock_common::units::size;
use airlock_protocol::guest::Empty;
use airlock_protocol::host::{DrainRequest, Node};
use clap::Subcommand;
use serde_json::{Value, json};

use crate::client::connect;
use crate::flags::Format;
use crate::print;

#[derive(Subcommand)]
pub enum NodeAction {
    /// List the nodes, with what each holds
    #[command(visible_alias = "list")]
    Ls {
        #[command(flatten)]
        format: Format,
    },
    /// Move a node's sandboxes to others, print where each went, and keep new ones from it
    Drain {
        /// Let it take sandboxes again
        #[arg(long)]
        undo: bool,
        /// [default: this one]
        node: Option<String>,
    },
}

fn to_json(node: &Node) -> Value {
    json!({
        "name": node.name,
        "state": node.state,
        "address": print::non_empty(&node.address),
        "vmm": print::non_empty(&node.vmm),
        "cpu": print::non_empty(&node.cpu),
        "sandboxes": node.sandboxes,
        "running": node.running,
        "memory_bytes": node.memory_bytes,
        "memory_limit_bytes": node.memory_limit_bytes,
        "encryption": print::non_empty(&node.encryption),
    })
}

fn to_row(node: Node) -> [String; 8] {
    let memory = format!("{} / {}", size(node.memory_bytes), size(node.memory_limit_bytes));
    [
        node.name,
        node.state,
        node.address,
        node.sandboxes.to_string(),
        node.running.to_string(),
        memory,
        node.vmm,
        node.encryption,
    ]
}

fn warn_if_encryption_waits(nodes: &[Node]) {
    let older = nodes.iter().filter(|node| node.encryption == "unsupported");
    let names: Vec<&str> = older.map(|node| node.name.as_str()).collect();
    if !names.is_empty() && nodes.iter().any(|node| matches!(&*node.encryption, "waiting" | "on")) {
        let names = names.join(", ");
        print::note(format_args!(
            "uploads to the bucket are not encrypted until these nodes are upgraded: {names}"
        ));
    }
}

pub async fn manage(action: NodeAction) -> Result<()> {
    let mut api = connect().await?.api();
    match action {
        NodeAction::Ls { format } => {
            let nodes = reply_of(api.list_nodes(Empty {}).await)?.nodes;
            warn_if_encryption_waits(&nodes);
            match format.json {
                true => print::json(nodes.iter().map(to_json).collect::<Value>()),
                false => print::table(
                    ["NAME", "STATE", "ADDRESS", "SANDBOXES", "RUNNING", "MEMORY", "VMM", "ENCRYPTION"],
                    nodes.into_iter().map(to_row),
                ),
            }
        }
        NodeAction::Drain { undo, node } => {
            let drained =
                reply_of(api.drain_node(DrainRequest { node: node.unwrap_or_default(), undo }).await)?;
            print::columns(drained.moved.into_iter().map(Into::into).collect::<Vec<[String; 2]>>());
        }
    }
    Ok(())
}
