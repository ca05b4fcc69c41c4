//! Creates a sandbox together with its workspace.

use airlock_client::internal::reply_of;
use airlock_client::{Client, Sandbox, SandboxOptions};
use airlock_common::error::Result;
use airlock_common::task::{BoxFuture, blocking};
use airlock_protocol::guest::Empty;
use airlock_protocol::host::ListRequest;

use crate::guest::Guest;
use crate::send::Request;
use crate::workspace::{LABEL, Workspaces};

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
