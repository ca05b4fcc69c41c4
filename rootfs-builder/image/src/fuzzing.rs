//! The entry points of the targets in `fuzz/`.

use std::sync::LazyLock;

use airlock_protocol::archive::layer::{Body, Meta, Writer};

use crate::archive::Form;
use crate::build::Mode;
use crate::context::patterns::Ignore;
use crate::recipe::{self, Word};
use crate::root::Root;

/// Parses the data as a Dockerfile, a mode, an ignore file, a word, an image's reference and a kernel's files.
pub fn texts(data: &[u8]) {
    let text = recipe::text::decode(data);
    let _ = recipe::parse::dockerfile("Dockerfile", &text);
    let _ = recipe::parse::trigger(&text, 1);
    let _ = Mode::parse(&text).map(|mode| mode.apply(0o644, false));
    // Compiling long patterns would take nearly all of the run.
    let _ = (text.len() < 64).then(|| Ignore::parse(&text));
    let _ = Word::parse_text(&text)
        .and_then(|word| word.expand(&|name| (name.len() % 2 == 0).then_some("value")));
    let _ = (crate::registry_of(&text), crate::anchor_reference(&text, "/".as_ref()));
    let _ = (crate::kernel::binary::unpack_bzimage(data), crate::kernel::binary::dependencies(data));
}

/// Any layer that is accepted must make an image that opens again.
pub fn layer(data: &[u8]) {
    let folder = tempfile::tempdir().unwrap();
    let [image, copy] = ["image", "copy"].map(|name| folder.path().join(name));
    let mut root = Root::create(&image).unwrap();
    if (0..2).all(|_| root.unpack(data, Form::Layer).is_ok()) && root.finish().is_ok() {
        Root::copy(&image, &copy, None).unwrap();
    }
}

/// An imported image is untrusted. Each three bytes give an offset in a valid image, and its new value.
pub fn image(damage: &[u8]) {
    static VALID: LazyLock<Vec<u8>> = LazyLock::new(valid_image);
    let mut bytes = VALID.clone();
    let folder = tempfile::tempdir().unwrap();
    for &[low, high, value] in damage.as_chunks().0 {
        bytes[usize::from(u16::from_le_bytes([low, high])) % VALID.len()] = value;
    }
    let [image, copy] = ["image", "copy"].map(|name| folder.path().join(name));
    std::fs::write(&image, bytes).unwrap();
    let _ = Root::copy(&image, &copy, None).and_then(Root::finish);
}

fn valid_image() -> Vec<u8> {
    let mut tar = Vec::new();
    let image = tempfile::NamedTempFile::new().unwrap();
    let meta = Meta { xattrs: [(b"user.a".to_vec(), b"value".to_vec())].into(), ..Meta::default() };
    let mut layer = Writer::new(&mut tar);
    for (path, body) in [
        ("folder/file", Body::File(3, &mut &b"abc"[..])),
        ("folder/link", Body::Symlink(b"file")),
        ("folder/inner/again", Body::Link(b"folder/file")),
        ("device", Body::Block { major: 1, minor: 2 }),
    ] {
        layer.add(path.as_bytes(), &meta, body).unwrap();
    }
    layer.finish().unwrap();
    let mut root = Root::create(image.path()).unwrap();
    root.unpack(&tar[..], Form::Layer).and_then(|()| root.finish()).unwrap();
    std::fs::read(image.path()).unwrap()
}
