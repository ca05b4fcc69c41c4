//! Where images come from, what can be wrong with them, and the builder alone.

use std::fs;

use airlock_tests::images::{Layer, Layout, Registry, agent_in, busybox, standalone};
use airlock_tests::{Folder, Home, Sandbox, binary, noise};
use serde_json::json;

use super::{build_image, logged};
use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(an_image_of_one_static_binary_is_built_on_first_use).needs_busybox().short(),
        test!(a_pull_with_a_token_survives_a_bad_day_and_is_cached),
        test!(bad_images_are_refused_and_leave_nothing),
    ]
}

fn an_image_of_one_static_binary_is_built_on_first_use() {
    let home = Home::fresh();
    let work = Folder::with("echo sent >file");
    let layer = Layer::default().file("busybox", 0o755, fs::read(busybox().unwrap()).unwrap());
    let settings = json!({"Entrypoint": ["/busybox", "echo"], "Cmd": ["by default"]});
    Layout::new(work.join("layout")).add("v1", &[layer], settings);
    let run = work.inside(home.airlock("run --template oci:layout")).run();
    assert_eq!(run.fails(0, "layer 1/1").text(), "by default");

    let sandbox = Sandbox { id: work.inside(home.airlock("create --template oci:./layout")).ok(), home };
    assert_eq!(logged(&sandbox.home, "unpacking"), 1);
    work.inside(sandbox.cp("file @/copied")).ok();
    assert_eq!(sandbox.airlock("exec").words("-- /busybox cat copied").ok(), "sent");
    work.inside(sandbox.cp("@/copied back")).ok();
    assert_eq!(work.sh("cat back"), "sent");
    assert_eq!(sandbox.airlock("diff").ok(), "A /copied");
    sandbox.airlock("exec").words("-- /bin/sh").fails(127, "not found");

    work.inside(sandbox.home.airlock("template rm oci:layout")).ok();
    assert_eq!(sandbox.home.airlock("template ls -q").ok(), "");
}

fn a_pull_with_a_token_survives_a_bad_day_and_is_cached() {
    let home = Home::fresh();
    let work = Folder::with("");
    let mut layout = Layout::new(work.join("layout"));
    let layers = layout
        .layers("zstd", &[1, 2].map(|n| Layer::default().file(format!("{n}"), 0o644, noise(n, 1 << 20))));
    let local = layout.tag("v1", layout.image("amd64", &layers, json!({"Env": ["A=1"]})));
    let registry = Registry::flaky(&layout);
    let pull = |out: &str, cache: &str| {
        let pull = standalone(&home, &work.join(out)).arg("--cache").arg(work.join(cache));
        registry.logged_in(pull.words(&format!("--image {}/app:v1", registry.address)))
    };
    pull("pulled", "cache").env("DOCKER_CONFIG", work.join("")).fails(1, "docker login");
    pull("pulled", "cache").fails(0, "trying again");
    assert_eq!(registry.folder.sh("wc -l <resumed"), "3");
    assert_eq!(work.sh("ls pulled"), "config.json\ninitramfs\nmodules.cpio\nroot.erofs\nvmlinux");
    let initramfs = fs::read(work.join("pulled/initramfs")).unwrap();
    let agent = agent_in(&initramfs);
    let is_the_supervisors_agent = memchr::memmem::find(&fs::read(binary()).unwrap(), agent).is_some();
    assert!(agent.len() > 64 && agent.starts_with(b"\x7fELF") && is_the_supervisors_agent);
    standalone(&home, &work.join("local")).arg("--image").arg(local).ok();
    work.sh("cmp local/root.erofs pulled/root.erofs && grep -q '\"A\": \"1\"' pulled/config.json");

    let blob = layout.blob(&layers[1].0);
    fs::write(&blob, noise(3, blob.metadata().unwrap().len() as usize)).unwrap();
    assert!(!pull("pulled", "cache").fails(0, "unpacking").stderr.contains("downloading"));
    pull("pulled", "empty cache").fails(1, "does not match its digest");
    work.sh("cmp local/root.erofs pulled/root.erofs");
}

fn bad_images_are_refused_and_leave_nothing() {
    let home = Home::fresh();
    let work = Folder::with("echo text >text");
    let mut layout = Layout::new(work.join("layout"));
    let file = |name: &str| Layer::default().file(name, 0o644, noise(1, 9999));
    let plain = layout.layers("gzip", &[file("a")]);
    let altered = layout.layers("gzip", &[file("b")]);
    fs::copy(layout.blob(&plain[0].0), layout.blob(&altered[0].0)).unwrap();
    let whole = file("a");
    let cut = [layout.layer("gzip", || &whole.bytes()[..2000])];
    let mut huge = tar::Header::new_gnu();
    huge.set_size(1 << 50);
    huge.set_cksum();
    let huge = [layout.layer("gzip", || &huge.as_bytes()[..])];
    let looped = layout.layers("gzip", &[Layer::default().symlink("l\x1b", "l\x1b"), file("l\x1b/a")]);

    let cases = [
        (layout.image("arm64", &plain, json!({})), "is for linux/arm64"),
        (layout.image("amd64", &altered, json!({})), "does not match its digest"),
        (layout.image("amd64", &cut, json!({})), "ends in the middle of a file"),
        (layout.image("amd64", &huge, json!({})), "limit of 256 GiB"),
        (layout.image("amd64", &vec![plain[0].clone(); 1001], json!({})), "limit of 1,000 layers"),
        (layout.image("amd64", &looped, json!({})), "\"l\\u{1b}/a\" leads through too many"),
        (layout.image("amd64", &plain, json!({"Env": ["A=\0"]})), "can't be given to a process"),
    ];
    for (index, (image, why)) in cases.into_iter().enumerate() {
        build_image(&home, "bad", &layout.tag(&format!("v{index}"), image)).fails(125, why);
    }
    let references = [
        ("oci:layout", "it has: v0, v1"),
        ("oci:absent:v0", "no such file or folder"),
        ("oci:.", "lacks index.json"),
        ("docker-archive:text", "not a whole tar archive"),
        ("127.0.0.1:1/Upper Case", "not an image reference"),
    ];
    for (reference, why) in references {
        work.inside(build_image(&home, "bad", reference)).fails(125, why);
    }
    let good = layout.tag("good", layout.image("amd64", &plain, json!({})));
    build_image(&home, "base", &good).fails(125, "is reserved");
    build_image(&home, "bad", &good).arg("--kernel").arg(work.join("text")).fails(125, "neither a vmlinux");
    home.airlock("template rm bad").fails(125, "no template \"bad\"");
    assert_eq!((home.entries("images").len(), home.entries("scratch").len()), (1, 0));
}
