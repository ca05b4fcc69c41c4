"""Steers where new sandboxes go."""

import contextlib

from harness import eventually


@contextlib.contextmanager
def passed_over(cluster, node):
    """It gets no new sandbox, as after a drain, but keeps those that it has."""

    def wait_for(state):
        eventually(state, lambda: all(other.states()[node.name] == state for other in cluster.nodes))

    marker = node.home.state / "draining"
    marker.touch()
    try:
        wait_for("draining")
        yield
    finally:
        marker.unlink()
        wait_for("ready")
