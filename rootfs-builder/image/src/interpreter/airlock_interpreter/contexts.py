"""Contexts: a name for a process that keeps state, and is replaced when it ends."""

import asyncio
import uuid

from . import wire
from .kernel import Execution, Kernel
from .zygote import Zygote


class Context:
    def __init__(self, zygote: Zygote, language: str, cwd: str) -> None:
        self.id, self.language, self.cwd = str(uuid.uuid4()), language, cwd
        self._zygote = zygote
        self._kernel = Kernel(zygote, language, cwd)
        self._turn = asyncio.Lock()
        self._removed = False

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": self.language, "cwd": self.cwd}

    async def execute(self, execution: Execution) -> None:
        async with self._turn:
            kernel, client = self._kernel, execution.client
            if client.is_gone():
                return
            ran = not kernel.ended.done()
            if ran:
                await kernel.run(execution)
            # The loss is kept for the next client, if this one can't be told.
            if not kernel.ended.done() or client.is_gone():
                return
            more = "" if ran else ", and this code did not run"
            message = f"the context {kernel.ended.result()}; its state is lost{more}"
            await client.send(wire.error("ContextEnded", message))
            if kernel is self._kernel and not self._removed:
                self._kernel = Kernel(self._zygote, self.language, self.cwd)

    async def restart(self) -> None:
        old, self._kernel = self._kernel, Kernel(self._zygote, self.language, self.cwd)
        await old.kill("was restarted")

    async def remove(self) -> None:
        self._removed = True
        await self._kernel.kill("was removed")
