//! The requests about the HTTP API: its keys, and serving it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use airlock_cluster::{LocalNode, PeerListener};
use airlock_common::config::{BackendChoice, Config};
use airlock_common::error::{Result, error};
use airlock_common::progress::Progress;
use airlock_core::records::KeyRecord;
use airlock_core::supervisor::Supervisor;
use airlock_core::tenant::Tenants;
use airlock_e2b::{Listener, Options};
use airlock_http::Forwarder;
use airlock_protocol::host;

use super::convert;
use super::reply::Reporter;

const DEFAULT_ADDRESS: &str = "127.0.0.1:8787";
const DEFAULT_DOMAIN: &str = "sbx.localhost";

pub fn key(record: KeyRecord, key: String) -> host::Key {
    host::Key {
        id: record.id,
        owner: record.owner,
        created_unix_ms: record.created_ms,
        key,
        usage: Vec::new(),
    }
}

pub fn keys(supervisor: &Supervisor) -> host::KeyList {
    let accounts = supervisor.accounts();
    let with_usage = |record: KeyRecord| {
        let usage = accounts.get(&record.owner).into_iter().flatten().map(|line| host::ResourceUse {
            resource: line.resource.name().into(),
            used: line.used,
            limit: line.limit,
            is_bytes: line.resource.is_bytes(),
        });
        host::Key { usage: usage.collect(), ..key(record, String::new()) }
    };
    host::KeyList { keys: supervisor.keys().list().into_iter().map(with_usage).collect() }
}

pub fn options(request: host::ServeRequest) -> Result<Options> {
    let or = |given: String, default: &str| if given.is_empty() { default.into() } else { given };
    let address = or(request.listen, DEFAULT_ADDRESS);
    let numeric =
        address.strip_prefix("localhost:").map_or(address.clone(), |port| format!("127.0.0.1:{port}"));
    Ok(Options {
        address: numeric.parse().map_err(|_| {
            error!(Invalid, "{address:?} is not an address and a port, such as {DEFAULT_ADDRESS}")
        })?,
        domain: or(request.domain, DEFAULT_DOMAIN),
        tls: match (convert::path(&request.tls_certificate)?, convert::path(&request.tls_key)?) {
            (None, None) => None,
            (certificate, key) => Some(
                certificate.zip(key).ok_or_else(|| error!(Invalid, "TLS needs a certificate and a key"))?,
            ),
        },
        backend: convert::backend(&request.backend)?,
        allow_emulation: request.allow_emulation,
    })
}

/// Serves until the caller hangs up. A node takes the cluster's work for just as long.
pub async fn serve(
    supervisor: Arc<Supervisor>,
    tenants: Arc<Tenants>,
    node: Option<Arc<LocalNode>>,
    options: Options,
    reporter: Reporter,
) {
    let progress = reporter.progress();
    let binding = async {
        let forwarder = node.clone().map(|node| node as Arc<dyn Forwarder>);
        let console = {
            let supervisor = supervisor.clone();
            let tenants = tenants.clone();
            let forwarder = forwarder.clone();
            move |backend| airlock_console::for_keys(supervisor, tenants, forwarder, backend)
        };
        let clients =
            Listener::bind(supervisor.clone(), tenants, forwarder, options, console, &progress).await?;
        let peers = listen_to_peers(&supervisor, node, &clients, &progress).await?;
        Ok((clients, peers))
    };
    let (clients, peers) = match binding.await {
        Ok(listeners) => listeners,
        Err(error) => {
            reporter.send(Err(error));
            return;
        }
    };
    let serving =
        host::Serving { address: clients.address.to_string(), domain: clients.domain_and_port().into() };
    reporter.send(Ok(host::step::Kind::Serving(serving)));
    tokio::select! {
        _ = clients.run() => {}
        Some(_) = async { Some(peers.as_ref()?.run(clients.forwarded_handler()).await) } => {}
        Some(_) = async { Some(advertise_return_to_kvm(&supervisor, peers.as_ref()?, &clients).await) } => {}
        () = reporter.closed() => {}
    }
}

async fn listen_to_peers(
    supervisor: &Supervisor,
    node: Option<Arc<LocalNode>>,
    clients: &Listener,
    progress: &Progress,
) -> Result<Option<PeerListener>> {
    let config = Config::load(supervisor.home());
    let Some(node) = node else {
        if config.is_ok_and(|config| config.cluster.is_some()) {
            return Err(error!(
                Refused,
                "the supervisor started before [cluster] was added; `airlock restart`"
            ));
        }
        return Ok(None);
    };
    let vmm = supervisor.launcher().vmm(Some(clients.backend()), &config?, progress).await?;
    let peers = PeerListener::bind(node.clone(), vmm.build.clone()).await?;
    progress.report(format!("this is node {} of a cluster of {}", node.name(), node.nodes().len()));
    Ok(Some(peers))
}

/// A node that fell back to emulation must tell the others when its sandboxes are on Firecracker again.
async fn advertise_return_to_kvm(
    supervisor: &Supervisor,
    peers: &PeerListener,
    clients: &Listener,
) -> Infallible {
    let launcher = supervisor.launcher();
    let advertise = async || {
        let config = Config::load(supervisor.home())?;
        let vmm = launcher.vmm(Some(BackendChoice::Auto), &config, &Progress::silent()).await?;
        peers.advertise(vmm.build.clone()).await
    };
    while clients.backend() == BackendChoice::Auto
        && !(launcher.backends().has_chosen_firecracker() && advertise().await.is_ok())
    {
        tokio::time::sleep(Duration::from_secs(5)).await;
    }
    std::future::pending().await
}
