"""Useful tokens a second: `Embedded` against `model.generate(num_return_sequences=16)`.

Every side has the same model, prompt and sampling settings, and they take turns. A useful token is
one up to and including a reply's end token; padding after it is not. With ``--threads 1`` the clock
is CPU time, which other programs disturb less.
"""

import argparse
import asyncio
import time
from collections import Counter
from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from asyncstop.backends._embedded.backend import DEFAULT_MODEL, Embedded
from asyncstop.backends._embedded.loading import has_bfloat16_units
from asyncstop.sources import TraceRequest

SAMPLES = 16
MAX_TOKENS = 128
SAMPLING = {"temperature": 0.7, "top_p": 0.95, "top_k": 0}
EXAMPLES = {
    "A ferry has 4 decks with 25 seats on each. 37 seats are taken. How many are free?": (
        "The ferry has 4 * 25 = 100 seats. With 37 taken, 100 - 37 = 63 are free.\nAnswer: 63"
    ),
    "Ines picks 18 plums and her brother picks 12. They share them equally among 5 bowls. "
    "How many plums go in each bowl?": (
        "Together they pick 18 + 12 = 30 plums. Each bowl gets 30 / 5 = 6 plums.\nAnswer: 6"
    ),
    "A pen costs 3 dollars and a notebook costs 7 dollars. What do 4 pens and 2 notebooks cost?": (
        "The pens cost 4 * 3 = 12 dollars. The notebooks cost 2 * 7 = 14 dollars. "
        "In all that is 12 + 14 = 26 dollars.\nAnswer: 26"
    ),
}
QUESTIONS = [
    "A baker makes 6 trays of 8 rolls and sells 19 rolls. How many rolls are left?",
    "A library lends 14 books on Monday and twice as many on Tuesday. 9 books come back on "
    "Wednesday. How many books are still out?",
]


def few_shot(question):
    messages = []
    for asked, worked in EXAMPLES.items():
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": worked}]
    return [*messages, {"role": "user", "content": question}]


def with_generate(model, tokenizer, messages):
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(
        **inputs,
        do_sample=True,
        num_return_sequences=SAMPLES,
        max_new_tokens=MAX_TOKENS,
        **SAMPLING,
    )
    end = tokenizer.eos_token_id
    replies = output[:, inputs.input_ids.shape[1] :].tolist()
    return sum(reply.index(end) + 1 if end in reply else len(reply) for reply in replies)


def with_embedded(llm, messages):
    async def count(source, seed):
        return sum([chunk.tokens async for chunk in source(TraceRequest(seed, seed, 20))])

    async def run():
        source = llm.chat(messages, max_tokens=MAX_TOKENS, **SAMPLING)
        return sum(await asyncio.gather(*(count(source, seed) for seed in range(SAMPLES))))

    return asyncio.run(run())


def loaded_sides(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    both = has_bfloat16_units()  # Without them, float32 is the default and the faster.
    for dtype in ("float32", "bfloat16")[: 1 + both]:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        model.generate(**tokenizer("Warm up", return_tensors="pt"), max_new_tokens=2)
        yield f"generate, {dtype}", partial(with_generate, model, tokenizer)
    for dtype in (None, "float32")[: 1 + both]:
        llm = Embedded(name, device="cpu", dtype=dtype)
        asyncio.run(llm.__aenter__())
        yield f"Embedded, {dtype or 'default'}", partial(with_embedded, llm)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    clock = time.process_time if options.threads == 1 else time.perf_counter
    sides = dict(loaded_sides(options.model))
    torch.manual_seed(0)

    tokens, seconds = Counter(), Counter()
    for question in QUESTIONS:
        for name, side in sides.items():
            start = clock()
            tokens[name] += side(few_shot(question))
            seconds[name] += clock() - start
    rates = {name: tokens[name] / seconds[name] for name in sides}
    print(f"{options.model}, {options.threads} threads")
    for name, rate in rates.items():
        ratio = rate / rates["generate, float32"]
        print(f"{name:<20}{tokens[name]:6} tokens{rate:7.1f} a second{ratio:6.2f} times")


if __name__ == "__main__":
    main()
