//! Real work: a project goes in, pip installs a package, the project's tests run, and four copies of the machine run
//! them again. The peer is microsandbox on Firecracker, and otherwise a bare VM with OpenSSH and QEMU's own network.

use std::fs;
use std::time::Duration;

use airlock_tests::network::Network;
use airlock_tests::{Cmd, Folder, Sandbox, on_firecracker, on_path, work_folder};

use crate::microsandbox::{IMAGE, Microsandbox};
use crate::peer_guest::PeerGuest;
use crate::report::{at_most, skipped, timed, times};

const ROUNDS: usize = 3;
const FORKS: usize = 4;
const STEPS: [&str; 4] =
    ["a machine with the project", "pip install", "the tests", "four forks, each with the tests"];
const PROJECT: &str = r#"
    export GIT_CONFIG_GLOBAL=/dev/null; mkdir -p app/names app/tests; cd app
    for number in $(seq 200); do
        printf 'import idna\n\n\ndef encode(name):\n    return idna.encode(f"{name}.%s.example")\n' $number >names/zone$number.py
    done
    cat >tests/test_names.py <<'END'
import importlib, unittest

class Names(unittest.TestCase):
    def test_every_zone(self):
        for number in range(1, 201):
            encoded = importlib.import_module(f"names.zone{number}").encode("b\u00fccher")
            self.assertEqual(encoded.decode(), f"xn--bcher-kva.{number}.example")
END
    git init -q; git add .; git -c user.name=a -c user.email=a@example.com commit -qm first; git gc -q"#;
const INSTALL: &str = "curl -fsS -o /pip.whl $INDEX/pip.whl && python3 /pip.whl/pip install --quiet --no-index \
    --disable-pip-version-check --trusted-host $HOST --find-links $INDEX/ --target /packages idna";
const TEST: &str = "cd /work && PYTHONPATH=/packages python3 -m unittest -q tests.test_names";

/// Serves pip and the package, from the wheels that `scripts/bench` has downloaded.
fn publish(net: &Network) -> Option<()> {
    let wheel = |name: &str| {
        let mut wheels = fs::read_dir(work_folder().join("bench-wheels")).ok()?.flatten();
        wheels.find(|wheel| wheel.file_name().to_string_lossy().starts_with(name))
    };
    let served = net.web.folder.join("wheels");
    fs::create_dir(&served).unwrap();
    fs::copy(wheel("pip-")?.path(), served.join("pip.whl")).unwrap();
    let package = wheel("idna-")?;
    let name = package.file_name().into_string().unwrap();
    fs::copy(package.path(), served.join(&name)).unwrap();
    fs::write(served.join("index.html"), format!("<a href='{name}'>{name}</a>")).ok()
}

fn install_from(net: &Network, host: &str) -> String {
    net.fill(&INSTALL.replace("$INDEX", "http://$HOST:$PLAIN/files/wheels").replace("$HOST", host))
}

fn at_once<T: Sync>(machines: &[T], work: impl Fn(&T) + Sync) {
    std::thread::scope(|scope| machines.iter().for_each(|machine| drop(scope.spawn(|| work(machine)))));
}

fn in_a_sandbox(net: &Network, project: &Folder) -> [Duration; 4] {
    let create = net.home.airlock(&net.fill("create --workspace app --allow api.test:$PLAIN"));
    let (sent, id) = timed(|| project.inside(create).ok());
    let sandbox = Sandbox { home: net.home.clone(), id };
    let installed = timed(|| sandbox.sh(&install_from(net, "api.test"))).0;
    let tested = timed(|| sandbox.sh(TEST)).0;
    let (forked, _children) = timed(|| {
        let children = sandbox.fork::<FORKS>();
        at_once(&children, |child| drop(child.sh(TEST)));
        children
    });
    [sent, installed, tested, forked]
}

/// The peer starts from a snapshot too, in which sshd is up.
fn in_the_bare_vm(net: &Network, project: &Folder, booted: &PeerGuest) -> [Duration; 4] {
    let (sent, peer) = timed(|| {
        let peer = booted.restore();
        let archive = project.inside(Cmd::new("tar").words("-C app -c .")).run().stdout;
        peer.over_ssh("mkdir /work && tar -C /work -x && sync").input(archive).ok();
        peer
    });
    let installed = timed(|| peer.over_ssh(&install_from(net, "10.0.2.2")).ok()).0;
    let tested = timed(|| peer.over_ssh(TEST).ok()).0;
    let (forked, _children) = timed(|| {
        peer.save();
        let children = std::sync::Mutex::new(Vec::new());
        at_once(&[(); FORKS], |()| {
            let child = peer.restore();
            child.over_ssh(TEST).ok();
            children.lock().unwrap().push(child);
        });
        children
    });
    [sent, installed, tested, forked]
}

fn in_microsandbox(net: &Network, project: &Folder, peer: &Microsandbox) -> [Duration; 4] {
    let create = "create -n source -m 512M -c 1 --pull never --net-rule allow@host --copy app:/work";
    let sent = timed(|| project.inside(peer.command(create).arg(IMAGE)).ok()).0;
    let sh =
        |name: &str, script: &str| drop(peer.command("exec").arg(name).words("-- sh -c").arg(script).ok());
    let installed = timed(|| sh("source", &install_from(net, "host.microsandbox.internal"))).0;
    let tested = timed(|| sh("source", TEST)).0;
    let children: [String; FORKS] = std::array::from_fn(|at| format!("child{at}"));
    let names = children.join(" ");
    let (forked, ()) = timed(|| {
        // Without the flag, it refuses to fork a sandbox that has a network.
        peer.command("fork source --dangerously-inherit-resources --names").words(&names).ok();
        at_once(&children, |child| sh(child, TEST));
    });
    peer.command("rm -f source").words(&names).ok();
    [sent, installed, tested, forked]
}

fn compare(net: &Network, project: &Folder, peer: &str, in_the_peer: impl Fn() -> [Duration; 4]) {
    let rounds = [(); ROUNDS].map(|()| [in_a_sandbox(net, project), in_the_peer()]);
    for (at, step) in STEPS.into_iter().enumerate() {
        let ours = times(step, rounds.map(|round| round[0][at]));
        let theirs = times(&format!("  in {peer}"), rounds.map(|round| round[1][at]));
        at_most(&format!("{step}, to the peer"), ours / theirs, 1.0);
    }
}

pub fn bench() {
    let net = Network::start();
    if publish(&net).is_none() {
        return skipped("the project", "it needs the wheels that scripts/bench downloads");
    }
    let project = Folder::with(PROJECT);
    if let Some(peer) = Microsandbox::find() {
        peer.load_base(&net.home);
        compare(&net, &project, "microsandbox", || in_microsandbox(&net, &project, &peer));
    } else if !on_firecracker() && on_path("ssh").is_some() {
        let booted = PeerGuest::boot(&net.home);
        booted.save();
        compare(&net, &project, "the bare VM", || in_the_bare_vm(&net, &project, &booted));
    } else {
        skipped("the project", "its peer needs microsandbox, or QEMU and ssh");
    }
}
