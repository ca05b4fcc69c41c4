//! The entry point, which makes and finds sandboxes.

use std::path::Path;

use airlock_common::error::{Result, error, from_status, unexpected};
use airlock_common::home::Home;
use airlock_common::{api_level, spawn};
use airlock_protocol::host::{self, step};
use tonic::Streaming;

use crate::connection::{Api, BoxedCall, Connection, reply_of};
use crate::options::SandboxOptions;
use crate::paths::{absolute_reference, docker_config};
use crate::sandbox::{self, Sandbox};

/// A connection to a supervisor. Clones share it.
#[derive(Clone, Debug)]
pub struct Client {
    connection: Connection,
    progress: fn(&str),
}

impl Client {
    /// Connects to the supervisor of `AIRLOCK_HOME`. If none runs, the `airlock` on PATH is started.
    pub async fn connect() -> Result<Self> {
        Self::connect_to(Home::from_env()?.path()).await
    }

    /// Does what [`connect`](Self::connect) does, for the given home folder.
    pub async fn connect_to(home: impl AsRef<Path>) -> Result<Self> {
        let program = || {
            spawn::find_program("airlock")
                .ok_or_else(|| error!(Unavailable, "no supervisor runs, and airlock is not on PATH"))
        };
        let connection = Connection::open_or_start(&Home::at(home.as_ref())?, program).await?;
        Ok(Self::new(connection, |_| {}))
    }

    /// Creates a sandbox. The first use of a template builds and boots it, which takes a while.
    pub async fn create(&self, options: SandboxOptions) -> Result<Sandbox> {
        self.boxed_create(options).await
    }

    fn boxed_create(&self, options: SandboxOptions) -> BoxedCall<'_, Sandbox> {
        let template = absolute_reference(&options.request.template);
        let ephemeral = options.request.ephemeral;
        let request = host::CreateRequest { template, docker_config: docker_config(), ..options.request };
        let level = uses_newer_fields(&request).then_some(2);
        Box::pin(async move {
            let mut steps = reply_of(self.api().create(api_level::request(request, level)).await)?;
            match self.next_result(&mut steps).await? {
                Some(step::Kind::Sandbox(created)) => {
                    Ok(Sandbox::new(self.connection.clone(), created.id, ephemeral.then_some(steps)))
                }
                _ => Err(unexpected()),
            }
        })
    }

    /// Finds a sandbox by its name, its id or a unique prefix of its id.
    pub async fn sandbox(&self, wanted: &str) -> Result<Sandbox> {
        let found = reply_of(self.api().inspect(host::SandboxRef { sandbox: wanted.into() }).await)?;
        Ok(self.sandbox_unchecked(&found.id))
    }

    /// Lists every sandbox, oldest first.
    pub async fn sandboxes(&self) -> Result<Vec<Sandbox>> {
        let list = reply_of(self.api().list(host::ListRequest::default()).await)?;
        Ok(list.sandboxes.iter().map(|sandbox| self.sandbox_unchecked(&sandbox.id)).collect())
    }

    /// Makes sandboxes from a checkpoint, or from another sandbox: all of them, or none.
    pub async fn fork(&self, source: &str, count: u32) -> Result<Vec<Sandbox>> {
        sandbox::fork(&self.connection, source, count).await
    }

    /// Deletes a checkpoint. Sandboxes and checkpoints that came from it are not affected.
    pub async fn remove_checkpoint(&self, checkpoint: &str) -> Result<()> {
        reply_of(self.api().remove_snapshot(host::SnapshotRef { snapshot: checkpoint.into() }).await)
            .map(drop)
    }
}

fn uses_newer_fields(request: &host::CreateRequest) -> bool {
    request.idle_cpu_percent != 0
        || !request.workdir.is_empty()
        || request.trace_commands
        || request.keep_checkpoints != 0
        || !request.mounts.is_empty()
        || request.egress.as_ref().is_some_and(|egress| egress.ask || !egress.checkpoint_on.is_empty())
}

// These are for Airlock's CLI and MCP server, and are no part of the API.
#[doc(hidden)]
impl Client {
    pub fn new(connection: Connection, progress: fn(&str)) -> Self {
        Self { connection, progress }
    }

    pub fn api(&self) -> Api {
        self.connection.api()
    }

    /// Skips the lookup, which saves a round trip where the first request will find the sandbox anyway.
    pub fn sandbox_unchecked(&self, wanted: &str) -> Sandbox {
        Sandbox::new(self.connection.clone(), wanted.into(), None)
    }

    /// Reports progress, and returns the next step of any other kind.
    pub async fn next_result(&self, steps: &mut Streaming<host::Step>) -> Result<Option<step::Kind>> {
        while let Some(step) = steps.message().await.map_err(from_status)? {
            match step.kind {
                Some(step::Kind::Progress(line)) => (self.progress)(&line),
                None => {}
                result => return Ok(result),
            }
        }
        Ok(None)
    }
}
