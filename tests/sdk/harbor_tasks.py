"""Small tasks in Harbor's format. Each one's check passes only if its sandbox is what the task asked for."""

from dataclasses import dataclass, field
from textwrap import dedent

IMAGE = "registry.test/tiny:1"
TOKEN = "a-token-that-no-history-may-hold"
# Under an open network a pinned name resolves, though only a rule that names it lets a connection through.
PRELUDE = """#!/bin/bash
set -ex
reaches() { wget -q -O /dev/null "http://$1"; }
refused() { ! reaches "$1"; }
resolves() { nslookup -type=a "$1"; }
unknown() { ! resolves "$1"; }
"""


@dataclass
class Task:
    settings: str
    solution: str
    check: str
    environment: dict = field(default_factory=dict)

    def write(self, folder):
        files = {
            "instruction.md": "Do what the solution does.",
            "task.toml": dedent(self.settings),
            "solution/solve.sh": PRELUDE + dedent(self.solution),
            "tests/test.sh": f"{PRELUDE}{dedent(self.check)}\necho 1 >/logs/verifier/reward.txt\n",
            **{f"environment/{name}": dedent(text) for name, text in self.environment.items()},
        }
        (folder / "environment").mkdir(parents=True)
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)


# The first three share a template, so they ask for their sandboxes at the same moment.
WITHOUT_DOCKER = {
    "public": Task(
        settings=f"""
            [environment]
            docker_image = "{IMAGE}"
            env = {{ OF_TASK = "task" }}
        """,
        solution='echo "$(id -un) $OF_IMAGE $OF_TASK" >/answer',
        check="""
            test "$(</answer)" = "root image task"
            resolves web.test
        """,
    ),
    "allowlist": Task(
        settings=f"""
            [environment]
            docker_image = "{IMAGE}"
            network_mode = "allowlist"
            allowed_hosts = ["web.test"]
        """,
        solution="wget -q -O /answer http://web.test/allowlist",
        check="""
            test "$(</answer)" = hello
            unknown other.test
            refused other.test/forbidden
        """,
    ),
    "offline": Task(
        settings=f"""
            [environment]
            docker_image = "{IMAGE}"
            network_mode = "no-network"
        """,
        solution="refused web.test/forbidden && touch /answer",
        check="""
            test -e /answer
            unknown web.test
            refused web.test/forbidden
        """,
    ),
    "user": Task(
        settings="",
        environment={
            "Dockerfile": f"""
                FROM {IMAGE}
                ARG VERSION=7
                ENV PATH=/opt/tool:$PATH
                COPY --chmod=755 greet /opt/tool/
                RUN echo worker:x:1500:1500::/app:/bin/bash >>/etc/passwd \\
                    && echo worker:x:1500: >>/etc/group \\
                    && install -d -o worker /app && echo $VERSION >/app/version
                USER worker
                WORKDIR /app
            """,
            "greet": "echo hello",
        },
        solution='echo "$(greet) $(id -un) $PWD $(<version) ${VERSION-unset}" >answer',
        check='test "$(</app/answer) $(stat -c %U /app/answer)" = "hello worker /app 7 unset worker"',
    ),
    "sizes": Task(
        settings=f"""
            [environment]
            docker_image = "{IMAGE}"
            cpus = 2
            memory_mb = 320
            storage_mb = 12288
        """,
        solution="df -Pm / | awk 'NR == 2 { print $4 }' >/logs/artifacts/free_mb",
        check="""
            test "$(nproc)" = 2
            awk '/^MemTotal/ { exit !($2 > 200 * 1024 && $2 <= 320 * 1024) }' /proc/meminfo
        """,
    ),
}

IN_DOCKER = {
    "compose": Task(
        settings=f"""
            artifacts = [{{ source = "/www/at-start", service = "store" }}]

            [environment]
            docker_image = "{IMAGE}"
            memory_mb = 512
            network_mode = "allowlist"
            allowed_hosts = ["web.test"]
            env = {{ PRICE = "it's $5", ITEM = "tea" }}

            [solution]
            env = {{ TOKEN = "{TOKEN}" }}

            [verifier]
            network_mode = "no-network"
        """,
        environment={
            "docker-compose.yaml": """
                services:
                  main:
                    depends_on: [store]
                  store:
                    build: store
                    environment: {ITEM: "${ITEM}"}
            """,
            # The build may reach the registry. The container may not, even in its first moment.
            "store/Dockerfile": f"""
                FROM {IMAGE}
                WORKDIR /www
                CMD {{ nslookup -type=a registry.test && echo open >at-start || echo shut >at-start; }}; \\
                    echo $ITEM >item && exec httpd -f
            """,
        },
        solution="""
            until wget -q -O /item http://store/item; do sleep 1; done
            echo "$(</item) $(wget -q -O - http://web.test/compose) $PRICE" >/answer
            unknown other.test
            refused other.test/forbidden
            set +x
            printf %s "$TOKEN" >/token
        """,
        check=f"""
            test "$(</answer)" = "tea hello it's \\$5"
            test "$(</token)" = {TOKEN}
            reaches store/item
            unknown web.test
            refused web.test/forbidden
        """,
    ),
    "stages": Task(
        settings="""
            [environment]
            memory_mb = 512
            network_mode = "no-network"
            env = { DOCKER_HOST = "unix:///missing.sock" }
        """,
        environment={
            "Dockerfile": f"""
                FROM {IMAGE} AS first
                RUN --mount=type=tmpfs,target=/t wget -q -P /t http://web.test/stages && cp /t/stages /
                FROM {IMAGE}
                COPY --from=first /stages /built
                USER 1500
                WORKDIR /tmp
            """
        },
        solution='echo "$(</built) $(id -u) $PWD" >answer',
        check="""
            test "$(</tmp/answer) $DOCKER_HOST" = "hello 1500 /tmp unix:///missing.sock"
            unknown web.test
            refused web.test/forbidden
        """,
    ),
}
