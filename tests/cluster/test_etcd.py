"""Nodes against an etcd whose members fail, refuse them, or fall behind."""

import contextlib
import json
import shutil
import socket
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from etcd import PASSWORD, PlainEtcd, encode, issue
from harness import DEADLINE, Home, Server, eventually, serving, sh
from services import HUB, PLAIN_ETCD, S3

FENCED, LOADED, JOINED = "lease may have run out", "read everything from etcd", "joined the cluster"


def logged(home, text):
    return (home.state / "supervisor.log").read_text().count(text)


def key_ids(home):
    return {row["id"] for row in json.loads(home.airlock("key", "ls", "--json"))}


def test_work_goes_on_while_each_member_is_cut_off_in_turn(cluster):
    nodes, etcd = cluster.nodes, cluster.etcd
    sandbox = nodes[0].create()
    through = [node.connect(sandbox) for node in nodes]
    before = [(logged(node.home, FENCED), logged(node.home, LOADED)) for node in nodes]
    done, made = threading.Event(), []

    def run_commands():
        count = 0
        while not done.wait(0.5):
            assert sh(through[count % 3], f"echo {count}") == str(count)
            count += 1
        return count

    def watches(member):
        return int(member.metric("etcd_debugging_mvcc_watcher_total"))

    def create(node):
        """A write that was sent to the member as it was cut off has no known outcome, and gets a 503."""
        reply = node.api("POST", "/sandboxes", {"timeout": DEADLINE})
        assert reply.status in (201, 503), reply.body
        return reply.status == 201 and reply.json()["sandboxID"]

    def work_without(member, cut, node):
        earlier = key_ids(node.home)
        key = node.home.airlock("key", "create")
        [key_id] = key_ids(node.home) - earlier

        def answers():
            return {node.api("GET", "/sandboxes", key=key).status for node in nodes}

        eventually("the new key", lambda: answers() == {200})
        watching, start = watches(member), time.monotonic()
        with getattr(member, cut)():
            eventually("the removal", lambda: "etcd" not in node.home.run("key", "rm", key_id).stderr)
            eventually("every node's refusal", lambda: answers() == {401})
            print(f"{cut}, {watching} watching: all refused the key after {time.monotonic() - start:.1f} s")
            made.append(eventually("a create", lambda: create(node)))
            eventually("the kill", lambda: node.api("DELETE", f"/sandboxes/{made[-1]}").status in (204, 404))
        etcd.wait_until_whole()
        return watching

    with ThreadPoolExecutor() as pool:
        commands = pool.submit(run_commands)
        try:
            for cut in ["cut_off_from_peers", "cut_off"]:
                waiting, watching = list(etcd.members), 0
                for node in nodes:
                    member = max(waiting, key=watches)
                    waiting.remove(member)
                    watching += work_without(member, cut, node)
                assert watching >= 2
        finally:
            done.set()
        assert commands.result() > 6

    # No node stopped serving, and each watch went on from where it was.
    assert [(logged(node.home, FENCED), logged(node.home, LOADED)) for node in nodes] == before
    for node in nodes:
        eventually("one sandbox", lambda node=node: len(node.api("GET", "/v2/sandboxes").json()) == 1)


def test_a_collection_that_waits_for_a_download_holds_up_no_create(cluster):
    a, b, c = cluster.nodes

    @contextlib.contextmanager
    def only(node):
        others = [other for other in cluster.nodes if other is not node]
        for other in others:
            other.home.airlock("node", "drain")
        try:
            yield
        finally:
            for other in others:
                other.home.airlock("node", "drain", "--undo")

    with only(a):
        source = a.create()
        snapshot = source.create_snapshot().snapshot_id
        source.kill()
    with only(b), ThreadPoolExecutor() as pool, cluster.bucket.frozen():
        download = pool.submit(b.api, "POST", "/sandboxes", {"templateID": snapshot})
        time.sleep(2)
        collection = pool.submit(b.home.run, "gc")
        time.sleep(1)
        assert b.api("POST", "/sandboxes", {}).status == 201
        assert (download.done(), collection.done()) == (False, False)
    assert (download.result().status, collection.result().returncode) == (201, 0)
    assert c.api("DELETE", f"/templates/{snapshot}").status == 204


@pytest.fixture
def join(servers, tmp_path):
    """Restarts a node of a cluster of its own with the given settings of etcd."""
    home = Home(tmp_path)

    def restart(etcd, name="small"):
        home.run("shutdown")
        eventually("the supervisor's end", lambda: not home.processes())
        home.configure(f"""[cluster]
            name = "{name}"
            node = "only"
            listen = "{HUB}:8788"
            lease = 6
            bucket.name = "airlock"
            bucket.endpoint = "http://{S3}:8333"
            bucket.access_key = "id"
            bucket.secret_key = "key"
            {etcd}""")
        return home

    yield restart
    home.run("shutdown")
    eventually("the supervisor's end", lambda: not home.processes())
    home.silent_dns.close()


@pytest.fixture
def plain(servers, tmp_path):
    etcd = PlainEtcd(tmp_path / "plain")
    yield etcd
    etcd.stop()


def test_a_wrong_setting_is_named(etcd, join, tmp_path):
    etcd.add_user("narrow", "/small/")
    etcd.add_user("elsewhere", "/other/")
    issue(tmp_path, "stranger", "/CN=airlock")
    identity = (etcd.folder / "nameless.pem").read_text()
    (tmp_path / "windows.pem").write_text("\ufeff" + identity, newline="\r\n")
    right = {
        "endpoints": [f"{member.url}/" for member in etcd.members],
        "ca_file": f"{etcd.folder}/ca.crt",
        "identity_file": "../windows.pem",
        "user": "narrow",
        "password": PASSWORD,
    }

    def settings(**changes):
        return "\n".join(
            f"etcd.{name} = {json.dumps(value)}" for name, value in (right | changes).items() if value
        )

    for changes, words in [
        ({"ca_file": "../stranger.crt"}, "cluster.etcd.ca_file"),
        ({"ca_file": None}, "cluster.etcd.ca_file"),
        ({"ca_file": "config.toml"}, 'ca_file: "config.toml" has no certificate'),
        ({"identity_file": None}, "set cluster.etcd.identity_file"),
        ({"identity_file": "../stranger.pem"}, "set cluster.etcd.identity_file"),
        ({"identity_file": "../stranger.crt"}, "has no private key"),
        ({"password": "mistyped"}, "check cluster.etcd.user and cluster.etcd.password"),
        ({"password": None}, "give both `user` and `password`"),
        ({"user": "elsewhere"}, "may read and write the prefix"),
        ({"endpoints": [etcd.url.replace("https", "http")]}, "`http` or `https`"),
        ({"endpoints": ["etcd.example.com:2379"]}, "give endpoints such as"),
        ({"endpoints": ["https://narrow:mistyped@etcd.example.com"]}, "give that as `user` and `password`"),
    ]:
        refusal = join(settings(**changes)).run("node", "ls").stderr
        print(refusal.strip())
        assert words in refusal
        assert "mistyped" not in refusal

    home = join(settings())
    home.airlock("key", "create")
    assert len(key_ids(home)) == 1


def test_a_node_with_a_certificate_and_a_password_logs_in_once_authentication_is_on(etcd, join):
    etcd.add_user("early", "/early/")
    etcd.call("auth/disable")
    etcd.has_auth = False
    try:
        home = join(etcd.settings(2).replace('"airlock"', '"early"'), name="early")
        home.airlock("key", "create")
    finally:
        etcd.call("auth/enable")
        etcd.has_auth = True
    home.airlock("key", "create")
    assert logged(home, FENCED) == 0


def test_a_node_of_a_shared_etcd_stays_current_and_renews_its_login(join, plain):
    plain.add_user("narrow", "/small/")
    home = join(f'{plain.settings()}\netcd.user = "narrow"\netcd.password = "{PASSWORD}"')
    home.airlock("key", "create")
    plain.enable_auth()
    home.airlock("key", "create")
    # This ends the user's tokens.
    plain.call("auth/user/changepw", name="narrow", password=PASSWORD)
    home.airlock("key", "create")
    assert (len(key_ids(home)), logged(home, LOADED)) == (3, 1)

    # These make revisions that bring the node no event, for longer than its fence stays open.
    for _ in range(10):
        plain.call("kv/put", key=encode("/other"))
        time.sleep(1)
    assert logged(home, FENCED) == 0
    assert "set cluster.etcd.user" in join(plain.settings()).run("node", "ls").stderr


def test_a_node_follows_an_etcd_that_is_put_back_to_a_copy(join, plain, tmp_path):
    home = join(plain.settings())
    home.airlock("key", "create")
    saved = key_ids(home)
    with plain.frozen():
        shutil.copytree(plain.folder, tmp_path / "copy")
    for _ in range(5):
        home.airlock("key", "create")
    plain.stop()
    plain.folder = tmp_path / "copy"
    plain.start()
    eventually("the earlier keys", lambda: key_ids(home) == saved)
    home.airlock("key", "create")
    assert len(key_ids(home)) == 2


def test_a_key_sees_no_details_of_etcds_refusal(cluster):
    node = cluster.nodes[0]
    cluster.etcd.call("auth/user/revoke", name="airlock", role="airlock")
    try:
        refusal = node.api("POST", "/secrets", {"name": "refused", "value": "made-up"})
    finally:
        cluster.etcd.call("auth/user/grant", user="airlock", role="airlock")
    message = "the cluster's etcd refused this node, whose log tells its operator why"
    assert (refusal.status, refusal.json()["message"]) == (503, message)
    assert logged(node.home, "may read and write the prefix")


class Lossy(socketserver.ThreadingTCPServer):
    """A way to the plain etcd. A connection stops answering once it has carried one of the given words."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.requests, self.replies = [], []

    def finish_request(self, client, _):
        silent = threading.Event()

        def carry(source, sink, words):
            with contextlib.suppress(OSError):
                while data := source.recv(1 << 16):
                    if any(word in data for word in words):
                        silent.set()
                    if source is client or not silent.is_set():
                        sink.sendall(data)

        with socket.create_connection((PLAIN_ETCD, 2379)) as etcd:
            threading.Thread(target=carry, args=(etcd, client, self.replies), daemon=True).start()
            carry(client, etcd, self.requests)


def test_a_write_whose_answer_is_lost_is_not_sent_again(join, plain):
    lossy = Lossy()
    lossy.requests.append(b"/records/key/")
    with serving(lossy) as port:
        home = join(f'etcd.endpoints = ["http://127.0.0.1:{port}", "{plain.url}"]')
        assert "etcd did not answer" in home.run("key", "create").stderr
        eventually("the key", lambda: key_ids(home))
        stored = plain.call(
            "kv/range", key=encode("/small/records/key/"), range_end=encode("/small/records/l")
        )
        assert [pair["version"] for pair in stored["kvs"]] == ["1"]
        home.airlock("key", "create")


def test_a_create_whose_answer_from_etcd_is_lost_keeps_its_vm(join, plain):
    lossy = Lossy()
    with serving(lossy) as port:
        home = join(f'etcd.endpoints = ["http://127.0.0.1:{port}", "{plain.url}"]')
        home.airlock("run", "--", "true")
        with Server(home, "--allow-emulation") as server:
            lossy.requests.append(b"/claims/")
            headers = {"X-API-Key": server.key, "Idempotency-Key": "once"}
            made = server.request("POST", "/sandboxes", headers, {"timeout": DEADLINE})
            assert (made.status, logged(home, "did not answer in time") > 0) == (201, True), made.body
            sandbox = made.json()["sandboxID"]
            assert home.airlock("exec", sandbox, "--", "echo", "kept") == "kept"
            assert server.api("DELETE", f"/sandboxes/{sandbox}").status == 204


def test_a_node_that_is_given_the_right_keys_joins_only_after_a_restart(join, plain):
    home = join(plain.settings())
    home.airlock("key", "create")
    file = home.state / "keys/secrets.key"
    right = file.read_bytes()
    file.write_bytes(bytes(len(right)))
    assert "keys" in join(plain.settings()).run("node", "ls").stderr
    file.write_bytes(right)
    joins = logged(home, JOINED)
    # This waits for many of the node's tries.
    assert ("keys" in home.run("node", "ls").stderr, logged(home, JOINED)) == (True, joins)
    assert len(key_ids(join(plain.settings()))) == 1


def test_a_node_whose_watch_stalls_stops_serving_and_catches_up_after_a_compaction(join, plain):
    # The first page is too large for one message, and the keys fill several more.
    for number in range(14):
        plain.call("kv/put", key=encode(f"/small/large/{number}"), value=encode("x" * 1_400_000))
    ids = {f"k{number}" for number in range(400)}
    for start in range(4):
        puts = [
            {
                "key": encode(f"/small/records/key/{name}"),
                "value": encode(json.dumps({"id": name, "owner": "team", "hash": name, "created_ms": 1})),
            }
            for name in sorted(ids)[start::4]
        ]
        plain.call("kv/txn", success=[{"request_put": put} for put in puts])

    lossy = Lossy()
    with serving(lossy) as port:
        home = join(f'etcd.endpoints = ["http://127.0.0.1:{port}"]')
        assert key_ids(home) == ids
        lossy.replies += [b"/records/key/", b"/beacon"]
        plain.call("kv/deleterange", key=encode("/small/records/key/k7"))
        eventually("the fence", lambda: logged(home, FENCED))
        assert logged(home, "its watch has stalled")

        revision = plain.call("kv/put", key=encode("/other"))["header"]["revision"]
        plain.call("kv/compaction", revision=revision)
        lossy.replies.clear()
        assert key_ids(home) == ids - {"k7"}
        assert (logged(home, JOINED), logged(home, "it has compacted") > 0) == (1, True)
