"""Useful tokens a second: `Embedded` against `model.generate(num_return_sequences=16)`.

Both sides use the same loaded weights, prompt and sampling settings, and take turns. A useful
token is one up to and including a reply's end token; padding after it is not.
"""

import argparse
import asyncio
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from asyncstop.backends._embedded.backend import DEFAULT_MODEL, Embedded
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


def with_embedded(model, tokenizer, messages):
    async def count(source, seed):
        return sum([chunk.tokens async for chunk in source(TraceRequest(seed, seed, 20))])

    async def run():
        async with Embedded(model, tokenizer=tokenizer) as llm:
            source = llm.chat(messages, max_tokens=MAX_TOKENS, **SAMPLING)
            return sum(await asyncio.gather(*(count(source, seed) for seed in range(SAMPLES))))

    return asyncio.run(run())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    model.generate(**tokenizer("Warm up", return_tensors="pt"), max_new_tokens=2)
    torch.manual_seed(0)

    tokens = dict.fromkeys([with_generate, with_embedded], 0)
    seconds = dict.fromkeys(tokens, 0.0)
    for question in QUESTIONS:
        for side in tokens:
            start = time.perf_counter()
            tokens[side] += side(model, tokenizer, few_shot(question))
            seconds[side] += time.perf_counter() - start
    rate = {side: tokens[side] / seconds[side] for side in tokens}
    print(f"{options.model}, {options.dtype}, {torch.get_num_threads()} threads")
    for side in tokens:
        print(f"{side.__name__}: {tokens[side]} tokens, {seconds[side]:.1f} s, {rate[side]:.1f}/s")
    print(f"ratio: {rate[with_embedded] / rate[with_generate]:.2f} (target: 1.5)")


if __name__ == "__main__":
    main()
