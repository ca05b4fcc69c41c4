//! File operations, through the Rust client.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use airlock_client::{ChangeKind, ErrorKind, FileKind, Watcher};
use airlock_tests::{Sandbox, block_on, noise};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadBuf};

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(empty_files_and_odd_names_round_trip).short(),
        test!(ranges_are_read),
        test!(an_upload_cut_off_halfway_leaves_the_old_file),
        test!(a_full_disk_is_named_and_the_sandbox_stays_usable),
        test!(paths_are_made_described_moved_and_removed),
        test!(extended_attributes_are_set_listed_and_removed),
        test!(a_user_has_only_that_users_permissions),
        test!(a_watch_follows_new_folders_only_if_recursive),
    ]
}

/// In the order of their bytes.
pub const ODD_NAMES: [&[u8]; 4] = [b"-dash", b"new\nline", b"two words", b"\xff\xfe"];

fn empty_files_and_odd_names_round_trip() {
    let sandbox = Sandbox::create("");
    block_on(async {
        let files = sandbox.client().await.files();
        files.write("empty", b"").await.unwrap();
        assert_eq!(files.read("/root/empty").await.unwrap(), b"");
        for name in ODD_NAMES {
            let path = Path::new("/odd").join(OsStr::from_bytes(name));
            files.write(&path, name).await.unwrap();
            assert_eq!(files.read(&path).await.unwrap(), name);
        }
        let listed = files.list("/odd").await.unwrap();
        assert_eq!(listed.iter().map(|file| file.name.as_bytes()).collect::<Vec<_>>(), ODD_NAMES);
    });
}

fn ranges_are_read() {
    use std::ops::Bound::{Excluded, Included, Unbounded};
    let sandbox = Sandbox::create("");
    let data = noise(1, 13_000_000);
    block_on(async {
        let files = sandbox.client().await.files();
        files.upload("/file", &mut &data[..]).await.unwrap();
        for (range, wanted) in [
            // The file is large and not cached, so these two begin with direct reads.
            ((Included(8192), Excluded(9_000_001)), &data[8192..9_000_001]),
            ((Unbounded, Unbounded), &data[..]),
            ((Included(5), Included(9)), &data[5..10]),
            ((Included(7), Excluded(7)), &[]),
            ((Included(12_999_990), Excluded(14_000_000)), &data[12_999_990..]),
            ((Included(14_000_000), Unbounded), &[]),
        ] {
            let mut read = Vec::new();
            let len = files.download("/file", range, &mut read).await.unwrap();
            assert!(read == wanted && len == wanted.len() as u64, "{range:?} gave {len} bytes");
        }
    });
}

struct Broken;

impl AsyncRead for Broken {
    fn poll_read(self: Pin<&mut Self>, _: &mut Context<'_>, _: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Err(io::Error::other("the source broke")))
    }
}

fn an_upload_cut_off_halfway_leaves_the_old_file() {
    let sandbox = Sandbox::create("");
    let half = noise(1, 3 << 20);
    block_on(async {
        let files = sandbox.client().await.files();
        files.write("/folder/file", "old").await.unwrap();
        let error = files.upload("/folder/file", &mut half.as_slice().chain(Broken)).await.unwrap_err();
        assert!(error.to_string().contains("the source broke"), "{error}");

        let (mut source, mut reader) = tokio::io::duplex(4096);
        tokio::select! {
            ended = files.upload("/folder/file", &mut reader) => panic!("it ended early: {ended:?}"),
            during = async {
                source.write_all(&half).await.unwrap();
                files.read("/folder/file").await.unwrap()
            } => assert_eq!(during, b"old"),
        }
    });
    sandbox.until(r#"test "$(ls -A /folder)" = file"#);
    assert_eq!(sandbox.sh("cat /folder/file"), "old");
}

fn a_full_disk_is_named_and_the_sandbox_stays_usable() {
    let sandbox = Sandbox::create("");
    let data = noise(1, 4 << 20);
    // A request for too much takes what there is, and then fails.
    sandbox.sh("mkdir /folder; echo old > /folder/file; ! fallocate -l 9G /filler");
    sandbox
        .cp("- @/folder")
        .input(airlock_tests::tar_of("file", &data))
        .fails(125, "No space left on device");
    block_on(async {
        let files = sandbox.client().await.files();
        let error = files.write("/folder/file", &data).await.unwrap_err();
        assert!(error.kind() == ErrorKind::Exhausted && error.to_string().contains("No space"), "{error}");
        assert_eq!(sandbox.sh("ls -A /folder; cat /folder/file"), "file\nold");

        files.remove("/filler").await.unwrap();
        files.write("/folder/file", &data).await.unwrap();
    });
    assert_eq!(sandbox.sh("wc -c < /folder/file"), "4194304");
}

fn paths_are_made_described_moved_and_removed() {
    let sandbox = Sandbox::create("");
    block_on(async {
        let files = sandbox.client().await.files();
        files.create_dir("/a/b/c").await.unwrap();
        sandbox.sh("cd /a; printf 12345 > file; chown 12:34 file; touch -d @1000000000 file; ln -s /etc link; mkfifo pipe");
        files.chmod("/a/file", 0o4750).await.unwrap();
        let file = files.stat("/a/file").await.unwrap();
        assert_eq!((file.size, file.mode, file.uid, file.gid), (5, 0o4750, 12, 34));
        assert_eq!(file.modified, SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000_000));

        let listed = files.list("/a").await.unwrap();
        let kinds: Vec<_> = listed.iter().map(|file| (file.name.to_str().unwrap(), file.kind)).collect();
        assert_eq!(
            kinds,
            [
                ("b", FileKind::Dir),
                ("file", FileKind::File),
                ("link", FileKind::Symlink),
                ("pipe", FileKind::Other)
            ]
        );
        assert_eq!(listed[2].link_target.as_deref(), Some(Path::new("/etc")));
        assert_eq!(files.read("/a/b").await.unwrap_err().kind(), ErrorKind::Invalid);

        // Saving a script again must not take away its mode or its owner.
        files.chmod("/a/file", 0o750).await.unwrap();
        files.write("/a/file", "new").await.unwrap();
        files.rename("/a", "/z").await.unwrap();
        assert_eq!(sandbox.sh("stat -c '%a %u:%g %s' /z/file"), "750 12:34 3");
        files.remove("/z").await.unwrap();
        for gone in ["/a", "/z"] {
            assert_eq!(files.stat(gone).await.unwrap_err().kind(), ErrorKind::NotFound);
        }
        files.stat("/etc/passwd").await.expect("a link was followed");
    });
}

fn extended_attributes_are_set_listed_and_removed() {
    let sandbox = Sandbox::create("");
    block_on(async {
        let files = sandbox.client().await.files();
        files.write("/file", "").await.unwrap();
        files.set_xattr("/file", "user.kept", b"\0\xff").await.unwrap();
        files.set_xattr("/file", "user.gone", b"").await.unwrap();
        assert_eq!(files.xattrs("/file").await.unwrap().len(), 2);
        files.remove_xattr("/file", "user.gone").await.unwrap();
        assert_eq!(files.xattrs("/file").await.unwrap(), [("user.kept".into(), vec![0, 255])].into());
    });
    assert_eq!(
        sandbox.python("", "import os; print(os.getxattr('/file', 'user.kept'))").ok(),
        r"b'\x00\xff'"
    );
}

fn a_user_has_only_that_users_permissions() {
    let sandbox = Sandbox::create("");
    sandbox.sh("echo shared > /group; chown root:sudo /group; chmod 640 /group");
    block_on(async {
        let root = sandbox.client().await.files();
        let user = sandbox.client().await.files().user("user");
        user.write("new/file", "mine").await.unwrap();
        assert_eq!(sandbox.sh("cd /home/user; stat -c %U:%G new new/file"), "user:user\nuser:user");
        assert_eq!(user.read("/group").await.unwrap(), b"shared\n");
        let refusals = [
            user.read("/etc/shadow").await.err(),
            user.write("/etc/passwd", "").await.err(),
            user.list("/root").await.err(),
            user.stat("/root/.profile").await.err(),
            user.create_dir("/etc/new").await.err(),
            user.rename("/etc/passwd", "stolen").await.err(),
            user.remove("/etc/passwd").await.err(),
            user.chmod("/etc/passwd", 0o777).await.err(),
            user.set_xattr("/etc/passwd", "user.a", b"").await.err(),
            user.watch("/root", false).await.err(),
        ];
        assert_eq!(
            refusals.map(|error| error.map(|error| error.kind())),
            [Some(ErrorKind::PermissionDenied); 10]
        );
        root.read("/etc/shadow").await.expect("the user's identity stuck to the agent");
    });
}

/// Reads changes up to the given one, and returns the paths of those before it.
async fn wait_for(watcher: &mut Watcher, kind: ChangeKind, path: &str) -> Vec<String> {
    let mut before = Vec::new();
    loop {
        let change = watcher.next_change().await.unwrap();
        if change.kind == kind && change.path == Path::new(path) {
            return before;
        }
        before.push(change.path.display().to_string());
    }
}

fn a_watch_follows_new_folders_only_if_recursive() {
    let sandbox = Sandbox::create("");
    sandbox.sh("mkdir -p /w/old");
    block_on(async {
        let files = sandbox.client().await.files();
        let mut deep = files.watch("/w", true).await.unwrap();
        let mut flat = files.watch("/w", false).await.unwrap();
        for (script, kind, path) in [
            ("touch old/file", ChangeKind::Created, "old/file"),
            ("mkdir -p a/b; : > a/b/file", ChangeKind::Created, "a/b/file"),
            ("echo more >> a/b/file", ChangeKind::Written, "a/b/file"),
            ("chmod 600 a/b/file", ChangeKind::Attributes, "a/b/file"),
            ("mv a z", ChangeKind::Renamed, "a"),
            ("rm z/b/file", ChangeKind::Removed, "z/b/file"),
        ] {
            sandbox.exec("-w /w", script).ok();
            wait_for(&mut deep, kind, path).await;
        }
        sandbox.sh("touch /w/last");
        let seen = wait_for(&mut flat, ChangeKind::Created, "last").await;
        assert!(seen.contains(&"a".into()) && !seen.iter().any(|path| path.contains('/')), "{seen:?}");
    });
}
