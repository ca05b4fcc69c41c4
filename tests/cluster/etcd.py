"""The lane's etcd, which has three members, TLS and authentication, and a plain one."""

import base64
import contextlib
import json
import ssl
import urllib.request

from harness import check_output, eventually
from services import MEMBERS, PLAIN_ETCD, Namespace, Service, fetch, ip

PASSWORD = "made-up password"


def encode(text):
    return base64.b64encode(text.encode()).decode()


def issue(folder, name, subject, *options):
    """Writes a certificate to NAME.crt, its key to NAME.key, and both to NAME.pem."""
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    parts = [folder / f"{name}.crt", folder / f"{name}.key"]
    check_output(*new.split(), "-subj", subject, "-out", parts[0], "-keyout", parts[1], *options, cwd=folder)
    (folder / f"{name}.pem").write_text("".join(part.read_text() for part in parts))


class Gateway:
    """What an administrator does, through etcd's JSON gateway."""

    tls, has_auth = None, False

    def post(self, path, body, headers):
        request = urllib.request.Request(f"{self.url}/v3/{path}", json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=30, context=self.tls) as reply:
            return json.load(reply)

    def call(self, path, **body):
        headers = {}
        if self.has_auth:
            login = {"name": "root", "password": PASSWORD}
            headers["Authorization"] = self.post("auth/authenticate", login, {})["token"]
        return self.post(path, body, headers)

    def add_user(self, name, prefix=None):
        """It may read and write the keys under a prefix that ends with a slash."""
        self.call("auth/user/add", name=name, password=PASSWORD)
        self.call("auth/role/add", name=name)
        self.call("auth/user/grant", user=name, role=name)
        if prefix:
            keys = {"key": encode(prefix), "range_end": encode(prefix[:-1] + "0")}
            self.call("auth/role/grant", name=name, perm={"permType": "READWRITE", **keys})

    def enable_auth(self):
        self.add_user("root")
        self.call("auth/enable")
        self.has_auth = True


class Process(Service):
    def __init__(self, folder, address, scheme, flags="", inside=()):
        self.address, self.url = address, f"{scheme}://{address}:2379"
        self.metrics_url = f"http://{address}:2381"
        self.folder = folder
        self.command = [
            *inside,
            *f"etcd --name {folder.name} --bcrypt-cost 4 --listen-metrics-urls {self.metrics_url}".split(),
            *f"--listen-client-urls {self.url} --advertise-client-urls {self.url}".split(),
            *f"--listen-peer-urls {scheme}://{address}:2380 {flags}".split(),
        ]
        folder.mkdir()

    def is_ready(self):
        return "true" in (fetch(f"{self.metrics_url}/health") or "")

    def metric(self, *parts):
        lines = eventually("etcd's metrics", lambda: fetch(f"{self.metrics_url}/metrics")).splitlines()
        return sum(
            float(line.split()[-1])
            for line in lines
            if all(part in line for part in parts) and line[0] != "#"
        )


class PlainEtcd(Process, Gateway):
    """One member, with no TLS and no authentication."""

    def __init__(self, folder):
        super().__init__(folder, PLAIN_ETCD, "http")
        self.start()

    def settings(self):
        return f'etcd.endpoints = ["{self.url}"]'


class Member(Process):
    def __init__(self, folder, address):
        self.namespace = Namespace(folder.name, address)
        everyone = ",".join(f"member{index}=https://{peer}:2380" for index, peer in enumerate(MEMBERS))
        tls = "cert-file ../server.crt,key-file ../server.key,trusted-ca-file ../ca.crt,client-cert-auth"
        flags = " ".join(f"--{flag} --peer-{flag}" for flag in tls.split(","))
        flags += f" --initial-cluster {everyone} --initial-advertise-peer-urls https://{address}:2380"
        super().__init__(folder, address, "https", flags, self.namespace.inside)

    def cut_off_from_peers(self):
        """Clients can still reach it."""
        return self.namespace.unable_to_reach(*(peer for peer in MEMBERS if peer != self.address))

    @contextlib.contextmanager
    def cut_off(self):
        """From everything. Packets vanish, and no connection is reset."""
        ip(f"link set dev {self.namespace.link} nomaster")
        try:
            yield
        finally:
            ip(f"link set dev {self.namespace.link} master hub")


class Etcd(Gateway):
    """`start`, `stop`, `frozen` and the counts are of all its members."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        issue(folder, "ca", "/CN=authority", "-addext", "keyUsage=keyCertSign")
        signed = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
        names = ",".join(f"IP:{address}" for address in MEMBERS)
        issue(folder, "server", "/CN=server", *signed, "-addext", f"subjectAltName={names}")
        issue(folder, "airlock", "/CN=airlock", *signed)
        issue(folder, "nameless", "/O=test", *signed)
        # The gateway refuses a certificate that has a common name.
        self.tls = ssl.create_default_context(cafile=folder / "ca.crt")
        self.tls.load_cert_chain(folder / "nameless.pem")
        self.members = [Member(folder / f"member{index}", address) for index, address in enumerate(MEMBERS)]
        self.url = self.members[0].url
        try:
            self.start()
            self.add_user("airlock", "/")
            self.enable_auth()
        except BaseException:
            self.close()
            raise

    def settings(self, number=1):
        """Each node begins with another member. Odd ones log in by certificate, and even ones by password."""
        urls = [self.members[(number + step - 1) % 3].url for step in range(3)]
        identity, login = "airlock", ""
        if number % 2 == 0:
            identity, login = "nameless", f'etcd.user = "airlock"\netcd.password = "{PASSWORD}"'
        return f"""etcd.endpoints = {json.dumps(urls)}
            etcd.ca_file = "{self.folder}/ca.crt"
            etcd.identity_file = "{self.folder}/{identity}.pem"
            {login}"""

    def start(self):
        for member in self.members:
            member.launch()
        self.wait_until_whole()

    def wait_until_whole(self):
        eventually("three healthy members", lambda: all(member.is_ready() for member in self.members))

    def stop(self):
        for member in self.members:
            member.stop()

    def close(self):
        self.stop()
        for member in self.members:
            member.namespace.close()

    @contextlib.contextmanager
    def frozen(self):
        with contextlib.ExitStack() as stack:
            for member in self.members:
                stack.enter_context(member.frozen())
            yield

    def metric(self, *parts):
        return sum(member.metric(*parts) for member in self.members)

    def requests(self):
        """Transactions and reads so far, without the read that follows each renewal of a lease."""

        def count(member):
            lines = fetch(f"{member.metrics_url}/metrics").splitlines()
            started = [line for line in lines if line.startswith("grpc_server_started_total")]
            txns, reads, renewals = (
                sum(int(float(line.split()[-1])) for line in started if f'method="{name}"' in line)
                for name in ["Txn", "Range", "LeaseKeepAlive"]
            )
            return txns, reads - renewals

        # A count that falls between a renewal and its read is too low.
        counts = [max(count(member) for _ in range(4)) for member in self.members]
        return [sum(column) for column in zip(*counts, strict=True)]
