"""A network namespace for each pod, joined by a bridge in one more. None has a way to the host's network."""

import asyncio
import contextlib
import functools
import ipaddress
import itertools
import os
import socket
import subprocess
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

SUBNET = ipaddress.ip_network("10.244.0.0/16")
BRIDGE_IP = str(SUBNET[1])


class Namespace:
    """A new network namespace, which lives as long as its descriptor, sockets and processes."""

    def __init__(self) -> None:
        def create() -> int:
            os.unshare(os.CLONE_NEWNET)
            return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

        self._fd = _in_own_thread(create)
        self.path = f"/proc/{os.getpid()}/fd/{self._fd}"
        self.enter = ["nsenter", f"--net={self.path}"]

    def _socket(self, kind: socket.SocketKind) -> socket.socket:
        def create() -> socket.socket:
            os.setns(self._fd, os.CLONE_NEWNET)
            return socket.socket(socket.AF_INET, kind)

        return _in_own_thread(create)

    def bind(self, kind: socket.SocketKind, address: tuple[str, int]) -> socket.socket:
        bound = self._socket(kind)
        bound.bind(address)
        return bound

    async def connect(self, address: tuple[str, int]) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        connection = self._socket(socket.SOCK_STREAM)
        connection.setblocking(False)
        try:
            await asyncio.get_running_loop().sock_connect(connection, address)
        except BaseException:
            connection.close()
            raise
        return await asyncio.open_connection(sock=connection)

    async def ip(self, *commands: str) -> None:
        command = [*self.enter, "ip", "-batch", "-"]
        await asyncio.to_thread(subprocess.run, command, input="\n".join(commands) + "\n", text=True, check=True)

    def close(self) -> None:
        os.close(self._fd)


@dataclass(frozen=True)
class Attachment:
    namespace: Namespace
    ip: str


class Network:
    def __init__(self, forwarded_ports: list[int]) -> None:
        self.namespace = Namespace()
        self._forwarded_ports = forwarded_ports
        # Addresses are never reused, so a stale one reaches nobody.
        self._numbers = itertools.count(2)

    async def start(self) -> None:
        await self.namespace.ip(
            # Without an address of its own, a bridge takes a port's, and changes it as pods come and go.
            "link add name bridge0 address 02:00:00:00:00:01 type bridge",
            f"address add {BRIDGE_IP}/{SUBNET.prefixlen} dev bridge0",
            "link set dev bridge0 up",
        )

    @contextlib.asynccontextmanager
    async def attach(self) -> AsyncIterator[Attachment]:
        number = next(self._numbers)
        with contextlib.ExitStack() as stack:
            namespace = stack.enter_context(contextlib.closing(Namespace()))
            await self.namespace.ip(
                f"link add name pod{number} type veth peer name eth0 netns {namespace.path}",
                f"link set dev pod{number} master bridge0 up",
            )
            await namespace.ip(
                f"address add {SUBNET[number]}/{SUBNET.prefixlen} dev eth0",
                "link set dev eth0 up",
                "link set dev lo up",
            )
            # The same URL then works on the host and in pods, also where a server puts it in its answers.
            for port in self._forwarded_ports:
                listener = namespace.bind(socket.SOCK_STREAM, ("127.0.0.1", port))
                server = await asyncio.start_server(functools.partial(_forward, port), sock=listener, backlog=1024)
                stack.callback(server.close)
            yield Attachment(namespace, str(SUBNET[number]))


def _in_own_thread[T](function: Callable[[], T]) -> T:
    # A network namespace belongs to a thread, and this one ends at once.
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


async def _forward(port: int, pod_reader: asyncio.StreamReader, pod_writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError), contextlib.closing(pod_writer):
        host_reader, host_writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(host_writer):
            await asyncio.gather(_copy(pod_reader, host_writer), _copy(host_reader, pod_writer))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(2**20):
        writer.write(data)
        await writer.drain()
    writer.write_eof()
