"""``asyncstop serve`` on loopback: its latency, CPU and memory, and 200 clients at once.

The gateway is its own process, whose CPU time and memory are read from /proc (Linux only). With
``--against FOLDER``, the gateway in another checkout is measured in turn with this one.
"""

import argparse
import asyncio
import io
import json
import math
import random
import resource
import statistics
import sys
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import aiohttp

from asyncstop import Chunk
from asyncstop.backends import OpenAICompatible
from asyncstop.testing import LoopbackServer, Reply
from asyncstop.turns import Turn
from tests.gateway.support import serve

REPLIES = {
    "talk": "Hello! How can I help?",
    "vote": "Six sevens. Answer: 42",
    "slow": Reply("word " * 10, delay=0.005),
    "one token": Reply(["Answer: 42"]),
}
# The rule is named so that every checkout reads the same four traces.
VOTE = {"schedule": "frugal", "stop": "adaptive"}
PRUNED = VOTE | {"prune": "deepconf:threshold=0"}
# What is measured; the prompt and the request's other fields; clients at once; rounds.
COSTS = {
    "trace": [("trace", "one token", {"asyncstop": VOTE}, 20, 60)],
    "token": [
        ("token", "long", {"asyncstop": VOTE}, 20, 1),
        ("token with 20 logprobs", "long", {"asyncstop": PRUNED}, 20, 1),
        ("token, among 4 votes", "long", {"asyncstop": VOTE}, 4, 1),
        ("token passed on live", "long", {"temperature": 0, "stream": True}, 20, 1),
    ],
}
JSON = {"Content-Type": "application/json"}


def reply_to(got):
    if (prompt := got.messages[0]["content"]) == "long":
        return Reply([f"word{got.index} "] * 400 + ["Answer: 42"], delay=0.02)
    return REPLIES[prompt]


def request(content, **fields):
    return {"model": "m", "messages": [{"role": "user", "content": content}]} | fields


async def post(http, url, body):
    async with http.post(f"{url}/chat/completions", json=body, raise_for_status=True) as response:
        await response.read()


async def first_token(http, url, path):
    """Give the time at which the first word of a reply with no vote arrives."""
    body = request("slow", temperature=0, stream=True, max_tokens=99)
    if path == "responses":
        body["input"] = body.pop("messages")
    async with http.post(f"{url}/{path}", json=body, raise_for_status=True) as response:
        await response.content.readuntil(b"word")
        arrived = time.perf_counter()
        await response.read()
    return arrived


@asynccontextmanager
async def gateway(upstream_url, checkout=None, flags=()):
    """Gives a client's session, the gateway's URL, and its process's folder in /proc."""
    flags = ["--base-url", upstream_url, "--model", "m", *flags]
    async with (
        serve(*flags, checkout=checkout) as (process, url),
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http,
    ):
        yield http, url, Path(f"/proc/{process.pid}")


def cpu_seconds(process):
    return int((process / "schedstat").read_text().split()[0]) / 1e9


def megabytes(process, kind="VmRSS"):
    return int((process / "status").read_text().partition(f"{kind}:")[2].split()[0]) / 1000


async def upstream():
    """The upstream for `latency`, in a process of its own so that no side shares its core."""
    async with LoopbackServer(reply_to) as server:
        print(server.url, flush=True)
        while True:
            await asyncio.sleep(1)
            server.requests.clear()


async def latency(checkouts, rounds=200):
    """Lone requests to an upstream that answers at once, with and without the gateway in turn."""
    command = [sys.executable, "-m", __spec__.name, "upstream"]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        direct = (await process.stdout.readline()).decode().strip()
        async with AsyncExitStack() as stack:
            gateways = [await stack.enter_async_context(gateway(direct, c)) for c in checkouts]
            llm = await stack.enter_async_context(OpenAICompatible(direct, model="m"))
            own = gateways[0][0]
            ways = {
                "small talk, direct": partial(post, own, direct, request("talk")),
                "a vote, in the library": lambda: Turn(llm.chat("vote")).run(),
                "first token, direct": partial(first_token, own, direct, "chat/completions"),
            }
            for checkout, (http, url, _) in zip(checkouts, gateways, strict=True):
                which = "other" if checkout else "gateway"
                ways[f"small talk, {which}"] = partial(post, http, url, request("talk"))
                ways[f"a vote, {which}"] = partial(post, http, url, request("vote"))
                for path in ("chat/completions", "responses", "messages"):
                    ways[f"first token, {path}, {which}"] = partial(first_token, http, url, path)
            times = defaultdict(list)
            for _ in range(rounds):
                for name, way in ways.items():
                    await asyncio.sleep(0.005)  # Lets the last one's sockets close.
                    began = time.perf_counter()
                    outcome = await way()
                    ended = outcome if isinstance(outcome, float) else time.perf_counter()
                    times[name].append(1000 * (ended - began))
    finally:
        process.kill()
        await process.wait()
    for name, each in times.items():
        cuts = statistics.quantiles(each, n=100)
        print(f"{name:36} median {cuts[49]:.2f} ms, 99th percentile {cuts[98]:.2f} ms")


async def cost(checkouts, cases):
    """The gateway's CPU time for each token of these cases, with the checkouts taking turns."""
    async with LoopbackServer(reply_to) as server, AsyncExitStack() as stack:
        gateways = [await stack.enter_async_context(gateway(server.url, c)) for c in checkouts]
        for name, prompt, fields, clients, rounds in cases:
            seconds, tokens = Counter(), Counter()
            for http, url, _ in gateways:  # The first request loads modules.
                await post(http, url, request("one token", **fields))
            for _ in range(rounds):
                for place, (http, url, process) in enumerate(gateways):
                    server.requests.clear()
                    body = request(prompt, **fields)
                    seconds[place] -= cpu_seconds(process)
                    await asyncio.gather(*(post(http, url, body) for _ in range(clients)))
                    seconds[place] += cpu_seconds(process)
                    tokens[place] += sum(got.tokens for got in server.requests)
            each = " against ".join(f"{1e6 * seconds[at] / tokens[at]:.0f}" for at in tokens)
            print(f"CPU for each {name}: {each} µs")


async def memory(checkout, clients):
    """The gateway's peak memory when `clients` each send a 15 MB prompt at once, and get a vote."""
    body = json.dumps(request("word " * 3_000_000)).encode()

    def reply(got):
        got.body["messages"] = [{"role": "user", "content": "long"}]  # Spares the upstream's own.
        return Reply("Answer: 42", delay=0.1)

    async def send():
        with suppress(aiohttp.ClientConnectionError):
            data = io.BytesIO(body)
            async with http.post(f"{url}/chat/completions", data=data, headers=JSON) as response:
                await response.read()
                return response.status

    async with LoopbackServer(reply) as server, gateway(server.url, checkout) as running:
        http, url, process = running
        idle = megabytes(process)
        statuses = Counter(await asyncio.gather(*(send() for _ in range(clients))))
        peak = megabytes(process, "VmHWM")
    print(f"{clients} of 15 MB: {idle:.0f} MB idle, {peak:.0f} at the peak; {dict(statuses)}")


async def crowd(checkout, seconds, clients=200):
    """Clients ask again and again, half of them streaming. Every third leaves in mid-request."""
    dice = random.Random(0)
    closed, left, done, sizes = {}, {}, Counter(), []

    def model(messages, **settings):
        name = messages[0]["content"]

        async def source(trace):
            try:
                for _ in range(20):
                    await asyncio.sleep(0.1)
                    yield Chunk("word ")
                if name.startswith("leaver") and trace.index:
                    await asyncio.sleep(math.inf)  # A stream that was leaked would stay open.
                yield Chunk("Answer: 42")
            finally:
                closed[name] = time.monotonic()

        return source

    async def client(number):
        await asyncio.sleep(dice.uniform(0, 4))
        leaves = number % 3 == 0
        while time.monotonic() < end:
            name = f"{'leaver' if leaves else 'stayer'} {number} {time.monotonic()}"
            with suppress(TimeoutError):
                async with asyncio.timeout(dice.uniform(0.2, 5) if leaves else None):
                    await post(http, url, request(name, stream=bool(number % 2)))
            left[name] = time.monotonic()
            done["left early" if leaves else "answered"] += 1

    async with LoopbackServer(model=model) as server, gateway(server.url, checkout) as running:
        http, url, process = running
        idle = megabytes(process)
        end = time.monotonic() + seconds
        async with asyncio.TaskGroup() as tasks:
            for number in range(clients):
                tasks.create_task(client(number))
            while time.monotonic() < end:
                await asyncio.sleep(10)
                sizes.append(megabytes(process))
        await asyncio.sleep(1)
        still_open = server.open
    lags = [1000 * (closed[n] - left[n]) for n in closed if n.startswith("leaver")]
    print(f"{clients} clients for {seconds} s: {dict(done)}")
    print(f"upstream streams: {len(server.requests)}, at most {server.most_open} at once")
    print(f"open a second after the last client: {still_open}")
    print(
        "from a client leaving to its last stream closing: "
        f"median {statistics.median(lags):.1f} ms, most {max(lags):.0f} ms"
    )
    print(f"MB idle: {idle:.0f}; every 10 s: {', '.join(f'{size:.1f}' for size in sizes)}")
    assert not still_open


async def main(parts, seconds, against):
    checkouts = [None, against] if against else [None]
    for part in parts:
        if part == "memory":
            for checkout in checkouts:
                await memory(checkout, 1)
            await memory(None, 256)
        elif part in COSTS:
            await cost(checkouts, COSTS[part])
        elif part == "crowd":
            for checkout in checkouts:
                await crowd(checkout, seconds)
        else:
            await (latency(checkouts) if part == "latency" else upstream())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["latency", *COSTS, "memory", "crowd"])
    parser.add_argument("--seconds", type=int, default=60, help="How long the crowd stays.")
    parser.add_argument("--against", metavar="FOLDER", help="Another checkout to compare with.")
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    asyncio.run(main(**vars(parser.parse_args())))
