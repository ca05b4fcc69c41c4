//! Connects to one member of etcd, and logs in.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use airlock_common::config;
use airlock_common::error::{Context, Result, error};
use airlock_common::home::Home;
use airlock_protocol::channel::Channel;
use hyper::Uri;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioIo;
use tokio::sync::mpsc;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};
use tokio_stream::wrappers::ReceiverStream;
use tonic::codegen::Service;
use tonic::metadata::AsciiMetadataValue;
use tonic::{Request, Streaming};

use super::fault::{
    CHECK_CA, CHECK_HTTP2, CHECK_IDENTITY, CHECK_NAME, CHECK_SCHEME, Fault, GRANT, Kind, root_cause,
};
use super::proto::auth_client::AuthClient;
use super::proto::kv_client::KvClient;
use super::proto::lease_client::LeaseClient;
use super::proto::watch_client::WatchClient;
use super::proto::{
    AuthenticateRequest, Header, LeaseGrantRequest, LeaseKeepAliveRequest, LeaseResponse, RangeRequest,
    RangeResponse, TxnRequest, TxnResponse, WatchCreateRequest, WatchRequest, WatchResponse,
};

/// etcd takes values of 1.5 MiB by default, and advises against more than 10.
pub const MAX_MESSAGE: usize = 16 << 20;

const TLS_FAILURES: [(&str, &str); 6] = [
    ("not valid for name", CHECK_NAME),
    ("invalid peer certificate", CHECK_CA),
    ("NoApplicationProtocol", CHECK_HTTP2),
    ("fatal alert", CHECK_IDENTITY),
    ("handshake eof", CHECK_SCHEME),
    ("corrupt message", CHECK_SCHEME),
];

pub struct Dialer {
    connector: HttpsConnector<HttpConnector>,
    login: Option<AuthenticateRequest>,
    /// A key that this node may read, and that need not exist.
    probe: Vec<u8>,
    /// Once the settings have worked, a member that hangs up is failing, and no setting is to blame.
    has_connected: AtomicBool,
}

#[derive(Clone)]
pub struct Session {
    endpoint: Uri,
    requests: Channel,
    /// Over TLS, etcd can starve a watch that shares its connection with large reads.
    watches: Channel,
    token: Option<AsciiMetadataValue>,
    /// This node has a password, and etcd's authentication was off when the session began.
    has_unused_login: bool,
    probe: Vec<u8>,
}

pub struct Watch {
    responses: Streaming<WatchResponse>,
    /// To drop this ends the stream of requests.
    _requests: mpsc::Sender<WatchRequest>,
}

/// Returns a PEM file's text, and its certificates, of which it must have one.
fn read_pem(home: &Home, file: &Path) -> Result<(String, Vec<CertificateDer<'static>>)> {
    let bytes = std::fs::read(home.path().join(file)).context(format_args!("reading {file:?}"))?;
    let text = String::from_utf8_lossy(&bytes).replace('\u{feff}', "");
    let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text.as_bytes()).collect();
    match certificates {
        Ok(certificates) if !certificates.is_empty() => Ok((text, certificates)),
        _ => Err(error!(Invalid, "{file:?} has no certificate in PEM format, or a damaged one")),
    }
}

fn tls_config(home: &Home, settings: &config::Etcd) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    if let Some(file) = &settings.ca_file {
        for certificate in read_pem(home, file).context("ca_file")?.1 {
            roots.add(certificate).context("ca_file")?;
        }
    } else if settings.endpoints.iter().any(|endpoint| endpoint.starts_with("https:")) {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    }
    let builder = ClientConfig::builder_with_provider(Arc::new(default_provider()))
        .with_safe_default_protocol_versions()
        .context("setting up TLS")?
        .with_root_certificates(roots);
    let Some(file) = &settings.identity_file else { return Ok(builder.with_no_client_auth()) };
    let (text, chain) = read_pem(home, file).context("identity_file")?;
    let key = PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(|_| {
        error!(Invalid, "identity_file: {file:?} has no private key; append the certificate's, unencrypted")
    })?;
    builder.with_client_auth_cert(chain, key).context("identity_file")
}

impl Dialer {
    pub fn new(home: &Home, settings: &config::Etcd, probe: Vec<u8>) -> Result<Self> {
        let login = match (settings.user.clone(), settings.password.clone()) {
            (Some(name), Some(password)) => Some(AuthenticateRequest { name, password }),
            (None, None) => None,
            _ => return Err(error!(Invalid, "give both `user` and `password`, or neither")),
        };
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls_config(home, settings)?)
            .https_or_http()
            .enable_http2()
            .wrap_connector(tcp);
        Ok(Self { connector, login, probe, has_connected: AtomicBool::new(false) })
    }

    async fn connect(&self, endpoint: &Uri) -> Result<Channel, Fault> {
        let failed = |cause: String| Fault {
            remedy: TLS_FAILURES.iter().find(|(sign, _)| cause.contains(sign)).map(|(_, remedy)| *remedy),
            ..Fault::new(Kind::Unsent, &cause)
        };
        let connecting = self.connector.clone().call(endpoint.clone());
        let stream = connecting.await.map_err(|cause| failed(root_cause(&*cause)))?;
        Channel::over(TokioIo::new(stream)).await.map_err(|cause| self.hung_up(endpoint, &root_cause(&cause)))
    }

    /// It ends with a read, so no write is ever risked on a member that was cut off already.
    pub async fn open(&self, endpoint: &Uri) -> Result<Session, Fault> {
        let (requests, watches) = tokio::try_join!(self.connect(endpoint), self.connect(endpoint))?;
        let mut session = Session {
            endpoint: endpoint.clone(),
            requests,
            watches,
            token: None,
            has_unused_login: false,
            probe: self.probe.clone(),
        };
        let first_requests = async {
            if let Some(login) = &self.login {
                session.token = session.log_in(login.clone()).await?;
                session.has_unused_login = session.token.is_none();
            }
            session.probe().await
        };
        match first_requests.await {
            Ok(_) => {
                self.has_connected.store(true, Relaxed);
                Ok(session)
            }
            Err(fault) if fault.kind == Kind::Unknown && !fault.cause.starts_with("etcdserver:") => {
                Err(self.hung_up(endpoint, &fault.cause))
            }
            Err(fault) => Err(fault),
        }
    }

    /// Under TLS 1.3, a server rejects a client's certificate only after the client's handshake has ended.
    fn hung_up(&self, endpoint: &Uri, cause: &str) -> Fault {
        let remedy = if endpoint.scheme_str() == Some("https") { CHECK_IDENTITY } else { CHECK_SCHEME };
        Fault {
            remedy: (!self.has_connected.load(Relaxed)).then_some(remedy),
            ..Fault::new(Kind::Unsent, &format!("it dropped a new connection ({cause})"))
        }
    }
}

impl Session {
    pub fn is_closed(&self) -> bool {
        self.requests.is_closed() || self.watches.is_closed()
    }

    /// Once authentication is on, etcd takes a session with no token for its certificate's user, and denies that.
    pub fn interpret(&self, fault: Fault) -> Fault {
        let needs_login = self.has_unused_login && fault.remedy == Some(GRANT);
        Fault { kind: if needs_login { Kind::SessionEnded } else { fault.kind }, ..fault }
    }

    fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        // With this, a member that has no leader refuses requests and ends watches, and does not wait.
        request.metadata_mut().insert("hasleader", AsciiMetadataValue::from_static("true"));
        if let Some(token) = &self.token {
            request.metadata_mut().insert("token", token.clone());
        }
        request
    }

    /// Returns no token while etcd's authentication is off, so nodes can be given passwords before it is on.
    async fn log_in(&self, login: AuthenticateRequest) -> Result<Option<AsciiMetadataValue>, Fault> {
        let mut client = AuthClient::with_origin(self.requests.clone(), self.endpoint.clone());
        match client.authenticate(self.request(login)).await {
            Ok(reply) => Ok(reply.into_inner().token.parse().ok()),
            Err(status) if status.message().contains("authentication is not enabled") => Ok(None),
            Err(status) => Err(status.into()),
        }
    }

    fn kv(&self) -> KvClient<Channel> {
        KvClient::with_origin(self.requests.clone(), self.endpoint.clone())
            .max_decoding_message_size(MAX_MESSAGE)
    }

    fn leases(&self) -> LeaseClient<Channel> {
        LeaseClient::with_origin(self.requests.clone(), self.endpoint.clone())
    }

    /// Returns etcd's revision and term, as a quorum of its members confirms them.
    pub async fn probe(&self) -> Result<Header, Fault> {
        let request = RangeRequest { key: self.probe.clone(), ..Default::default() };
        Ok(self.clone().range(request).await?.header.unwrap_or_default())
    }

    pub async fn range(self, request: RangeRequest) -> Result<RangeResponse, Fault> {
        Ok(self.kv().range(self.request(request)).await?.into_inner())
    }

    pub async fn txn(self, request: TxnRequest) -> Result<TxnResponse, Fault> {
        Ok(self.kv().txn(self.request(request)).await?.into_inner())
    }

    pub async fn grant(self, ttl: i64) -> Result<LeaseResponse, Fault> {
        Ok(self.leases().lease_grant(self.request(LeaseGrantRequest { ttl })).await?.into_inner())
    }

    pub async fn keep_alive(&self, id: i64) -> Result<LeaseResponse, Fault> {
        Ok(self.leases().lease_keep_alive(self.request(LeaseKeepAliveRequest { id })).await?.into_inner())
    }

    /// Returns once etcd has accepted the watch.
    pub async fn watch(self, create: WatchCreateRequest) -> Result<Watch, Fault> {
        let (requests, queued) = mpsc::channel(1);
        let _ = requests.try_send(WatchRequest { create: Some(create) });
        let mut client = WatchClient::with_origin(self.watches.clone(), self.endpoint.clone())
            .max_decoding_message_size(MAX_MESSAGE);
        let responses = client.watch(self.request(ReceiverStream::new(queued))).await?.into_inner();
        let mut watch = Watch { responses, _requests: requests };
        watch.next().await?;
        Ok(watch)
    }
}

impl Watch {
    pub async fn next(&mut self) -> Result<WatchResponse, Fault> {
        match self.responses.message().await? {
            Some(response) if response.compact_revision != 0 => {
                Err(Fault::new(Kind::Compacted, "it has compacted changes that this node has not seen"))
            }
            Some(response) if response.canceled => {
                Err(Fault::of_answer(&response.cancel_reason, Kind::Unknown))
            }
            Some(response) => Ok(response),
            None => Err(Fault::new(Kind::Unknown, "it ended the watch")),
        }
    }
}
