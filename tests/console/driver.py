"""`airlock console`, a browser's tab, and what a user does in one."""

import os
import re
import subprocess
from urllib.parse import urlsplit

from playwright.sync_api import expect

from harness import DEADLINE

TIMEOUT_MS = 1000 * DEADLINE // 4


class Console:
    def __init__(self, home):
        self.process = home.start("console")
        self.link = self.process.stdout.readline().strip()
        self.origin, _, self.token = self.link.partition("/#token=")
        self.port = urlsplit(self.origin).port

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.communicate(timeout=DEADLINE)


class Tab:
    def __init__(self, browser, url):
        self.problems = []
        self.host = urlsplit(url).netloc
        self.context = browser.new_context(viewport={"width": 1280, "height": 800}, reduced_motion="reduce")
        self.context.set_default_timeout(TIMEOUT_MS)
        self.page = self.context.new_page()
        self.page.on("pageerror", lambda error: self.problems.append(error.message))
        self.page.on("console", self.on_message)
        self.page.on("request", self.on_request)
        self.page.goto(url)

    def on_message(self, message):
        if re.search("Content Security Policy|Trusted", message.text):
            self.problems.append(message.text)

    def on_request(self, request):
        if urlsplit(request.url).netloc != self.host:
            self.problems.append(f"it loaded {request.url}")

    def close(self):
        # Pytest shows this only after a failure.
        print(self.page.url, self.page.locator("body").inner_text())
        self.context.close()


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def follow(scope, name):
    scope.get_by_role("link", name=name, exact=True).click()


def group(page, name):
    """A node of the tree, a waiting request or a suggested rule."""
    return page.get_by_role("group", name=name, exact=True)


def heading_of(page):
    return page.locator("main .heading").first


def submit(page, verb, **fields):
    """Fills in the open dialog, and waits until its request has succeeded."""
    dialog = page.get_by_role("dialog")
    for name, value in fields.items():
        control = dialog.locator(f"[name={name}]")
        control.check() if value is True else control.fill(str(value))
    press(dialog, verb)
    expect(page.locator("dialog:not(:has([role=alert]))")).to_have_count(0)
    assert dialog.all_inner_texts() == []


def create(page, **fields):
    """Leaves the page at the new sandbox, and returns its id."""
    follow(page, "Sandboxes")
    press(page, "New sandbox")
    submit(page, "Create", **fields)
    expect(heading_of(page)).to_contain_text("running")
    return page.url.rpartition("/")[2]


def screen(page):
    return page.locator(".display .rows")


def run(page, command, until):
    """Types a line into the terminal's shell."""
    page.get_by_label("Terminal input").focus()
    page.keyboard.type(f"{command}\n")
    expect(screen(page)).to_contain_text(until)


def open_shell(page):
    follow(page, "Terminal")
    expect(screen(page)).to_contain_text("root@")


def sign_in(visit, server, key):
    page = visit(f"http://console.{server.domain}/")
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="New sandbox")).to_be_visible()
    return page


def session_of(page):
    return page.evaluate("localStorage.getItem('airlock.session')")


def sh(home, sandbox, script):
    return home.airlock("exec", sandbox, "--", "sh", "-ec", script)


def new_project(folder, files):
    folder.mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    identity = {"GIT_CONFIG_GLOBAL": "/dev/null", "GIT_AUTHOR_NAME": "a", "GIT_COMMITTER_NAME": "a"}
    script = "git init -q && git add . && git commit -qm first"
    subprocess.run(
        ["sh", "-c", script], cwd=folder, env=os.environ | identity | {"EMAIL": "a@example.com"}, check=True
    )
    return folder
