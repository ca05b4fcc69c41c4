"""The release that every later build must stay compatible with: its binary and its source."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import ROOT, WORK, Home, check_output

COMMIT = Path(__file__).with_name("released_commit.txt").read_text().strip()


def binary():
    """The released `airlock`. Without one, the calling test is skipped."""
    path = os.environ.get("AIRLOCK_RELEASED_BINARY")
    if not path:
        pytest.skip("needs the released binary: run `scripts/test upgrade`, or set AIRLOCK_RELEASED_BINARY")
    return Path(path).resolve(strict=True)


def install(home, binary):
    """Makes `binary` the home's `airlock`. A supervisor that is running stays as it is."""
    link = home.path / "bin/airlock"
    link.unlink()
    link.symlink_to(binary)


def source(path):
    """The text of a file as it was released."""
    is_absent = subprocess.run(["git", "cat-file", "-e", COMMIT], cwd=ROOT, check=False).returncode != 0
    if is_absent and check_output("git", "rev-parse", "--is-shallow-repository", cwd=ROOT) == "true":
        pytest.skip("this shallow clone lacks the released commit: run `git fetch --unshallow`")
    return check_output("git", "show", f"{COMMIT}:{path}", cwd=ROOT)


def cache_base_image():
    """Has the released binary build its `base`, which every later home then finds in the cache."""
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as folder, contextlib.closing(Home(Path(folder))) as home:
        install(home, binary())
        home.airlock("run", "--", "true")


if __name__ == "__main__":
    cache_base_image()
