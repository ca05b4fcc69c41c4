//! Images in files: an OCI layout, or an archive of one or from `docker save`. They are read in place.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use tar::EntryType;

use super::documents::{self, Descriptor, ImageConfig, Manifest};
use super::image::{self, Blobs, Image};
use super::layer::{Layer, Origin};
use crate::archive::compression::{self, Compression};
use crate::cache::BoundedFile;
use crate::digest::Digest;
use crate::error::{At, printable};
use crate::region::{Region, open_regular};
use crate::tree::{Extent, Kind, Meta, Node, Tree};
use crate::{Error, limits};

const TAR_BLOCK: u64 = 512;

pub(super) enum Local {
    Folder(PathBuf),
    /// Each file's extent is in the archive's blocks.
    Archive(Arc<File>, Tree),
}

/// An entry of the `manifest.json` that `docker save` writes.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

impl Local {
    /// Takes `PATH[:TAG]`. Either may hold colons, so the longest path that exists is meant.
    pub(super) fn open<'a>(place: &'a str, scratch: &Path) -> Result<(Self, Option<&'a str>), Error> {
        let tagged = place.rmatch_indices(':').map(|(at, _)| (&place[..at], Some(&place[at + 1..])));
        let mut splits = [(place, None)].into_iter().chain(tagged).map(|(path, tag)| (Path::new(path), tag));
        let (path, tag) = splits
            .find(|(path, _)| !matches!(path.try_exists(), Ok(false)))
            .ok_or_else(|| Error::Image("there is no such file or folder".into()))?;
        Ok((if path.is_dir() { Self::Folder(path.into()) } else { Self::archive(path, scratch)? }, tag))
    }

    fn archive(path: &Path, scratch: &Path) -> Result<Self, Error> {
        let mut file = open_regular(path).at(path)?;
        let head = compression::head(&mut file).at(path)?;
        file.rewind().at(path)?;
        if Compression::of(&head) != Compression::None {
            let mut plain = io::BufWriter::with_capacity(1 << 20, BoundedFile::new_in(scratch)?);
            compression::unpack(file).and_then(|mut tar| io::copy(&mut tar, &mut plain)).at(path)?;
            file = plain.into_inner().map_err(io::Error::from).at(scratch)?.file.into_file();
            file.rewind().at(scratch)?;
        }
        let unreadable = |error: io::Error| {
            Error::Image(format!("it is not a whole tar archive ({})", printable(error.to_string())))
        };
        let mut archive = tar::Archive::new(&file);
        let mut tree = Tree::new();
        for entry in archive.entries_with_seek().map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            let name = entry.path_bytes();
            let target = entry.link_name_bytes().unwrap_or_default();
            limits::CONTENTS.check(entry.raw_file_position())?;
            let block = (entry.raw_file_position() / TAR_BLOCK) as u32;
            let kind = match entry.header().entry_type() {
                EntryType::Regular => Kind::File(Extent { block, size: entry.size() }),
                // `docker save` writes a link for a layer that an image has twice.
                EntryType::Symlink => Kind::Symlink(target.into()),
                EntryType::Link => Kind::Symlink([b"/", &target[..]].concat()),
                _ => continue,
            };
            tree.insert(&name, Node { meta: Meta::default(), kind })?;
        }
        Ok(Self::Archive(file.into(), tree))
    }

    fn file(&self, name: &str) -> Result<Region, Error> {
        let missing = || Error::Image(format!("it lacks {}, so it is not a whole image", printable(name)));
        match self {
            Self::Folder(folder) => {
                let path = folder.join(crate::tree::clean(name));
                if path.exists() { Region::open(&path).at(path) } else { Err(missing()) }
            }
            Self::Archive(file, tree) => match tree.follow(name.as_bytes())?.map(|id| &tree.node(id).kind) {
                Some(Kind::File(at)) => {
                    Ok(Region::new(file.clone(), u64::from(at.block) * TAR_BLOCK, at.size))
                }
                _ => Err(missing()),
            },
        }
    }

    fn document(&self, name: &str) -> Result<Vec<u8>, Error> {
        let mut file = self.file(name)?;
        let mut json = Vec::new();
        limits::DOCUMENT.check(file.remaining)?;
        file.read_to_end(&mut json).at(name).map(|_| json)
    }

    pub(super) fn image(&self, tag: Option<&str>) -> Result<Image, Error> {
        if matches!(self, Self::Archive(..)) && self.file("manifest.json").is_ok() {
            return self.saved(tag);
        }
        let mut index: Manifest = documents::parse(&self.document("index.json")?)?;
        let entries = index.manifests.get_or_insert_default();
        let tags: BTreeSet<String> = entries.iter().filter_map(Descriptor::tag).map(String::from).collect();
        if tag.map_or(tags.len() > 1, |tag| !tags.contains(tag)) {
            return Err(tag_required(tags));
        }
        entries.retain(|entry| tag.is_none() || entry.tag() == tag);
        image::read(index, self)
    }

    fn saved(&self, tag: Option<&str>) -> Result<Image, Error> {
        let all: Vec<Saved> = documents::parse(&self.document("manifest.json")?)?;
        let tags = |image: &Saved| image.repo_tags.clone().unwrap_or_default();
        let is_wanted = |image: &&Saved| match tag {
            Some(tag) => tags(image).iter().any(|name| name == tag || name.ends_with(&format!("/{tag}"))),
            None => all.len() == 1,
        };
        let image = all.iter().find(is_wanted).ok_or_else(|| tag_required(all.iter().flat_map(tags)))?;
        let json = self.document(&image.config)?;
        let name = Path::new(&image.config).file_stem();
        // Its name is its digest, with or without the algorithm.
        let name = name.unwrap_or_default().to_string_lossy().replace("sha256:", "");
        let digest = Digest::try_from(format!("sha256:{name}")).unwrap_or_else(|_| Digest::of(&json));
        let mut config: ImageConfig = documents::parse_checked(&json, &digest)?;

        let digests = config.rootfs.take().and_then(|rootfs| rootfs.diff_ids).unwrap_or_default();
        let files = image.layers.as_deref().unwrap_or_default();
        limits::LAYERS.check(files.len() as u64)?;
        if files.len() != digests.len() {
            return Err(Error::Image("its manifest and its configuration list different layers".into()));
        }
        let layer =
            |(digest, name): (_, &String)| Ok(Layer { digest, origin: Origin::Saved(self.file(name)?) });
        Image::new(config, digests.into_iter().zip(files).map(layer).collect::<Result<_, Error>>()?)
    }
}

fn tag_required(tags: impl IntoIterator<Item = String>) -> Error {
    let tags = printable(tags.into_iter().collect::<Vec<_>>().join(", "));
    Error::Image(format!("put one of its tags after the path and a colon; it has: {tags}"))
}

fn blob_name(descriptor: &Descriptor) -> String {
    format!("blobs/sha256/{}", descriptor.digest.hex())
}

impl Blobs for Local {
    fn manifest(&self, descriptor: &Descriptor) -> Result<Vec<u8>, Error> {
        self.document(&blob_name(descriptor))
    }

    fn config(&self, descriptor: &Descriptor) -> Result<Vec<u8>, Error> {
        self.manifest(descriptor)
    }

    fn layer(&self, descriptor: &Descriptor) -> Result<Origin, Error> {
        self.file(&blob_name(descriptor)).map(Origin::File)
    }
}
