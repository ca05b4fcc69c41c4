//! The gRPC connection that a client and its sandboxes share.

use std::path::PathBuf;
use std::pin::Pin;

use airlock_common::api_level;
use airlock_common::error::{Context, Result, error, from_status};
use airlock_common::home::Home;
use airlock_protocol::channel::Channel;
use airlock_protocol::host::supervisor_client::SupervisorClient;
use tokio::net::UnixStream;
use tonic::service::interceptor::InterceptedService;
use tonic::{Request, Response, Status};

use crate::daemon;

type Interceptor = fn(Request<()>) -> Result<Request<()>, Status>;
pub type Api = SupervisorClient<InterceptedService<Channel, Interceptor>>;

/// The frequent calls return this. An `async fn` is compiled in the crate that awaits it, which may be
/// unoptimised, whereas a boxed future is compiled here.
pub(crate) type BoxedCall<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

/// One HTTP/2 connection to a supervisor. Clones share it.
#[derive(Clone, Debug)]
pub struct Connection(Channel);

impl Connection {
    /// Connects to the home's supervisor. If none runs, it first starts the binary that `program` finds.
    pub async fn open_or_start(home: &Home, program: impl FnOnce() -> Result<PathBuf>) -> Result<Self> {
        if let Some(stream) = daemon::connect(home).await? {
            return Self::over(stream).await;
        }
        daemon::start(&program()?, home).await?;
        let stream = daemon::connect(home).await?.ok_or_else(|| {
            error!(
                Unavailable,
                "the supervisor stopped at once; see supervisor.log in {}",
                home.path().display()
            )
        })?;
        Self::over(stream).await
    }

    /// Speaks gRPC over a socket that is already connected.
    pub async fn over(stream: UnixStream) -> Result<Self> {
        Channel::over(stream).await.map(Self).context("talking to the supervisor")
    }

    /// Returns the generated client, which declares its API level in each request.
    pub fn api(&self) -> Api {
        let service = InterceptedService::new(self.0.clone(), api_level::declare as Interceptor);
        SupervisorClient::with_origin(service, Channel::origin()).max_decoding_message_size(usize::MAX)
    }
}

/// Unwraps a gRPC response, and turns its status into Airlock's error.
pub fn reply_of<T>(response: Result<Response<T>, Status>) -> Result<T> {
    response.map(Response::into_inner).map_err(from_status)
}
