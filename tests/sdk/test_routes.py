"""Templates and their builds, logs, metrics, capacity, and whether the manual names what is refused."""

import datetime
import json
import os
import re
import signal
import threading
from pathlib import Path

import e2b
import pytest
import yaml
from e2b import Template

from harness import DEADLINE, ROOT, WORK, configured, eventually, listen, sh

pytestmark = pytest.mark.newest

AT_CAPACITY = "maximum number of concurrent"


def every(paginator):
    items = []
    while paginator.has_next:
        items += paginator.next_items()
    return items


def python_routes():
    for file in Path(e2b.__file__).parent.rglob("*.py"):
        text = file.read_text()
        yield from re.findall(r'"method": "(\w+)",\s+"url": f?"([^"]+)"', text)
        yield from (("post", path) for path in re.findall(r'"(/(?:process|filesystem)\.\w+/\w+)"', text))


def npm_routes():
    for bundle in ["e2b/dist/index.mjs", "@e2b/cli/dist/index.js"]:
        text = (WORK / "node/node_modules" / bundle).read_text()
        yield from re.findall(r"\.(GET|POST|PUT|PATCH|DELETE)\(\s*[\"'`](/[^\"'`]+)", text)


@pytest.mark.parametrize("routes", [python_routes, npm_routes])
def test_each_route_of_a_client_is_served_or_named_as_refused(server, routes):
    def shape(path):
        return re.sub(r"{\w+}", "x", path)

    paths = yaml.safe_load((ROOT / "docs/openapi.yaml").read_text())["paths"]
    served = {(method.upper(), shape(path)) for path, item in paths.items() for method in item}
    manual = (ROOT / "docs/e2b.md").read_text().partition("### Refused routes")[2]
    refused = [shape(path).replace("*", ".*") for path in re.findall(r"`(/[^`]+)`", manual)]
    called = {(method.upper(), shape(path)) for method, path in routes()}
    assert len(called) > 30
    for method, path in called:
        is_named = any(re.fullmatch(pattern, path) for pattern in refused)
        assert is_named != ((method, path) in served), (method, path)
        if is_named:
            assert server.api(method, path).status == 501, (method, path)


def test_builds_queue_in_order_and_are_listed_across_a_stop(home, server):
    key = home.airlock("key", "create")
    mine, plain = {"api_key": key}, Template().from_template("base")

    def log(build, query=""):
        path = f"/templates/{build.template_id}/builds/{build.build_id}/logs{query}"
        return [entry["message"] for entry in server.api("GET", path, key=key).json()["logs"]]

    def status(build):
        return Template.get_build_status(build, **mine).status.value

    def listed(**filters):
        return [
            (b.build_id, b.status.value, b.tags)
            for b in every(Template.list_builds("app", **filters, **mine))
        ]

    with configured(home, "[builds]\nrunning = 1"):
        failing = Template().from_template("base").run_cmd("sleep 2; echo step-$((6 * 7)); exit 1")
        first = Template.build_in_background(failing, "app", **mine)
        second = Template.build_in_background(plain, "app:v1", **mine)
        assert (status(second), log(second)[0][:23]) == ("building", "queued, with 1 ahead of")
        third = Template.build(plain, "app", memory_mb=512, **mine)
        finished = [build.finished_at for build in every(Template.list_builds("app", **mine))]
        assert finished == sorted(finished, reverse=True)
        ready = [(third.build_id, "ready", ["default"]), (second.build_id, "ready", ["v1"])]
        assert listed(limit=1) == [*ready, (first.build_id, "error", [])]
        assert (listed(statuses=["ready", "waiting"]), listed(tags=["v1"])) == (ready, ready[1:])
        assert any("step-42" in line for line in log(first))
        assert log(first, "?direction=backward") == log(first)[::-1]
        assert log(first, "?level=error") == []

        endless = Template().from_template("base").run_cmd("sleep 100000")
        Template.build_in_background(endless, "endless", **mine)
        queued = [Template.build_in_background(plain, "later", **mine) for _ in range(64)]
        with pytest.raises(e2b.RateLimitException, match=f"{AT_CAPACITY} builds"):
            Template.build_in_background(plain, "later", retries=0, **mine)
        assert [(t.template_id, t.build_status.value) for t in every(Template.list(limit=2, **mine))] == [
            ("later", "waiting"),
            ("endless", "building"),
            ("app", "ready"),
        ]
        server.stop()
        home.airlock("shutdown")
        eventually("the end of the supervisor and the build's VM", lambda: not home.processes())
        server.start()

    with pytest.raises(e2b.BuildException, match="forgotten at a restart"):
        status(queued[0])
    assert [t.template_id for t in every(Template.list(**mine))] == ["app"]
    assert (listed(), status(second), log(second)) == (ready, "ready", [])
    info = Template.get_info("app", **mine)
    assert (info.default_build.build_id, info.default_build.memory_mb, info.build_count) == (
        third.build_id,
        512,
        2,
    )
    assert Template.get_info("base", **mine).is_default
    # A template that was only requested can be removed too.
    server.api("POST", "/v3/templates", {"name": "unstarted"}, key)
    assert [Template.delete(name, **mine) for name in ["app", "unstarted", "app"]] == [True, True, False]
    with pytest.raises(e2b.TemplateNotFoundException):
        Template.get_info("app", **mine)


def test_a_published_template_serves_other_owners_until_it_is_withdrawn(home, server, create):
    key = home.airlock("key", "create", "--owner", "author")

    def publish(is_public):
        return server.api("PATCH", "/v2/templates/shared", {"public": is_public}, key).json()["names"]

    def build(word, name):
        Template.build(Template().from_template("base").set_envs({"WORD": word}), name, api_key=key)

    build("one", "shared")
    assert not Template.exists("author/shared")
    assert publish(True) == ["author/shared"]
    build("two", "shared:v2")
    assert Template.get_info("shared", api_key=key).public
    made = create("author/shared:v2")
    assert (made.get_info().template_id, sh(made, "echo $WORD")) == ("author/shared:v2", "two")
    for method, body in [("DELETE", None), ("PATCH", {"public": False}), ("GET", None)]:
        assert server.api(method, "/templates/author%2Fshared", body).status == 404
    assert (Template.exists("author/shared"), Template.exists("shared")) == (True, False)
    publish(False)
    for name in ["author/shared", "author/shared:v2", "operator/base", "/base"]:
        assert server.api("POST", "/sandboxes", {"templateID": name}).status == 404
    assert sh(made, "echo $WORD") == "two"
    assert Template.delete("author/shared", api_key=key)


def test_logs_are_the_history_and_outlive_their_sandbox(home, server, create):
    made = create(envs={"TOKEN": "not-for-logs"}, allow_internet_access=False)
    sh(made, "echo not-for-logs '\x1b[2J\n\"},'; getent hosts denied.test; true")
    made.kill()
    path = f"/sandboxes/{made.sandbox_id}/logs"

    def read(query):
        return server.api("GET", f"/v2{path}?{query}").json()["logs"]

    entries = read("direction=forward")
    messages = [entry["message"] for entry in entries]
    assert (messages[0], messages[-1], read("")) == ("created base", "removed", entries[::-1])
    [command] = read("search=getent")
    assert ("$TOKEN" in command["message"], command["message"].isprintable()) == (True, True)
    assert {entry["message"].split()[-1] for entry in read("level=warn")} >= {"denied.test"}
    assert (
        read("search=not-for-logs")
        == read("level=error")
        == read(f"cursor={2**64 - 1}&direction=forward")
        == []
    )

    # This is how E2B's CLI follows a log.
    followed, start = [], 0
    while lines := server.api("GET", f"{path}?limit=4&start={start}").json()["logs"]:
        followed += [json.loads(line["line"])["message"] for line in lines]
        start = round(datetime.datetime.fromisoformat(lines[-1]["timestamp"]).timestamp() * 1000) + 1
    assert followed == messages

    for query in ["level=loud", "direction=up", "cursor=-1", "limit=many"]:
        assert server.api("GET", f"/v2{path}?{query}").status == 400
    assert server.api("GET", path, key=home.airlock("key", "create")).status == 404
    assert server.api("GET", f"/sandboxes/{made.sandbox_id[:-1]}/logs").status == 404


def test_metrics_are_kept_unasked_and_asking_wakes_nothing(server, create):
    made, other = create(), create()
    made.commands.run("while :; do :; done", background=True, timeout=0)

    def past():
        return made.get_metrics(end=datetime.datetime.now() - datetime.timedelta(seconds=4))

    def latest():
        ids = f"{made.sandbox_id},{other.sandbox_id},absent"
        return server.api("GET", f"/sandboxes/metrics?sandbox_ids={ids}").json()["sandboxes"]

    eventually("two samples of the past", lambda: len(past()) >= 2)
    assert latest().keys() == {made.sandbox_id, other.sandbox_id}
    made.pause()
    kept = made.get_metrics()
    assert kept[0].timestamp < kept[1].timestamp
    assert kept[1].cpu_used_pct > other.get_metrics()[-2].cpu_used_pct
    assert made.get_metrics(start=kept[1].timestamp) == kept[1:]
    assert made.get_metrics(end=kept[0].timestamp) == kept[:1]
    assert (latest().keys(), made.get_info().state.value) == ({other.sandbox_id}, "paused")
    made.connect()
    assert made.get_metrics()[:-1][: len(kept)] == kept
    for query in ["", "sandbox_ids=" + ",".join(map(str, range(101)))]:
        assert server.api("GET", f"/sandboxes/metrics?{query}").status == 400


def test_only_a_refusal_that_waiting_mends_speaks_of_capacity(home, server):
    key = home.airlock("key", "create", "--owner", "tight")
    with configured(home, '[quota.tight]\nsandboxes = 1\nsnapshots = 0\nmemory = "1G"'):
        first = e2b.Sandbox.create(api_key=key)
        with pytest.raises(e2b.RateLimitException, match=f"{AT_CAPACITY}.*quota for sandboxes is 1"):
            e2b.Sandbox.create(api_key=key, retries=0)
        for status, path, body in [
            (429, f"/sandboxes/{first.sandbox_id}/snapshots", {}),
            (400, f"/sandboxes/{first.sandbox_id}/fork", {"count": 2}),
        ]:
            reply = server.api("POST", path, body, key)
            assert (reply.status, AT_CAPACITY in reply.json()["message"]) == (status, False)
        reply = server.api("POST", "/sandboxes", {"memoryMB": 2048}, key)
        assert (reply.status, AT_CAPACITY in reply.json()["message"]) == (400, False)
        threading.Timer(2, first.kill).start()
        assert e2b.Sandbox.create(api_key=key, retries=20).kill()


def test_the_operator_can_make_ports_public_by_default(home, server, create):
    def is_open(sandbox):
        return server.request("GET", "/", {"Host": sandbox.get_host(8000)}).status == 200

    private = create()
    listen(private, 8000)
    with configured(home, "[e2b]\npublic_ports = true"):
        public = create()
        listen(public, 8000)
        snapshots = [made.create_snapshot().snapshot_id for made in [private, public]]
        private.update_network({})
        assert [is_open(made) for made in [private, *private.fork(), public]] == [False, False, True]
        assert [is_open(create(snapshot)) for snapshot in snapshots] == [False, True]
        chosen = [create(snapshots[at], network={"allow_public_traffic": not at}) for at in [0, 1]]
        assert [is_open(made) for made in chosen] == [True, False]
        assert server.request("GET", "/health", {"Host": public.get_host(49983)}).status == 401
    assert [is_open(made) for made in [public, *public.fork(), create(snapshots[1])]] == [True, True, False]
    assert all(map(e2b.Sandbox.delete_snapshot, snapshots))


def test_a_strict_pause_needs_a_guest_that_answers(home, create):
    made = create()
    vmm = json.loads(home.airlock("inspect", "--json", made.sandbox_id))["vmm_pid"]
    os.kill(vmm, signal.SIGSTOP)
    try:
        with pytest.raises(e2b.ServiceBusyException, match="does not answer"):
            made.pause(strict=True)
    finally:
        os.kill(vmm, signal.SIGCONT)
    assert made.pause(strict=True)


def test_the_calls_that_no_other_test_makes(create):
    made = create()
    git, path = made.git, "/home/user/work"
    git.init("/home/user/origin", bare=True, initial_branch="main")
    git.clone("/home/user/origin", path)
    git.configure_user("A", "a@example.com")
    made.files.write("work/file", "one")
    git.add(path)
    git.commit(path, "first")
    git.push(path, remote="origin", branch="main")
    git.pull(path)
    git.create_branch(path, "side")
    made.files.write("work/file", "two")
    assert not git.status(path).is_clean
    git.restore(path, ["file"])
    git.reset(path, mode="hard")
    git.checkout_branch(path, "main")
    git.delete_branch(path, "side")
    git.remote_add(path, "other", "/other")
    git.set_config("a.b", "c")
    assert (git.branches(path).branches, git.remote_get(path, "other")) == (["main"], "/other")
    assert (git.get_config("a.b"), git.status(path).is_clean) == ("c", True)

    assert sh(made, "print(6 * 7)", shell=["python", "-c"]) == "42"
    terminal = made.pty.create(e2b.PtySize(rows=24, cols=80), timeout=DEADLINE)
    terminal.disconnect()
    again = made.pty.connect(terminal.pid, timeout=DEADLINE)
    assert made.pty.kill(terminal.pid)
    with pytest.raises(e2b.CommandExitException) as killed:
        again.wait()
    assert killed.value.error == "signal: killed"

    watch = made.files.watch_dir("work", include_entry=True, allow_network_mounts=True)
    made.files.make_dir("work/new")
    assert eventually("an event", watch.get_new_events)[0].entry.path == f"{path}/new"

    e2b.Secret.create("shown", "its-value")
    assert e2b.Secret.get_info("shown", include_placeholder=False).placeholder is None
    assert e2b.Secret.destroy("shown")
