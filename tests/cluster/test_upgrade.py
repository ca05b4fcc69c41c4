"""Two nodes that begin on the released binary, and are upgraded one at a time as docs/cluster.md says."""

import contextlib
import http.server
import ssl
import types

import e2b
import pytest

import released
from etcd import PlainEtcd
from harness import BINARY, Certificate, eventually, serving, sh
from nodes import Node
from services import HUB
from test_bucket import encryption
from test_cluster import recall, remember

NAME = "upgraded"
SECRET = "the-secret-value"
# This outlasts the test on a slow host.
TIMEOUT = 3600


@pytest.fixture(scope="module")
def released_binary():
    return released.binary()


@pytest.fixture
def old(released_binary, servers, tmp_path):
    """Two released nodes, `add` for another, and an HTTPS server that records each `Key` header."""
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["Key"])
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    certificate = Certificate.issue(tmp_path, ["api.test"])
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate.chain, certificate.key)
    listener = http.server.ThreadingHTTPServer((HUB, 0), Handler)
    listener.socket = tls.wrap_socket(listener.socket, server_side=True)

    with contextlib.ExitStack() as stack:
        port = stack.enter_context(serving(listener))
        etcd, nodes = PlainEtcd(servers.folder / "plain-etcd"), []
        stack.callback(etcd.stop)

        def add(name, number):
            options = {"etcd": etcd.settings(), "binary": released_binary, "name": NAME}
            node = Node(servers.folder / name, number, *nodes[:1], **options)
            stack.callback(node.close)
            config = node.home.state / "config.toml"
            trusting = f'[egress]\nca_files = ["{certificate.authority}"]'
            config.write_text(config.read_text().replace("[egress]", trusting))
            return node

        for name, number in [("d", 4), ("e", 5)]:
            nodes.append(add(name, number))
            nodes[-1].start()
            nodes[-1].home.airlock("run", "--", "true")
        yield types.SimpleNamespace(nodes=nodes, add=add, seen=seen, host=f"api.test:{port}")


def create(node, template="base", **options):
    return e2b.Sandbox.create(template, timeout=TIMEOUT, **options, **node.options)


def connect(node, sandbox):
    return e2b.Sandbox.connect(sandbox.sandbox_id, timeout=TIMEOUT, **node.options)


def upgrade(node):
    held = node.held()
    node.stop()
    node.install(BINARY)
    node.home.airlock("restart")
    node.start()
    assert node.held() == held
    # This boots the new `base`, which may outlast an SDK's request timeout.
    node.home.airlock("run", "--", "true")


@contextlib.contextmanager
def drained(node, other):
    """Moves its sandboxes to the other node, which also gets the creates that it receives."""
    node.home.airlock("node", "drain")
    assert node.held() == {}
    yield
    node.home.airlock("node", "drain", "--undo")
    eventually("two ready nodes", lambda: set(other.states().values()) == {"ready"})


def test_nodes_are_upgraded_one_at_a_time_and_then_encrypt(old, servers, tmp_path):
    d, e = old.nodes

    def is_encrypted():
        return {name.endswith(".enc") for name in servers.bucket.objects(NAME)}

    def uses_the_secret(sandbox):
        old.seen.clear()
        sh(sandbox, f"curl -fsS https://{old.host}")
        return old.seen == [SECRET]

    def trade(source, target):
        """Each kind of request between nodes goes from `source` to `target`."""
        with drained(source, target):
            assert target.held()[running.sandbox_id] == "running"
            forwarded = create(source)
            assert forwarded.sandbox_id in target.held()
            remember(forwarded, "forwarded")
            assert recall(connect(source, running)) == "running"
            assert uses_the_secret(connect(source, running))
            forwarded.pause()
        target.home.airlock("gc")
        assert recall(connect(source, forwarded)) == "forwarded"
        assert source.held() == {forwarded.sandbox_id: "running"}
        assert e2b.Sandbox.kill(forwarded.sandbox_id, **target.options)

    (tmp_path / "file").write_text("built")
    template = e2b.Template(file_context_path=tmp_path).from_base_image().copy("file", "/file")
    e2b.Template.build(template, "app", **d.options)
    e2b.Secret.create("token", SECRET, **d.options)
    rules = {old.host: [{"transform": {"headers": {"Key": e2b.Secret.fill("token")}}}]}
    with drained(e, d):
        paused = create(d, "app")
        remember(paused, "saved")
        snapshot = paused.create_snapshot().snapshot_id
        remember(paused, "paused")
        paused.pause()
        running = create(d, "app", network={"allow_out": ["api.test"], "rules": rules})
        remember(running, "running")

    upgrade(d)
    assert encryption(d) == {"d": "waiting", "e": "unsupported"}
    assert "until these nodes are upgraded: e\n" in d.home.run("node", "ls").stderr
    assert recall(running) == "running"
    trade(d, e)
    trade(e, d)
    assert is_encrypted() == {False}

    with drained(d, e):
        upgrade(e)
    eventually("encryption", lambda: encryption(d) == encryption(e) == {"d": "on", "e": "on"})
    trade(e, d)
    assert is_encrypted() == {False, True}

    # A released node can no longer join, and its collector deletes nothing.
    d.home.airlock("gc")
    objects = servers.bucket.objects(NAME)
    late = old.add("f", 0)
    late.stop = lambda: None  # It never serves.
    assert "newer format; upgrade this Airlock" in late.home.run("node", "ls").stderr
    assert late.home.run("gc").returncode != 0
    assert servers.bucket.objects(NAME) == objects

    # All that the release stored opens, on the node that has never had it.
    with drained(d, e):
        assert (recall(connect(e, paused)), recall(create(e, snapshot))) == ("paused", "saved")
        assert create(e, "app").files.read("/file") == "built"
        assert (recall(running), uses_the_secret(running)) == ("running", True)

    # Unencrypted objects go once their sandboxes have paused again, and their snapshots are deleted.
    paused.pause()
    assert e2b.Sandbox.delete_snapshot(snapshot, **e.options)
    e.home.airlock("gc")
    assert is_encrypted() == {True}
