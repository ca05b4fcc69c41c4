//! The supervisor as a process: one for each home, started by the first client that needs it.

use std::fs::{self, File, TryLockError};
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use airlock_client::daemon::{HANDOVER_DEADLINE, connect, stop};
use airlock_cluster::{Connection, LocalNode};
use airlock_common::block_store::BlockStore;
use airlock_common::config::Config;
use airlock_common::error::{Context, Result, error};
use airlock_common::home::Home;
use airlock_common::{api_level, heap, socket};
use airlock_core::store::Store;
use airlock_core::supervisor::Supervisor;
use airlock_protocol::DESCRIPTORS;
use airlock_protocol::host::supervisor_server::SupervisorServer;
use airlock_vmm::Vm;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tonic::service::Routes;

use crate::grpc::{Api, advice};
use crate::{log, monitor_http};

/// Becomes the home's supervisor, unless it has one and `replace` is false. `agent` is the guest agent's binary.
pub fn run(home: Home, replace: bool, agent: &'static [u8]) -> Pin<Box<dyn Future<Output = Result<()>>>> {
    // An `async fn` is compiled in the crate that polls it, and the caller's is not optimised.
    Box::pin(supervise(home, replace, agent))
}

async fn supervise(home: Home, replace: bool, agent: &'static [u8]) -> Result<()> {
    rustix::process::umask(0o077.into());
    // Each VM takes a handful of descriptors.
    let max = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: max, maximum: max });
    let lock = home.prepare()?;
    if !lock_home(&home, &lock, replace).await? {
        return Ok(());
    }
    let log = log::start(&home).context("opening the supervisor's log")?;
    // A home from a newer release is refused before anything in it is moved or written.
    if home.database().exists() {
        Store::open(&home)?;
    }
    let block_store = BlockStore(&home);
    let opened = block_store.open(|| Vm::any_runs(&home));
    let served = async {
        opened?;
        run_locked(&home, &log, agent).await
    }
    .await;
    block_store.close();
    // The lock goes with the process, once all its threads have stopped.
    std::mem::forget(lock);
    served
}

async fn run_locked(home: &Home, log: &File, agent: &'static [u8]) -> Result<()> {
    let store = Store::open(home)?;
    let cluster = Connection::open(home)?;
    let supervisor =
        Supervisor::open(home.clone(), store, agent, cluster.as_ref().map(Connection::remote)).await?;
    let node = cluster.map(|cluster| cluster.join(supervisor.clone(), advice));
    // Commands that need the config say what is wrong with it, and the others still work.
    if let Some(address) = Config::load(home).unwrap_or_default().monitor.listen {
        monitor_http::start(supervisor.clone(), address).await?;
    }
    let listener = listen(home).context(format_args!("listening on {}", home.socket().display()))?;
    rustix::stdio::dup2_stderr(log).context("leaving the terminal")?;
    tracing::info!(pid = std::process::id(), "supervisor {} is ready", env!("CARGO_PKG_VERSION"));
    // This does nothing outside a systemd unit.
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
    tokio::spawn(heap::trim_periodically());
    let served = serve(supervisor.clone(), node, listener).await;
    let _ = fs::remove_file(home.socket());
    supervisor.prepare_to_exit().await;
    served
}

/// Takes the home's lock. Returns false if another supervisor has it and is serving.
async fn lock_home(home: &Home, lock: &File, replace: bool) -> Result<bool> {
    let mut start = Instant::now();
    while start.elapsed() < HANDOVER_DEADLINE {
        match lock.try_lock() {
            Ok(()) => return Ok(true),
            Err(TryLockError::Error(cause)) => return Err(cause).context("locking AIRLOCK_HOME"),
            Err(TryLockError::WouldBlock) if connect(home).await?.is_some() => {
                if !replace {
                    return Ok(false);
                }
                // A client may start yet another before this one has the lock.
                stop(home).await?;
                start = Instant::now();
            }
            Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(5)).await,
        }
    }
    Err(error!(
        Unavailable,
        "another supervisor holds {} but does not answer; see supervisor.log there",
        home.path().display()
    ))
}

fn listen(home: &Home) -> io::Result<UnixListener> {
    let _ = fs::remove_file(home.socket());
    let listener = socket::bind(&home.socket())?;
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

/// Serves until `shutdown`, or until a signal, which leaves the VMs for the next supervisor.
async fn serve(
    supervisor: Arc<Supervisor>,
    node: Option<Arc<LocalNode>>,
    listener: UnixListener,
) -> Result<()> {
    let stop = Arc::new(Notify::new());
    let reflection =
        || tonic_reflection::server::Builder::configure().register_encoded_file_descriptor_set(DESCRIPTORS);
    let api = Api::new(supervisor, node, stop.clone());
    let routes = Routes::new(SupervisorServer::with_interceptor(api, api_level::check))
        .add_service(reflection().build_v1().context("starting reflection")?)
        .add_service(reflection().build_v1alpha().context("starting reflection")?);
    let server = airlock_http::serve_grpc(listener, routes);
    let mut terminate = signal(SignalKind::terminate()).context("watching for signals")?;
    tokio::select! {
        served = server => served.context("serving"),
        _ = terminate.recv() => Ok(()),
        () = stop.notified() => {
            // This lets the reply to `shutdown` out.
            tokio::time::sleep(Duration::from_millis(20)).await;
            Ok(())
        }
    }
}
