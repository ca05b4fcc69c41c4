import contextlib
import http.server
import os
import tempfile
import types
from pathlib import Path

import pytest

from bucket import Bucket
from etcd import Etcd
from harness import WORK, eventually, serving
from nodes import Node
from services import HUB, make_bridge


@pytest.fixture(scope="session")
def servers():
    """The bridge, a folder and the bucket."""
    for name in [
        name for name in os.environ if name.lower().endswith("_proxy") or name.startswith(("E2B_", "AWS_"))
    ]:
        del os.environ[name]
    make_bridge()
    WORK.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=WORK)))
        bucket = Bucket(folder / "bucket")
        stack.callback(bucket.stop)
        yield types.SimpleNamespace(folder=folder, bucket=bucket)


@pytest.fixture(scope="session")
def etcd(servers):
    etcd = Etcd(servers.folder / "etcd")
    yield etcd
    etcd.close()


@pytest.fixture(scope="session")
def running(servers, etcd):
    folder, bucket, nodes = servers.folder, servers.bucket, []
    with contextlib.ExitStack() as stack:
        for number, name in enumerate("abc", 1):
            nodes.append(Node(folder / name, number, *nodes[:1], etcd=etcd.settings(number)))
            nodes[-1].start()
            stack.callback(nodes[-1].close)
            # The first boot may outlast an SDK's request timeout.
            nodes[-1].home.airlock("run", "--", "true")
        yield types.SimpleNamespace(etcd=etcd, bucket=bucket, nodes=nodes)


@pytest.fixture
def cluster(running):
    """Every node is ready, and has a pool of `base`. A test's sandboxes are killed when it ends."""
    first = running.nodes[0]

    def is_whole():
        states = first.home.run("node", "ls").stdout.count(" ready ")
        return states == 3 and all(node.api("GET", "/sandboxes").status == 200 for node in running.nodes)

    eventually("three ready nodes", is_whole)
    yield running
    eventually("three ready nodes", is_whole)
    for row in first.api("GET", "/v2/sandboxes").json():
        first.api("DELETE", f"/sandboxes/{row['sandboxID']}")


@pytest.fixture
def upstream():
    """An HTTP server at api.test, which records requests' headers."""
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers)
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with serving(http.server.ThreadingHTTPServer((HUB, 0), Handler)) as port:
        yield types.SimpleNamespace(seen=seen, url=f"http://api.test:{port}/")
