"""Many clients on one server, of whom some leave in mid-stream and some send nonsense."""

import asyncio
import json
import random
from collections import Counter

import aiohttp
import requests
from prometheus_client.parser import text_string_to_metric_families

MALFORMED = [
    b"",
    b"{",
    b"[]",
    b"\xff\xfe",
    b"[" * 5000,
    b'{"prompt": 3}',
    b'{"prompt": []}',
    b'{"prompt": [[]]}',
    b'{"prompt": [99999]}',
    b'{"prompt": [-1]}',
    b'{"prompt": "\\ud800"}',
    b'{"prompt": "a", "temperature": NaN}',
    b'{"prompt": "a", "max_tokens": 99999999999}',
    b'{"prompt": "a", "stop": [""]}',
    b'{"prompt": "a", "model": "other"}',
    b'{"prompt": "a", "logprobs": 500}',
    b'{"messages": []}',
    b'{"messages": [{"role": "user"}]}',
    b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}',
]


def metrics(url, key):
    text = requests.get(f"{url}/metrics", headers={"Authorization": f"Bearer {key}"}).text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}


async def soak(url, key, count, clients, seed=0):
    """How the requests ended. `wrong` ones have another text than the same request had on the idle server."""
    draws, outcomes = random.Random(seed), Counter()
    bodies = [
        {
            "prompt": "".join(draws.choices("User: Who? Bye\n", k=draws.randint(1, 90))),
            "max_tokens": draws.randint(4, 16),
            "seed": n,
            "temperature": n % 3,
        }
        for n in range(100)
    ]
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(url, headers={"Authorization": f"Bearer {key}"}, connector=connector) as session:

        async def text_of(body, stream=False, most_chunks=None):
            async with session.post("/v1/completions", json=body | {"stream": stream}) as response:
                if response.status != 200:
                    return response.status
                if not stream:
                    return (await response.json())["choices"][0]["text"]
                pieces = []
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        pieces.append(json.loads(line[6:])["choices"][0]["text"])
                    if len(pieces) == most_chunks:
                        response.close()
                        break
                return "".join(pieces)

        async def one():
            chance, index = draws.random(), draws.randrange(len(bodies))
            if chance < 0.1:
                route = draws.choice(["/v1/completions", "/v1/chat/completions"])
                async with session.post(route, data=draws.choice(MALFORMED)) as response:
                    return "refused" if response.status in (400, 404) and "error" in await response.json() else "wrong"
            if chance < 0.25:
                text = await text_of(bodies[index] | {"max_tokens": 100}, True, most_chunks=2)
                return "left" if isinstance(text, str) and expected[index].startswith(text) else "wrong"
            return "right" if await text_of(bodies[index], stream=chance < 0.7) == expected[index] else "wrong"

        async def client(turns):
            for _ in turns:
                outcomes[await one()] += 1

        expected, turns = [await text_of(body) for body in bodies], iter(range(count))
        assert len(set(expected)) > 50
        await asyncio.gather(*(client(turns) for _ in range(clients)))
    return outcomes
