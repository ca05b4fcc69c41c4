"""A scripted model on port 443, and an npm registry on port 80.

Usage: servers.py ADDRESS FOLDER PACKAGES

FOLDER holds `server.pem` and `script.json`, a list of shell commands. A conversation that has N tool results
is told to run command N, or is ended if there is none. Each request to the model adds a line to
`requests.jsonl`. PACKAGES holds what `npm pack` wrote, each with its manifest beside it.
"""

import json
import shutil
import ssl
import sys
import threading
import uuid
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

Json = dict[str, Any]

ADDRESS = sys.argv[1]
FOLDER = Path(sys.argv[2])
PACKAGES = Path(sys.argv[3])
LAST_WORDS = "The script has ended."
# Codex's tool runs JavaScript. A slow command returns a session, which is polled.
CODEX_PROGRAM = """// @exec: {"yield_time_ms": 600000}
let step = await tools.exec_command({cmd: COMMAND});
let output = step.output;
while (step.session_id) {
  step = await tools.write_stdin({session_id: step.session_id, chars: ""});
  output += step.output;
}
text(output);
"""


def anthropic_results(request: Json) -> list[Any]:
    contents = [message["content"] for message in request["messages"] if isinstance(message["content"], list)]
    return [
        block.get("content") for content in contents for block in content if block["type"] == "tool_result"
    ]


def anthropic_events(request: Json, command: str | None) -> Iterator[Json]:
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": request["model"]}
    yield {"type": "message_start", "message": {**message, "content": [], "usage": usage}}
    block: Json = {"type": "text", "text": ""}
    delta = {"type": "text_delta", "text": LAST_WORDS}
    if command:
        shell = next(tool["name"] for tool in request["tools"] if tool["name"].lower() == "bash")
        block = {"type": "tool_use", "id": new_id("toolu"), "name": shell, "input": {}}
        delta = {
            "type": "input_json_delta",
            "partial_json": json.dumps({"command": command, "description": "A step"}),
        }
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    yield {"type": "content_block_delta", "index": 0, "delta": delta}
    yield {"type": "content_block_stop", "index": 0}
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": "tool_use" if command else "end_turn"},
        "usage": usage,
    }
    yield {"type": "message_stop"}


def openai_results(request: Json) -> list[Any]:
    return [item["output"] for item in request["input"] if item.get("type", "").endswith("_call_output")]


def openai_events(request: Json, command: str | None) -> Iterator[Json]:
    response = {"id": new_id("resp")}
    yield {"type": "response.created", "response": response}
    item: Json = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": LAST_WORDS}],
    }
    if command:
        code = CODEX_PROGRAM.replace("COMMAND", json.dumps(command))
        item = {"type": "custom_tool_call", "call_id": new_id("call"), "name": "exec", "input": code}
    yield {"type": "response.output_item.done", "item": item}
    yield {"type": "response.completed", "response": response}


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


APIS = {
    "/v1/messages": (anthropic_results, anthropic_events),
    "/v1/responses": (openai_results, openai_events),
}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def begin(self, status: int, kind: str, length: int) -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(length))
        self.end_headers()

    def reply(self, status: int, kind: str, body: str) -> None:
        self.begin(status, kind, len(body.encode()))
        self.wfile.write(body.encode())


class Model(Handler):
    def do_GET(self) -> None:
        self.reply(404, "application/json", "{}")

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        api = APIS.get(urlsplit(self.path).path)
        if api is None:
            return self.do_GET()
        request = json.loads(body)
        results = api[0](request)
        # An agent also asks for such things as a title, and offers no tools then.
        has_tools = any(part.get("tools") for part in [request, *request.get("input", [])])
        script = json.loads((FOLDER / "script.json").read_text()) if has_tools else []
        keys = [self.headers[name] for name in ("X-Api-Key", "Authorization") if name in self.headers]
        with (FOLDER / "requests.jsonl").open("a") as log:
            log.write(json.dumps({"keys": keys, "results": results}) + "\n")
        events = api[1](request, script[len(results)] if len(results) < len(script) else None)
        self.reply(
            200,
            "text/event-stream",
            "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events),
        )


class Registry(Handler):
    def do_GET(self) -> None:
        name = unquote(self.path[1:])
        tarballs = {tarball.name: tarball for tarball in PACKAGES.glob("*.tgz")}
        if name in tarballs:
            self.begin(200, "application/octet-stream", tarballs[name].stat().st_size)
            with tarballs[name].open("rb") as file:
                return shutil.copyfileobj(file, self.wfile)
        versions = {}
        for tarball in tarballs.values():
            manifest = json.loads(tarball.with_suffix(".json").read_text())
            if manifest["name"] == name:
                dist = {"tarball": f"http://{self.headers['Host']}/{tarball.name}"}
                versions[manifest["version"]] = {**manifest, "dist": dist}
        if not versions:
            return self.reply(404, "application/json", "{}")
        # Codex's build for each platform is a version with a suffix.
        tags = {"latest": min(versions, key=len)}
        self.reply(
            200, "application/json", json.dumps({"name": name, "dist-tags": tags, "versions": versions})
        )


def main() -> None:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(FOLDER / "server.pem")
    model = ThreadingHTTPServer((ADDRESS, 443), Model)
    model.socket = tls.wrap_socket(model.socket, server_side=True, do_handshake_on_connect=False)
    for server in (model, ThreadingHTTPServer((ADDRESS, 80), Registry)):
        threading.Thread(target=server.serve_forever, daemon=True).start()
    print("ready", flush=True)
    sys.stdin.read()


main()
