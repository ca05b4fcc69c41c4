import http.server
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from driver import TIMEOUT_MS, Console, Tab
from harness import Server, serving, temporary_home

expect.set_options(timeout=TIMEOUT_MS)

PINNED_HOSTS = 'hosts = { "api.test" = "127.0.0.1" }\n'


@pytest.fixture(scope="session")
def shared_home():
    with temporary_home(PINNED_HOSTS) as home:
        yield home


@pytest.fixture
def home(shared_home):
    """It has no sandboxes when a test begins."""
    yield shared_home
    for sandbox in shared_home.airlock("ls", "-q").split():
        shared_home.airlock("rm", sandbox)


@pytest.fixture
def unused_home():
    with temporary_home(PINNED_HOSTS) as home:
        yield home


@pytest.fixture(scope="session")
def browser():
    flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-quic",
        "--host-resolver-rules=MAP *.localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--no-proxy-server",
    ]
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "the console's tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture
def visit(browser):
    """Opens an address in a new profile. No page may throw, break its policy or reach another origin."""
    tabs = []

    def visit(url):
        tabs.append(Tab(browser, url))
        return tabs[-1].page

    yield visit
    for tab in tabs:
        tab.close()
    assert [problem for tab in tabs for problem in tab.problems] == []


@pytest.fixture
def console(home):
    with Console(home) as console:
        yield console


@pytest.fixture
def page(console, visit):
    """The operator's, signed in."""
    page = visit(console.link)
    expect(page.get_by_role("heading", name="Sandboxes", exact=True)).to_be_visible()
    return page


@pytest.fixture
def server(home):
    with Server(home) as server:
        yield server


@pytest.fixture
def upstream():
    """The host and port of an HTTP server that guests can reach, if their rules allow it."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", "5")
            self.end_headers()
            self.wfile.write(b"hello")

        def do_POST(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with serving(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as port:
        yield f"api.test:{port}"
