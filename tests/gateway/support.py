"""A gateway in front of a loopback upstream, and clients for it."""

import asyncio
import io
import json
import os
import sys
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
import pytest
from openai import AsyncOpenAI
from prometheus_client.parser import text_string_to_metric_families

from asyncstop.backends import OpenAICompatible
from asyncstop.gateway import Gateway
from asyncstop.sources import trace_seed
from asyncstop.testing import LoopbackServer

UPSTREAM_KEY = "upstream-secret-0123456789"
QUESTION = [{"role": "user", "content": "What is 6 * 7?"}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}
SEED = 7
UPSTREAM_APIS = ("chat", "responses", "messages")


def in_launch_order(*replies):
    """Replies for a request that sends `SEED`, by launch index, with the last repeated."""
    return lambda got: replies[min(got.body["seed"] - trace_seed(SEED, 0), len(replies) - 1)]


def samples(text):
    """Prometheus metrics as a dict from ``(name, *label values)``, with labels in name order."""
    return {
        (sample.name, *(sample.labels[name] for name in sorted(sample.labels))): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


@dataclass
class Answer:
    status: int
    headers: dict
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def error(self):
        """The error, which must have OpenAI's shape."""
        assert self.headers["Content-Type"].startswith("application/json")
        assert list(self.json) == ["error"]
        assert set(self.json["error"]) == {"message", "type", "param", "code"}
        return self.json["error"]


@dataclass
class Stack:
    upstream: LoopbackServer
    gateway: Gateway
    http: aiohttp.ClientSession

    async def send(self, method, path, **options):
        url = self.gateway.url.removesuffix("/v1") + path
        async with self.http.request(method, url, **options) as response:
            return Answer(response.status, response.headers, await response.text())

    async def chat(self, headers=None, **fields):
        body = io.BytesIO(json.dumps({"model": "any", "messages": QUESTION} | fields).encode())
        headers = {"Content-Type": "application/json"} | (headers or {})
        return await self.send("POST", "/v1/chat/completions", data=body, headers=headers)

    async def metrics(self):
        return samples((await self.send("GET", "/metrics")).text)

    def openai(self, api_key="unused"):
        return openai_client(self.gateway.url, api_key)

    def anthropic(self, api_key="unused"):
        return anthropic_client(self.gateway.url, api_key)


def openai_client(url, api_key="unused"):
    """The official client, checking every response against its own types."""
    strict = {"max_retries": 0, "_strict_response_validation": True}
    return AsyncOpenAI(base_url=url, api_key=api_key, **strict)


def anthropic_client(url, api_key="unused"):
    """Likewise."""
    strict = {"max_retries": 0, "_strict_response_validation": True}
    anthropic = pytest.importorskip("anthropic")
    return anthropic.AsyncAnthropic(base_url=url.removesuffix("/v1"), api_key=api_key, **strict)


async def run_agent(client, agent, question, *, streamed):
    """Run an agent of OpenAI's Agents SDK on its defaults, except that it sends no traces."""
    import agents

    provider = agents.OpenAIProvider(openai_client=client)
    config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
    if not streamed:
        return await agents.Runner.run(agent, question, run_config=config)
    result = agents.Runner.run_streamed(agent, question, run_config=config)
    async for _ in result.stream_events():
        pass
    return result


@asynccontextmanager
async def stack(reply="Six sevens. Answer: 42", *, limits=None, api="chat", server=(), **options):
    """`api` is the format that the upstream is asked in, and `server` has its other options."""
    async with (
        LoopbackServer(
            reply, api_key=UPSTREAM_KEY, **{"model_name": "real", **dict(server)}
        ) as upstream,
        OpenAICompatible(
            upstream.url, model="real", api=api, api_key=UPSTREAM_KEY, retries=0, limits=limits
        ) as llm,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http,
        Gateway(llm.chat, name="real", embeddings=llm.embeddings, **options) as gateway,
    ):
        yield Stack(upstream, gateway, http)


@asynccontextmanager
async def serve(*flags, checkout=None):
    """The real command, and its URL. A benchmark may name another `checkout` to run it from."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-W", "ignore" if checkout else "error"),
        *("-m", "asyncstop", "serve", "--port", "0", *flags),
        stderr=asyncio.subprocess.PIPE,
        cwd=checkout,
        env=checkout and os.environ | {"PYTHONPATH": checkout},
    )
    try:
        while (line := await process.stderr.readline()).startswith(b"MOCK"):
            pass
        assert line.startswith(b"Serving"), line + await process.stderr.read()
        yield process, line.decode().split()[-1]
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()
