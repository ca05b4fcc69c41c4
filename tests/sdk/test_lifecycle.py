"""Create, list, timeouts, pause, fork, snapshots and metrics."""

import e2b
import pytest

from harness import DEADLINE, eventually, sh


def state(sandbox):
    return sandbox.get_info().state.value


def ids(**query):
    return {info.sandbox_id for info in e2b.Sandbox.list(e2b.SandboxQuery(**query)).next_items()}


def remember(sandbox, word):
    """Starts a process that holds the word in memory only, and returns its pid."""
    command = sandbox.commands.run("read -r a; read -r; echo $a", background=True, stdin=True, timeout=0)
    sandbox.commands.send_stdin(command.pid, f"{word}\n")
    command.disconnect()
    return command.pid


def recall(sandbox, pid):
    command = sandbox.commands.connect(pid, timeout=DEADLINE)
    sandbox.commands.send_stdin(pid, "\n")
    return command.wait().stdout.strip()


@pytest.mark.short
def test_create_connect_and_kill(create):
    made = create(metadata={"task": "one"}, envs={"A": "b"})
    info = made.get_info()
    assert (info.template_id, info.metadata, info.state.value) == ("base", {"task": "one"}, "running")
    assert sh(e2b.Sandbox.connect(made.sandbox_id), "echo $A") == "b"
    assert made.is_running()
    assert made.kill()
    assert not made.kill()
    assert not made.is_running()
    with pytest.raises(e2b.SandboxNotFoundException):
        e2b.Sandbox.connect(made.sandbox_id)


def test_an_unknown_template_is_named(create):
    with pytest.raises(e2b.SandboxException, match=r"404.*absent"):
        create("absent")


@pytest.mark.newest
def test_a_repeated_create_makes_one_sandbox(create):
    first, second = (create(idempotency_key="the-same-request") for _ in range(2))
    assert first.sandbox_id == second.sandbox_id


def test_lists_are_filtered_and_paged(create):
    odd = {"a key&=": "100% ü+"}
    first, second, _ = create(metadata=odd), create(metadata=odd), create()
    second.pause()
    assert ids(metadata=odd) == {first.sandbox_id, second.sandbox_id}
    assert ids(metadata=odd, state=[e2b.SandboxState.PAUSED]) == {second.sandbox_id}
    pages = e2b.Sandbox.list(e2b.SandboxQuery(metadata=odd), limit=1)
    assert [[info.sandbox_id for info in pages.next_items()] for _ in range(2)] == [
        [second.sandbox_id],
        [first.sandbox_id],
    ]
    assert not pages.has_next


def test_connect_only_extends_the_timeout_and_the_timeout_kills(create):
    made = create()
    end = made.get_info().end_at
    made.connect(timeout=10)
    assert made.get_info().end_at == end
    made.connect(timeout=2 * DEADLINE)
    assert made.get_info().end_at > end
    made.set_timeout(1)
    eventually("the sandbox's end", lambda: made.sandbox_id not in ids())


@pytest.mark.short
def test_a_pause_keeps_processes(create):
    made = create()
    pid = remember(made, "word")
    assert made.pause()
    assert not made.pause()
    assert (state(made), made.is_running()) == ("paused", False)
    assert recall(e2b.Sandbox.connect(made.sandbox_id), pid) == "word"


@pytest.mark.newest
def test_a_pause_without_memory_keeps_only_files(create):
    made = create()
    remember(made, "word")
    made.files.write("kept", "data")
    made.pause(mode="filesystem")
    made.connect(request_timeout=DEADLINE)
    assert (made.files.read("kept"), made.commands.list()) == ("data", [])


@pytest.mark.parametrize("auto_resume", [False, True])
def test_the_timeout_can_pause_and_a_request_can_resume(create, auto_resume):
    made = create(lifecycle={"on_timeout": "pause", "auto_resume": auto_resume})
    pid = remember(made, "word")
    made.set_timeout(1)
    eventually("the pause", lambda: state(made) == "paused")
    if not auto_resume:
        with pytest.raises(e2b.TimeoutException):
            sh(made, "true")
        made.connect()
    assert recall(made, pid) == "word"
    assert state(made) == "running"


@pytest.mark.newest
def test_a_paused_sandbox_goes_when_its_retention_ends(create):
    made = create()
    made.pause()
    assert made.get_info().paused_expires_at is None
    made.set_paused_retention(1)
    eventually("the sandbox's end", lambda: made.sandbox_id not in ids())


@pytest.mark.short
@pytest.mark.newest
def test_forks_have_the_memory_and_their_own_disks_and_tokens(server, create):
    parent = create()
    pid = remember(parent, "word")
    family = [parent, *parent.fork(count=2)]
    for member in family:
        member.files.write("name", member.sandbox_id)
    for member in family:
        assert recall(member, pid) == "word"
        assert server.request("GET", member.download_url("name")).body.decode() == member.sandbox_id
    assert len({member.sandbox_id for member in family}) == 3
    parent.pause()
    with pytest.raises(e2b.SandboxException, match="409"):
        parent.fork()


def test_a_snapshot_is_a_template_that_outlives_its_source(create):
    source = create()
    pid = remember(source, "word")
    snapshot = source.create_snapshot().snapshot_id
    assert [listed.snapshot_id for listed in source.list_snapshots().next_items()] == [snapshot]
    assert recall(source, pid) == "word"
    source.kill()
    copy = create(snapshot)
    assert e2b.Sandbox.delete_snapshot(snapshot)
    assert not e2b.Sandbox.delete_snapshot(snapshot)
    assert recall(copy, pid) == "word"


def test_metrics_show_what_is_used(create):
    made = create()
    before = made.get_metrics()[-1]
    sh(made, "head -c 50M /dev/zero > file; sync")
    after = made.get_metrics()[-1]
    assert after.disk_used - before.disk_used > 45 << 20
    assert 0 < after.mem_used < after.mem_total <= made.get_info().memory_mb << 20


def test_a_sandbox_and_its_token_outlive_the_server(home, server, create):
    made = create()
    pid = remember(made, "word")
    server.stop()
    home.airlock("shutdown")
    server.start()
    made.connect()
    assert recall(made, pid) == "word"
