import argparse
import socket

from .zygote import Zygote


def main() -> None:
    parser = argparse.ArgumentParser(prog="airlock-interpreter")
    parser.add_argument("--port", type=int, default=49999)
    parser.add_argument("--cwd", default="/home/user", help="where contexts start")
    options = parser.parse_args()

    # First, so that contexts inherit nothing of the server.
    zygote = Zygote()
    # Before the slow part, so that an early client waits and is not refused.
    listener = socket.create_server(("127.0.0.1", options.port))

    from .server import serve

    serve(listener, zygote, options.cwd)


main()
