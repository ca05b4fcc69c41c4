//! Checks the options of `airlock serve`, and listens for as long as that runs.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use airlock_common::config::{BackendChoice, Config};
use airlock_common::error::{Context, Result, error};
use airlock_common::progress::Progress;
use airlock_core::supervisor::Supervisor;
use airlock_core::tenant::Tenants;
use airlock_egress::host_name;
use airlock_http::{Forwarded, Forwarder, Responding, Site};
use airlock_vmm::Backend;
use axum::extract::Request;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::app::App;
use crate::server::Server;

pub struct Options {
    pub address: SocketAddr,
    pub domain: String,
    /// The certificates, and the key.
    pub tls: Option<(PathBuf, PathBuf)>,
    pub backend: Option<BackendChoice>,
    pub allow_emulation: bool,
}

pub struct Listener {
    pub address: SocketAddr,
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
    app: App,
}

fn acceptor(certificates: &Path, key: &Path) -> Result<TlsAcceptor> {
    let chain = CertificateDer::pem_file_iter(certificates).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let chain = chain.context(format_args!("reading the certificate {} as PEM", certificates.display()))?;
    let key = PrivateKeyDer::from_pem_file(key)
        .context(format_args!("reading the key {} as PEM", key.display()))?;
    let mut config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .context("pairing the certificate with the key")?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

impl Listener {
    /// `console` is given the back end that owners' sandboxes may use.
    pub async fn bind(
        supervisor: Arc<Supervisor>,
        tenants: Arc<Tenants>,
        forwarder: Option<Arc<dyn Forwarder>>,
        options: Options,
        console: impl FnOnce(BackendChoice) -> Site,
        progress: &Progress,
    ) -> Result<Self> {
        let is_on_loopback = options.address.ip().to_canonical().is_loopback();
        let domain = host_name(&options.domain).ok_or_else(|| {
            error!(Invalid, "{:?} is not a domain; give one such as sbx.example.com", options.domain)
        })?;
        let choice = options.backend.unwrap_or(Config::load(supervisor.home())?.backend);
        let backend = match supervisor.launcher().backend(choice, progress).await? {
            Backend::Firecracker => BackendChoice::Firecracker,
            // `auto` stays, so that creates go back to Firecracker when KVM works again.
            Backend::Qemu if is_on_loopback || options.allow_emulation => choice,
            Backend::Qemu => {
                return Err(error!(
                    Refused,
                    "QEMU's emulation promises no isolation; listen on loopback, use Firecracker, or give --allow-emulation"
                ));
            }
        };
        let tls = options.tls.map(|(certificates, key)| acceptor(&certificates, &key)).transpose()?;
        if tls.is_none() && !is_on_loopback {
            progress.report("without --tls-cert, keys and tokens cross the network in the clear");
        }
        let listening = format!("listening on {} (--listen names another address)", options.address);
        let socket = TcpListener::bind(options.address).await.context(&listening)?;
        let address = socket.local_addr().context(listening)?;

        supervisor.gateway().set_served(address.port(), true);
        let server = Server {
            volume_threads: Default::default(),
            domain_and_port: if address.port() == 443 {
                domain.clone()
            } else {
                format!("{domain}:{}", address.port())
            },
            scheme: if tls.is_some() { "https" } else { "http" },
            tenants,
            forwarder,
            supervisor,
            backend,
            domain,
            is_on_loopback,
        };
        Ok(Self { address, socket, tls, app: App::new(server, console(backend)) })
    }

    /// What `E2B_DOMAIN` must be.
    pub fn domain_and_port(&self) -> &str {
        &self.app.server.domain_and_port
    }

    pub fn backend(&self) -> BackendChoice {
        self.app.server.backend
    }

    /// Returns what answers the clients' requests that other nodes pass on.
    pub fn forwarded_handler(&self) -> impl Fn(Request, Forwarded) -> Responding + Send + Sync + use<> {
        let app = self.app.clone();
        move |request, forwarded| app.respond(request, forwarded)
    }

    /// To drop this ends the connections.
    pub async fn run(&self) -> Infallible {
        let app = self.app.clone();
        let handler = move |request, client: SocketAddr| {
            let is_local = app.server.is_on_loopback && client.ip().to_canonical().is_loopback();
            app.respond(request, Forwarded { hops: 0, is_local })
        };
        let fence = self.app.server.supervisor.fence();
        airlock_http::serve(&self.socket, self.tls.as_ref(), fence, Arc::new(handler)).await
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.app.server.supervisor.gateway().set_served(self.address.port(), false);
    }
}
