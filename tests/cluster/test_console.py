"""The console's routes, on a node that does not have the sandbox."""

import json
import socket

from websockets.sync.client import connect

from harness import eventually


def test_one_session_reaches_an_owners_sandbox_from_every_node(cluster):
    def send(node, method, path, body=None, session=""):
        host = f"console.sbx.localhost:{node.port}"
        headers = {"Host": host, "Origin": f"http://{host}", "Authorization": f"Bearer {session}"}
        return node.request(method, f"/api{path}", headers, body)

    first = cluster.nodes[0]
    keys = [first.key, first.home.airlock("key", "create")]
    session, strangers = (send(first, "POST", "/session", session=key).json()["session"] for key in keys)
    sandbox = send(first, "POST", "/sandboxes", {"template": "base", "ask": True}, session).json()
    [holder] = [node for node in cluster.nodes if sandbox in node.held()]
    far = next(node for node in cluster.nodes if node is not holder)
    at = f"/sandboxes/{sandbox}"

    def ask(method, path, body=None):
        reply = send(far, method, path, body, session)
        assert reply.status == 200, reply.body
        return reply.json()

    eventually("the record", lambda: ask("GET", "/sandboxes")["total"] == 1)
    eventually("the new key", lambda: send(far, "GET", "/me", session=strangers).status == 200)
    assert send(far, "GET", at, session=strangers).status == 404
    assert ask("GET", at)["node"] == holder.name
    eventually("a sample", lambda: ask("GET", f"/activity?ids={sandbox}")[0]["sample"])

    host = f"console.sbx.localhost:{far.port}"
    url = f"ws://{host}/api{at}/terminal?rows=9&columns=80"
    link = socket.create_connection(("127.0.0.1", far.port))
    with connect(url, sock=link, origin=f"http://{host}", subprotocols=["airlock", session]) as terminal:
        terminal.send(b"curl -s http://other.test/; echo code-$?\r")
        [waiting] = eventually("the question", lambda: ask("GET", "/waiting"))
        ask("POST", f"{at}/answer", {"rule": waiting["rule"], "approve": False})
        assert any("code-7" in json.dumps(frame) for frame in terminal)

    checkpoint = ask("POST", f"{at}/checkpoint", {})
    eventually("the checkpoint", lambda: len(ask("GET", f"{at}/tree")) == 2)
    ask("POST", f"{at}/rollback", {"checkpoint": checkpoint})
    [fork] = ask("POST", f"/checkpoints/{checkpoint}/fork", {"count": 1})
    eventually(
        "the fork", lambda: [node["id"] for node in ask("GET", f"{at}/tree")] == [sandbox, checkpoint, fork]
    )
    ask("POST", f"{at}/pause")
    ask("POST", f"{at}/resume")
    ask("DELETE", at)
    eventually(
        "the history",
        lambda: "removed" in str(send(far, "GET", f"{at}/history?limit=9", session=session).body),
    )
    assert first.api("DELETE", f"/templates/{checkpoint}").status == 204
