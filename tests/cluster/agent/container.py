"""One container: works out its command line, runs it once, and keeps its status and log."""

import asyncio
import contextlib
import json
import signal
import tempfile
from pathlib import Path

import psutil
from kubernetes.utils.quantity import parse_quantity

from tests.cluster.agent import inputs, sandbox
from tests.cluster.agent.api import Api, now
from tests.cluster.agent.inputs import Waiting
from tests.cluster.agent.logs import Log
from tests.cluster.agent.network import Namespace
from tests.cluster.agent.sandbox import Mount
from tests.cluster.agent.settings import Image, Settings


def hostname(pod: dict) -> str:
    return pod["spec"].get("hostname") or pod["metadata"]["name"][:63].rstrip("-.")


class Container:
    def __init__(self, spec: dict, pod_folder: Path, settings: Settings) -> None:
        self.spec = spec
        self.name = spec["name"]
        self.state: dict = {"waiting": {"reason": "ContainerCreating"}}
        self.last_state: dict = {}
        self.log: Log | None = None
        self.previous_log: Log | None = None
        self._starts = 0
        self._pod_folder = pod_folder
        self._settings = settings
        self._termination_file = pod_folder / f"{self.name}.termination"
        self._process: asyncio.subprocess.Process | None = None

    @property
    def exit_code(self) -> int | None:
        return self.state.get("terminated", {}).get("exitCode")

    def status(self) -> dict:
        running = "running" in self.state
        return {
            "name": self.name,
            "image": self.spec["image"],
            "imageID": "",
            "state": self.state,
            "lastState": self.last_state,
            "ready": running,
            "started": running,
            "restartCount": max(0, self._starts - 1),
        }

    async def prepare(self, api: Api, pod: dict, mounts: list[Mount]) -> list[str]:
        """The arguments for `start`. Raises Waiting if something that the container needs is missing."""
        image = self._pull()
        env = await inputs.environment(api, pod, self.spec)
        command = [inputs.expand(word, env) for word in self.spec.get("command", ())] or image.entrypoint
        command = command + [inputs.expand(word, env) for word in self.spec.get("args", ())]
        if not command:
            raise Waiting("CreateContainerError", "failed to generate spec: no command specified")

        security = pod["spec"].get("securityContext", {}) | self.spec.get("securityContext", {})
        user = security.get("runAsUser", image.user)
        if security.get("runAsNonRoot") and user == 0:
            cause = "runAsUser breaks non-root policy" if "runAsUser" in security else None
            message = f"container's {cause}" if cause else "container has runAsNonRoot and image will run as root"
            raise Waiting("CreateContainerConfigError", message)

        self._has_init = pod["spec"].get("shareProcessNamespace", False)
        # As in an image, only its own user has a name.
        passwd = self._pod_folder / f"{self.name}.passwd"
        passwd.write_text(f"root:x:0:0::/root:/bin/sh\nuser:x:{image.user}:{image.user}::{image.env['HOME']}:/bin/sh\n")
        self._termination_file.write_bytes(b"")
        own_mounts = [
            Mount(passwd, Path("/etc/passwd")),
            Mount(self._termination_file, Path(self.spec["terminationMessagePath"])),
        ]
        arguments = sandbox.arguments(
            image_paths=image.paths,
            mounts=[*own_mounts, *mounts],
            env=image.env | {"HOSTNAME": hostname(pod)} | env,
            hostname=hostname(pod),
            user=user,
            group=security.get("runAsGroup", image.user),
            working_dir=self.spec.get("workingDir", "/"),
            read_only_root=security.get("readOnlyRootFilesystem", False),
            is_first_process=not self._has_init,
        )
        return [*arguments, "--", *command]

    async def start(self, arguments: list[str], namespace: Namespace) -> None:
        self._report = tempfile.TemporaryFile(dir=self._pod_folder)  # noqa: SIM115 (`wait` closes it)
        fd = self._report.fileno()
        self._process = await asyncio.create_subprocess_exec(
            *(*namespace.enter, self._settings.bwrap, "--json-status-fd", str(fd), *arguments),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            pass_fds=[fd],
            start_new_session=True,
        )
        self._starts += 1
        self.previous_log, self.log = self.log, Log()
        self.state = {"running": {"startedAt": now()}}

    async def wait(self) -> None:
        limit = self.spec.get("resources", {}).get("limits", {}).get("memory")
        enforcing = asyncio.create_task(self._enforce_memory(parse_quantity(limit))) if limit else None
        await self.log.record(self._process.stdout)
        code = await self._process.wait()
        code = code if code >= 0 else 128 - code
        with self._report as report:
            report.seek(0)
            # bubblewrap reports an exit code only for a command that it managed to start.
            started = code != 1 or b"exit-code" in report.read()

        reason, message = "Error" if code else "Completed", self._termination_file.read_bytes()[-4096:]
        if enforcing and not enforcing.cancel():
            reason = "OOMKilled"
        if not started:
            code, reason, message = 128, "StartError", self.log.tail(1)
            self.log.lines.clear()
        elif code and not message and self.spec["terminationMessagePolicy"] == "FallbackToLogsOnError":
            message = self.log.tail(80)[-2048:]
        ended = {"exitCode": code, "reason": reason, "message": message.decode(errors="replace"), "finishedAt": now()}
        self.state = {"terminated": self.state["running"] | ended}

    async def _enforce_memory(self, limit: int) -> None:
        """Polls, where a cgroup would refuse the page; then the whole container dies, as under cgroup v2."""
        while True:
            with contextlib.suppress(psutil.Error):
                processes = psutil.Process(self._process.pid).children(recursive=True)
                if sum(process.memory_info().rss for process in processes) > limit:
                    return self.send_signal(signal.SIGKILL)
            await asyncio.sleep(0.1)

    def send_signal(self, number: signal.Signals) -> None:
        if self._process is None or self._process.returncode is not None:
            return
        with contextlib.suppress(psutil.NoSuchProcess):
            # bubblewrap passes no signal on; its one child is the command.
            bwrap = psutil.Process(self._process.pid)
            targets = bwrap.children() or [bwrap]
            if self._has_init and number != signal.SIGKILL:
                targets = targets[0].children()[:1]
            for process in targets:
                process.send_signal(number)

    def _pull(self) -> Image:
        name = self.spec["image"]
        images = json.loads(Path(self._settings.images_file).read_text())
        if name in images:
            return Image(**images[name])
        failure = f'failed to pull and unpack image "{name}": failed to resolve reference "{name}": not found'
        if self.state.get("waiting", {}).get("reason") in ("ErrImagePull", "ImagePullBackOff"):
            raise Waiting("ImagePullBackOff", f'Back-off pulling image "{name}": ErrImagePull: {failure}')
        raise Waiting("ErrImagePull", failure)
