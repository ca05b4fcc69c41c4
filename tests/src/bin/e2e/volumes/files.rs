//! What programs can do on a volume.

use std::fs;
use std::os::unix::fs::MetadataExt;

use airlock_tests::{Folder, Sandbox, noise, work_folder};

use super::{volume_folder, with_volume};
use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    let has_wheels = work_folder().join("wheels").exists();
    vec![
        test!(posix_calls_and_sqlite_work),
        test!(git_programs_permissions_and_cp_work),
        test!(pip_keeps_its_cache_there)
            .slow()
            .skip_if(!has_wheels, "needs the wheels that scripts/test downloads"),
    ]
}

fn posix_calls_and_sqlite_work() {
    let sandbox = with_volume("");
    sandbox.python("-w /data", include_str!("posix.py")).ok();
    let on_the_host = |name| volume_folder(&sandbox.home).join("files").join(name).metadata().unwrap().mode();
    assert_eq!(["twin", "fifo"].map(on_the_host), [0o100_600; 2]);
}

fn git_programs_permissions_and_cp_work() {
    let sandbox = with_volume("");
    let git = "set -e; git config --global user.name a; git config --global user.email a@example.com
        git init -q one; cd one; seq 9999 >file; git add .; git commit -qm first; git gc -q
        git clone -q . ../two; cd ../two; git fsck --strict; git status --short; tail -1 file";
    assert_eq!(sandbox.exec("-u user -w /data", git).ok(), "9999");
    assert_eq!(sandbox.sh("cp /bin/echo /data/echo; chmod 700 /data/echo; /data/echo runs"), "runs");
    sandbox.exec("-u user", "cat /data/echo").fails(1, "Permission denied");

    let folder = Folder::with("");
    let data = noise(1, 9 << 20);
    fs::write(folder.join("in"), &data).unwrap();
    folder.inside(sandbox.cp("in @/data/copy")).ok();
    folder.inside(sandbox.cp("@/data/copy out")).ok();
    assert!(fs::read(folder.join("out")).unwrap() == data);
    assert!(!sandbox.airlock("diff").ok().contains("/data/"));
}

/// pip caches only what comes with headers that allow it, and by plain HTTP only from a trusted host.
fn pip_keeps_its_cache_there() {
    let first = with_volume("");
    let second = Sandbox::create_in(&first.home, "-v data:/data");
    let index = "
import http.server, os
class Handler(http.server.SimpleHTTPRequestHandler):
    def end_headers(self):
        self.send_header('Cache-Control', 'max-age=86400')
        super().end_headers()
os.chdir('/wheels')
http.server.HTTPServer(('127.0.0.1', 8000), Handler).serve_forever()";
    let outputs = [first, second].map(|sandbox| {
        sandbox.home.airlock("cp").arg(work_folder().join("wheels")).arg(format!("{}:/wheels", sandbox.id)).ok();
        sandbox.python("-d", index).ok();
        sandbox.until("curl -s localhost:8000");
        sandbox.sh("pip download --cache-dir /data/pip --no-index --trusted-host localhost -f http://localhost:8000 idna")
    });
    assert_eq!(
        outputs.each_ref().map(|output| output.contains("Using cached")),
        [false, true],
        "{outputs:?}"
    );
}
