"""A request that is passed on, or sent twice, takes effect once."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import check_output, eventually
from placement import passed_over
from services import S3, ip

SMALL = {"timeout": 600, "memoryMB": 192}


def create(node, body=SMALL, key=None):
    headers = {"X-API-Key": node.key} | ({"Idempotency-Key": key} if key else {})
    reply = node.request("POST", "/sandboxes", headers, body)
    assert reply.status == 201, reply.body
    return reply.json()


def held(cluster):
    return sorted(sandbox for node in cluster.nodes for sandbox in node.held())


def losers(node):
    return (node.home.state / "supervisor.log").read_text().count("another try of the request came first")


@contextlib.contextmanager
def stalled(node):
    """Its packets to the bucket vanish, so a download waits."""
    ip(f"neighbour replace {S3} lladdr 02:00:00:00:00:99 dev out nud permanent", *node.inside)
    try:
        yield
    finally:
        ip(f"neighbour delete {S3} dev out", *node.inside)


def test_tries_with_one_key_through_every_node_make_one_sandbox(cluster):
    with ThreadPoolExecutor(6) as pool:
        [made] = set(pool.map(lambda node: create(node, key="once")["sandboxID"], cluster.nodes * 2))
    assert held(cluster) == [made]
    assert cluster.nodes[0].api("DELETE", f"/sandboxes/{made}").status == 204
    eventually("the end", lambda: not any(node.api("GET", "/v2/sandboxes").json() for node in cluster.nodes))
    assert create(cluster.nodes[1], key="once")["sandboxID"] != made


@pytest.mark.parametrize("is_under_way", [False, True], ids=["done", "under_way"])
def test_a_create_and_a_fork_whose_replies_are_lost_take_effect_once(cluster, is_under_way):
    """`a` passes both to `b`, which then can't reach it. `b` finishes before `a` gives up, or only after."""
    a, b, c = cluster.nodes
    with passed_over(cluster, c):
        with passed_over(cluster, b):
            source = create(a)["sandboxID"]
        snapshot = a.api("POST", f"/sandboxes/{source}/snapshots", {}).json()["snapshotID"]
        eventually("the snapshot", lambda: snapshot in b.api("GET", "/snapshots").body.decode())
        lost_before = losers(b)

        with ThreadPoolExecutor(2) as pool, contextlib.ExitStack() as cut, contextlib.ExitStack() as stall:
            with passed_over(cluster, a):
                stall.enter_context(stalled(b))
                forking = pool.submit(a.api, "POST", f"/sandboxes/{source}/fork", {"timeout": 600})
                eventually("the fork's arrival", lambda: b.metric("guest_cpus") == 1)
                creating = pool.submit(create, a, {"templateID": snapshot, "timeout": 600})
                eventually("the create's arrival", lambda: b.metric("guest_cpus") == 2)
            cut.enter_context(b.namespace.unable_to_reach(a.address))
            if not is_under_way:
                stall.close()
                eventually("the first tries", lambda: len(b.held()) == 2)
            # `a` would notice the silence by itself, only later.
            check_output(*a.inside, "ss", "--kill", "dst", b.address)
            if is_under_way:
                eventually("the second tries", lambda: a.metric("guest_cpus") == 3)
                stall.close()
            made = [creating.result(), forking.result().json()[0]["sandbox"]]

        assert {row["clientID"] for row in made} == {"a" if is_under_way else "b"}
        eventually("the end of the first tries", lambda: b.metric("guest_cpus") == len(b.held()))
        assert losers(b) > lost_before or not is_under_way
        assert held(cluster) == sorted([source, *(row["sandboxID"] for row in made)])
        assert len(a.api("GET", "/v2/sandboxes").json()) == 3
        assert a.api("DELETE", f"/templates/{snapshot}").status == 204
