"""What an owner's requests may cost: their rate, what they hold open, and the records that they write."""

import contextlib
import gzip
import http.client
import json
import os
import resource
import select
import signal
import socket
import time
from urllib.parse import urlsplit

import e2b
import pytest

from harness import DEADLINE, Server, configured, eventually, sh

pytestmark = pytest.mark.newest

MIB = 1 << 20
MAX_OPEN = 4096
MAX_ANONYMOUS = 2048
LARGE = {"large": "x" * (14 * MIB // 10)}


def told(reply):
    return reply.status, reply.headers["Should-Retry"], "Retry-After" in reply.headers


def refused(send, tries):
    """Gives the first reply that is a 429, and how many came before it."""
    for passed in range(tries):
        if (reply := send()).status == 429:
            return reply, passed
        assert reply.status < 500, reply.body
    pytest.fail(f"none of {tries} requests was refused")


def answered(links):
    """Those of the sockets on which the server has said something, or hung up."""
    poller = select.poll()
    for link in links:
        poller.register(link, select.POLLIN)
    ready = {descriptor for descriptor, _ in poller.poll(0)}
    return [link for link in links if link.fileno() in ready]


@contextlib.contextmanager
def connections(server, count, data=b""):
    """Opens connections, and sends `data` on each. The server may refuse it halfway."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with contextlib.ExitStack() as stack:
        links = []
        for _ in range(count):
            links.append(stack.enter_context(socket.create_connection(("127.0.0.1", server.port), DEADLINE)))
            with contextlib.suppress(ConnectionError):
                links[-1].sendall(data)
        yield links


def unfinished(key, body):
    """A request that lacks its last byte."""
    head = f"POST /secrets HTTP/1.1\r\nHost: a\r\nX-API-Key: {key}\r\nContent-Length: {len(body) + 1}\r\n\r\n"
    return head.encode() + body


@pytest.mark.short
def test_the_rate_binds_one_owners_control_plane_and_the_sdk_waits_it_out(home, server):
    with (
        configured(home, "[quota.hasty]\nrequests = 1"),
        e2b.Sandbox.create(api_key=(key := home.airlock("key", "create", "--owner", "hasty"))) as sandbox,
    ):
        reply, passed = refused(lambda: server.api("GET", "/secrets", key=key), 200)
        assert (told(reply), passed >= 9) == ((429, "true", True), True)
        assert "quota for requests is 1 a second" in reply.json()["message"]
        assert all(sandbox.files.exists("/etc") for _ in range(30))
        assert {server.api("GET", "/secrets").status for _ in range(30)} == {200}
        assert sandbox.get_info().sandbox_id == sandbox.sandbox_id


def test_open_requests_and_bodies_are_bounded_for_each_owner(home, server):
    key = home.airlock("key", "create")

    def status(body, key):
        return server.api("POST", "/secrets", {"name": "", "value": body}, key).status

    with connections(server, MAX_OPEN + 5, unfinished(key, b"")) as links:
        eventually("five refusals", lambda: len(answered(links)) == 5)
        assert all(link.recv(100).startswith(b"HTTP/1.1 429") for link in answered(links))
        assert [status("", key), status("", server.key)] == [429, 400]
    eventually("room for a request", lambda: status("", key) == 400)

    with connections(server, 140, unfinished(key, b" " * (2 * MIB - 1))) as links:
        eventually("the refusal of all beyond 256 MiB", lambda: len(answered(links)) >= 12)
        assert len(answered(links)) < 40
        assert [status("", key), status("x" * MIB, server.key)] == [400, 400]
    eventually("room for a body", lambda: status("x" * MIB, key) == 400)


def test_callers_with_no_key_push_out_only_each_other(server):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=DEADLINE)) as kept:

        def status():
            kept.request("GET", "/secrets", headers={"X-API-Key": server.key})
            with kept.getresponse() as reply:
                reply.read()
                return reply.status

        assert status() == 200
        with connections(server, MAX_ANONYMOUS + 100) as links:
            eventually("the end of the oldest", lambda: answered(links) == links[:100])
            assert [status(), server.api("GET", "/secrets").status] == [200, 200]


def test_a_form_is_read_in_constant_memory(server, sandbox):
    def send(body):
        headers = {"Content-Type": "multipart/form-data; boundary=b", "Content-Encoding": "gzip"}
        return server.request("POST", sandbox.upload_url("form"), headers, gzip.compress(body))

    def field(name, data):
        return b'--b\r\nContent-Disposition: form-data; name="%b"; filename="f"\r\n\r\n%b\r\n' % (name, data)

    form = field(b"other", b"x" * 3 * MIB) + field(b"file", b"data") + b"--b--\r\n"
    assert (send(form).status, sandbox.files.read("form")) == (200, "data")
    reply = send(b"x" * 64 * MIB + form)
    assert (reply.status, "1 MiB" in reply.json()["message"]) == (400, True)
    assert {send(form[:length]).status for length in [0, 20, MIB, len(form) - 12]} == {400}


def test_wrong_signatures_stop_costing_searches(home, sandbox):
    sandbox.files.write("signed", "data")
    url = sandbox.download_url("signed")
    with Server(home) as own:
        assert own.request("GET", url).body == b"data"
        for malformed in [url + "x", sandbox.download_url("signed", use_signature_expiration=-10)]:
            assert {own.request("GET", malformed).status for _ in range(150)} == {401}
        reply, passed = refused(lambda: own.request("GET", url.replace("path=signed", "path=other")), 2000)
        assert (told(reply), passed >= 100) == ((429, "true", True), True)
        assert own.request("GET", url, {"Host": sandbox.get_host(49983)}).body == b"data"
        elsewhere = http.client.HTTPConnection("127.0.0.1", own.port, DEADLINE, ("127.0.0.2", 0))
        with contextlib.closing(elsewhere):
            elsewhere.request("GET", f"/files?{urlsplit(url).query}")
            assert elsewhere.getresponse().read() == b"data"


def test_large_metadata_and_many_timeouts_are_bounded(home, server):
    key = home.airlock("key", "create", "--owner", "wordy")
    # The record is then over both limits, as one from before they existed may be.
    sandbox = e2b.Sandbox.create(api_key=key, metadata=LARGE, timeout=DEADLINE)
    path = f"/sandboxes/{sandbox.sandbox_id}"
    with configured(home, '[quota.wordy]\nrecords = "1M"\nrequests = 300'):
        timeouts = iter(range(10_000, 1_000_000, 1000))
        acknowledged = []

        def set_timeout():
            reply = server.api("POST", f"{path}/timeout", {"timeout": next(timeouts)}, key)
            if reply.status == 204:
                acknowledged.append(server.api("GET", path, key=key).json()["endAt"])
            return reply

        # A new rate takes up to a second to apply.
        time.sleep(1)
        began = time.monotonic()
        reply, passed = refused(set_timeout, 100)
        assert (told(reply), "less metadata" in reply.json()["message"]) == ((429, "true", True), True)
        assert 2 <= passed <= 1 + (10 + time.monotonic() - began) * 300 * 1024 / len(LARGE["large"])
        assert server.api("GET", path, key=key).json()["endAt"] == acknowledged[-1]

        sandbox.pause(retries=20)
        sandbox.connect(retries=20).set_timeout(DEADLINE, retries=20)
        assert sh(sandbox, "echo still") == "still"

    for quota, method, route, body in [
        ("1M", "POST", "/sandboxes", {}),
        ("2M", "POST", f"{path}/fork", {}),
        ("2M", "POST", f"{path}/snapshots", {}),
        ("1M", "PUT", f"{path}/network", {"allowOut": ["api.test"]}),
        ("1M", "POST", "/secrets", {"name": "a", "value": "b"}),
    ]:
        with configured(home, f'[quota.wordy]\nrecords = "{quota}"'):
            time.sleep(1)
            reply = server.api(method, route, body, key)
            assert told(reply) == (429, "false", False), route
            assert "quota for records" in reply.json()["message"]
    with configured(home, '[quota.wordy]\nrecords = "1M"'):
        assert sandbox.kill()
        assert e2b.Sandbox.create(api_key=key).kill()


def test_each_thing_in_a_record_has_a_limit(server, create):
    def rules(hosts, headers):
        return {"rules": {host: [{"transform": {"headers": headers}}] for host in hosts}}

    # This is all that E2B allows.
    most = rules([f"h{at}.test" for at in range(10)], {f"h{at:063}": "v" * 2048 for at in range(20)})
    assert server.api("POST", "/sandboxes", {"network": most}).status == 201
    for network, words in [
        (rules(["a.test"], {"a": "v" * 16_385}), "16 KiB"),
        (rules(["a.test"], {"a" * 513: "v"}), "512"),
        (rules(["a" * 513], {}), "512"),
        (rules(["a.test"], {f"h{at}": "v" for at in range(4097)}), "4096"),
        ({"maskRequestHost": "a" * 513}, "maskRequestHost"),
    ]:
        reply = server.api("POST", "/sandboxes", {"network": network})
        assert (reply.status, words in reply.json()["message"]) == (400, True), words
    reply = server.request("POST", "/sandboxes", {"X-API-Key": server.key, "Idempotency-Key": "a" * 256}, {})
    assert (reply.status, "255" in reply.json()["message"]) == (400, True)


def test_a_hung_guest_shows_as_hung_while_it_gets_timeouts(home, create):
    sandbox = create()

    def details():
        return json.loads(home.airlock("inspect", "--json", sandbox.sandbox_id))

    def is_hung():
        sandbox.set_timeout(DEADLINE)
        time.sleep(3)
        return details()["state"] == "hung"

    vmm = details()["vmm_pid"]
    with configured(home, '[limits]\nhang_after = "8s"'):
        os.kill(vmm, signal.SIGSTOP)
        try:
            eventually("the hang", is_hung)
        finally:
            os.kill(vmm, signal.SIGCONT)
    eventually("an answer", lambda: details()["state"] == "running")


def test_key_ls_and_the_metrics_show_each_owners_use_beside_its_quota(home, server):
    with configured(home, "[quota.shown]\nsandboxes = 1\nmemory = '1G'\nrequests = 0"):
        key = home.airlock("key", "create", "--owner", "shown")
        assert server.api("GET", "/sandboxes", key=key).status == 429

    def row():
        return next(row for row in json.loads(home.airlock("key", "ls", "--json")) if row["owner"] == "shown")

    with configured(home, "[quota.shown]\nsandboxes = 1\nmemory = '1G'"):
        eventually("the usual rate", lambda: server.api("GET", "/sandboxes", key=key).status == 200)
        made = server.api("POST", "/sandboxes", {"memoryMB": 256}, key).json()["sandboxID"]
        usage = row()["usage"]
        assert usage["memory"] == {"used": 256 * MIB, "limit": 1024 * MIB}
        assert usage["cpus"]["limit"] is None
        assert usage["records"]["used"] > 0
        assert "sandboxes 1/1" in home.airlock("key", "ls")
        metrics = dict(line.rsplit(" ", 1) for line in home.airlock("metrics").splitlines())
        assert metrics['airlock_owner_used{owner="shown",resource="memory"}'] == str(256 * MIB)
        assert metrics['airlock_owner_limit{owner="shown",resource="sandboxes"}'] == "1"
        refused_count = int(metrics['airlock_owner_requests_refused_total{owner="shown"}'])
        assert 1 <= refused_count == int(metrics['airlock_owner_requests_total{owner="shown"}']) - 2
        assert server.api("DELETE", f"/sandboxes/{made}", key=key).status == 204
        eventually("the release", lambda: row()["usage"]["memory"]["used"] == 0)
    home.airlock("key", "rm", row()["id"])
