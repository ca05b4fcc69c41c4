//! Templates whose sandboxes begin with their processes running.

use airlock_tests::{Folder, Home, Sandbox};

use super::dockerfiles::build;
use super::{VM_STARTED, logged};
use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![test!(sandboxes_of_a_warm_template_begin_with_its_server_up)]
}

/// Answers with a number that it drew when it started, a fresh one, and where it runs.
const SERVER: &str = r#"FROM base
COPY <<'EOF' /srv/server.py
import os, socket
drawn, listener = os.urandom(8).hex(), socket.create_server(("127.0.0.1", 8000))
while peer := listener.accept()[0]:
    with peer:
        where = f"{socket.gethostname()} {os.getuid()} {os.environ['A']}"
        peer.sendall(f"{drawn} {os.urandom(8).hex()} {where}".encode())
EOF
ENV A=1
USER user
WORKDIR /srv
"#;
const ASK: &str = "bash -c 'cat </dev/tcp/127.0.0.1/8000'";

fn sandboxes_of_a_warm_template_begin_with_its_server_up() {
    let home = Home::fresh();
    let context = Folder::with("");
    let warm = |start: &str| {
        build(&home, &context, SERVER).words("--memory 384M --ready").arg(ASK).arg("--start").arg(start)
    };
    warm("sleep 1; exec python3 server.py").ok();
    warm("echo broken; exit 4").fails(125, "--start exited with code 4\nits last output was:\n  broken");
    home.airlock("gc").ok();

    let sandboxes = [(); 2].map(|()| Sandbox::create_in(&home, "--template app"));
    let answers = sandboxes.each_ref().map(|sandbox| sandbox.sh(ASK));
    let [one, other] = answers.each_ref().map(|answer| answer.split(' ').collect::<Vec<_>>());
    assert!(one[0] == other[0] && one[1] != other[1], "{answers:?}");
    assert_eq!((&one[2..], other[2]), (&[&*sandboxes[0].id, "1000", "1"][..], &*sandboxes[1].id));
    assert_eq!(sandboxes[0].inspect()["memory_bytes"], 384 << 20);
    assert_eq!(sandboxes[0].airlock("ps --json").json().as_array().unwrap().len(), 1);
    assert_eq!(logged(&home, VM_STARTED), 2);
}
