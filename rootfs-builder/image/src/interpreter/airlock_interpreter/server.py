"""The HTTP routes."""

import asyncio
import base64
import json
import os
import socket
from typing import Any

from aiohttp import web

from .contexts import Context
from .kernel import LANGUAGES, Execution
from .zygote import Zygote

MOST_CONTEXTS = 64
LARGEST_BODY = 64 << 20
LARGEST_HEADER = 4 << 20
# A client that takes no output for this long counts as gone.
STALL_SECONDS = 60
# The sandbox's own variables, which it was given after this process had started.
ENV_HEADER = "X-Airlock-Env"


class Stream:
    """The reply to an execution. A failure to send is not the sender's concern."""

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self.response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})

    def is_gone(self) -> bool:
        return self._request.transport is None or self._request.transport.is_closing()

    async def send(self, events: bytes) -> None:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                await self.response.write(events)
        except OSError:
            if self._request.transport:
                self._request.transport.abort()


async def _body(request: web.Request) -> dict[str, Any]:
    try:
        body = json.loads(await request.read() or "{}")
    except ValueError:
        body = None
    if not isinstance(body, dict):
        raise web.HTTPBadRequest(text="the body must be a JSON object")
    return body


def _text(body: dict[str, Any], name: str) -> str:
    value = body.get(name)
    if value is not None and not isinstance(value, str):
        raise web.HTTPBadRequest(text=f"{name} must be a string")
    return value or ""


def _language(body: dict[str, Any]) -> str:
    language = _text(body, "language").strip().lower() or "python"
    if language not in LANGUAGES:
        raise web.HTTPBadRequest(text=f"the language {language!r} is not supported; use python or bash")
    return language


def _variables(env: object, source: str) -> dict[str, str]:
    if not isinstance(env, dict):
        raise web.HTTPBadRequest(text=f"{source} must be an object of names and values")
    for name, value in env.items():
        if not name or "=" in name or not isinstance(value, str) or "\0" in name + value:
            raise web.HTTPBadRequest(
                text=f"{source} can't set {name!r}; give a name and a string, without NUL"
            )
    return env


def _sandbox_env(request: web.Request) -> dict[str, str]:
    try:
        env = json.loads(base64.b64decode(request.headers.get(ENV_HEADER, "") + "==") or "{}")
    except ValueError:
        env = None
    return _variables(env, ENV_HEADER)


class Routes:
    def __init__(self, zygote: Zygote, home: str) -> None:
        self._zygote, self._home = zygote, home
        self._contexts: dict[str, Context] = {}
        self._defaults: dict[str, str] = {}

    def _add(self, language: str, cwd: str) -> Context:
        if len(self._contexts) >= MOST_CONTEXTS:
            raise web.HTTPConflict(text=f"the limit is {MOST_CONTEXTS} contexts; remove one first")
        if not os.path.isdir(cwd):
            raise web.HTTPBadRequest(text=f"{cwd!r} is not a folder; make it first, or give another cwd")
        try:
            context = Context(self._zygote, language, cwd)
        except OSError as error:
            raise web.HTTPInternalServerError(text=f"the context did not start: {error.strerror}") from error
        self._contexts[context.id] = context
        return context

    def default(self, language: str) -> Context:
        context = self._contexts.get(self._defaults.get(language, "")) or self._add(language, self._home)
        self._defaults[language] = context.id
        return context

    def _find(self, wanted: str) -> Context:
        if wanted not in self._contexts:
            raise web.HTTPNotFound(text=f"context {wanted!r} was not found")
        return self._contexts[wanted]

    async def health(self, _: web.Request) -> web.Response:
        return web.Response(text="OK")

    async def execute(self, request: web.Request) -> web.StreamResponse:
        body, stream = await _body(request), Stream(request)
        code, wanted = _text(body, "code"), _text(body, "context_id")
        if body.get("code") is None or "\0" in code:
            raise web.HTTPBadRequest(text="code must be a string, without NUL")
        if wanted and _text(body, "language"):
            raise web.HTTPBadRequest(text="give a context_id or a language, but not both")
        own_env = _variables(body.get("env_vars") or {}, "env_vars")
        execution = Execution(code, _sandbox_env(request), own_env, stream)
        context = self._find(wanted) if wanted else self.default(_language(body))
        await stream.response.prepare(request)
        await context.execute(execution)
        return stream.response

    async def create(self, request: web.Request) -> web.Response:
        body = await _body(request)
        cwd = os.path.normpath(os.path.join(self._home, _text(body, "cwd")))
        return web.json_response(self._add(_language(body), cwd).describe())

    async def list(self, _: web.Request) -> web.Response:
        return web.json_response([context.describe() for context in self._contexts.values()])

    async def restart(self, request: web.Request) -> web.Response:
        await self._find(request.match_info["id"]).restart()
        return web.Response(status=204)

    async def remove(self, request: web.Request) -> web.Response:
        await self._contexts.pop(self._find(request.match_info["id"]).id).remove()
        return web.Response(status=204)


def serve(listener: socket.socket, zygote: Zygote, home: str) -> None:
    async def application() -> web.Application:
        routes = Routes(zygote, home)
        # This waits for the zygote, so an answer to /health means that all is loaded.
        routes.default("python")
        app = web.Application(client_max_size=LARGEST_BODY, handler_args={"max_field_size": LARGEST_HEADER})
        app.router.add_get("/health", routes.health)
        app.router.add_post("/execute", routes.execute)
        app.router.add_get("/contexts", routes.list)
        app.router.add_post("/contexts", routes.create)
        app.router.add_post("/contexts/{id}/restart", routes.restart)
        app.router.add_delete("/contexts/{id}", routes.remove)
        return app

    # A signal must count as a failure, which makes the launcher start us again.
    web.run_app(application(), sock=listener, handle_signals=False, access_log=None, print=None)
