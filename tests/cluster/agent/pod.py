"""A pod's life on its node: set-up, containers, status, and graceful deletion."""

import asyncio
import contextlib
import shutil
import signal
from collections.abc import Awaitable, Callable
from pathlib import Path

from tests.cluster.agent import inputs, names
from tests.cluster.agent.api import Api, now
from tests.cluster.agent.container import Container, hostname
from tests.cluster.agent.inputs import Waiting
from tests.cluster.agent.network import Attachment, Network
from tests.cluster.agent.nodes import NODE_IP
from tests.cluster.agent.reaching import probe_passes
from tests.cluster.agent.sandbox import Mount
from tests.cluster.agent.settings import Settings

RETRY_SECONDS = 2
# The kubelet gives this much even to a pod that is deleted by force.
MINIMUM_GRACE_SECONDS = 2
NEVER_RAN = {
    "exitCode": 137,
    "reason": "ContainerStatusUnknown",
    "message": "The container could not be located when the pod was terminated",
}


class Pod:
    def __init__(self, manifest: dict, api: Api, network: Network, settings: Settings) -> None:
        self._manifest = manifest
        self._api = api
        self._network = network
        self._spec = manifest["spec"]
        self.namespace, self.name, self._uid = (manifest["metadata"][key] for key in ("namespace", "name", "uid"))
        self._path = f"/api/v1/namespaces/{self.namespace}/pods/{self.name}"
        self._folder = Path(settings.pods_folder) / self._uid
        self._init = [Container(spec, self._folder, settings) for spec in self._spec.get("initContainers", ())]
        self._sidecars = [container for container in self._init if container.spec.get("restartPolicy") == "Always"]
        self._running_sidecars: list[asyncio.Task] = []
        self.node = self._spec["nodeName"]
        self._has_vanished = False
        self._main = [Container(spec, self._folder, settings) for spec in self._spec["containers"]]
        self.containers = {container.name: container for container in self._init + self._main}
        # Pods cannot reach the API server, so the token that admission adds would be of no use.
        self._volumes = {
            each["name"]: each
            for each in self._spec.get("volumes", ())
            if not each["name"].startswith("kube-api-access-")
        }
        self._probed = {each.name: False for each in self._main if "readinessProbe" in each.spec}
        self._status: dict = {"startTime": now(), "hostIP": NODE_IP}
        self._conditions: dict[str, dict] = {}
        self._deleted = asyncio.Event()
        self._reporting = asyncio.Lock()

    def update(self, manifest: dict | None) -> None:
        """Takes the newest state from the API server; None means that the object is gone."""
        self._manifest = manifest or self._manifest
        grace = manifest["metadata"].get("deletionGracePeriodSeconds") if manifest else 0
        if grace is None:
            return
        if not self._deleted.is_set():
            self._deleted.set()
            for container in self.containers.values():
                if container not in self._sidecars:
                    container.send_signal(signal.SIGTERM)
        # A later deletion can shorten the grace period; the earliest timer wins.
        asyncio.get_running_loop().call_later(max(grace, MINIMUM_GRACE_SECONDS), self._signal, signal.SIGKILL)

    def vanish(self) -> None:
        """With its node: nothing more is reported."""
        self._has_vanished = True
        self._deleted.set()
        self._signal(signal.SIGKILL)

    async def run(self) -> None:
        self._folder.mkdir(parents=True)
        try:
            async with self._network.attach() as attachment:
                self.attachment = attachment
                probes = [asyncio.create_task(self._probe(c)) for c in self._main if "readinessProbe" in c.spec]
                await self._run_containers(attachment)
                for probe in probes:
                    probe.cancel()
                await self._end_sidecars()
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
        if self._has_vanished:
            return
        if self._deleted.is_set():
            for container in self.containers.values():
                if "waiting" in container.state:
                    container.state = container.last_state or {"terminated": NEVER_RAN}
        await self._report("Succeeded" if all(container.exit_code == 0 for container in self._main) else "Failed")
        await self._deleted.wait()
        await self._api.request("DELETE", self._path, {"gracePeriodSeconds": 0, "preconditions": {"uid": self._uid}})

    async def _run_containers(self, attachment: Attachment) -> None:
        if not await self._retry(self._prepare_volumes, self._main):
            return
        self._write_network_files(attachment.ip)
        self._status |= {"podIP": attachment.ip, "podIPs": [{"ip": attachment.ip}]}
        if self._init:
            for container in self._main:
                container.state = {"waiting": {"reason": "PodInitializing"}}
        await self._report()
        for container in self._init:
            if container in self._sidecars:
                self._running_sidecars.append(task := asyncio.create_task(self._run_container(container, attachment)))
                while not (container.log or task.done()):
                    await asyncio.sleep(0.05)
                continue
            await self._run_container(container, attachment)
            if container.exit_code != 0:
                return
        await asyncio.gather(*(self._run_container(container, attachment) for container in self._main))

    async def _probe(self, container: Container) -> None:
        while True:
            await asyncio.sleep(container.spec["readinessProbe"]["periodSeconds"])
            passes = await probe_passes(container.spec, self.attachment.ip, self._network.namespace)
            if passes != self._probed.get(container.name, False):
                self._probed[container.name] = passes
                await asyncio.shield(self._report())

    async def _end_sidecars(self) -> None:
        if self._running_sidecars:
            self._signal(signal.SIGTERM)
            await asyncio.wait(self._running_sidecars, timeout=self._spec["terminationGracePeriodSeconds"])
            self._signal(signal.SIGKILL)
            await asyncio.wait(self._running_sidecars)

    async def _run_container(self, container: Container, attachment: Attachment) -> None:
        async def prepare() -> list[str]:
            pod = self._manifest | {"status": self._status}
            return await container.prepare(self._api, pod, self._mounts(container))

        policy = self._spec["restartPolicy"]
        while arguments := await self._retry(prepare, [container]):
            await container.start(arguments, attachment.namespace)
            # Output is read meanwhile, so that a slow API server does not block the command.
            await asyncio.gather(self._report(), container.wait())
            again = policy != "Never" if container.exit_code else policy == "Always" and container in self._main
            if not again or self._deleted.is_set():
                break
            container.last_state, container.state = container.state, {"waiting": {"reason": "CrashLoopBackOff"}}
            await self._report()
            await self._pause()
        # The last container's end is reported together with the final phase.
        if any(other.exit_code is None for other in self._main):
            await self._report()

    async def _retry[T](self, attempt: Callable[[], Awaitable[T]], blocked: list[Container]) -> T | None:
        """Repeats `attempt` while it raises Waiting, and says why. None if the pod is deleted first."""
        reported = None
        while not self._deleted.is_set():
            try:
                result = await attempt()
            except Waiting as waiting:
                if waiting.message != reported:
                    reported = waiting.message
                    for container in blocked:
                        message = "" if waiting.event else waiting.message
                        container.state = {"waiting": {"reason": waiting.reason, "message": message}}
                    await self._warn(waiting.event or "Failed", waiting.message)
                    await self._report()
                await self._pause()
            else:
                return None if self._deleted.is_set() else result
        return None

    async def _pause(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._deleted.wait(), RETRY_SECONDS)

    def _signal(self, number: signal.Signals) -> None:
        for container in self.containers.values():
            container.send_signal(number)

    async def _prepare_volumes(self) -> bool:
        for name, volume in self._volumes.items():
            await inputs.prepare_volume(self._api, self._manifest, volume, self._folder / "volumes" / name)
        return True

    def _write_network_files(self, ip: str) -> None:
        own_names = hostname(self._manifest)
        if subdomain := self._spec.get("subdomain"):
            own_names = f"{own_names}.{subdomain}.{self.namespace}.svc.{names.DOMAIN} {own_names}"
        (self._folder / "hosts").write_text(f"127.0.0.1 localhost\n{ip} {own_names}\n")
        (self._folder / "resolv.conf").write_text(names.resolv_conf(self.namespace))

    def _mounts(self, container: Container) -> list[Mount]:
        mounts = [Mount(self._folder / name, Path("/etc", name)) for name in ("hosts", "resolv.conf")]
        for mount in container.spec.get("volumeMounts", ()):
            if volume := self._volumes.get(mount["name"]):
                source = self._folder / "volumes" / mount["name"] / mount.get("subPath", "")
                if not source.exists():
                    source.mkdir(parents=True)
                read_only = mount.get("readOnly", False) or "emptyDir" not in volume
                mounts.append(Mount(source, Path("/", mount["mountPath"]), read_only))
        return mounts

    async def _report(self, final_phase: str | None = None) -> None:
        if self._has_vanished:
            return
        async with self._reporting:
            ready = all("running" in container.state for container in self._main) and all(self._probed.values())
            self._set_condition("PodReadyToStartContainers", "podIP" in self._status and not final_phase)
            self._set_condition(
                "Initialized", all(c.exit_code == 0 or (c in self._sidecars and bool(c.log)) for c in self._init)
            )
            self._set_condition("ContainersReady", ready)
            self._set_condition("Ready", ready)
            started = all(container.log for container in self._main)
            status = self._status | {
                "phase": final_phase or ("Running" if started else "Pending"),
                # The patch merges these by type, which keeps others such as DisruptionTarget.
                "conditions": list(self._conditions.values()),
                "initContainerStatuses": [container.status() for container in self._init],
                "containerStatuses": [container.status() for container in self._main],
            }
            # The uid keeps this from landing on a new pod of the same name.
            await self._api.request("PATCH", f"{self._path}/status", {"metadata": {"uid": self._uid}, "status": status})

    def _set_condition(self, kind: str, value: bool) -> None:
        if self._conditions.get(kind, {}).get("status") != str(value):
            self._conditions[kind] = {"type": kind, "status": str(value), "lastTransitionTime": now()}

    async def _warn(self, reason: str, message: str) -> None:
        pod = {"apiVersion": "v1", "kind": "Pod", "namespace": self.namespace, "name": self.name, "uid": self._uid}
        event = {
            "metadata": {"generateName": f"{self.name}-"},
            "involvedObject": pod,
            "type": "Warning",
            "reason": reason,
            "message": message,
            "source": {"component": "kubelet", "host": self._spec["nodeName"]},
            "firstTimestamp": now(),
            "lastTimestamp": now(),
            "count": 1,
        }
        await self._api.request("POST", f"/api/v1/namespaces/{self.namespace}/events", event)
