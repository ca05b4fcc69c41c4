"""A task's containers, which Docker Compose runs inside the task's sandbox."""

import json
import shlex
import tempfile
from pathlib import Path
from typing import override

from harbor.constants import MAIN_SERVICE_NAME
from harbor.environments.base import ExecResult
from harbor.environments.definition import COMPOSE_FILE_NAME, should_use_prebuilt_docker_image
from harbor.environments.dind_compose import DinDComposeOps
from harbor.environments.docker import COMPOSE_BUILD_PATH, COMPOSE_PREBUILT_PATH, self_bind_mount
from harbor.environments.docker.compose_env import ComposeInfraEnvVars, legacy_log_mount_env_vars
from harbor.environments.e2b import E2BEnvironment

PROJECT = "task"
# These folders are the sandbox's, and no container's.
CONTEXT = "/harbor/environment"
OVERLAYS = "/harbor/overlays"
MAX_ERROR_LINES = 40


class Compose(DinDComposeOps):
    """Harbor's base class moves files between the sandbox and its containers."""

    _env: E2BEnvironment
    _SELF_BIND_LOG_DIRS = True
    _CP_FILE_TIMEOUT_SEC = 600
    _CP_DIR_TIMEOUT_SEC = 600

    def __init__(self, environment: E2BEnvironment) -> None:
        self._env = environment
        self._files: list[str] = []
        self._variables: dict[str, str] = {}

    async def create(self, force_build: bool) -> None:
        """Pulls and builds the images, and makes the containers. It starts none."""
        task = self._env
        mounts = [self_bind_mount(mount) for mount in task._mounts]
        config = task.task_env_config
        is_prebuilt = should_use_prebuilt_docker_image(
            task.environment_dir, docker_image=config.docker_image, force_build=force_build
        )
        harbors = ComposeInfraEnvVars(
            main_image_name=f"{PROJECT}-{MAIN_SERVICE_NAME}",
            context_dir=CONTEXT,
            prebuilt_image_name=config.docker_image,
            cpus=config.cpus,
            memory=f"{config.memory_mb}M" if config.memory_mb else None,
        )
        variables = task._startup_env()
        self._variables = (
            variables | harbors.to_env_dict() | legacy_log_mount_env_vars(mounts, host_value="target")
        )

        # Compose would take a `$` for the start of a variable.
        environment = {name: value.replace("$", "$$") for name, value in variables.items()}
        ours = {"services": {MAIN_SERVICE_NAME: {"environment": environment, "volumes": mounts}}}
        overlays = [
            (COMPOSE_PREBUILT_PATH if is_prebuilt else COMPOSE_BUILD_PATH).read_bytes(),
            *(path.read_bytes() for path in task.extra_docker_compose_paths),
            json.dumps(ours, ensure_ascii=False).encode(),
        ]
        self._files = [f"{OVERLAYS}/{number}.yaml" for number in range(len(overlays))]
        with tempfile.TemporaryDirectory() as folder:
            for number, content in enumerate(overlays):
                Path(folder, f"{number}.yaml").write_bytes(content)
            await self._stage_dir_to_host(folder, OVERLAYS)
        if task.environment_dir.is_dir():
            await self._stage_dir_to_host(task.environment_dir, CONTEXT)
        if (task.environment_dir / COMPOSE_FILE_NAME).exists():
            self._files.insert(1, f"{CONTEXT}/{COMPOSE_FILE_NAME}")

        steps = [shlex.join(["mkdir", "-p", "-m", "777", CONTEXT, *task._mount_targets()])]
        if task.options.allow_memory_overcommit:
            steps.append("echo 1 >/proc/sys/vm/overcommit_memory")
        steps.append(self._command("create", "--build", "--quiet-pull"))
        check("build or pull the task's images", await self._run(" && ".join(steps)))

    async def start(self) -> None:
        """Needs no network, and returns once every service is healthy."""
        command = self._command("up", "--wait", "--no-build", "--no-recreate", "--pull=never")
        check("start the task's services", await self._run(command))

    @override
    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
        *,
        service: str | None = None,
    ) -> ExecResult:
        service = service or MAIN_SERVICE_NAME
        words = [self._command("exec", "-T")]
        if cwd:
            words.append(shlex.quote(f"--workdir={cwd}"))
        if user is not None:
            words.append(shlex.quote(f"--user={user}"))
        # Airlock's history records command lines, so values travel as variables. They are renamed, since
        # Docker's client must not obey a command's PATH or DOCKER_HOST.
        values = {}
        for number, (name, value) in enumerate((env or {}).items()):
            values[f"HARBOR_VALUE_{number}"] = value
            words.append(f'--env={shlex.quote(name)}="$HARBOR_VALUE_{number}"')
        words.append(shlex.join([service, "bash" if service == MAIN_SERVICE_NAME else "sh", "-c", command]))
        return await self._run(" ".join(words), timeout_sec, values)

    def _command(self, *arguments: str) -> str:
        project = [f"--project-name={PROJECT}", f"--project-directory={CONTEXT}"]
        project += [f"--file={file}" for file in self._files]
        # A task's DOCKER_HOST and the like are meant for its containers, as when one of them runs a daemon.
        unset = [f"--unset={name}" for name in self._variables if name.startswith("DOCKER_")]
        return shlex.join(["env", *unset, "docker", "compose", *project, *arguments])

    async def _run(
        self, command: str, timeout_sec: int | None = None, variables: dict[str, str] | None = None
    ) -> ExecResult:
        started = await self._env._dispatch_command(
            command, cwd="/", env=self._variables | (variables or {}), timeout_sec=timeout_sec, user="root"
        )
        result: ExecResult = await self._env._wait_reattaching(started, timeout_sec)
        return result

    @override
    async def _compose_exec(self, subcommand: list[str], timeout_sec: int | None = None) -> ExecResult:
        return await self._run(self._command(*subcommand), timeout_sec)

    @override
    async def _host_exec(self, command: str, timeout_sec: int | None = None) -> ExecResult:
        return await self._run(command, timeout_sec)

    # The environment's own methods would lead back to the main container, so these four use its parent's.

    @override
    async def _stage_file_to_host(self, source_path: Path | str, host_path: str) -> None:
        await E2BEnvironment.upload_file(self._env, source_path, host_path)

    @override
    async def _stage_dir_to_host(self, source_dir: Path | str, host_dir: str) -> None:
        await E2BEnvironment.upload_dir(self._env, source_dir, host_dir)

    @override
    async def _fetch_file_from_host(self, host_path: str, target_path: Path | str) -> None:
        await E2BEnvironment.download_file(self._env, host_path, target_path)

    @override
    async def _fetch_dir_from_host(self, host_dir: str, target_dir: Path | str) -> None:
        await E2BEnvironment.download_dir(self._env, host_dir, target_dir)


def check(goal: str, result: ExecResult) -> None:
    if result.return_code != 0:
        lines = f"{result.stdout or ''}{result.stderr or ''}".splitlines()[-MAX_ERROR_LINES:]
        raise RuntimeError("\n".join([f"Docker Compose could not {goal}:", *lines]))
