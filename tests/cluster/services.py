"""A bridge in a network namespace that has no way out, and the servers that run on it."""

import contextlib
import signal
import subprocess
import urllib.request

from harness import check_output, eventually

HUB, S3 = "10.77.0.1", "10.77.0.101"
# Every etcd has an address in this range.
ETCD = "10.77.0.200/29"
PLAIN_ETCD, MEMBERS = "10.77.0.204", ["10.77.0.201", "10.77.0.202", "10.77.0.203"]


def ip(commands, *inside):
    check_output(*inside, "ip", "-batch", "-", input=commands + "\n")


def make_bridge():
    assert check_output("ip", "route") == "", "run this through `scripts/test cluster`"
    addresses = "".join(f"address add {address}/24 dev hub\n" for address in [HUB, PLAIN_ETCD, S3])
    ip(f"link set lo up\nlink add name hub type bridge\n{addresses}link set dev hub up")
    # Otherwise the bridge takes the lowest of its ports' addresses, which changes as they come and go.
    ip("link set dev hub address 02:00:00:00:00:01")


def fetch(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=5) as reply:
        return reply.read().decode()
    return None


class Namespace:
    """A host on the bridge. `inside` begins a command that runs there."""

    def __init__(self, link, address):
        self.link = link
        self.holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.holder.stdout.readline()
        self.inside = ["nsenter", f"--net=/proc/{self.holder.pid}/ns/net"]
        ip(
            f"link add name {link} type veth peer name out netns {self.holder.pid}\n"
            f"link set dev {link} master hub up"
        )
        ip(f"link set lo up\naddress add {address}/24 dev out\nlink set dev out up", *self.inside)

    @contextlib.contextmanager
    def unable_to_reach(self, *addresses):
        ip("\n".join(f"route add blackhole {address}" for address in addresses), *self.inside)
        try:
            yield
        finally:
            ip("\n".join(f"route delete blackhole {address}" for address in addresses), *self.inside)

    def close(self):
        # The kernel would delete it only later, when its name may be wanted again.
        ip(f"link delete dev {self.link}")
        self.holder.communicate()


class Service:
    def __init__(self, folder, command, is_ready):
        self.folder, self.command, self.is_ready = folder, command.split(), is_ready
        folder.mkdir()
        self.start()

    def launch(self):
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(self.command, cwd=self.folder, stdout=log, stderr=log)

    def start(self):
        self.launch()
        eventually(f"{self.folder.name} is ready", self.is_ready)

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
