"""What the bucket shows of guests, and what becomes of changes to it."""

import contextlib
import ctypes
import json
import re
import secrets

import pytest

from bucket import without_bulk_delete
from harness import eventually, sh
from test_cluster import holder, recall, remember

ZSTD_MAGIC = re.compile(rb"\x28\xb5\x2f\xfd")
MEMORY_CHUNK, DISK_CHUNK = 8 << 10, 64 << 10


def zstd_frames(data):
    """Decompresses each frame, wherever it begins."""
    zstd, size = ctypes.CDLL("libzstd.so.1"), ctypes.c_size_t
    zstd.ZSTD_findFrameCompressedSize.restype = zstd.ZSTD_decompress.restype = ctypes.c_ssize_t
    source, output = ctypes.create_string_buffer(data), ctypes.create_string_buffer(32 << 20)
    for magic in ZSTD_MAGIC.finditer(data):
        frame = ctypes.byref(source, magic.start())
        # Errors are negative.
        stored = zstd.ZSTD_findFrameCompressedSize(frame, size(len(data) - magic.start()))
        if (
            stored > 0
            and (length := zstd.ZSTD_decompress(output, size(len(output)), frame, size(stored))) > 0
        ):
            yield ctypes.string_at(output, length)


def search(bucket, markers):
    """Each marker that is in any object, with the length of the object or the frame that holds it."""
    found = set()
    for data in map(bucket.get, bucket.objects()):
        for text in [data, *zstd_frames(data)]:
            found |= {(marker, len(text)) for marker in markers if marker.encode() in text}
    return found


def encryption(node):
    return {row["name"]: row["encryption"] for row in json.loads(node.home.airlock("node", "ls", "--json"))}


@contextlib.contextmanager
def reconfigured(node, old, new):
    def restart(text):
        config.write_text(text)
        node.stop()
        node.home.airlock("restart")
        node.start()
        eventually("the node", lambda: node.states()[node.name] == "ready")

    config = node.home.state / "config.toml"
    before = config.read_text()
    assert old in before
    try:
        restart(before.replace(old, new))
        yield
    finally:
        restart(before)
        # Later tests expect each node to have a pool.
        node.home.airlock("run", "--", "true")


def test_no_object_shows_a_guests_memory_or_disk_unless_encryption_is_off(cluster):
    sandbox = cluster.nodes[0].create()
    own, other, _ = holder(cluster, sandbox)
    markers = in_memory, on_disk = secrets.token_hex(16), secrets.token_hex(16)
    remember(sandbox, in_memory)
    sh(sandbox, f"yes {on_disk} | head -n 1000 >file; sync")
    sandbox.pause()
    assert encryption(own) == dict.fromkeys("abc", "on")
    assert search(cluster.bucket, markers) == set()

    with reconfigured(other, "[cluster.bucket]", "[cluster.bucket]\nencrypt = false"):
        assert encryption(other)[other.name] == "off"
        assert recall(other.connect(sandbox)) == in_memory
        sandbox.pause()
        assert search(cluster.bucket, markers) >= {(in_memory, MEMORY_CHUNK), (on_disk, DISK_CHUNK)}

    # The next pause has an unencrypted base, and must keep none of it.
    assert (recall(own.connect(sandbox)), sh(sandbox, "uniq file")) == markers
    sandbox.pause()
    own.home.airlock("gc")
    assert search(cluster.bucket, markers) == set()
    assert [name for name in cluster.bucket.objects() if not name.endswith(".enc")] == []


def paused_twice(cluster):
    """Returns a sandbox that remembers a word, its node, another node, and its second pause's objects."""
    sandbox = cluster.nodes[0].create()
    own, other, _ = holder(cluster, sandbox)
    sandbox.pause()
    remember(own.connect(sandbox), "word")
    before = cluster.bucket.objects()
    sandbox.pause()
    return sandbox, own, other, cluster.bucket.objects() - before


def test_a_changed_byte_is_refused_and_loses_nothing_once_it_is_put_right(cluster):
    sandbox, _, other, added = paused_twice(cluster)
    assert len(added) >= 2, "a manifest and a pack"
    for name in added:
        intact = cluster.bucket.get(name)
        changed = bytearray(intact)
        changed[len(changed) // 2] ^= 1
        cluster.bucket.put(name, changed)
        try:
            with pytest.raises(Exception, match="500: the host failed"):
                other.connect(sandbox)
            assert f"{name.split('/')[-1]} is damaged" in (other.home.state / "supervisor.log").read_text()
        finally:
            cluster.bucket.put(name, intact)
    assert recall(other.connect(sandbox)) == "word"


def test_a_sandbox_whose_last_upload_is_gone_can_be_paused_again(cluster):
    sandbox, own, other, added = paused_twice(cluster)
    own.connect(sandbox)
    for name in added:
        cluster.bucket.delete(name)
    sandbox.pause()
    assert recall(other.connect(sandbox)) == "word"


def test_gc_needs_no_bulk_delete_and_goes_on_after_a_failed_one(cluster):
    a, _, c = cluster.nodes
    # The collector must read the manifests of every owner, and keep their packs.
    key = a.home.airlock("key", "create")
    eventually("the new key", lambda: c.api("GET", "/sandboxes", key=key).status == 200)
    kept = f"/sandboxes/{a.api('POST', '/sandboxes', {'timeout': 600}, key).json()['sandboxID']}"
    a.home.airlock("gc")
    assert a.api("POST", f"{kept}/pause", key=key).status == 204
    needed = cluster.bucket.objects()
    garbage = {f"airlock/uploads/abandoned/{number}" for number in range(50)}
    for name in garbage:
        cluster.bucket.put(name, b"garbage")

    undeletable = {min(garbage), max(garbage)}
    with without_bulk_delete(undeletable) as proxy, reconfigured(c, cluster.bucket.url, proxy):
        assert "did not delete 2 of 50 unused objects" in c.home.run("gc").stderr
        assert cluster.bucket.objects() == needed | undeletable
        undeletable.clear()
        c.home.airlock("gc")
        assert cluster.bucket.objects() == needed
    assert a.api("DELETE", kept, key=key).status == 204
