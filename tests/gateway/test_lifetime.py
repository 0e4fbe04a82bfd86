"""Leaving, queueing, heartbeats and draining, seen from the upstream's side."""

import asyncio
import json
import os
import signal

import aiohttp
import openai
import pytest

from asyncstop.backends import Limits, OpenAICompatible
from asyncstop.gateway import Gateway
from asyncstop.strategies import Rules
from asyncstop.testing import LoopbackServer, Reply
from tests.gateway.support import QUESTION, SEED, WEATHER, in_launch_order, serve, stack

BODY = {"model": "any", "messages": QUESTION}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("after_heartbeat", [False, True])
async def test_a_client_that_leaves_closes_all_its_streams(streamed, after_heartbeat, caplog):
    """They close though the upstream is silent, and their tokens are still counted."""
    replies = in_launch_order("Answer: 42", Reply("Let me think", hold=True))
    rules = Rules(schedule="eager", max_traces=9)
    async with stack(replies, rules=rules, heartbeat=0.01 if after_heartbeat else 60) as s:
        url, body = f"{s.gateway.url}/chat/completions", BODY | {"stream": streamed, "seed": SEED}
        sending = asyncio.ensure_future(s.http.post(url, json=body))
        await s.upstream.until(lambda: sum(got.tokens for got in s.upstream.requests) == 26)
        if after_heartbeat:
            (await sending).close()
        sending.cancel()
        await s.upstream.idle()
        metrics = await s.metrics()
    assert [got.abandoned for got in s.upstream.requests] == [False] + [True] * 8
    assert metrics["asyncstop_requests_total", "/v1/chat/completions", "499"] == 1
    assert metrics["asyncstop_traces_total", "cancelled"] == 8
    assert metrics["asyncstop_tokens_total", "output"] >= 2
    assert metrics["asyncstop_streams_open",] == metrics["asyncstop_requests_in_progress",] == 0
    assert not caplog.records


async def test_streams_queue_and_requests_past_the_limit_get_a_429():
    """Health still answers, and a freed place is used again."""
    release = asyncio.Event()
    async with stack(Reply("Answer: 42", hold=release), max_requests=2, max_streams=1) as s:
        admitted = asyncio.gather(s.chat(), s.chat())
        while (await s.metrics())["asyncstop_streams_waiting",] < 1:
            pass
        refused = await s.chat(stream=True)
        assert (refused.status, refused.error["code"]) == (429, "gateway_busy")
        assert "Retry-After" in refused.headers
        assert (await s.send("GET", "/health")).json == {"status": "ok"}
        assert s.upstream.open == 1
        release.set()
        assert [answer.status for answer in [*await admitted, await s.chat()]] == [200] * 3
        metrics = await s.metrics()
    assert metrics["asyncstop_replies_total", "voted"] == 3
    assert metrics["asyncstop_reply_seconds_count",] == 3


@pytest.mark.parametrize("of_the_backend", [False, True])
async def test_a_small_vote_takes_turns_with_an_older_large_one(of_the_backend):
    """It makes no difference whose limits they queue under."""
    release, limits = asyncio.Event(), Limits(concurrency=1)
    options = {"limits": limits} if of_the_backend else {"max_streams": 1}

    async def send(traces):
        policy = {"stop": "none", "schedule": "eager", "max_traces": traces}
        return await s.chat(
            max_tokens=traces, tools=[WEATHER], tool_choice="required", asyncstop=policy
        )

    async def until_waiting(traces):
        while limits.waiting + (await s.metrics())["asyncstop_streams_waiting",] < traces:
            pass

    async with stack(Reply(tool_calls=[("weather", {})], hold=release), **options) as s:
        large = asyncio.ensure_future(send(10))
        await until_waiting(9)
        small = asyncio.ensure_future(send(3))
        await until_waiting(12)
        release.set()
        await asyncio.gather(large, small)
    order = [got.body["max_tokens"] for got in s.upstream.requests]
    assert order == [10] + [10, 3] * 3 + [10] * 6


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("fails", [False, True])
async def test_a_long_vote_has_heartbeats_that_clients_skip(streamed, fails):
    """The reply after them is read as usual, and a failure after them still raises."""
    release = asyncio.Event()
    reply = Reply("Answer: 42", hold=release, fault="break" if fails else None)
    async with stack(reply, heartbeat=0.01) as s, s.openai() as client:
        create = client.chat.completions.with_streaming_response.create
        async with create(**BODY, stream=streamed) as response:  # The headers come while held.
            release.set()

            async def read():
                parsed = await response.parse()
                if streamed:
                    return "".join([c.choices[0].delta.content or "" async for c in parsed])
                return parsed.choices[0].message.content

            if not fails:
                assert await read() == "Answer: 42"
            else:
                with pytest.raises(Exception, match="upstream" if streamed else "incomplete"):
                    await read()


async def test_heartbeats_keep_coming():
    """One is not enough for a vote that takes many times a proxy's idle limit."""
    async with (
        stack(Reply(hold=True), heartbeat=0.01) as s,
        s.http.post(f"{s.gateway.url}/chat/completions", json=BODY | {"stream": True}) as response,
    ):
        assert await response.content.readexactly(30) == b": voting\n\n" * 3


async def test_a_drain_that_runs_out_says_so():
    """The client gets a 503 that it may retry elsewhere, and the upstream's stream closes."""
    async with (
        LoopbackServer(Reply(hold=True)) as upstream,
        OpenAICompatible(upstream.url, model="m") as llm,
        Gateway(llm.chat, name="m", drain=0.01) as gateway,
    ):
        client = openai.AsyncOpenAI(base_url=gateway.url, api_key="unused", max_retries=0)
        asking = asyncio.create_task(client.chat.completions.create(**BODY))
        await upstream.until(lambda: upstream.open)
    async with client:
        with pytest.raises(openai.InternalServerError) as raised:
            await asking
    assert (raised.value.status_code, raised.value.code) == (503, "shutting_down")
    assert upstream.requests[0].abandoned


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
@pytest.mark.parametrize("impatient", [False, True])
async def test_sigterm_drains(impatient):
    """The command stops listening and finishes its vote, unless a second signal comes."""
    release = asyncio.Event()
    async with (
        LoopbackServer(Reply("Answer: 42", hold=release)) as upstream,
        serve("--base-url", upstream.url, "--model", "m") as (process, url),
        aiohttp.ClientSession() as http,
    ):
        assert url.startswith("http://127.0.0.1:")
        sending = asyncio.ensure_future(http.post(f"{url}/chat/completions", json=BODY))
        await upstream.until(lambda: upstream.open)
        process.send_signal(signal.SIGTERM)
        assert b"Finishing" in await process.stderr.readline()
        with pytest.raises(aiohttp.ClientConnectionError):  # noqa: PT012
            while True:  # The notice comes just before the socket closes.
                (await http.get(f"{url}/models")).close()
        if impatient:
            process.send_signal(signal.SIGINT)
        else:
            release.set()
        async with await sending as response:
            body = json.loads(await response.read())
        assert (await process.stderr.read(), await process.wait()) == (b"", 0)
    if impatient:
        assert (response.status, body["error"]["code"]) == (503, "shutting_down")
    else:
        assert body["asyncstop"]["decided"]


async def test_malformed_http_does_not_log_a_clients_key(caplog):
    """A key saved with a Windows line ending makes a bad header, which aiohttp would quote."""
    async with stack() as s:
        port = int(s.gateway.url.split(":")[2].removesuffix("/v1"))
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"GET / HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer hush\r\r\n\r\n")
        assert b" 400 " in await reader.readline()
        writer.close()
        await writer.wait_closed()
    assert "hush" not in caplog.text
