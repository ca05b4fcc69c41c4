//! Runs microsandbox, which needs KVM too, and compares the time from the command line to a sandbox's first output.

use std::path::PathBuf;

use airlock_tests::{Cmd, Folder, Home, on_firecracker, on_path, work_folder};
use tempfile::TempDir;

use crate::report::{at_least, skipped, timed, times};

const ROUNDS: usize = 5;
/// Its agent looks the user up.
const ROOT: &str = "
    mkdir -p root/bin root/etc root/root
    echo root:x:0:0::/root:/bin/sh >root/etc/passwd; echo root:x:0: >root/etc/group";

pub const IMAGE: &str = "localhost/base:1";
const PACK_ROOT: &str = "run -- tar -C / -c --exclude=usr/share/doc --exclude=usr/share/locale --exclude=usr/lib/modules \
    --exclude=usr/lib/git-core usr etc bin lib lib64 sbin";
const PACK_IMAGE: &str = r#"
    layer=$(sha256sum <root.tar | cut -c-64)
    echo '{"architecture":"amd64","os":"linux","config":{},"rootfs":{"type":"layers","diff_ids":["sha256:'$layer'"]}}' >config.json
    echo '[{"Config":"config.json","RepoTags":["'$0'"],"Layers":["root.tar"]}]' >manifest.json
    tar -cf image.tar manifest.json config.json root.tar"#;

pub struct Microsandbox {
    program: PathBuf,
    state: TempDir,
}

impl Microsandbox {
    pub fn find() -> Option<Self> {
        let program = work_folder().join("microsandbox/bin/msb");
        (on_firecracker() && program.exists()).then(|| Self { program, state: tempfile::tempdir().unwrap() })
    }

    pub fn command(&self, words: &str) -> Cmd {
        Cmd::new(&self.program).words(words).env("MSB_HOME", self.state.path()).within_minutes(20)
    }

    /// Makes [`IMAGE`] of the programs in the home's `base`.
    pub fn load_base(&self, home: &Home) {
        let folder = Folder::with("");
        let root = home.airlock(PACK_ROOT).within_minutes(20).run().stdout;
        std::fs::write(folder.join("root.tar"), root).unwrap();
        folder.inside(Cmd::new("sh").arg("-ec").arg(PACK_IMAGE).arg(IMAGE)).ok();
        folder.inside(self.command("load -i image.tar")).ok();
    }
}

/// The sandbox's removal is not counted.
fn to_first_output(command: Cmd) -> Result<std::time::Duration, String> {
    let (time, (line, running)) = timed(|| {
        let mut running = command.start();
        (running.line(), running)
    });
    let ran = running.finish();
    if line == "hi" { Ok(time) } else { Err(ran.stderr) }
}

pub fn bench() {
    let Some((busybox, peer)) = on_path("busybox").zip(Microsandbox::find()) else {
        return skipped("microsandbox", "it runs under `scripts/bench firecracker`");
    };
    let home = Home::fresh();
    let folder = Folder::with(ROOT);
    std::fs::copy(busybox, folder.join("root/bin/echo")).unwrap();
    let theirs = || {
        folder.inside(peer.command("run --no-stdin --no-net --memory 512M --cpus 1 ./root -- /bin/echo hi"))
    };
    let round = |_| Ok([to_first_output(home.airlock("run -- echo hi"))?, to_first_output(theirs())?]);
    match (0..=ROUNDS).map(round).collect::<Result<Vec<_>, String>>() {
        Ok(rounds) => {
            let ours =
                times("airlock run with no pool, to its output", rounds[1..].iter().map(|round| round[0]));
            let theirs = times("msb run, to its output", rounds[1..].iter().map(|round| round[1]));
            at_least("the speed of a run, to microsandbox's", theirs / ours, 5.0);
        }
        Err(reason) => skipped("microsandbox", &reason),
    }
}
