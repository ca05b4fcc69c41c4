"""What a user does in the console, on real VMs."""

import json
import os
import re
import shutil
import sqlite3

import pytest
from playwright.sync_api import expect

from driver import (
    Console,
    create,
    follow,
    group,
    heading_of,
    new_project,
    open_shell,
    press,
    run,
    screen,
    sh,
    sign_in,
    submit,
)


@pytest.mark.short
def test_a_run_from_create_to_remove(home, page, upstream):
    create(page, name="job", labels="task=greet", ask=True)
    open_shell(page)
    run(page, "seq 1000 | less -M", "lines 1-")
    rows = screen(page).locator("div")
    page.keyboard.type("/500\n")
    page.keyboard.press("ArrowDown")
    height = rows.count()
    expect(rows.last).to_contain_text(f"lines 501-{499 + height}")
    page.set_viewport_size({"width": 900, "height": 640})
    expect(rows).not_to_have_count(height)
    expect(rows.last).to_contain_text(f"lines 501-{499 + rows.count()}")
    page.keyboard.press("q")
    expect(screen(page)).to_contain_text("seq 1000")
    run(page, "echo héllo | tee /root/note | wc -c | sed s/^/bytes=/", "bytes=7")

    press(heading_of(page), "Checkpoint")
    submit(page, "Checkpoint", name="written")
    follow(page, "Tree")
    press(group(page, "written"), "Fork")
    submit(page, "Fork", count=3, name="try")
    for number in "123":
        sh(home, f"try-{number}", f"echo attempt {number} >>/root/note")
    follow(group(page, "written"), "Compare 3 forks")
    note = page.locator("details", has_text="/root/note")
    note.locator("summary").click()
    expect(note.locator("pre")).to_have_count(3)
    names = page.locator(".attempts .card .name").all_inner_texts()
    assert note.locator("pre").all_inner_texts() == [f"héllo\nattempt {name[-1]}\n" for name in names]

    page.go_back()
    open_shell(page)
    page.keyboard.type(f"rm /root/note; curl http://{upstream}/ | rev\n")
    press(group(page, f"Request for {upstream}"), "Approve")
    expect(screen(page)).to_contain_text("olleh")

    follow(page, "Tree")
    press(group(page, "written"), "Roll back")
    submit(page, "Roll back")
    assert sh(home, "job", "cat /root/note") == "héllo"
    follow(page, "History")
    expect(page.locator(".timeline")).to_contain_text("rolled back")

    press(heading_of(page), "Remove")
    submit(page, "Remove")
    for number in "123":
        page.get_by_label(f"Select try-{number}").check()
    press(page, "Remove")
    submit(page, "Remove")
    expect(page.get_by_text("No sandboxes yet")).to_be_visible()
    assert home.airlock("ls", "-q") == ""


def test_workspaces_are_compared_and_only_what_was_seen_is_applied(home, page, tmp_path):
    project = new_project(tmp_path / "app", {"sum.py": "a - b\n"})
    home.airlock("create", "--name", "app", "--workspace", str(project))
    follow(page, "app")
    press(heading_of(page), "Fork")
    submit(page, "Fork", count=3, name="fix")
    sh(home, "fix-1", "echo 'a + b' >sum.py")
    sh(home, "fix-2", "echo 'b + a' >sum.py; echo 'echo hi' >.envrc")
    home.airlock("pause", "fix-3")
    follow(page, "Compare 3 forks")
    card = {n: page.get_by_role("region", name=f"fix-{n}", exact=True) for n in "123"}
    columns = page.locator("details", has_text="sum.py").locator(".columns > div")
    expect(columns).to_have_count(3)
    shown = dict(zip(page.locator(".attempts .card .name").all_inner_texts(), columns.all(), strict=True))
    for name, text in {"fix-1": "+a + b", "fix-2": "+b + a", "fix-3": "Not known"}.items():
        expect(shown[name]).to_contain_text(text)
    expect(card["2"]).to_contain_text(re.compile(r"run them unasked.*\.envrc"))
    expect(card["3"]).to_contain_text("is paused")

    sh(home, "fix-1", "echo 'a + b + 0' >sum.py")
    press(card["1"], "Apply…")
    press(page.get_by_role("dialog"), "Apply")
    expect(page.get_by_role("dialog")).to_contain_text("has changed since this diff was read")
    assert (project / "sum.py").read_text() == "a - b\n"
    page.keyboard.press("Escape")
    press(page, "Refresh")
    expect(page.get_by_text("+a + b + 0")).to_be_visible()
    mode = (project / "sum.py").stat().st_mode
    press(card["1"], "Apply…")
    submit(page, "Apply")
    assert ((project / "sum.py").read_text(), (project / "sum.py").stat().st_mode) == ("a + b + 0\n", mode)


def test_one_request_is_rejected_and_another_is_allowed_by_its_suggested_rule(home, page, upstream):
    home.airlock("create", "--name", "asks", "--ask")
    curl = ["exec", "asks", "--", "curl", "-sS"]
    requests = [home.start(*curl, f"http://{host}/") for host in [upstream, "other.test"]]
    page.get_by_role("link", name="Approvals 2").click()
    first = page.get_by_role("button", name="Reject").first
    first.click(trial=True)
    box = first.bounding_box()
    first.click()
    # The other request moves up, and a second click in the same place must not answer it.
    page.wait_for_function("() => document.querySelectorAll('main [role=group]').length === 1")
    page.mouse.click(box["x"] + 5, box["y"] + 5)
    first.click(trial=True)
    assert len(json.loads(home.airlock("egress", "pending", "--json"))) == 1
    first.click()
    assert [(request.communicate()[0], request.returncode) for request in requests] == [("", 7)] * 2

    sandbox = create(page, allow="api.test:1")
    sh(home, sandbox, f"! curl -s http://{upstream}/")
    follow(page, "Egress")
    expect(page.get_by_role("row").filter(has_text="denied")).to_contain_text(upstream)
    press(group(page, upstream), "Allow")
    expect(group(page, upstream)).to_contain_text("allowed")
    assert sh(home, sandbox, f"curl -sS http://{upstream}/") == "hello"


def test_a_process_is_watched_and_files_are_read_and_downloaded(home, page):
    home.airlock("create", "--name", "busy")
    sh(
        home,
        "busy",
        r"mkdir /data; printf 'a\tb\n' >/data/$(printf 'caf\351 #1?'); head -c 3000000 /bin/perl >/data/blob",
    )
    home.airlock(
        "exec", "-d", "busy", "--", "sh", "-c", "seq 100; until [ -e /go ]; do sleep 1; done; echo finished"
    )
    follow(page, "busy")
    open_shell(page)
    choice = page.get_by_label("What to show")
    choice.select_option(choice.locator("option", has_text="seq 100").get_attribute("value"))
    expect(screen(page).get_by_text("100", exact=True)).to_be_visible()
    screen(page).click()
    for _ in range(8):
        page.keyboard.press("Shift+PageUp")
    expect(screen(page).locator("div").first).to_have_text("1")
    sh(home, "busy", "touch /go")
    expect(page.get_by_text("The process has ended")).to_be_visible()

    follow(page, "Files")
    follow(page, "data/")
    follow(page, r"caf\xe9 #1?")
    assert page.locator("pre").inner_text() == "a\tb\n"
    follow(page, "Back to the folder")
    follow(page, "blob")
    expect(page.get_by_text("This file is not text")).to_be_visible()
    with page.expect_download() as download:
        press(page, "Download")
    assert str(download.value.path().stat().st_size) == sh(home, "busy", "stat -c %s /data/blob")


def test_the_shell_takes_a_paste_and_the_mouse_and_outlasts_a_reload(page):
    create(page)
    open_shell(page)
    run(page, r"printf '\e[?1000;1006;2004h%s\n' ready$((6 * 7)); cat -v", "ready42")
    paste = """(input, text) => {
        const clipboardData = new DataTransfer();
        clipboardData.setData("text/plain", text);
        input.dispatchEvent(new ClipboardEvent("paste", {clipboardData}));
    }"""
    page.get_by_label("Terminal input").evaluate(paste, "a\x1b[201~b")
    screen(page).click(position={"x": 2, "y": 2})
    expect(screen(page)).to_contain_text("^[[200~a[201~b^[[201~^[[<0;1;1M^[[<0;1;1m")
    page.reload()
    expect(screen(page)).to_contain_text("ready42")
    run(page, "\necho still $((6 * 7))", "still $((6 * 7))echo still $((6 * 7))")


def test_the_keyboard_alone_creates_uses_pauses_and_resumes(page):
    def tab_to(name, backwards=False):
        for _ in range(40):
            page.keyboard.press("Shift+Tab" if backwards else "Tab")
            if page.locator(":focus").all_inner_texts() == [name]:
                return page.keyboard.press("Enter")
        pytest.fail(f"Tab never reached {name}")

    tab_to("New sandbox")
    expect(page.get_by_role("dialog")).to_be_visible()
    tab_to("Create")
    expect(heading_of(page)).to_contain_text("running")
    tab_to("Terminal")
    expect(screen(page)).to_contain_text("root@")
    page.keyboard.type("echo /etc/os-rel\t\n")
    expect(screen(page)).to_contain_text("/etc/os-release")
    page.keyboard.press("Control+Enter")
    tab_to("Pause", backwards=True)
    expect(heading_of(page)).to_contain_text("paused")
    expect(page.locator(":focus:not([aria-busy])")).to_have_text("Resume")
    page.keyboard.press("Enter")
    expect(heading_of(page)).to_contain_text("running")


def test_a_keys_owner_forks_rolls_back_and_pauses(home, server, visit):
    page = sign_in(visit, server, server.key)
    sandbox = create(page, labels="from=console")
    assert server.api("GET", f"/sandboxes/{sandbox}").json()["metadata"] == {"from": "console"}
    press(heading_of(page), "Checkpoint")
    submit(page, "Checkpoint", name="clean")
    open_shell(page)
    run(page, "touch /dirty; echo $((6 * 7))", "42")
    follow(page, "Tree")
    press(group(page, "clean"), "Roll back")
    submit(page, "Roll back")
    sh(home, sandbox, "test ! -e /dirty")
    press(group(page, "clean"), "Fork")
    submit(page, "Fork", count=2)
    expect(page.get_by_role("link", name="Compare 2 forks")).to_be_visible()
    press(heading_of(page), "Pause")
    expect(heading_of(page)).to_contain_text("paused")
    press(heading_of(page), "Fork")
    submit(page, "Fork")
    newest = max(server.api("GET", "/v2/sandboxes").json(), key=lambda row: row["startedAt"])["sandboxID"]
    assert server.api("POST", f"/sandboxes/{newest}/pause").status == 204
    states = [row["state"] for row in server.api("GET", "/v2/sandboxes").json()]
    assert sorted(states) == ["paused"] * 2 + ["running"] * 2
    assert all(
        row["expires"] for row in json.loads(home.airlock("ls", "--json")) if row["state"] == "running"
    )


def test_a_thousand_sandboxes_are_paged_and_searched(unused_home, visit):
    """A host of this size can't run that many, so they are copies of a paused one's record."""
    home = unused_home
    first = home.airlock("create")
    home.airlock("shutdown")
    with sqlite3.connect(home.state / "airlock.db") as database:
        [(text,)] = database.execute("SELECT json FROM records WHERE kind = 'sandbox'")
        for number in range(999):
            record = json.loads(text) | {
                "id": f"{number:016x}",
                "name": f"copy-{number}",
                "created_ms": number,
            }
            record["setup"]["labels"] = {"batch": f"b{number % 10}"}
            row = (record["id"], record["owner"], json.dumps(record))
            database.execute("INSERT INTO records (kind, id, owner, json) VALUES ('sandbox', ?, ?, ?)", row)
            folders = home.state / "sandboxes"
            shutil.copytree(folders / first, folders / record["id"], copy_function=os.link)
    with Console(home) as console:
        page = visit(console.link)
        expect(page.get_by_text("1 to 50 of 1,000")).to_be_visible()
        expect(page.locator("tbody tr")).to_have_count(50)
        press(page, "Older")
        expect(page.locator("tbody tr").first).to_contain_text("copy-949")
        page.get_by_label("Search").fill("BATCH=b7 paused copy-77")
        expect(page.locator("tbody .name")).to_have_text(["copy-777", "copy-77"])
