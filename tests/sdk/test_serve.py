"""The commands `serve` and `key`, TLS, and what the server refuses by name."""

import contextlib
import json
import os
import re
import select
import socket
import socketserver
import sys

import pytest

from harness import Home, Server, check_output, eventually, serving

OVER_TLS = """
import sys, e2b
with e2b.Sandbox.create(proxy=sys.argv[1]) as sandbox:
    sandbox.files.write("file", "over TLS")
    print(sandbox.sandbox_id, sandbox.commands.run("cat file").stdout)
"""


@pytest.mark.short
def test_serve_prints_the_variables_to_export(server):
    url = f"http://127.0.0.1:{server.port}"
    assert server.exports == {
        "E2B_API_URL": url,
        "E2B_SANDBOX_URL": url,
        "E2B_VOLUME_API_URL": url,
        "E2B_DOMAIN": f"sbx.localhost:{server.port}",
    }


def test_the_port_closes_with_the_command_and_a_busy_one_is_named(home):
    with Server(home) as second:
        busy = home.run("serve", "--listen", f"127.0.0.1:{second.port}")
        assert (busy.returncode, str(second.port) in busy.stderr) == (125, True)

    def closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", second.port)) != 0

    eventually("the port's closing", closed)


def test_tls_with_routing_by_host_name(home, certificate):
    names = set()

    class Tunnel(socketserver.BaseRequestHandler):
        """A proxy that stands in for wildcard DNS: every name leads to the server."""

        def handle(self):
            names.add(self.request.recv(4096).split()[1].decode())
            with socket.create_connection(("127.0.0.1", secure.port)) as far:
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                peers = {self.request: far, far: self.request}
                with contextlib.suppress(ConnectionError):
                    while data := (ready := select.select(list(peers), [], [])[0][0]).recv(65536):
                        peers[ready].sendall(data)

    with (
        Server(home, "--tls-cert", certificate.chain, "--tls-key", certificate.key) as secure,
        serving(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel)) as proxy,
    ):
        assert list(secure.exports) == ["E2B_DOMAIN"]
        env = {**secure.exports, "E2B_API_KEY": secure.key, "SSL_CERT_FILE": str(certificate.authority)}
        output = check_output(sys.executable, "-c", OVER_TLS, f"http://127.0.0.1:{proxy}", env=env)
    sandbox, text = output.split(maxsplit=1)
    assert text == "over TLS"
    assert names == {f"api.{secure.domain}", f"49983-{sandbox}.{secure.domain}"}


def test_a_bad_certificate_file_is_named(home, certificate):
    ran = home.run(
        "serve", "--listen", "127.0.0.1:0", "--tls-cert", certificate.key, "--tls-key", certificate.key
    )
    assert (ran.returncode, "certificate" in ran.stderr) == (125, True)


@pytest.mark.skipif(os.geteuid() != 0, reason="a network namespace needs root")
def test_beyond_loopback_takes_a_flag_and_contexts_takes_a_token(home):
    (home.path / "apart").mkdir()
    apart = Home(home.path / "apart")
    apart.env["AIRLOCK_BACKEND"] = "qemu"
    # The supervisor listens, so it starts where there is no network but loopback.
    check_output("unshare", "--net", "sh", "-ec", "ip link set lo up; airlock ls", env=os.environ | apart.env)
    try:
        curl = ["nsenter", "--net", "--target", str(apart.processes()[0]), "curl", "-sS"]
        refused = apart.run("serve", "--listen", "0.0.0.0:0")
        assert (refused.returncode, "--allow-emulation" in refused.stderr) == (125, True)
        with Server(apart, "--allow-emulation", address="0.0.0.0") as wide:
            url = f"http://127.0.0.1:{wide.port}"
            key, body = f"X-API-Key: {wide.key}", '{"templateID": "base"}'
            made = json.loads(check_output(*curl, "-H", key, "--json", body, f"{url}/sandboxes"))
            host = f"Host: 49999-{made['sandboxID']}.{wide.domain}"
            assert (
                check_output(*curl, "-H", host, "-o", os.devnull, "-w", "%{http_code}", f"{url}/contexts")
                == "401"
            )
    finally:
        apart.close()


@pytest.mark.short
def test_a_key_is_shown_once_and_stored_as_a_hash(home):
    key = home.airlock("key", "create")
    assert re.fullmatch("e2b_[0-9a-f]{40}", key)
    stored = b"".join(file.read_bytes() for file in home.state.iterdir() if file.is_file())
    assert key[4:].encode() not in stored + home.airlock("key", "ls", "--json").encode()


def test_keys_of_one_owner_share_until_the_last_is_removed(home, server):
    keys = [home.airlock("key", "create", "--owner", "team") for _ in range(2)]
    ids = [row["id"] for row in json.loads(home.airlock("key", "ls", "--json")) if row["owner"] == "team"]
    made = server.api("POST", "/sandboxes", {"templateID": "base"}, keys[0]).json()
    inside = {
        "E2b-Sandbox-Id": made["sandboxID"],
        "E2b-Sandbox-Port": "49983",
        "X-Access-Token": made["envdAccessToken"],
    }

    def statuses():
        by_key = sorted(server.api("GET", f"/sandboxes/{made['sandboxID']}", key=key).status for key in keys)
        return [*by_key, server.request("GET", "/files?path=/etc/hostname", inside).status == 200]

    assert statuses() == [200, 200, True]
    home.airlock("key", "rm", ids[0])
    assert statuses() == [200, 401, True]
    home.airlock("key", "rm", ids[1])
    assert statuses() == [401, 401, False]
    home.airlock("rm", made["sandboxID"])


@pytest.mark.short
@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("readOnly", {"volumeMounts": [{"name": "data", "path": "/data", "readOnly": True}]}),
        ("iam", {"iam": {"tokens": {"a": {"audience": "b", "tokenType": "JWT-SVID"}}}}),
        ("egressProxy", {"network": {"egressProxy": {"address": "other.test:1080"}}}),
        ("dnsServers", {"network": {"dnsServers": ["127.0.0.1"]}}),
        ("httpsPorts", {"network": {"httpsPorts": [8443]}}),
        ("fromTheFuture", {"fromTheFuture": 1}),
    ],
)
def test_create_refuses_what_is_not_implemented(server, name, fields):
    reply = server.api("POST", "/v2/sandboxes", {"templateID": "base", **fields})
    assert (reply.status, name in reply.json()["message"]) == (400, True), reply.body


@pytest.mark.parametrize(
    ("name", "method", "path", "body"),
    [
        ("egressProxy", "PUT", "/sandboxes/{}/network", {"egressProxy": {"address": "other.test:1080"}}),
        ("memory", "POST", "/sandboxes/{}/snapshots", {"memory": False}),
        ("gpuCount", "POST", "/v2/sandboxes/{}/connect", {"gpuCount": 1}),
        (
            "randomizedPlaceholder",
            "POST",
            "/secrets",
            {"name": "a", "value": "b", "randomizedPlaceholder": True},
        ),
    ],
)
def test_other_routes_refuse_what_is_not_implemented(server, sandbox, name, method, path, body):
    reply = server.api(method, path.format(sandbox.sandbox_id), body)
    assert (reply.status, name in reply.json()["message"]) == (400, True), reply.body


@pytest.mark.short
def test_an_unknown_route_is_named_to_those_with_a_key(server):
    reply = server.api("GET", "/teams")
    assert (reply.status, "/teams" in reply.json()["message"]) == (501, True)
    assert server.request("GET", "/teams").status == 401


@pytest.mark.parametrize("body", ["{", "[]", '{"templateID": 1}', '{"templateID": "base", "timeout": -1}'])
def test_a_malformed_body_is_a_client_error(server, body):
    assert server.api("POST", "/sandboxes", body).json()["code"] == 400
