//! A `COPY` or `ADD` with its variables expanded.

use std::ops::Not;

use serde::Serialize;

use super::download::{is_git, is_url};
use super::mode::Mode;
use crate::Error;
use crate::digest::Digest;
use crate::error::invalid;
use crate::recipe::dockerfile::Extras;
use crate::recipe::{Copy, Word};
use crate::tree::resolve;

/// Its JSON is part of the step's cache key, so a flag that is not used must add nothing to it.
#[derive(Serialize)]
pub(in crate::build) struct CopySpec {
    pub sources: Vec<String>,
    pub inline: Vec<(String, String)>,
    pub destination: String,
    /// The destination was written as a folder.
    pub into_folder: bool,
    pub owner: Option<String>,
    pub mode: Option<Mode>,
    pub unpack: bool,
    #[serde(skip_serializing_if = "Not::not")]
    pub unpack_downloads: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checksum: Option<Digest>,
    #[serde(skip_serializing_if = "Not::not")]
    pub parents: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub excludes: Vec<String>,
    #[serde(skip_serializing_if = "Not::not")]
    pub keeps_folders: bool,
}

impl CopySpec {
    pub fn new(
        copy: &Copy,
        extras: &Extras,
        workdir: &str,
        expand: &dyn Fn(&Word) -> Result<String, Error>,
    ) -> Result<Self, Error> {
        let optional = |word: &Option<Word>| word.as_ref().map(expand).transpose();
        let given = |word: &Option<Word>| optional(word).map(|text| text.filter(|text| !text.is_empty()));
        let checksum = |text: String| {
            Digest::try_from(text)
                .map_err(|_| invalid("--checksum takes sha256: and 64 hex digits in lower case"))
        };
        let inline = copy.inline.iter().map(|(name, body)| Ok((name.clone(), expand(body)?)));
        let destination = expand(&copy.destination)?;
        let spec = Self {
            sources: copy.sources.iter().map(expand).collect::<Result<_, _>>()?,
            inline: inline.collect::<Result<_, Error>>()?,
            into_folder: matches!(destination.rsplit('/').next(), Some("" | "." | "..")),
            destination: resolve(workdir, &destination),
            owner: optional(&copy.owner)?,
            mode: given(&copy.mode)?.as_deref().map(Mode::parse).transpose()?,
            unpack: extras.unpack.unwrap_or(copy.unpack),
            unpack_downloads: extras.unpack == Some(true),
            checksum: given(&extras.checksum)?.map(checksum).transpose()?,
            parents: extras.parents,
            excludes: extras.excludes.clone(),
            keeps_folders: extras.keeps_folders,
        };
        let is_add = copy.unpack;
        if is_add && spec.sources.iter().any(|source| is_git(source)) {
            return Err(invalid(
                "ADD of a git repository is not supported; clone it in a RUN, or ADD an archive",
            ));
        }
        if !is_add && spec.urls().next().is_some() {
            return Err(invalid("COPY takes no URL; use ADD"));
        }
        if spec.checksum.is_some() && !matches!(&spec.sources[..], [only] if is_url(only)) {
            return Err(invalid("--checksum needs one source, which is a URL"));
        }
        Ok(spec)
    }

    pub fn urls(&self) -> impl Iterator<Item = &String> {
        self.sources.iter().filter(|source| is_url(source))
    }
}
