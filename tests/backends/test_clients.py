"""Users' own clients and functions, with the real SDKs on loopback."""

import asyncio
import gc
import os
import traceback
from contextlib import asynccontextmanager

import anyio
import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from asyncstop.backends import (
    AnthropicClient,
    LiteLLM,
    OpenAIClient,
    OpenAICompatible,
    as_source,
)
from asyncstop.errors import LogprobsError, SetupError, TraceError
from asyncstop.sources import TraceRequest
from asyncstop.testing import LoopbackServer, Reply
from tests.backends.support import read, rows, sse, text
from tests.servers import free_port

KEY = "sk-secret-0123456789"
HELLO = [{"role": "user", "content": "Hi"}]


@asynccontextmanager
async def connect(kind, url):
    """A source of the given kind that reads from `url`."""
    if kind == "aiohttp":
        yield OpenAICompatible(url, model="m", api_key=KEY).chat("Hi")
    elif kind == "litellm":
        os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # Or importing it downloads one.
        litellm = pytest.importorskip("litellm")
        async with openai.AsyncOpenAI(base_url=url, api_key=KEY) as client:
            yield LiteLLM("openai/m", api_base=url, api_key=KEY, client=client).chat("Hi")
        await litellm.litellm_core_utils.logging_worker.GLOBAL_LOGGING_WORKER.stop()
    elif kind == "azure":
        root = url.removesuffix("/v1")
        client = openai.AsyncAzureOpenAI(azure_endpoint=root, api_key=KEY, api_version="1")
        async with OpenAIClient(client, model="m") as llm:
            yield llm.chat("Hi")
    else:
        async with openai.AsyncOpenAI(base_url=url, api_key=KEY, max_retries=0) as client:

            def create(request):
                k = request.top_logprobs
                return client.chat.completions.create(
                    model="m", messages=HELLO, stream=True, logprobs=k > 0, top_logprobs=k
                )

            wrapped = OpenAIClient(client, model="m").chat("Hi")
            yield wrapped if kind == "openai" else as_source(create, retries=1)


# LiteLLM's own models make pydantic warn.
LITELLM = pytest.param("litellm", marks=pytest.mark.filterwarnings("ignore::UserWarning"))
every_kind = pytest.mark.parametrize("kind", ["aiohttp", "openai", "azure", LITELLM, "function"])


@every_kind
async def test_stream(kind):
    """Text, reasoning and logprobs come through each client, after a retry."""
    replies = [
        Reply(status=429, headers={"retry-after-ms": "1"}),
        Reply("a\u2028 b", reasoning="hm"),
    ]
    async with LoopbackServer(replies, api_key=KEY) as server, connect(kind, server.url) as source:
        chunks = await read(source, top_logprobs=2)
    assert (text(chunks), "".join(chunk.reasoning for chunk in chunks)) == ("a\u2028 b", "hm")
    assert rows(chunks) == [[-5, -15]] * 3
    assert chunks[-1].finish_reason == "stop"
    assert len(server.requests) == 2


@every_kind
@pytest.mark.parametrize("how", ["aclose", "cancel", "scope", "before headers"])
async def test_closing(kind, how):
    """However a trace is stopped, the server sees its connection close."""
    reply = Reply(fault="silence") if how == "before headers" else Reply("a", hold=True)
    async with LoopbackServer(reply) as server, connect(kind, server.url) as source:
        stream = source(TraceRequest(0, 0))
        if how == "aclose":
            await anext(stream)
            await stream.aclose()
        elif how == "scope":
            with anyio.CancelScope() as scope:
                async for _ in stream:
                    scope.cancel()
        else:
            task = asyncio.create_task(read(source))
            await server.until(lambda: server.open and (reply.fault or server.requests[0].tokens))
            task.cancel()
            await asyncio.wait([task])
        await server.idle()
        assert [request.abandoned for request in server.requests] == [True]


@every_kind
@pytest.mark.parametrize("fault", ["break", "unfinished", "error"])
async def test_a_broken_stream_fails(kind, fault):
    """No client passes off half a reply as a whole one."""
    async with (
        LoopbackServer(Reply("a b", fault=fault)) as server,
        connect(kind, server.url) as source,
    ):
        # A user's function raises what its SDK does, which differs between versions.
        with pytest.raises(Exception if kind == "function" else TraceError):
            await read(source)


@every_kind
async def test_a_wrong_key(kind):
    """A 401 ends the run, without the key that the server echoed."""
    reply = Reply(f"Bad key {KEY}", status=401)
    async with LoopbackServer(reply) as server, connect(kind, server.url) as source:
        with pytest.raises(SetupError, match="Bad key") as raised:
            await read(source)
    assert raised.value.status == 401
    assert KEY not in "".join(traceback.format_exception(raised.value)) + str(source.info.identity)


@pytest.mark.parametrize("kind", ["openai", LITELLM])
async def test_a_wrong_address(kind):
    """A closed port is a fault of the setup."""
    async with connect(kind, f"http://127.0.0.1:{free_port()}/v1") as source:
        with pytest.raises(SetupError, match="Cannot reach"):
            await read(source)


async def test_the_sdk_follows_no_redirect():
    """The SDK's own default would send the request on."""
    async with LoopbackServer() as other:
        moved = Reply(status=307, headers={"Location": f"{other.url}/chat/completions"})
        async with LoopbackServer(moved) as server, connect("azure", server.url) as source:
            with pytest.raises(SetupError, match="307"):
                await read(source)
    assert not other.requests


async def test_openai_client_on_trio():
    """The SDK's transport runs on trio, and closes there with nothing left for the collector."""

    async def on_trio(url):
        async with connect("openai", url) as source:
            first = await read(source)
            stream = source(TraceRequest(0, 0))
            await anext(stream)
            await stream.aclose()
            gc.collect()
            return text(first)

    async with LoopbackServer(["ok", Reply("a", hold=True)]) as server:
        assert await asyncio.to_thread(anyio.run, on_trio, server.url, backend="trio") == "ok"
        await server.idle()


@asynccontextmanager
async def anthropic_server(*blocks, stop_reason):
    """The real SDK against Anthropic's events. With no stop reason, the stream is held open."""
    anthropic = pytest.importorskip("anthropic")
    usage = {"input_tokens": 3, "cache_read_input_tokens": 4, "output_tokens": 1}
    events = [{"type": "message_start", "message": {"usage": usage}}, {"type": "ping"}]
    for index, (block, part) in enumerate(blocks):
        events += [
            {"type": "content_block_start", "index": index, "content_block": block},
            {"type": "content_block_delta", "index": index, "delta": part},
            {"type": "content_block_stop", "index": index},
        ]
    if stop_reason:
        last = {"delta": {"stop_reason": stop_reason}, "usage": {"output_tokens": 9}}
        events += [{"type": "message_delta"} | last, {"type": "message_stop"}]
    bodies, left = [], asyncio.Event()

    async def messages(request):
        bodies.append(await request.json())
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"".join(b"event: %b\n" % e["type"].encode() + sse(e) for e in events))
        try:
            await asyncio.sleep(0 if stop_reason else 60)
        finally:
            left.set()
        return response

    app = web.Application()
    app.router.add_post("/v1/messages", messages)
    async with Server(app) as server:
        client = anthropic.AsyncAnthropic(base_url=str(server.make_url("")), api_key=KEY)
        async with AnthropicClient(client, model="m") as llm:
            yield llm, bodies, left


THOUGHT = ({"type": "thinking", "thinking": ""}, {"type": "thinking_delta", "thinking": "hm"})
WORDS = ({"type": "text", "text": ""}, {"type": "text_delta", "text": "Yes"})
CALL = (
    {"type": "tool_use", "id": "t1", "name": "f", "input": {}},
    {"type": "input_json_delta", "partial_json": '{"a": 1}'},
)


@pytest.mark.parametrize(
    ("blocks", "stop_reason", "expected"),
    [
        ([THOUGHT, WORDS], "end_turn", ("Yes", "stop")),
        ([WORDS], "model_context_window_exceeded", ("Yes", "length")),
        ([WORDS], "pause_turn", ("Yes", "error")),
        ([WORDS, CALL], "tool_use", ('[{"arguments":{"a":1},"name":"f"}]', "tool_calls")),
    ],
)
async def test_anthropic(blocks, stop_reason, expected):
    """Anthropic's events give text, tool calls, usage and a finish reason, but no logprobs."""
    async with anthropic_server(*blocks, stop_reason=stop_reason) as (llm, bodies, _):
        system = {"role": "system", "content": "Be brief"}
        source = llm.chat([system, *HELLO], max_tokens=9, tools=[{}])
        chunks = await read(source)
        with pytest.raises(LogprobsError, match="not prune"):
            await read(source, top_logprobs=20)
    assert (text(chunks), chunks[-1].finish_reason) == expected
    assert (chunks[-1].prompt_tokens, chunks[-1].output_tokens) == (7, 9)
    assert (bodies[0]["system"], bodies[0]["messages"]) == (
        [{"type": "text", "text": "Be brief"}],
        HELLO,
    )
    assert "seed" not in bodies[0]


async def test_anthropic_closes():
    """Cancelling a trace closes Anthropic's stream."""
    async with anthropic_server(WORDS, stop_reason=None) as (llm, _, left):
        with anyio.CancelScope() as scope:
            async for _ in llm.chat("Hi", max_tokens=9)(TraceRequest(0, 0)):
                scope.cancel()
        await asyncio.wait_for(left.wait(), 10)


async def test_functions():
    """A coroutine, a generator or a block may be a source, with or without the request."""
    closed = []

    async def plain():
        return "a"

    async def generator(request):
        try:
            yield str(request.index)
            yield "never read"
        finally:
            closed.append("generator")

    @asynccontextmanager
    async def block(request):
        try:
            yield generator(request)
        finally:
            closed.append("block")

    assert await read(as_source(plain)) == ["a"]
    stream = as_source(block)(TraceRequest(7, 0))
    assert await anext(stream) == "7"
    await stream.aclose()
    assert closed == ["generator", "block"]


async def test_a_function_may_return_a_whole_completion():
    """A reply that was not streamed goes through the same decoder."""
    async with (
        LoopbackServer() as server,
        openai.AsyncOpenAI(base_url=server.url, api_key=KEY) as c,
    ):
        chunks = await read(as_source(lambda: c.chat.completions.create(model="m", messages=HELLO)))
    assert (text(chunks), chunks[-1].output_tokens) == ("Answer: 42", 2)


async def test_wrong_things_to_wrap():
    """A blocking client, a misplaced setting, a non-function and a wrong reply are named."""
    with openai.OpenAI(api_key=KEY) as client, pytest.raises(TypeError, match="not OpenAI"):
        OpenAIClient(client, model="m")
    with pytest.raises(ValueError, match="temperature"):
        LiteLLM("openai/m", temperature=0)
    with pytest.raises(TypeError, match="'text'"):
        as_source("text")
    with pytest.raises(SetupError, match="not int"):
        await read(as_source(lambda: 42))
