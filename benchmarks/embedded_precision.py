"""Accuracy and confidences of the embedded model's mixed precision, against float32.

Run as ``python -m benchmarks.embedded_precision POOL``, for the questions and gold answers of
a recorded pool. Both precisions answer each greedily, and confidences are compared on the tokens
up to where their replies part. On a CPU with no bfloat16 units, mixed precision is imitated by
rounding what goes into and comes out of each linear layer.
"""

import argparse
import asyncio
import gzip
import json
from itertools import takewhile
from statistics import correlation, fmean

import torch
from transformers import AutoModelForCausalLM

from asyncstop.answers import Number, same_answer
from asyncstop.backends._embedded.backend import DEFAULT_MODEL, Embedded
from asyncstop.backends._embedded.loading import has_bfloat16_units
from asyncstop.rules.confidence import token_confidence
from asyncstop.sources import TraceRequest
from benchmarks.embedded import MAX_TOKENS, few_shot


def in_mixed_precision(name):
    if has_bfloat16_units():
        return Embedded(name, device="cpu")
    model = AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16").float()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear) and layer is not model.get_output_embeddings():
            layer.register_forward_pre_hook(lambda _, given: given[0].bfloat16().float())
            layer.register_forward_hook(lambda _, given, product: product.bfloat16().float())
    return Embedded(model, tokenizer=name)


async def replies(llm, questions):
    async def read(question):
        source = llm.chat(few_shot(question), temperature=0, max_tokens=MAX_TOKENS)
        return [chunk async for chunk in source(TraceRequest(0, 0, top_logprobs=20))]

    async with llm:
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
    exact = await replies(Embedded(model, device="cpu", dtype="float32"), questions)
    mixed = await replies(in_mixed_precision(model), questions)

    marks, pairs, same = [], [], 0
    for row, *both in zip(rows, exact, mixed, strict=True):
        marks.append(tuple([await is_right(chunks, str(row["gold"])) for chunks in both]))
        shared = list(
            takewhile(lambda pair: pair[0].text == pair[1].text, zip(*both, strict=False))
        )
        pairs += [tuple(map(confidence, pair)) for pair in shared]
        same += len(shared) == len(both[0])
    right = [sum(column) for column in zip(*marks, strict=True)]
    print(f"{len(rows)} questions: float32 gets {right[0]} right, mixed {right[1]}")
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
