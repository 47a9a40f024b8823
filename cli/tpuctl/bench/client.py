"""One streamed request to an OpenAI-compatible server, with its times."""

import json
import time
from typing import Any

import aiohttp

from tpuctl.bench.figures import Response
from tpuctl.spec.errors import InputError, TpuctlError


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self.url = session, url.rstrip("/").removesuffix("/v1")

    async def models(self) -> list[dict[str, Any]]:
        try:
            async with self._session.get(f"{self.url}/v1/models") as response:
                if response.status in (401, 403):
                    fix = "For a URL, name the variable that holds it with --api-key-env."
                    raise InputError(f"{self.url} wants an API key, or another one.", fix)
                response.raise_for_status()
                return [model for model in (await response.json(content_type=None))["data"] if model["id"]]
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
            fix = "Check the URL, and that the server is ready. With --model, the list is not needed."
            raise TpuctlError(f"{self.url}/v1/models gives no list of models: {error}", fix) from None

    async def send(self, body: dict[str, Any], started: float) -> Response:
        """Times count from `started`, when the request was due, so that a slow server cannot hide its queue."""
        route = "chat/completions" if "messages" in body else "completions"
        result = Response(prompt=body.get("messages") or body["prompt"])
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        try:
            async with self._session.post(f"{self.url}/v1/{route}", json=body) as response:
                if response.status != 200:
                    result.error = f"{response.status}: {_message_in(await response.text(errors='replace'))}"
                else:
                    await _read_stream(response, result, started)
        except (aiohttp.ClientError, TimeoutError) as error:
            result.error = f"{type(error).__name__}: {error}"
        except (ValueError, LookupError, TypeError, AttributeError):
            result.error = "The stream is not in OpenAI's format."
        result.seconds = time.perf_counter() - started
        return result


async def _read_stream(response: aiohttp.ClientResponse, result: Response, started: float) -> None:
    pieces, usage = list[str](), dict[str, int]()
    async for line in response.content:
        if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
            continue
        chunk = json.loads(data)
        if chunk.get("error"):
            result.error = _message_in(data.decode())
            return
        usage = chunk.get("usage") or usage
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            text = choice.get("text") or delta.get("content") or ""
            result.finish_reason = choice.get("finish_reason") or result.finish_reason
            pieces.append(text)
            # A token may have no text yet, as half a character has not; but a chat's role alone is no token.
            if text or "role" not in delta or choice.get("finish_reason"):
                result.first_token_seconds = result.first_token_seconds or time.perf_counter() - started
    result.text, result.prompt_tokens = "".join(pieces), usage.get("prompt_tokens")
    result.tokens = usage.get("completion_tokens", sum(map(bool, pieces)))
    result.error = None if result.finish_reason else "The stream ended before the answer did."


def _message_in(text: str) -> str:
    try:
        return str(json.loads(text)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return text.strip()[:200]
