"""A registry, its token server, its blob storage and an HTTPS proxy to them, on one port.

It appends each request to `requests`, and does as `script.json` says. All of that file's keys are optional:

login       The Authorization header, or the refresh token, that earns a token. Without it, anyone gets one.
challenge   The WWW-Authenticate header, in place of one that names this server.
token_uses  How many requests a token is good for.
tls         Whether it also speaks TLS, with a certificate from `ca.pem`. Through the proxy it always does.
replies     Canned replies: `status` and `headers` answer the first `times` requests whose path has `to`,
            and lacks `unless`. `{path}` in a header is the request's, and `{in_3s}` is an HTTP date.
"""

import email.utils
import functools
import http.server
import json
import pathlib
import socket
import ssl
import subprocess
import sys
import threading
import time
import urllib.parse

LAYOUT = pathlib.Path(sys.argv[1])
SCRIPT = pathlib.Path("script.json")
TLS_HANDSHAKE = b"\x16"
lock = threading.Lock()
uses_left = {"Bearer issued-elsewhere": 1000}


def make_certificate(name, extra):
    new_key = f"-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key"
    command = f"openssl req -x509 {new_key} -subj /CN={name} -out {name}.pem {extra}"
    subprocess.run(command.split(), check=True, capture_output=True)


@functools.cache
def tls_context(name):
    names = f"-addext subjectAltName=DNS:{name},IP:127.0.0.1"
    make_certificate(name, f"-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE {names}")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(f"{name}.pem", f"{name}.key")
    return context


class Handler(http.server.BaseHTTPRequestHandler):
    scheme = "http"

    def handle(self):
        if self.request.recv(1, socket.MSG_PEEK) != TLS_HANDSHAKE:
            super().handle()
        elif json.loads(SCRIPT.read_text()).get("tls"):
            self.handle_tls("localhost")

    def handle_tls(self, name):
        with lock:
            context = tls_context(name)
        self.request = context.wrap_socket(self.request, server_side=True)
        self.scheme = "https"
        self.setup()
        super().handle()

    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        self.handle_tls(self.path.rpartition(":")[0])

    def do_GET(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
        request = {
            "method": self.command,
            "url": f"{self.scheme}://{self.headers['Host']}{self.path}",
            "authorization": self.headers["Authorization"],
            "form": dict(urllib.parse.parse_qsl(body)),
            "time": time.time(),
        }
        with lock:
            status, headers, content = self.answer(request, json.loads(SCRIPT.read_text()))
            with open("requests", "a") as log:
                print(json.dumps({**request, "status": status}), file=log)
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_HEAD = do_POST = do_GET

    def answer(self, request, script):
        path = urllib.parse.urlsplit(self.path).path
        for reply in script.get("replies", []):
            if reply["to"] in path and reply.get("unless", "\0") not in path and reply.get("times") != 0:
                reply["times"] = reply.get("times", 1000) - 1
                SCRIPT.with_suffix(".new").write_text(json.dumps(script))
                SCRIPT.with_suffix(".new").replace(SCRIPT)
                fields = {"path": self.path, "in_3s": email.utils.formatdate(time.time() + 3, usegmt=True)}
                headers = {name: value.format(**fields) for name, value in reply.get("headers", {}).items()}
                return reply["status"], headers, b""
        given = request["authorization"]
        if path.endswith("/token"):
            if script.get("login") not in (None, given or request["form"].get("refresh_token", "")):
                return 401, {}, b""
            token = f"token-{len(uses_left)}"
            uses_left[f"Bearer {token}"] = script.get("token_uses", 1000)
            return 200, {}, json.dumps({"access_token" if request["form"] else "token": token}).encode()
        if path.startswith("/v2/"):
            if uses_left.get(given, 0) == 0:
                own = f'Bearer realm="{self.scheme}://{self.headers["Host"]}/token",service="test"'
                return 401, {"WWW-Authenticate": script.get("challenge", own)}, b""
            uses_left[given] -= 1
        name = path.rpartition("/")[2]
        index = json.loads((LAYOUT / "index.json").read_text())["manifests"]
        tags = {entry["annotations"]["org.opencontainers.image.ref.name"]: entry["digest"] for entry in index}
        digest = tags.get(name, name)
        blob = LAYOUT / "blobs" / digest.replace(":", "/")
        return (
            (200, {"Docker-Content-Digest": digest}, blob.read_bytes()) if blob.is_file() else (404, {}, b"")
        )

    def log_message(self, *_):
        pass


make_certificate("ca", "")
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(*server.server_address, sep=":", flush=True)
server.serve_forever()
