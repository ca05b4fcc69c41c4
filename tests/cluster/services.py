"""A bridge in a network namespace that has no way out, and the servers that run on it."""

import contextlib
import signal
import subprocess
import urllib.request

from harness import check_output, eventually

HUB, ETCD, S3 = "10.77.0.1", "10.77.0.100", "10.77.0.101"


def ip(commands, *inside):
    check_output(*inside, "ip", "-batch", "-", input=commands + "\n")


def make_bridge():
    assert check_output("ip", "route") == "", "run this through `scripts/test cluster`"
    addresses = "".join(f"address add {address}/24 dev hub\n" for address in [HUB, ETCD, S3])
    ip(f"link set lo up\nlink add name hub type bridge\n{addresses}link set dev hub up")


def fetch(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=5) as reply:
        return reply.read().decode()
    return None


class Service:
    def __init__(self, folder, command, is_ready):
        self.folder, self.command, self.is_ready = folder, command.split(), is_ready
        folder.mkdir()
        self.start()

    def start(self):
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(self.command, cwd=self.folder, stdout=log, stderr=log)
        eventually(f"{self.command[0]} is ready", self.is_ready)

    def stop(self):
        self.process.kill()
        self.process.wait()

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)
