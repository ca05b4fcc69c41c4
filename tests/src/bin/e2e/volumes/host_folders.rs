//! `-v DIR:PATH`.

use airlock_tests::{Cmd, Folder, Home, Sandbox};

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(a_folder_is_live_and_its_links_lead_nowhere_on_the_host),
        test!(a_supervisor_that_is_not_root_serves_both_kinds).slow(),
    ]
}

fn a_folder_is_live_and_its_links_lead_nowhere_on_the_host() {
    let folder = Folder::with(
        "mkdir -p in/sub fixed; echo private >secret; ln -s $PWD/secret in/link; echo one >in/file",
    );
    let home = Home::fresh();
    let id = folder.inside(home.airlock("create -v ./in:/in -v ./fixed:/fixed:ro -v in/sub:/sub")).ok();
    let sandbox = Sandbox { home, id };
    assert_eq!(sandbox.sh("cat /in/file"), "one");
    folder.sh("echo two >in/file");
    assert_eq!(
        sandbox.sh("cat /in/file; cat /in/link /in/../secret; echo made >/in/new; chmod 6755 /in/new"),
        "two"
    );
    assert_eq!(folder.sh("cat in/new; stat -c %a in/new"), "made\n755");
    sandbox.exec("", "mknod /in/null c 1 3").fails(1, "not permitted");
    sandbox
        .exec("", "LIBMOUNT_FORCE_MOUNT2=always mount -i -o remount,rw /fixed && touch /fixed/new")
        .fails(1, "Read-only file system");

    // The guest swaps one mount's folder for a link, before that is opened again.
    sandbox.sh("rmdir /in/sub; ln -s .. /in/sub");
    sandbox.home.airlock("restart").ok();
    sandbox.exec("", "cat /sub/secret").fails(1, "symbolic links");
}

fn a_supervisor_that_is_not_root_serves_both_kinds() {
    let home = Home::unprivileged();
    let folder = tempfile::tempdir().unwrap();
    Cmd::new("chmod").arg("777").arg(folder.path()).ok();
    home.airlock("volume create data").ok();
    let sandbox = Sandbox::create_in(&home, &format!("-v data:/data -v {}:/host", folder.path().display()));
    for path in ["/data", "/host"] {
        let script =
            "set -e; exec 3>file; chmod 444 file; echo late >&3; chown 7:7 file; cat file; stat -c %a file";
        assert_eq!(sandbox.exec(&format!("-w {path}"), script).ok(), "late\n444");
    }
    assert_eq!(sandbox.sh("stat -c %u /data/file"), "7");
}
