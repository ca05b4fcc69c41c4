//! A sandbox's lifecycle, and the requests and jobs that reach its guest.

use std::sync::{Arc, Mutex};

use airlock_common::error::{Result, from_failure, from_status};
use airlock_common::job::{self, Job};
use airlock_protocol::MAX_WINDOW;
use airlock_protocol::guest::{Open, Request, reply, request, to_job, work};
use airlock_protocol::host;
use tokio_stream::StreamExt;
use tonic::Streaming;

use crate::connection::{Api, BoxedCall, Connection, reply_of};

/// A handle to a sandbox. Dropping it leaves the sandbox running, unless that is ephemeral.
#[derive(Clone, Debug)]
pub struct Sandbox {
    connection: Connection,
    id: String,
    /// The supervisor removes an ephemeral sandbox once this stream closes.
    _keep_alive: Option<Arc<Mutex<Streaming<host::Step>>>>,
}

impl Sandbox {
    pub(crate) fn new(connection: Connection, id: String, keep_alive: Option<Streaming<host::Step>>) -> Self {
        Self { connection, id, _keep_alive: keep_alive.map(|steps| Arc::new(Mutex::new(steps))) }
    }

    /// The sandbox's id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Ends the VM, and deletes its disk.
    pub async fn remove(&self) -> Result<()> {
        reply_of(self.api().remove(self.reference()).await).map(drop)
    }

    /// Saves the sandbox to disk and ends its VM, until [`resume`](Self::resume).
    pub async fn pause(&self) -> Result<()> {
        reply_of(self.api().pause(self.reference()).await).map(drop)
    }

    /// Brings a paused sandbox back, with its memory and processes.
    pub async fn resume(&self) -> Result<()> {
        reply_of(self.api().resume(host::ResumeRequest { sandbox: self.id.clone(), how: None }).await)
            .map(drop)
    }

    /// Saves the sandbox's memory and disk while it goes on running. Returns the checkpoint's id.
    pub async fn checkpoint(&self) -> Result<String> {
        let request = host::CheckpointRequest { sandbox: self.id.clone(), ..Default::default() };
        Ok(reply_of(self.api().checkpoint(request).await)?.id)
    }

    /// Puts the sandbox back as it was at a checkpoint.
    pub async fn rollback(&self, checkpoint: &str) -> Result<()> {
        let request =
            host::RollbackRequest { sandbox: self.id.clone(), checkpoint: checkpoint.into(), how: None };
        reply_of(self.api().rollback(request).await).map(drop)
    }

    /// Makes copies of the sandbox, with its memory and processes. They last until they are removed.
    pub async fn fork(&self, count: u32) -> Result<Vec<Sandbox>> {
        fork(&self.connection, &self.id, count).await
    }

    pub(crate) fn open(&self, open: Open) -> BoxedCall<'_, Job> {
        let (requests, queued) = job::requests();
        let first = host::AttachRequest {
            sandbox: self.id.clone(),
            message: Some(to_job::Message::Open(open).into()),
        };
        let rest =
            queued.map(|message| host::AttachRequest { sandbox: String::new(), message: Some(message) });
        Box::pin(async move {
            let events = reply_of(self.api().attach(tokio_stream::once(first).chain(rest)).await)?;
            Job::new(requests, events.map(|event| event.map_err(from_status))).await
        })
    }

    fn reference(&self) -> host::SandboxRef {
        host::SandboxRef { sandbox: self.id.clone() }
    }
}

// These are for Airlock's CLI and MCP server, and are no part of the API.
#[doc(hidden)]
impl Sandbox {
    pub fn api(&self) -> Api {
        self.connection.api()
    }

    pub async fn start(&self, work: work::Kind) -> Result<Job> {
        self.open(Open { window: MAX_WINDOW as u32, ..job::open_request(work) }).await
    }

    pub fn call(&self, kind: request::Kind) -> BoxedCall<'_, Option<reply::Kind>> {
        let request = host::CallRequest {
            sandbox: self.id.clone(),
            request: Some(Request { id: String::new(), kind: Some(kind) }),
        };
        Box::pin(async move {
            match reply_of(self.api().call(request).await)?.kind {
                Some(reply::Kind::Failure(failure)) => Err(from_failure(failure)),
                reply => Ok(reply),
            }
        })
    }
}

pub(crate) async fn fork(connection: &Connection, source: &str, count: u32) -> Result<Vec<Sandbox>> {
    if count == 0 {
        return Ok(Vec::new());
    }
    let request = host::ForkRequest { source: source.into(), count, ..Default::default() };
    let forks = reply_of(connection.api().fork(request).await)?.sandboxes;
    Ok(forks.into_iter().map(|fork| Sandbox::new(connection.clone(), fork.id, None)).collect())
}
