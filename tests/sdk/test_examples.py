"""The manual's examples, and the npm SDK."""

import shutil
import sys

import pytest

from harness import ROOT, WORK, check_output

EXAMPLES = ROOT / "docs/examples"
NODE = WORK / "node"
QUICKSTART = "42\npaused\nprint(6 * 7)"


@pytest.mark.short
def test_the_python_example():
    assert check_output(sys.executable, EXAMPLES / "quickstart.py") == QUICKSTART


def test_the_fork_example():
    assert check_output(sys.executable, EXAMPLES / "best_of_three.py").splitlines() == [
        "1 of 3: xs[len(xs) // 2]",
        "2 of 3: sorted(xs)[len(xs) // 2]",
        "3 of 3: statistics.median(xs)",
        "kept: def median(xs): return statistics.median(xs)",
    ]


def test_the_typescript_example():
    shutil.copy(EXAMPLES / "quickstart.mts", NODE)
    flags = ["--strict", "--skipLibCheck", "--module", "nodenext", "--types", "node"]
    check_output(NODE / "node_modules/.bin/tsc", *flags, "quickstart.mts", cwd=NODE)
    assert check_output("node", NODE / "quickstart.mjs") == QUICKSTART


def test_the_npm_sdk():
    script = shutil.copy(ROOT / "tests/sdk/npm_sdk.mjs", NODE)
    assert "# pass 8\n" in check_output("node", "--test-reporter=tap", script)
