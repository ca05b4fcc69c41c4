"""A registry with token authentication, on a bad day. It fails the first request for each manifest, and
cuts the first download of each blob short. It logs the resumed ones in the file `resumed`."""

import http.server
import json
import pathlib
import sys

layout, login, seen = pathlib.Path(sys.argv[1]), sys.argv[2], set()


class Handler(http.server.BaseHTTPRequestHandler):
    def reply(self, status, body=b"", headers=(), cut=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:cut])

    def do_GET(self):
        given = self.headers["Authorization"]
        if self.path.startswith("/token"):
            return self.reply(200, b'{"token": "granted"}') if given == f"Basic {login}" else self.reply(401)
        if given != "Bearer granted":
            challenge = f'Bearer realm="http://{self.headers["Host"]}/token",service="test"'
            return self.reply(401, headers={"WWW-Authenticate": challenge})
        *_, kind, name = self.path.partition("?")[0].split("/")
        index = json.loads((layout / "index.json").read_text())["manifests"]
        tags = {entry["annotations"]["org.opencontainers.image.ref.name"]: entry["digest"] for entry in index}
        blob, first = layout / "blobs" / tags.get(name, name).replace(":", "/"), name not in seen
        seen.add(name)
        if not blob.exists():
            self.reply(404)
        elif kind == "manifests":
            self.reply(503) if first else self.reply(200, blob.read_bytes())
        elif span := self.headers["Range"]:
            with open("resumed", "a") as log:
                print(name, file=log)
            self.reply(206, blob.read_bytes()[int(span.removeprefix("bytes=").rstrip("-")) :])
        else:
            self.reply(200, blob.read_bytes(), cut=blob.stat().st_size // 2 if first else None)

    def log_message(self, *_):
        pass


server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(*server.server_address, sep=":", flush=True)
server.serve_forever()
