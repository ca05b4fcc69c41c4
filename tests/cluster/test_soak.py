"""Clients work through random nodes, while nodes are killed and links are cut.

AIRLOCK_SOAK_OPERATIONS says how many operations must be acknowledged, and AIRLOCK_SOAK_SEED gives the seed.
The seed fixes the failures and each client's dice, though not how they interleave.
"""

import collections
import contextlib
import http.client
import json
import os
import random
import struct
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from harness import Reply, eventually, serving
from services import HUB
from soak_faults import Faults
from soak_model import REPORTER, Files, Sandbox, Witness

OPERATIONS = int(os.environ.get("AIRLOCK_SOAK_OPERATIONS", "2000"))
SEED = int(os.environ.get("AIRLOCK_SOAK_SEED", "1"))
CLIENTS, MAX_SANDBOXES, MAX_SNAPSHOTS = 4, 2, 1
REQUEST_DEADLINE = 60
# Only a cluster that has stopped working takes this long.
RUN_DEADLINE = 600 + OPERATIONS
NEW_SANDBOX = {"timeout": 7200, "network": {"allowOut": ["api.test"]}}
SIZE = {"cpuCount": 1, "memoryMB": 192}
WEIGHTS = {
    **{"write": 26, "read": 20, "timeout": 8, "secret": 8, "look_for_killed": 3},
    **{"pause": 7, "snapshot": 4, "create": 3, "restore": 2, "fork": 2, "kill": 4},
}


class UnacknowledgedError(Exception):
    """The request may or may not have taken effect."""


class Soak:
    def __init__(self, cluster, witness):
        self.nodes, self.witness = cluster.nodes, witness
        self.faults = Faults(cluster, random.Random(SEED))
        self.done, self.failed, self.events = (collections.Counter() for _ in range(3))
        self.stopping, self.lock = threading.Event(), threading.Lock()
        # These tell a sandbox that no client knows from one that is about to be acknowledged.
        self.known, self.creating = set(), set()
        # Each create or fork that was not acknowledged may have made one.
        self.possible_strays = collections.Counter()
        self.log = collections.deque(maxlen=20_000)
        self.clients = [Client(self, number) for number in range(CLIENTS)]

    def note(self, text):
        self.log.append(f"{time.strftime('%T', time.gmtime())} {text}")

    def count(self, counter, name):
        with self.lock:
            counter[name] += 1

    def run_faults(self):
        end, rounds = time.monotonic() + RUN_DEADLINE, 0
        while True:
            for name, fault, seconds in self.faults.plan():
                if self.stopping.wait(self.faults.random.uniform(3, 8)):
                    return
                if rounds and self.done.total() >= OPERATIONS:
                    return
                assert time.monotonic() < end, f"only {self.done.total()} operations were acknowledged"
                self.note(f"fault: {name}, for {seconds:.0f} s")
                with fault:
                    self.stopping.wait(seconds)
                self.count(self.events, name.split()[0])
                eventually("three nodes that serve", self.is_whole)
                self.note("fault: over")
                self.kill_strays()
            rounds += 1
            self.nodes[rounds % 3].home.run("gc")

    def is_whole(self):
        with contextlib.suppress(OSError):
            return all(node.api("GET", "/sandboxes").status == 200 for node in self.nodes)

    def kill_strays(self):
        """Requests that failed may have left sandboxes. No other request may have."""
        node = self.nodes[0]
        listed = node.api("GET", "/v2/sandboxes")
        for row in listed.json() if listed.status == 200 else []:
            sandbox, origin = row["sandboxID"], row["metadata"]["origin"]
            is_stray = origin not in self.creating and sandbox not in self.known
            if is_stray and node.api("DELETE", f"/sandboxes/{sandbox}").status == 204:
                with self.lock:
                    self.possible_strays[origin] -= 1
                assert self.possible_strays[origin] >= 0, f"a request of {origin} also made {sandbox}"
                self.count(self.events, "strays")


class Client:
    """It has sandboxes, snapshots and secrets of its own, and sends one request at a time."""

    def __init__(self, soak, number):
        self.soak, self.random = soak, random.Random(f"{SEED} {number}")
        self.sandboxes, self.killed, self.snapshots = [], {}, {}
        self.secrets, self.removed_secrets = [], []

    def send(self, method, path, body=None, headers=None, accept=(200, 201, 204), avoid=()):
        nodes = [node for node in self.soak.nodes if node.name not in avoid] or self.soak.nodes
        node = self.random.choice(nodes)
        headers = headers or {"X-API-Key": node.key}
        if isinstance(body, dict):
            body, headers = json.dumps(body), {"Content-Type": "application/json", **headers}
        asked = f"{node.name} {method} {path} {headers.get('E2b-Sandbox-Id', '')}"
        link = http.client.HTTPConnection("127.0.0.1", node.port, timeout=REQUEST_DEADLINE)
        try:
            link.request(method, path, body, headers)
            response = link.getresponse()
            reply = Reply(response.status, response.headers, response.read())
        except (OSError, http.client.HTTPException) as error:
            self.soak.note(f"{asked}: {error!r}")
            raise UnacknowledgedError from error
        finally:
            link.close()
        self.soak.note(f"{asked}: {reply.status} {reply.body[: 100 if reply.status < 300 else 300]}")
        if reply.status not in accept:
            assert reply.status in (409, 429, 502, 503), f"{asked}: {reply.status} {reply.body}"
            raise UnacknowledgedError
        return reply

    def to_guest(self, sandbox, method, path, body=None, headers=None, **options):
        token = {"E2b-Sandbox-Id": sandbox.id, "X-Access-Token": sandbox.token}
        return self.send(method, path, body, token | (headers or {}), **options)

    def run(self):
        while not self.soak.stopping.is_set():
            name, sandbox = self.choose()
            try:
                getattr(self, name)(sandbox)
                self.soak.count(self.soak.done, name)
            except UnacknowledgedError:
                if sandbox:
                    sandbox.is_in_doubt = True
                self.soak.count(self.soak.failed, name)
                time.sleep(0.5)
            # This spreads the operations over many failures, and leaves the CPUs some room.
            time.sleep(self.random.uniform(0, 0.4))

    def choose(self):
        if not self.sandboxes:
            return "create", None
        sandbox = self.random.choice(self.sandboxes)
        if sandbox.is_doomed:
            return "kill", sandbox
        if sandbox.is_in_doubt:
            return "connect", sandbox
        has_room = len(self.sandboxes) < MAX_SANDBOXES
        can = {"create": has_room, "fork": has_room, "restore": has_room and self.snapshots}
        can["look_for_killed"] = self.killed
        weights = {name: weight for name, weight in WEIGHTS.items() if can.get(name, True)}
        return self.random.choices(list(weights), list(weights.values()))[0], sandbox

    @contextlib.contextmanager
    def making(self, origin):
        self.soak.creating.add(origin)
        try:
            yield time.time()
        except UnacknowledgedError:
            self.soak.count(self.soak.possible_strays, origin)
            raise
        finally:
            self.soak.creating.discard(origin)

    def adopt(self, sandbox):
        self.soak.known.add(sandbox.id)
        self.sandboxes.append(sandbox)

    def create(self, _, wanted=SIZE, files=None, accept=(201,)):
        """Half of the creates have an idempotency key, and are tried again through any node."""
        origin = uuid.uuid4().hex
        headers = {"X-API-Key": self.soak.nodes[0].key}
        tries = self.random.choice([1, 4])
        if tries > 1:
            headers["Idempotency-Key"] = origin
        body = NEW_SANDBOX | wanted | {"metadata": {"origin": origin}}
        with self.making(origin) as since:
            for _ in range(tries):
                with contextlib.suppress(UnacknowledgedError):
                    if (reply := self.send("POST", "/sandboxes", body, headers, accept)).status == 201:
                        return self.adopt(Sandbox.made(reply.json(), origin, since, files))
            raise UnacknowledgedError

    def restore(self, _):
        # A node may not have heard of the snapshot yet. The end of the run shows that all of them do.
        snapshot = self.random.choice(list(self.snapshots))
        self.create(None, {"templateID": snapshot}, self.snapshots[snapshot], accept=(201, 404))

    def fork(self, source):
        with self.making(source.origin):
            [child] = self.send("POST", f"/sandboxes/{source.id}/fork", {"timeout": 7200}).json()
            child = Sandbox.made(child["sandbox"], source.origin, source.since, source.files)
            child.nodes |= source.nodes
            self.adopt(child)

    def connect(self, sandbox):
        """Mostly through another node, which then resumes it if it is paused."""
        avoid = sandbox.nodes if self.random.random() < 0.8 else ()
        path = f"/sandboxes/{sandbox.id}/connect"
        reply = self.send("POST", path, {"timeout": 7200}, accept=(200, 201, 409), avoid=avoid)
        if reply.status == 409:
            if b"has no snapshot" not in reply.body:
                raise UnacknowledgedError
            assert not sandbox.has_save, f"{sandbox.id} had an acknowledged pause or snapshot"
            self.soak.count(self.soak.events, "lost with no snapshot")
            sandbox.is_doomed = True
            return
        node = reply.json()["clientID"]
        if node not in sandbox.nodes:
            self.soak.count(self.soak.events, "resumed elsewhere")
        sandbox.nodes.add(node)
        self.read(sandbox)
        sandbox.nodes, sandbox.is_in_doubt = {node}, False

    def write(self, sandbox):
        name = f"f-{uuid.uuid4().hex[:12]}"
        sandbox.files.tried |= {name}
        self.to_guest(sandbox, "POST", f"/files?path={name}", name.encode())
        sandbox.files.present |= {name}
        sandbox.files.whole |= {name}

    def read(self, sandbox):
        asked, files = time.time(), sandbox.files
        listing = self.to_guest(sandbox, "POST", "/filesystem.Filesystem/ListDir", {"path": ".", "depth": 1})
        names = (entry["name"] for entry in listing.json().get("entries", []))
        found = frozenset(name for name in names if name.startswith("f-"))
        if files.see(found, lambda: self.soak.faults.has_failed(sandbox.nodes, sandbox.since)):
            self.soak.count(self.soak.events, "rollbacks")
        if self.soak.faults.was_down(sandbox.nodes, sandbox.since):
            files.whole &= files.saved
        sandbox.since = asked
        if whole := sorted(files.whole & found):
            name = self.random.choice(whole)
            assert self.to_guest(sandbox, "GET", f"/files?path={name}").body == name.encode()
        ticket = self.to_guest(sandbox, "GET", "/files?path=/dev/shm/ticket", accept=(200, 404))
        if ticket.status == 200:
            self.soak.witness.check_reply(sandbox.id, ticket.body.decode().strip(), asked)
        else:
            self.start_reporter(sandbox)

    def start_reporter(self, sandbox):
        start = 'setsid flock -n /dev/shm/lock bash -c "$0" reporter "$1" >/dev/null 2>&1 </dev/null &'
        arguments = ["-c", start, REPORTER, str(self.soak.witness.server_port)]
        message = json.dumps({"process": {"cmd": "/bin/bash", "args": arguments}}).encode()
        framed, kind = struct.pack(">BI", 0, len(message)) + message, "application/connect+json"
        self.to_guest(sandbox, "POST", "/process.Process/Start", framed, {"Content-Type": kind})

    def saved(self, sandbox):
        """If its VM was killed since it was last read, only what had reached its disk has been saved."""
        sandbox.has_save = True
        if not self.soak.faults.was_down(sandbox.nodes, sandbox.since):
            sandbox.files.saved |= sandbox.files.present
        else:
            sandbox.files.whole &= sandbox.files.saved

    def pause(self, sandbox):
        self.send("POST", f"/sandboxes/{sandbox.id}/pause", {})
        self.saved(sandbox)
        sandbox.is_in_doubt = True

    def snapshot(self, sandbox):
        snapshot = self.send("POST", f"/sandboxes/{sandbox.id}/snapshots", {}).json()["snapshotID"]
        self.saved(sandbox)
        self.snapshots[snapshot] = replace(sandbox.files, present=sandbox.files.saved)
        while len(self.snapshots) > MAX_SNAPSHOTS:
            del self.snapshots[oldest := next(iter(self.snapshots))]
            with contextlib.suppress(UnacknowledgedError):
                self.send("DELETE", f"/templates/{oldest}", accept=(204, 404))

    def timeout(self, sandbox):
        seconds, asked = self.random.randrange(7200, 72_000), time.time()
        path = f"/sandboxes/{sandbox.id}"
        reply = self.send("POST", f"{path}/timeout", {"timeout": seconds}, accept=(204, 404))
        if reply.status == 404:
            raise UnacknowledgedError
        info = self.send("GET", path).json()
        end = time.strftime("%FT%T", time.gmtime(asked + seconds))
        assert info["state"] != "running" or info["endAt"] >= end, f"{sandbox.id} lost its timeout"

    def kill(self, sandbox):
        accept = (204, 404) if sandbox.is_doomed else (204,)
        sandbox.is_doomed = True
        self.send("DELETE", f"/sandboxes/{sandbox.id}", accept=accept)
        self.sandboxes.remove(sandbox)
        self.killed[sandbox.id] = time.time()

    def look_for_killed(self, _):
        self.send("POST", f"/sandboxes/{self.random.choice(list(self.killed))}/connect", {}, accept=(404,))

    def secret(self, _):
        if len(self.secrets) > 3 and self.random.random() < 0.5:
            name = self.secrets.pop(0)
            if self.send("DELETE", f"/secrets/{name}", accept=(204, 404)).status == 204:
                self.removed_secrets.append(name)
        else:
            name = f"s-{uuid.uuid4().hex[:12]}"
            self.send("POST", "/secrets", {"name": name, "value": "made up"})
            self.secrets.append(name)

    def insist(self, work, *arguments):
        def succeeds():
            with contextlib.suppress(UnacknowledgedError):
                work(*arguments)
                return True

        eventually(f"{work.__name__} of {arguments}", succeeds)

    def finish(self):
        """With the cluster whole again, everything that was acknowledged must be there."""
        for snapshot, files in self.snapshots.items():
            self.insist(self.create, None, {"templateID": snapshot}, files)
        for sandbox in list(self.sandboxes):
            if not sandbox.is_doomed:
                self.insist(self.connect, sandbox)
            self.insist(self.kill, sandbox)
        for node in self.soak.nodes:
            for names, status in [(self.secrets, 200), (self.removed_secrets, 404)]:
                assert {node.api("GET", f"/secrets/{name}").status for name in names} <= {status}
        for sandbox, when in self.killed.items():
            # A report may have been on its way.
            assert self.soak.witness.last_report.get(sandbox, (None, 0))[1] < when + 10


@pytest.mark.soak
def test_nothing_acknowledged_is_lost_and_no_two_nodes_act_for_one_sandbox(cluster):
    began, witness = time.monotonic(), Witness(HUB)
    soak = Soak(cluster, witness)
    for node in cluster.nodes:
        node.home.airlock("run", "--cpus", "1", "--memory", f"{SIZE['memoryMB']}M", "--", "true")

    def work(task):
        try:
            task()
        finally:
            soak.stopping.set()

    try:
        with serving(witness), ThreadPoolExecutor(CLIENTS + 1) as pool:
            list(pool.map(work, [soak.run_faults, *(client.run for client in soak.clients)]))
            list(pool.map(Client.finish, soak.clients))
        assert witness.violations == []
        first = cluster.nodes[0]
        eventually("no sandbox", lambda: soak.kill_strays() or not first.api("GET", "/v2/sandboxes").json())
        eventually("empty nodes", lambda: not any(node.held() for node in cluster.nodes))
    except BaseException:
        print(*soak.log, sep="\n")
        for node in cluster.nodes:
            print(f"The log of {node.name}:\n{(node.home.state / 'supervisor.log').read_text()[-500_000:]}")
        raise
    finally:
        print(f"\nseed {SEED}: {soak.done.total()} operations in {time.monotonic() - began:.0f} s")
        print(f"acknowledged: {dict(soak.done)}\nunacknowledged: {dict(soak.failed)}\n{dict(soak.events)}")
        print(f"guests sent {witness.reports} reports, and changed nodes {witness.moves} times")
    assert witness.moves, "the witness saw no sandbox change nodes, and so checked nothing"


@pytest.mark.soak
def test_the_model_notices_losses_and_old_incarnations():
    with Witness("127.0.0.1") as witness:
        in_snapshot = witness.report("s", "none", "a")
        later = witness.report("s", in_snapshot, "a")
        witness.report("s", witness.report("s", in_snapshot, "b"), "b")
        assert witness.violations == []
        with pytest.raises(AssertionError, match="old incarnation"):
            witness.check_reply("s", later, time.time() + 1)
        witness.report("s", later, "a")
        assert len(witness.violations) == 1

    both, first = frozenset("xy"), frozenset("x")
    for found, has_failed in [(first, False), (frozenset(), True)]:
        with pytest.raises(AssertionError, match="lost"):
            Files(tried=both, present=both, saved=first).see(found, lambda: has_failed)  # noqa: B023
