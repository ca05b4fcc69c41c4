"""Walks every route of the OpenAPI document as a stranger, and checks the document against the server."""

import re
import types

import e2b
import jsonschema
import pytest
import yaml

from harness import DEADLINE, ROOT, sh

pytestmark = pytest.mark.short

DOCUMENT = yaml.safe_load((ROOT / "docs/openapi.yaml").read_text())
OPERATIONS = [
    (method.upper(), path, operation)
    for path, item in DOCUMENT["paths"].items()
    for method, operation in item.items()
    if method != "parameters"
]
CONTROL = [(method, path) for method, path, operation in OPERATIONS if operation["tags"] == ["control"]]
INSIDE = [(method, path) for method, path, operation in OPERATIONS if operation["tags"] == ["sandbox"]]
CONTENT = [(method, path) for method, path, operation in OPERATIONS if operation["tags"] == ["volume"]]
WRONG_KEY = "e2b_" + "0" * 40


@pytest.fixture(scope="module")
def victim(server):
    """One of each thing that an owner can have."""
    with e2b.Sandbox.create(timeout=3 * DEADLINE) as sandbox:
        sandbox.files.write("private", "of the victim")
        snapshot = sandbox.create_snapshot().snapshot_id
        secret = e2b.Secret.create("victims-secret", "its-value")
        e2b.Template.build(e2b.Template().from_template("base"), "victims-template")
        build = server.api("POST", "/v3/templates", {"name": "victims-template"}).json()["buildID"]
        volume = e2b.Volume.create("victims-volume")
        volume.write_file("private", "of the victim")
        yield types.SimpleNamespace(
            sandbox=sandbox, snapshot=snapshot, secret=secret.secret_id, build=build, volume=volume
        )
        # The walks have changed nothing.
        assert sh(sandbox, "cat private") == "of the victim"
        assert e2b.Secret.get_info(secret.secret_id).version == 1
        assert [tag.tag for tag in e2b.Template.get_tags("victims-template")] == ["default"]
        assert not e2b.Template.get_info("victims-template").public
        assert volume.read_file("private") == "of the victim"
        assert e2b.Volume.destroy(volume.volume_id)
        assert e2b.Sandbox.delete_snapshot(snapshot)
        assert e2b.Secret.destroy("victims-secret")
        assert e2b.Template.delete("victims-template")


def aimed(path, victim):
    """The path, with the victim's things in it."""
    if path == "/sandboxes/metrics":
        return f"{path}?sandbox_ids={victim.sandbox.sandbox_id}"
    if "/sandboxes/" in path:
        return path.format(id=victim.sandbox.sandbox_id)
    if "/secrets/" in path:
        return path.format(id=victim.secret)
    if path.startswith("/volume"):
        return path.format(id=victim.volume.volume_id)
    return path.format(id="victims-template", alias="victims-template", build=victim.build, hash="abc")


def body_for(method, path):
    if path.endswith("sandboxes"):
        return {"templateID": "victims-template"}
    if path == "/templates/tags":
        return {"target": "victims-template", "tags": ["default" if method == "DELETE" else "stolen"]}
    if method == "PATCH":
        return {"public": True}
    return {"value": "another"} if "/secrets/" in path else {}


def test_the_document_has_every_route_that_is_served():
    source = ROOT / "host-supervisor/e2b/src"
    routers = "".join(
        (source / name / "mod.rs").read_text() for name in ["control", "envd", "volume_content"]
    )
    served = {("PUT", "/templates/{id}/files/{hash}")}
    for path, handlers in re.findall(r'\.route\("?([^",]+)"?, (.*)', routers):
        methods = re.findall(r"\b(get|post|put|patch|delete)\(", handlers)
        served |= {(method.upper(), "/files" if path == "FILES_ROUTE" else path) for method in methods}
    assert served == {*CONTROL, *INSIDE, *CONTENT}


@pytest.mark.parametrize("key", [None, "", WRONG_KEY])
def test_no_route_answers_without_a_key(server, victim, key):
    headers = {} if key is None else {"X-API-Key": key}
    for method, path in CONTROL + INSIDE + CONTENT:
        reply = server.request(method, aimed(path, victim), headers, body_for(method, path))
        assert (reply.status, reply.json().keys()) == (401, {"code", "message"}), (method, path)


def test_another_owners_key_gets_nothing(home, server, victim):
    key, names = home.airlock("key", "create"), [victim.sandbox.sandbox_id, victim.snapshot, "victims-"]
    for method, path in CONTROL:
        reply = server.api(method, aimed(path, victim), body_for(method, path), key)
        if "/files/" in path:
            # Uploads belong to an owner, whatever template the path names.
            assert reply.status == 401 if method == "PUT" else not reply.json()["present"]
        elif path == "/sandboxes/metrics":
            assert (reply.status, reply.json()) == (200, {"sandboxes": {}})
        elif method == "GET" and "{" not in path:
            assert (reply.status, reply.json()) == (200, []), path
        elif path in {"/secrets", "/v3/templates", "/volumes"}:
            assert (reply.status, any(name.encode() in reply.body for name in names)) == (400, False)
        else:
            assert reply.status == 404, (method, path, reply.body)
    assert server.api("POST", "/sandboxes", {"templateID": victim.snapshot}, key).status == 404
    assert server.api("DELETE", f"/templates/{victim.snapshot}", key=key).status == 404


def test_only_its_own_token_opens_a_sandbox(home, server, victim, create):
    key, sandbox = home.airlock("key", "create"), victim.sandbox
    others_token = server.api("GET", f"/sandboxes/{create().sandbox_id}").json()["envdAccessToken"]
    by_name = {"Host": sandbox.get_host(49983)}
    by_header = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "49983"}
    attempts = [
        {**route, **credential}
        for route in [by_name, by_header]
        for credential in [{}, {"X-Access-Token": ""}, {"X-Access-Token": others_token}]
    ]
    for method, path in INSIDE:
        for headers in [*attempts, {**by_name, "X-API-Key": key}]:
            for query in ["?path=private", "?path=private&signature=v1_forged"]:
                reply = server.request(method, path + query, headers, {"path": "private"})
                assert reply.status == 401, (method, path, headers)


def test_only_its_own_token_opens_a_volume_and_only_its_owner_mounts_it(home, server, victim):
    key = home.airlock("key", "create")
    other = server.api("POST", "/volumes", {"name": "other"}, key).json()
    bearers = [{"Authorization": f"Bearer {token}"} for token in [other["token"], key, server.key, ""]]
    for method, path in CONTENT:
        for headers in [{"X-API-Key": key}, {"X-API-Key": server.key}, *bearers]:
            reply = server.request(
                method, f"{aimed(path, victim)}?path=private&force=true", headers, {"mode": 0}
            )
            assert reply.status == 401, (method, path, headers)
    home.airlock("volume", "create", "operators")
    for name in ["victims-volume", victim.volume.volume_id, "operators", "/tmp"]:
        reply = server.api("POST", "/sandboxes", {"volumeMounts": [{"name": name, "path": "/data"}]}, key)
        assert (reply.status, "no volume" in reply.json()["message"]) == (400, True), name
    home.airlock("volume", "rm", "operators", other["volumeID"])


def test_a_key_cannot_aim_a_secret_that_is_not_its_own(home, server, victim):
    home.airlock("secret", "set", "operators", "--host", "api.test", stdin="its-value")
    key = home.airlock("key", "create")
    for name in ["victims-secret", "operators"]:
        rules = {"other.test": [{"transform": {"headers": {"Key": f"${{e2b.secrets.{name}}}"}}}]}
        reply = server.api("POST", "/sandboxes", {"network": {"rules": rules}}, key)
        assert (reply.status, name in reply.json()["message"]) == (400, True)
    home.airlock("secret", "rm", "operators")


def test_replies_fit_the_document(server, victim):
    for method, path, operation in OPERATIONS:
        if method == "GET" and operation["tags"] == ["control"]:
            reply = server.api(method, aimed(path, victim))
            response = operation["responses"][str(reply.status)]
            if "$ref" in response:
                response = DOCUMENT["components"]["responses"][response["$ref"].rpartition("/")[2]]
            schema = response["content"]["application/json"]["schema"]
            assert reply.json(), path
            jsonschema.validate(reply.json(), {**schema, "components": DOCUMENT["components"]})
