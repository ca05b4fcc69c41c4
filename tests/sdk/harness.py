"""A home, a server and plain HTTP, for the tests. It needs only the standard library."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

ROOT = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
BUILT = TARGET / os.environ.get("AIRLOCK_PROFILE", "release")
BINARY = Path(os.environ.get("AIRLOCK_TEST_BINARY", BUILT / "airlock")).resolve()
WORK = BUILT / "sdk-work"
IMAGE_CACHES = [BUILT / "e2e-work/images", WORK / "images"]
# Only a hang takes this long.
DEADLINE = 600


def eventually(what, holds):
    """Waits until `holds()` gives something true, and returns that."""
    end = time.monotonic() + DEADLINE / 4
    while not (result := holds()):
        assert time.monotonic() < end, f"never happened: {what}"
        time.sleep(0.1)
    return result


def sh(sandbox, command, **options):
    """The command's stdout. It must succeed."""
    return sandbox.commands.run(command, timeout=DEADLINE, **options).stdout.strip()


def listen(sandbox, port):
    """Starts guest_server.py in the sandbox, and returns the port's host name."""
    sandbox.files.write("server.py", Path(__file__).with_name("guest_server.py").read_text())
    command = sandbox.commands.run(f"python server.py {port} 2>/dev/null", background=True, timeout=0)
    assert next(iter(command))[0].startswith("ready")
    command.disconnect()
    return sandbox.get_host(port)


@contextlib.contextmanager
def configured(home, lines):
    """Adds lines to config.toml for a while."""
    config = home.state / "config.toml"
    before = config.read_text()
    config.write_text(f"{before}\n{lines}\n")
    try:
        yield
    finally:
        config.write_text(before)


def check_output(*command, **options):
    """The stdout of a program on the host. It must succeed."""
    ran = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, check=False, **options)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout.strip()


def link_images(source, destination):
    """Only those that have a recipe, which are the slow ones to make."""
    for image in (recipe.parent for recipe in source.glob("*/recipe")):
        if not (destination / image.name).exists():
            shutil.copytree(image, destination / image.name, copy_function=os.link)


class Home:
    """An AIRLOCK_HOME whose sandboxes can resolve no name but those that a test pins."""

    def __init__(self, path):
        self.path = path
        (path / "bin").mkdir()
        (path / "bin/airlock").symlink_to(BINARY)
        self.state = path / "home"
        self.state.mkdir(mode=0o700)
        self.env = {
            "AIRLOCK_HOME": str(self.state),
            "AIRLOCK_BACKEND": os.environ.get("AIRLOCK_BACKEND", "qemu"),
            "PATH": f"{path / 'bin'}:{os.environ['PATH']}",
        }
        for cache in IMAGE_CACHES:
            link_images(cache, self.state / "images")
        self.silent_dns = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self.silent_dns.bind(("127.0.0.1", 0))
        self.configure("")

    def configure(self, egress):
        """Writes config.toml, with these lines under [egress]."""
        port = self.silent_dns.getsockname()[1]
        (self.state / "config.toml").write_text(f'[egress]\ndns = ["127.0.0.1:{port}"]\n{egress}')

    def run(self, *args, stdin=""):
        env = os.environ | self.env
        return subprocess.run(
            ["airlock", *args],
            env=env,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=DEADLINE,
            check=False,
        )

    def airlock(self, *args, stdin=""):
        """The command's stdout. It must succeed."""
        return check_output("airlock", *args, env=os.environ | self.env, input=stdin)

    def start(self, *args):
        """The command's process, whose stdout is a pipe."""
        return subprocess.Popen(
            ["airlock", *args], env=os.environ | self.env, stdout=subprocess.PIPE, text=True
        )

    def processes(self):
        """The supervisor and the VMMs: each writes its output to a file in the home."""
        found = []
        for output in Path("/proc").glob("[0-9]*/fd/[12]"):
            with contextlib.suppress(OSError):
                if output.readlink().is_relative_to(self.state):
                    found.append(int(output.parts[2]))
        return found

    def close(self):
        try:
            for sandbox in self.airlock("ls", "-q").split():
                self.run("rm", sandbox)
        finally:
            self.airlock("shutdown")
            self.silent_dns.close()
        link_images(self.state / "images", IMAGE_CACHES[-1])
        eventually("the end of the supervisor and every VM", lambda: not self.processes())
        assert [*self.state.glob("vms/*"), *self.state.glob("sandboxes/*")] == []


@contextlib.contextmanager
def temporary_home(egress=""):
    """A new home, with these lines under [egress]."""
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        home = Home(Path(folder))
        try:
            # Images are kept from run to run by hard links, which can't leave a block store.
            home.configure(f"{egress}[storage]\nauto_init = false")
            yield home
        finally:
            home.close()


@dataclass
class Certificate:
    authority: Path
    chain: Path
    key: Path

    @classmethod
    def issue(cls, folder, names):
        new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        for arguments in [
            "-subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
            "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key"
            " -addext basicConstraints=CA:FALSE"
            f" -addext subjectAltName={','.join(f'DNS:{name}' for name in names)}",
        ]:
            check_output(*new.split(), *arguments.split(), cwd=folder)
        return cls(folder / "ca.pem", folder / "server.pem", folder / "server.key")


@contextlib.contextmanager
def serving(server):
    """Runs a `socketserver` server in the background, and gives its port."""
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server:
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)


class Server:
    """`airlock serve` on a free port. `exports` holds the variables that it printed."""

    def __init__(self, home, *flags, address="127.0.0.1"):
        self.home, self.flags, self.address, self.port = home, flags, address, 0
        self.key = home.airlock("key", "create")
        self.start()

    def start(self):
        """After a `stop`, it takes the same port again."""
        self.process = self.home.start("serve", "--listen", f"{self.address}:{self.port}", *self.flags)
        self.exports = {}
        while "E2B_DOMAIN" not in self.exports:
            line = self.process.stdout.readline()
            assert line.startswith("export "), f"airlock serve printed {line!r}"
            name, value = line.removeprefix("export ").strip().split("=", 1)
            self.exports[name] = value
        self.domain = self.exports["E2B_DOMAIN"]
        self.port = int(self.domain.rpartition(":")[2])

    def stop(self):
        self.process.terminate()
        self.process.communicate(timeout=DEADLINE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def request(self, method, target, headers=None, body=None):
        """Sends only the given headers. `target` is a path or a URL, whose host is ignored."""
        headers = dict(headers or {})
        if isinstance(body, dict):
            body = json.dumps(body)
            headers.setdefault("Content-Type", "application/json")
        path = urlsplit(target)._replace(scheme="", netloc="").geturl()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=DEADLINE)) as link:
            link.request(method, path, body, headers)
            reply = link.getresponse()
            return Reply(reply.status, reply.headers, reply.read())

    def api(self, method, path, body=None, key=None):
        """A request to the control plane."""
        return self.request(method, path, {"X-API-Key": key or self.key}, body)
