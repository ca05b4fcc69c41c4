"""Three nodes, driven by the E2B SDK."""

import json
import socket
import ssl
import threading
import time

import e2b
import pytest
from websockets.sync.client import connect

from harness import DEADLINE, eventually, listen, sh
from nodes import LEASE
from placement import passed_over

OPEN = {"allow_out": ["api.test"]}


def holder(cluster, sandbox):
    """The node that has it, and then the two others."""
    name = cluster.nodes[0].describe(sandbox)["clientID"]
    return sorted(cluster.nodes, key=lambda node: node.name != name)


def remember(sandbox, word):
    """Keeps a word in a process's memory alone."""
    command = sandbox.commands.run(f"WORD={word} exec sleep 9999", background=True, timeout=0)
    eventually("the process", lambda: recall(sandbox) == word)
    command.disconnect()


def recall(sandbox):
    return sh(sandbox, "grep -hzs ^WORD= /proc/$(pgrep -nx sleep)/environ | tr -d '\\0' | cut -d= -f2")


@pytest.mark.short
def test_a_sandbox_is_made_through_one_node_used_through_another_and_resumed_on_a_third(cluster):
    a, b, c = cluster.nodes
    with passed_over(cluster, b), passed_over(cluster, c):
        sandbox = a.create()
    assert a.held() == {sandbox.sandbox_id: "running"}
    through_b = b.connect(sandbox)
    remember(through_b, "word")
    through_b.files.write("file", "text")
    through_b.pause()
    assert (b.held(), a.held()) == ({}, {sandbox.sandbox_id: "paused"})

    on_c = c.connect(sandbox)
    assert (a.held(), c.held()) == ({}, {sandbox.sandbox_id: "running"})
    assert (recall(on_c), on_c.files.read("file"), recall(sandbox)) == ("word", "text", "word")
    assert [row.sandbox_id for row in e2b.Sandbox.list(**b.options).next_items()] == [sandbox.sandbox_id]


def test_streams_and_signed_urls_pass_through_any_node_and_strangers_do_not(cluster):
    sandbox = cluster.nodes[0].create()
    own, other, _ = holder(cluster, sandbox)
    sandbox = other.connect(sandbox)
    data = bytes(range(256)) * 20_000
    sandbox.files.write("file", data)
    assert other.request("GET", sandbox.download_url("file")).body == data
    host, token = listen(sandbox, 8000), {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}
    link = socket.create_connection(("127.0.0.1", other.port))
    with connect(f"ws://{host}/", sock=link, additional_headers=token, open_timeout=DEADLINE) as messages:
        messages.send("text")
        assert messages.recv(DEADLINE) == "text"

    forged = {"Host": sandbox.get_host(49999), "Airlock-Forwarded": "[1, true]"}
    assert other.request("GET", "/contexts", forged).status == 401
    stranger = own.home.airlock("key", "create")
    eventually("the new key", lambda: other.api("GET", "/sandboxes", key=stranger).status == 200)
    assert other.api("DELETE", f"/sandboxes/{sandbox.sandbox_id}", key=stranger).status == 404

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with (
        context.wrap_socket(socket.create_connection((own.address, 8788))) as peer,
        pytest.raises(ssl.SSLError, match=r"(?i)certificate"),
    ):
        peer.recv(1)


def test_a_create_costs_one_transaction_and_an_exec_none(cluster):
    a = cluster.nodes[0]
    time.sleep(2)
    received = "etcd_network_client_grpc_received_bytes_total"

    def cost(what, work):
        before, bytes_before = cluster.etcd.requests(), cluster.etcd.metric(received)
        result = work()
        time.sleep(0.2)
        spent = [now - then for now, then in zip(cluster.etcd.requests(), before, strict=True)]
        size = cluster.etcd.metric(received) - bytes_before
        print(f"{what}: {spent} transactions and reads, {size:.0f} bytes")
        return spent, result

    spent, sandbox = cost("create", a.create)
    assert spent == [1, 0]
    through = holder(cluster, sandbox)[1].connect(sandbox)
    assert cost("exec", lambda: [sh(sandbox, "true"), sh(through, "true")])[0] == [0, 0]
    cost("first pause", sandbox.pause)
    cost("resume in place", lambda: holder(cluster, sandbox)[0].connect(sandbox))
    cost("second pause", sandbox.pause)
    cost("resume elsewhere", lambda: holder(cluster, sandbox)[1].connect(sandbox))
    assert (
        cost("kill", lambda: holder(cluster, sandbox)[0].api("DELETE", f"/sandboxes/{sandbox.sandbox_id}"))[
            0
        ][0]
        == 1
    )


def test_a_second_pause_sends_little(cluster):
    sandbox = cluster.nodes[0].create()
    node, sent = holder(cluster, sandbox)[0], []
    for word in ["one", "two"]:
        sh(node.connect(sandbox), f"echo {word} >file")
        before, start = node.metric("uploaded_bytes_total"), time.monotonic()
        sandbox.pause()
        sent.append(node.metric("uploaded_bytes_total") - before)
        print(f"a pause sent {sent[-1]:.0f} bytes, in {time.monotonic() - start:.2f} s")
    assert sent[1] < sent[0] / 10
    start = time.monotonic()
    assert sh(holder(cluster, sandbox)[1].connect(sandbox), "cat file") == "two"
    print(f"a resume on another node and a command took {time.monotonic() - start:.2f} s")


def test_templates_and_secrets_are_shared_and_forks_spread(cluster, tmp_path):
    a, b, c = cluster.nodes
    (tmp_path / "file").write_text("built")
    template = e2b.Template(file_context_path=tmp_path).from_base_image().copy("file", "/file")
    e2b.Template.build(template, "app", **a.options)
    e2b.Secret.create("token", "the-secret-value", **b.options)
    eventually("the secret", lambda: e2b.Secret.exists("token", **c.options))
    source = c.create("app")
    remember(source, "word")
    children = source.fork(count=6)
    assert len({a.describe(child)["clientID"] for child in children}) > 1
    assert [(recall(child), child.files.read("/file")) for child in children] == [("word", "built")] * 6
    assert a.api("GET", "/snapshots").json() == []

    keys = [(a.home.state / "keys" / name).read_bytes() for name in ["secrets.key", "tokens.key"]]
    stored = b"".join(file.read_bytes() for file in cluster.etcd.folder.rglob("db"))
    assert b"/token" in stored
    assert not any(
        text in stored
        for text in [b"the-secret-value", a.key.encode(), *keys, *(key.hex().encode() for key in keys)]
    )

    # Builds, samples and logs are each on one node, and every node serves them.
    ids = [child.sandbox_id for child in children]
    gone = ids.pop()
    children[-1].kill()
    for node in cluster.nodes:
        [build] = e2b.Template.list_builds("app", **node.options).next_items()
        assert node.api("GET", f"/templates/app/builds/{build.build_id}/logs").json()["logs"]
        samples = node.api("GET", f"/sandboxes/metrics?sandbox_ids={','.join(ids)}").json()
        assert samples["sandboxes"].keys() == set(ids)
        for sandbox, word in [(ids[0], "download"), (gone, "removed")]:
            assert node.api("GET", f"/v2/sandboxes/{sandbox}/logs?search={word}").json()["logs"]
    assert e2b.Template.delete("app", **c.options)


def test_a_drained_node_gives_its_sandboxes_away(cluster):
    a = cluster.nodes[0]
    sandbox = a.create()
    own, other, _ = holder(cluster, sandbox)
    remember(sandbox, "word")
    moved = other.home.airlock("node", "drain", own.name).split()
    assert (moved, own.held()) == ([sandbox.sandbox_id, a.describe(sandbox)["clientID"]], {})
    assert (a.describe(sandbox)["state"], recall(sandbox)) == ("running", "word")
    assert a.states()[own.name] == "draining"
    assert a.describe(own.create())["clientID"] != own.name
    own.home.airlock("node", "drain", "--undo")


def test_every_acknowledged_snapshot_outlives_its_node(cluster):
    a, b, c = cluster.nodes
    for node in [b, c]:
        node.home.airlock("node", "drain")
    paused, checkpointed, unsaved = (a.create() for _ in range(3))
    for node in [b, c]:
        node.home.airlock("node", "drain", "--undo")
    remember(paused, "paused")
    paused.pause()
    remember(checkpointed, "checkpointed")
    snapshot = checkpointed.create_snapshot().snapshot_id
    sh(checkpointed, "touch later")
    assert len(a.held()) == 3

    a.kill()
    try:
        eventually("the loss", lambda: b.states()["a"] == "lost")
        listed = {row["sandboxID"]: row["lost"] for row in c.api("GET", "/v2/sandboxes").json()}
        assert listed == {paused.sandbox_id: False, checkpointed.sandbox_id: True, unsaved.sandbox_id: True}
        assert (recall(b.connect(paused)), recall(b.create(snapshot))) == ("paused", "checkpointed")
        back = c.connect(checkpointed)
        assert (recall(back), back.files.exists("later")) == ("checkpointed", False)
        with pytest.raises(e2b.SandboxException, match="has no snapshot"):
            c.connect(unsaved)
        assert e2b.Sandbox.kill(unsaved.sandbox_id, **b.options)
    finally:
        a.start()
    assert a.held() == {}
    assert e2b.Sandbox.delete_snapshot(snapshot, **a.options)


def test_a_node_that_is_cut_off_stops_before_another_takes_over_and_rejoins(cluster, upstream):
    sandbox = cluster.nodes[0].create(network=OPEN)
    own, other, _ = holder(cluster, sandbox)
    [untouched] = sandbox.fork()
    untouched.pause()
    remember(own.connect(untouched), "untouched")
    sandbox = own.connect(sandbox)
    snapshot = sandbox.create_snapshot().snapshot_id
    # It begins after the snapshot, so only the old copy calls.
    calling = sandbox.commands.run(
        f"while sleep 0.2; do curl -s {upstream.url}; done", background=True, timeout=0
    )
    eventually("a call", lambda: upstream.seen)

    with own.cut_off():
        take = f"/sandboxes/{sandbox.sandbox_id}/connect"
        eventually("the take-over", lambda: other.api("POST", take, {"timeout": DEADLINE}).status == 201)
        calls = len(upstream.seen)
        assert own.api("GET", "/sandboxes").status == 503
        assert own.held()[sandbox.sandbox_id] == "running"
        assert "no lease" in own.home.run("exec", sandbox.sandbox_id, "--", "true").stderr
        with pytest.raises(Exception, match=r".+"):
            calling.wait()
        log = [
            json.loads(line)
            for line in own.home.airlock("egress", "log", "--json", sandbox.sandbox_id).splitlines()
        ]
        refused = min(entry["time"] for entry in log if "no lease" in json.dumps(entry))
        assert all(
            entry["time"] <= refused
            for entry in log
            if entry["verdict"] == "allowed" and entry["kind"] == "connect"
        )
        stopped = next(entry for entry in supervisor_log(own) if "lease may have run out" in entry["message"])
        taken = next(entry for entry in supervisor_log(other) if entry["message"] == "arrived")
        assert stopped["timestamp"] < taken["timestamp"]

    eventually("the rejoining", lambda: own.api("GET", "/sandboxes").status == 200)
    assert (own.held(), len(upstream.seen)) == ({untouched.sandbox_id: "running"}, calls)
    assert (recall(untouched), sh(sandbox, "hostname")) == ("untouched", sandbox.sandbox_id)
    assert e2b.Sandbox.delete_snapshot(snapshot, **own.options)


def supervisor_log(node):
    """Newest first."""
    return map(json.loads, reversed((node.home.state / "supervisor.log").read_text().splitlines()))


def test_an_outage_of_etcd_refuses_new_work_and_loses_nothing(cluster):
    a, b, c = cluster.nodes
    sandbox = a.create()
    remember(sandbox, "word")
    command = sandbox.commands.run(
        "until test -e go; do sleep 0.2; done; echo done", background=True, timeout=0
    )
    # A create that two nodes tried in turn would outlast this lane's short lease.
    with passed_over(cluster, b), passed_over(cluster, c), cluster.etcd.frozen():
        end = time.monotonic() + LEASE - 1
        refusal = a.api("POST", "/sandboxes", {})
        message = refusal.json()["message"]
        assert (refusal.status, "etcd" in message, "10.77" in message) == (503, True, False)
        time.sleep(max(0, end - time.monotonic()))
    sh(sandbox, "touch go")
    assert command.wait().stdout == "done\n"
    # The refused create may have reached etcd as it woke.
    eventually("one sandbox", lambda: len(a.api("GET", "/v2/sandboxes").json()) == 1)

    cluster.etcd.stop()
    try:
        eventually("the fence", lambda: "no lease" in a.api("GET", "/sandboxes").body.decode())
    finally:
        cluster.etcd.start()
    eventually(
        "the rejoining", lambda: all(node.api("GET", "/sandboxes").status == 200 for node in cluster.nodes)
    )
    assert recall(sandbox) == "word"


def test_an_outage_of_the_bucket_fails_a_pause_and_not_its_sandbox(cluster):
    sandbox = cluster.nodes[0].create()
    remember(sandbox, "word")
    cluster.bucket.stop()
    try:
        for work in [sandbox.pause, sandbox.create_snapshot]:
            with pytest.raises(Exception, match=r"503.*bucket"):
                work()
        assert recall(sandbox) == "word"
    finally:
        cluster.bucket.start()
    sandbox.pause()
    assert recall(holder(cluster, sandbox)[1].connect(sandbox)) == "word"


def test_garbage_is_collected_beside_uploads(cluster):
    sandbox = cluster.nodes[0].create()
    own, other, third = holder(cluster, sandbox)
    remember(sandbox, "word")
    done, collections = threading.Event(), []

    def collect():
        while not done.is_set():
            collections.append(third.home.run("gc").returncode)

    collector = threading.Thread(target=collect)
    collector.start()
    try:
        for node in [other, own, other, own]:
            sh(sandbox, "head -c 2M /dev/urandom >file")
            sandbox.pause()
            assert recall(node.connect(sandbox)) == "word"
    finally:
        done.set()
        collector.join()
    assert collections.count(0) > 4
    sandbox.kill()
    freed = [json.loads(third.home.airlock("gc", "--json"))["freed_bytes"] for _ in range(2)]
    assert freed[0] > 10 << 20
    assert freed[1] == 0
