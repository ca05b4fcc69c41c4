"""The cluster's S3 server, and a proxy that makes it a lesser one."""

import contextlib
import http.client
import http.server
import json
import os
import subprocess
from pathlib import Path
from urllib.parse import urlencode, urlsplit
from xml.etree import ElementTree

from harness import DEADLINE, serving
from services import HUB, S3, Service

PORT = 8333
SIGNED = [
    "--aws-sigv4",
    "aws:amz:us-east-1:s3",
    "-u",
    "id:key",
    "-H",
    "x-amz-content-sha256: UNSIGNED-PAYLOAD",
]


def request(method, path, body=None, timeout=DEADLINE):
    """The reply's body, or None if the request failed."""
    command = ["curl", "-fs", "-m", str(timeout), "-X", method, *SIGNED, f"http://{S3}:{PORT}/airlock{path}"]
    if body is not None:
        command += ["-H", "Content-Type: application/octet-stream", "--data-binary", "@-"]
    ran = subprocess.run(command, input=body or b"", capture_output=True, check=False)
    return ran.stdout if ran.returncode == 0 else None


class Bucket(Service):
    url = f"http://{S3}:{PORT}"

    def __init__(self, folder):
        identity = {
            "name": "test",
            "credentials": [{"accessKey": "id", "secretKey": "key"}],
            "actions": ["Admin"],
        }
        (folder.parent / "s3.json").write_text(json.dumps({"identities": [identity]}))
        command = f"weed server -dir . -ip {S3} -s3 -s3.config ../s3.json"
        volumes = "-master.volumeSizeLimitMB 512 -volume.max 32 -volume.minFreeSpace 1GiB"
        # Its parts talk through sockets in /tmp, named by their ports, which no network namespace hides.
        first = 10_000 + os.getpid() % 2000 * 4
        master, volume, filer, s3 = self.ports = range(first, first + 4)
        ports = f"-master.port {master} -volume.port {volume} -filer.port {filer} -s3.port.grpc {s3 + 10_000}"
        sockets = "-filer.localSocket filer.sock -s3.localSocket s3.sock"
        super().__init__(folder, f"{command} {volumes} {ports} {sockets}", self.takes_objects)

    def stop(self):
        super().stop()
        for port in self.ports:
            for socket in Path("/tmp").glob(f"seaweedfs-*-grpc-{port + 10_000}.sock"):
                socket.unlink()

    def takes_objects(self):
        request("PUT", "", timeout=5)
        return request("PUT", "/probe", b"x" * 5000, timeout=5) is not None

    def objects(self, cluster="airlock"):
        """The names of all that one cluster has stored."""
        names = []
        while True:
            # Older curls sign a query as it is written, so it must be in order.
            query = urlencode({"marker": names[-1] if names else "", "prefix": f"{cluster}/"})
            listing = ElementTree.fromstring(request("GET", f"?{query}"))
            names += [key.text for key in listing.findall("{*}Contents/{*}Key")]
            if listing.findtext("{*}IsTruncated") != "true":
                return set(names)

    def get(self, name):
        data = request("GET", f"/{name}")
        assert data is not None, name
        return data

    def put(self, name, data):
        assert request("PUT", f"/{name}", data) is not None, name

    def delete(self, name):
        assert request("DELETE", f"/{name}") is not None, name


@contextlib.contextmanager
def without_bulk_delete(undeletable):
    """Gives the URL of a proxy that refuses `?delete`, and to delete the objects in `undeletable`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            target = urlsplit(self.path)
            if target.query.startswith("delete"):
                return self.send_error(501)
            if self.command == "DELETE" and target.path.removeprefix("/airlock/") in undeletable:
                return self.send_error(403)
            with contextlib.closing(http.client.HTTPConnection(S3, PORT, timeout=DEADLINE)) as link:
                link.request(self.command, self.path, body or None, dict(self.headers))
                reply = link.getresponse()
                self.send_response_only(reply.status)
                for name, value in reply.getheaders():
                    if name.lower() != "transfer-encoding":
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(reply.read())

        do_GET = do_PUT = do_POST = do_DELETE = forward

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 64

    with serving(Server((HUB, 0), Handler)) as port:
        yield f"http://{HUB}:{port}"
