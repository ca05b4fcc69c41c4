"""Every released command, flag, gRPC item and HTTP route is still there. released_api.rs covers Rust."""

import contextlib
import http.client
import re
import socket
from pathlib import Path

import pytest

import cli_surface
import grpc_surface
import released
from harness import BINARY, DEADLINE, ROOT, Server, check_output

RELEASED_CLI = Path(__file__).with_name("released_cli.txt")
PROGRAMS = ["airlock", "airlock-rootfs"]
NOT_IMPLEMENTED = 501


def flattened(commands):
    return {*commands, *(f"{command}: {item}" for command, items in commands.items() for item in items)}


@pytest.mark.parametrize("program", PROGRAMS)
def test_every_command_and_flag_remains(program):
    before = flattened(cli_surface.parse(RELEASED_CLI.read_text(), program))
    now = flattened(cli_surface.read(BINARY if program == "airlock" else BINARY.with_name(program), program))
    assert before
    assert sorted(before - now) == []


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_list_of_commands_is_what_the_released_binary_prints(program):
    binary = released.binary() if program == "airlock" else released.binary().with_name(program)
    if not binary.exists():
        pytest.skip(f"there is no {program} beside AIRLOCK_RELEASED_BINARY")
    assert cli_surface.parse(RELEASED_CLI.read_text(), program) == cli_surface.read(binary, program)


def test_every_grpc_method_field_and_value_remains(home, tmp_path):
    for name in ["guest.proto", "host.proto"]:
        (tmp_path / name).write_text(released.source(f"protocol/proto/{name}"))
    before = grpc_surface.describe(grpc_surface.compile_folder(tmp_path))
    assert {line.split()[0] for line in before} == {"method", "message", "field", "value"}
    # Any command starts the supervisor.
    home.airlock("ls")
    assert sorted(before - grpc_surface.describe(grpc_surface.reflect(home.state))) == []


def released_routes(path):
    """The methods and paths that a released file gave to axum's router."""
    text = released.source(path)
    text = text.replace("route(FILES,", 'route("/files",').replace('", upload)', '", put(upload))')
    calls = re.findall(r'\.route\("([^"]+)", (.*)', text)
    routes = [
        (method.upper(), route)
        for route, handlers in calls
        for method in re.findall(r"\b(get|post|put|delete)\(", handlers)
    ]
    assert len(routes) >= len(calls) == text.count(".route(") > 0, "a route was not understood"
    return routes


def unimplemented(server, headers, routes):
    """The routes that the server lacks. No request is valid enough to change anything."""

    def is_missing(method, route):
        path = re.sub(r"\{\w+\}", "missing", route)
        body = "not JSON" if method in {"POST", "PUT"} else None
        return server.request(method, path, headers, body).status == NOT_IMPLEMENTED

    # Otherwise a refusal of the credentials would make every route look present.
    assert is_missing("GET", "/no/such/route")
    return [route for route in routes if is_missing(*route)]


@pytest.fixture(scope="module")
def server(home):
    with Server(home) as server:
        yield server


def test_every_control_plane_route_remains(server):
    routes = released_routes("host-supervisor/src/e2b/control/mod.rs")
    # The router answers a known path with an unknown method as it does an unknown path.
    unknown_method = ("TRACE", "/sandboxes")
    assert unimplemented(server, {"X-API-Key": server.key}, [*routes, unknown_method]) == [unknown_method]


def test_every_sandbox_route_remains(server):
    sandbox = server.api("POST", "/sandboxes", {"templateID": "base", "timeout": DEADLINE}).json()
    headers = {"E2b-Sandbox-Id": sandbox["sandboxID"], "X-Access-Token": sandbox["envdAccessToken"]}
    routes = released_routes("host-supervisor/src/e2b/envd/mod.rs")
    assert unimplemented(server, headers, routes) == []
    # This router answers an unknown method with 405, which the check above would take for a route.
    assert [route for route in routes if server.request(*route, headers).status == 405] == []


def test_every_monitoring_route_remains(home):
    paths = re.findall(r'"(/\w+)" =>', released.source("host-supervisor/src/monitor/http.rs"))
    assert paths
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    home.configure(f'[monitor]\nlisten = "127.0.0.1:{port}"')
    home.airlock("restart")

    def status(path):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=DEADLINE)) as link:
            link.request("GET", path)
            return link.getresponse().status

    assert {path: status(path) for path in paths} == dict.fromkeys(paths, 200)


def test_every_code_interpreter_route_remains():
    """Its template takes minutes to build, so this reads the source. The sdk lane calls the routes."""
    path = "rootfs-builder/src/interpreter/airlock_interpreter/server.py"
    route = re.compile(r'router\.add_(\w+)\("([^"]+)"')
    before = set(route.findall(released.source(path)))
    assert before
    now = check_output("git", "grep", "-h", "router.add_", "--", "*/airlock_interpreter/*.py", cwd=ROOT)
    assert sorted(before - set(route.findall(now))) == []
