import os

import e2b
import pytest

from harness import DEADLINE, Certificate, Server, serving, temporary_home
from images import Registry


@pytest.fixture(scope="session")
def home():
    with temporary_home() as home:
        # The first boot may outlast an SDK's request timeout.
        home.airlock("run", "--", "true")
        yield home


@pytest.fixture(scope="session", autouse=True)
def server(home):
    """Points every SDK at a server of our own, so that none can fall back to the hosted service."""
    with Server(home) as server, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("E2B_")]:
            patch.delenv(name)
        for name, value in {**server.exports, "E2B_API_KEY": server.key}.items():
            patch.setenv(name, value)
        for name in ["NO_PROXY", "no_proxy"]:
            patch.setenv(name, "127.0.0.1,localhost,.localhost")
        yield server


@pytest.fixture(scope="module")
def sandbox():
    """One for all of a module's tests, which must leave it running."""
    with e2b.Sandbox.create(timeout=3 * DEADLINE) as sandbox:
        yield sandbox


@pytest.fixture
def create(server):
    """As `Sandbox.create`. Whatever a test made is killed when it ends, forks included."""

    def listed():
        return {row["sandboxID"] for row in server.api("GET", "/v2/sandboxes").json()}

    before = listed()
    yield lambda *template, timeout=DEADLINE, **options: e2b.Sandbox.create(
        *template, timeout=timeout, **options
    )
    for left in listed() - before:
        e2b.Sandbox.kill(left)


@pytest.fixture(scope="session")
def certificate(home):
    return Certificate.issue(home.path, ["api.test", "other.test", "*.sbx.localhost"])


@pytest.fixture(scope="session")
def registry():
    """Builds pull from it once `registry.config` is in the home's config."""
    registry = Registry()
    with serving(registry):
        yield registry
