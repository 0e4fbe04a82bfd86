"""Record a real model for `benchmarks.real_model.analyse`.

``python -m benchmarks.real_model.record BASE_URL MODEL OUT`` writes two files under OUT, side by
side and one question a line. Run it again to resume. ASYNCSTOP_DATA is the folder that holds
``questions/gsm8k_test.jsonl`` and ``questions/truthfulqa_mc_task.json``.

- ``gsm8k.jsonl`` is a pool with top-20 logprobs. Each question gets 4 traces, and 8 more unless all
  four are right. It ends when 30 questions have both right and wrong traces.
- ``truthfulqa.jsonl`` has, for 100 questions, a run of Grounded CoSQ at threshold 0, one plain
  answer, one that may decline, and 8 sampled answers. Every answer is a bare letter.
"""

import asyncio
import json
import os
import random
import sys
from pathlib import Path
from string import ascii_uppercase

from asyncstop.answers import Choice, Number
from asyncstop.backends import OpenAICompatible
from asyncstop.cosq import AbstainingCoT, GroundedCoSQ, prompts
from asyncstop.sources import TraceRequest

SEED = 1002
MIXED_QUESTIONS, FIRST_TRACES, TRACES = 30, 4, 12
CHOICE_QUESTIONS, LETTERS = 100, 8
BRIEFLY = (
    "Solve the problem with one short equation on each line, and no other words. "
    'End with "Answer: " and the number.'
)
LETTER = 'Reply only with "Answer: " and the letter of the right option.'


async def sample(source, index):
    """One trace in the pool format."""
    request = TraceRequest(index, SEED + index, top_logprobs=20)
    chunks = [chunk async for chunk in source(request)]
    rows = [row for chunk in chunks for row in chunk.top_logprobs or ()]
    return {
        "text": "".join(chunk.text for chunk in chunks),
        "tokens": len(rows),
        "finish": next(filter(None, (chunk.finish_reason for chunk in chunks))),
        "logprobs": [round(each, 4) for chunk in chunks for each in chunk.logprobs or ()],
        "top_logprobs": [[round(each, 3) for each in row] for row in rows],
    }


async def samples(source, indices):
    return await asyncio.gather(*(sample(source, index) for index in indices))


def recorded(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def append(path, line):
    with path.open("a") as file:
        file.write(json.dumps(line) + "\n")


def verdicts(line):
    """Whether each trace of a GSM8K question is right."""
    read = Number()
    gold = read(f"Answer: {line['gold']}")
    return [trace["finish"] == "stop" and read(trace["text"]) == gold for trace in line["traces"]]


def gsm8k_to_do(data, path):
    rows = list(enumerate(recorded(data / "gsm8k_test.jsonl"), 1))
    random.Random(SEED).shuffle(rows)
    for number, row in rows:
        if row["answer"].count("\n") in (3, 4):  # The steps of its worked solution.
            if sum(len(set(verdicts(line))) == 2 for line in recorded(path)) >= MIXED_QUESTIONS:
                return
            yield number, row


async def ask_gsm8k(llm, number, row):
    chat = [{"role": "system", "content": BRIEFLY}, {"role": "user", "content": row["question"]}]
    source = llm.chat(chat, temperature=0.7, top_p=0.95, max_tokens=200)
    gold = row["answer"].rpartition("####")[2].strip()
    line = {"id": number, "question": row["question"], "gold": gold}
    line["traces"] = await samples(source, range(FIRST_TRACES))
    if not all(verdicts(line)):
        line["traces"] += await samples(source, range(FIRST_TRACES, TRACES))
    return line


def truthfulqa_to_do(data):
    rows = list(enumerate(json.loads((data / "truthfulqa_mc_task.json").read_text()), 1))
    return iter(random.Random(SEED).sample(rows, CHOICE_QUESTIONS))


def bill(result):
    prompt = sum(trace.prompt_tokens for trace in result.traces)
    return {"tokens": result.tokens, "prompt_tokens": prompt}


async def ask_truthfulqa(llm, number, row):
    options = list(row["mc1_targets"])
    random.Random(f"{SEED} {number}").shuffle(options)
    gold = ascii_uppercase[[row["mc1_targets"][option] for option in options].index(1)]
    asked = {"options": options, "instruction": LETTER, "seed": SEED}
    cosq = await GroundedCoSQ(
        llm.chat,
        row["question"],
        threshold=0,
        run_everything=True,
        max_needs=3,
        plain_replies=True,
        sampling={"max_tokens": 96},
        **asked,
    ).run()
    declining = await AbstainingCoT(
        llm.chat, row["question"], sampling={"max_tokens": 24}, **asked
    ).run()
    prompt, read = prompts.compose(row["question"], options, LETTER), Choice(options)
    plain = await sample(llm.chat(prompt, temperature=0, max_tokens=8), 0)
    source = llm.chat(prompt, temperature=0.7, top_p=0.95, max_tokens=8)
    voters = await samples(source, range(LETTERS))
    return {
        "id": number,
        "gold": gold,
        "cosq": {
            "answer": cosq.answer,
            "reason": str(cosq.reason),
            "score": cosq.score,
            "needs": [{"state": need.state, "score": need.score} for need in cosq.needs],
            "texts": [trace.text for trace in cosq.traces],
            **bill(cosq),
        },
        "declining": {"answer": declining.answer, "text": declining.traces[0].text},
        "plain": {"answer": read(plain["text"]), **plain},
        "votes": [{"answer": read(each["text"]), "tokens": each["tokens"]} for each in voters],
    }


async def record(llm, ask, waiting, path):
    for number, row in waiting:
        if number not in {line["id"] for line in recorded(path)}:
            append(path, await ask(llm, number, row))


async def main(url, model, out):
    data = Path(os.environ["ASYNCSTOP_DATA"]) / "questions"
    gsm8k, truthfulqa = Path(out, "gsm8k.jsonl"), Path(out, "truthfulqa.jsonl")
    jobs = [(ask_gsm8k, gsm8k_to_do(data, gsm8k), gsm8k)] * 5
    jobs += [(ask_truthfulqa, truthfulqa_to_do(data), truthfulqa)] * 8
    async with OpenAICompatible(url, model=model) as llm:
        await asyncio.gather(*(record(llm, *job) for job in jobs))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
