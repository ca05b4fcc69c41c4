"""A home that the released binary made, after `airlock restart` with the new one.

Most tests run twice: from the new CLI, and from the released CLI against the new supervisor. All run again
in a home that `airlock storage init` has then moved.
"""

import contextlib
import http.server
import json
import os
import ssl
import subprocess
import types
from pathlib import Path

import pytest

import released
from harness import BINARY, DEADLINE, Certificate, Server, eventually, serving
from released import install

CLIS = ["new", "released"]
SECRET = "the-value-of-the-secret"
# It counts in a shell variable, so only a process that never restarted prints an unbroken sequence.
COUNTER = "n=0; while :; do n=$((n + 1)); echo $n; echo $n >>/dev/shm/counted; sleep 1; done"
DOCKERFILE = "FROM base\nENV GREETING=hello\nRUN echo built >/built\n"
# For each listing, these fields must keep their values. The others must only still be there.
LISTINGS = {
    "ls": ["id", "name", "state", "labels", "secrets"],
    "snapshot ls": ["id", "name"],
    "template ls": ["name"],
    "secret ls": ["name", "hosts"],
    "key ls": ["id", "owner"],
}


def programs(home):
    """Maps the pid of the supervisor, and of each VMM, to its binary."""
    found = {}
    for pid in home.processes():
        with contextlib.suppress(OSError):
            found[pid] = Path(f"/proc/{pid}/exe").readlink()
    return found


def supervisor(home):
    """The supervisor's pid and binary."""
    [found] = [(pid, path) for pid, path in programs(home).items() if path in {BINARY, released.binary()}]
    return found


def listings(home):
    return {command: json.loads(home.airlock(*command.split(), "--json")) for command in LISTINGS}


def sh(home, sandbox, script):
    return home.airlock("exec", sandbox, "--", "sh", "-ec", script)


def refusal(home, *command):
    options = {"env": os.environ | home.env, "capture_output": True, "text": True}
    return subprocess.run(["airlock", *command], **options).stderr


def start_counting(home, name, *flags):
    """Creates a sandbox with a file on its disk and a counting process, and returns the process's id."""
    home.airlock("create", "--name", name, *flags)
    sh(home, name, f"echo {name} >/root/origin; touch /dev/shm/counted")
    process = home.airlock("exec", "--detach", name, "--", "sh", "-c", COUNTER)
    eventually("the first count", lambda: sh(home, name, "cat /dev/shm/counted"))
    return process


def assert_unbroken(text):
    numbers = [int(line) for line in text.split()]
    assert numbers == list(range(1, len(numbers) + 1))
    assert numbers


def assert_still_counting(home, sandbox, origin):
    """The sandbox has the disk, the memory and the process that `start_counting` gave to `origin`."""
    assert sh(home, sandbox, "cat /root/origin") == origin
    counted = sh(home, sandbox, "cat /dev/shm/counted")
    eventually("another count", lambda: sh(home, sandbox, "cat /dev/shm/counted") != counted)
    assert_unbroken(sh(home, sandbox, "cat /dev/shm/counted"))


@contextlib.contextmanager
def temporary(home, *command):
    """Gives the sandbox that the command makes, and then removes it."""
    sandbox = home.airlock(*command)
    yield sandbox
    home.airlock("rm", sandbox)


def envd_headers(sandbox):
    return {"E2b-Sandbox-Id": sandbox["sandboxID"], "X-Access-Token": sandbox["envdAccessToken"]}


def create_with_file(server, text):
    """Creates a sandbox through the HTTP API, and writes `text` to its file /tmp/note."""
    sandbox = server.api("POST", "/sandboxes", {"templateID": "base", "timeout": 6 * DEADLINE}).json()
    headers = envd_headers(sandbox) | {"Content-Type": "application/octet-stream"}
    assert server.request("POST", "/files?path=/tmp/note", headers, text).status == 200
    return sandbox


def read_file(server, sandbox):
    return server.request("GET", "/files?path=/tmp/note", envd_headers(sandbox)).body.decode()


@pytest.fixture(scope="module", params=["plain", "store"])
def storage(request):
    if request.param == "store" and os.geteuid() != 0:
        pytest.skip("needs root")
    return request.param


@pytest.fixture(scope="module")
def released_binary():
    binary = released.binary()
    assert binary != BINARY, "the released binary and the new one must be two files"
    return binary


@pytest.fixture(scope="module")
def upstream(released_binary, home):
    """An HTTPS server on loopback, known to sandboxes as api.test. It records each Authorization header."""
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["Authorization"])
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    certificate = Certificate.issue(home.path, ["api.test"])
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate.chain, certificate.key)
    listener = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    listener.socket = tls.wrap_socket(listener.socket, server_side=True)
    home.configure(f'ca_files = ["{certificate.authority}"]\nhosts = {{ "api.test" = "127.0.0.1" }}')
    with serving(listener) as port:
        yield types.SimpleNamespace(seen=seen, host=f"api.test:{port}")


@pytest.fixture(scope="module")
def old(released_binary, storage, home, upstream):
    """Fills the home with the released binary, restarts with the new one, and describes what was made."""
    install(home, released_binary)
    old = types.SimpleNamespace(export=home.path / "export")
    home.airlock("secret", "set", "TOKEN", "--host", upstream.host, stdin=SECRET)
    old.process = start_counting(home, "running", "--secret", "TOKEN", "--label", "made=before")
    home.airlock("checkpoint", "--name", "saved", "running")
    home.airlock("snapshot", "export", "saved", old.export)
    sh(home, "running", "touch /root/after-the-checkpoint")
    for cli in CLIS:
        start_counting(home, f"paused-{cli}")
        home.airlock("pause", f"paused-{cli}")

    context = home.path / "context"
    context.mkdir()
    (context / "Dockerfile").write_text(DOCKERFILE)
    home.airlock("template", "build", "custom", context)
    with Server(home) as old.server:
        old.served_sandbox = create_with_file(old.server, "written before")

    old.listings = listings(home)
    old.supervisor = supervisor(home)
    old.programs = programs(home)
    install(home, BINARY)
    old.refusals = [
        refusal(home, "create", "--idle-pause", "1h", "--idle-cpu", "5"),
        refusal(home, "fork", "--cold", "--memory", "1G", "saved"),
        refusal(home, "template", "build", "--init", "with-init", context),
    ]
    home.airlock("restart")
    old.listings_after_restart = listings(home)
    old.programs_after_restart = programs(home)
    if storage == "store":
        home.airlock("storage", "init")
        assert json.loads(home.airlock("storage", "status", "--json"))["kind"] != "copies"
    return old


@pytest.fixture(params=CLIS)
def cli(request, released_binary, home, old):
    """Names the CLI that `home.airlock` runs during the test. The supervisor is always the new one."""
    before = supervisor(home)
    assert before[1] == BINARY
    install(home, BINARY if request.param == "new" else released_binary)
    yield request.param
    install(home, BINARY)
    assert supervisor(home) == before


def test_the_restart_replaces_the_supervisor_and_keeps_the_vms(released_binary, home, old):
    assert (old.supervisor[1], supervisor(home)[1]) == (released_binary, BINARY)
    running = [sandbox for sandbox in old.listings["ls"] if sandbox["state"] == "running"]
    survivors = old.programs.keys() & old.programs_after_restart.keys()
    assert old.supervisor[0] not in survivors
    assert len(survivors) >= len(running) == 2


@pytest.mark.parametrize("command", LISTINGS)
def test_everything_is_still_listed(old, command):
    assert old.listings[command]
    rows = {
        tuple(str(row[name]) for name in LISTINGS[command]): row
        for row in old.listings_after_restart[command]
    }
    for row in old.listings[command]:
        after = rows[tuple(str(row[name]) for name in LISTINGS[command])]
        assert sorted(row.keys() - after.keys()) == []


def test_the_running_sandbox_goes_on(home, old, cli):
    assert_still_counting(home, "running", "running")
    assert_unbroken(home.airlock("logs", "running", old.process))

    sent = home.path / f"sent-{cli}"
    sent.write_text(cli)
    home.airlock("cp", sent, "running:/root/sent")
    sh(home, "running", "cat /root/origin >>/root/sent")
    home.airlock("cp", "running:/root/sent", sent)
    assert sent.read_text() == f"{cli}running\n"


def test_the_running_sandbox_forks(home, cli):
    with temporary(home, "fork", "running") as child:
        assert_still_counting(home, child, "running")


def test_the_paused_sandbox_resumes_and_pauses_again(home, cli):
    name = f"paused-{cli}"
    for _ in range(2):
        home.airlock("resume", name)
        assert_still_counting(home, name, name)
        assert sh(home, name, "grep -cw svm /proc/cpuinfo") == "1"
        home.airlock("pause", name)
    if cli == "new":
        assert json.loads(home.airlock("inspect", "--json", name))["nested_virtualization"]


def test_the_checkpoint_forks_and_rolls_back(home, cli):
    with temporary(home, "fork", "saved") as child:
        assert_still_counting(home, child, "running")
        assert sh(home, child, "ls /root; echo changed >/root/origin") == "origin"
        home.airlock("rollback", child, "saved")
        assert_still_counting(home, child, "running")


def test_the_checkpoint_is_verified_by_its_sizes(home, old):
    verified = home.run("snapshot", "verify", "saved")
    assert (verified.returncode, "only its sizes" in verified.stderr) == (0, True)
    checkpoint = home.airlock("checkpoint", "running")
    verified = home.run("snapshot", "verify", checkpoint)
    assert (verified.returncode, verified.stderr) == (0, "")


def test_the_export_imports_with_its_memory(home, old, cli):
    checkpoint = home.airlock("snapshot", "import", "--trust", old.export)
    with temporary(home, "fork", checkpoint) as child:
        assert_still_counting(home, child, "running")


def test_the_export_imports_without_its_memory(home, old, cli):
    checkpoint = home.airlock("snapshot", "import", old.export)
    with temporary(home, "fork", checkpoint) as child:
        assert sh(home, child, "cat /root/origin; ls /dev/shm") == "running"


def test_the_template_runs(home, cli):
    script = "echo $GREETING $(cat /built)"
    assert home.airlock("run", "--template", "custom", "--", "sh", "-c", script) == "hello built"


def test_the_secret_reaches_its_host_from_old_and_new_sandboxes(home, upstream, cli):
    # The old guest trusts only the gateway's old certificate authority, so that must have been kept too.
    script = f'curl -fsS -H "Authorization: Bearer $TOKEN" https://{upstream.host}/; echo $TOKEN'
    with temporary(home, "create", "--secret", "TOKEN") as created:
        for sandbox in ["running", created]:
            upstream.seen.clear()
            assert SECRET not in sh(home, sandbox, script)
            assert upstream.seen == [f"Bearer {SECRET}"]


def test_the_old_base_can_be_built_upon(home, old):
    context = home.path / "later"
    context.mkdir()
    (context / "Dockerfile").write_text("FROM base\nENV GREETING=later\n")
    home.airlock("template", "build", "later", context)
    script = "ip link add br0 type bridge && echo $GREETING"
    assert home.airlock("run", "--template", "later", "--", "sh", "-c", script) == "later"


def test_the_released_supervisor_refused_the_flags_that_it_would_ignore(old):
    assert ["airlock restart" in text for text in old.refusals] == [True] * 3, old.refusals


def test_a_cold_boot_brings_the_current_agent(home, old):
    with temporary(home, "fork", "saved") as sandbox:
        assert "can't grow" in refusal(home, "resize", "--cold", "--disk", "9G", sandbox)
        assert_still_counting(home, sandbox, "running")
        assert "resize --cold" in refusal(home, "exec", "-d", "--restart", sandbox, "true")
        home.airlock("resize", "--cold", "--memory", "640M", sandbox)
        home.airlock("exec", "-d", "--restart", sandbox, "sleep", "3600")
        assert "can't grow" in refusal(home, "resize", "--disk", "9G", sandbox)
        assert sh(home, sandbox, "cat /root/origin") == "running"


def test_the_key_and_its_sandbox_work_through_serve(old, cli):
    old.server.port = 0
    old.server.start()
    with old.server as server:
        assert server.api("GET", "/sandboxes", key="not-a-key").status == 401
        # This route lists paused sandboxes too, and `storage init` pauses all.
        listed = [row["sandboxID"] for row in server.api("GET", "/v2/sandboxes").json()]
        assert listed == [old.served_sandbox["sandboxID"]]
        assert read_file(server, old.served_sandbox) == "written before"

        created = create_with_file(server, "written after")
        assert read_file(server, created) == "written after"
        assert server.api("DELETE", f"/sandboxes/{created['sandboxID']}").status == 204
