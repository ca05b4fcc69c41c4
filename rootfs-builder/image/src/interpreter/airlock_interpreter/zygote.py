"""A process that has loaded the libraries, and forks one for each context.

Loading takes many seconds under emulation. A fork takes next to none, and shares the memory.
"""

import gc
import json
import os
import signal
import socket
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

LARGEST_REQUEST = 1 << 16

# Each request is a script. The trap is set for each, since one that has returned may not fire again.
BASH_LOOP = r"""
while :; do
    trap 'return 130 2>/dev/null' INT
    IFS= read -r -d '' -u 62 _airlock_request || { (($? > 128)) && continue; exit; }
    eval "$_airlock_request" 62>&-
    _airlock_status=$?
    ((_airlock_status == 0)) || builtin printf >&62 \
        '{"type":"error","name":"ExitStatus","value":"%d","traceback":"exit status %d"}\n' \
        "$_airlock_status" "$_airlock_status"
    builtin printf 'end\n' >&62
done
"""


class Zygote:
    """The server's end."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork() == 0:
            self._socket.close()
            _exit_after(lambda: _serve(theirs))
        theirs.close()

    def spawn(self, language: str, cwd: str, fds: Sequence[int]) -> int:
        """Takes the process's socket, stdout and stderr. Its pid stays reserved until `reap`."""
        pid = self._ask({"language": language, "cwd": cwd}, fds)
        if pid < 0:
            raise OSError(-pid, os.strerror(-pid))
        return pid

    def reap(self, pid: int) -> int:
        """Returns the exit code of a process that has ended, or minus its signal."""
        return self._ask({"reap": pid}, [])

    def _ask(self, request: object, fds: Sequence[int]) -> int:
        try:
            socket.send_fds(self._socket, [json.dumps(request).encode()], fds)
            return int(self._socket.recv(32))
        except (ConnectionError, ValueError):
            # No context can start without it. The launcher starts both of us again.
            os.write(2, b"the zygote has ended\n")
            os._exit(1)


def _exit_after(work: Callable[[], None]) -> NoReturn:
    """A child must never return into its parent's code."""
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _serve(server: socket.socket) -> None:
    from .shell import Shell

    shell = Shell.warmed()
    # Or else each child's collector would write to, and so copy, all of the shared pages.
    gc.freeze()

    def become(language: str, cwd: str, control: int, stdout: int, stderr: int) -> None:
        server.close()
        os.setsid()
        for fd, target in [(os.open(os.devnull, os.O_RDONLY), 0), (stdout, 1), (stderr, 2)]:
            os.dup2(fd, target)
            os.close(fd)
        os.chdir(cwd)
        os.environ["PWD"] = cwd
        os.set_inheritable(control, False)
        if language == "python":
            return shell.serve(socket.socket(fileno=control))
        os.dup2(control, 62)
        for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execv("/bin/bash", ["bash", "-c", BASH_LOOP])

    def spawn(language: str, cwd: str, fds: list[int]) -> int:
        try:
            return os.fork() or _exit_after(lambda: become(language, cwd, *fds))
        except OSError as error:
            return -(error.errno or 1)
        finally:
            for fd in fds:
                os.close(fd)

    while True:
        message, fds, _, _ = socket.recv_fds(server, LARGEST_REQUEST, 3)
        if not message:
            return
        request = json.loads(message)
        if "reap" in request:
            answer = os.waitstatus_to_exitcode(os.waitpid(request["reap"], 0)[1])
        else:
            answer = spawn(request["language"], request["cwd"], fds)
        server.send(b"%d" % answer)
