"""The class that Harbor drives."""

import asyncio
import contextlib
import json
import re
import shlex
import tarfile
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from e2b import ConnectionConfig
from harbor.environments.base import (
    BaseEnvironment,
    ExecResult,
    HealthcheckError,
    SandboxBuildFailedError,
    ServiceOperationsUnsupportedError,
)
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.definition import (
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.docker.compose_env import ComposeInfraEnvVars, legacy_log_mount_env_vars
from harbor.environments.options import EnvironmentOptions
from harbor.environments.tar_transfer import extract_dir, tar_pack_succeeded
from harbor.models.task.config import NetworkMode, NetworkPolicy
from harbor.models.trial.paths import EnvironmentPaths
from pydantic import Field

from .. import _templates
from .._compose import CONTEXT, Stack, override
from .._io import run_async
from .._leases import Leases
from .._places import Call, Container, Machine, said
from .._server import Server
from ..errors import AenvError, AgentError, BuildError, CannotRun, ServiceError
from ..options import Starting
from ..results import Result
from ._referee import Referee
from ._report import Report

T = TypeVar("T")
MAIN, PREFIX = "main", "harbor-"
# What Harbor runs under Docker, where it also follows the image's ENTRYPOINT.
IDLE = ["sh", "-c", "sleep infinity"]
USUAL_CPUS, USUAL_MEMORY_MB = 1, 2048
# That of every template. A disk is sparse, and can only grow.
LEAST_DISK_MB = 64 * 1024
DOCKERS_OWN_MB = 512
LOGS = EnvironmentPaths()
# Harbor's verifier begins with this command, and ends with a download of its directory.
GRADING_BEGINS = f"rm -f -- {LOGS.reward_text_path} {LOGS.reward_json_path}"
# What `docker exec` gives for a command that it cannot start.
CANNOT_RUN = 126
RESCUE_SECONDS = 60


class Options(EnvironmentOptions):
    docker_template: str = Field(default="docker", description="What Compose tasks run in.")
    run: str | None = Field(default=None, description="The run that all sandboxes belong to.")
    mirrors: bool = Field(default=True, description="False closes the package mirrors to trials.")
    vm: bool = Field(default=False, description="True gives every task a real kernel.")


class Environment(BaseEnvironment):
    options_model = Options

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self._host_mounts:
            raise ValueError("a sandbox cannot mount the trainer's directories")
        self._server = Server(ConnectionConfig())
        self._template = ""
        self._place: Machine | None = None
        self._services: dict[str, Container] = {}
        labels = {"task": self.environment_name, "trial": self.session_id}
        labels |= {"run": self.options.run} if self.options.run else {}
        self._leases = Leases(self._server, self.logger, {"metadata": labels})
        self._referee = Referee()
        self._reports: dict[Path, Report] = {}

    @staticmethod
    def type() -> str:
        return "aenv"

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        super().preflight(kwargs)
        Server(ConnectionConfig())

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True)

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            dynamic_network_policy=True,
            docker_compose=True,
        )

    @property
    def _uses_compose(self) -> bool:
        has_own = (self.environment_dir / "docker-compose.yaml").exists()
        return bool(has_own or self.extra_docker_compose_paths)

    def _validate_definition(self) -> None:
        require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )

    async def _step(self, work: Callable[[], Awaitable[T]], skipped: T) -> T:
        """Runs one of Harbor's calls. A command can hide a failure, or leave it to a background
        job, so a disturbance spoils the trial whatever the commands have returned."""

        async def checked() -> T:
            try:
                return await work()
            finally:
                await self._main.sandbox.raise_if_disturbed()

        return await self._referee.step(checked, skipped)

    @property
    def _main(self) -> Machine:
        if self._place is None:
            raise RuntimeError("the environment is not running")
        return self._place

    async def start(self, force_build: bool) -> None:
        self._referee = Referee.of(self.context_id)
        try:
            await self._referee.watch(lambda: self._start(force_build))
        except BuildError as error:
            raise SandboxBuildFailedError(str(error)) from error
        except ServiceError as error:
            raise HealthcheckError(str(error)) from error

    async def _start(self, force_build: bool) -> None:
        image = self.task_env_config.docker_image
        if not should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=image, force_build=force_build
        ):
            image = None
        if self._uses_compose:
            await self._start_stack(image, force_build)
        else:
            cpus, memory = self._effective_cpus, self._effective_memory_mb
            size = {"cpus": int(cpus or USUAL_CPUS), "memory_mib": _even(memory or USUAL_MEMORY_MB)}
            source, kernel = image or self.environment_dir, {"vm": True} if self.options.vm else {}
            ending = f"CMD {json.dumps(IDLE)}"
            self._template = await _templates.build(
                self._server,
                PREFIX,
                source,
                size | kernel,
                force_build,
                self.logger,
                ending=ending,
                origin=f"Harbor task {self.environment_name}",
            )
            self._place = await self._start_machine()
        await self._furnish()

    async def _start_stack(self, image: str | None, force: bool) -> None:
        cpus, memory = self._effective_cpus, self._effective_memory_mb
        size = self._disk()
        if cpus:
            size["cpu_count"] = int(cpus)
        if memory:
            size["memory_mb"] = _even(memory) + DOCKERS_OWN_MB
        infra = ComposeInfraEnvVars(
            main_image_name="task-main",
            context_dir=CONTEXT,
            prebuilt_image_name=image,
            cpus=cpus,
            memory=memory and f"{memory}M",
        )
        logs = legacy_log_mount_env_vars(self._mounts, host_value="target")
        variables = {**self._startup_env(), **infra.to_env_dict(), **logs}
        main: dict[str, object] = {"command": IDLE}
        if image:
            main["image"] = image
        elif (self.environment_dir / "Dockerfile").is_file():
            main["build"] = {"context": CONTEXT}
        own = Path("docker-compose.yaml")
        files: list[str | Path] = [override(MAIN, main)]
        files += [own] if (self.environment_dir / own).is_file() else []
        files += [file.read_text() for file in self.extra_docker_compose_paths]
        stack, base = (
            Stack(self.environment_dir, files, MAIN, variables),
            self.options.docker_template,
        )
        task = re.sub("[^a-z0-9]+", "-", self.environment_name.lower())[:64]
        self._template = await stack.template(self._leases, f"{PREFIX}{task}-", base, size, force)
        network = self._network(self.network_policy)
        machine = await self._leases.start(self._template, {"network": network})
        for name, container in (await stack.start(machine, self._startup_env())).items():
            shell = ["bash", "-lc"] if name == MAIN else ["sh", "-c"]
            self._services[name] = Container(machine.sandbox, container, shell)
        self._place = self._services[MAIN]

    def _disk(self) -> Starting:
        wanted = self._effective_storage_mb or 0
        return {"disk_mb": wanted} if wanted > LEAST_DISK_MB else {}

    async def _start_machine(self) -> Machine:
        network = self._network(self.network_policy)
        return await self._leases.start(
            self._template, {**self._disk(), "network": network, "envs": self._startup_env()}
        )

    async def _furnish(self) -> None:
        await self.ensure_dirs(self._mount_targets(writable_only=True))
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        while self._reports:
            file, report = self._reports.popitem()
            await report.write(file)
        await self._leases.release_all(delete)
        if self._referee.fault:
            raise self._referee.fault

    @contextlib.asynccontextmanager
    async def clean_copy(self, paths: Sequence[str], report: Path) -> AsyncIterator[None]:
        """Within it, this is a new sandbox of the task that has only `paths` from the agent's.

        With none, it has the working directory. What it lacks is written to `report` at the stop.
        """
        if self._uses_compose:
            raise ValueError("a Compose task is graded apart by its own separate verifier")
        agents = self._main

        async def prepare() -> None:
            await agents.sandbox.raise_if_disturbed()
            left = await agents.sandbox.checkpoint()
            self._place = grader = await self._start_machine()
            await self._furnish()
            wanted = paths or [((await self.exec("pwd")).stdout or "").strip()]
            copied = await grader.sandbox.copy_from(left, wanted)
            if copied:
                await grader.must(f"rm -rf -- {shlex.join(copied)}", "delete as the agent did")
            graded = await grader.sandbox.checkpoint()
            self._reports[report] = Report(wanted, copied, agents.sandbox, graded, left)

        try:
            await self._referee.watch(prepare)
            yield
        finally:
            grader, self._place = self._main, agents
            if grader is not agents:
                await self._leases.release(grader.sandbox.sandbox_id)

    def _network(self, policy: NetworkPolicy) -> dict[str, object]:
        network: dict[str, object] = {"allowMirrors": self.options.mirrors}
        if policy.network_mode != NetworkMode.PUBLIC:
            network |= {"denyOut": ["0.0.0.0/0"], "allowOut": policy.allowed_hosts}
        return network

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        path = f"/sandboxes/{self._main.sandbox.sandbox_id}/network"
        change = self._server.call("PUT", path, self._network(network_policy))
        # A sandbox that the agent has ended needs no policy, and its trial must still be scored.
        with contextlib.suppress(AgentError):
            await self._referee.watch(lambda: run_async(change))

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        cwd, env = cwd or self.task_env_config.workdir, self._merge_env(env)
        if command == GRADING_BEGINS:
            self._referee.begin_grading(self.trial_paths.reward_text_path)
        result = await self._exec(
            self._main, command, cwd, env, timeout_sec, self._resolve_user(user)
        )
        if callback := self._output_callback():
            for text, stream in (result.stdout, "stdout"), (result.stderr, "stderr"):
                if text:
                    await callback(text, stream)
        return result

    async def _exec(
        self,
        place: Machine,
        command: str,
        cwd: str | None,
        env: dict[str, str] | None,
        seconds: int | None,
        user: str | int | None,
    ) -> ExecResult:
        # An image need have no entry for root.
        name = None if user is None else "0" if user == "root" else str(user)
        call = Call(command, cwd, env or {}, seconds, name)

        async def run() -> Result:
            try:
                result = await place.run(call)
            except CannotRun as error:
                if self._referee.is_grading:
                    raise
                return Result(CANNOT_RUN, b"", f"{error}\n".encode(), 0)
            except asyncio.CancelledError:
                await self._rescue_verifier_logs()
                raise
            if result.exit_code and command == GRADING_BEGINS:
                raise AgentError(f"cannot delete the reward files: {said(result)}")
            return result

        result = await self._step(run, Result(0, b"", b"", 0))
        stderr = result.stderr.decode(errors="replace")
        return ExecResult(stdout=result.text, stderr=stderr, return_code=result.exit_code)

    async def _rescue_verifier_logs(self) -> None:
        """Harbor fetches nothing from a verifier whose time is up."""
        if self._referee.is_grading:
            self._referee.end_grading()
            fetch = _download_dir(self._main, str(LOGS.verifier_dir), self.trial_paths.verifier_dir)
            with contextlib.suppress(AenvError, OSError):
                await asyncio.wait_for(fetch, RESCUE_SECONDS)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self._step(lambda: self._main.upload_file(Path(source_path), target_path), None)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._step(lambda: self._main.upload_dir(Path(source_dir), target_dir), None)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)
        if source_dir == str(LOGS.verifier_dir):
            self._referee.end_grading()

    async def download_dir_filtered(self, **options: Any) -> None:
        try:
            await super().download_dir_filtered(**options)
        except (OSError, RuntimeError):
            if not self._referee.is_forfeited:
                raise
        finally:
            self._referee.end_grading()

    def _service(self, name: str) -> Container:
        if name not in self._services:
            raise ServiceOperationsUnsupportedError(f"the task has no Compose service {name!r}")
        return self._services[name]

    def _place_of(self, service: str | None) -> Machine:
        return self._main if service is None or service == MAIN else self._service(service)

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        return await self._exec(self._place_of(service), command, cwd, env, timeout_sec, user)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        place = self._place_of(service)
        await self._step(lambda: place.download_file(source_path, Path(target_path)), None)

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        place = self._place_of(service)
        await self._step(lambda: _download_dir(place, source_dir, Path(target_dir)), None)

    async def stop_service(self, service: str) -> None:
        await self._step(self._service(service).stop, None)


async def _download_dir(place: Machine, source: str, target: Path) -> None:
    with tempfile.TemporaryFile() as file:
        await place.download_tar(
            source, file, lambda result: tar_pack_succeeded(result.exit_code, stderr=said(result))
        )
        try:
            await asyncio.to_thread(extract_dir, file, target)
        except tarfile.TarError as error:
            raise AgentError(f"cannot read {source}: {error}") from error


def _even(mib: int) -> int:
    return mib + mib % 2
