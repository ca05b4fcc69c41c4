"""What passes between the server and a context's process.

The server sends a request on a socket. The process answers there with lines: events for the client, as
JSON, and then END. Its stdout and stderr are pipes, so its children's output needs no help.
"""

import json

END = b"end\n"
LARGEST_EVENT = 64 << 20


def event(kind: str, **fields: object) -> bytes:
    # ASCII only, since clients also split lines at some other characters.
    return json.dumps({"type": kind, **fields}, allow_nan=False).encode() + b"\n"


def error(name: str, value: str, traceback: str = "") -> bytes:
    return event("error", name=name, value=value, traceback=traceback or f"{name}: {value}")
