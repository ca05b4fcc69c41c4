"""A home that holds more than its quotas allow still uses, replaces and removes all of it."""

import released
from harness import BINARY, DEADLINE, Server
from test_sdk_template import build, run

PLAN = {"fromTemplate": "base", "steps": [{"type": "RUN", "args": ["echo built >/var/tmp/built"]}]}
COUNTS = "[quota.default]\nsnapshots = 1\ntemplates = 1\nsecrets = 1\n"


def test_only_more_is_refused(home):
    def ok(method, path, body=None):
        reply = server.api(method, path, body)
        assert reply.status < 300, reply.body
        return reply.json() if reply.body else None

    def assert_refused(resource, path, body):
        reply = server.api("POST", path, body)
        assert (reply.status, reply.headers["should-retry"]) == (429, "false")
        assert f"quota for {resource}" in reply.json()["message"]

    released.install(home, released.binary())
    server = Server(home)
    with server:
        build(server, "app", PLAN)
        ok("POST", "/templates/tags", {"target": "app", "tags": ["one", "two"]})
        for name in ["one", "two"]:
            ok("POST", "/secrets", {"name": name, "value": "old"})
        sandbox = ok("POST", "/sandboxes", {"templateID": "app", "timeout": 6 * DEADLINE})["sandboxID"]
        home.airlock("exec", sandbox, "--", "sh", "-c", "echo kept >/dev/shm/note")
        snapshots = [ok("POST", f"/sandboxes/{sandbox}/snapshots", {})["snapshotID"] for _ in range(2)]
        ok("POST", f"/sandboxes/{sandbox}/pause")

    released.install(home, BINARY)
    home.airlock("restart")
    home.configure(COUNTS)
    server.start()
    with server:
        assert_refused("snapshots", f"/sandboxes/{sandbox}/snapshots", {})
        assert_refused("templates", "/templates/tags", {"target": "app", "tags": ["three"]})
        assert_refused("secrets", "/secrets", {"name": "three", "value": "new"})
        build(server, "app", PLAN)
        assert run(home, server, "app:one", "cat /var/tmp/built") == ["built"]
        assert run(home, server, snapshots[0], "cat /dev/shm/note") == ["kept"]

        home.configure(f"{COUNTS}storage = '100M'")
        assert_refused("storage", "/sandboxes", {"templateID": "app"})
        ok("POST", "/templates/tags", {"target": "app", "tags": ["one"]})
        ok("POST", "/secrets/one", {"value": "new"})
        for _ in range(2):
            ok("POST", f"/sandboxes/{sandbox}/connect", {"timeout": DEADLINE})
            assert home.airlock("exec", sandbox, "--", "cat", "/dev/shm/note") == "kept"
            ok("POST", f"/sandboxes/{sandbox}/pause")

        made = [f"/sandboxes/{row['sandboxID']}" for row in ok("GET", "/v2/sandboxes")]
        for path in [
            *made,
            *(f"/templates/{name}" for name in [*snapshots, "app"]),
            "/secrets/one",
            "/secrets/two",
        ]:
            ok("DELETE", path)
        ok("POST", "/secrets", {"name": "three", "value": "new"})
        ok("POST", "/sandboxes", {"templateID": "base"})
