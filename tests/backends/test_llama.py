"""A real llama-server, alone and behind vllm-router. Its own metrics show generation stopping."""

import asyncio
import os
import re
import urllib.request
from contextlib import contextmanager

import pytest

from asyncstop import Controller, DeepConf, SetupError
from asyncstop.backends import OpenAICompatible, probe
from tests.backends.support import read, rows, text
from tests.servers import free_port, llama, serving

pytestmark = pytest.mark.real

ENDLESS = {"max_tokens": 900, "ignore_eos": True, "temperature": 0.8}


def counters(url):
    """The requests that a server is running, and its decoding steps so far."""
    with urllib.request.urlopen(url.removesuffix("/v1") + "/metrics") as response:
        page = response.read().decode()
    names = ("requests_processing", "n_decode_total")
    return [float(re.search(rf"(?m)^llamacpp:{name} (\S+)", page)[1]) for name in names]


async def total(urls):
    each = [await asyncio.to_thread(counters, url) for url in urls]
    return [sum(column) for column in zip(*each, strict=True)]


async def until_running(urls, count):
    async with asyncio.timeout(20):
        while (await total(urls))[0] != count:  # noqa: ASYNC110
            await asyncio.sleep(0.05)


async def assert_stopped(urls, steps_before):
    await until_running(urls, 0)
    _, steps = await total(urls)
    await asyncio.sleep(0.5)
    assert await total(urls) == [0, steps]
    assert steps - steps_before < ENDLESS["max_tokens"] / 3


async def decide(url, workers):
    """Four short traces agree, once four endless ones are running."""
    _, before = await total(workers)
    go_on = asyncio.Event()
    async with OpenAICompatible(url, model="m") as llm:

        async def source(trace):
            short = trace.index < 4
            if short:
                await go_on.wait()
            settings = {"grammar": 'root ::= "7"'} if short else ENDLESS
            async for chunk in llm.chat("Tell a story.", **settings)(trace):
                yield chunk

        prune = DeepConf(threshold=0.01)
        async with Controller(source, prune=prune, schedule="eager", max_traces=8) as run:
            await until_running(workers, 4)
            go_on.set()
            result = await run.result()
            await assert_stopped(workers, before)
    assert (result.answer, result.decided) == ("7", True)
    assert [trace.status for trace in result.traces[4:]] == ["cancelled"] * 4
    assert all(trace.scores.mean > 1 for trace in result.traces[:4])


async def test_a_decision_stops_generation(llama_server):
    """The server stops work on every other trace once the vote is decided."""
    await decide(llama_server, [llama_server])


async def test_a_drop_stops_generation(llama_server):
    """The server stops work on a dropped trace, while another trace keeps the run open."""
    _, before = await total([llama_server])
    endless = OpenAICompatible(llama_server, model="m").chat("Tell a story.", **ENDLESS)

    async def waiting(trace):
        await asyncio.Event().wait()
        yield ""

    def source(trace):
        return (endless if trace.index else waiting)(trace)

    prune = DeepConf(threshold=99.0, window=8)
    async with Controller(source, prune=prune, stop=None, max_traces=3) as run:
        dropped = 0
        async for event in run:
            dropped += getattr(getattr(event, "trace", None), "status", None) == "dropped"
            if dropped == 2:
                break
        await assert_stopped([llama_server], before)
        assert not run.snapshot().done


async def test_the_three_apis(llama_server):
    """Seeds repeat, usage and logprobs arrive, and closed keep-alive sockets do no harm."""
    async with OpenAICompatible(llama_server, model="m") as llm:
        chat = llm.chat("Tell a story.", max_tokens=6, temperature=1.0)
        await read(chat)  # A prompt's logits differ a little once it is read from the cache.
        replies = [await read(chat, seed=seed % 10, top_logprobs=20) for seed in range(20)]
        assert [text(reply) for reply in replies[:10]] == [text(reply) for reply in replies[10:]]
        assert len({text(reply) for reply in replies}) > 1
        assert [len(row) for row in rows(replies[0])] == [20] * replies[0][-1].output_tokens
        completion = await read(llm.complete("1, 2, 3,", max_tokens=4), top_logprobs=5)
        assert (len(rows(completion)[0]), completion[-1].finish_reason) == (5, "length")
        response = await read(llm.responses("Say hello.", max_output_tokens=30, temperature=0))
        assert "hello" in text(response).lower()
        with pytest.raises(SetupError, match="context"):
            await read(llm.chat("word " * 5000))


async def test_probe(llama_server):
    """The probe finds what llama-server is known to give."""
    report = await probe(OpenAICompatible(llama_server, model="m"))
    assert (report.streams, report.k, report.parallel, report.close_stops) == (True, 20, 8, True)
    assert report.distinct > 1


@contextmanager
def router(workers):
    """Start ASYNCSTOP_VLLM_ROUTER, or `vllm-router` from the path, and give its base URL."""
    port = free_port()
    command = [os.environ.get("ASYNCSTOP_VLLM_ROUTER", "vllm-router")]
    command += ["--host", "127.0.0.1", "--port", port, "--policy", "consistent_hash"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    command += ["--worker-urls", *(url.removesuffix("/v1") for url in workers)]
    with serving(command, f"http://127.0.0.1:{port}/health"):
        yield f"http://127.0.0.1:{port}/v1"


async def test_behind_a_router():
    """Logprobs and cancels pass through, and all of a run's traces go to one worker."""
    with llama("-t", 1) as one, llama("-t", 1) as two, router([one, two]) as url:
        await decide(url, [one, two])
        used = []
        async with OpenAICompatible(url, model="m") as llm:
            while len(set(used)) < 2 or len(used) < 6:
                before = [await total([worker]) for worker in (one, two)]
                source = llm.chat("Pick a digit.", grammar="root ::= [0-9]")
                await Controller(source, stop=None, max_traces=4).run()
                await until_running([one, two], 0)
                after = [await total([worker]) for worker in (one, two)]
                used.append(tuple(a != b for a, b in zip(after, before, strict=True)))
                assert sum(used[-1]) == 1
                assert len(used) < 30


async def test_choices_are_the_traces_that_lone_requests_give(llama_server):
    """More than its slots is refused once, and their number is then known."""
    source = OpenAICompatible(llama_server, model="m").chat("Tell a story.", max_tokens=4)
    chunks = await read(source, seed=10, n=20)
    assert (source.info.profile.max_n, source.info.profile.caches_from) == (8, None)
    assert [c.output_tokens for c in chunks if c.finish_reason] == [4] * 8
    alone = [text(await read(source, seed=10 + choice)) for choice in (1, 7)]
    assert alone == [text(c for c in chunks if c.choice == choice) for choice in (1, 7)]


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_a_cut_reply_is_known_in_every_format(llama_server, api):
    """A second request finds the prompt in the cache, which still counts as prompt."""
    source = OpenAICompatible(llama_server, model="m", api=api).chat("Tell a story.", max_tokens=3)
    first, last = [(await read(source))[-1] for _ in range(2)]
    assert (last.finish_reason, last.output_tokens) == ("length", 3)
    assert 0 < last.cache_read_tokens < last.prompt_tokens == first.prompt_tokens
    assert source.info.profile.caches_from is None


async def test_a_server_that_is_greedy_by_default_is_made_to_sample():
    """Short copies would pass for agreement. Outside a run, its own default stands."""
    with llama("--temp", 0, "--top-k", 1, slots=2) as url:
        source = OpenAICompatible(url, model="m").chat("Make up a name.", max_tokens=8)
        result = await Controller(source, extract=str, stop=None, max_traces=4).run()
        assert len({trace.text for trace in result.traces}) > 2
        assert len({text(await read(source, seed=seed)) for seed in range(2)}) == 1
