"""The way out: allow and deny lists, header rules and secrets. All names are pinned to loopback."""

import http.server
import json
import ssl
import types

import e2b
import pytest

from harness import serving, sh

VALUE = "the-value-of-the-secret"


@pytest.fixture(scope="module")
def upstream(home, certificate):
    """An HTTPS server at api.test and other.test, which records requests' headers and echoes them."""
    seen = []

    class Echo(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers)
            body = str(self.headers).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    listener = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Echo)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate.chain, certificate.key)
    listener.socket = tls.wrap_socket(listener.socket, server_side=True)
    home.configure(
        f'ca_files = ["{certificate.authority}"]\n'
        'hosts = { "api.test" = "127.0.0.1", "other.test" = "127.0.0.1" }'
    )
    with serving(listener) as port:
        yield types.SimpleNamespace(seen=seen, port=port, api=f"api.test:{port}", other=f"other.test:{port}")
    home.configure("")


@pytest.fixture
def secret():
    yield e2b.Secret.create("token", VALUE, metadata={"team": "a"})
    e2b.Secret.destroy("token")


def reaches(sandbox, host, scheme="https"):
    return sh(sandbox, f"curl -sko /dev/null -w '%{{http_code}}' {scheme}://{host} || true") != "000"


def header_rules(host, **headers):
    return {host: [{"transform": {"headers": headers}}]}


def test_the_default_is_open_and_can_be_shut(home, create):
    def allowed(sandbox):
        return json.loads(home.airlock("inspect", "--json", sandbox.sandbox_id))["allow"]

    assert allowed(create()) == ["*:*"]
    assert allowed(create(allow_internet_access=False)) == []


def test_a_pinned_name_is_reached_only_if_it_is_allowed(upstream, create):
    sandbox = create(network={"allow_out": ["api.test"]})
    assert (reaches(sandbox, upstream.api), reaches(sandbox, upstream.other)) == (True, False)


def test_allow_beats_deny_and_an_update_replaces_all(upstream, create):
    sandbox = create(network={"allow_out": ["api.test"], "deny_out": [e2b.ALL_TRAFFIC]})
    assert reaches(sandbox, upstream.api)
    sandbox.update_network({"allow_out": ["other.test"], "deny_out": [e2b.ALL_TRAFFIC]})
    assert (reaches(sandbox, upstream.api), reaches(sandbox, upstream.other)) == (False, True)
    assert sandbox.get_info().network["allow_out"] == ["other.test"]


def test_a_sandbox_cannot_reach_the_server(server, upstream, create):
    sandbox = create(network={"allow_out": ["api.test"]})
    assert reaches(sandbox, upstream.api)
    assert not reaches(sandbox, f"api.test:{server.port}", scheme="http")


def test_a_header_rule_allows_nothing(upstream, create):
    sandbox = create(network={"rules": header_rules(upstream.api, Plain="text")})
    assert not reaches(sandbox, upstream.api)


@pytest.mark.short
def test_a_secret_reaches_its_host_and_not_the_guest(upstream, secret, create):
    rules = header_rules(upstream.api, Authorization=f"Bearer {e2b.Secret.fill('token')}", Plain="literal")
    sandbox = create(network={"allow_out": ["api.test", "other.test"], "rules": rules})
    echoed = sh(sandbox, f"curl -fsS -H 'Authorization: mine' https://{upstream.api}; env")
    assert upstream.seen[-1].get_all("Authorization") == [f"Bearer {VALUE}"]
    assert "literal" in echoed
    assert VALUE not in echoed
    assert sandbox.get_info().network["rules"] == header_rules(
        upstream.api, Authorization="Bearer ${e2b.secrets.token}", Plain="***"
    )
    assert reaches(sandbox, upstream.other)
    assert "Authorization" not in upstream.seen[-1]


def test_only_the_narrowest_hosts_header_rules_apply(upstream, create):
    wide = header_rules(f"*.test:{upstream.port}", Key="wide", Extra="wide")
    network = {"allow_out": ["api.test", "other.test"]}
    sandbox = create(network={**network, "rules": wide | header_rules(upstream.api, Key="exact")})

    def sent_to(host):
        assert reaches(sandbox, host)
        return upstream.seen[-1]["Key"], upstream.seen[-1]["Extra"]

    assert (sent_to(upstream.api), sent_to(upstream.other)) == (("exact", None), ("wide", "wide"))
    sandbox.update_network({**network, "rules": wide | {upstream.api: []}})
    assert (sent_to(upstream.api), sent_to(upstream.other)) == ((None, None), ("wide", "wide"))


def test_a_fork_keeps_the_rules_and_sees_a_rotation(upstream, secret, create):
    rules = header_rules(upstream.api, Key=e2b.Secret.fill("token"))
    [fork] = create(network={"allow_out": ["api.test"], "rules": rules}).fork()
    assert e2b.Secret.update("token", "rotated-value").version == secret.version + 1
    sh(fork, f"curl -fsS https://{upstream.api}")
    assert upstream.seen[-1]["Key"] == "rotated-value"


def test_a_snapshot_does_not_carry_its_sources_rules(upstream, secret, create):
    rules = header_rules(upstream.api, Key=e2b.Secret.fill("token"))
    snapshot = create(network={"allow_out": ["api.test"], "rules": rules}).create_snapshot().snapshot_id
    assert reaches(create(snapshot, network={"allow_out": ["api.test"]}), upstream.api)
    assert "Key" not in upstream.seen[-1]
    e2b.Sandbox.delete_snapshot(snapshot)


def test_secrets_are_listed_without_values_and_destroyed(server, secret):
    assert e2b.Secret.list().next_items() == [e2b.Secret.get_info(secret.secret_id)]
    assert e2b.Secret.get_info("token").metadata == {"team": "a"}
    assert VALUE.encode() not in server.api("GET", "/secrets").body
    with pytest.raises(e2b.SecretException, match="409"):
        e2b.Secret.create("token", "again")
    assert e2b.Secret.destroy("token")
    assert not e2b.Secret.exists("token")
