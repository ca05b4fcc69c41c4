"""Harbor's oracle agent, under a quota of two sandboxes, by Harbor's E2B environment and by ours."""

import contextlib
import http.server
import json
import os
import shutil
import ssl
import subprocess
import sys
import time
from pathlib import Path

import pytest
from airlock_harbor import AirlockEnvironment
from airlock_harbor._dockerfile import needs_docker

import images
from harbor_tasks import IN_DOCKER, TOKEN, WITHOUT_DOCKER
from harness import DEADLINE, IMAGE_CACHES, Certificate, Home, Server, check_output, link_images, serving

QUOTA = 2
OURS = "airlock_harbor:AirlockEnvironment"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="a network namespace needs root")


@contextlib.contextmanager
def only_loopback():
    """Meanwhile this thread, and all that it starts, has no route out."""
    with open("/proc/thread-self/ns/net") as outside:
        os.unshare(os.CLONE_NEWNET)
        try:
            check_output("ip", "link", "set", "lo", "up")
            yield
        finally:
            os.setns(outside, os.CLONE_NEWNET)


class Greeter(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested.append(self.path)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"hello")


def over_tls(registry, certificate):
    """The same images on port 443, for the guests' Docker."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 443), images.Pulls)
    server.paths = registry.paths
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate.chain, certificate.key)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    return server


class Bench:
    def __init__(self, home, server, requested):
        self.home, self.server, self.requested = home, server, requested

    def run(self, folder, tasks, *flags):
        """Runs the tasks at once, checks that each earns its reward, and returns each one's trial folder."""
        self.requested.clear()
        for name, task in tasks.items():
            task.write(folder / "tasks" / name)
        env = {
            **self.server.exports,
            "E2B_API_KEY": self.server.key,
            "HOME": str(folder),
            "PATH": os.environ["PATH"],
            "HARBOR_TELEMETRY": "off",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        }
        harbor = [Path(sys.executable).with_name("harbor"), "run", "--path", "tasks", "--agent", "oracle"]
        harbor += ["--n-concurrent", str(len(tasks)), "--timeout-multiplier", "3", "--yes", "--quiet"]

        def waits():
            return any("waiting for a slot" in log.read_text() for log in folder.glob("jobs/*/*/trial.log"))

        # The SDK's own retries hide a short wait, so the quota is kept full until Harbor itself has to wait.
        filler = {"templateID": "base", "timeout": 6 * DEADLINE}
        fillers = [self.server.api("POST", "/sandboxes", filler).json()["sandboxID"] for _ in range(QUOTA)]
        with subprocess.Popen([*harbor, *flags], env=env, cwd=folder) as job:
            while job.poll() is None and not waits():
                time.sleep(0.5)
            for sandbox in fillers:
                assert self.server.api("DELETE", f"/sandboxes/{sandbox}").status == 204
        assert (job.returncode, waits()) == (0, True)

        trials = {path.name.partition("__")[0]: path for path in folder.glob("jobs/*/*__*")}
        results = {name: json.loads((path / "result.json").read_text()) for name, path in trials.items()}
        for name in tasks:
            logs = ("exception.txt", "agent/oracle.txt", "verifier/test-stdout.txt")
            said = "\n".join(path.read_text() for log in logs for path in trials[name].glob(log))
            assert results[name]["verifier_result"] == {"rewards": {"reward": 1}}, f"{name}: {said}"
            assert not (trials[name] / "agent/exit-code.txt").exists(), f"{name}: {said}"

        spans = [(r["agent_execution"]["started_at"], r["verifier"]["finished_at"]) for r in results.values()]
        assert max(sum(start <= now < end for start, end in spans) for now, _ in spans) <= QUOTA
        assert self.server.api("GET", "/v2/sandboxes").json() == []
        return trials


@pytest.fixture(scope="module")
def bench(home):
    # The image comes from Debian's archive, which the namespace can't reach.
    assert "Compose" in home.airlock("run", "--template", "docker", "--", "docker", "compose", "version")
    link_images(home.state / "images", IMAGE_CACHES[-1])
    folder = home.path / "apart"
    trusted = folder / "docker/certs.d/registry.test"
    trusted.mkdir(parents=True)
    certificate = Certificate.issue(folder, ["registry.test"])
    shutil.copy(certificate.authority, trusted / "ca.crt")

    with contextlib.ExitStack() as stack:
        stack.enter_context(only_loopback())
        registry = images.Registry()
        files = images.busybox() | images.programs("bash", "install")
        registry.push("tiny:1", files, Env=["PATH=/bin:/usr/bin", "OF_IMAGE=image"])
        web = http.server.ThreadingHTTPServer(("127.0.0.1", 80), Greeter)
        web.requested = []
        for server in [registry, over_tls(registry, certificate), web]:
            stack.enter_context(serving(server))
        apart = stack.enter_context(contextlib.closing(Home(folder)))
        apart.configure(f"""
            hosts = {{ "web.test" = "127.0.0.1", "other.test" = "127.0.0.1", "registry.test" = "127.0.0.1" }}
            {registry.config}
            [storage]
            auto_init = false
            [e2b]
            drop_build_variables = true
            [quota.default]
            sandboxes = {QUOTA}
        """)
        yield Bench(apart, stack.enter_context(Server(apart)), web.requested)


@needs_root
def test_harbors_e2b_environment_earns_every_reward(bench, tmp_path):
    bench.run(tmp_path, WITHOUT_DOCKER, "--env", "e2b")
    assert bench.requested == ["/allowlist"]


@needs_root
def test_our_environment_earns_every_reward(bench, tmp_path):
    options = ["--ek", f"etc_docker={bench.home.path}/docker"]
    options += ["--ek", 'build_hosts=["registry.test", "web.test"]']
    trials = bench.run(tmp_path, WITHOUT_DOCKER | IN_DOCKER, "--env", OURS, *options)

    def artifact(task, name):
        [path] = (trials[task] / "artifacts").rglob(name)
        return path.read_text().strip()

    assert sorted(bench.requested) == ["/allowlist", "/compose", "/stages"]
    assert int(artifact("sizes", "free_mb")) >= 12288
    assert artifact("compose", "at-start") == "shut"
    history = bench.home.airlock("history", "--json")
    assert ("compose" in history, TOKEN in history) == (True, False)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("FROM a\nARG V=1\nCOPY --chown=1 --chmod=755 x /x\nADD x.txt /\nUSER 1\nHEALTHCHECK NONE", False),
        ("\ufeffFROM --platform=linux/amd64 a AS only\r\nRUN echo --mount\r\n", False),
        ("FROM a\nRUN <<END\nFROM b\nEND", False),
        ("FROM a\nRUN ls /app/code /codec /home/users", False),
        ("FROM a\nFROM b", True),
        ('FROM a\nCMD ["python", "broken.py"]', True),
        ("FROM a\nRUN <<END\nuseradd -u 1000 app\nEND", True),
        ("FROM a\nWORKDIR /code", True),
        ("FROM a\nCOPY key /home/user/.ssh/", True),
        ("FROM a\nCOPY --from=b /x /x", True),
        ("FROM a\nRUN --mount=type=cache,target=/c true", True),
        ("FROM a\nCOPY --exclude=*.md . /app", True),
        ("FROM a\nADD https://example.com/x /x", True),
        ("FROM a\nADD x.tar.gz /", True),
        ('FROM a\nSHELL ["bash", "-ec"]', True),
        ("ARG TAG=1\nFROM a:$TAG", True),
        ("FROM a\nCOPY /absolute /x", True),
        ("", True),
    ],
)
def test_docker_builds_what_the_sdk_would_refuse_or_alter(tmp_path, steps, expected):
    (tmp_path / "Dockerfile").write_bytes(steps.encode())
    assert needs_docker(tmp_path / "Dockerfile") == expected


def test_a_job_that_would_go_to_the_hosted_service_is_refused(monkeypatch):
    AirlockEnvironment.preflight()
    monkeypatch.delenv("E2B_API_URL")
    monkeypatch.delenv("E2B_DOMAIN")
    with pytest.raises(SystemExit, match="airlock serve"):
        AirlockEnvironment.preflight()
