"""Volumes on one node, and on a file system that all share."""

import contextlib

import e2b

from harness import eventually, sh


@contextlib.contextmanager
def new_volume(cluster, node):
    """Gives the reply, once every node knows it."""
    made = node.api("POST", "/volumes", {"name": "data"}).json()
    path = f"/volumes/{made['volumeID']}"
    eventually("the volume", lambda: all(node.api("GET", path).status == 200 for node in cluster.nodes))
    yield made
    assert cluster.nodes[0].api("DELETE", path).status == 204
    eventually("its removal", lambda: all(node.api("GET", path).status == 404 for node in cluster.nodes))


def read(node, volume, path):
    token = {"Authorization": f"Bearer {volume['token']}"}
    return node.request("GET", f"/volumecontent/{volume['volumeID']}/file?path={path}", token).body


@contextlib.contextmanager
def sharing(cluster, folder):
    configs = {
        config: config.read_text() for config in (node.home.state / "config.toml" for node in cluster.nodes)
    }
    for config, text in configs.items():
        config.write_text(text.replace("[cluster]", f'[cluster]\nvolumes = "{folder}"'))
    try:
        # A node tells the others of itself before this returns.
        for node in cluster.nodes:
            node.home.airlock("node", "drain", "--undo")
        yield
    finally:
        for config, text in configs.items():
            config.write_text(text)


def test_a_sandbox_goes_to_its_volumes_node_and_a_drain_leaves_it_there(cluster):
    a, b, c = cluster.nodes
    with new_volume(cluster, b) as volume:
        sandbox = a.create(volume_mounts={"/data": "data"})
        forks = sandbox.fork(count=2)
        sh(sandbox, "printf text >/data/file")
        sandbox.pause()
        assert sh(c.connect(sandbox), "cat /data/file") == "text"
        assert (len(b.held()), read(c, volume, "file")) == (1 + len(forks), b"text")

        drained = a.home.run("node", "drain", "b")
        try:
            assert (drained.returncode, sandbox.sandbox_id in drained.stderr) == (125, True)
            assert "only b has their volumes" in drained.stderr
            assert sh(sandbox, "cat /data/file") == "text"
        finally:
            b.home.airlock("node", "drain", "--undo")
    assert [*(b.home.state / "volumes").iterdir()] == []


def test_on_a_shared_file_system_a_sandbox_moves_with_its_open_files(cluster, tmp_path):
    a = cluster.nodes[0]
    with sharing(cluster, tmp_path), new_volume(cluster, a) as volume:
        sandbox = a.create(volume_mounts={"/data": "data"})
        holder = "exec 3>>/data/log; printf before >&3; until [ -e go ]; do sleep 1; done; printf ,after >&3"
        sandbox.commands.run(holder, background=True, timeout=0).disconnect()
        eventually("the first write", lambda: read(a, volume, "log") == b"before")
        first = a.describe(sandbox)["clientID"]
        try:
            a.home.airlock("node", "drain", first)
            assert a.describe(sandbox)["clientID"] != first
        finally:
            a.home.airlock("node", "drain", "--undo", first)
        sh(sandbox, "touch go")
        eventually(
            "the second", lambda: all(read(node, volume, "log") == b"before,after" for node in cluster.nodes)
        )
        e2b.Sandbox.kill(sandbox.sandbox_id, **a.options)
    assert [*tmp_path.iterdir()] == []
