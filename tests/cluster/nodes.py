"""A node of the cluster, in a network namespace of its own on the bridge."""

import contextlib
import json
import os
import shutil
import signal
import socket
import socketserver
import threading

import e2b

from harness import BINARY, DEADLINE, Home, Server
from services import ETCD, HUB, S3, Namespace

LEASE = 8


class Relay(socketserver.ThreadingTCPServer):
    """Lets clients reach a node through loopback."""

    daemon_threads = allow_reuse_address = True

    def __init__(self, address, port):
        super().__init__(("127.0.0.1", port), None)
        self.target = (address, port)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client, _):
        def carry(source, sink):
            with contextlib.suppress(OSError):
                while data := source.recv(1 << 16):
                    sink.sendall(data)
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)

        with contextlib.suppress(OSError), socket.create_connection(self.target) as node:
            threading.Thread(target=carry, args=(client, node), daemon=True).start()
            carry(node, client)


class Node(Server):
    """A home, and its `airlock serve`, in a network namespace of their own. `etcd` is lines of config."""

    def __init__(self, folder, number, first=None, *, etcd, binary=BINARY, name=None):
        self.name, self.address, self.port = folder.name, f"10.77.0.1{number}", 8700 + number
        self.namespace = Namespace(f"to{number}", self.address)
        self.inside = self.namespace.inside

        folder.mkdir()
        self.home, self.flags, self.relay = (
            Home(folder),
            ["--allow-emulation"],
            Relay(self.address, self.port),
        )
        self.install(binary)
        self.home.configure(f"""hosts = {{ "api.test" = "{HUB}" }}
            [cluster]
            {f'name = "{name}"' if name else ""}
            node = "{self.name}"
            listen = "{self.address}:8788"
            lease = {LEASE}
            {etcd}
            [cluster.bucket]
            name = "airlock"
            endpoint = "http://{S3}:8333"
            access_key = "id"
            secret_key = "key"
        """)
        if first:
            shutil.copytree(first.home.state / "keys", self.home.state / "keys")
        self.key = first.key if first else self.home.airlock("key", "create")
        url = f"http://127.0.0.1:{self.port}"
        self.options = {"api_url": url, "sandbox_url": url, "api_key": self.key, "domain": "sbx.localhost"}

    def install(self, binary):
        script = self.home.path / "bin/airlock"
        script.unlink()
        script.write_text(f"#!/bin/sh\nexec {' '.join(self.inside)} '{binary}' \"$@\"\n")
        script.chmod(0o755)

    def create(self, *template, **options):
        return e2b.Sandbox.create(*template, timeout=DEADLINE, **options, **self.options)

    def connect(self, sandbox):
        return e2b.Sandbox.connect(sandbox.sandbox_id, timeout=DEADLINE, **self.options)

    def describe(self, sandbox):
        return self.api("GET", f"/sandboxes/{sandbox.sandbox_id}").json()

    def held(self):
        """The state of each sandbox that it has, by id."""
        return {row["id"]: row["state"] for row in json.loads(self.home.airlock("ls", "--json"))}

    def states(self):
        return {row["name"]: row["state"] for row in json.loads(self.home.airlock("node", "ls", "--json"))}

    def metric(self, name):
        lines = self.home.airlock("metrics").splitlines()
        return sum(float(line.split()[1]) for line in lines if line.startswith(f"airlock_{name} "))

    def kill(self):
        """Its supervisor and its VMs, as a power cut would."""
        while pids := set(self.home.processes()):
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self.stop()

    def cut_off(self):
        """From etcd. Clients, other nodes and the servers of its guests can still reach it."""
        return self.namespace.unable_to_reach(ETCD)

    def close(self):
        try:
            self.home.close()
        finally:
            self.kill()
            self.relay.shutdown()
            self.namespace.close()
