"""What a streaming client sees before the end: a live reply, or the progress of a vote."""

import asyncio
import json

import aiohttp
import pytest

from asyncstop import Chunk
from asyncstop.gateway import Gateway, _replier, _response
from asyncstop.strategies import Rules
from asyncstop.testing import Reply
from tests.gateway.support import (
    QUESTION,
    SEED,
    UPSTREAM_APIS,
    WEATHER,
    Stack,
    in_launch_order,
    stack,
)

CHAT = {"model": "any", "messages": QUESTION, "stream": True}
NO_VOTE = [{"temperature": 0}, {"asyncstop": False}, {"asyncstop": {"max_traces": 1}}]


async def chat_pieces(s, extra):
    async with s.openai() as client:
        async for chunk in await client.chat.completions.create(**CHAT, extra_body=extra):
            yield chunk.choices[0].delta.content, getattr(chunk, "asyncstop_progress", None)


async def responses_pieces(s, extra):
    async with s.openai() as client:
        ask = {"model": "any", "input": "?", "stream": True}
        async for event in await client.responses.create(**ask, extra_body=extra):
            yield getattr(event, "delta", None), getattr(event, "asyncstop_progress", None)


async def messages_pieces(s, extra):
    async with s.anthropic() as client:
        async for event in await client.messages.create(**CHAT, max_tokens=9, extra_body=extra):
            text = event.delta.text if event.type == "content_block_delta" else None
            yield text, getattr(event, "asyncstop_progress", None)


every_protocol = pytest.mark.parametrize("pieces", [chat_pieces, responses_pieces, messages_pieces])


@pytest.fixture
def _quick_progress(monkeypatch):
    monkeypatch.setattr(_replier, "PROGRESS_EVERY", 0.001)


async def text_that_comes_before(release, pieces):
    """All the text. The upstream's reply ends only once the client has seen some of it."""
    texts = []
    async with asyncio.timeout(20):
        async for text, _ in pieces:
            if text:
                texts.append(text)
                release.set()
    return "".join(texts)


@every_protocol
@pytest.mark.parametrize("fields", NO_VOTE)
async def test_a_reply_with_no_vote_is_live(pieces, fields):
    release = asyncio.Event()
    async with stack(Reply("So. Answer: 42", hold=release)) as s:
        assert await text_that_comes_before(release, pieces(s, fields)) == "So. Answer: 42"
    assert len(s.upstream.requests) == 1


@pytest.mark.parametrize("api", UPSTREAM_APIS)
@pytest.mark.parametrize("calls", [[], [("weather", {})]])
async def test_prose_is_live_though_a_call_may_follow_and_is_sent_once(api, calls):
    release = asyncio.Event()
    async with stack(Reply("Let me see.", tool_calls=calls, hold=release), api=api) as s:
        pieces = chat_pieces(s, {"temperature": 0, "tools": [WEATHER]})
        assert await text_that_comes_before(release, pieces) == "Let me see."


async def test_opting_out_keeps_the_clients_own_temperature():
    async with stack(temperature=0.7) as s:
        vote = (await s.chat(temperature=0, asyncstop=False)).json["asyncstop"]
    assert ([got.body["temperature"] for got in s.upstream.requests], vote["voted"]) == ([0], False)


@pytest.mark.parametrize(
    ("theirs", "status", "ours"),
    [("MAX_TOKENS", 200, "length"), ("recitation", 200, "content_filter"), ("odd", 502, None)],
)
async def test_a_sources_own_finish_reason_is_classified(theirs, status, ours):
    async def trace(request):
        yield Chunk("So", finish_reason=theirs)

    async with stack() as s, Gateway(lambda *_, **__: trace, name="m") as gateway:
        answer = await Stack(s.upstream, gateway, s.http).chat(temperature=0)
    assert answer.status == status
    assert not ours or answer.json["choices"][0]["finish_reason"] == ours


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"n": 3}])
async def test_leaving_a_live_reply_closes_it_and_is_counted(fields, caplog):
    async with stack(Reply("So", hold=True), server={"max_n": 8}) as s:
        async with s.http.post(f"{s.gateway.url}/chat/completions", json=CHAT | fields) as response:
            await response.content.readuntil(b'"So"')
        await s.upstream.idle()
        metrics = await s.metrics()
    assert [got.abandoned for got in s.upstream.requests] == [True]
    assert metrics["asyncstop_tokens_total", "output"] >= 1
    assert metrics["asyncstop_streams_open",] == metrics["asyncstop_body_bytes",] == 0
    assert not caplog.records


async def test_a_slow_client_slows_the_stream_and_loses_nothing():
    """Until the client reads, the source gets no further than the sockets' buffers hold."""
    pieces, made = 150, []

    async def trace(request):
        for place in range(pieces):
            made.append(place)
            yield "x" * 100_000

    async with (
        Gateway(lambda *_, **__: trace, name="m") as gateway,
        aiohttp.ClientSession() as http,
        http.post(f"{gateway.url}/chat/completions", json=CHAT | {"temperature": 0}) as response,
    ):
        for _ in range(1000):
            await asyncio.sleep(0)
        assert len(made) < pieces
        assert (await response.read()).count(b"x" * 100_000) == pieces


async def test_a_client_that_stops_reading_loses_its_place(monkeypatch):
    monkeypatch.setattr(_response, "READER_TIMEOUT", 0.05)
    async with (
        stack(Reply(["x" * 100_000] * 150, hold=True)) as s,
        s.http.post(f"{s.gateway.url}/chat/completions", json=CHAT | {"temperature": 0}),
    ):
        await s.upstream.idle()
        assert s.upstream.requests[0].abandoned


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("max_n", "answered"), [(8, [4]), ("ignore", [4, 1, 1, 1]), ("refuse", [1, 1, 1, 1])]
)
async def test_n_is_one_request_where_the_upstream_can(max_n, answered, streamed):
    """The prompt is then charged once. Elsewhere, the client gets its choices all the same."""
    replies = in_launch_order(*"abcd")
    async with stack(replies, server={"max_n": max_n}) as s, s.openai() as client:
        ask = {"model": "any", "messages": QUESTION, "n": 4, "seed": SEED}
        if streamed:
            usage = {"include_usage": True}
            async with client.chat.completions.stream(**ask, stream_options=usage) as stream:
                reply = await stream.get_final_completion()
        else:
            reply = await client.chat.completions.create(**ask)
        served = [got.body.get("n", 1) for got in s.upstream.requests if got.tokens]
        lone = (await s.chat(temperature=0, seed=SEED)).json["usage"]["prompt_tokens"]
    assert [(c.index, c.message.content) for c in reply.choices] == list(enumerate("abcd"))
    assert served == answered
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (lone, 4)
    assert streamed or reply.asyncstop["bill"]["prompt_tokens"] == lone * len(served)


@every_protocol
@pytest.mark.usefixtures("_quick_progress")
async def test_a_vote_reports_its_progress(pieces):
    """The vote can end only after the client has seen how it stands."""
    release, texts = asyncio.Event(), []
    replies = ["Answer: 42", Reply("Answer: 42", hold=release)]
    async with stack(replies) as s, asyncio.timeout(20):
        async for text, progress in pieces(s, {"asyncstop": {"progress": True}}):
            texts.append(text or "")
            if progress and progress["tally"] and progress["running"]:
                assert progress["tally"][0]["answer"] == "42"
                assert progress["tokens"] >= 2
                release.set()
    assert "".join(texts) == "Answer: 42"


@pytest.mark.usefixtures("_quick_progress")
@pytest.mark.parametrize(
    ("path", "fields", "first"),
    [
        ("chat/completions", {}, b'"delta":{}'),
        ("messages", {}, b'"type":"ping"'),
        ("chat/completions", {"asyncstop": {"progress": False}}, None),
    ],
)
async def test_progress_that_was_not_asked_for_adds_nothing_to_the_reply(path, fields, first):
    release = asyncio.Event()
    async with (
        stack(Reply("Answer: 42", hold=release), heartbeat=0.05) as s,
        s.http.post(f"{s.gateway.url}/{path}", json=CHAT | fields) as response,
    ):
        await s.upstream.until(lambda: any(got.tokens for got in s.upstream.requests))
        lines = [await response.content.readuntil(b"\n\n") for _ in range(4)]
        while first and not any(b"asyncstop_progress" in line for line in lines):
            lines.append(await response.content.readuntil(b"\n\n"))
        release.set()
        lines += (await response.read()).split(b"\n\n")
    reports = [line for line in lines if b"asyncstop_progress" in line]
    assert all(first in line for line in reports) if first else not reports


@pytest.mark.usefixtures("_quick_progress")
async def test_no_progress_comes_before_the_upstream_has_answered():
    """So a slow refusal still has its own status."""

    async def reply(got):
        await asyncio.sleep(0.05)
        return Reply("Too long", status=400)

    async with stack(reply, rules=Rules(schedule="frugal")) as s:
        answer = await s.chat(stream=True)
    assert (answer.status, "Too long" in json.dumps(answer.error)) == (400, True)
