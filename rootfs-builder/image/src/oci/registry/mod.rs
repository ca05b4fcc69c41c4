//! Pulls from a registry and its mirrors.
//!
//! A request goes to each endpoint in turn until one serves it. If none does and the failure may pass, the
//! whole round is retried. Nothing is sent until the cache lacks something.

mod credentials;
mod download;
mod endpoint;
mod guard;
mod http;
mod retry;
mod token;

use std::cell::Cell;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use oci_client::Reference;
use tokio::runtime::Runtime;
use tokio::time::{sleep, timeout};

pub(super) use self::download::BlobRequest;
use self::download::Download;
use self::endpoint::Endpoint;
use self::guard::Pins;
use self::retry::{Failure, Patience, retry};
use super::names::{canonical, is_listed, is_loopback};
use super::settings::RegistrySettings;
use super::sources::Sources;
use crate::cache::Cache;
use crate::digest::Digest;
use crate::error::At;
use crate::{Error, Host};

const MAX_CONCURRENT_DOWNLOADS: usize = 3;
/// An endpoint has this long to say whether a cached tag has moved.
const TAG_CHECK_TIMEOUT: Duration = Duration::from_secs(10);
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// One image's repository, in its registry and that registry's mirrors.
pub(super) struct Registry {
    reference: Reference,
    endpoints: Vec<Endpoint>,
    /// The endpoint that served the last request is asked first, so that a dead mirror costs one wait.
    preferred: Cell<usize>,
    /// This is `None` only during the drop.
    runtime: Option<Runtime>,
}

impl Registry {
    pub(super) fn new(text: &str, sources: &Sources, settings: &RegistrySettings) -> Result<Self, Error> {
        let reference: Reference = text.parse().map_err(|_| {
            let forms = "REGISTRY/NAME:TAG in lower case, NAME@DIGEST, oci:DIR[:TAG] or docker-archive:FILE";
            Error::Image(format!("this is not an image reference; give {forms}"))
        })?;
        let name = reference.resolve_registry();
        if is_loopback(name) && !sources.this_host && !is_listed(&settings.open, name) {
            let mend = format!("the operator can add {name} to registry.open_to_keys");
            return Err(Error::Image(format!("registries on this host can't be used; {mend}")));
        }
        let pins = Pins::default();
        let client = http::client(&sources.ca_files, &pins)?;
        let mirrors = settings.mirrors_of(name).iter().map(Some);
        let origin = (!settings.mirrors_only || is_loopback(name)).then_some(None);
        let endpoint = |mirror| Endpoint::new(&client, &pins, &reference, mirror, sources, settings);
        let endpoints = mirrors.chain(origin).map(endpoint).collect();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().at("the runtime")?;
        Ok(Self { reference, endpoints, preferred: Cell::new(0), runtime: Some(runtime) })
    }

    pub(super) fn pinned_digest(&self) -> Result<Option<Digest>, Error> {
        self.reference
            .digest()
            .map(|text| Digest::try_from(text.to_owned()))
            .transpose()
            .map_err(Error::Image)
    }

    /// Returns the same name for all ways to write the image's tag.
    pub(super) fn image_name(&self) -> String {
        format!("{}/{}:{}", canonical(self.reference.registry()), self.reference.repository(), self.tag())
    }

    fn tag(&self) -> &str {
        self.reference.tag().unwrap_or("latest")
    }

    /// Returns whether to go on with `cached`: because the tag still names it, or no endpoint can say.
    pub(super) fn keeps_cached_tag(&self, cached: &Digest, host: &dyn Host) -> Result<bool, Error> {
        let ask = async |endpoint: &Endpoint| {
            let answer = timeout(TAG_CHECK_TIMEOUT, endpoint.digest_of(self.tag())).await;
            answer.map_err(|_| endpoint.peer.timed_out())?
        };
        match self.block_on(self.fetch("the manifest", Patience::Brief, host, ask), host) {
            Ok(current) => Ok(current.as_ref() == Some(cached)),
            Err(Failure::Unreachable(why) | Failure::Busy { why, .. }) => {
                host.progress(&format!(
                    "{}: using the cached image {}: {why}",
                    self.reference,
                    cached.short()
                ));
                Ok(true)
            }
            Err(failure) => Err(failure.into()),
        }
    }

    /// Returns the manifest that has `digest`, or else the one that the tag names.
    pub(super) fn manifest(&self, digest: Option<&Digest>, host: &dyn Host) -> Result<Vec<u8>, Error> {
        let name = digest.map_or_else(|| self.tag().into(), Digest::to_string);
        let pull = async |endpoint: &Endpoint| {
            let json = endpoint.manifest(&name).await?;
            match digest {
                Some(digest) if Digest::of(&json) != *digest => Err(endpoint.mismatch(digest)),
                _ => Ok(json),
            }
        };
        Ok(self.block_on(self.fetch("the manifest", Patience::Full, host, pull), host)?)
    }

    /// Puts the blobs in the cache.
    pub(super) fn download(
        &self,
        blobs: &[BlobRequest],
        cache: &Cache,
        host: &dyn Host,
    ) -> Result<(), Error> {
        let download = async |blob: &BlobRequest| -> Result<(), Failure> {
            let mut download = Download::start(blob, cache, host)?;
            let resume = async |endpoint: &Endpoint| download.resume(endpoint).await;
            self.fetch(&blob.name, Patience::Full, host, resume).await?;
            Ok(download.commit()?)
        };
        let all = stream::iter(blobs).map(download).buffer_unordered(MAX_CONCURRENT_DOWNLOADS);
        Ok(self.block_on(all.try_collect(), host)?)
    }

    async fn fetch<T>(
        &self,
        what: &str,
        patience: Patience,
        host: &dyn Host,
        mut request: impl AsyncFnMut(&Endpoint) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        retry(host, what, patience, async || self.ask_each(what, host, &mut request).await).await
    }

    async fn ask_each<T>(
        &self,
        what: &str,
        host: &dyn Host,
        request: &mut impl AsyncFnMut(&Endpoint) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let mut order: Vec<_> = self.endpoints.iter().enumerate().collect();
        order.sort_by_key(|(index, _)| *index != self.preferred.get());
        let mut failures = Vec::new();
        let mut origin_refused = false;
        for (index, endpoint) in order {
            let failure = match endpoint.unless_busy(request(endpoint)).await {
                Ok(value) => {
                    self.preferred.set(index);
                    return Ok(value);
                }
                Err(Failure::Fatal(error)) => return Err(Failure::Fatal(error)),
                Err(failure) => failure,
            };
            if failures.len() + 1 < self.endpoints.len() {
                host.progress(&format!("{what}: trying elsewhere: {failure}"));
            }
            origin_refused |= !endpoint.is_mirror() && matches!(failure, Failure::Refused(_));
            failures.push(failure);
        }
        let none =
            "its registry has no mirror, and registry.mirrors_only is set; add one to registry.mirrors";
        let failure =
            failures.into_iter().reduce(Failure::and).unwrap_or_else(|| Failure::Refused(none.into()));
        // The registry has the last word on its own images, whatever state its mirrors are in.
        Err(if origin_refused { Failure::Refused(failure.to_string()) } else { failure })
    }

    /// Runs `work` to its end, or until the build is stopped.
    fn block_on<T>(
        &self,
        work: impl Future<Output = Result<T, Failure>>,
        host: &dyn Host,
    ) -> Result<T, Failure> {
        let stopped = async {
            while !host.stopped() {
                sleep(STOP_POLL_INTERVAL).await;
            }
        };
        self.runtime.as_ref().expect("the registry has not been dropped").block_on(async {
            tokio::select! {
                outcome = work => outcome,
                () = stopped => Err(Failure::Fatal(Error::Stopped)),
            }
        })
    }
}

impl Drop for Registry {
    /// A plain drop would wait for a DNS look-up that hangs.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
