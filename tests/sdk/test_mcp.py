"""`airlock mcp`, started from the docs' config by the official client."""

import asyncio
import json

import pytest
from mcp import Client, StdioServerParameters

from harness import DEADLINE, ROOT, eventually

pytestmark = pytest.mark.newest


def with_client(home, scenario, **options):
    config = json.loads((ROOT / "docs/examples/mcp.json").read_text())["mcpServers"]["airlock"]
    server = StdioServerParameters(**config, env=home.env)

    async def main():
        async with Client(server, read_timeout_seconds=DEADLINE, **options) as client:

            async def call(tool, fails=False, **arguments):
                result = await client.call_tool(tool, arguments)
                assert result.is_error == fails, result
                return result.content[0].text

            await scenario(client, call)

    def made():
        return {*home.airlock("ls", "-q").split(), *home.airlock("snapshot", "ls", "-q").split()}

    before = made()
    asyncio.run(main())
    eventually("the removal of all that the server made", lambda: made() <= before)


@pytest.mark.short
@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_commands_and_files(home, mode):
    async def scenario(client, call):
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert tools["edit_file"].input_schema["required"] == ["path", "old_text", "new_text"]
        assert "example.com" in client.instructions
        for schema in [tool.input_schema for tool in tools.values()]:
            assert schema["type"] == "object"
            assert set(schema) <= {"type", "properties", "required"}
            for argument in schema["properties"].values():
                assert argument["type"] in ["string", "integer", "boolean"]
                assert set(argument) - {"minimum"} == {"type", "description"}

        await call("write_file", path="/work/a.sh", content="echo $CI\necho old\n")
        assert (
            await call("edit_file", path="/work/a.sh", old_text="old", new_text="new") == "edited at line 2"
        )
        assert "more than once" in await call(
            "edit_file", True, path="/work/a.sh", old_text="echo", new_text=""
        )
        assert await call("run_command", command="sh a.sh", cwd="/work") == "1\nnew\n[exit code 0]"
        first = await call("read_file", path="/work/a.sh", line_count=1)
        assert first == "echo $CI\n[more follows, from first_line 2]"
        assert "not text" in await call("read_file", True, path="/dev/zero")
        assert "No such file" in await call("read_file", True, path="/work/none")
        assert "timed out" in await call("run_command", command="sleep 999", timeout_seconds=1)

    with_client(home, scenario, mode=mode)


def test_a_forks_work_can_be_kept_with_its_processes(home):
    async def scenario(_, call):
        script = "echo early; until [ -e go ]; do sleep 0.2; done; cat go; sleep 999"
        process = (await call("run_command", command=script, background=True)).split()[-1]

        async def next_output(**arguments):
            for _ in range(DEADLINE):
                output = await call("wait_for_command", process=process, timeout_seconds=1, **arguments)
                if output != "[still running]":
                    return output

        assert await next_output() == "early\n[still running]"
        good, bad = (await call("fork", count=2)).split()
        await call("write_file", path="go", content="late\n", sandbox=good)
        checkpoint = await call("checkpoint", sandbox=good)
        await call("rollback", checkpoint=checkpoint)
        assert await next_output() == "late\n[still running]"
        assert await next_output(kill=True) == "[killed by signal 9]"

        for made in [bad, checkpoint]:
            await call("remove", id=made)
        assert bad not in home.airlock("ls", "-q")
        assert checkpoint not in home.airlock("snapshot", "ls", "-q")

    with_client(home, scenario)


def test_a_long_command_reports_progress(home):
    async def scenario(client, call):
        seen = asyncio.Event()

        async def on_progress(_progress, _total, message):
            if message == "compiling":
                seen.set()

        script = {"command": "echo compiling; until [ -e go ]; do sleep 0.2; done"}
        running = asyncio.create_task(client.call_tool("run_command", script, progress_callback=on_progress))
        await asyncio.wait_for(seen.wait(), DEADLINE)
        await call("write_file", path="go", content="")
        assert (await running).content[0].text == "compiling\n[exit code 0]"

    with_client(home, scenario)


def test_a_sandbox_that_has_gone_is_replaced(home):
    async def scenario(_, call):
        before = set(home.airlock("ls", "-q").split())
        await call("write_file", path="old", content="")
        [sandbox] = set(home.airlock("ls", "-q").split()) - before
        home.airlock("rm", sandbox)
        assert "The next call makes a new one" in await call("run_command", True, command="true")
        assert await call("run_command", command="test -e old") == "[exit code 1]"

    with_client(home, scenario)
