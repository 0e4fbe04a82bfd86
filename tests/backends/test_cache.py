"""The trace cache."""

import pickle
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import anyio
import msgspec
import pytest

from asyncstop import ESC, Chunk, Controller, DeepConf
from asyncstop.backends import Cache, OpenAICompatible
from asyncstop.backends.caching import cached
from asyncstop.errors import SetupError, TraceError
from asyncstop.rules import LeadBy, Stop, Verdict
from asyncstop.sources import DescribedSource, Ensemble, SourceInfo, TraceRequest
from asyncstop.testing import LoopbackServer, MockModel, Reply, Scripted, run_virtual


@pytest.fixture
def cache(tmp_path):
    with Cache(tmp_path / "cache.sqlite") as cache:
        yield cache


async def read(source, seed=1, k=0, **fields):
    return [chunk async for chunk in source(TraceRequest(0, seed, k, **fields))]


def playing(*pieces):
    """A model that sends `pieces`, and raises any that is an exception."""

    async def trace(request):
        for piece in pieces:
            if isinstance(piece, Exception):
                raise piece
            yield piece

    return lambda messages: DescribedSource(trace, SourceInfo(identity={"messages": messages}))


async def test_the_key_has_all_that_shapes_a_reply(cache):
    """Only the same endpoint, model, messages, settings and seed are served from the cache."""
    async with LoopbackServer() as one, LoopbackServer() as other:

        async def is_cached(url=one.url, model="m", text="Hi", seed=1, k=0, **settings):
            chat = cache.wrap(OpenAICompatible(url, model=model).chat)
            return {chunk.cached for chunk in await read(chat(text, **settings), seed, k)} == {True}

        changes = [{}, {"url": other.url}, {"model": "n"}, {"text": "Ho"}, {"seed": 2}, {"k": 5}]
        changes += [{"k": 20}, {"top_p": 0.5, "max_tokens": 9}, {"extra_body": {"min_p": 0.1}}]
        changes += [{"response_format": {"a": 1, "b": 2}}, {"response_format": {"b": 2, "a": 1}}]
        assert not any([await is_cached(**change) for change in changes])
        assert all([await is_cached(**change) for change in changes])
        assert await is_cached(max_tokens=9, top_p=0.5)
        assert len(one.requests) + len(other.requests) == len(changes)


async def test_a_scored_trace_serves_a_plain_request(cache):
    """But one that came without the logprobs that were asked for is asked for again."""
    mock, silent = cache.wrap(MockModel().chat)("Hi"), cache.wrap(playing("Hello"))("Hi")
    await read(mock, k=20), await read(silent, k=20)
    assert (await read(mock))[0].cached
    assert not (await read(silent, k=20))[0].cached


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_same_votes_and_drops_as_live(cache, backend):
    """A vote from the cache has the live one's statuses, cuts, scores and tokens."""

    def vote(model, **rules):
        source = model("Which?", temperature=1)
        run = Controller(source, stop=None, max_traces=24, concurrency=1, seed=3, **rules)
        return anyio.run(run.run, backend=backend)

    def facts(result):
        traces = [(t.status, t.cut_at, t.scores, t.tokens, t.text) for t in result.traces]
        return result.tally, result.threshold, traces

    cached = cache.wrap(MockModel().chat)
    vote(cached, prune=DeepConf.track())
    prune = DeepConf(keep=0.5, window=4)
    live, again = vote(MockModel().chat, prune=prune), vote(cached, prune=prune)
    assert all(trace.cached for trace in again.traces)
    assert {"dropped", "finished"} == {trace.status for trace in live.traces}
    assert facts(again) == facts(live)


async def test_a_long_trace_comes_back_chunk_for_chunk(cache):
    """Reasoning, counts, the finish reason and a plain payload survive, over several blocks."""
    chunks = [Chunk(reasoning=f"r{n}", tokens=2) for n in range(600)]
    chunks.append(Chunk("x", None, 1, prompt_tokens=7, finish_reason="length", payload={"a": [1]}))
    source = cache.wrap(playing(*chunks))("Hi")
    await read(source)
    assert await read(source) == [msgspec.structs.replace(c, cached=True) for c in chunks]


async def test_a_cancelled_stream_is_not_kept(cache):
    """Cancelling closes the socket through the cache, and the next request reaches the server."""
    async with LoopbackServer([Reply("Answer: 4", hold=True), "Answer: 42"]) as server:
        source = cache.wrap(OpenAICompatible(server.url, model="m").chat)("Hi")
        async with Controller(source, max_traces=1, seed=1) as run:
            await server.until(lambda: run.snapshot().traces[0].text == "Answer: 4")
        await server.idle()
        assert server.requests[0].abandoned
        assert (await Controller(source, max_traces=1, seed=1).run()).answer == "42"


@pytest.mark.parametrize(
    "last",
    [TraceError("broke"), Chunk(finish_reason="abort"), Chunk(payload=object()), "\ud800"],
    ids=["broken", "aborted", "native payload", "half a surrogate pair"],
)
async def test_what_would_not_come_back_whole_is_not_kept(cache, last):
    """Such a trace still reaches its reader."""
    source = cache.wrap(playing("Hello", last))("Hi")
    for _ in range(2):
        seen = []
        with suppress(TraceError):
            async for chunk in source(TraceRequest(0, 1)):
                seen.append(chunk)
        assert seen[0] == Chunk("Hello")


async def test_the_traces_of_one_request_are_kept_apart(cache):
    """Each under its own seed; a later request gets those that there are, and sends nothing."""
    usage = {"prompt_tokens": 9, "cache_read_tokens": 4, "finish_reason": "stop"}
    pieces = [Chunk("a", choice=0), Chunk("b", choice=1), Chunk("c", choice=2)]
    pieces += [Chunk(choice=2, **usage), Chunk(choice=0, **usage), TraceError("broke")]
    with pytest.raises(TraceError):
        await read(cache.wrap(playing(*pieces))("Hi"), seed=5, n=3)
    source = cache.wrap(playing(Chunk("fresh")))("Hi")
    again = await read(source, seed=4, n=4)
    assert [(chunk.choice, chunk.text) for chunk in again] == [(1, "a"), (1, ""), (3, "c"), (3, "")]
    assert again[1] == Chunk(tokens=0, choice=1, cached=True, **usage)
    assert [(await read(source, seed))[0].text for seed in (5, 6, 7)] == ["a", "fresh", "c"]


async def test_traces_that_won_a_race_serve_only_the_same_rules(cache):
    """While those of a run that reads them all serve any."""
    source = cache.wrap(playing("Hello"))("Hi")

    async def is_cached(seed, rules):
        return (await read(source, seed, stopped_by=rules))[0].cached

    assert [await is_cached(1, rules) for rules in ("a", "a", "b", "")] == [0, 1, 0, 0]
    assert [await is_cached(2, rules) for rules in ("", "a", "b", "")] == [0, 1, 1, 1]


def test_a_server_that_ignores_seeds_gives_no_bias():
    """A full vote after one that stopped early holds as many slow replies as it should."""
    dice = random.Random(0)

    def chat(question):
        async def trace(request):
            is_slow = dice.random() < 0.5
            await anyio.sleep(100 if is_slow else dice.random())
            yield Chunk("Answer: 1", reasoning="slow" * is_slow)

        return DescribedSource(trace, SourceInfo(identity={"question": question}))

    async def votes(**rules):
        model = cached(chat, store)
        return [await Controller(model(n), seed=n, max_traces=7, **rules).run() for n in range(60)]

    store = InMemory()
    early, again, full = (run_virtual(votes(**rules)) for rules in ({}, {}, {"stop": None}))
    assert sum(trace.status == "cancelled" for result in early for trace in result.traces) > 50
    assert all(trace.cached for result in again for trace in result.traces if trace.voted)
    slow = [bool(trace.reasoning) for result in full for trace in result.traces]
    assert 0.45 < sum(slow) / len(slow) < 0.55
    after_full = run_virtual(votes(abstain=True))
    assert all(trace.cached for result in after_full for trace in result.traces if trace.tokens)


def test_the_same_program_again_sends_nothing():
    """Not even the spares that were cancelled last time, and so are not in the cache."""
    dice, sent = random.Random(0), []

    def chat(question):
        async def trace(request):
            sent.append(request)
            await anyio.sleep(dice.random())
            for piece in ["so "] * 100 + [f"{dice.random()} Answer: {dice.choice('1112')}"]:
                yield piece

        return DescribedSource(trace, SourceInfo(identity={"question": question}))

    async def answers():
        return [(await Controller(model(n), seed=n).run()).answer for n in range(20)]

    model = cached(chat, store := InMemory())
    first = run_virtual(answers())
    assert len(sent) > len(store)
    sent.clear()
    assert (run_virtual(answers()), sent) == (first, [])


class InMemory(dict):
    """A store with no thread, for the virtual clock."""

    async def get(self, key, k):
        return super().get(key)

    async def put(self, key, k, packed):
        self.setdefault(key, packed)


def test_the_rules_are_described_only_if_a_source_asks():
    """Describing them is a large part of a quick vote's CPU time."""
    described = []

    class Rule(Stop):
        def verdict(self, counts):
            return Verdict.DECIDE

        def __repr__(self):
            described.append(self)
            return "Rule()"

    source = Scripted(["Answer: 1"])
    run_virtual(Controller(source, stop=Rule()).run())
    assert not described
    assert "Rule()" in pickle.loads(pickle.dumps(source.requests[0])).stopped_by


def test_the_rules_are_described_alike_in_any_process():
    """Or a program would never find the traces of its last run."""
    program = """if True:
        from asyncstop import Controller, DeepConf
        from asyncstop.testing import Scripted
        source = Scripted(["1"])
        for rules in ({}, {"stop": lambda tally: True, "prune": DeepConf(), "abstain": True}):
            Controller(source, extract=lambda text: text, **rules).run_sync()
            print(source.requests[-1].stopped_by)
    """
    first, second = (subprocess.check_output([sys.executable, "-c", program]) for _ in range(2))
    assert (first, len(set(first.splitlines()))) == (second, 4)


@pytest.mark.parametrize(
    ("number", "options"),
    list(
        enumerate(
            [
                {},
                {"abstain": True},
                {"stop": ESC(3) | LeadBy(2), "extract": lambda text: text[-2:]},
                {"prune": DeepConf(), "deadline": 60},
            ]
        )
    ),
)
def test_traces_that_a_released_version_filed_under_its_rules_are_found(number, options, tmp_path):
    path = shutil.copy(Path(__file__).parent / "samples/cache-v1-rules.sqlite", tmp_path)
    with Cache(path) as cache:
        source = cache.wrap(MockModel().chat)(f"Question {number}?")
        result = Controller(source, seed=0, schedule="frugal", **options).run_sync()
    assert [trace.cached for trace in result.traces[:2]] == [True, True]


def test_two_lambdas_do_not_share_traces(cache):
    source = cache.wrap(MockModel().chat)("Question?")
    rules = [lambda tally: len(tally.ballots) > 1, lambda tally: len(tally.ballots) > 2]
    runs = [Controller(source, seed=0, stop=rule).run_sync() for rule in (*rules, rules[0])]
    assert [result.traces[0].cached for result in runs] == [False, False, True]


def test_sources_that_it_wraps(cache):
    """An ensemble stays one, and a source that does not describe itself is refused."""
    both = cache.wrap(lambda text: Ensemble(playing()(text), playing()(text)))("Hi")
    assert len(both.members) == 2
    with pytest.raises(ValueError, match="identity"):
        cache.wrap(lambda text: lambda request: None)("Hi")


def test_another_file_is_left_alone(tmp_path):
    """Somebody's database, a later version and a text file are each refused."""
    for name, statement in [("own", "CREATE TABLE t (x)"), ("later", "PRAGMA user_version = 2")]:
        with closing(sqlite3.connect(tmp_path / name)) as database:
            database.execute(statement)
    (tmp_path / "text").write_text("Not a database, though long enough to have a header." * 4)
    for path in list(tmp_path.iterdir()):
        before = path.read_bytes()
        with pytest.raises(SetupError, match=path.name):
            Cache(path)
        assert path.read_bytes() == before


async def test_the_committed_sample(tmp_path):
    """A version 1 file still serves its trace."""
    path = shutil.copy(Path(__file__).parent / "samples/cache-v1.sqlite", tmp_path)
    with Cache(path) as cache:
        [chunk] = await read(cache.wrap(playing())("Hi"), k=2)
    assert chunk == Chunk("Answer: 42", tokens=1, confidences=[2.0], cached=True)


def test_a_new_file_may_be_opened_while_another_process_reads_it(tmp_path, monkeypatch):
    """SQLite fails at once there, without the wait that it gives to other statements."""
    other = sqlite3.connect(tmp_path / "c.sqlite", isolation_level=None)
    other.execute("BEGIN IMMEDIATE")
    monkeypatch.setattr("time.sleep", lambda seconds: other.close())
    Cache(tmp_path / "c.sqlite").close()
    with pytest.raises(sqlite3.ProgrammingError, match="closed"):
        other.execute("SELECT 1")
