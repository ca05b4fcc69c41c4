"""Volumes, their contents over HTTP, and their mounts."""

import asyncio
import datetime
import io
import os

import e2b
import pytest
from e2b.exceptions import VolumeException, VolumeNotFoundException, VolumePathNotFoundException

from harness import sh

pytestmark = pytest.mark.newest


@pytest.fixture
def volume():
    volume = e2b.Volume.create("data")
    yield volume
    e2b.Volume.destroy(volume.volume_id)


def content(server, volume, method, route, body=None):
    token = {"Authorization": f"Bearer {volume.token}"}
    return server.request(method, f"/volumecontent/{volume.volume_id}/{route}", token, body)


@pytest.mark.short
def test_a_volume_is_made_found_and_destroyed(server, volume):
    assert [(row.volume_id, row.name) for row in e2b.Volume.list()] == [(volume.volume_id, "data")]
    assert e2b.Volume.get_info(volume.volume_id).name == "data"
    e2b.Volume.connect(volume.volume_id).write_file("/file", "text")
    for name in ["data", "a b", ""]:
        assert server.api("POST", "/volumes", {"name": name}).status == 400
    assert [e2b.Volume.destroy(volume.volume_id) for _ in range(2)] == [True, False]
    assert content(server, volume, "GET", "file?path=file").status == 401
    with pytest.raises(VolumeNotFoundException):
        e2b.Volume.get_info(volume.volume_id)


@pytest.mark.short
def test_files_come_back_as_they_were_written(volume):
    large = os.urandom(5 << 20)
    for number, (given, kept) in enumerate(
        [
            ("", b""),
            ("t\u00e9xt", "t\u00e9xt".encode()),
            (io.StringIO("text"), b"text"),
            (io.BytesIO(large), large),
        ]
    ):
        assert volume.write_file(f"/a #{number}?", given).size == len(kept)
        assert volume.read_file(f"/a #{number}?", format="bytes") == kept
        assert b"".join(volume.read_file(f"/a #{number}?", format="stream")) == kept
    with pytest.raises(VolumeException, match="exists"):
        volume.write_file("/a #1?", "other", force=False)
    with pytest.raises(VolumePathNotFoundException):
        volume.write_file("/new/file", "text", force=False)
    for path in ["/a #1?", "/new/file"]:
        volume.write_file(path, "other", force=True)
        assert volume.read_file(path) == "other"
    assert len(volume.list("/")) == 5


@pytest.mark.short
def test_entries_have_owners_modes_and_times(volume):
    def describe(entry):
        return (entry.name, entry.path, entry.type.value, entry.uid, entry.gid, entry.mode)

    assert describe(volume.make_dir("/a/b", force=True)) == ("b", "/a/b", "directory", 9090, 9090, 0o777)
    assert describe(volume.make_dir("/c", uid=1, gid=2, mode=0o750))[3:] == (1, 2, 0o750)
    assert describe(volume.write_file("/a/b/f", "text")) == ("f", "/a/b/f", "file", 9090, 9090, 0o666)
    assert describe(volume.update_metadata("/a/b/f", uid=5, mode=0o640))[3:] == (5, 9090, 0o640)
    assert abs(volume.get_info("/a/b/f").mtime - datetime.datetime.now(datetime.UTC)) < datetime.timedelta(
        hours=1
    )
    assert [entry.path for entry in volume.list("/")] == ["/a", "/c"]
    assert [entry.path for entry in volume.list("/a", depth=2)] == ["/a/b", "/a/b/f"]
    with pytest.raises(VolumeException):
        volume.make_dir("/a", force=False)
    volume.remove("/a")
    assert [volume.exists(path) for path in ["/a/b/f", "/a", "/c"]] == [False, False, True]
    for call in [volume.get_info, volume.list, volume.read_file, volume.remove, volume.update_metadata]:
        with pytest.raises(VolumePathNotFoundException):
            call("/a")


def test_a_bad_request_gets_a_code_that_is_a_word(server, volume):
    volume.write_file("/file", "text")
    for method, route in [
        ("DELETE", "path?path=/"),
        ("GET", "path"),
        ("GET", "dir?path=/&depth=11"),
        ("GET", "dir?path=file"),
        ("GET", "file?path=/"),
        ("PUT", "file?path=file/under&force=true"),
        ("POST", "dir?path=a%00b"),
    ]:
        reply = content(server, volume, method, route)
        assert (reply.status, reply.json()["code"]) == (400, "bad_request"), route
    assert volume.read_file("/../../file") == "text"


def test_the_async_client_works(volume):
    async def round_trip():
        same = await e2b.AsyncVolume.connect(volume.volume_id)
        await same.write_file("/file", "text")
        return await same.read_file("/file"), [entry.name for entry in await same.list("/")]

    assert asyncio.run(round_trip()) == ("text", ["file"])


@pytest.mark.short
def test_sandboxes_and_the_api_share_a_mount_through_pauses_and_snapshots(server, volume, create):
    sandbox = create(volume_mounts={"/data": volume, "/mnt/twin": "data"})
    assert {(mount["name"], mount["path"]) for mount in sandbox.get_info().volume_mounts} == {
        ("data", "/data"),
        ("data", "/mnt/twin"),
    }
    volume.write_file("/from-api", "one")
    sandbox.files.write("/data/from-files", "two")
    assert sh(sandbox, "cat /mnt/twin/from-*; ln -s /etc/passwd /data/link") == "onetwo"
    assert volume.get_info("/link").target == "/etc/passwd"
    assert content(server, volume, "GET", "file?path=link").status == 400
    sandbox.pause()
    sh(sandbox.connect(), "echo three >/data/from-shell")
    assert volume.read_file("/from-shell") == "three\n"

    snapshot = sandbox.create_snapshot().snapshot_id
    assert sh(create(snapshot), "cat /data/from-api") == "one"
    assert sh(create(snapshot, volume_mounts={"/else": volume}), "ls /data; cat /else/from-api") == "one"
    assert e2b.Sandbox.delete_snapshot(snapshot)
    for path in ["data", "/data/", "/proc"]:
        assert (
            server.api("POST", "/sandboxes", {"volumeMounts": [{"name": "data", "path": path}]}).status == 400
        )
