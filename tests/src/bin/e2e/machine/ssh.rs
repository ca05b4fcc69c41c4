//! The host's own OpenSSH clients, through the generated config.

use std::net::TcpListener;

use airlock_tests::{Cmd, Folder, Home, Sandbox, Terminal, eventually, noise, on_path};

use super::{busybox_sandbox, example, named, on_host};
use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    let tests = [
        test!(scp_sftp_rsync_and_git_work).short(),
        test!(commands_and_forwarded_ports_work_and_the_agent_stays_home),
        test!(a_shell_and_sftp_work_in_a_busybox_image).needs_busybox(),
    ];
    let lacks_tools = ["ssh", "rsync"].into_iter().any(|tool| on_path(tool).is_none());
    tests.map(|test| test.skip_if(lacks_tools, "needs ssh and rsync")).into()
}

/// OpenSSH ignores HOME, so each of its programs gets a wrapper that names the folder's config.
const CLIENT: &str = r#"
    mkdir bin .ssh
    for tool in ssh scp sftp; do
        printf '#!/bin/sh\nexec %s -F "$HOME/.ssh/config" "$@"\n' "$(command -v $tool)" >bin/$tool
    done
    chmod +x bin/*"#;

fn client(home: &Home) -> Folder {
    let folder = Folder::with(CLIENT);
    on_host(home, &folder, "airlock ssh-config >.ssh/config").ok();
    folder
}

const SFTP: &str = "mkdir /tmp/d
put -p big /tmp/d/a
rename /tmp/d/a /tmp/d/b
ln -s b /tmp/d/link
chmod 640 /tmp/d/b
ls -l /tmp/d
get /tmp/d/link back
";

fn scp_sftp_rsync_and_git_work() {
    let parent = Folder::with(r#"mkdir "it's 100%""#);
    let home = Home::fresh_in(&parent.join("it's 100%"));
    let folder = Folder::with(CLIENT);
    folder.sh(
        "echo noted >notes.txt && git init -q project && cd project && echo tracked >file && git add file
        git -c user.name=Tests -c user.email=tests@example.com commit -qm Start",
    );
    let sh = |script: &str| on_host(&home, &folder, script);
    assert!(sh(example("SSH")).ok().ends_with("\nLinux"));
    let sandbox = named(&home, "dev");
    assert_eq!(sandbox.sh("cat /tmp/notes.txt; stat -c %U /home/user/project/file"), "noted\nuser");
    assert_eq!(folder.sh("cat copy/file"), "tracked");

    std::fs::write(folder.join("big"), noise(1, 5 << 20)).unwrap();
    let listing = sh("touch -d @1000000000 big; sftp -b - dev.airlock && cmp big back").input(SFTP).ok();
    assert!(listing.contains("-rw-r-----") && listing.contains("lrwxrwxrwx"), "{listing}");
    assert_eq!(sandbox.sh("stat -c %Y /tmp/d/b; readlink /tmp/d/link"), "1000000000\nb");
    sh("scp -r project dev.airlock:/tmp/new && scp -r dev.airlock:/tmp/new again && diff -r project again")
        .ok();
    sh("scp notes.txt user@dev.airlock:/root/").fails(1, "Permission denied");
}

fn commands_and_forwarded_ports_work_and_the_agent_stays_home() {
    let sandbox = Sandbox::create("--idle-pause 3s");
    let folder = client(&sandbox.home);
    let sh = |script: &str| {
        on_host(&sandbox.home, &folder, &script.replace("HOST", &format!("{}.airlock", sandbox.id)))
    };
    eventually("an idle pause", || sandbox.state() == "paused");
    let ran = sh("ssh user@HOST 'tr a-z A-Z; id -un >&2; exit 3'").input("typed").fails(3, "user");
    assert_eq!(ran.text(), "TYPED");
    assert_eq!(sandbox.airlock("ssh").words("-- echo $BASH").ok(), "/bin/bash");
    sh("ssh nobody-here@HOST true").fails(255, "no user");
    sh("ssh missing.airlock true").fails(255, "no sandbox");
    sh("ssh -o ExitOnForwardFailure=yes -R 8000:localhost:1 HOST true")
        .fails(255, "remote port forwarding failed");
    assert_eq!(sh("ssh-agent ssh -A HOST 'echo ${SSH_AUTH_SOCK-none}'").ok(), "none");

    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut serving = sh(&format!(
        "exec ssh -L {port}:localhost:8000 HOST 'echo served >file; echo up; python3 -m http.server'"
    ))
    .start();
    assert_eq!(serving.line(), "up");
    let get =
        || Cmd::new("curl").words("-s --noproxy *").arg(format!("http://127.0.0.1:{port}/file")).run().text();
    eventually("the forwarded port", || get() == "served");
    sandbox.checkpoint("");
    assert_eq!(get(), "served");
    sh("ssh -W example.com:80 HOST").fails(255, "");
    drop(serving);
    sandbox.until("! pgrep -x python3");

    let mut unread = sh("exec ssh HOST 'sleep 2; echo up; exec sleep 9999' </dev/zero").start();
    assert_eq!(unread.line(), "up");
    drop(unread);
    sandbox.until("! pgrep -x sleep");
}

fn a_shell_and_sftp_work_in_a_busybox_image() {
    let sandbox = busybox_sandbox(&Home::fresh());
    let mut terminal = Terminal::start(sandbox.airlock("ssh"), 24, 80);
    terminal.shows("#");
    terminal.resize(30, 100);
    terminal.press("until busybox stty size | busybox grep 100; do sleep 1; done; echo $PATH\r");
    terminal.shows_line("30 100");
    terminal.shows_line("/opt/t:/bin");
    terminal.press("exit 7\r");
    assert_eq!(terminal.finish(), Some(7));

    let script = format!("scp {}.airlock:/etc/passwd . && cat passwd", sandbox.id);
    assert_eq!(on_host(&sandbox.home, &client(&sandbox.home), &script).ok(), sandbox.sh("cat /etc/passwd"));
}
