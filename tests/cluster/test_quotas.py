"""One quota holds on all nodes together, also while requests race through them."""

import collections
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor

import e2b

from harness import eventually
from placement import passed_over

SMALL = {"timeout": 600, "memoryMB": 192}


class Owner:
    def __init__(self, cluster, name, quota):
        self.nodes = cluster.nodes
        self.configure(f"\n[quota.{name}]\n{quota}")
        self.key = self.nodes[0].home.airlock("key", "create", "--owner", name)
        eventually(
            "the key", lambda: all(self.api(node, "GET", "/sandboxes").status == 200 for node in self.nodes)
        )

    def configure(self, lines):
        """Adds to the last table of every node's config."""
        for node in self.nodes:
            with (node.home.state / "config.toml").open("a") as config:
                config.write(f"{lines}\n")

    def api(self, node, *request):
        return node.api(*request, key=self.key)

    def race(self, requests):
        """Sends POSTs all at once, through the nodes in turn."""
        with ThreadPoolExecutor(len(requests)) as pool:
            turns = zip(itertools.cycle(self.nodes), requests)
            return list(pool.map(lambda turn: self.api(turn[0], "POST", *turn[1]), turns))

    def admits(self, count, requests, resource):
        """Checks that just so many of the requests succeed, in a race or else alone."""

        def refused(requests, replies):
            pairs = [pair for pair in zip(requests, replies, strict=True) if pair[1].status >= 300]
            messages = [reply.json()["message"] for _, reply in pairs]
            assert all(f"quota for {resource}" in message for message in messages), messages
            return [request for request, _ in pairs]

        left = refused(requests, self.race(requests))

        def has_filled_up():
            left[:] = refused(left, [self.api(self.nodes[0], "POST", *request) for request in left])
            return len(requests) - len(left) >= count

        # Racing requests can refuse each other, and a template's boot counts for up to 2 s after it ends.
        eventually(f"{count} admissions", has_filled_up)
        assert len(requests) - len(left) == count

    def sandboxes(self, state):
        """As all nodes list them."""

        def agreed():
            lists = [self.api(node, "GET", f"/v2/sandboxes?state={state}").json() for node in self.nodes]
            ids = [[row["sandboxID"] for row in rows] for rows in lists]
            return ids if ids.count(ids[0]) == len(ids) else None

        return eventually("one list", agreed)[0]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for sandbox in self.sandboxes("running,paused"):
            self.api(self.nodes[0], "DELETE", f"/sandboxes/{sandbox}")
        for row in self.api(self.nodes[0], "GET", "/snapshots").json():
            self.api(self.nodes[0], "DELETE", f"/templates/{row['snapshotID']}")


def storage(node, name):
    wanted = f'airlock_owner_used{{owner="{name}",resource="storage"}} '
    [line] = [line for line in node.home.airlock("metrics").splitlines() if line.startswith(wanted)]
    return float(line.split()[-1])


def each(sandboxes, action, body=None):
    return [
        (f"/sandboxes/{sandbox}/{action}", {"timeout": 600} if body is None else body)
        for sandbox in sandboxes
    ]


def test_creates_resumes_forks_snapshots_and_secrets_race_to_one_quota(cluster):
    a, b, c = cluster.nodes
    with Owner(cluster, "racer", "sandboxes = 5\nmemory = '576M'\nsnapshots = 1\nsecrets = 5") as owner:
        owner.admits(3, [("/sandboxes", SMALL)] * 9, "memory")
        first = owner.sandboxes("running")
        assert [reply.status for reply in owner.race(each(first, "pause", {}))] == [204] * 3
        assert owner.sandboxes("running") == []
        owner.admits(2, [("/sandboxes", SMALL)] * 6, "sandboxes")
        second = owner.sandboxes("running")
        # A sandbox that moves needs no second place, and each node gets one of these to resume.
        owner.admits(1, each(first, "connect"), "memory")
        owner.admits(1, each(owner.sandboxes("running"), "snapshots", {}), "snapshots")

        for sandbox in first:
            assert owner.api(b, "DELETE", f"/sandboxes/{sandbox}").status == 204
        assert sorted(owner.sandboxes("running,paused")) == sorted(second)
        assert owner.api(c, "POST", f"/sandboxes/{second[0]}/fork", {"count": 2}).status == 429
        owner.admits(1, each(second * 2, "fork"), "memory")
        assert len(owner.sandboxes("running")) == 3

        secrets = [("/secrets", {"name": f"s{number}", "value": "made up"}) for number in range(30)]
        owner.admits(5, secrets, "secrets")

    # Far from its quota, a burst has few conflicts. If writes took turns, most would be sent many times.
    with Owner(cluster, "roomy", "") as owner:
        before = cluster.etcd.requests()[0]
        replies = owner.race(
            [("/secrets", {"name": f"s{number}", "value": "made up"}) for number in range(48)]
        )
        spent = cluster.etcd.requests()[0] - before
        print(f"48 secrets at once took {spent} transactions")
        assert collections.Counter(reply.status for reply in replies) == {201: 48}
        assert spent < 60
        assert owner.api(a, "POST", "/sandboxes", SMALL).status == 201


def test_a_build_counts_on_other_nodes_and_tags_race_to_one_quota(cluster):
    with Owner(cluster, "builder", "memory = '512M'\ntemplates = 3") as owner:
        options = cluster.nodes[0].options | {"api_key": owner.key}
        template = e2b.Template().from_base_image()
        e2b.Template.build(template, "app", memory_mb=192, **options)
        tags = [("/templates/tags", {"target": "app", "tags": [f"v{number}"]}) for number in range(9)]
        eventually(
            "the template",
            lambda: all(
                owner.api(node, "GET", "/templates/app/tags").status == 200 for node in cluster.nodes
            ),
        )
        owner.admits(2, tags, "templates")

        e2b.Template.build_in_background(template.run_cmd("sleep 30"), "app", memory_mb=512, **options)

        def is_refused(node):
            reply = owner.api(node, "POST", "/sandboxes", SMALL)
            if reply.status == 201:
                owner.api(node, "DELETE", f"/sandboxes/{reply.json()['sandboxID']}")
            return reply.status == 429 and "with 512" in reply.json()["message"]

        eventually("refusals by every node", lambda: all(map(is_refused, cluster.nodes)))
        eventually("the build's end", lambda: not any(map(is_refused, cluster.nodes)))
        assert e2b.Template.delete("app", **options)


def test_a_sandbox_on_a_dead_node_counts_as_paused(cluster):
    with Owner(cluster, "unlucky", "sandboxes = 2\nmemory = '192M'") as owner:
        name = owner.api(cluster.nodes[0], "POST", "/sandboxes", SMALL).json()["clientID"]
        own, other, _ = sorted(cluster.nodes, key=lambda node: node.name != name)
        assert "quota for memory" in owner.api(other, "POST", "/sandboxes", SMALL).json()["message"]
        own.kill()
        try:
            eventually("the loss", lambda: other.states()[name] == "lost")
            second = owner.api(other, "POST", "/sandboxes", SMALL).json()["sandboxID"]
            assert owner.api(other, "POST", f"/sandboxes/{second}/pause", {}).status == 204
            assert "quota for sandboxes" in owner.api(other, "POST", "/sandboxes", SMALL).json()["message"]
        finally:
            own.start()


def test_a_cache_on_one_node_counts_on_the_others_and_makes_room_for_them(cluster):
    with Owner(cluster, "hoarder", "") as owner:
        link = owner.api(cluster.nodes[0], "GET", f"/templates/app/files/{'a' * 64}").json()["url"]
        assert cluster.nodes[0].request("PUT", link, body=os.urandom(8 << 20)).status == 200

        def uploads(node):
            return [file for file in node.home.state.rglob(f"*{'a' * 64}*") if file.is_file()]

        [builder] = filter(uploads, cluster.nodes)
        other = next(node for node in cluster.nodes if node is not builder)
        owner.configure("storage = '4M'")
        with passed_over(cluster, builder):
            eventually("the count", lambda: storage(other, "hoarder") > 4 << 20)
            refusal = owner.api(other, "POST", "/sandboxes", SMALL)
            assert (refusal.status, refusal.headers["should-retry"]) == (429, "true")
            eventually("the eviction", lambda: storage(other, "hoarder") == 0)
        assert uploads(builder) == []


def test_each_node_allows_its_share_of_the_rate_and_a_forwarded_request_counts_once(cluster):
    owner = Owner(cluster, "hasty", "requests = 3")
    made = owner.api(cluster.nodes[0], "POST", "/sandboxes", SMALL).json()
    path = f"/sandboxes/{made['sandboxID']}"
    holder = cluster.nodes["abc".index(made["clientID"])]
    for node in set(cluster.nodes) - {holder}:
        replies = (owner.api(node, "GET", path) for _ in range(1000))
        refusal = next(reply for reply in replies if reply.status != 200)
        assert (refusal.status, "is 1 a second" in refusal.json()["message"]) == (429, True)
    assert [owner.api(holder, "GET", path).status for _ in range(5)] == [200] * 5
    assert owner.api(holder, "DELETE", path).status == 204


def test_large_metadata_and_many_timeouts_write_no_more_to_etcd_than_the_rate_allows(cluster):
    node, size = cluster.nodes[0], 1_400_000
    with Owner(cluster, "wordy", "requests = 900") as owner:
        began, before = time.monotonic(), cluster.etcd.metric("etcd_network_client_grpc_received_bytes_total")
        made = owner.api(node, "POST", "/sandboxes", SMALL | {"metadata": {"large": "x" * size}}).json()
        path = f"/sandboxes/{made['sandboxID']}/timeout"
        statuses = [owner.api(node, "POST", path, {"timeout": 600 + step}).status for step in range(40)]
        written = cluster.etcd.metric("etcd_network_client_grpc_received_bytes_total") - before
        assert set(statuses) == {204, 429}
        assert 2 * size < written < 2 * size + (10 + time.monotonic() - began) * 300 * 1024
