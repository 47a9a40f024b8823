"""`python -m tests.cluster.agent SETTINGS.json`: follows nodes and scheduled pods, and serves logs."""

import asyncio
import json
import logging
import ssl
import sys
from collections.abc import Coroutine
from pathlib import Path

from aiohttp import web

from tests.cluster.agent.api import Api
from tests.cluster.agent.names import NameServer
from tests.cluster.agent.network import Network
from tests.cluster.agent.nodes import NODE_IP, keep_ready
from tests.cluster.agent.pod import Pod
from tests.cluster.agent.reaching import forward_port
from tests.cluster.agent.settings import Settings

log = logging.getLogger(__name__)


class Agent:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._api = Api(settings)
        self._network = Network(settings.forwarded_ports)
        self._pods: dict[str, Pod] = {}
        self._tasks: set[asyncio.Task] = set()

    async def run(self) -> None:
        await self._network.start()
        name_server = NameServer(self._api, self._network)
        await self._serve()
        await asyncio.gather(name_server.run(), self._follow_nodes(), self._follow_pods())

    async def _follow_nodes(self) -> None:
        heartbeats: dict[str, asyncio.Task] = {}
        names: dict[str, str] = {}
        async for uid, node in self._api.watch("/api/v1/nodes"):
            if node is None:
                heartbeats.pop(uid).cancel()
                for pod in self._pods.values():
                    if pod.node == names[uid]:
                        pod.vanish()
            elif uid not in heartbeats:
                names[uid] = node["metadata"]["name"]
                heartbeats[uid] = self._spawn(keep_ready(self._api, node, self._settings.port))

    async def _follow_pods(self) -> None:
        async for uid, manifest in self._api.watch("/api/v1/pods", fieldSelector="spec.nodeName!="):
            if manifest is None:
                self._pods.pop(uid).update(None)
                continue
            if uid not in self._pods:
                self._pods[uid] = Pod(manifest, self._api, self._network, self._settings)
                self._spawn(self._pods[uid].run())
            self._pods[uid].update(manifest)

    def _spawn(self, work: Coroutine) -> asyncio.Task:
        def finish(task: asyncio.Task) -> None:
            self._tasks.discard(task)
            # One pod's trouble should not fail the rest of the test run.
            if not task.cancelled() and task.exception():
                log.error("a task failed", exc_info=task.exception())

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(finish)
        return task

    async def _serve(self) -> None:
        settings = self._settings
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=settings.certificate)
        tls.load_cert_chain(settings.certificate, settings.key)
        tls.verify_mode = ssl.CERT_REQUIRED
        of_pods = [
            web.get("/containerLogs/{namespace}/{pod}/{container}", self._logs),
            web.get("/portForward/{namespace}/{pod}", self._port_forward),
        ]
        for routes, port, context in (
            (of_pods, settings.port, tls),
            ([web.get("/healthz", self._health)], settings.health_port, None),
        ):
            application = web.Application()
            application.add_routes(routes)
            runner = web.AppRunner(application)
            await runner.setup()
            await web.TCPSite(runner, NODE_IP, port, ssl_context=context).start()

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok")

    def _pod(self, request: web.Request) -> Pod:
        namespace, name = request.match_info["namespace"], request.match_info["pod"]
        pod = next((pod for pod in self._pods.values() if (pod.namespace, pod.name) == (namespace, name)), None)
        if pod is None:
            raise web.HTTPNotFound(text=f'pod "{name}" does not exist')
        return pod

    async def _port_forward(self, request: web.Request) -> web.WebSocketResponse:
        return await forward_port(request, self._pod(request).attachment.namespace)

    async def _logs(self, request: web.Request) -> web.StreamResponse:
        pod, container_name = self._pod(request), request.match_info["container"]
        container = pod.containers[container_name]
        subject = f'container "{container_name}" in pod "{pod.name}"'
        if request.query.get("previous") == "true":
            # While it waits to restart, the run that just ended is the previous one.
            previous = container.log if "waiting" in container.state else container.previous_log
            if previous is None:
                raise web.HTTPBadRequest(text=f"previous terminated {subject} not found")
            return await previous.serve(request)
        if container.log is None:
            reason = container.state.get("waiting", {}).get("reason")
            raise web.HTTPBadRequest(text=f"{subject} is {f'waiting to start: {reason}' if reason else 'terminated'}")
        return await container.log.serve(request)


async def main() -> None:
    await Agent(Settings(**json.loads(Path(sys.argv[1]).read_text()))).run()


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    asyncio.run(main())
