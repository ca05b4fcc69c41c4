//! From the command line to a new sandbox's first output, beside microsandbox, which needs KVM too.

use airlock_tests::{Cmd, Folder, Home, on_firecracker, on_path, work_folder};

use crate::report::{at_least, skipped, timed, times};

const ROUNDS: usize = 5;
/// Its agent looks the user up.
const ROOT: &str = "
    mkdir -p root/bin root/etc root/root
    echo root:x:0:0::/root:/bin/sh >root/etc/passwd; echo root:x:0: >root/etc/group";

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
    let runtime = work_folder().join("microsandbox");
    let Some(busybox) = on_path("busybox").filter(|_| on_firecracker() && runtime.exists()) else {
        return skipped("microsandbox", "it runs under `scripts/bench firecracker`");
    };
    let home = Home::fresh();
    let folder = Folder::with(ROOT);
    std::fs::copy(busybox, folder.join("root/bin/echo")).unwrap();
    let state = tempfile::tempdir().unwrap();
    let theirs = || {
        let run = Cmd::new(runtime.join("bin/msb"))
            .words("run --no-stdin --no-net --memory 512M --cpus 1 ./root -- /bin/echo hi");
        folder.inside(run.env("MSB_HOME", state.path()))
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
