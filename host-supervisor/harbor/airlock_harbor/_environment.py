"""Harbor's E2B environment, with Docker Compose, disk sizes and CIDR ranges added.

A task's image becomes a template where E2B's SDK can build it, and the task then runs straight in its
sandbox. Any other task runs in containers, in a sandbox of the `docker` template. The gateway is outside the
sandbox, so its rules hold for both.
"""

import os
import shlex
from pathlib import Path
from typing import Any, override

from e2b import AsyncTemplate, BuildInfo, Template, TemplateClass
from harbor.environments.base import ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities
from harbor.environments.compose_service_ops import ComposeServiceOpsMixin, ComposeServiceTransport
from harbor.environments.definition import COMPOSE_FILE_NAME, environment_content_hash
from harbor.environments.e2b import E2BEnvironment, E2BOptions
from pydantic import DirectoryPath, Field

from ._compose import Compose
from ._dockerfile import needs_docker

DEFAULT_DOCKER_MEMORY_MB = 2048
# A task's sizes are meant for its own work, so Docker and its images get these on top.
DOCKER_MEMORY_MB = 512
DOCKER_DISK_MB = 16 * 1024


class AirlockOptions(E2BOptions):
    docker: bool = Field(default=False, description="Run every task in Docker, also one that needs none.")
    build_hosts: list[str] = Field(
        default=[],
        description="Private hosts that Docker may reach while it pulls and builds, besides all public ones.",
    )
    etc_docker: DirectoryPath | None = Field(
        default=None,
        description="A folder that becomes /etc/docker in the sandbox, for daemon.json and certs.d.",
    )


class AirlockEnvironment(ComposeServiceOpsMixin, E2BEnvironment):
    options_model = AirlockOptions
    options: AirlockOptions

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._compose = Compose(self) if self._needs_containers() else None
        self._force_build = False
        self._memory_mb = self._effective_memory_mb
        self._disk_mb = self._effective_storage_mb
        if self._compose:
            settings = self.options.etc_docker
            self._template_name = "harbor-docker" + (
                f"-{environment_content_hash(settings)}" if settings else ""
            )
            self._memory_mb = (
                self._memory_mb + DOCKER_MEMORY_MB if self._memory_mb else DEFAULT_DOCKER_MEMORY_MB
            )
            self._disk_mb = (self._disk_mb or 0) + DOCKER_DISK_MB
        if self._disk_mb:
            self._template_tag += f"-d{self._disk_mb}"

    def _needs_containers(self) -> bool:
        has_compose = self.extra_docker_compose_paths or (self.environment_dir / COMPOSE_FILE_NAME).exists()
        if has_compose or self.options.docker:
            return True
        has_image = self.task_env_config.docker_image or self.options.prebuilt_template_id
        return not has_image and needs_docker(self._environment_definition_path)

    @staticmethod
    @override
    def type() -> str:  # type: ignore[override]  # Harbor's enum has only its own environments.
        return "airlock"

    @classmethod
    @override
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        super().preflight(kwargs)
        # With neither, the SDK would send the key and the tasks to E2B's hosted service.
        if not os.environ.get("E2B_API_URL") and not os.environ.get("E2B_DOMAIN"):
            raise SystemExit("E2B_API_URL and E2B_DOMAIN are unset; export what `airlock serve` prints.")

    @property
    @override
    def capabilities(self) -> EnvironmentCapabilities:
        more = {"docker_compose": True, "network_allowlist_ipv4_cidrs": True}
        return super().capabilities.model_copy(update=more)

    @override
    def _template_definition(self) -> TemplateClass:
        if not self._compose:
            own: TemplateClass = super()._template_definition()  # type: ignore[no-untyped-call]
            return own
        if settings := self.options.etc_docker:
            return Template(settings).from_template("docker").copy(".", "/etc/docker/", user="root")
        return Template(self.environment_dir).from_template("docker")

    @override
    async def _start_build(self) -> BuildInfo:
        # Harbor's own method takes no disk size. Its rules for retries still apply.
        with_retries = E2BEnvironment._start_build.retry.copy()
        build: BuildInfo = await with_retries(
            AsyncTemplate.build_in_background,
            self._template_definition(),
            name=self._tag_ref,
            cpu_count=self._cpu_count,
            memory_mb=self._memory_mb,
            min_free_disk_mb=self._disk_mb,
        )
        return build

    @override
    async def start(self, force_build: bool) -> None:
        self._force_build = force_build
        await super().start(force_build)

    @override
    async def _prepare_sandbox(self) -> None:
        if not self._compose or not self._sandbox:
            return await super()._prepare_sandbox()
        # The task's rules don't cover its build. They are back in force before any container starts.
        await self._sandbox.update_network({"allow_out": self.options.build_hosts})
        await self._compose.create(self._force_build)
        await self._apply_network_policy(self.network_policy)
        await self._compose.start()

    @override
    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if not self._compose:
            return await super().exec(command, cwd, env, timeout_sec, user)
        user = self._resolve_user(user)
        return await self._compose.exec(
            command,
            cwd or self.task_env_config.workdir,
            self._merge_env(env),
            timeout_sec,
            self.options.image_user if user is None else user,
        )

    @override
    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        copy = self._compose.upload_file if self._compose else super().upload_file
        await copy(source_path, target_path)

    @override
    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        copy = self._compose.upload_dir if self._compose else super().upload_dir
        await copy(source_dir, target_dir)

    @override
    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        copy = self._compose.download_file if self._compose else super().download_file
        await copy(source_path, target_path)

    @override
    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        copy = self._compose.download_dir if self._compose else super().download_dir
        await copy(source_dir, target_dir)

    @override
    async def is_dir(self, path: str, user: str | int | None = None) -> bool:
        return await (self._test("-d", path, user) if self._compose else super().is_dir(path, user))

    @override
    async def is_file(self, path: str, user: str | int | None = None) -> bool:
        return await (self._test("-f", path, user) if self._compose else super().is_file(path, user))

    @override
    async def service_is_dir(
        self, path: str, *, service: str | None = None, user: str | int | None = None
    ) -> bool:
        if self.is_main_service(service):
            return await self.is_dir(path, user)
        return await self._test("-d", path, user, service)

    async def _test(self, flag: str, path: str, user: str | int | None, service: str | None = None) -> bool:
        """Harbor's own tests give up after 10 s, which a busy host may need, and an artifact is then lost."""
        command = shlex.join(["test", flag, path])
        result = await self.service_exec(command, service=service, user="root" if user is None else user)
        return result.return_code == 0

    @override
    def _compose_service_transport(self, service: str | None) -> ComposeServiceTransport:
        if not self._compose:
            raise self._compose_unsupported(service)
        return self._compose
