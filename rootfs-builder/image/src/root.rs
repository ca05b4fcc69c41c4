//! A root file system that is being built: a tree, and the image that holds its files' contents.

use std::collections::HashMap;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use crate::archive::{self, Form};
use crate::budget::Budget;
use crate::tree::{Extent, Files, Kind, Meta, Node, NodeId, Store, Tree, join};
use crate::{Error, erofs};

pub(crate) struct Root {
    tree: Tree,
    image: erofs::Image,
}

impl Root {
    pub(crate) fn create(path: &Path) -> Result<Self, Error> {
        Ok(Self { tree: Tree::new(), image: erofs::Image::create(path)? })
    }

    /// All that is stored from now on is charged to the budget.
    pub(crate) fn within(mut self, budget: Option<Arc<dyn Budget>>) -> Self {
        self.image.budget = budget;
        self
    }

    pub(crate) fn copy(original: &Path, path: &Path, budget: Option<Arc<dyn Budget>>) -> Result<Self, Error> {
        erofs::Image::copy(original, path, budget).map(|(image, tree)| Self { tree, image })
    }

    pub(crate) fn unpack(&mut self, tar: impl Read, form: Form) -> Result<(), Error> {
        archive::apply(tar, form, &mut self.tree, &mut self.image)?;
        self.image.flush()
    }

    /// Adds a file of root's that all may read.
    pub(crate) fn add_file(&mut self, path: &str, mut contents: &[u8]) -> Result<(), Error> {
        let size = contents.len() as u64;
        self.store_file(path.as_bytes(), &mut contents, size)
    }

    pub(crate) fn store_file(
        &mut self,
        path: &[u8],
        contents: &mut dyn Read,
        size: u64,
    ) -> Result<(), Error> {
        let kind = Kind::File(self.image.store(contents, size)?);
        self.tree.insert(path, Node { meta: Meta { permissions: 0o644, ..Meta::default() }, kind })?;
        self.image.flush()
    }

    /// Copies the node `source` of `files` to `path`, with all that is under it.
    pub(crate) fn graft(&mut self, path: &[u8], files: &dyn Files, source: NodeId) -> Result<(), Error> {
        let tree = files.tree();
        let under = tree.descendants(source).map(|(name, id)| (join(path, &name), id));
        let mut first_names = HashMap::<NodeId, Vec<u8>>::new();
        for (path, id) in [(path.to_vec(), source)].into_iter().chain(under) {
            if let Some(first) = first_names.get(&id) {
                self.tree.link(&path, first)?;
                continue;
            }
            let node = tree.node(id);
            let kind = match &node.kind {
                Kind::Dir(_) => Kind::Dir(Default::default()),
                Kind::File(extent) => Kind::File(self.image.store(&mut files.open(*extent)?, extent.size)?),
                Kind::Symlink(target) => Kind::Symlink(target.clone()),
                &Kind::Char { major, minor } => Kind::Char { major, minor },
                &Kind::Block { major, minor } => Kind::Block { major, minor },
                Kind::Fifo => Kind::Fifo,
            };
            self.tree.insert(&path, Node { meta: node.meta.clone(), kind })?;
            first_names.insert(id, path);
        }
        self.image.flush()
    }

    /// Writes a new image, without the gaps that [`Root::finish`] leaves where files were removed.
    pub(crate) fn compact_into(mut self, path: &Path) -> Result<(), Error> {
        let mut compact = erofs::Image::create(path)?;
        self.tree.move_contents(|extent| compact.store(&mut self.image.open(extent), extent.size))?;
        compact.seal(&self.tree)
    }

    /// Writes the metadata and returns the image's path. The image can be mounted until the next change.
    pub(crate) fn seal(&mut self) -> Result<&Path, Error> {
        self.image.seal(&self.tree).map(|()| self.image.path())
    }

    pub(crate) fn finish(mut self) -> Result<(), Error> {
        self.image.erase_unused(&self.tree)?;
        self.image.seal(&self.tree)
    }
}

impl Files for Root {
    fn tree(&self) -> &Tree {
        &self.tree
    }

    fn open(&self, file: Extent) -> Result<Box<dyn Read + '_>, Error> {
        Ok(Box::new(self.image.open(file)))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::process::Command;

    use airlock_protocol::archive::layer::{Body, Writer};
    use proptest::collection::{btree_map, vec};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn layer(write: impl FnOnce(&mut Writer<&mut Vec<u8>>)) -> Vec<u8> {
        let mut tar = Vec::new();
        let mut layer = Writer::new(&mut tar);
        write(&mut layer);
        layer.finish().unwrap();
        tar
    }

    fn listing(root: &Root) -> BTreeMap<Vec<u8>, (Meta, Vec<u8>)> {
        let describe = |(path, id)| {
            let node = root.tree.node(id);
            let mut contents = Vec::new();
            match &node.kind {
                Kind::File(extent) => drop(root.open(*extent).unwrap().read_to_end(&mut contents)),
                Kind::Dir(_) => {}
                other => contents = format!("{other:?}").into(),
            }
            (path, (node.meta.clone(), contents))
        };
        root.tree.descendants(Tree::ROOT).map(describe).collect()
    }

    #[test]
    fn what_a_later_layer_removes_is_not_in_the_image() {
        let image = tempfile::NamedTempFile::new().unwrap();
        let meta = Meta::default();
        let mut root = Root::create(image.path()).unwrap();
        for name in ["secret", "public"] {
            let contents = format!("{name} contents");
            let add =
                layer(|l| l.add(name.as_bytes(), &meta, Body::File(15, &mut contents.as_bytes())).unwrap());
            root.unpack(&add[..], Form::Layer).unwrap();
            root.seal().unwrap();
        }
        root.unpack(&layer(|l| l.remove(b"secret").unwrap())[..], Form::Layer).unwrap();
        root.finish().unwrap();
        let image = String::from_utf8_lossy(&std::fs::read(image.path()).unwrap()).into_owned();
        assert!(image.contains("public contents") && !image.contains("secret"));
    }

    #[test]
    fn an_image_whose_file_runs_past_its_end_is_refused() {
        const SIZE: u64 = 0x1234;
        let dir = tempfile::tempdir().unwrap();
        let [image, copy] = ["image", "copy"].map(|name| dir.path().join(name));
        let mut root = Root::create(&image).unwrap();
        let tar =
            layer(|l| l.add(b"a", &Meta::default(), Body::File(SIZE, &mut std::io::repeat(1))).unwrap());
        root.unpack(&tar[..], Form::Layer).and_then(|()| root.finish()).unwrap();
        let mut bytes = std::fs::read(&image).unwrap();
        let at = bytes.windows(8).position(|field| field == SIZE.to_le_bytes()).unwrap();
        for (size, is_valid) in [(SIZE, true), (1 << 20, false), (u64::MAX, false)] {
            bytes[at..at + 8].copy_from_slice(&size.to_le_bytes());
            std::fs::write(&image, &bytes).unwrap();
            assert_eq!(Root::copy(&image, &copy, None).and_then(Root::finish).is_ok(), is_valid, "{size}");
        }
    }

    #[test]
    fn gnu_tars_sparse_files_are_expanded() {
        let dir = tempfile::tempdir().unwrap();
        let script =
            "for n in $(seq 40); do echo $n | dd of=f bs=64k seek=$n status=none; done; truncate -s 9M f";
        assert!(Command::new("sh").args(["-c", script]).current_dir(&dir).status().unwrap().success());
        for format in ["--format=gnu", "--format=pax"] {
            let tar =
                Command::new("tar").args([format, "-Sc", "f"]).current_dir(&dir).output().unwrap().stdout;
            let mut root = Root::create(&dir.path().join("image")).unwrap();
            root.unpack(&tar[..], Form::Layer).unwrap();
            assert!(listing(&root)[&b"f"[..]].1 == std::fs::read(dir.path().join("f")).unwrap(), "{format}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn an_image_reads_back(files in btree_map("[a-b]/[c-z]{1,200}", (0..4, vec(1..=255u8, 1..4000)), 0..80)) {
            let tar = layer(|layer| {
                for (path, (kind, data)) in &files {
                    let xattrs = [(b"user.a".to_vec(), data[..data.len() / 9].to_vec())].into();
                    let meta = Meta { permissions: 0o4711, uid: 70_000, gid: 3, mtime: (9, 8), xattrs };
                    let body = match kind {
                        0 => Body::File(data.len() as u64, &mut &data[..]),
                        1 => Body::Symlink(data),
                        2 => Body::Block { major: 300, minor: 99 * data.len() as u32 },
                        _ => Body::Dir,
                    };
                    layer.add(path.as_bytes(), &meta, body).unwrap();
                }
            });
            let dir = tempfile::tempdir().unwrap();
            let mut root = Root::create(&dir.path().join("first")).unwrap();
            root.unpack(&tar[..], Form::Layer).unwrap();
            let copy = Root::copy(root.seal().unwrap(), &dir.path().join("second"), None).unwrap();
            prop_assert!(listing(&copy) == listing(&root));
        }

        #[test]
        fn a_damaged_layer_never_panics(damage in vec((0..4096usize, any::<u8>()), 1..6)) {
            let mut tar = layer(|layer| {
                layer.add(b"a/b", &Meta::default(), Body::File(3, &mut &b"abc"[..])).unwrap();
                layer.add(b"c", &Meta::default(), Body::Link(b"a/b")).unwrap();
            });
            damage.into_iter().for_each(|(at, byte)| tar[at] = byte);
            let image = tempfile::NamedTempFile::new().unwrap();
            let mut root = Root::create(image.path()).unwrap();
            if root.unpack(&tar[..], Form::Layer).is_ok() {
                prop_assert!(root.finish().is_ok());
            }
        }
    }
}
