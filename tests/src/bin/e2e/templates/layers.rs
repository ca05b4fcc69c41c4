//! Layers are applied exactly, and stay inside their root.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use airlock_tests::images::{Layer, Layout, Registry, skopeo_copy};
use airlock_tests::{Cmd, Folder, Home, Sandbox, block_on, is_root, noise, on_path};
use serde_json::json;
use tar::EntryType;

use super::build_image;
use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    let lacks_tools = ["skopeo", "umoci", "docker-registry"].iter().any(|tool| on_path(tool).is_none());
    vec![
        test!(a_pulled_image_has_the_tree_that_umoci_gives)
            .needs_root()
            .needs_busybox()
            .skip_if(lacks_tools, "needs skopeo, umoci and docker-registry"),
        test!(the_hard_cases_hold_as_root).needs_root().needs_busybox(),
        test!(the_hard_cases_hold_without_root).needs_busybox(),
    ]
}

/// `cap_net_raw=ep`
const CAPABILITY: &[u8] = b"\x01\0\0\x02\0\x20\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

/// `outside` is a folder on the host, which the image's links aim at.
fn hard_layers(outside: &Path) -> [Layer; 3] {
    let long = format!("long/{0}/{0}", "n".repeat(255));
    let outside = outside.to_str().unwrap();
    // The gateway's CA goes in these.
    let first =
        Layer::of_busybox().folder("etc/ssl/certs", 0o751).folder("usr/local/share/ca-certificates", 0o711);
    let first = first
        .file("c/gone", 0o644, "1")
        .file("c/back", 0o644, "1")
        .file("c/opaque/old", 0o644, "1")
        .file("c/opaque/inner/old", 0o644, "1")
        .file("c/tree/leaf", 0o644, "1")
        .file("c/to-folder", 0o644, "1")
        .file("c/to-file/leaf", 0o644, "1")
        .file("links/a", 0o640, noise(1, 70_000))
        .hard_link("links/b", "links/a")
        .hard_link("links/replaced", "links/a")
        .symlink("absolute", outside)
        .symlink("relative", &format!("{}{outside}", "../".repeat(30)))
        .symlink("lib", "usr/lib")
        .file("usr/lib/old", 0o644, "1")
        .file(&long, 0o600, "")
        .symlink("long/link", &long)
        .file(b"names/\xff\xfe \n-", 0o644, "odd")
        .node("nodes/null", EntryType::Char, 1, 3)
        .node("nodes/disk", EntryType::Block, 259, 70_000)
        .node("nodes/fifo", EntryType::Fifo, 0, 0)
        .owner(1234, 3_000_000)
        .xattr("security.capability", CAPABILITY)
        .file("ping", 0o6755, "x")
        .xattr("user.dropped", b"1")
        .folder("shared", 0o700)
        .file("shared/kept", 0, "1");
    let second = Layer::default()
        .whiteout("c/.wh.gone")
        .whiteout("c/.wh.back")
        .whiteout("c/.wh.tree")
        .folder("c/opaque", 0o750)
        .file("c/opaque/before", 0o644, "2")
        .whiteout("c/opaque/.wh..wh..opq")
        .file("c/opaque/later", 0o644, "2")
        .folder("c/to-folder", 0o755)
        .file("c/to-file", 0o644, "2")
        .file("links/replaced", 0o644, "2")
        .hard_link("links/c", "links/a")
        .file("absolute/planted", 0o644, "2")
        .file("relative/too", 0o644, "2")
        .whiteout("absolute/.wh.precious")
        .whiteout("lib/.wh.old")
        .file("lib/new", 0o644, "2")
        .xattr("user.bytes", b"\0\n\xff=")
        .folder("shared", 0o1777);
    [first, second, Layer::default().file("c/back", 0o644, "3")]
}

/// A folder that any user could write to, with one file in it.
fn outside() -> tempfile::TempDir {
    let folder = tempfile::tempdir_in("/var/tmp").unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
    fs::write(folder.path().join("precious"), "").unwrap();
    folder
}

/// Lists all but what Airlock mounts or adds. Folders' times and link counts are the overlay's own.
const LISTING: &str = r#"
    all() {
        busybox find . \( -path ./dev -o -path ./proc -o -path ./sys -o -path ./etc/hostname -o -path ./etc/hosts \
            -o -path ./etc/machine-id -o -path ./etc/resolv.conf -o -path ./etc/ssl/certs/ca-certificates.crt \
            -o -path ./usr/local/share/ca-certificates/airlock.crt -o -path ./etc/environment -o -path ./etc/mtab \
            -o -path ./etc/containers -o -path ./etc/profile.d -o -path ./etc/sudoers.d -o -path ./usr/local/sbin \
            -o -path ./run -o -path ./tmp -o -path ./var/lib -o -path ./var/run -o -path ./usr/lib/modules \) -prune -o "$@" -print0 | busybox sort -z
    }
    all -type d | busybox xargs -0 busybox stat -c '%n %f %u:%g'
    all ! -type d | busybox xargs -0 busybox stat -c '%N %f %u:%g %h %s %t:%T %Y'
    all -type f | busybox xargs -0 busybox sha256sum"#;

fn a_pulled_image_has_the_tree_that_umoci_gives() {
    let home = Home::fresh();
    let work = Folder::with("");
    let outside = outside();
    let mut layout = Layout::new(work.join("layout"));
    let layers = hard_layers(outside.path());
    let ours = layout.image("amd64", &layout.layers("gzip", &layers), json!({}));
    let foreign = layout.image("arm64", &layout.layers("gzip", &layers[2..]), json!({}));
    let single = layout.tag("single", ours.clone());
    let multi = layout.tag("multi", layout.index(&[foreign, ours.clone()]));

    let open = Registry::real(false);
    let guarded = Registry::real(true);
    let pulled = build_image(&home, "pulled", &open.push("--all", &multi, "team/app:1")).run();
    let image =
        serde_json::from_str::<serde_json::Value>(&pulled.fails(0, "layer 3/3").text()).unwrap()["image"]
            .clone();
    let sandbox = Sandbox::create_in(&home, "--template pulled");
    work.sh("umask 022; umoci unpack --image layout:single bundle");
    let expected = work.inside(Cmd::new("sh").arg("-ec").arg(format!("cd bundle/rootfs; {LISTING}"))).run();
    let expected = expected.fails(0, "").stdout;
    let found = sandbox.exec("-w /", LISTING).run().fails(0, "").stdout;
    assert!(
        expected.len() > 5000 && found == expected,
        "{}\n{}",
        found.escape_ascii(),
        expected.escape_ascii()
    );

    let paths = work.inside(Cmd::new("find").words("bundle/rootfs ! -type l -printf %P\\0")).run().stdout;
    block_on(async {
        let files = sandbox.client().await.files();
        for path in paths.split(|&byte| byte == 0).map(OsStr::from_bytes) {
            let found = files.xattrs(Path::new("/").join(path)).await.unwrap();
            let found: BTreeMap<_, _> =
                found.into_iter().map(|(name, value)| (name.into_encoded_bytes(), value)).collect();
            assert_eq!(found, xattrs_on_host(&work.join("bundle/rootfs").join(path)), "{path:?}");
        }
    });

    // Every other way in gives the very same image.
    let private = guarded.push("--format v2s2", &single, "private:1");
    build_image(&home, "other", &private).fails(125, "add it to the registry's ca_files");
    home.configure(&format!("[registry]\nca_files = [{:?}]", guarded.folder.join("cert.pem")));
    build_image(&home, "other", &private).fails(125, "has no login for it");
    let saved = format!("docker-archive:{}", work.join("saved.tar").display());
    skopeo_copy("", &single, &format!("{saved}:example.com/app:1")).ok();
    work.sh("gzip -k saved.tar");
    let by_digest = format!("{}/team/app@{}", open.address, ours["digest"].as_str().unwrap());
    let zstd = layout.tag("zstd", layout.image("amd64", &layout.layers("zstd", &layers), json!({})));
    for reference in [&private, &by_digest, &multi, &zstd, &saved, &format!("{saved}.gz:app:1")] {
        assert_eq!(
            guarded.logged_in(build_image(&home, "other", reference)).json()["image"],
            image,
            "{reference}"
        );
    }
    build_image(&home, "other", &format!("{}/team/app:2", open.address)).fails(125, "no such image");
}

fn xattrs_on_host(path: &Path) -> BTreeMap<Vec<u8>, Vec<u8>> {
    let mut names = [0; 1024];
    let mut value = [0; 1024];
    let length = rustix::fs::llistxattr(path, &mut names[..]).unwrap();
    let names = names[..length]
        .split(|&byte| byte == 0)
        .filter(|name| !name.is_empty() && *name != b"security.selinux");
    let read = |name: &[u8]| {
        let length = rustix::fs::lgetxattr(path, name, &mut value[..]).unwrap();
        (name.to_vec(), value[..length].to_vec())
    };
    names.map(read).collect()
}

fn the_hard_cases_hold_as_root() {
    check_hard_cases(&Home::fresh());
}

fn the_hard_cases_hold_without_root() {
    check_hard_cases(&if is_root() { Home::unprivileged() } else { Home::fresh() });
}

fn check_hard_cases(home: &Home) {
    let outside = outside();
    let settings = json!({"Env": ["A=1", "B=2"], "User": "app", "WorkingDir": "/w"});
    let reference = Layout::new(home.path().join("layout")).add("v1", &hard_layers(outside.path()), settings);
    build_image(home, "hard", &reference).ok();
    let sandbox = Sandbox::create_in(home, "--template hard -e B=3");
    let as_root = |script| sandbox.exec("-u root -w /", script).ok();

    assert_eq!(as_root("ls c; cat c/back"), "back\nopaque\nto-file\nto-folder\n3");
    assert_eq!(as_root("ls -A c/opaque"), "before\nlater");
    assert_eq!(as_root("stat -c '%a %u:%g' ping shared"), "6755 1234:3000000\n1777 0:0");
    assert_eq!(
        as_root("stat -c '%F %t:%T' nodes/*; echo >nodes/null"),
        "block special file 103:11170\nfifo 0:0\ncharacter special file 1:3"
    );
    assert_eq!(as_root("stat -c %h links/*"), "3\n3\n3\n1");
    let xattrs = block_on(async { sandbox.client().await.files().xattrs("/ping").await.unwrap() });
    assert_eq!(Vec::from_iter(xattrs), [("security.capability".into(), CAPABILITY.into())]);

    assert_eq!(as_root("ls absolute/"), "planted\ntoo");
    assert_eq!(Cmd::new("ls").arg(outside.path()).ok(), "precious");

    assert_eq!(sandbox.sh("echo $A $B $(id -u):$(id -g) $(pwd)"), "1 3 1234:2345 /w");
    assert_eq!(sandbox.exec("-e A=2 -w ../c", "echo $A $(pwd)").ok(), "2 /c");
    assert_eq!(sandbox.airlock("diff").ok(), "");
}
