//! Ties a workspace to the start and the end of its sandbox.

use airlock_client::internal::reply_of;
use airlock_client::{Client, Sandbox, SandboxOptions};
use airlock_common::error::Result;
use airlock_common::task::{BoxFuture, blocking};
use airlock_protocol::guest::Empty;
use airlock_protocol::host::ListRequest;

use crate::collect::Outcome;
use crate::guest::Guest;
use crate::send::Request;
use crate::workspace::{Kept, LABEL, Workspaces};

/// A sandbox's settings, and the project to send to it.
#[derive(Clone)]
pub struct NewSandbox {
    pub options: SandboxOptions,
    pub workspace: Option<Request>,
    pub workspaces: Workspaces,
    /// This gets what the user should know, such as which files were held back.
    pub note: fn(&str),
}

impl NewSandbox {
    /// If the project can't be sent, no sandbox is left.
    pub fn create(self, client: &Client) -> BoxFuture<'_, Result<Sandbox>> {
        Box::pin(async move {
            let Self { mut options, workspace, workspaces, note } = self;
            let Some(request) = workspace else { return client.create(options).await };
            workspaces.collect_garbage(client).await?;
            let prepared = blocking(move || workspaces.prepare(request)).await?;
            prepared.notes().iter().for_each(|line| note(line));
            prepared.configure(&mut options.request);
            let sandbox = client.create(options).await?;
            let sending = async {
                let guest = Guest::new(sandbox.clone()).await?;
                blocking(move || prepared.send(&guest)).await
            };
            if let Err(error) = sending.await {
                let _ = sandbox.remove().await;
                return Err(error);
            }
            Ok(sandbox)
        })
    }
}

impl Workspaces {
    /// Keeps the result of a sandbox that is about to go. If some or all of it can't be read, a checkpoint saves it.
    pub async fn keep_last(&self, sandbox: &Sandbox, note: fn(&str)) -> Result<Outcome> {
        let workspaces = self.clone();
        let keeping = async {
            let guest = Guest::new(sandbox.clone()).await?;
            blocking(move || {
                let outcome = workspaces.keep(&guest)?;
                if outcome.summary()?.files == 0 {
                    outcome.workspace.remember(&Kept { result: None, ..outcome.kept.clone() })?;
                }
                Ok(outcome)
            })
            .await
        };
        let outcome = keeping.await.map_err(|error| error.with_prefix("reading the workspace"));
        if !outcome.as_ref().is_ok_and(|outcome| outcome.left_out.is_empty()) {
            note(&match sandbox.checkpoint().await {
                Ok(id) => format!(
                    "not all of the workspace was kept, so the sandbox is saved; `airlock fork {id}` brings it back"
                ),
                Err(error) => {
                    format!("not all of the workspace was kept, and a checkpoint failed too: {error}")
                }
            });
        }
        outcome
    }

    /// Removes the workspaces that no sandbox or checkpoint has, unless a result is kept. Returns the bytes freed.
    pub async fn collect_garbage(&self, client: &Client) -> Result<u64> {
        // One that is finished at this point has its sandbox in the list below.
        let candidates = self.removable();
        if candidates.is_empty() {
            return Ok(0);
        }
        let sandboxes =
            reply_of(client.api().list(ListRequest {}).await)?.sandboxes.into_iter().map(|one| one.labels);
        let snapshots = reply_of(client.api().list_snapshots(Empty {}).await)?
            .snapshots
            .into_iter()
            .map(|one| one.labels);
        let in_use: Vec<_> =
            sandboxes.chain(snapshots).filter_map(|mut labels| labels.remove(LABEL)).collect();
        let workspaces = self.clone();
        blocking(move || {
            Ok(candidates.iter().filter(|id| !in_use.contains(id)).map(|id| workspaces.remove(id)).sum())
        })
        .await
    }
}
