//! The file behind a URL in an `ADD`. The host makes the request, so that its rules apply.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::SystemTime;

use airlock_protocol::archive::layer::split;
use percent_encoding::percent_decode_str;
use reqwest::Url;

use crate::Error;
use crate::build::env::BuildEnv;
use crate::digest::{Digest, Hashing};
use crate::error::{At, invalid, printable};
use crate::tree::{Extent, Files, Kind, Meta, Node, Tree};

/// Docker gives this name to a file whose URL has none.
const UNNAMED: &[u8] = b"__unnamed__";

/// A tree that holds the one file.
pub(in crate::build) struct Download {
    tree: Tree,
    blob: PathBuf,
}

pub(in crate::build) fn is_url(source: &str) -> bool {
    source.starts_with("http://") || source.starts_with("https://")
}

pub(in crate::build) fn is_git(source: &str) -> bool {
    ["git@", "git://", "ssh://"].iter().any(|start| source.starts_with(start))
        || (is_url(source) && Url::parse(source).is_ok_and(|url| url.path().ends_with(".git")))
}

impl Download {
    /// With `may_reuse`, a cached file that has the checksum is taken with no request.
    pub(in crate::build) fn get(
        env: &BuildEnv,
        url: &str,
        checksum: Option<&Digest>,
        may_reuse: bool,
    ) -> Result<Self, Error> {
        // The URL may hold a password, so errors don't repeat it.
        let url = Url::parse(url).map_err(|cause| invalid(format!("the URL is not valid: {cause}")))?;
        let blob = match checksum.filter(|checksum| may_reuse && is_cached(env, checksum)) {
            Some(checksum) => env.cache.blob(checksum),
            None => fetch(env, &url, checksum)?,
        };
        let metadata = blob.metadata().at(&blob)?;
        let meta = Meta { permissions: 0o600, mtime: (metadata.mtime(), 0), ..Meta::default() };
        let path: Vec<u8> = percent_decode_str(url.path().trim_end_matches('/')).collect();
        let name =
            Some(split(&path).1).filter(|name| !matches!(*name, b"" | b"." | b"..")).unwrap_or(UNNAMED);
        let mut tree = Tree::new();
        tree.insert(name, Node { meta, kind: Kind::File(Extent { block: 0, size: metadata.len() }) })?;
        Ok(Self { tree, blob })
    }
}

fn is_cached(env: &BuildEnv, checksum: &Digest) -> bool {
    let mut hash = Hashing::new(io::sink());
    let read = File::open(env.cache.blob(checksum)).and_then(|mut blob| io::copy(&mut blob, &mut hash));
    read.is_ok() && hash.digest() == *checksum
}

/// Keeps the file as a blob, whose own time is the one that the server gave.
fn fetch(env: &BuildEnv, url: &Url, checksum: Option<&Digest>) -> Result<PathBuf, Error> {
    let place = [url.host_str().unwrap_or_default(), url.path()].concat();
    env.host.progress(&format!("downloading {}", printable(place)));
    let mut writer = env.cache.blob_writer()?;
    let modified = env.host.download(url.as_str(), &mut writer)?;
    let found = writer.digest();
    if let Some(wanted) = checksum.filter(|wanted| **wanted != found) {
        return Err(invalid(format!("the download's checksum is {found}, and not {wanted}")));
    }
    let blob = env.cache.blob(&env.cache.commit(writer)?);
    File::open(&blob)
        .and_then(|file| file.set_modified(modified.unwrap_or(SystemTime::UNIX_EPOCH)))
        .at(&blob)?;
    Ok(blob)
}

impl Files for Download {
    fn tree(&self) -> &Tree {
        &self.tree
    }

    fn open(&self, file: Extent) -> Result<Box<dyn Read + '_>, Error> {
        Ok(Box::new(File::open(&self.blob).at(&self.blob)?.take(file.size)))
    }
}
