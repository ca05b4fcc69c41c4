"""A Python context's process: IPython, with its results sent as events."""

# IPython has next to no annotations.
# mypy: allow-untyped-calls

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any, TextIO

import numpy
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.pylabtools import select_figure_formats
from matplotlib import pyplot
from traitlets.config import Config

from . import backend, forms, wire

# What these load is in the template's snapshot.
WARM_UP = [
    "import matplotlib.pyplot as plt, pandas as pd",
    "plt.plot([0, 1], label='a'); plt.title('a'); plt.legend(); pd.DataFrame({'a': [0.5]})",
    "1 / 0",
]


class MainResult(DisplayHook):
    def write_output_prompt(self) -> None:
        pass

    def compute_format_data(self, result: object) -> Any:
        bundle, metadata = super().compute_format_data(result)
        # Callers expect a string's own text, without quotes and escapes.
        return ({**bundle, "text/plain": result} if type(result) is str else bundle), metadata

    def write_format_data(self, format_dict: dict[str, Any], md_dict: object = None) -> None:
        Shell.instance().send_result(format_dict, is_main=True)


class OtherResults(DisplayPublisher):
    def publish(self, data: dict[str, Any], *_: object, **__: object) -> None:
        Shell.instance().send_result(data, is_main=False)

    def clear_output(self, wait: bool = False) -> None:
        pass


class Shell(InteractiveShell):
    _control: socket.socket | None = None
    _pid = 0
    _sending = threading.Lock()
    _running = False
    _traceback = ""

    @classmethod
    def warmed(cls) -> "Shell":
        shell: Shell = cls.instance(
            # History has a thread, which would not survive a fork.
            config=Config(HistoryManager={"enabled": False}),
            displayhook_class=MainResult,
            display_pub_class=OtherResults,
            colors="NoColor",
            display_page=True,
            separate_out="",
            separate_out2="",
        )
        forms.register(shell.display_formatter)
        select_figure_formats(shell, {"png"})
        shell.enable_matplotlib()
        shell.events.register("post_execute", backend.show_open_figures)
        for code in WARM_UP:
            shell.run_cell(code)
        shell.reset()
        return shell

    def serve(self, control: socket.socket) -> None:
        self._control, self._pid, hostname = control, os.getpid(), ""
        signal.signal(signal.SIGINT, self._interrupt)
        sys.path.insert(0, "")
        sys.argv = [""]
        sys.stdout, sys.stderr = _by_lines(1), _by_lines(2)
        for line in control.makefile("rb"):
            code, lasting, passing = json.loads(line)
            # A new name means a new sandbox, whose siblings have this same memory.
            if hostname != socket.gethostname():
                hostname = socket.gethostname()
                random.seed()
                numpy.random.seed()
            os.environ.update(lasting)
            with _environment(passing):
                failure = self._execute(code)
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            if os.getpid() != self._pid:
                # The code forked, and this is the child.
                return
            self._send(failure + wire.END)

    def _execute(self, code: str) -> bytes:
        """Returns the error event, if any."""
        self._traceback = ""
        error: BaseException | None
        try:
            self._running = True
            try:
                outcome = self.run_cell(code, store_history=True)
            finally:
                self._running = False
            error = outcome.error_before_exec or outcome.error_in_exec
        except KeyboardInterrupt as interrupt:
            error = interrupt
        if error is None:
            # Left by a result that could not be shown.
            os.write(2, self._traceback.encode(errors="replace"))
            return b""
        try:
            value = str(error)
        except Exception:
            value = "<unprintable>"
        text = self._traceback or "".join(traceback.format_exception(error))
        most = wire.LARGEST_EVENT // 64
        return wire.error(type(error).__name__, value[:most], text[:most])

    def _interrupt(self, *_: object) -> None:
        # Never in the middle of an event. The server repeats the signal.
        if self._running and not self._sending.locked():
            raise KeyboardInterrupt

    def _send(self, lines: bytes) -> None:
        if self._control and os.getpid() == self._pid:
            with self._sending:
                self._control.sendall(lines)

    def send_result(self, bundle: dict[str, Any], is_main: bool) -> None:
        event = wire.event("result", is_main_result=is_main, **forms.of(bundle))
        if len(event) > wire.LARGEST_EVENT:
            print(f"a result of {len(event)} bytes is too large; write it to a file", file=sys.stderr)
        else:
            self._send(event)

    def _showtraceback(self, etype: object, evalue: object, stb: Any) -> None:
        self._traceback = "\n".join(stb)

    def system(self, cmd: str) -> None:
        """Runs `!cmd` on our own pipes. IPython's terminal would mix stderr into stdout."""
        sys.stdout.flush()
        command = self.var_expand(cmd, depth=1)
        self.user_ns["_exit_code"] = subprocess.call(command, shell=True, executable="/bin/bash")

    def enable_matplotlib(self, gui: object = None) -> tuple[None, str]:
        """Whatever `%matplotlib` asks for, there is no screen."""
        pyplot.switch_backend(backend.NAME)
        return None, backend.NAME

    def enable_gui(self, gui: object = None) -> None:
        pass

    def ask_exit(self) -> None:
        raise SystemExit


def _by_lines(fd: int) -> TextIO:
    return open(fd, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)


@contextlib.contextmanager
def _environment(passing: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in passing}
    os.environ.update(passing)
    yield
    for name, value in before.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
