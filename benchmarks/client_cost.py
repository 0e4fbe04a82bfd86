"""Client CPU for each top-20 token: the whole controller against a bare loop over the openai SDK.

Run as ``python -m benchmarks.client_cost``. Each figure is the median of its rounds.
"""

import asyncio
import statistics
import time

import aiohttp
import msgspec
import openai

from asyncstop import Controller, DeepConf
from asyncstop.backends import OpenAIClient, OpenAICompatible
from benchmarks.firehose import firehose, order

ROUNDS = 3
CASES = {
    "40 streams of 1,000 tokens, 40 a second": (40, {"tokens": 1000, "interval": 0.025}),
    "40 streams of 300 tokens, 40 a second": (40, {"tokens": 300, "interval": 0.025}),
    "128 streams of 1,000 tokens, 40 a second": (128, {"tokens": 1000, "interval": 0.025}),
    "64 streams of 1,000 tokens, unpaced": (64, {"tokens": 1000}),
}


async def vote(llm, streams, prompt):
    """Every token goes through DeepConf's sliding window; no trace is dropped."""
    prune = DeepConf(threshold=0.1, window=128)
    controller = Controller(
        llm.chat(prompt), stop=None, prune=prune, max_traces=streams, schedule="eager"
    )
    result = await controller.run()
    assert all(trace.status == "finished" for trace in result.traces)
    return result.tokens


async def sdk_loop(client, streams, prompt):
    async def one():
        stream = await client.chat.completions.create(
            model="m", messages=prompt, stream=True, logprobs=True, top_logprobs=20
        )
        count = 0
        async for _ in stream:
            count += 1
        return count

    return sum(await asyncio.gather(*(one() for _ in range(streams))))


class Token(msgspec.Struct, gc=False):
    logprob: float
    top_logprobs: "list[Token] | None" = None


class Choice(msgspec.Struct, gc=False):
    delta: dict[str, str]
    logprobs: dict[str, list[Token]]


class Event(msgspec.Struct, gc=False):
    choices: list[Choice]


async def bare_loop(session, streams, prompt):
    """Decode each event with aiohttp and msgspec as it comes, and do nothing with it."""
    decode = msgspec.json.Decoder(Event).decode

    async def one():
        count, rest = 0, b""
        async with session.post("chat/completions", json={"messages": prompt}) as response:
            async for data in response.content.iter_any():
                *events, rest = (rest + data).split(b"\n\n")
                count += sum(bool(decode(each[5:])) for each in events if each != b"data: [DONE]")
        return count

    return sum(await asyncio.gather(*(one() for _ in range(streams))))


async def microseconds(read, client, streams, **fields):
    start = time.process_time()
    tokens = await read(client, streams, order(**fields))
    assert tokens == streams * fields["tokens"]
    return (time.process_time() - start) / tokens * 1e6


async def compare(title, cases):
    rounds = [
        [await microseconds(*how, **fields) for _, how, fields in cases] for _ in range(ROUNDS)
    ]
    costs = [statistics.median(column) for column in zip(*rounds, strict=True)]
    print(title)
    for (name, *_), cost in zip(cases, costs, strict=True):
        print(f"  {name:<34}{cost:7.1f} µs a token, first row / this = {costs[0] / cost:.2f}")


async def main(url):
    async with (
        OpenAICompatible(url, model="m") as llm,
        openai.AsyncOpenAI(base_url=url, api_key="none") as client,
        aiohttp.ClientSession(f"{url}/", connector=aiohttp.TCPConnector(limit=0)) as session,
    ):
        readers = {
            "openai SDK, typed chunks": (sdk_loop, client),
            "Controller on OpenAICompatible": (vote, llm),
            "Controller on OpenAIClient": (vote, OpenAIClient(client, model="m")),
            "aiohttp and msgspec alone": (bare_loop, session),
        }
        for how in readers.values():
            await microseconds(*how, 64, tokens=5)
        for title, (streams, fields) in CASES.items():
            await compare(title, [(name, (*how, streams), fields) for name, how in readers.items()])


if __name__ == "__main__":
    with firehose() as (url, _):
        asyncio.run(main(url))
