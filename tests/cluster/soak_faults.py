"""The failures that the soak causes, and the record of which nodes may have lost their sandboxes."""

import contextlib
import datetime
import json
import math
import os
import signal
import time
from pathlib import Path

from harness import BINARY
from nodes import LEASE
from services import S3

# A short failure ends before any lease does. After a long one, other nodes have had time to take over.
SHORT, LONG = (1, LEASE * 0.75), (LEASE * 1.5 + 6, LEASE * 1.5 + 12)


class Faults:
    def __init__(self, cluster, random):
        self.cluster, self.random = cluster, random
        self.down_until = {node.name: 0 for node in cluster.nodes}

    def plan(self):
        """One round of each kind, in a random order, as a name, a context and its seconds."""
        kinds = [
            (self.kill_node, LONG),
            (self.kill_node, SHORT),
            (self.kill_supervisor, LONG),
            (self.kill_supervisor, SHORT),
            (self.cut_from_etcd, LONG),
            (self.cut_from_etcd, SHORT),
            (self.cut_from_node, self.random.choice([SHORT, LONG])),
            (self.cut_from_bucket, SHORT),
            (self.cut_member, self.random.choice([SHORT, LONG])),
        ]
        for kind, seconds in self.random.sample(kinds, len(kinds)):
            index = self.random.randrange(3)
            yield f"{kind.__name__} {index}", kind(index), self.random.uniform(*seconds)

    @contextlib.contextmanager
    def down(self, node):
        self.down_until[node.name] = math.inf
        try:
            yield
        finally:
            node.start()
            self.down_until[node.name] = time.time()

    @contextlib.contextmanager
    def kill_node(self, index):
        node = self.cluster.nodes[index]
        with self.down(node):
            node.kill()
            yield

    @contextlib.contextmanager
    def kill_supervisor(self, index):
        node = self.cluster.nodes[index]
        with self.down(node):
            for pid in set(node.home.processes()):
                with contextlib.suppress(OSError):
                    if Path(f"/proc/{pid}/exe").readlink() == BINARY:
                        os.kill(pid, signal.SIGKILL)
            node.stop()
            yield

    def cut_from_etcd(self, index):
        return self.cluster.nodes[index].cut_off()

    def cut_from_node(self, index):
        """Only one way, so requests that are under way take effect and their replies are lost."""
        other = self.cluster.nodes[index - self.random.choice([1, 2])]
        return self.cluster.nodes[index].namespace.unable_to_reach(other.address)

    def cut_from_bucket(self, index):
        return self.cluster.nodes[index].namespace.unable_to_reach(S3)

    def cut_member(self, index):
        return self.cluster.etcd.members[index].cut_off()

    def was_down(self, names, since):
        return any(self.down_until[name] > since for name in names)

    def has_failed(self, names, since):
        """Whether one of these nodes has been down, or without its lease for any reason."""
        logs = [node.home.state / "supervisor.log" for node in self.cluster.nodes if node.name in names]
        lines = [line for log in logs for line in log.read_text().splitlines() if "may have run out" in line]
        times = [datetime.datetime.fromisoformat(json.loads(line)["timestamp"]).timestamp() for line in lines]
        return self.was_down(names, since) or any(when > since for when in times)
