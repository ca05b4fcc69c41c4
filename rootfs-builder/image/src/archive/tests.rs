use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use airlock_protocol::archive::layer::{Body, Writer};

use super::*;
use crate::tree::Extent;

struct Discard;

impl Store for Discard {
    fn store(&mut self, _: &mut dyn Read, size: u64) -> Result<Extent, Error> {
        Ok(Extent { block: 0, size })
    }
}

fn header(kind: EntryType) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(0o4755);
    header.set_uid(1);
    header.set_gid(2);
    header.set_size(0);
    header
}

fn read(tar: tar::Builder<Vec<u8>>) -> Result<Tree, Error> {
    let mut tree = Tree::new();
    apply(&tar.into_inner().unwrap()[..], Form::Layer, &mut tree, &mut Discard).map(|()| tree)
}

fn with_pax(records: &[(&str, &[u8])]) -> Result<Tree, Error> {
    let mut tar = tar::Builder::new(Vec::new());
    tar.append_pax_extensions(records.iter().copied()).unwrap();
    tar.append_data(&mut header(EntryType::Regular), "short", io::empty()).unwrap();
    read(tar)
}

#[test]
fn pax_records_override_the_header_and_may_hold_any_byte() {
    let records: [(&str, &[u8]); 4] =
        [("path", b"a\n\xff"), ("uid", b"3000000"), ("mtime", b"-1.25"), ("SCHILY.xattr.user.k", b"\0\n=")];
    let tree = with_pax(&records).unwrap();
    let xattrs = [(b"user.k".to_vec(), b"\0\n=".to_vec())].into();
    let meta = Meta { permissions: 0o4755, uid: 3_000_000, gid: 2, mtime: (-2, 750_000_000), xattrs };
    assert_eq!(tree.node(tree.find(b"a\n\xff").unwrap().unwrap()).meta, meta);
}

#[test]
fn records_that_would_be_misread_are_refused() {
    for record in [("size", &b"9000000000"[..]), ("GNU.sparse.map", b"0,1"), ("uid", b"-1")] {
        assert!(with_pax(&[record]).is_err(), "{}", record.0);
    }
}

#[test]
fn gnu_long_names_apply_to_one_entry() {
    let name = b"a\xfe".repeat(100);
    let long = OsStr::from_bytes(&name);
    let mut tar = tar::Builder::new(Vec::new());
    tar.append_link(&mut header(EntryType::Symlink), long, long).unwrap();
    tar.append_link(&mut header(EntryType::Link), "link", long).unwrap();
    let tree = read(tar).unwrap();
    let id = tree.find(b"link").unwrap().unwrap();
    assert_eq!(tree.find(long.as_bytes()).unwrap(), Some(id));
    assert_eq!(tree.node(id).kind, Kind::Symlink(long.as_bytes().into()));
}

#[test]
fn a_pax_size_says_where_the_next_entry_starts() {
    let mut tar = tar::Builder::new(Vec::new());
    tar.append_pax_extensions([("size", &b"600"[..])]).unwrap();
    tar.append_data(&mut header(EntryType::Regular), "large", &[7; 600][..]).unwrap();
    tar.append_data(&mut header(EntryType::Fifo), "next", io::empty()).unwrap();
    let tree = read(tar).unwrap();
    assert_eq!(
        tree.node(tree.find(b"large").unwrap().unwrap()).kind,
        Kind::File(Extent { block: 0, size: 600 })
    );
    assert!(tree.find(b"next").unwrap().is_some());
}

/// Each layer is names between spaces: `a/` is a folder, `a>b` a symbolic link, and any other a file.
fn stack(layers: &[&str]) -> String {
    let mut tree = Tree::new();
    for layer in layers {
        let mut tar = tar::Builder::new(Vec::new());
        for name in layer.split(' ') {
            let kind = if name.ends_with('/') { EntryType::Directory } else { EntryType::Regular };
            match name.split_once('>') {
                Some((name, target)) => tar.append_link(&mut header(EntryType::Symlink), name, target),
                None => tar.append_data(&mut header(kind), name, io::empty()),
            }
            .unwrap();
        }
        apply(&tar.into_inner().unwrap()[..], Form::Layer, &mut tree, &mut Discard).unwrap();
    }
    let paths = tree.descendants(Tree::ROOT).map(|(path, _)| String::from_utf8(path).unwrap());
    paths.collect::<Vec<_>>().join(" ")
}

#[test]
fn whiteouts_hide_only_what_is_below() {
    assert_eq!(stack(&["a b", ".wh.a .wh.absent b/.wh.c"]), "b");
    assert_eq!(stack(&["a", ".wh.a", "a"]), "a");
    assert_eq!(stack(&["a", "a .wh.a"]), "a");
    assert_eq!(stack(&["d/old d/e/old", "d/e/new d/.wh..wh..opq d/later"]), "d d/e d/e/new d/later");
    assert_eq!(stack(&["d/old", "d/new .wh.d"]), "d d/new");
    assert_eq!(stack(&["d/a", "d/.wh.. d/.wh... d/.wh. .wh..wh.plnk/1"]), "d d/a");
}

#[test]
fn links_among_parents_stay_inside_the_root() {
    assert_eq!(stack(&["up>../../x abs>/y", "up/a abs/b"]), "abs up x x/a y y/b");
    assert_eq!(stack(&["usr/lib/a lib>usr/lib", "lib/.wh.a lib/b"]), "lib usr usr/lib usr/lib/b");
    assert_eq!(stack(&["x/ l>x", "l/ l/a"]), "l l/a x");
}

#[test]
fn what_the_layer_writer_wrote_reads_back() {
    let xattrs = [(b"user.k".to_vec(), b"\0\n".to_vec())].into();
    let meta = Meta { permissions: 0o2750, uid: u32::MAX - 1, gid: 9, mtime: (-1, 5), xattrs };
    let mut tar = Vec::new();
    let mut tree = Tree::new();
    let name = [0xff; 255];
    let mut layer = Writer::new(&mut tar);
    layer.add(&name, &meta, Body::Char { major: 259, minor: 70_000 }).unwrap();
    assert!(layer.add(b"a/.wh.b", &meta, Body::Dir).is_err());
    layer.finish().unwrap();
    apply(&tar[..], Form::Layer, &mut tree, &mut Discard).unwrap();
    let node = tree.node(tree.find(&name).unwrap().unwrap());
    assert_eq!(*node, Node { meta, kind: Kind::Char { major: 259, minor: 70_000 } });
}
