"""What the cluster has promised the soak's clients, and a witness of which nodes act for a sandbox."""

import http.server
import itertools
import threading
import time
from dataclasses import dataclass, field, replace

# It forks nothing, since an emulated guest makes that slow. It reads its name only once it is connected, so a
# fork never reports as its source.
REPORTER = r"""
trap '' PIPE
exec 4<> <(:)
ticket=none
while :; do
    if exec 3<>/dev/tcp/api.test/$1; then
        read -r name </proc/sys/kernel/hostname
        printf 'GET /%s/%s HTTP/1.1\r\nHost: api.test:%s\r\n\r\n' "$name" "$ticket" "$1" >&3
        if read -r -t 20 _ status next <&3 && [[ $status == 200 ]]; then
            ticket=${next%$'\r'}
            echo "$ticket" >/dev/shm/ticket
        fi
        exec 3<&-
    fi
    read -r -t 1 <&4
done
"""


class Witness(http.server.HTTPServer):
    """Hands each guest a chain of tickets, through its node's gateway.

    A guest shows its last ticket to get the next. One that shows an older ticket has gone back to a snapshot,
    and so is a new incarnation: the later tickets are then void. Whoever shows a ticket that a report through
    another node made void is an old incarnation that still acts.
    """

    request_queue_size = 128

    def __init__(self, address):
        super().__init__((address, 0), Report)
        self.lock, self.numbers = threading.Lock(), itertools.count()
        self.chains, self.void, self.last_report = {}, {}, {}
        self.violations, self.reports, self.moves = [], 0, 0

    def report(self, sandbox, ticket, node):
        with self.lock:
            chain = self.chains.setdefault(sandbox, [])
            if self.void.get((sandbox, ticket), (node,))[0] != node:
                self.violations.append(f"{sandbox} reported through {node} after another node had taken over")
            if ticket in chain:
                while chain[-1] != ticket:
                    self.void[sandbox, chain.pop()] = (node, time.time())
            chain.append(f"t{next(self.numbers)}@{node}")
            self.reports += 1
            self.moves += self.last_report.get(sandbox, (node,))[0] != node
            self.last_report[sandbox] = (node, time.time())
            return chain[-1]

    def check_reply(self, sandbox, ticket, asked):
        """A client has read the guest's ticket, in a request that began at `asked`."""
        node, when = self.void.get((sandbox, ticket), (None, asked))
        assert when >= asked or ticket.endswith(f"@{node}"), f"an old incarnation of {sandbox} replied"


class Report(http.server.BaseHTTPRequestHandler):
    timeout = 5

    def do_GET(self):
        _, sandbox, ticket = self.path.split("/")
        self.send_response(200, self.server.report(sandbox, ticket, self.client_address[0]))
        self.end_headers()

    def log_message(self, *_):
        pass


@dataclass
class Files:
    """Each write makes a file of its own, so a request that takes effect late can't hide another."""

    tried: frozenset = frozenset()
    # A write was acknowledged, or a read has shown the file.
    present: frozenset = frozenset()
    # An acknowledged pause or snapshot has it.
    saved: frozenset = frozenset()
    # Its content is sure too: the write was acknowledged, and no VM was killed before it was saved.
    whole: frozenset = frozenset()
    # A rollback has taken it.
    dropped: frozenset = frozenset()

    def see(self, found, may_roll_back):
        """Takes in a listing. Returns whether it shows a rollback."""
        assert found <= self.tried, f"nobody wrote {found - self.tried}"
        assert self.saved <= found, f"a pause or snapshot had {self.saved - found}, which are lost"
        assert not found & self.dropped, f"{found & self.dropped} are back, from an old incarnation"
        missing = self.present - found
        assert not missing or may_roll_back(), f"{missing} are lost, though no node of the sandbox failed"
        self.present, self.dropped = found, self.dropped | missing
        return bool(missing)


@dataclass
class Sandbox:
    id: str
    token: str
    # This names the create that it, or the source of its fork, came from.
    origin: str
    # It has been on no other nodes than these since its files were last read, at `since`.
    nodes: set
    since: float
    files: Files = field(default_factory=Files)
    has_save: bool = False
    # The client must connect and read before it does anything else.
    is_in_doubt: bool = True
    # A kill was sent, and may have taken effect.
    is_doomed: bool = False

    @classmethod
    def made(cls, reply, origin, since, files=None):
        files = replace(files) if files else Files()
        return cls(reply["sandboxID"], reply["envdAccessToken"], origin, {reply["clientID"]}, since, files)
