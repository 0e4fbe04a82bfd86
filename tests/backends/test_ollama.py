"""A real Ollama with one slot."""

import asyncio
import time

import pytest

from asyncstop import Controller, SetupError
from asyncstop.backends import OpenAICompatible, probe
from asyncstop.sources import TraceRequest
from tests.backends.support import read, rows, text
from tests.servers import ollama

pytestmark = pytest.mark.real

STORY = "Tell a long story about a fox."
CONTEXT = 256


@pytest.fixture(scope="module")
def url():
    with ollama(context=CONTEXT) as url:
        yield url


@pytest.fixture
def llm(url):
    return OpenAICompatible(url, model="smol")


async def test_it_ignores_n_and_no_vote_is_lost(llm):
    """One reply comes, and the run asks for the others."""
    source = llm.chat("word " * 100 + "Say yes.", max_tokens=2)
    assert {chunk.choice for chunk in await read(source, n=4)} == {0}
    assert source.info.profile.max_n == 1
    fresh = OpenAICompatible(llm._endpoint, model="smol").chat("word " * 100, max_tokens=2)
    result = await Controller(fresh, stop=None, max_traces=4).run()
    assert [trace.tokens > 0 for trace in result.traces] == [True] * 4


async def test_seeds_and_logprobs(llm):
    """With no temperature given it samples, and a seed repeats its reply."""
    source = llm.chat(STORY, max_tokens=10)
    first, again, other = [await read(source, seed=seed, top_logprobs=20) for seed in (1, 1, 2)]
    assert text(first) == text(again) != text(other)
    assert {len(row) for row in rows(first)} == {20}


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_a_cut_reply_is_known_in_every_format(url, api):
    """Under the name of the limit that it ignores, too."""
    source = OpenAICompatible(url, model="smol", api=api).chat(STORY, max_completion_tokens=3)
    last = (await read(source))[-1]
    assert (last.finish_reason, last.output_tokens) == ("length", 3)
    assert last.prompt_tokens > 10


@pytest.mark.parametrize(
    "contents",
    [["Counterintuitively, " * 70], ["The cat sat on the mat. " * 60, "Yes.", "Where did it sit?"]],
    ids=["one long message", "an early message"],
)
async def test_a_prompt_that_it_cuts_is_an_error(llm, contents):
    """It would answer from a part of the prompt, with a 200."""
    roles = ["user", "assistant", "user"]
    messages = [
        {"role": role, "content": each} for role, each in zip(roles, contents, strict=False)
    ]
    with pytest.raises(SetupError, match="Ollama cut the prompt"):
        await read(llm.chat(messages, max_tokens=1))


async def test_closing_a_stream_frees_the_slot(llm):
    """The next reply does not wait for the hundreds of tokens that were still to come."""
    endless = llm.chat(STORY, max_tokens=2000, frequency_penalty=-2)
    stream = endless(TraceRequest(0, 0))
    await anext(stream)
    start = time.monotonic()
    for _ in range(10):
        await anext(stream)
    ten_tokens = time.monotonic() - start
    await stream.aclose()
    async with asyncio.timeout(5 + 10 * ten_tokens):
        await read(llm.chat("Hi", max_tokens=1))


async def test_probe(llm):
    """It finds the logprobs, the sampling and the single slot."""
    report = await probe(llm)
    assert (report.streams, report.k, report.parallel) == (True, 20, 1)
    assert report.distinct > 1
