"""A guest's text stays text, and only the session's own owner and origin get anything."""

import http.client
import json
import re
import shlex
import socket

import pytest
from playwright.sync_api import Error, expect
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from driver import (
    Console,
    create,
    follow,
    heading_of,
    new_project,
    open_shell,
    press,
    run,
    screen,
    session_of,
    sh,
    sign_in,
    submit,
)
from harness import ROOT, Reply, eventually

MARKUP = "<img src=x onerror=alert(1)><b>"
CODES = "\x1b[31m\x1b]0;title\x07\u202e"
SHOWN = MARKUP + r"\u{1b}[31m\u{1b}]0;title\u{7}\u{202e}"


def routes():
    """Every route of the API, from its source, so that a new one is tested too."""
    source = (ROOT / "host-supervisor/console/src/api/mod.rs").read_text()
    found = [
        (method.upper(), path)
        for path, handlers in re.findall(r'\.route\("(.+?)", (.+)\)', source)
        for method in re.findall(r"\b(get|post|delete)\(", handlers)
    ]
    assert len(found) > 30
    return found


class Client:
    """Sends what the page would, apart from the headers that a test changes. `None` leaves one out."""

    def __init__(self, host, session):
        self.host, self.port, self.session = host, int(host.rpartition(":")[2]), session

    def request(self, method, path, body=None, **changes):
        usual = {
            "Host": self.host,
            "Origin": f"http://{self.host}",
            "Authorization": f"Bearer {self.session}",
        }
        headers = usual | {"Content-Type": "application/json"} | changes
        link = http.client.HTTPConnection("127.0.0.1", self.port)
        link.request(method, path, body, {name: value for name, value in headers.items() if value})
        reply = link.getresponse()
        return Reply(reply.status, reply.headers, reply.read())

    def socket_status(self, sandbox, origin=""):
        url = f"ws://{self.host}/api/sandboxes/{sandbox}/terminal?rows=9&columns=9"
        origin = f"http://{self.host}" if origin == "" else origin
        with socket.create_connection(("127.0.0.1", self.port)) as link:
            try:
                with connect(url, sock=link, origin=origin, subprotocols=["airlock", self.session]):
                    return 101
            except InvalidStatus as refusal:
                return refusal.response.status_code


def client_of(page):
    return Client(page.evaluate("location.host"), session_of(page))


@pytest.mark.short
def test_markup_and_escape_codes_stay_text(home, page, tmp_path, upstream):
    def shows(text, within="main"):
        expect(page.locator(within)).to_contain_text(text)
        assert page.locator("main img, main b").count() == 0
        assert not re.search("[\x00-\x08\x1b\u202e]", page.locator("main").text_content())

    hostile = MARKUP + CODES
    project = new_project(tmp_path / "app", {"file": ""})
    host, port = upstream.split(":")
    flags = ["--label", f"{hostile}={hostile}", "--workspace", str(project), "--allow", f"GET {upstream}/ok"]
    home.airlock("create", "--name", "evil", *flags)
    shows(f"{SHOWN}={SHOWN}")
    sh(home, "evil", f"printf '%s\\n' {shlex.quote(hostile)} | tee {shlex.quote(hostile)} >file")
    sh(home, "evil", f"curl -sg --path-as-is 'http://{host}:{port}/\"&lt;b&gt;' || true")
    follow(page, "evil")
    shows(SHOWN, ".facts")

    follow(page, "History")
    shows(MARKUP, ".timeline")
    follow(page, "Egress")
    shows('/"&lt;b&gt;', "table")
    # This name looks the same as the other does once that is escaped.
    sh(home, "evil", f"echo twin >{shlex.quote(SHOWN)}")
    follow(page, "Changes")
    shows(f"+{SHOWN}")
    expect(page.locator("summary code")).to_have_text([SHOWN, f"{SHOWN} (2)", "file"])
    follow(page, "Files")
    page.get_by_role("link", name=SHOWN).first.click()
    shows(SHOWN, "pre")

    open_shell(page)
    title = page.title()
    run(page, r"head -c 46 file; printf '\e]8;;javascript:1\a%s\n' link$((6 * 7))", "link42")
    assert MARKUP in screen(page).text_content()
    assert (page.title(), page.locator(".terminal :is(a, img, b)").count()) == (title, 0)
    # The browser would stop a slip in the page's own code too.
    other = page.context.new_page()
    other.goto(page.evaluate("location.origin"))
    with pytest.raises(Error, match="TrustedHTML"):
        other.evaluate("document.body.innerHTML = '<b>'")


def test_a_builds_output_stays_text(home, page, tmp_path):
    (tmp_path / "text").write_text(MARKUP + CODES)
    (tmp_path / "Dockerfile").write_text("FROM base\nCOPY text /\nRUN cat /text && false\n")
    assert home.run("template", "build", "broken", str(tmp_path)).returncode != 0
    follow(page, "Templates")
    expect(page.get_by_role("row").filter(has_text="broken")).to_contain_text("failed")
    follow(page, "broken")
    expect(page.get_by_role("region", name="Build log")).to_contain_text(f"| {SHOWN}")
    assert page.locator("main img, main b").count() == 0


@pytest.mark.short
def test_the_link_works_once_and_no_session_or_other_origin_gets_anything(home, console, page, visit):
    assert "token" not in page.url
    expect(visit(console.link).get_by_role("alert")).to_contain_text("has been used")
    sandbox = home.airlock("create")
    client = client_of(page)
    with Console(home) as other:
        others = Client(other.origin.removeprefix("http://"), other.token).request("POST", "/api/session")
    for method, path in routes():
        path = path.replace("{id}", sandbox)
        for session in [None, "Bearer ", f"Bearer {console.token}", f"Bearer {others.json()['session']}"]:
            assert client.request(method, path, "{}", Authorization=session).status == 401, path
        for origin in ["null", "http://127.0.0.1:1", "http://example.com", *[None] * (method != "GET")]:
            assert client.request(method, path, "{}", Origin=origin).status == 403, path
        rebound = f"example.com:{console.port}"
        assert client.request(method, path, "{}", Host=rebound, Origin=f"http://{rebound}").status == 421, (
            path
        )
    assert [client.socket_status(sandbox, origin) for origin in ["", None, "http://127.0.0.1:1"]] == [
        101,
        403,
        403,
    ]
    assert Client(client.host, "wrong").socket_status(sandbox) == 401
    assert json.loads(home.airlock("inspect", "--json", sandbox))["state"] == "running"
    press(page, "Sign out")
    expect(page.get_by_text("open the link that it prints")).to_be_visible()
    assert client.request("GET", "/api/me").status == 401


def test_another_owner_gets_nothing_and_no_value_is_sent(home, server, page, visit):
    mine = sign_in(visit, server, server.key)
    sandbox = create(mine, ask=True)
    press(heading_of(mine), "Checkpoint")
    submit(mine, "Checkpoint")
    owner = client_of(mine)
    checkpoint = owner.request("GET", f"/api/sandboxes/{sandbox}/tree").json()[1]["id"]
    assert server.api("POST", "/secrets", {"name": "hidden", "value": "hunter22"}).status == 201
    volume = server.api("POST", "/volumes", {"name": "hidden"}).json()["volumeID"]
    home.airlock("secret", "set", "HIDDEN", "--host", "api.test", stdin="hunter22")
    operators = home.airlock("create", "--name", "hidden", "--secret", "HIDDEN", "-e", "TOKEN=hunter22")
    request = home.start("exec", sandbox, "--", "curl", "-s", "http://hidden.test/")
    eventually("the question", lambda: owner.request("GET", "/api/waiting").json())

    theirs = sign_in(visit, server, home.airlock("key", "create"))
    expect(theirs.get_by_text("No sandboxes yet")).to_be_visible()
    stranger = client_of(theirs)
    form = json.dumps(
        {"checkpoint": checkpoint, "count": 1, "rule": "hidden.test:80", "approve": True, "result": "a"}
    )
    for method, route in routes():
        for target in [checkpoint] if "checkpoints" in route else [sandbox, operators]:
            query = f"?ids={target}&limit=9&path=/etc/hostname&id=base&rows=9&columns=9"
            path = route.replace("{id}", target) + query
            reply = stranger.request(method, path, form)
            if route.endswith("/tree"):
                assert reply.json() == [{"id": target, "kind": "removed", "depth": 0}]
            elif "{id}" in route:
                assert reply.status in [403, 404] or route.endswith("/terminal"), path
            else:
                assert not re.search(f"hidden|{sandbox}|{operators}|guest_cpus", reply.body.decode(), re.I), (
                    path
                )
            if method == "GET" and not route.endswith(("/terminal", "/folder")):
                operator = client_of(page).request(method, path)
                assert operator.status == 200, path
                assert b"hunter22" not in operator.body + owner.request(method, path).body
    assert [who.socket_status(sandbox) for who in [stranger, owner]] == [404, 101]
    own = create(theirs)
    assert stranger.request("POST", f"/api/sandboxes/{own}/rollback", form).status == 404
    assert stranger.request("POST", f"/api/sandboxes/{own}/allow", '{"rule": "@pypi"}').status == 400
    assert owner.request("POST", f"/api/sandboxes/{sandbox}/apply", form).status == 403
    assert owner.request("POST", "/api/health/examine").status == 403
    assert Client(owner.host, session_of(page)).request("GET", "/api/me").status == 401

    press(mine, "Reject")
    assert (request.communicate()[0], request.returncode) == ("", 7)
    follow(mine, "Secrets")
    expect(mine.locator("tbody .name")).to_have_text(["hidden"])
    assert server.api("DELETE", f"/volumes/{volume}").status == 204
    mine.go_back()
    open_shell(mine)
    server.stop()
    expect(mine.get_by_role("status").filter(has_text="session has ended")).to_be_visible()
    server.start()
    open_shell(theirs)
    home.airlock("key", "rm", json.loads(home.airlock("key", "ls", "--json"))[-1]["id"])
    expect(theirs.get_by_role("alert")).to_contain_text("session has ended")


def test_a_guests_page_shares_nothing_with_the_console(home, console, page, server):
    made = server.api("POST", "/sandboxes", {"timeout": 600, "network": {"allowPublicTraffic": True}}).json()
    sandbox = made["sandboxID"]
    home.airlock("exec", "-d", sandbox, "--", "python3", "-m", "http.server", "8000")
    sh(home, sandbox, "until curl -s localhost:8000; do sleep 1; done")
    owners = page.context.new_page()
    owners.goto(f"http://console.{server.domain}/")
    owners.get_by_label("API key").fill(server.key)
    press(owners, "Sign in")
    expect(owners.get_by_role("link", name=sandbox)).to_be_visible()

    # Even with a stolen session, its origin is refused.
    attack = """async ([origin, session, sandbox]) => {
        const headers = {authorization: `Bearer ${session}`};
        const read = await fetch(`${origin}/api/me`, {headers}).catch(() => null);
        const url = `${origin.replace("http", "ws")}/api/sandboxes/${sandbox}/terminal?rows=9&columns=9`;
        const socket = new WebSocket(url, ["airlock", session]);
        const event = await new Promise((done) => (socket.onopen = socket.onerror = done));
        return [read, event.type, document.cookie, localStorage.length];
    }"""
    forward = home.start("forward", sandbox, "0:8000")
    try:
        guests = page.context.new_page()
        for url in [
            f"http://{forward.stdout.readline().strip()}/",
            f"http://8000-{sandbox}.{server.domain}/",
        ]:
            guests.goto(url)
            expect(guests.get_by_text("Directory listing")).to_be_visible()
            for victim in [page, owners]:
                stolen = [victim.evaluate("location.origin"), session_of(victim), sandbox]
                assert guests.evaluate(attack, stolen) == [None, "error", "", 0]
    finally:
        forward.terminate()
        forward.communicate()
    assert page.context.cookies() == []
    # The API would take these headers for a request to the guest.
    steer = {"E2b-Sandbox-Id": sandbox, "E2b-Sandbox-Port": "8000"}
    assert b"/main.js" in client_of(owners).request("GET", "/", **steer).body


def test_the_api_answers_on_the_consoles_name_and_serves_no_guests_page(home, server):
    client = Client(f"console.{server.domain}", "")

    def send(method, path, body=None, **headers):
        return client.request(method, path, body, Origin=None, Authorization=None, **headers)

    assert send("GET", "/sandboxes").status == 401
    made = send("POST", "/sandboxes", '{"timeout": 600}', **{"X-API-Key": server.key}).json()
    sandbox = made["sandboxID"]
    sh(home, sandbox, f"echo {shlex.quote(MARKUP)} >/tmp/page.html")
    steer = {"E2b-Sandbox-Id": sandbox, "X-Access-Token": made["envdAccessToken"]}
    file = send("GET", "/files?path=/tmp/page.html", **steer)
    assert file.body.decode().strip() == MARKUP
    assert (file.headers["Content-Type"], file.headers["Content-Disposition"]) == (
        "application/octet-stream",
        "attachment",
    )
    assert b"/main.js" in send("GET", "/", **steer).body
