//! HTTP between nodes, over mutual TLS. Whoever has `keys/cluster.pem` is a node.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use airlock_common::error::{Context, Result};
use airlock_common::home::Home;
use airlock_common::key_files;
use airlock_http::PendingUpgrade;
use axum::body::Body;
use axum::extract::Request;
use axum::http::Version;
use axum::response::Response;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::pki_types::{PrivateKeyDer, ServerName};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};

/// All nodes are equals, so all have one name.
const NAME: &str = "node.airlock.invalid";
const CONNECT_DEADLINE: Duration = Duration::from_secs(3);
/// A node that has gone silent fails its connections about this soon.
const SILENCE_DEADLINE: Duration = Duration::from_secs(15);

pub struct Peers {
    pub acceptor: TlsAcceptor,
    client: Client<HttpsConnector<HttpConnector>, Body>,
}

impl Peers {
    pub fn open(home: &Home) -> Result<Self> {
        let key = key_files::load_or_create(home, "cluster.pem", || {
            Ok(KeyPair::generate().context("making a key")?.serialize_pem().into())
        })?;
        Self::with_key(&String::from_utf8_lossy(&key)).context("using keys/cluster.pem")
    }

    /// Each node makes the same authority from the key, and a certificate of its own under that.
    fn with_key(key: &str) -> Result<Self, Box<dyn std::error::Error>> {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.distinguished_name.push(DnType::CommonName, "Airlock cluster");
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::from_pem(key)?)?;
        let own_key = KeyPair::generate()?;
        let chain =
            vec![CertificateParams::new([NAME.into()])?.signed_by(&own_key, &authority)?.der().clone()];
        let own_key = PrivateKeyDer::Pkcs8(own_key.serialize_der().into());
        let provider = Arc::new(default_provider());
        let mut roots = RootCertStore::empty();
        roots.add(authority.der().clone())?;

        let server = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(
                WebPkiClientVerifier::builder_with_provider(roots.clone().into(), provider.clone())
                    .build()?,
            )
            .with_single_cert(chain.clone(), own_key.clone_key())?;
        let tls = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, own_key)?;
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_DEADLINE));
        tcp.set_keepalive(Some(SILENCE_DEADLINE / 3));
        tcp.set_keepalive_interval(Some(SILENCE_DEADLINE / 3));
        tcp.set_tcp_user_timeout(Some(SILENCE_DEADLINE));
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls)
            .https_only()
            .with_server_name_resolver(FixedServerNameResolver::new(ServerName::try_from(NAME)?))
            .enable_http1()
            .wrap_connector(tcp);
        let client = Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector);
        Ok(Self { acceptor: Arc::new(server).into(), client })
    }

    /// Streams both bodies, and carries an upgraded connection.
    pub async fn send(
        &self,
        to: SocketAddr,
        mut request: Request,
    ) -> Result<Response, hyper_util::client::legacy::Error> {
        let upgrade = PendingUpgrade::take_from(&mut request);
        let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
        *request.uri_mut() = format!("https://{to}{target}").parse().unwrap_or_default();
        *request.version_mut() = Version::HTTP_11;
        let mut response = self.client.request(request).await?;
        upgrade.splice(&mut response);
        Ok(response.map(Body::new))
    }
}
