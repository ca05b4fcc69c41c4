"""Every screen, with no data and with some. The pictures are left in `sdk-work/screenshots`."""

from playwright.sync_api import expect

from driver import Console, follow, group, heading_of, new_project, open_shell, press, run, sh, sign_in
from harness import WORK, Server

PICTURES = WORK / "screenshots"
MENU = ["Approvals", "Templates", "Volumes", "Secrets", "Health", "Sandboxes"]
TABS = ["History", "Files", "Changes", "Usage", "Egress", "Tree"]
PARSER = '''def parse_duration(text):
    """Returns the seconds in a text such as "90s" or "5m"."""
    units = {"s": 1, "m": 60}
    return int(text[:-1]) * units[text[-1]]
'''
ATTEMPTS = [
    """sed -i 's/"m": 60/&, "h": 3600/' duration.py""",
    """sed -i 's/"m": 60/&, "h": 3600, "d": 86400/; s/int(/float(/' duration.py
       echo 'assert parse_duration("1.5h") == 5400' >>test_duration.py""",
    """sed -i '/2h/d' test_duration.py""",
]


def capture(page, name):
    """Also checks that nothing has failed, and that a narrow window needs no sideways scrolling."""
    expect(page.locator(".loading, [aria-busy]")).to_have_count(0)
    expect(page.locator(".notice.bad")).to_have_count(1 if "failed" in name else 0)
    for look, width in [("dark", 400), ("light", 1280)]:
        page.emulate_media(color_scheme=look)
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name
        page.screenshot(path=PICTURES / f"{name}-{look}.png")


def tour(page, links, prefix):
    for link in links:
        page.get_by_role("navigation").get_by_role("link", name=link).click()
        expect(page.locator("[aria-current=page]", has_text=link)).to_be_visible()
        capture(page, f"{prefix}-{link.lower()}")


def test_every_screen_fits_with_and_without_data(unused_home, visit, upstream, tmp_path):
    home = unused_home
    with Console(home) as console:
        capture(visit(console.origin), "empty-sign-in")
        page = visit(console.link)
        tour(page, MENU, "empty")
        press(page, "New sandbox")
        expect(page.get_by_role("dialog")).to_be_visible()
        capture(page, "empty-create")
        page.keyboard.press("Escape")
        home.airlock("create", "--name", "scratch-pad")
        follow(page, "scratch-pad")
        tour(page, ["Usage", *(tab for tab in TABS if tab != "Usage")], "empty")

        (tmp_path / "Dockerfile").write_text("FROM base\nRUN python3 --version\n")
        home.airlock("template", "build", "python", str(tmp_path))
        home.airlock("volume", "create", "pip-cache")
        home.airlock("secret", "set", "MODEL_KEY", "--host", "api.example.com", stdin="made-up")
        tests = 'from duration import parse_duration\n\nassert parse_duration("2h") == 7200\n'
        project = new_project(tmp_path / "app", {"duration.py": PARSER, "test_duration.py": tests})
        rules = ["--ask", "--allow", upstream, "--checkpoint-on", f"POST {upstream}/v1/messages"]
        home.airlock(
            "create", "--name", "hours", "--label", "task=parse-hours", "--workspace", str(project), *rules
        )
        for _ in range(2):
            sh(
                home,
                "hours",
                f"curl -s -XPOST http://{upstream}/v1/messages; python3 -B test_duration.py || true",
            )
        home.airlock("checkpoint", "--name", "reproduced", "hours")
        home.airlock("fork", "-n", "3", "--name", "attempt", "reproduced")
        for number, script in enumerate(ATTEMPTS, 1):
            sh(home, f"attempt-{number}", script)
        home.airlock("checkpoint", "--name", "passing", "attempt-2")
        home.airlock("pause", "scratch-pad")
        expect(heading_of(page)).to_contain_text("paused")
        capture(page, "data-paused")
        follow(page, "Files")
        capture(page, "failed-files")
        home.airlock("exec", "-d", "attempt-2", "--", "curl", "-s", "https://docs.example.com/")
        expect(page.get_by_role("link", name="Approvals 1")).to_be_visible()
        tour(page, MENU, "data")

        follow(page, "attempt-2")
        expect(group(page, "passing")).to_be_visible()
        capture(page, "data-run")
        follow(page, "Compare 3 forks")
        capture(page, "data-compare")
        press(page.get_by_role("region", name="attempt-2"), "Apply…")
        capture(page, "data-apply")
        page.keyboard.press("Escape")
        follow(page, "attempt-2")
        tour(page, ["Changes"], "data-attempt")
        follow(page, "Sandboxes")
        follow(page, "hours")
        follow(page, "Usage")
        expect(page.locator(".plot polyline")).to_have_count(3)
        tour(page, TABS, "data")
        follow(page, "Files")
        follow(page, "duration.py")
        capture(page, "data-file")
        open_shell(page)
        run(page, "ls --color /; python3 -B test_duration.py", "KeyError")
        page.screenshot(path=PICTURES / "data-terminal-light.png")
        capture(page, "data-terminal-resized")
        press(heading_of(page), "Remove")
        capture(page, "data-remove")
        press(page.get_by_role("dialog"), "Remove")
        expect(page.locator("tbody meter")).to_have_count(6)
        capture(page, "data-use")
        follow(page, "attempt-1")
        page.locator(".node.removed a").click()
        expect(page.get_by_text("There is no such sandbox")).to_be_visible()
        capture(page, "data-removed")
        follow(page, "Templates")
        follow(page, "python")
        capture(page, "data-build-log")
        with Server(home) as server:
            capture(visit(f"http://console.{server.domain}/"), "owner-sign-in")
            owners = sign_in(visit, server, server.key)
            tour(owners, ["Health", "Sandboxes"], "owner")
            owners.goto("about:blank")
        follow(page, "Health")
        press(page, "Check the host")
        capture(page, "data-checks")
        follow(page, "Sandboxes")
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    capture(page, "failed-server")
