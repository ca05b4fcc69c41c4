"""One key takes all that its tiny quota allows, by every route, while another works."""

import concurrent.futures
import contextlib
import gzip
import http.client
import itertools
import json
import os
import re
import tempfile
import threading
from pathlib import Path
from urllib.parse import urlsplit

import e2b
import pytest
import yaml

from harness import DEADLINE, ROOT, WORK, Home, Server, check_output, eventually, sh
from images import layer

pytestmark = pytest.mark.newest

MIB = 1 << 20
SIZE = {"memoryMB": 256, "cpuCount": 1}
VOLUME_BYTES = 16 * MIB
BASE = {"fromTemplate": "base"}
QUOTAS = {
    "greedy": {
        "sandboxes": 4,
        "memory": 512 * MIB,
        "disk": 40_000 * MIB,
        "spares": 1,
        "snapshots": 2,
        "templates": 4,
        "secrets": 3,
        "storage": 900 * MIB,
    },
    "modest": {"sandboxes": 1, "memory": 512 * MIB, "disk": 10_000 * MIB, "spares": 1, "storage": 200 * MIB},
}
# These change what exists, in a record of bounded size.
IN_PLACE = {
    "POST /sandboxes/{id}/timeout",
    "POST /sandboxes/{id}/refreshes",
    "PUT /sandboxes/{id}/paused-retention",
    "PATCH /templates/{id}",
    "PATCH /v2/templates/{id}",
    "PATCH /volumecontent/{id}/path",
}
# What these make is in the guest, whose size bounds it.
IN_GUEST = {
    "POST /files",
    *(
        f"POST /process.Process/{call}"
        for call in [
            "Start",
            "Connect",
            "StreamInput",
            "List",
            "SendInput",
            "CloseStdin",
            "SendSignal",
            "Update",
        ]
    ),
    *(
        f"POST /filesystem.Filesystem/{call}"
        for call in ["Stat", "ListDir", "MakeDir", "Move", "Remove", "WatchDir"]
    ),
    *(
        f"POST /filesystem.Filesystem/{call}"
        for call in ["CreateWatcher", "GetWatcherEvents", "RemoveWatcher"]
    ),
}
WALKS = {}


def walks(*routes):
    """Registers a function that takes these routes to their limit, and then removes what it made."""
    return lambda walk: WALKS.setdefault(routes, walk)


def total(resource):
    return sum(quota[resource] for quota in QUOTAS.values())


def configure(home, **greedy):
    quotas = QUOTAS | {"greedy": QUOTAS["greedy"] | greedy}
    lines = ["[storage]", "auto_init = false", "[volumes]", f"size = {VOLUME_BYTES}"]
    for owner, quota in quotas.items():
        lines += [f"[quota.{owner}]", *(f"{name} = {amount}" for name, amount in quota.items())]
    home.configure("\n".join(lines) + home.registry.config)


def assert_refused(reply, resource, waiting_helps):
    message = reply.json()["message"]
    assert f"quota for {resource}" in message
    assert reply.headers["should-retry"] == str(waiting_helps).lower(), message
    assert ("retry-after" in reply.headers) == waiting_helps, message
    assert re.search("try again" if waiting_helps else "waiting won't help|ask for less", message)
    assert reply.status == (400 if "ask for less" in message else 429), message


def until_refused(request, resource, *, waiting_helps):
    """Calls `request` with 0, 1, 2 and so on. Returns the replies before the refusal."""
    replies = []
    while (reply := request(len(replies))).status < 300:
        replies.append(reply)
        assert len(replies) < 1000, f"the quota for {resource} refused nothing"
    assert_refused(reply, resource, waiting_helps)
    return replies


def archive(data):
    return gzip.compress(layer({"file": data}), 1)


class Key:
    def __init__(self, server, owner):
        self.server, self.home = server, server.home
        self.key = self.home.airlock("key", "create", "--owner", owner)

    def api(self, method, path, body=None):
        return self.server.api(method, path, body, self.key)

    def ok(self, method, path, body=None):
        reply = self.api(method, path, body)
        assert reply.status < 300, reply.body
        return reply.json() if reply.body else None

    def create(self, route="/sandboxes", **fields):
        return self.api("POST", route, {"timeout": 6 * DEADLINE, **SIZE, **fields})

    def sandbox(self, **fields):
        reply = self.create(**fields)
        assert reply.status == 201, reply.body
        return reply.json()["sandboxID"]

    def sh(self, sandbox, command):
        urls = self.server.exports
        options = {"api_url": urls["E2B_API_URL"], "sandbox_url": urls["E2B_SANDBOX_URL"]}
        return sh(
            e2b.Sandbox.connect(sandbox, api_key=self.key, request_timeout=DEADLINE, **options), command
        )

    def kill_all(self):
        for sandbox in self.ok("GET", "/v2/sandboxes"):
            self.ok("DELETE", f"/sandboxes/{sandbox['sandboxID']}")

    def link(self, name):
        return self.ok("GET", f"/templates/app/files/{name}")

    def upload(self, name, body):
        return self.server.request("PUT", self.link(name)["url"], body=body)

    def build(self, name, tar, start=BASE):
        """Builds a template with one more file. Returns why that failed, or None."""
        files = os.urandom(8).hex()
        assert self.upload(files, tar).status == 200
        route = (
            f"/templates/{name}/builds/{self.ok('POST', '/v3/templates', {'name': name, **SIZE})['buildID']}"
        )
        copy = {"type": "COPY", "args": ["file", "/file"], "filesHash": files}
        self.ok("POST", f"/v2{route}", {**start, "steps": [copy]})
        status = {"status": "building"}

        def news():
            latest = self.ok("GET", f"{route}/status")
            return latest != status and latest

        while status["status"] not in {"ready", "error"}:
            status = eventually("the build's next line", news)
        return status.get("reason", {}).get("message")


@walks(
    "POST /sandboxes",
    "POST /v2/sandboxes",
    "POST /sandboxes/{id}/fork",
    "POST /sandboxes/{id}/pause",
    "POST /sandboxes/{id}/connect",
    "POST /v2/sandboxes/{id}/connect",
    "POST /sandboxes/{id}/resume",
)
def sandboxes(key):
    made = until_refused(lambda _: key.create(), "memory", waiting_helps=True)
    first, second = (reply.json()["sandboxID"] for reply in made)
    assert_refused(key.create("/v2/sandboxes"), "memory", True)
    for sandbox in [first, second]:
        key.sh(sandbox, "head -c 64M /dev/urandom >/dev/shm/ballast")
    key.ok("POST", f"/sandboxes/{first}/pause")
    forked = until_refused(
        lambda _: key.api("POST", f"/sandboxes/{second}/fork", {"timeout": DEADLINE}),
        "memory",
        waiting_helps=True,
    )
    assert len(forked) == 1
    for route in ["/sandboxes/{}/connect", "/v2/sandboxes/{}/connect", "/sandboxes/{}/resume"]:
        assert_refused(key.api("POST", route.format(first), {}), "memory", True)

    # A pause goes through even past the quota, which then stops only what is new.
    configure(key.home, storage=300 * MIB)
    key.ok("POST", f"/sandboxes/{second}/pause")
    assert_refused(key.create(), "storage", False)
    assert key.sh(first, "stat -c %s /dev/shm/ballast") == str(64 * MIB)
    configure(key.home)
    key.ok("DELETE", f"/sandboxes/{forked[0].json()[0]['sandbox']['sandboxID']}")
    configure(key.home, sandboxes=2)
    assert_refused(key.create(), "sandboxes", True)
    key.kill_all()


@walks("POST /sandboxes/{id}/snapshots")
def snapshots(key):
    sandbox = key.sandbox()

    def take(_):
        return key.api("POST", f"/sandboxes/{sandbox}/snapshots", {})

    def remove(replies):
        for reply in replies:
            key.ok("DELETE", f"/templates/{reply.json()['snapshotID']}")

    counted = until_refused(take, "snapshots", waiting_helps=False)
    assert len(counted) == 2
    configure(key.home, snapshots=1000)
    key.sh(sandbox, "head -c 100M /dev/urandom >ballast")
    weighed = until_refused(take, "storage", waiting_helps=False)
    remove(weighed)
    remove([*counted, take(0)])
    key.kill_all()


@walks("POST /secrets", "POST /secrets/{id}")
def secrets(key):
    def add(number):
        return key.api("POST", "/secrets", {"name": f"s{number}", "value": "first"})

    with concurrent.futures.ThreadPoolExecutor(16) as threads:
        assert sum(reply.status == 201 for reply in threads.map(add, range(100, 116))) <= 3
    until_refused(add, "secrets", waiting_helps=False)
    names = [secret["name"] for secret in key.ok("GET", "/secrets")]
    assert len(names) == 3
    configure(key.home, secrets=1)
    for name in names:
        assert key.ok("POST", f"/secrets/{name}", {"value": "second"})["currentVersion"] == 2
        key.ok("DELETE", f"/secrets/{name}")


@walks("POST /volumes", "PUT /volumecontent/{id}/file", "POST /volumecontent/{id}/dir")
def volumes(key):
    made = until_refused(
        lambda n: key.api("POST", "/volumes", {"name": f"v{n}"}), "storage", waiting_helps=False
    )
    first = made[0].json()
    token = {"Authorization": f"Bearer {first['token']}"}
    for method, route, body in [("PUT", "file", bytes(MIB)), ("POST", "dir", None)]:
        target = f"/volumecontent/{first['volumeID']}/{route}?path={route}"
        statuses = [
            key.server.request(method, f"{target}{n}", token, body).status
            for n in range(300 if body is None else 17)
        ]
        assert (statuses[0], statuses[-1]) == (201, 507)
    for reply in made:
        key.ok("DELETE", f"/volumes/{reply.json()['volumeID']}")


@walks("PUT /sandboxes/{id}/network")
def records_and_requests(key):
    sandbox = key.sandbox()
    configure(key.home, records=8 << 10)

    def allow(number):
        hosts = [f"{'h' * 50}{host}.example.com" for host in range(10 * number)]
        return key.api("PUT", f"/sandboxes/{sandbox}/network", {"allowOut": hosts, "denyOut": ["0.0.0.0/0"]})

    assert until_refused(allow, "records", waiting_helps=False)
    key.kill_all()
    configure(key.home, requests=5)

    def refusal():
        replies = (key.api("GET", "/secrets") for _ in range(100))
        return next((reply for reply in replies if reply.status != 200), None)

    assert_refused(eventually("a refusal", refusal), "requests", True)
    configure(key.home)
    eventually("the usual rate", lambda: not refusal())


@walks("PUT /templates/{id}/files/{hash}")
def uploads(key):
    configure(key.home, storage=64 * MIB)
    for number in range(8):
        assert key.upload(f"u{number}", bytes(20 * MIB)).status == 200
        assert key.link("u0")["present"]
    assert [number for number in range(8) if key.link(f"u{number}")["present"]] == [0, 6, 7]
    assert_refused(key.upload("vast", (bytes(MIB) for _ in range(80))), "storage", False)

    def unfinished():
        return sum(file.stat().st_size for file in key.home.state.glob("scratch/*/upload"))

    with contextlib.ExitStack() as abandoned:
        for number in range(3):
            link = http.client.HTTPConnection("127.0.0.1", key.server.port, timeout=DEADLINE)
            abandoned.callback(link.close)
            path = urlsplit(key.link(f"partial{number}")["url"])._replace(scheme="", netloc="").geturl()
            link.request("PUT", path, bytes(20 * MIB), {"Content-Length": str(21 * MIB)})
        eventually("the three partial uploads", lambda: unfinished() == 60 * MIB)
        assert_refused(key.upload("late", bytes(20 * MIB)), "storage", True)
    eventually("room again", lambda: key.upload("late", bytes(20 * MIB)).status == 200)
    assert not key.link("partial0")["present"]

    # A pull evicts the uploads, and is stopped as it arrives or as it is unpacked.
    large = layer({"file": b"x" * 100 * MIB})
    for name, blob in [("plain", large), ("packed", gzip.compress(large, 1))]:
        key.home.registry.push(f"library/{name}:1", blob)
        assert "quota for storage" in key.build(name, archive(b""), {"fromImage": f"{name}:1"})
    assert not key.link("late")["present"]
    # These are small uploads, and large contexts.
    check_output("sh", "-c", "truncate -s 1G file; tar -Scf sparse.tar file", cwd=key.home.path)
    for tar in [archive(bytes(100 * MIB)), (key.home.path / "sparse.tar").read_bytes()]:
        assert "quota for storage" in key.build("bomb", tar)


@walks("POST /v3/templates", "POST /v2/templates/{id}/builds/{build}", "POST /templates/tags")
def templates(key):
    def tag(number):
        return key.api("POST", "/templates/tags", {"target": "app", "tags": [f"t{number}"]})

    def images():
        return {image.name for image in key.home.state.glob("images/*")}

    before = images()
    assert key.build("app", archive(b"first")) is None
    [first] = images() - before
    assert len(until_refused(tag, "templates", waiting_helps=False)) == 3
    assert_refused(key.api("POST", "/v3/templates", {"name": "other"}), "templates", False)
    assert tag(0).status == 201
    # The tags hold the first image. The later ones would not all fit.
    seen = set()
    for text in [b"second", b"third", b"fourth"]:
        assert key.build("app", archive(text)) is None
        seen |= images() - before
    assert first in images()
    assert seen - images()
    for template, text in [("app:t1", "first"), ("app", "fourth")]:
        assert key.sh(key.sandbox(templateID=template), "cat /file") == text
        key.kill_all()

    configure(key.home, templates=1000)
    for number in itertools.count():
        if failure := key.build(f"more{number}", archive(b"%d" % number)):
            break
        assert number < 3
    assert re.search("quota for storage.*waiting won't help", failure)
    key.ok("DELETE", "/templates/app")
    assert key.upload("large", (bytes(MIB) for _ in range(400))).status == 200
    assert first not in images()
    for more in range(number):
        key.ok("DELETE", f"/templates/more{more}")
    key.home.airlock("gc")
    assert images() <= before
    assert key.upload("whole", (bytes(MIB) for _ in range(880))).status == 200


def memory(home):
    """What the supervisor and the VMMs hold that the kernel can't drop."""
    kib = 0
    for pid in set(home.processes()):
        with contextlib.suppress(OSError):
            rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
            kib += sum(map(int, re.findall(r"^(?:Pss_Anon|Pss_Shmem|SwapPss): +(\d+)", rollup, re.MULTILINE)))
    return kib << 10


def disk(home):
    """The bytes of the VMs' disks, and of all the other files."""
    files = {}
    for folder, _, names in os.walk(home.state):
        place = Path(folder).relative_to(home.state).parts[:1]
        for name in names:
            with contextlib.suppress(OSError):
                found = Path(folder, name).lstat()
                is_disk = name == "disk" and place not in {("snapshots",), ("boots",)}
                files[found.st_ino] = is_disk, found.st_blocks * 512
    return [sum(size for is_disk, size in files.values() if is_disk == wanted) for wanted in [True, False]]


@contextlib.contextmanager
def repeating(step, interval):
    """Calls `step` in the background until the block ends. Gives the list of its results."""
    results, stop = [], threading.Event()

    def loop():
        while not stop.wait(interval):
            results.append(step())

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        running = thread.submit(loop)
        try:
            yield results
        finally:
            stop.set()
        running.result()


def test_every_route_that_may_make_something_is_walked_or_known_not_to():
    paths = yaml.safe_load((ROOT / "docs/openapi.yaml").read_text())["paths"]
    routes = {
        f"{verb.upper()} {path}" for path in paths for verb in {"post", "put", "patch"} & {*paths[path]}
    }
    assert routes == IN_PLACE | IN_GUEST | set(itertools.chain(*WALKS))


def test_a_key_that_takes_all_it_can_stays_within_its_quota_and_stops_no_other(registry):
    with (
        tempfile.TemporaryDirectory(dir=WORK) as folder,
        contextlib.closing(Home(Path(folder))) as home,
    ):
        home.registry = registry
        configure(home)
        home.airlock("run", "--", "true")
        with Server(home) as server:
            greedy, modest = Key(server, "greedy"), Key(server, "modest")
            stored_before = disk(home)[1]

            def work():
                assert modest.sh(modest.sandbox(memoryMB=512), "echo $((6 * 7))") == "42"
                modest.kill_all()

            with (
                repeating(lambda: (memory(home), *disk(home)), 0.5) as samples,
                repeating(work, 5) as rounds,
            ):
                for walk in WALKS.values():
                    done = len(rounds)
                    walk(greedy)
                    configure(home)
                    eventually("another of the other key's rounds", lambda done=done: len(rounds) > done)
            assert all(modest.api("GET", path).json() == [] for path in ["/secrets", "/snapshots"])

    held, disks, stored = map(max, zip(*samples, strict=True))
    peaks = {"memory": held, "disk": disks, "storage": stored - stored_before}
    print(json.dumps({"rounds": len(rounds)} | {name: peak // MIB for name, peak in peaks.items()}))
    assert all(peak <= total(name) for name, peak in peaks.items()), peaks
