//! The operator's console, which asks the CLI on the other end of the stream about workspaces.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use airlock_cluster::LocalNode;
use airlock_common::error::{Result, error, unexpected};
use airlock_common::locks::lock;
use airlock_console::{Operator, OperatorConsole};
use airlock_core::supervisor::Supervisor;
use airlock_protocol::host::workspace_reply::Outcome;
use airlock_protocol::host::{self, FromConsole, ToConsole, from_console, to_console};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, Streaming};

use super::{convert, nodes};

pub type Messages = UnboundedReceiverStream<Result<FromConsole, Status>>;

struct Caller {
    node: Option<Arc<LocalNode>>,
    messages: mpsc::UnboundedSender<Result<FromConsole, Status>>,
    next_id: AtomicU64,
    /// This is unset once the caller has hung up.
    waiting: Mutex<Option<HashMap<u64, oneshot::Sender<Outcome>>>>,
}

impl Caller {
    fn send(&self, message: from_console::Message) {
        let _ = self.messages.send(Ok(FromConsole { message: Some(message) }));
    }

    async fn receive(&self, mut incoming: Streaming<ToConsole>) {
        while let Ok(Some(ToConsole { message })) = incoming.message().await {
            if let Some(to_console::Message::Reply(host::WorkspaceReply { id, outcome: Some(outcome) })) =
                message
                && let Some(waiting) = lock(&self.waiting).as_mut().and_then(|all| all.remove(&id))
            {
                let _ = waiting.send(outcome);
            }
        }
        *lock(&self.waiting) = None;
    }
}

#[async_trait::async_trait]
impl Operator for Caller {
    async fn workspace(&self, request: host::WorkspaceRequest) -> Result<String> {
        let id = self.next_id.fetch_add(1, Relaxed);
        let (reply, replied) = oneshot::channel();
        lock(&self.waiting).as_mut().ok_or_else(unexpected)?.insert(id, reply);
        self.send(from_console::Message::Request(host::WorkspaceRequest { id, ..request }));
        match replied.await.map_err(|_| error!(Unavailable, "`airlock console` has ended; run it again"))? {
            Outcome::Json(json) => Ok(json),
            Outcome::Error(message) => Err(error!(Refused, "{message}")),
        }
    }

    async fn nodes(&self) -> Result<Vec<host::Node>> {
        let Some(node) = &self.node else { return Ok(Vec::new()) };
        Ok(nodes::list(Some(node)).await?.nodes)
    }
}

pub async fn open(
    supervisor: Arc<Supervisor>,
    node: Option<Arc<LocalNode>>,
    mut incoming: Streaming<ToConsole>,
) -> Result<Messages> {
    let Ok(Some(ToConsole { message: Some(to_console::Message::Open(options)) })) = incoming.message().await
    else {
        return Err(error!(Invalid, "the first message must have the console's options"));
    };
    let port = options.port.try_into().map_err(|_| error!(Invalid, "{} is not a port", options.port))?;
    let (messages, stream) = mpsc::unbounded_channel();
    let waiting = Mutex::new(Some(HashMap::new()));
    let caller = Arc::new(Caller { node, messages, next_id: AtomicU64::default(), waiting });
    let backend = convert::backend(&options.backend)?;
    let console = OperatorConsole::bind(supervisor, port, backend, caller.clone()).await?;
    caller.send(from_console::Message::Link(console.link().into()));
    tokio::spawn(async move {
        tokio::select! {
            _ = console.run() => {}
            () = caller.receive(incoming) => {}
        }
    });
    Ok(stream.into())
}
