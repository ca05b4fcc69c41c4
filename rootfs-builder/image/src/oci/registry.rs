//! Pulls from a registry, and retries transient failures.

use std::io::Write;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use oci_client::client::{BlobResponse, Certificate, CertificateEncoding, ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError as Cause, OciErrorCode};
use oci_client::{Client, Reference, RegistryOperation, manifest as media};
use tokio::runtime::Runtime;
use tokio::time::{sleep, timeout};

use super::credentials::{Login, login};
use super::documents::{self, Manifest};
use super::sources::Sources;
use crate::cache::{BlobWriter, Cache};
use crate::digest::Digest;
use crate::error::{At, printable};
use crate::{Error, Host};

const MAX_ATTEMPTS: u32 = 5;
const INITIAL_BACKOFF: Duration = Duration::from_millis(200);
/// This limits the wait for a connection, a reply, or more of a blob.
const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_CONCURRENT_DOWNLOADS: usize = 3;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);
const MANIFEST_TYPES: [&str; 4] = [
    media::OCI_IMAGE_INDEX_MEDIA_TYPE,
    media::OCI_IMAGE_MEDIA_TYPE,
    media::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    media::IMAGE_MANIFEST_MEDIA_TYPE,
];

pub(crate) struct Registry {
    client: Client,
    reference: Reference,
    login: Login,
    runtime: Runtime,
}

pub(crate) struct BlobRequest<'a> {
    pub digest: &'a Digest,
    pub size: u64,
    /// Progress lines and errors call the blob by this.
    pub name: String,
}

enum PullError {
    Transient(String),
    Permanent(Error),
}

impl Registry {
    /// Connects, and returns the manifest that `text` names.
    pub(super) fn connect(text: &str, sources: &Sources, host: &dyn Host) -> Result<(Self, Manifest), Error> {
        let reference: Reference = text.parse().map_err(|_| {
            let forms = "REGISTRY/NAME:TAG in lower case, NAME@DIGEST, oci:DIR[:TAG] or docker-archive:FILE";
            Error::Image(format!("this is not an image reference; give {forms}"))
        })?;
        let name = reference.resolve_registry();
        if is_loopback(name) && !sources.this_host {
            return Err(Error::Image("registries on this host can't be used".into()));
        }
        let may_be_plain = is_loopback(name) || sources.plain_http.iter().any(|plain| plain == name);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().at("the runtime")?;
        let client = client(ClientProtocol::Https, sources)?;
        let login = login(sources.docker_config.as_deref(), name)?;
        let mut registry = Self { client, reference, login, runtime };
        if may_be_plain && !registry.runtime.block_on(registry.supports_tls()) {
            registry.client = self::client(ClientProtocol::Http, sources)?;
        }
        let manifest = documents::parse(&registry.pull_manifest(&registry.reference, host)?)?;
        Ok((registry, manifest))
    }

    async fn supports_tls(&self) -> bool {
        let reply =
            async { self.client.auth(&self.reference, &self.login.auth, RegistryOperation::Pull).await };
        match timeout(TIMEOUT, reply).await {
            Ok(Err(Cause::RequestError(error))) => {
                !error.is_connect() || root_cause(&error).contains("certificate")
            }
            _ => true,
        }
    }

    pub(super) fn manifest(&self, digest: &Digest, host: &dyn Host) -> Result<Vec<u8>, Error> {
        self.pull_manifest(&self.reference.clone_with_digest(digest.to_string()), host)
    }

    /// The client checks the manifest against a digest in the reference.
    fn pull_manifest(&self, reference: &Reference, host: &dyn Host) -> Result<Vec<u8>, Error> {
        let pull = async || {
            // The token is requested explicitly, since the client would hide why it was refused.
            self.request(self.client.auth(reference, &self.login.auth, RegistryOperation::Pull)).await?;
            Ok(self
                .request(self.client.pull_manifest_raw(reference, &self.login.auth, &MANIFEST_TYPES))
                .await?
                .0
                .into())
        };
        self.block_on(retry(host, "the manifest", pull), host)
    }

    /// Puts the blobs in the cache.
    pub(crate) fn download(
        &self,
        blobs: &[BlobRequest],
        cache: &Cache,
        host: &dyn Host,
    ) -> Result<(), Error> {
        let download = async |blob: &BlobRequest| {
            host.progress(&format!("{}: downloading {}", blob.name, format_size(blob.size)));
            let mut writer = cache.blob_writer()?;
            retry(host, &blob.name, async || self.download_into(&mut writer, blob, cache, host).await)
                .await?;
            if writer.digest() != *blob.digest {
                return Err(documents::mismatch(blob.digest));
            }
            cache.commit(writer).map(drop)
        };
        self.block_on(
            stream::iter(blobs).map(download).buffer_unordered(MAX_CONCURRENT_DOWNLOADS).try_collect(),
            host,
        )
    }

    /// Resumes where the last attempt ended, if the registry supports ranges.
    async fn download_into(
        &self,
        writer: &mut BlobWriter,
        blob: &BlobRequest<'_>,
        cache: &Cache,
        host: &dyn Host,
    ) -> Result<(), PullError> {
        let digest = blob.digest.to_string();
        let total = blob.size;
        let name = &blob.name;
        let client = &self.client;
        let image = &self.reference;
        let response = match writer.length {
            0 => BlobResponse::Full(self.request(client.pull_blob_stream(image, &*digest)).await?),
            offset => self.request(client.pull_blob_stream_partial(image, &*digest, offset, None)).await?,
        };
        let mut chunks = match response {
            BlobResponse::Partial(rest) => rest,
            BlobResponse::Full(all) => cache
                .blob_writer()
                .map(|empty| *writer = empty)
                .map(|()| all)
                .map_err(PullError::Permanent)?,
        };
        let mut reported = Instant::now();
        while writer.length < total {
            let chunk = match chunks.next().await {
                Some(Ok(chunk)) => chunk,
                Some(Err(error)) => return Err(PullError::Transient(root_cause(&error))),
                None => return Err(PullError::Transient("the download ended early".into())),
            };
            writer.write_all(&chunk).at(cache.folder()).map_err(PullError::Permanent)?;
            if reported.elapsed() > PROGRESS_INTERVAL {
                reported = Instant::now();
                host.progress(&format!("{name}: {} of {}", format_size(writer.length), format_size(total)));
            }
        }
        Ok(())
    }

    /// Runs `work` to its end, or until the build is stopped.
    fn block_on<T>(&self, work: impl Future<Output = Result<T, Error>>, host: &dyn Host) -> Result<T, Error> {
        let stopped = async {
            while !host.stopped() {
                sleep(Duration::from_millis(100)).await;
            }
        };
        self.runtime.block_on(async {
            tokio::select! {
                outcome = work => outcome,
                () = stopped => Err(Error::Stopped),
            }
        })
    }

    async fn request<T>(&self, request: impl Future<Output = Result<T, Cause>>) -> Result<T, PullError> {
        let reply = timeout(TIMEOUT, request).await;
        reply
            .map_err(|_| PullError::Transient("the registry did not answer".into()))?
            .map_err(|cause| self.classify(cause))
    }

    fn classify(&self, cause: Cause) -> PullError {
        use OciErrorCode::*;
        let has_code = |codes: &[OciErrorCode]| matches!(&cause, Cause::RegistryError { envelope, .. } if envelope.errors.iter().any(|error| codes.contains(&error.code)));
        let why = root_cause(&cause);
        let status = if let Cause::ServerError { code, .. } = cause { code } else { 0 };
        let refused = matches!(cause, Cause::UnauthorizedError { .. } | Cause::AuthenticationFailure(_));
        PullError::Permanent(Error::Image(if refused || status == 403 || has_code(&[Unauthorized, Denied]) {
            format!("the registry refused access: {}", self.login.advice)
        } else if status == 404 || has_code(&[ManifestUnknown, NameUnknown, NotFound]) {
            "the registry has no such image; check its name and tag".into()
        } else if why.contains("certificate") {
            format!("{why}; to trust a private CA, add it to the registry's ca_files")
        } else if matches!(cause, Cause::RequestError(_))
            || matches!(status, 408 | 429 | 500..)
            || has_code(&[Toomanyrequests])
        {
            return PullError::Transient(why);
        } else {
            why
        }))
    }
}

async fn retry<T>(
    host: &dyn Host,
    what: &str,
    mut attempt: impl AsyncFnMut() -> Result<T, PullError>,
) -> Result<T, Error> {
    let mut failures = 0;
    loop {
        let why = match attempt().await {
            Ok(value) => return Ok(value),
            Err(PullError::Permanent(error)) => return Err(error),
            Err(PullError::Transient(why)) => why,
        };
        failures += 1;
        if failures == MAX_ATTEMPTS {
            return Err(Error::Image(format!(
                "{what} could not be pulled in {MAX_ATTEMPTS} attempts: {why}"
            )));
        }
        host.progress(&format!("{what}: trying again: {why}"));
        sleep(INITIAL_BACKOFF * (1 << (failures - 1))).await;
    }
}

fn client(protocol: ClientProtocol, sources: &Sources) -> Result<Client, Error> {
    let root =
        |path| Ok(Certificate { encoding: CertificateEncoding::Pem, data: std::fs::read(path).at(path)? });
    let config = ClientConfig {
        protocol,
        extra_root_certificates: sources.ca_files.iter().map(root).collect::<Result<_, Error>>()?,
        read_timeout: Some(TIMEOUT),
        user_agent: concat!("airlock/", env!("CARGO_PKG_VERSION")),
        ..ClientConfig::default()
    };
    Client::try_from(config).map_err(|cause| Error::Image(format!("setting up TLS: {}", root_cause(&cause))))
}

/// Only the innermost error says what happened.
fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let deepest = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    printable(deepest.to_string())
}

/// Returns the host that an image would be pulled from.
pub fn registry_of(reference: &str) -> Option<String> {
    Some(reference.parse::<oci_client::Reference>().ok()?.resolve_registry().into())
}

fn is_loopback(registry: &str) -> bool {
    let host =
        registry.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')).map_or(registry, |(host, _)| host);
    host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

fn format_size(bytes: u64) -> String {
    match bytes {
        ..1_000_000 => format!("{} kB", bytes.div_ceil(1000)),
        _ => format!("{:.1} MB", bytes as f64 / 1e6),
    }
}

#[test]
fn only_loopback_names_count_as_this_host() {
    assert!(
        ["localhost", "localhost:5000", "127.0.0.9:1", "[::1]", "[::1]:5000"].into_iter().all(is_loopback)
    );
    assert!(!["localhost.example.com", "127.0.0.1.example.com:80", "192.0.2.1"].into_iter().any(is_loopback));
}
