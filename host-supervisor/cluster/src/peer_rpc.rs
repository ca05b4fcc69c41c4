//! What one node asks of another: JSON in an HTTP POST, over mutual TLS.

use std::pin::Pin;

use airlock_common::error::{Context, Result, error, from_status, to_status};
use airlock_common::task::spawn_uncancellable;
use airlock_core::account::Resource;
use airlock_core::records::{SandboxRecord, SnapshotRecord};
use airlock_core::sandbox::Request;
use airlock_core::store::Record;
use airlock_core::supervisor::{ForkOptions, ForkSource};
use axum::body::{Body, to_bytes};
use serde::{Deserialize, Serialize};

use super::local_node::LocalNode;
use super::placement::Node;
use super::records::record_key;

const MAX_MESSAGE: usize = 256 << 20;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PeerRequest {
    /// This is refused unless the sandbox is paused.
    HandOver {
        sandbox: String,
        to: String,
    },
    Wake {
        sandbox: String,
    },
    Fork {
        snapshot: String,
        count: u32,
        #[serde(rename = "offspring")]
        options: ForkOptions,
    },
    Drain {
        undo: bool,
    },
    /// This frees storage from an owner's caches. Released nodes publish none, and so are never asked.
    Evict {
        owner: String,
        bytes: u64,
    },
}

/// The sandboxes that were made or moved, or else a gRPC code and a message.
type PeerReply = Result<Vec<SandboxRecord>, (i32, String)>;

impl LocalNode {
    /// The node may be this one.
    pub(crate) async fn call(&self, node: &Node, request: PeerRequest) -> Result<Vec<SandboxRecord>> {
        let silent = || Err(error!(Unavailable, "node {} did not answer; try again", node.name));
        self.try_call(node, &request).await.unwrap_or_else(silent)
    }

    /// Returns `None` if there was no reply. The node may then have done the work, or be doing it still.
    pub(crate) async fn try_call(
        &self,
        node: &Node,
        request: &PeerRequest,
    ) -> Option<Result<Vec<SandboxRecord>>> {
        if node.name == self.name() {
            return Some(self.run(request.clone()).await);
        }
        let request =
            axum::extract::Request::post("/").body(Body::from(serde_json::json!(request).to_string()));
        let reply = self.connection.peers.send(node.address, request.ok()?).await.ok()?;
        let reply: PeerReply =
            serde_json::from_slice(&to_bytes(reply.into_body(), MAX_MESSAGE).await.ok()?).ok()?;
        Some(reply.map_err(|(code, message)| from_status(tonic::Status::new(code.into(), message))))
    }

    /// Answers another node's [`Self::call`].
    pub(crate) async fn answer(&self, request: Body) -> String {
        let outcome = async {
            let request = to_bytes(request, MAX_MESSAGE).await.context("reading another node's request")?;
            let request =
                serde_json::from_slice(&request).context("this node is older than the one that asks")?;
            let is_operators = matches!(request, PeerRequest::Drain { .. } | PeerRequest::Wake { .. });
            let outcome = self.run(request).await;
            if is_operators { outcome.map_err(|error| error.advise(self.operator_advice)) } else { outcome }
        };
        let reply: PeerReply = outcome
            .await
            .map_err(to_status)
            .map_err(|status| (status.code().into(), status.message().into()));
        serde_json::json!(reply).to_string()
    }

    /// The future is boxed because a drain makes calls of its own.
    fn run(&self, request: PeerRequest) -> Pin<Box<dyn Future<Output = Result<Vec<SandboxRecord>>> + Send>> {
        let node = self.to_arc();
        Box::pin(spawn_uncancellable(async move {
            node.records.fence.check()?;
            let (sandbox, request) = match request {
                PeerRequest::HandOver { sandbox, to } => {
                    (sandbox, Request::HandOver { to, may_pause: false })
                }
                PeerRequest::Wake { sandbox } => (sandbox, Request::Wake),
                PeerRequest::Fork { snapshot, count, options } => {
                    node.records.mirror.refresh(&record_key(SnapshotRecord::KIND, &snapshot)).await?;
                    node.supervisor.reload_shared().await?;
                    let source = ForkSource::Snapshot(node.supervisor.snapshots().find(&snapshot)?);
                    return node.supervisor.fork_with(source, count, options).await;
                }
                PeerRequest::Drain { undo } => return node.drain_here(undo).await,
                PeerRequest::Evict { owner, bytes } => {
                    node.supervisor.ledger().evict(&owner, Resource::Storage, bytes);
                    return Ok(Vec::new());
                }
            };
            node.fresh_record(&sandbox).await?;
            node.owned_sandbox(&sandbox).await?.request(request).await.map(|()| Vec::new())
        }))
    }
}

#[test]
fn requests_are_spelled_as_released_nodes_spell_them() {
    let fork = r#"{"fork":{"snapshot":"s","count":2,"offspring":{"lease":{"pauses":true,"keeps_memory":true,
        "wakes":false,"renewal_ms":1,"retention_ms":null,"is_suspended":false},"notes":{},"expires_ms":3}}}"#;
    for released in [
        r#"{"hand_over":{"sandbox":"s","to":"b"}}"#,
        r#"{"wake":{"sandbox":"s"}}"#,
        r#"{"drain":{"undo":true}}"#,
        fork,
    ] {
        let request: PeerRequest = serde_json::from_str(released).unwrap();
        assert_eq!(serde_json::json!(request), serde_json::from_str::<serde_json::Value>(released).unwrap());
    }
}
