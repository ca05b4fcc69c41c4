"""A template that the released binary built for an SDK stays as it was, and so do builds from it."""

import released
from harness import BINARY, Server, eventually

REPORT = 'echo "$(whoami) $PWD ${BASH_VERSION:+ba}sh $OF_BUILD"'


def build(server, name, plan):
    requested = server.api("POST", "/v3/templates", {"name": name}).json()
    route = f"/templates/{name}/builds/{requested['buildID']}"
    assert server.api("POST", f"/v2{route}", plan).status == 202

    reply = {"status": "building"}

    def news():
        latest = server.api("GET", f"{route}/status").json()
        return latest != reply and latest

    while reply["status"] not in {"ready", "error"}:
        reply = eventually("the build's next line", news)
    assert reply["status"] == "ready", reply


def run(home, server, template, script):
    sandbox = server.api("POST", "/sandboxes", {"templateID": template}).json()["sandboxID"]
    return home.airlock("exec", sandbox, "--", "sh", "-ec", script).splitlines()


def test_it_keeps_its_shell_its_variables_and_its_user(home):
    released.install(home, released.binary())
    steps = [{"type": "USER", "args": ["root"]}, {"type": "ENV", "args": ["OF_BUILD", "kept"]}]
    commands = {"startCmd": f"{REPORT} >/tmp/start", "readyCmd": "test -s /tmp/start"}
    server = Server(home)
    with server:
        build(server, "old", {"fromTemplate": "base", "steps": steps, **commands})

    released.install(home, BINARY)
    home.airlock("restart")
    home.configure("[e2b]\ndrop_build_variables = true")
    server.start()
    with server:
        as_before = "root /home/user sh kept"
        assert run(home, server, "old", f"cat /tmp/start; {REPORT}") == [as_before] * 2
        build(
            server, "new", {"fromTemplate": "old", "steps": [{"type": "RUN", "args": [f"{REPORT} >/step"]}]}
        )
        assert run(home, server, "new", "cat /tmp/start /step") == [as_before, "root /home/user bash kept"]
