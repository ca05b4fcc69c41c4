//! Speaks MCP, and makes the sandbox when a tool first needs it.

use std::pin::Pin;
use std::sync::Arc;

use airlock_client::Client;
use airlock_common::error::{Context, Result};
use airlock_workspace::NewSandbox;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Mutex;

use crate::limits::Limits;
use crate::progress::Activity;
use crate::session::{Session, comma_list};
use crate::tools::{self, Call, Checkpoint, Fork, Remove, Rollback};
use crate::{commands, files, workspace};

/// Reaches the supervisor, and starts it if need be.
pub type Connect = fn() -> Pin<Box<dyn Future<Output = Result<Client>> + Send>>;

struct Server {
    connect: Connect,
    new: NewSandbox,
    limits: Limits,
    /// The session is made at the first call, and again after its sandbox has gone.
    session: Mutex<Option<Arc<Session>>>,
}

/// Serves until stdin ends. The supervisor removes all that was made once this process hangs up.
pub fn serve(connect: Connect, new: NewSandbox, limits: Limits) -> Pin<Box<dyn Future<Output = Result<()>>>> {
    // An `async fn` is compiled in the crate that polls it, and the caller's is slower to build.
    Box::pin(serve_stdio(Server { connect, new, limits, session: Mutex::default() }))
}

async fn serve_stdio(server: Server) -> Result<()> {
    let server = Arc::new(server);
    let ending = server.clone();
    match server.serve((tokio::io::stdin(), tokio::io::stdout())).await {
        Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        started => {
            let running = started.context("stdin is not an MCP client")?;
            if ending.new.workspace.is_none() {
                return running.waiting().await.map(drop).context("serving MCP");
            }
            // A client may stop its server by a signal, and the work in the workspace must not go with it.
            let watch = |kind| signal(kind).context("watching for signals");
            let mut terminate = watch(SignalKind::terminate())?;
            let mut interrupt = watch(SignalKind::interrupt())?;
            let mut hang_up = watch(SignalKind::hangup())?;
            let served = tokio::select! {
                served = running.waiting() => served.map(drop).context("serving MCP"),
                _ = terminate.recv() => Ok(()),
                _ = hang_up.recv() => Ok(()),
                _ = interrupt.recv() => Ok(()),
            };
            let session = ending.session.try_lock().ok().and_then(|session| session.clone());
            if let Some(session) = session {
                session.keep_workspace(ending.new.note).await?;
            }
            served
        }
    }
}

impl Server {
    async fn session(&self) -> Result<Arc<Session>> {
        let mut slot = self.session.lock().await;
        if let Some(session) = &*slot {
            return Ok(session.clone());
        }
        let session = Session::open((self.connect)().await?, self.new.clone(), self.limits).await;
        Ok(slot.insert(session.context("the sandbox was not made")?.into()).clone())
    }

    async fn handle(
        &self,
        call: Call,
        activity: &Activity,
        context: &RequestContext<RoleServer>,
    ) -> Result<String> {
        // A cancelled call still finishes making the sandbox, whose first build may outlast a client's
        // timeout.
        let session = self.session().await?;
        if context.ct.is_cancelled() {
            return Err(commands::cancelled());
        }
        match dispatch(call, &session, activity, context.ct.cancelled()).await {
            Err(error) if session.is_gone().await => {
                self.session.lock().await.take_if(|current| Arc::ptr_eq(current, &session));
                Err(error.with_suffix(
                    "\nThe sandbox is gone, with its forks and checkpoints. The next call makes a new one.",
                ))
            }
            outcome => outcome,
        }
    }

    fn instructions(&self) -> String {
        let egress = self.new.options.request.egress.clone().unwrap_or_default();
        let workspace = self.new.workspace.as_ref().map(|workspace| {
            format!(
                " A copy of the user's project is in {}, where commands start.",
                workspace.guest_dir.display()
            )
        });
        format!(
            "These tools work in a Linux microVM that keeps its files and processes until this server ends. \
             Take a checkpoint before a risky step, and fork to try several ways at once. \
             The network is shut, except for these rules: {}; and for the hosts of these secrets, which are \
             added to requests outside the VM: {}. No tool can change that.{}",
            comma_list(egress.allow.iter()),
            comma_list(egress.secrets.iter()),
            workspace.unwrap_or_default()
        )
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("airlock", env!("CARGO_PKG_VERSION")))
            .with_instructions(self.instructions())
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(tools::all(self.new.workspace.is_some())))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let name = request.name;
        if !tools::all(self.new.workspace.is_some()).iter().any(|tool| tool.name == name) {
            return Err(ErrorData::invalid_params(format!("no tool {name:?}; tools/list names them"), None));
        }
        // Other failures are results, since those are what the model gets to read.
        let outcome = match Call::parse(&name, request.arguments.unwrap_or_default()) {
            Ok(call) => {
                let activity = Activity::default();
                activity.report_during(self.handle(call, &activity, &context), &context).await
            }
            Err(error) => Err(error),
        };
        Ok(CallToolResponse::from(match outcome {
            Ok(text) => CallToolResult::success(vec![ContentBlock::text(text)]),
            Err(error) => CallToolResult::error(vec![ContentBlock::text(error.to_string())]),
        }))
    }
}

/// Only commands stop when `cancelled`. The other calls are short, and must not be left half done.
async fn dispatch(
    call: Call,
    session: &Session,
    activity: &Activity,
    cancelled: impl Future<Output = ()>,
) -> Result<String> {
    match call {
        Call::RunCommand(run) => commands::run(session, run, activity, cancelled).await,
        Call::WaitForCommand(wait) => commands::wait(session, wait, activity, cancelled).await,
        Call::ReadFile(read) => files::read(session, read).await,
        Call::WriteFile(write) => files::write(session, write).await,
        Call::EditFile(edit) => files::edit(session, edit).await,
        Call::WorkspaceDiff(diff) => workspace::diff(session, diff).await,
        Call::Checkpoint(Checkpoint { sandbox }) => session.checkpoint(&sandbox).await,
        Call::Rollback(Rollback { checkpoint, sandbox }) => session.rollback(&sandbox, &checkpoint).await,
        Call::Fork(Fork { count, sandbox }) => session.fork(&sandbox, count.map_or(1, u32::from)).await,
        Call::Remove(Remove { id }) => session.remove(&id).await,
    }
}
