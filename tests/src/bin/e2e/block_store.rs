//! The block store: who gets one, the move into it, and its mount.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use airlock_tests::mount::Mount;
use airlock_tests::{Cmd, Folder, Home, Sandbox, eventually, on_path};

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    let tests = [
        test!(roots_new_home_gets_one_if_it_can),
        test!(the_first_costly_copy_names_the_mend_which_survives_kills).slow(),
        test!(it_outlives_the_supervisor_and_gives_space_back),
        test!(it_grows_with_the_disk_and_is_never_replaced_by_an_empty_one)
            .skip_if(on_path("xfs_growfs").is_none(), "needs xfs_growfs"),
        test!(a_user_needs_sudo_only_once).skip_if(on_path("sudo").is_none(), "needs sudo"),
    ];
    tests.into_iter().map(Test::needs_root).collect()
}

fn kind(home: &Home) -> String {
    home.airlock("storage status --json").json()["kind"].as_str().unwrap().into()
}

fn is_mounted(home: &Home) -> bool {
    home.path().join("store/sandboxes").exists()
}

fn roots_new_home_gets_one_if_it_can() {
    let mount = Mount::new("ext4", 2);
    let new_home = |name: &str| Home::empty_at(&mount.path().join(name));
    let home = new_home("plain");
    assert_eq!(kind(&home), "store");
    home.airlock("shutdown").ok();
    assert!(home.airlock("doctor").ok().contains("by the block store") && !is_mounted(&home));

    let home = new_home("declined");
    home.configure("storage.auto_init = false");
    assert_eq!(kind(&home), "copies");

    let home = new_home("unable");
    let tools = Folder::with("printf '#!/bin/sh\necho no loop devices >&2; exit 1' >mount; chmod +x mount");
    let path = format!("{}:{}", tools.join("").display(), std::env::var("PATH").unwrap());
    home.airlock("ls").env("PATH", &path).ok();
    home.airlock("storage init").env("PATH", &path).fails(125, "no loop devices");
    assert!(kind(&home) == "copies" && !home.path().join("store.img").exists());
}

fn the_first_costly_copy_names_the_mend_which_survives_kills() {
    let mount = Mount::new("ext4", 4);
    let home = Home::fresh_in(mount.path());
    assert!(home.airlock("doctor").ok().contains("airlock storage init"));
    let sandbox = Sandbox::create_in(&home, "");
    sandbox.sh("echo kept >/dev/shm/file");
    let crc = sandbox.write_file("/file", 130).ok();
    let checkpoint =
        |name: &str| home.airlock(&format!("checkpoint --name {name} {}", sandbox.id)).fails(0, "").stderr;
    assert!(checkpoint("first").contains("airlock storage init"));
    sandbox.airlock("pause").ok();
    // This one shares its memory with the pause, by a hard link.
    assert_eq!(checkpoint("second"), "");

    for point in ["created", "emptied", "linked", "copied", "moved", "moved", "emptied", "linked", "copied"] {
        let killed = home.airlock("storage init").env("AIRLOCK_CRASH_AT", format!("storage.{point}")).run();
        assert_ne!(killed.code, 0, "it did not pass {point}");
    }
    assert_eq!(kind(&home), "store");
    assert!(home.storage_bytes("shared") > 100 << 20);
    assert_eq!(home.airlock("snapshot verify").ok().lines().count(), 2);
    sandbox.airlock("resume").ok();
    assert_eq!([sandbox.sh("cat /dev/shm/file"), sandbox.file_crc("/file")], ["kept", &crc]);
    home.assert_no_orphans("after the move");
}

fn it_outlives_the_supervisor_and_gives_space_back() {
    let home = Home::fresh();
    let sandbox = Sandbox::create_in(&home, "");
    sandbox.sh("echo kept >/dev/shm/file");
    let home = home.with_store();
    let before = home.storage_bytes("real");
    let crc = sandbox.write_file("/file", 100).ok();
    home.airlock("restart").ok();
    home.kill_supervisor();
    assert!(is_mounted(&home));
    home.airlock("shutdown").ok();
    assert!(!is_mounted(&home));
    assert_eq!([sandbox.sh("cat /dev/shm/file"), sandbox.file_crc("/file")], ["kept", &crc]);

    assert!(home.storage_bytes("real") > before);
    drop(sandbox);
    eventually("the space's return", || home.storage_bytes("real") < before);
    home.kill_supervisor();
    home.airlock("shutdown").ok();
    assert!(!is_mounted(&home));
}

fn it_grows_with_the_disk_and_is_never_replaced_by_an_empty_one() {
    let [small, large] = [1, 4].map(|gib| Mount::new("ext4", gib));
    let old = Home::empty_at(&small.path().join("home"));
    assert!(old.storage_bytes("free") < 1 << 30);
    fs::write(old.path().join("cache/file"), "kept").unwrap();
    old.airlock("shutdown").ok();
    let home = Home::empty_at(&large.path().join("home"));
    Cmd::new("cp").words("-aT").arg(old.path()).arg(home.path()).ok();

    let [image, aside] = ["store.img", "aside"].map(|name| home.path().join(name));
    fs::rename(&image, &aside).unwrap();
    for words in ["ls", "storage init"] {
        home.airlock(words).fails(125, "store.img is missing");
    }
    fs::rename(aside, image).unwrap();
    assert!(home.storage_bytes("free") > 3 << 30);
    assert_eq!(fs::read_to_string(home.path().join("cache/file")).unwrap(), "kept");
}

/// Each command starts in a new mount namespace, where nothing is mounted, as after a reboot.
fn a_user_needs_sudo_only_once() {
    let host = Folder::with("cp -a /etc . && mkdir lib run && : >etc/fstab");
    let sudoers = host.join("etc/sudoers");
    let allow = |rule: &str| {
        fs::write(&sudoers, format!("Defaults !fqdn, !syslog\n{rule}\n")).unwrap();
        fs::set_permissions(&sudoers, fs::Permissions::from_mode(0o440)).unwrap();
    };
    let bind = |name: &str, over: &str| format!("mount -n --bind {:?} {over}\n", host.join(name));
    let home =
        Home::unprivileged_on(&[bind("etc", "/etc"), bind("lib", "/var/lib"), bind("run", "/run")].concat())
            .with_images();
    let sandbox = Sandbox::create_in(&home, "");
    sandbox.sh("echo kept >/dev/shm/file");
    if kind(&home) == "reflinks" {
        return drop(home.airlock("storage init").fails(0, "needs no store"));
    }

    allow("nobody ALL=(ALL) NOPASSWD: /bin/false");
    home.airlock("storage init").fails(125, "needs root once");
    assert_eq!([kind(&home), sandbox.state()], ["copies", "running"]);
    allow("nobody ALL=(ALL) NOPASSWD: ALL");
    home.airlock("storage init").ok();
    allow("");
    home.airlock("shutdown").ok();
    let [child] = sandbox.fork();
    assert_eq!([kind(&home), child.sh("cat /dev/shm/file")], ["store", "kept"]);
}
