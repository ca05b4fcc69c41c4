"""Files, watches and signed URLs."""

import random

import e2b
import pytest

from harness import eventually, sh


@pytest.mark.short
def test_a_write_makes_its_folders_under_the_users_home(sandbox):
    assert sandbox.files.write("a/b/ü x.txt", "text").path == "/home/user/a/b/ü x.txt"
    assert sandbox.files.read("/home/user/a/b/ü x.txt") == "text"
    assert sh(sandbox, "stat -c %U a a/b a/b/*").split() == ["user"] * 3


@pytest.mark.parametrize(
    "options",
    [{}, {"use_octet_stream": True}, {"use_octet_stream": True, "gzip": True}],
    ids=["multipart", "raw", "gzip"],
)
def test_a_large_file_comes_back_the_same(sandbox, options):
    data = random.Random(str(options)).randbytes(5 << 20)
    sandbox.files.write("large", data, **options)
    assert sandbox.files.read("large", format="bytes") == data


def test_one_request_writes_several_files(sandbox):
    written = sandbox.files.write_files([{"path": "many/one", "data": "1"}, {"path": "many/two", "data": ""}])
    assert [file.name for file in written] == ["one", "two"]
    assert [sandbox.files.read(file.path) for file in written] == ["1", ""]


@pytest.mark.short
def test_list_stat_move_and_remove(sandbox):
    files = sandbox.files
    assert files.make_dir("tree/deep")
    assert not files.make_dir("tree/deep")
    files.write("tree/deep/old", "12345")
    files.rename("tree/deep/old", "tree/deep/new")
    assert [entry.name for entry in files.list("tree")] == ["deep"]
    assert [entry.name for entry in files.list("tree", depth=2)] == ["deep", "new"]
    info = files.get_info("tree/deep/new")
    assert (info.type, info.size, info.owner, info.mode) == (e2b.FileType.FILE, 5, "user", 0o644)
    files.remove("tree")
    files.remove("tree")
    assert not files.exists("tree")


def test_errors_have_their_own_types(sandbox):
    with pytest.raises(e2b.FileNotFoundException):
        sandbox.files.read("absent")
    with pytest.raises(e2b.InvalidArgumentException):
        sandbox.files.read("/etc")
    with pytest.raises(e2b.InvalidArgumentException):
        sandbox.files.read("/etc/shadow")
    assert "root:" in sandbox.files.read("/etc/shadow", user="root")


def test_a_full_disk_is_reported(sandbox):
    sh(sandbox, "mkdir /small && mount -t tmpfs -o size=4k,mode=777 none /small", user="root")
    with pytest.raises(e2b.NotEnoughSpaceException):
        sandbox.files.write("/small/file", "x" * 100_000)


@pytest.mark.newest
def test_metadata_stays_with_a_file(sandbox):
    sandbox.files.write("tagged", "", metadata={"origin": "test"})
    assert sandbox.files.get_info("tagged").metadata == {"origin": "test"}


def test_an_upload_with_no_metadata_has_none_in_its_reply(server, sandbox):
    url, headers = sandbox.upload_url("plain"), {"Content-Type": "application/octet-stream"}
    [plain] = server.request("POST", url, headers, b"text").json()
    assert plain == {"name": "plain", "type": "file", "path": "/home/user/plain"}
    [tagged] = server.request("POST", url, headers | {"X-Metadata-Origin": "test"}, b"text").json()
    assert tagged == plain | {"metadata": {"origin": "test"}}


def test_a_watch_reports_changes_below_its_folder(sandbox):
    sandbox.files.make_dir("watched/below")
    watch, seen = sandbox.files.watch_dir("watched", recursive=True), set()
    sh(sandbox, "echo > watched/below/file; rm watched/below/file")

    def saw_all():
        seen.update((event.name, event.type.value) for event in watch.get_new_events())
        return {("below/file", kind) for kind in ["create", "write", "remove"]} <= seen

    eventually("three changes", saw_all)
    watch.stop()
    with pytest.raises(e2b.NotFoundException):
        sandbox.files.watch_dir("absent")


@pytest.mark.short
def test_signed_urls_need_no_header(server, sandbox):
    upload = sandbox.upload_url("signed", use_signature_expiration=3600)
    assert server.request("POST", upload, {"Content-Type": "application/octet-stream"}, b"data").status == 200
    assert server.request("GET", sandbox.download_url("signed")).body == b"data"


def test_a_signature_covers_path_operation_user_and_expiry(server, sandbox):
    sandbox.files.write("shown", "data")
    sandbox.files.write("hidden", "data")
    url = sandbox.download_url("shown", user="user", use_signature_expiration=3600)
    assert server.request("GET", url).status == 200
    for method, changed in [
        ("GET", url.replace("shown", "hidden")),
        ("GET", url.replace("username=user", "username=root")),
        ("GET", url.replace("signature_expiration=", "signature_expiration=1")),
        ("GET", url.partition("&signature_expiration")[0]),
        ("GET", sandbox.download_url("shown", use_signature_expiration=-10)),
        ("POST", url),
    ]:
        assert server.request(method, changed).status == 401, changed
