"""The loop pruner: what it ends, what it leaves alone, and how a run counts a looping trace."""

import gzip
import itertools
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncstop import Chunk, Controller, DeepConf
from asyncstop._engine.loops import DATA_LENGTH, LoopFinder
from asyncstop.backends import Cache, OpenAICompatible
from asyncstop.sources import DescribedSource, Profile, SourceInfo
from asyncstop.testing import LoopbackServer, Reply, run_virtual

STUCK = "Wait, let me check that again. "


def prose(length, seed=0):
    """Text that never repeats."""
    dice = random.Random(seed)
    return " ".join(f"{dice.getrandbits(24):x}" for _ in range(length // 5))[:length]


def cut_at(text, size=1):
    """How many characters had been fed when the loop was found, or None."""
    finder = LoopFinder()
    ends = range(size, len(text) + size, size)
    return next((end for end in ends if finder.feed(text[end - size : end])), None)


@pytest.mark.parametrize(
    "passage",
    [
        STUCK,
        "等等，让我再检查一下。",  # noqa: RUF001
        "انتظر، دعني أتحقق مرة أخرى. ",
        "🙂",
        "\n",
        "3",
        "1, 2, 3, ",
        "3 * 4 = 12\n",
        'So "x" is [0, 1), no?\n',
        'It is "5".\n',
        prose(3_200, seed=1),
        "Answer: 5\n\n",
        "So we get\n$$\nx = 5\n$$\n",
        "x = 5\nHmm, that is not right.\n",
    ],
    ids=range(14),
)
@pytest.mark.parametrize("start", [0, 777, 9_599, 21_345])
def test_a_loop_is_found_within_10_000_characters(passage, start):
    """In any script, and wherever it begins."""
    text = prose(start) + passage * (10_000 // len(passage) + 1)
    assert start < cut_at(text, size=7) <= start + 10_000


HONEST = {
    "zeros": json.dumps([0] * 3000),
    "floats": json.dumps([0.0] * 3000),
    "indented": json.dumps({"mask": [False] * 3000}, indent=4),
    "objects": json.dumps([{"name": "none yet", "value": None}] * 1000),
    "matrix": str([[0] * 100] * 100),
    "table": "| a | b |\n|---|---|\n" + "| unknown | n/a |\n" * 2000,
    "numbered": "".join(f"Step {n}: add one to the total.\n" for n in range(2000)),
    "csv": "x,y\n" + "0,0.0\n" * 5000,
    "code": "```python\n" + "    total += step\n" * 2000 + "```",
    "exponents": json.dumps([1e-9] * 3000),
    "apostrophes": json.dumps(["it's"] * 3000),
    "html": "<tr><td>none</td></tr>\n" * 1000,
    "latex": "0 & 0 & 0 \\\\\n" * 1000,
    "unfenced code": 'total += step\nprint("Done.")\n' * 1000,
    "unfenced C": 'puts("Hello!"); // Again.\n' * 1000,
    "yaml": "seats:\n" + "- taken: false\n  note: Not sold yet.\n" * 1000,
    "yaml documents": "---\nkind: Pod\nnote: Not ready.\n" * 1000,
    "wordy csv": "name,note\n" + "Unknown,Nothing was recorded.\n" * 1000,
    "spaced csv": "John Doe, unknown, n/a\r\n" * 1000,
    "one column": "pending\n" * 3000,
    "json lines": '{"note": "Not sold yet."}\n' * 1000,
    "sql": "INSERT INTO seats VALUES ('Not sold.', NULL);\n" * 1000,
    "quoted twice": prose(8000) * 2,
    "refrain": "".join(prose(300, n) + STUCK * 20 for n in range(40)),
}


@pytest.mark.parametrize("kind", HONEST)
def test_honest_repetition_is_left_alone(kind):
    """Data and code may repeat for longer than prose."""
    assert cut_at(f"Here it is:\n{HONEST[kind]}\nAnswer: 1", size=5) is None


def test_endless_data_is_ended_too():
    """At the longer limit. A closed code block or array gives no such allowance."""
    assert DATA_LENGTH <= cut_at("[" + "0, " * 40_000, size=50) <= DATA_LENGTH * 1.05
    assert cut_at("```\nx\n```\n[1] " + "0, " * 4000, size=50) <= 10_000


@given(st.integers(0, 7000), st.integers(9_400, 10_000), st.integers(2, 20_000))
def test_chunking_does_not_matter(start, length, size):
    """Not even for a loop that is about as long as the limit, and then ends."""
    text = prose(start) + (STUCK * 400)[:length] + prose(500)
    assert (cut_at(text, size) is None) == (cut_at(text, 61) is None)


@pytest.mark.real
def test_no_published_reply_is_cut(data):
    """Of the shared replies, completions and recorded traces."""
    texts = []
    for folder in ("replies", "completions", "freeform", "pools"):
        for path in (data / folder).iterdir():
            with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as lines:
                for row in map(json.loads, lines):
                    texts += [each.get("text") for each in (row, *row.get("traces", ()))]
                    texts += row.get("samples", ())
    texts = list(filter(None, texts))
    assert len(texts) > 20_000
    assert [text[-200:] for text in texts if LoopFinder().feed(text)] == []


def looping(field="text", *, scored=False):
    """A source whose first trace never ends."""

    async def source(request):
        source.requests += 1
        rows = [[-1.0, -2.0]] if scored else None
        while request.index == 0:
            yield Chunk(**{field: STUCK}, top_logprobs=rows)
        yield Chunk("Answer: 7", rows)

    source.requests = 0
    return source


@pytest.mark.parametrize("field", ["text", "reasoning"])
@pytest.mark.parametrize("prune", [None, DeepConf()])
def test_a_looping_trace_is_closed_and_lost(field, prune):
    """By default, and beside another pruner."""
    source = looping(field, scored=bool(prune))
    result = run_virtual(Controller(source, prune=prune, stop=None, max_traces=4).run())
    first = result.traces[0]
    assert (first.status, first.finish_reason) == ("truncated", "loop")
    assert len(getattr(first, field)) <= 10_000
    assert (result.answer, result.lost, result.agreement) == ("7", 1, 0.75)
    assert "1 stuck in a loop" in result.detail


@pytest.mark.parametrize("size", [100, 10**6])
def test_it_can_be_turned_off(size):
    """A reply that repeats and then answers is lost or not, however it is chunked."""
    text = STUCK * 1000 + "\nAnswer: 7"

    async def source(request):
        for start in range(0, len(text), size):
            yield text[start : start + size]

    answers = [
        run_virtual(Controller(source, max_traces=1, end_loops=on).run()).answer
        for on in (True, False)
    ]
    assert answers == [None, "7"]


def test_a_shared_request_is_closed_once_only_its_loops_are_left():
    """The traces that finished still vote, and the looping one is charged for all that it sent."""

    async def source(request):
        for choice in range(1, request.n):
            yield Chunk("So: ", choice=choice)
        for step in itertools.count():
            yield Chunk(STUCK, choice=0, tokens=1)
            if step == 500:
                for choice in range(1, request.n):
                    yield Chunk("Answer: 7", choice=choice, finish_reason="stop")

    info = SourceInfo(prompt_tokens=10**6, profile=Profile(max_n=3))
    result = run_virtual(Controller(DescribedSource(source, info), stop=None, max_traces=3).run())
    assert [trace.status for trace in result.traces] == ["truncated", "finished", "finished"]
    assert result.traces[0].tokens == 501


def test_a_cache_keeps_a_looping_trace_for_runs_that_end_loops(tmp_path):
    """So a second run costs nothing. A run that would have read on is not served the part."""
    source = looping()
    with Cache(tmp_path / "cache") as cache:
        model = cache.wrap(lambda prompt: DescribedSource(source, SourceInfo(identity={"m": 1})))
        options = {"stop": None, "max_traces": 2, "seed": 1}
        for _ in range(2):
            result = Controller(model("?"), **options).run_sync()
            assert (result.traces[0].finish_reason, source.requests) == ("loop", 2)
        Controller(model("?"), end_loops=False, token_budget=5000, **options).run_sync()
        assert source.requests == 3


async def test_the_server_sees_the_stream_close():
    """The reply would otherwise stay open for ever."""
    reply = Reply([STUCK * 10] * 40, hold=True)
    async with LoopbackServer(reply) as server, OpenAICompatible(server.url, model="m") as llm:
        result = await Controller(llm.chat("?"), max_traces=1).run()
        await server.idle()
    assert (result.answer, result.traces[0].finish_reason) == (None, "loop")
