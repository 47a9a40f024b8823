"""The two ways in which a node reaches into a pod: an HTTP probe, and a forwarded port."""

import asyncio
import contextlib

from aiohttp import web

from tests.cluster.agent.network import Namespace

_DATA, _ERRORS = b"\0", b"\1"


async def probe_passes(container: dict, ip: str, node: Namespace) -> bool:
    """From outside the pod, as a kubelet asks, so a server on the pod's loopback fails it."""
    probe = container["readinessProbe"]
    path, port = probe["httpGet"]["path"], probe["httpGet"]["port"]
    number = next((each["containerPort"] for each in container.get("ports", ()) if each.get("name") == port), port)
    with contextlib.suppress(OSError, ValueError, IndexError):
        async with asyncio.timeout(probe["timeoutSeconds"]):
            reader, writer = await node.connect((ip, number))
            with contextlib.closing(writer):
                writer.write(f"GET {path} HTTP/1.1\r\nHost: {ip}\r\nConnection: close\r\n\r\n".encode())
                return 200 <= int((await reader.readline()).split()[1]) < 400
    return False


async def forward_port(request: web.Request, pod: Namespace) -> web.WebSocketResponse:
    """The kubelet's WebSocket protocol: a channel for data and one for errors, each opened with the port's number."""
    port, link = int(request.query["port"]), web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
    await link.prepare(request)
    for channel in (_DATA, _ERRORS):
        await link.send_bytes(channel + port.to_bytes(2, "little"))
    try:
        reader, writer = await pod.connect(("127.0.0.1", port))
    except OSError as error:
        await link.send_bytes(_ERRORS + str(error).encode())
        return link

    async def to_client() -> None:
        with contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                await link.send_bytes(_DATA + data)
        await link.close()

    copying = asyncio.create_task(to_client())
    with contextlib.closing(writer):
        async for message in link:
            writer.write(message.data[1:])
    copying.cancel()
    return link
