"""Tiny images, made of the host's programs, and a registry on loopback that serves them."""

import hashlib
import http.server
import io
import json
import re
import shutil
import tarfile
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from harness import BUILT, check_output

MANIFEST = "application/vnd.oci.image.manifest.v1+json"


@dataclass
class Link:
    target: str


def busybox():
    """A root's files, by path: each is bytes, a `Link`, or None for a folder."""
    unpacked = (BUILT / "e2e-work/tools" / folder / "busybox" for folder in ["bin", "usr/bin"])
    program = next((path for path in unpacked if path.exists()), None) or Path(shutil.which("busybox"))
    applets = {f"bin/{name}": Link("busybox") for name in check_output(program, "--list").split()}
    return applets | {
        "bin/busybox": program.read_bytes(),
        "usr/bin/env": Link("/bin/busybox"),
        "etc/passwd": b"root:x:0:0:root:/root:/bin/sh\n",
        "etc/group": b"root:x:0:\n",
        "root": None,
        "tmp": None,
    }


def programs(*names):
    """The host's programs, in /bin, with their libraries."""
    files = {}
    for name in names:
        program = Path(shutil.which(name))
        files[f"bin/{name}"] = program.read_bytes()
        for library in re.findall(r"(/\S+) \(0x", check_output("ldd", program)):
            files[library.lstrip("/")] = Path(library).read_bytes()
    return files


def layer(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for path, content in sorted(files.items()):
            entry = tarfile.TarInfo(path)
            entry.mode = 0o1777 if path == "tmp" else 0o755
            if isinstance(content, Link):
                entry.type, entry.linkname = tarfile.SYMTYPE, content.target
            elif content is None:
                entry.type = tarfile.DIRTYPE
            else:
                entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content) if entry.size else None)
    return packed.getvalue()


class Pulls(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        kind, body = self.server.paths.get(urlsplit(self.path).path, (None, b""))
        self.send_response(200 if kind else 404)
        self.send_header("Content-Type", kind or "text/plain")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Docker-Content-Digest", f"sha256:{hashlib.sha256(body).hexdigest()}")
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


class Registry(http.server.ThreadingHTTPServer):
    """`config` holds the tables of config.toml that make it the only source of every registry's images."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Pulls)
        self.paths = {"/v2/": ("application/json", b"{}")}
        self.port = self.server_address[1]
        self.config = (
            f'\n[registry]\nmirrors_only = true\n[registry.mirrors]\n"*" = ["http://127.0.0.1:{self.port}"]\n'
        )

    def push(self, reference, *layers, **config):
        """`reference` is like `library/tiny:1`. A layer is a dict of files or a tar. `config` is OCI's."""
        name, tag = reference.split(":")

        def add(route, kind, body):
            digest = f"sha256:{hashlib.sha256(body).hexdigest()}"
            self.paths[f"/v2/{name}/{route}/{digest}"] = kind, body
            return {"mediaType": kind, "digest": digest, "size": len(body)}

        tars = [files if isinstance(files, bytes) else layer(files) for files in layers]
        blobs = [add("blobs", "application/vnd.oci.image.layer.v1.tar", tar) for tar in tars]
        rootfs = {"type": "layers", "diff_ids": [blob["digest"] for blob in blobs]}
        settings = json.dumps({"architecture": "amd64", "os": "linux", "config": config, "rootfs": rootfs})
        settings = add("blobs", "application/vnd.oci.image.config.v1+json", settings.encode())
        manifest = json.dumps(
            {"schemaVersion": 2, "mediaType": MANIFEST, "config": settings, "layers": blobs}
        )
        add("manifests", MANIFEST, manifest.encode())
        self.paths[f"/v2/{name}/manifests/{tag}"] = MANIFEST, manifest.encode()
