"""The server's end of one context's process."""

import asyncio
import codecs
import contextlib
import json
import os
import re
import select
import shlex
import signal
import socket
import time
from dataclasses import dataclass
from typing import Protocol

from . import wire
from .zygote import Zygote

# Code whose client has gone is interrupted this often, and killed if it outlasts them all.
INTERRUPTS = 10
SECONDS_BETWEEN_INTERRUPTS = 3
SECONDS_BETWEEN_CHECKS = 0.2
# No less than a pipe holds, so that one read empties it.
READ_SIZE = 1 << 16


class Client(Protocol):
    def is_gone(self) -> bool: ...

    async def send(self, events: bytes) -> None: ...


@dataclass
class Execution:
    code: str
    sandbox_env: dict[str, str]
    own_env: dict[str, str]
    client: Client


def _for_python(code: str, lasting: dict[str, str], passing: dict[str, str]) -> bytes:
    return json.dumps([code, lasting, passing]).encode() + b"\n"


def _for_bash(code: str, lasting: dict[str, str], passing: dict[str, str]) -> bytes:
    def words(env: dict[str, str]) -> list[str]:
        # bash has no way to set any other name.
        return [f"{name}={shlex.quote(env[name])}" for name in env if re.fullmatch(r"(?a)[^\W\d]\w*", name)]

    # Sourced, so that an interrupt can return from it.
    source = " ".join([*words(passing), f"source /dev/fd/63 63<<<{shlex.quote(code)}\0"])
    return "\n".join([*(f"export {word}" for word in words(lasting)), source]).encode(errors="replace")


LANGUAGES = {"python": _for_python, "bash": _for_bash}


def _read(fd: int) -> bytes | None:
    """None if there is nothing yet, and empty at the end."""
    try:
        return os.read(fd, READ_SIZE)
    except BlockingIOError:
        return None
    except ConnectionError:
        return b""


async def _until_readable(fds: list[int]) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    for fd in fds:
        loop.add_reader(fd, ready.set)
    try:
        await ready.wait()
    finally:
        for fd in fds:
            loop.remove_reader(fd)


class Kernel:
    def __init__(self, zygote: Zygote, language: str, cwd: str) -> None:
        self._zygote, self._encode = zygote, LANGUAGES[language]
        self._control, theirs = socket.socketpair()
        (stdout, their_stdout), (stderr, their_stderr) = os.pipe(), os.pipe()
        try:
            self._pid = zygote.spawn(language, cwd, [theirs.fileno(), their_stdout, their_stderr])
        except OSError:
            os.close(stdout)
            os.close(stderr)
            raise
        finally:
            theirs.close()
            os.close(their_stdout)
            os.close(their_stderr)
        self._control.setblocking(False)
        os.set_blocking(stdout, False)
        os.set_blocking(stderr, False)
        decoder = codecs.getincrementaldecoder("utf-8")
        self._pipes = {stdout: ("stdout", decoder("replace")), stderr: ("stderr", decoder("replace"))}
        self._client: Client | None = None
        self._idle = asyncio.Event()
        self._count = 0
        self._sandbox_env: dict[str, str] = {}
        self._killed_because = ""
        # Its result says why the process ended.
        self.ended = asyncio.create_task(self._relay())

    async def run(self, execution: Execution) -> None:
        """Returns when the code or the process has ended."""
        client = execution.client
        self._count += 1
        await client.send(wire.event("number_of_executions", execution_count=self._count))
        if self.ended.done():
            return
        # Only what is new, so that the code's own changes stay.
        lasting = dict(execution.sandbox_env.items() - self._sandbox_env.items())
        self._sandbox_env.update(lasting)
        self._client = client
        self._idle.clear()
        # In a task, since a process that is stopped would never take it all.
        sending = asyncio.create_task(self._send(self._encode(execution.code, lasting, execution.own_env)))
        try:
            while not client.is_gone():
                if await self._is_idle_within(SECONDS_BETWEEN_CHECKS):
                    return
            for _ in range(INTERRUPTS):
                self._signal(signal.SIGINT)
                if await self._is_idle_within(SECONDS_BETWEEN_INTERRUPTS):
                    return
            await self.kill("was killed, since code whose client had gone ignored every interrupt")
        finally:
            sending.cancel()

    async def kill(self, because: str) -> None:
        self._killed_because = self._killed_because or because
        self._signal(signal.SIGKILL)
        await asyncio.wait([self.ended])

    async def _send(self, request: bytes) -> None:
        with contextlib.suppress(OSError):
            await asyncio.get_running_loop().sock_sendall(self._control, request)

    async def _is_idle_within(self, seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), seconds)
        return self._idle.is_set()

    def _signal(self, number: int) -> None:
        if self.ended.done():
            return
        try:
            os.killpg(self._pid, number)
        except ProcessLookupError:
            # It has only just been forked, and has no group yet.
            os.kill(self._pid, number)

    async def _relay(self) -> str:
        """Reads even between executions, so that a background process never blocks on its output."""
        control, process = self._control.fileno(), os.pidfd_open(self._pid)
        unsent = bytearray()
        while len(unsent) <= wire.LARGEST_EVENT:
            await _until_readable([control, process, *self._pipes])
            # In this order, so that all output from before an END is sent before it.
            data = _read(control)
            await self._relay_output()
            if data == b"" or (data is None and _has_exited(process)):
                break
            whole, newline, rest = (data or b"").rpartition(b"\n")
            if newline:
                await self._relay_events(bytes(unsent + whole + newline))
                unsent.clear()
            unsent += rest
        self._signal(signal.SIGKILL)
        await _until_readable([process])
        await self._relay_output()
        for fd in [process, *self._pipes]:
            os.close(fd)
        self._control.close()
        code = self._zygote.reap(self._pid)
        self._client = None
        self._idle.set()
        if code == -signal.SIGKILL:
            return self._killed_because or "was killed, perhaps for want of memory"
        return f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"

    async def _relay_output(self) -> None:
        for fd, (kind, decoder) in list(self._pipes.items()):
            data = _read(fd)
            if data == b"":
                del self._pipes[fd]
                os.close(fd)
            elif data and (text := decoder.decode(data)) and self._client:
                await self._client.send(wire.event(kind, text=text, timestamp=time.time_ns()))

    async def _relay_events(self, lines: bytes) -> None:
        for line in lines.splitlines(keepends=True):
            if line == wire.END:
                self._client = None
                self._idle.set()
            elif self._client:
                await self._client.send(line)


def _has_exited(pidfd: int) -> bool:
    """Its socket doesn't tell, since a child of it may hold that open."""
    poll = select.poll()
    poll.register(pidfd, select.POLLIN)
    return bool(poll.poll(0))
