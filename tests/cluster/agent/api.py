"""The API server as plain JSON, which is the form that field paths and patches take anyway."""

import asyncio
import datetime
import json
import logging
import ssl
from collections.abc import AsyncIterator

import aiohttp

from tests.cluster.agent.settings import Settings

log = logging.getLogger(__name__)


def now(timespec: str = "seconds") -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec=timespec).replace("+00:00", "Z")


class Api:
    def __init__(self, settings: Settings) -> None:
        self._session = aiohttp.ClientSession(
            settings.api_url,
            headers={"Authorization": f"Bearer {settings.token}"},
            connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=settings.certificate)),
            timeout=aiohttp.ClientTimeout(total=None),
            read_bufsize=2**22,  # a watch sends a whole object as one line
        )

    async def request(self, method: str, path: str, body: dict | None = None, **params: str) -> dict | None:
        """The answer, or None if the object is not there or was replaced. Waits for a server that is away."""
        patch_type = "apply-patch+yaml" if "fieldManager" in params else "strategic-merge-patch+json"
        headers = {"Content-Type": f"application/{patch_type if method == 'PATCH' else 'json'}"}
        while True:
            try:
                async with self._session.request(method, path, json=body, params=params, headers=headers) as response:
                    if response.ok:
                        return await response.json()
                    if response.status != 404:
                        log.warning("%s %s: %s", method, path, await response.text())
                    if response.status < 500 and response.status != 429:
                        return None
            except aiohttp.ClientError as error:
                log.warning("%s %s: %r", method, path, error)
            await asyncio.sleep(1)

    async def watch(self, path: str, **params: str) -> AsyncIterator[tuple[str, dict | None]]:
        """Yields each object's uid with its newest state, and with None once it is gone."""
        known: set[str] = set()
        while True:
            if listing := await self.request("GET", path, **params):
                current = {item["metadata"]["uid"]: item for item in listing["items"]}
                for change in (dict.fromkeys(known) | current).items():
                    yield change
                known = set(current)
                async for event in self._events(path, listing["metadata"]["resourceVersion"], params):
                    uid = event["object"]["metadata"]["uid"]
                    if event["type"] == "DELETED":
                        known.discard(uid)
                        yield uid, None
                    else:
                        known.add(uid)
                        yield uid, event["object"]
            await asyncio.sleep(1)

    async def _events(self, path: str, version: str, params: dict[str, str]) -> AsyncIterator[dict]:
        try:
            async with self._session.get(path, params={"watch": "1", "resourceVersion": version, **params}) as response:
                response.raise_for_status()
                async for line in response.content:
                    if (event := json.loads(line))["type"] == "ERROR":
                        return
                    yield event
        except aiohttp.ClientError as error:
            log.warning("watching %s: %r", path, error)
