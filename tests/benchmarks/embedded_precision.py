"""Accuracy and confidences of the embedded model's default precision, against float32.

Run as ``python -m tests.benchmarks.embedded_precision POOL``, for the questions and gold answers of
a recorded pool. Both precisions answer each greedily, and confidences are compared on the tokens
up to where their replies part.
"""

import argparse
import asyncio
import gzip
import json
from itertools import takewhile
from statistics import correlation, fmean

from asyncstop._confidence import token_confidence
from asyncstop.answers import Number, same_answer
from asyncstop.backends._embedded.backend import DEFAULT_MODEL, Embedded
from asyncstop.sources import TraceRequest
from tests.benchmarks.embedded import MAX_TOKENS, few_shot


async def replies(model, dtype, questions):
    async def read(question):
        source = llm.chat(few_shot(question), temperature=0, max_tokens=MAX_TOKENS)
        return [chunk async for chunk in source(TraceRequest(0, 0, top_logprobs=20))]

    async with Embedded(model, device="cpu", dtype=dtype) as llm:
        return await asyncio.gather(*map(read, questions))


async def is_right(chunks, gold):
    answer = Number()("".join(chunk.text for chunk in chunks))
    return await same_answer(Number(), answer, gold)


def confidence(chunk):
    return token_confidence(chunk.top_logprobs[0], 20)


async def main(pool, model):
    with gzip.open(pool) as lines:
        rows = [json.loads(line) for line in lines]
    questions = [row["question"] for row in rows]
    exact, default = [await replies(model, dtype, questions) for dtype in ("float32", None)]

    marks, pairs, same = [], [], 0
    for row, *both in zip(rows, exact, default, strict=True):
        marks.append(tuple([await is_right(chunks, str(row["gold"])) for chunks in both]))
        shared = list(
            takewhile(lambda pair: pair[0].text == pair[1].text, zip(*both, strict=False))
        )
        pairs += [tuple(map(confidence, pair)) for pair in shared]
        same += len(shared) == len(both[0])
    right = [sum(column) for column in zip(*marks, strict=True)]
    print(f"{len(rows)} questions: float32 gets {right[0]} right, the default {right[1]}")
    print(f"{same} replies are the same; {sum(a != b for a, b in marks)} differ in being right")
    print(
        f"{len(pairs)} tokens: mean confidence {fmean(a for a, _ in pairs):.2f}, "
        f"mean difference {fmean(b - a for a, b in pairs):+.4f}, "
        f"mean gap {fmean(abs(b - a) for a, b in pairs):.3f}, "
        f"correlation {correlation(*zip(*pairs, strict=True)):.5f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pool")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    asyncio.run(main(**vars(parser.parse_args())))
