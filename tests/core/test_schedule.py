"""The default schedule: what it launches, given what things cost."""

import asyncio
import random
from unittest import mock

import anyio
import pytest

from asyncstop import AdaptiveConsistency, Chunk, Controller, Recorder
from asyncstop.events import TraceEnded, TraceStarted
from asyncstop.sources import DescribedSource, Prices, Profile, SourceInfo
from asyncstop.testing import run_virtual


class Server:
    """A backend that gives up to `gives` traces to a request, a second after it arrives."""

    def __init__(self, *, gives=128, reply=3, **profile):
        self.profile = Profile(**{"max_n": 128, "prices": Prices(1, 4), **profile})
        self.gives, self.reply = gives, reply
        self.requests = []

    def source(self, labels="a", *, prompt=2000, max_tokens=None, seconds=lambda: 1):
        async def open_(request):
            self.requests.append((anyio.current_time(), request.index, request.n))
            if request.n > self.gives:
                self.profile.max_n = self.gives
            await anyio.sleep(seconds())
            yield Chunk(prompt_tokens=prompt)
            await anyio.sleep(1)
            for choice in range(min(request.n, self.gives)):
                label = labels[(request.index + choice) % len(labels)]
                yield Chunk(label, choice=choice, output_tokens=self.reply, finish_reason="stop")

        info = SourceInfo(prompt_tokens=prompt, max_tokens=max_tokens, profile=self.profile)
        return DescribedSource(open_, info)

    @property
    def sizes(self):
        return [n for *_, n in self.requests]


def run(source, **arguments):
    return run_virtual(Controller(source, extract=str, **arguments).run())


@pytest.mark.parametrize(("gives", "most"), [(128, 1.3), (8, 1.4), (1, 4.2)])
@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("max_tokens", [None, 10, 1024])
def test_the_bill_for_tickets(gives, most, seed, max_tokens):
    """Against one call each, with one ticket in six contested."""
    server, dice = Server(gives=gives), random.Random(0)
    tickets = [dice.choices("ab", k=40) if n % 6 == 5 else "a" for n in range(36)]
    results = [run(server.source(each, max_tokens=max_tokens), seed=seed) for each in tickets]
    assert sum(result.cost for result in results) <= most * 36 * Prices(1, 4).cost(2000, 3)


def test_traces_that_share_a_request_stay_separate_and_pay_for_the_prompt_once():
    """In the events and in the accounts."""

    async def main():
        async with Controller(Server().source(max_tokens=3), extract=str) as controller:
            return [event async for event in controller], await controller.result()

    events, result = run_virtual(main())
    assert [trace.prompt_tokens for trace in result.traces] == [2000] + [0] * 11
    assert {(trace.status, trace.answer, trace.tokens) for trace in result.traces} == {
        ("finished", "a", 3)
    }
    assert len({trace.seed for trace in result.traces}) == 12
    assert sum(isinstance(event, TraceStarted | TraceEnded) for event in events) == 24


def test_a_server_that_ignores_n_loses_no_vote():
    """It is learnt from one request, and then only what is needed is sent."""
    server = Server(gives=1)
    result = run(server.source("abaaa", max_tokens=3))
    assert (result.answer, result.agreement, result.lost) == ("a", 0.8, 0)
    assert (server.sizes, result.prompt_tokens) == ([12, 1, 1, 1, 1], 10_000)


def test_long_replies_keep_a_request_each():
    """Whether the prompt is short, the token limit is high, or earlier replies were long."""
    for arguments in ({"prompt": 100}, {"max_tokens": 8000}):
        server = Server(reply=3000)
        run(server.source(**arguments))
        assert server.sizes == [1] * 7
    server.requests.clear()
    run(server.source())
    assert server.sizes == [1] * 7


def test_with_a_seed_neither_timing_nor_other_runs_decide_the_grouping():
    """So a server that samples `n` its own way still gives the same traces."""
    groupings = set()
    for attempt, remembered in enumerate([None, 3, 5000]):
        server = Server(reply_tokens=remembered)
        run(server.source("abba" * 10, seconds=random.Random(attempt).random), seed=7)
        groupings.add(tuple((index, n) for _, index, n in server.requests))
    assert [len(grouping) > 1 for grouping in groupings] == [True]


def test_one_request_warms_the_prompt_cache():
    """Its siblings go at its first chunk, unless the prompt is too short to be cached."""
    for prompt, starts in [(2000, [0, 1, 1]), (1000, [0, 0, 0])]:
        server = Server(max_n=1, caches_from=1024)
        run(server.source(prompt=prompt))
        assert [when for when, *_ in server.requests] == starts


def test_a_saturated_server_gets_no_spares():
    """They would only slow the traces that are needed."""
    assert len(run(Server(saturated=True).source(prompt=20)).traces) == 3


@pytest.mark.parametrize(("schedule", "sent"), [("frugal", 3), ("balanced", 7), ("eager", 40)])
def test_an_explicit_schedule_is_obeyed(schedule, sent):
    """Whatever the costs."""
    server = Server(saturated=True, caches_from=0)
    run(server.source(), schedule=schedule)
    assert [(when, n) for when, _, n in server.requests] == [(0, 1)] * sent


def test_cached_prompt_tokens_are_in_the_usage_and_the_cost():
    """A result has no cost unless prices are known."""

    async def source(request):
        yield Chunk("a", output_tokens=10, prompt_tokens=1000, cache_read_tokens=900)

    priced = DescribedSource(source, SourceInfo(profile=Profile(prices=Prices(1, 4, 0.1))))
    result = run(priced, max_traces=1)
    assert (result.cost, result.usage[None].cache_read_tokens) == (pytest.approx(230e-6), 900)
    assert run(source).cost is None


async def test_other_tasks_run_while_thousands_of_traces_are_cancelled():
    """Cancelling them all in one step would hold the event loop."""
    everyone, opened, closed, seen = asyncio.Event(), [], [], set()

    async def source(request):
        opened.append(request.index)
        if len(opened) == 1000:
            everyone.set()
        try:
            await (everyone if request.index < 10 else asyncio.Event()).wait()
            yield "Answer: 1"
        finally:
            closed.append(request.index)

    options = {"stop": AdaptiveConsistency(), "max_traces": 1000, "schedule": "eager"}
    async with Controller(source, **options) as run:
        await everyone.wait()
        while not run.snapshot().done:
            seen.add(len(closed))
            await asyncio.sleep(0)
        result = await run.result()
    assert (result.answer, len(closed)) == ("1", 1000)
    assert len(seen) > 5


def test_a_shared_request_that_breaks_costs_one_vote():
    """Its other traces are asked for again, and the tokens that they had are still counted."""

    async def open_(request):
        for choice in range(request.n):
            yield Chunk("half" if request.index == 0 else "a", choice=choice, tokens=2)
        if request.index == 0:
            raise OSError("reset")
        for choice in range(request.n):
            yield Chunk(choice=choice, output_tokens=3, finish_reason="stop")

    info = SourceInfo(prompt_tokens=2000, max_tokens=5, profile=Profile(max_n=128))
    result = run(DescribedSource(open_, info))
    assert (result.answer, result.decided, result.lost) == ("a", True, 1)
    assert [trace.tokens for trace in result.traces[:3]] == [2, 5, 5]


def opening(server, labels="a", **arguments):
    """How many traces a run on a cheap prompt starts with."""
    server.requests.clear()
    run(server.source(labels, prompt=20), **arguments)
    return sum(when == 0 for when, *_ in server.requests)


def test_the_opening_follows_the_backends_recent_runs():
    """From hard to easy, and back again when two runs in five meet a dissent."""
    server = Server()
    easy = [opening(server) for _ in range(200)]
    assert (easy[0], set(easy[15:])) == (7, {3})
    assert opening(server, schedule="balanced") == 7
    assert opening(Server()) == 7
    hard = [opening(server, "aba" if n % 5 in (1, 3) else "a") for n in range(40)]
    assert (hard[0], set(hard[15:])) == (3, {7})


def test_a_narrow_opening_speculates_once_replies_disagree():
    """The third reply leaves it two traces short, and it sends more than those."""
    server = Server(dissent_rate=0)
    assert opening(server, "aab" + "a" * 37) == 3
    assert sum(when == 2 for when, *_ in server.requests) > 2


def test_a_narrow_opening_is_what_the_rule_needs():
    assert opening(Server(dissent_rate=0), abstain=True) == 5
    assert opening(Server(dissent_rate=0), stop=AdaptiveConsistency()) == 4


def test_a_single_call_teaches_nothing():
    server = Server()
    opening(server, max_traces=1)
    assert server.profile.dissent_rate == Profile().dissent_rate


def test_a_seeded_vote_with_shared_requests_can_be_recorded(tmp_path):
    """Its requests follow one another, although nothing is counted until all have ended."""

    async def source(request):
        await anyio.sleep(1)
        for choice in range(request.n):
            yield Chunk("Answer: 7", choice=choice, finish_reason="stop")

    info = SourceInfo(prompt_tokens=10**5, profile=Profile(max_n=8))
    recorder = Recorder(tmp_path / "samples.jsonl", share=1)
    run = Controller(DescribedSource(source, info), seed=0, record=recorder, deadline=10**4)
    with mock.patch.object(Recorder, "save", return_value=None) as save:
        result = run_virtual(run.run())
    assert (result.reason, len(save.call_args.args[1])) == ("decided", 40)
