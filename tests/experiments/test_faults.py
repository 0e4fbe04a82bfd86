"""Broken traces in a data set run: asked again, lost, or the end of their question."""

from collections import Counter
from dataclasses import replace

import pytest

from asyncstop.errors import TraceError
from asyncstop.experiments import Config, read_records, run
from asyncstop.sources import Chunk, DescribedSource, Profile, SourceInfo
from asyncstop.strategies import Endpoint, Strategy
from asyncstop.testing import LoopbackServer, Reply
from tests.experiments.serving import number, numbered, right

BREAK = Reply("An", fault="break")
FIVE = Strategy(strategy="majority", max_traces=5)


def on(server, strategy=FIVE):
    return Config(endpoint=Endpoint(base_url=server.url, model="m"), conditions={"c": strategy})


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("broken", [1, 5])
async def test_a_passing_fault_is_retried_in_the_same_call(tmp_path, cache, broken):
    """Only what broke is sent again, and the record's tokens are all that the server made."""
    faults = [BREAK] * broken
    async with LoopbackServer(lambda request: faults.pop() if faults else "Answer: 0") as server:
        await run(numbered(1), tmp_path, on(server), cache=cache)
    [record] = read_records(tmp_path)
    assert (record.outcome, record.tally[0].votes) == ("correct", 5)
    assert len(server.requests) == 5 + broken
    assert record.tokens == record.fresh_tokens == sum(r.tokens for r in server.requests)


@pytest.mark.parametrize(
    ("fault", "tries"), [(BREAK, 4), (Reply("A", finish_reason="content_filter"), 1)]
)
async def test_a_lasting_fault_is_a_lost_trace(tmp_path, fault, tries):
    """The other traces decide the question, and no later call comes back to it."""

    def reply(request):
        return fault if request.body["seed"] == server.requests[0].body["seed"] else "Answer: 7"

    async with LoopbackServer(reply) as server:
        for _ in range(2):
            assert (await run(numbered(1), tmp_path, on(server))).outcomes == {"c": {"wrong": 1}}
    assert len(server.requests) == 4 + tries
    [record] = read_records(tmp_path)
    assert Counter(trace.status for trace in record.traces) == {"finished": 4, "failed": 1}


@pytest.mark.parametrize("fault", [BREAK, Reply("The prompt exceeds the context", status=400)])
async def test_a_question_with_no_reply_fails_until_it_has_one(tmp_path, fault):
    """It does not hold up the others, and the next call asks it again, corrected if need be."""
    failing = True

    def reply(request):
        return fault if failing and number(request) == 1 else right(request)

    async with LoopbackServer(reply) as server:
        progress = await run(numbered(3), tmp_path, on(server))
        assert progress.outcomes == {"c": {"correct": 2, "failed": 1}}
        *_, failed = read_records(tmp_path)
        assert (failed.id, failed.outcome, failed.answer) == ("q1", "failed", None)
        failing, questions = False, numbered(3)
        questions[1] = replace(questions[1], text="Say 1, briefly.")
        assert (await run(questions, tmp_path, on(server))).outcomes == {"c": {"correct": 3}}
    assert [record.outcome for record in read_records(tmp_path)] == ["correct"] * 3


async def test_an_outage_is_not_scored_on_the_traces_before_it(tmp_path):
    """One vote in five is not the vote under test."""

    async def source(request):
        if request.index:
            raise TraceError("the server has gone")
        yield "Answer: 0"

    config = Config(conditions={"c": FIVE})
    progress = await run(numbered(1), tmp_path, config, model=lambda *_, **__: source, cache=False)
    assert (progress.failed, progress.error) == (1, "TraceError: the server has gone")


async def test_several_traces_in_one_request(tmp_path):
    """If the request breaks halfway, the traces that it had finished are not asked for again."""
    sizes = []

    async def source(request):
        sizes.append(request.n)
        for choice in range(request.n):
            if len(sizes) == 1 and choice == 2:
                yield Chunk("An", choice=choice)
                raise TraceError("broken")
            yield Chunk(f"{request.index + choice}\nAnswer: 0", finish_reason="stop", choice=choice)

    info = SourceInfo(prompt_tokens=5000, max_tokens=5, profile=Profile(max_n=8))
    config = Config(conditions={"c": FIVE})
    described = DescribedSource(source, info)
    await run(numbered(1), tmp_path, config, model=lambda *_, **__: described, cache=False)
    [record] = read_records(tmp_path)
    assert [(t.text[0], t.prompt) for t in record.traces] == [(n, 0) for n in "01234"]
    assert (sizes[0], sum(sizes[1:])) == (5, 3)
    assert record.prompt_tokens == 5000 * len(sizes)
