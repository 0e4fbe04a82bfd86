"""A busy backend reads its long streams a few tokens at a time."""

import asyncio
from contextlib import aclosing
from unittest.mock import Mock

import pytest

from asyncstop import Controller
from asyncstop.backends import OpenAICompatible
from asyncstop.backends._transport import connections, http
from asyncstop.sources import TraceRequest
from asyncstop.testing import LoopbackServer, Reply, run_virtual
from tests.gateway.support import stack

WORDS = [f"{number} " for number in range(30)]


@pytest.fixture
def held(monkeypatch):
    """The sockets that were held, on a backend that pauses any two streams from the start."""
    monkeypatch.setattr(connections, "_MANY_STREAMS", 1)
    monkeypatch.setattr(connections, "_MANY_COSTLY_STREAMS", 1)
    monkeypatch.setattr(http, "ticks_to_pause", lambda seconds, size: 1)
    sockets, pause = set(), connections.Pauses.pause

    def watched(pauses, response, ticks):
        socket = response.connection and response.connection.transport
        if seconds := pause(pauses, response, ticks):
            sockets.add(socket)
        return seconds

    monkeypatch.setattr(connections.Pauses, "pause", watched)
    return sockets


@pytest.mark.parametrize(("fault", "status"), [(None, "finished"), ("break", "failed")])
async def test_no_token_is_lost(held, fault, status):
    """Not even those that waited in a socket which then broke."""
    replies = [Reply(WORDS, delay=0.002, fault=each) for each in (None, fault, fault, None)]
    async with LoopbackServer(replies) as server:
        source = OpenAICompatible(server.url, model="m").chat("x")
        result = await Controller(source, stop=None, max_traces=4, schedule="eager").run()
    assert {trace.status for trace in result.traces} == {"finished", status}
    assert {trace.text for trace in result.traces} == {"".join(WORDS)}
    assert len(held) == 3


async def test_a_held_stream_is_closed_at_once(held, monkeypatch):
    """The server sees it without waiting for the pause to end."""
    monkeypatch.setattr(connections, "TICK", 3600)
    async with LoopbackServer(Reply("a", hold=True)) as server:
        source = OpenAICompatible(server.url, model="m").chat("x")
        async with Controller(source, max_traces=4, schedule="eager"):
            while len(held) < 3:  # noqa: ASYNC110
                await asyncio.sleep(0)
        await server.idle()
    assert [request.abandoned for request in server.requests] == [True] * 4


async def test_a_stream_outside_a_run_is_never_held(held):
    """The gateway passes such streams on to a person."""
    async with (
        LoopbackServer(Reply(WORDS, delay=0.001)) as server,
        OpenAICompatible(server.url, model="m") as llm,
        aclosing(llm.chat("x")(TraceRequest(1, 1))) as stream,
    ):
        assert "".join([chunk.text async for chunk in stream]) == "".join(WORDS)
    assert not held


@pytest.mark.parametrize("votes", [True, False])
async def test_a_gateway_holds_a_votes_first_trace_but_never_a_live_reply(held, votes):
    async with stack(Reply(WORDS, delay=0.001)) as s:
        answer = await s.chat(asyncstop=votes)
    assert answer.json["choices"][0]["message"]["content"] == "".join(WORDS)
    assert len(held) == votes


def test_an_older_stream_waits_longer():
    """By a tenth of its age, and no more than 0.3 s."""

    async def main():
        loop, pauses, waited = asyncio.get_running_loop(), connections.Pauses(), {}
        start = loop.time()
        for age in (60, 0.7, 2.7):
            transport = Mock(is_closing=lambda: False)
            transport.resume_reading = lambda age=age: waited.update({age: loop.time() - start})
            response = Mock(connection=Mock(transport=transport))
            pauses.pause(response, connections.ticks_to_pause(age, 100))
        await asyncio.sleep(1)
        return waited

    assert run_virtual(main()) == pytest.approx({0.7: 0.05, 2.7: 0.25, 60: 0.3})
    assert connections.ticks_to_pause(0.4, 100) == connections.ticks_to_pause(60, 2**16) == 0
