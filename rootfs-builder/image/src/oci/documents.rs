//! The JSON of images. OCI's and Docker's forms differ in nothing that is read here.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::config::Config;
use crate::digest::Digest;
use crate::error::printable;
use crate::{Error, limits};

/// An image's manifest, or an index of them.
#[derive(Deserialize)]
pub(super) struct Manifest {
    pub manifests: Option<Vec<Descriptor>>,
    pub config: Option<Descriptor>,
    pub layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
pub(super) struct Descriptor {
    #[serde(default, rename = "mediaType")]
    media_type: String,
    pub digest: Digest,
    pub size: u64,
    platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    fn is_supported(&self) -> bool {
        matches!(&*self.os, "linux" | "") && matches!(&*self.architecture, "amd64" | "x86_64" | "")
    }

    fn name(&self) -> String {
        format!("{}/{}", self.os, self.architecture)
    }
}

fn wrong_platform(found: &str) -> Error {
    Error::Image(format!("it is for {}; sandboxes need an image for linux/amd64", printable(found)))
}

impl Manifest {
    pub(super) fn for_this_platform(&self) -> Result<&Descriptor, Error> {
        let entries = self.manifests.as_ref().filter(|entries| !entries.is_empty()).ok_or_else(|| {
            Error::Image("it lists no image, or is in Docker's retired schema 1; push it again".into())
        })?;
        let fitting =
            entries.iter().filter(|entry| entry.platform.as_ref().is_none_or(Platform::is_supported));
        // The lowest variant runs on the most CPUs.
        let rank =
            |entry: &&Descriptor| entry.platform.as_ref().map_or((1, None), |p| (0, p.variant.clone()));
        fitting.min_by_key(rank).ok_or_else(|| {
            let names: Vec<_> =
                entries.iter().flat_map(|entry| &entry.platform).map(Platform::name).collect();
            wrong_platform(&names.join(", "))
        })
    }
}

impl Descriptor {
    pub(super) fn tag(&self) -> Option<&str> {
        self.annotations.as_ref()?.get("org.opencontainers.image.ref.name").map(String::as_str)
    }

    pub(super) fn check_is_layer(&self) -> Result<(), Error> {
        let kind = &self.media_type;
        if kind.is_empty() || (kind.contains(".tar") && kind.contains("image") && !kind.contains("encrypted"))
        {
            return Ok(());
        }
        Err(Error::Image(format!("it holds {}, which is not a layer of files", printable(kind))))
    }
}

#[derive(Deserialize)]
pub(super) struct ImageConfig {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Settings>,
    pub rootfs: Option<Rootfs>,
}

#[derive(Deserialize)]
pub(super) struct Rootfs {
    pub diff_ids: Option<Vec<Digest>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Settings {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    shell: Option<Vec<String>>,
    on_build: Option<Vec<String>>,
}

impl ImageConfig {
    pub(super) fn triggers(&self) -> Vec<String> {
        self.config.as_ref().and_then(|settings| settings.on_build.clone()).unwrap_or_default()
    }

    pub(super) fn into_config(self) -> Result<Config, Error> {
        if !self.platform.is_supported() {
            return Err(wrong_platform(&self.platform.name()));
        }
        let settings = self.config.unwrap_or_default();
        let pairs = settings.env.iter().flatten().filter_map(|entry| entry.split_once('='));
        let config = Config {
            env: pairs.map(|(name, value)| (name.into(), value.into())).collect(),
            user: settings.user.unwrap_or_default(),
            workdir: format!("/{}", crate::tree::clean(&settings.working_dir.unwrap_or_default())),
            entrypoint: settings.entrypoint.unwrap_or_default(),
            cmd: settings.cmd.unwrap_or_default(),
            shell: settings.shell.unwrap_or_default(),
        };
        config.check()?;
        Ok(config)
    }
}

pub(super) fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    limits::DOCUMENT.check(json.len() as u64)?;
    serde_json::from_slice(json).map_err(|error| {
        Error::Image(format!("its JSON is not an image's: {}", printable(error.to_string())))
    })
}

pub(super) fn parse_checked<T: DeserializeOwned>(json: &[u8], digest: &Digest) -> Result<T, Error> {
    if Digest::of(json) == *digest { parse(json) } else { Err(mismatch(digest)) }
}

pub(super) fn mismatch(digest: &Digest) -> Error {
    Error::Image(format!("the blob {digest} does not match its digest; copy or push the image again"))
}

#[test]
fn an_index_gives_the_plainest_amd64_image() {
    let index = |platforms: &[&str]| {
        let entries = (0..).zip(platforms).map(|(size, platform)| {
            let names: Vec<_> = platform.split('/').collect();
            let platform =
                serde_json::json!({"os": names[0], "architecture": names[1], "variant": names.get(2)});
            serde_json::json!({"digest": Digest::of(b""), "size": size, "platform": platform})
        });
        let json = serde_json::json!({"manifests": entries.collect::<Vec<_>>()}).to_string();
        parse::<Manifest>(json.as_bytes())?.for_this_platform().map(|chosen| chosen.size)
    };
    assert_eq!(index(&["unknown/unknown", "windows/amd64", "linux/amd64/v3", "linux/amd64"]).unwrap(), 3);
    assert!(
        index(&["linux/arm64", "linux/s390x"]).unwrap_err().to_string().contains("linux/arm64, linux/s390x")
    );
    assert!(parse::<Manifest>(br#"{"config": {"digest": "sha256:../../x", "size": 1}}"#).is_err());
}
