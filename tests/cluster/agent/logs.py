"""Keeps a container's output, and serves it as the kubelet's /containerLogs does."""

import asyncio
import contextlib
import datetime
import math
import time

from aiohttp import web


class Log:
    def __init__(self) -> None:
        self.lines: list[tuple[float, bytes]] = []
        self._closed = False
        self._changed = asyncio.Condition()

    async def record(self, stream: asyncio.StreamReader) -> None:
        rest = b""
        while not self._closed:
            data = await stream.read(2**16)
            *whole, rest = (rest + data).split(b"\n")
            self.lines += [(time.time(), line + b"\n") for line in whole]
            self._closed = not data
            if self._closed and rest:
                self.lines.append((time.time(), rest))
            async with self._changed:
                self._changed.notify_all()

    def tail(self, lines: int) -> bytes:
        return b"".join(line for _, line in self.lines[-lines:])

    async def serve(self, request: web.Request) -> web.StreamResponse:
        query = request.query
        since = 0.0
        if "sinceTime" in query:
            since = datetime.datetime.fromisoformat(query["sinceTime"]).timestamp()
        elif "sinceSeconds" in query:
            since = time.time() - int(query["sinceSeconds"])
        position = max(0, len(self.lines) - int(query["tailLines"])) if "tailLines" in query else 0
        budget = int(query["limitBytes"]) if "limitBytes" in query else math.inf
        render = _with_timestamp if query.get("timestamps") == "true" else lambda _, line: line

        response = web.StreamResponse(headers={"Content-Type": "text/plain"})
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            while True:
                lines, position, last = self.lines[position:], len(self.lines), self._closed
                data = b"".join(render(moment, line) for moment, line in lines if moment >= since)
                await response.write(data[: min(len(data), budget)])
                budget -= len(data)
                if last or budget <= 0 or query.get("follow") != "true":
                    break
                async with self._changed:
                    await self._changed.wait_for(lambda seen=position: self._closed or len(self.lines) > seen)
        return response


def _with_timestamp(moment: float, line: bytes) -> bytes:
    # The kubelet always writes nine digits.
    return f"{datetime.datetime.fromtimestamp(moment, datetime.UTC):%Y-%m-%dT%H:%M:%S.%f}000Z ".encode() + line
