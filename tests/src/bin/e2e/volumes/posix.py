"""Checks what programs rely on, in the working folder."""

import contextlib
import errno
import mmap
import os
import socket
import sqlite3
import stat
import tempfile
from pathlib import Path


def fails(code, call, *args):
    try:
        call(*args)
    except OSError as error:
        return error.errno == code
    return False


# An open file outlives its name, and leaves nothing behind.
with tempfile.TemporaryFile(dir=".") as unnamed, open("old", "w+") as replaced:
    unnamed.write(b"x" * 300_000)
    replaced.write("old")
    replaced.flush()
    Path("new").write_text("new")
    os.rename("new", "old")
    for file in [unnamed, replaced]:
        file.seek(0)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert (len(unnamed.read()), replaced.read(), os.fstat(replaced.fileno()).st_nlink) == (300_000, "old", 0)
    assert os.listdir() == ["old"]

os.makedirs("a/b")
with open("a/b/file", "w") as moved:
    os.rename("a", "c")
    moved.write("follows")
os.link("c/b/file", "twin")
os.symlink("c/b/file", "link")
assert (Path("link").read_text(), os.stat("twin").st_nlink) == ("follows", 2)
assert os.path.samefile("twin", "link")
assert fails(errno.ENOTEMPTY, os.rmdir, "c")
assert fails(errno.EEXIST, os.open, "twin", os.O_CREAT | os.O_EXCL)
assert fails(errno.EPERM, os.mknod, "null", stat.S_IFCHR, os.makedev(1, 3))

os.chown("twin", 1000, 1001)
os.chmod("twin", 0o4750)
os.utime("twin", ns=(-5_000_000_001, 1_234_567_891_011))
found = os.stat("c/b/file")
assert (found.st_uid, found.st_gid, found.st_mode, found.st_mtime_ns) == (
    1000,
    1001,
    0o100750,
    1_234_567_891_011,
)

os.mkfifo("fifo")
with socket.socket(socket.AF_UNIX) as server:
    server.bind("socket")
assert Path("fifo").is_fifo()
assert Path("socket").is_socket()

with open("mapped", "w+b") as file:
    file.truncate(100_000)
    with mmap.mmap(file.fileno(), 0) as pages:
        pages[-4:] = b"last"
assert Path("mapped").read_bytes()[-5:] == b"\0last"

os.mkdir("many")
names = {f"{number:0100}" for number in range(300)}
for name in names:
    os.close(os.open(f"many/{name}", os.O_CREAT))
assert set(os.listdir("many")) == names
for entry in os.scandir("many"):
    os.unlink(entry)
os.rmdir("many")

for mode in ["delete", "wal"]:
    with contextlib.closing(sqlite3.connect(mode)) as one, contextlib.closing(sqlite3.connect(mode)) as other:
        one.executescript(f"pragma journal_mode = {mode}; create table t (x)")
        for _ in range(5):
            with one:
                one.executemany("insert into t values (randomblob(2000))", [()] * 20)
        assert other.execute("select count(*) from t").fetchone() == (100,)
        one.execute("vacuum")
        assert other.execute("pragma integrity_check").fetchone() == ("ok",)
