"""E2B's own CLI. `auth login` is left out, since it opens a browser on E2B's site."""

import json
import os
import pty
import re
import subprocess
import termios

import pytest

from harness import DEADLINE, ROOT, WORK, check_output

CLI = WORK / "node/node_modules/.bin/e2b"


class Cli:
    """It has a home of its own, so that it finds no login, and it checks for no update."""

    def __init__(self, server, key, folder):
        own = {"E2B_API_KEY": key, "HOME": str(folder), "NO_UPDATE_NOTIFIER": "1", "NO_COLOR": "1"}
        self.options = {"env": {**server.exports, **own, "PATH": os.environ["PATH"]}, "cwd": folder}

    def __call__(self, words, *more, stdin=""):
        return check_output(CLI, *words.split(), *more, input=stdin, **self.options)

    def json(self, words):
        return json.loads(self(f"{words} --format json"))

    def start(self, words, **streams):
        streams = streams or {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen([CLI, *words.split()], **streams, **self.options)

    def on_terminal(self, words, keys):
        """Types once the prompt shows, and returns the screen. The command must succeed."""
        outer, inner = pty.openpty()
        termios.tcsetwinsize(inner, (24, 100))
        screen = b""
        with (
            self.start(words, stdin=inner, stdout=inner, stderr=inner) as process,
            open(outer, "r+b", 0) as tty,
        ):
            os.close(inner)
            for awaited, typed in [(b"$ ", keys), (b"Closing terminal", b"")]:
                while awaited not in screen:
                    screen += tty.read(4096)
                tty.write(typed)
            assert process.wait(DEADLINE) == 0, screen
        return screen.decode()


@pytest.fixture
def cli(home, server, tmp_path):
    return Cli(server, home.airlock("key", "create", "--owner", "cli"), tmp_path)


def test_the_manual_names_every_command(cli):
    manual = (ROOT / "docs/e2b.md").read_text().partition("### E2B's CLI")[2].partition("###")[0]
    rows = [
        re.findall(r"[a-z]+", line.split("|")[1]) for line in manual.splitlines() if line.startswith("| `")
    ]

    def commands(group):
        listing = cli(f"{group} --help").partition("Commands:")[2]
        return set(re.findall(r"^  ([a-z]+)", listing, re.MULTILINE)) - {"help"}

    assert commands("") == {row[0] for row in rows}
    for group in commands(""):
        assert commands(group) <= {word for row in rows if row[0] == group for word in row[1:]}
    assert "Not logged in" in cli("auth info")


def test_sandboxes(cli):
    made = cli(f"sandbox create --detach --timeout {DEADLINE} --lifecycle.ontimeout pause")
    assert cli.json(f"sandbox info {made}")["lifecycle"]["onTimeout"] == "pause"
    assert cli(f"sandbox exec -u root -c /tmp -e A=b {made}", "echo $(cat) $USER $PWD $A", stdin="in") == (
        "in root /tmp b"
    )
    with cli.start(f"sandbox exec {made} exit 7") as failing:
        assert failing.wait(DEADLINE) == 7
    assert "42" in cli.on_terminal(f"sandbox connect {made}", b"echo $((6 * 7)); exit\r")
    assert json.loads(cli(f"sandbox metrics --format json {made}").splitlines()[-1])["memUsed"] > 0

    cli(f"sandbox pause {made}")
    assert [row["sandboxId"] for row in cli.json("sandbox list --state paused")] == [made]
    cli(f"sandbox resume {made}")
    assert made in cli("sandbox list")
    cli(f"sandbox snapshot create --name saved {made}")
    assert [row["names"] for row in cli.json("sandbox snapshot list")] == [["saved"]]
    assert "Closing" in cli.on_terminal(f"sandbox create saved --timeout {DEADLINE}", b"kill -9 $$\r")
    assert "deleted" in cli("sandbox snapshot delete saved")

    with cli.start(f"sandbox logs --follow {made}") as follower:
        assert any("resumed" in line for line in follower.stdout)
        assert "killed" in cli(f"sandbox kill {made}")
        assert "Stopped printing" in follower.stdout.read()
    lines = [
        json.loads(line) for line in cli(f"sandbox logs --format json --loggers exit {made}").splitlines()
    ]
    assert any(line["message"].endswith("code 7") for line in lines)
    assert {line["logger"] for line in lines} == {"exit"}
    assert "Killed 1 running" in cli("sandbox kill --all")


def test_templates(cli, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM e2bdev/base\nCOPY Dockerfile /copied\n")
    cli("template create app")
    assert "cli/app" in cli("template publish --yes app")
    [row] = cli.json("template list")
    assert (row["templateID"], row["public"], row["buildStatus"]) == ("app", True, "ready")
    made = cli("sandbox create --detach cli/app")
    assert "COPY" in cli(f"sandbox exec {made} cat /copied")
    cli(f"sandbox kill {made}")
    cli("template unpublish --yes app")
    assert re.search(r"Private\s+app", cli("template list"))
    cli("template delete --yes app")
    assert cli.json("template list") == []
