import contextlib
import tempfile
from pathlib import Path

import pytest

from harness import WORK, Home


@pytest.fixture(scope="module")
def storage():
    """A module that overrides this with parameters gets a home for each."""


@pytest.fixture(scope="module")
def home(storage):
    """Each module has its own home, since one starts on the released binary and the other on the new."""
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as folder, contextlib.closing(Home(Path(folder))) as home:
        yield home
