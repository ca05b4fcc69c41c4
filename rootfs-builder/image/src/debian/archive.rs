//! Debian's archive: which packages a list needs, and their verified files.
//!
//! `ferroday-cage` checks each suite's signature, its expiry and its index's hash, and resolves dependencies. It
//! also has the default mirror, and the keys that start the chain. Only a key whose fingerprint is pinned here
//! is accepted, unless the operator names a mirror and trusts its key.

use std::collections::HashMap;
use std::error::Error as _;
use std::fs;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use ferroday_cage::provision::debian::{self as resolver, DebianError, Plan, PlannedPackage, Repository};
use ferroday_cage::provision::{Fetch, FetchError, FetchRequest};

use super::deb::data_tar;
use super::download::{Downloader, without_login};
use super::keyring;
use super::setup::{DebianBuild, SUITE};
use crate::Error;
use crate::digest::Digest;
use crate::error::{At, malformed, printable};

/// Debian 13 is signed by its own keys, and by those of Debian 12.
const FINGERPRINTS: [&str; 5] = [
    "04B54C3CDCA79751B16BC6B5225629DF75B188BD", // 13, archive
    "5E04A1E3223A19A20706E20F9904613D4CCE68C6", // 13, security
    "41587F7DB8C774BCCF131416762F67A0B2C39DE4", // 13, stable release
    "B8B80B5B623EAB6AD8775C45B7C5D7D6350947F8", // 12, archive
    "05AB90340C0C5E797F44A8C8254CF3B5AEC0A8F0", // 12, security
];
const KEYRING_PACKAGE: &str = "debian-archive-keyring";
const MAX_RELEASE_BYTES: u64 = 16 << 20;
const MAX_FILE_BYTES: u64 = 512 << 20;
const MIRROR_ADVICE: &str = "try again later, or name another `mirror` under [debian] in config.toml";

pub(crate) struct Archive<'a> {
    build: &'a DebianBuild<'a>,
    fetcher: Fetcher,
    /// These keys replace the pinned ones.
    keyring: Option<PathBuf>,
    /// These are the suites of updates and of security fixes, which only Debian's own mirror is asked for.
    updates: Vec<Repository>,
}

impl<'a> Archive<'a> {
    pub(crate) fn open(build: &'a DebianBuild<'a>, work: &Path) -> Result<Self, Error> {
        (build.progress)("Reading Debian's package lists");
        let urls = |mirror: &str| {
            match without_login(mirror) {
            Some(shown) => Ok((shown, mirror.to_owned())),
            // It is not quoted, since it may hold a password.
            None => Err(Error::Image(
                "the mirror is not a URL; give one such as https://example.com/debian, and percent-encode any login".into(),
            )),
        }
        };
        let fetcher = Fetcher {
            downloader: Arc::new(Downloader::new().at(work)?),
            mirror_urls: build.mirror.map(urls).transpose()?,
            indexes: Arc::default(),
        };
        let keyring = build.keyring.map(|keys| keyring::to_binary(keys, work)).transpose()?;
        let mut archive = Self { build, fetcher, keyring, updates: Vec::new() };
        if build.mirror.is_none() {
            let stable = archive.plan(&[KEYRING_PACKAGE])?;
            let keyring = archive.save_keyring(&stable, work)?;
            let mirror = stable.archives[0].mirror.trim_end_matches('/');
            for (mirror, suite) in [(mirror.into(), "updates"), (format!("{mirror}-security"), "security")] {
                let updates =
                    Repository::builder(format!("{SUITE}-{suite}")).mirror(mirror).keyring(&keyring);
                archive.updates.push(updates.build().map_err(refusal)?);
            }
        } else if build.keyring.is_none()
            && let Err(refused) = archive.plan(&[])
        {
            return archive.with_apts_key(work).ok_or(refused);
        }
        Ok(archive)
    }

    /// Looks for the mirror's own key among those that this host's apt trusts.
    fn with_apts_key(mut self, work: &Path) -> Option<Self> {
        let has_release = !self.fetcher.indexes.lock().ok()?.is_empty();
        let is_found = has_release
            && keyring::trusted_by_apt(Path::new("/etc/apt")).any(|keys| {
                self.keyring = keyring::to_binary(&keys, work).ok();
                self.plan(&[]).is_ok()
            });
        is_found.then_some(self)
    }

    /// Writes a keyring of Debian 12's and 13's keys, out of the package that has them.
    fn save_keyring(&self, plan: &Plan, work: &Path) -> Result<PathBuf, Error> {
        let deb = self.download(plan, find(plan, |name| name == KEYRING_PACKAGE)?)?;
        let mut keys = Vec::new();
        for entry in tar::Archive::new(data_tar(&deb)?).entries().map_err(malformed)? {
            let mut entry = entry.map_err(malformed)?;
            let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            let is_of =
                |suite: &str| path.starts_with(&format!("./usr/share/keyrings/debian-archive-{suite}-"));
            if is_of(SUITE) || is_of("bookworm") {
                entry.read_to_end(&mut keys).map_err(malformed)?;
            }
        }
        let path = work.join("keyring.pgp");
        fs::write(&path, keys).at(&path).map(|()| path)
    }

    /// Lists a minimal Debian's packages, with `packages` and all that they need.
    pub(crate) fn plan(&self, packages: &[&str]) -> Result<Plan, Error> {
        if (self.build.stopped)() {
            return Err(Error::Stopped);
        }
        let mut builder =
            resolver::Debian::builder(SUITE).architecture("amd64").fetcher(self.fetcher.clone());
        builder = self.updates.iter().cloned().fold(builder, |builder, updates| builder.repository(updates));
        if let Some((mirror, _)) = &self.fetcher.mirror_urls {
            builder = builder.mirror(mirror);
        }
        if let Some(keyring) = &self.keyring {
            builder = builder.keyring(keyring);
        }
        let plan = builder.include(packages.iter().copied()).build().and_then(|mut debian| debian.resolve());
        let plan = plan.map_err(refusal)?;
        let is_pinned = |key: &String| FINGERPRINTS.contains(&key.as_str());
        match plan.archives.iter().find(|suite| !suite.signed_by.iter().any(is_pinned)) {
            Some(suite) if self.keyring.is_none() => Err(Error::Image(format!(
                "bad signature: {} is signed by {}, which is not a key of Debian 13; {MIRROR_ADVICE}",
                suite.suite,
                suite.signed_by.join(", ")
            ))),
            _ => Ok(plan),
        }
    }

    /// Returns the `.deb` of the package whose name `is_wanted`, which `dependent` depends on.
    pub(crate) fn download_dependency(
        &self,
        dependent: &str,
        is_wanted: fn(&str) -> bool,
    ) -> Result<Vec<u8>, Error> {
        let plan = self.plan(&[dependent])?;
        self.download(&plan, find(&plan, is_wanted)?)
    }

    pub(super) fn download(&self, plan: &Plan, package: &PlannedPackage) -> Result<Vec<u8>, Error> {
        if (self.build.stopped)() {
            return Err(Error::Stopped);
        }
        let url =
            format!("{}/{}", plan.archives[package.archive].mirror.trim_end_matches('/'), package.filename);
        let failure = |cause: String| Error::Image(format!("{cause}; {MIRROR_ADVICE}"));
        let deb = self.fetcher.get(&url, package.size.unwrap_or(MAX_FILE_BYTES));
        let deb = deb.map_err(|error| failure(printable(format!("fetching {url} failed: {error}"))))?;
        let actual = Digest::of(&deb);
        if actual.hex() != package.sha256 {
            let url = printable(url);
            let expected = &package.sha256;
            return Err(failure(format!("wrong hash: {url} has SHA-256 {}, not {expected}", actual.hex())));
        }
        Ok(deb)
    }
}

fn find(plan: &Plan, is_wanted: fn(&str) -> bool) -> Result<&PlannedPackage, Error> {
    let found = plan.packages.iter().find(|package| is_wanted(&package.name));
    found.ok_or_else(|| Error::Image(format!("the mirror lacks a package that is needed; {MIRROR_ADVICE}")))
}

fn refusal(error: DebianError) -> Error {
    let (name, advice) = match &error {
        DebianError::Signature { .. } => {
            ("bad signature: ", "if the mirror signs its own index, name its `keyring`; else ")
        }
        DebianError::Release { reason, .. } if reason.contains("expired") => {
            ("stale index: ", "check this host's clock, then ")
        }
        DebianError::Digest { .. } => ("wrong hash: ", ""),
        _ => ("", ""),
    };
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    let text = causes.fold(error.to_string(), |text, cause| format!("{text}: {cause}"));
    Error::Image(format!("{name}{}; {advice}{MIRROR_ADVICE}", printable(text)))
}

/// Keeps the indexes, so that every plan of a build sees the same archive.
#[derive(Clone)]
struct Fetcher {
    downloader: Arc<Downloader>,
    /// The resolver quotes URLs in its errors, so it gets the first of these. The second may have a password.
    mirror_urls: Option<(String, String)>,
    indexes: Arc<Mutex<HashMap<String, Vec<u8>>>>,
}

impl Fetcher {
    fn get(&self, url: &str, max_bytes: u64) -> io::Result<Vec<u8>> {
        let with_login = self.mirror_urls.as_ref().and_then(|(shown, real)| {
            Some(format!("{}{}", real.trim_end_matches('/'), url.strip_prefix(shown.trim_end_matches('/'))?))
        });
        self.downloader.get(with_login.as_deref().unwrap_or(url), max_bytes.min(MAX_FILE_BYTES))
    }
}

impl Fetch for Fetcher {
    fn fetch(&mut self, request: &FetchRequest<'_>, sink: &mut dyn Write) -> Result<(), FetchError> {
        let url = request.url();
        let mut indexes = self.indexes.lock().unwrap_or_else(PoisonError::into_inner);
        if !indexes.contains_key(url) {
            let file =
                self.get(url, request.size().unwrap_or(MAX_RELEASE_BYTES)).map_err(|error| {
                    match error.kind() {
                        io::ErrorKind::NotFound => FetchError::not_found(url),
                        _ => FetchError::io("reading it", url, error),
                    }
                })?;
            indexes.insert(url.into(), file);
        }
        sink.write_all(&indexes[url]).map_err(FetchError::at("checking it", url))
    }
}
