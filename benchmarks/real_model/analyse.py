"""What confidence, DeepConf and CoSQ are worth on the model that `record` recorded.

``python -m benchmarks.real_model.analyse OUT`` prints Markdown tables for the files under OUT,
whether or not the recording has ended. Intervals are 95%, from resampling the questions.
"""

import json
import math
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import fmean, median

import numpy as np

from asyncstop import DeepConf
from asyncstop.experiments import replay
from asyncstop.experiments.tables import Table
from asyncstop.rules import Weighted
from benchmarks.real_model.record import TRACES, recorded, verdicts

RESAMPLES = 2000


def estimate(statistic, items, spec, scale=1):
    """`statistic` of `items`, with its bootstrap interval, as text."""
    draws = np.random.default_rng(0).integers(len(items), size=(RESAMPLES, len(items)))
    if math.isnan(value := statistic(items)):
        return "n/a"
    low, high = np.nanpercentile([statistic([items[i] for i in d]) for d in draws], [2.5, 97.5])
    return f"{value * scale:{spec}} ({low * scale:{spec}} to {high * scale:{spec}})"


def auroc(scored):
    """The chance that a right answer outscores a wrong one, from (score, is right) pairs."""
    right, wrong = ([score for score, ok in scored if ok is side] for side in (True, False))
    return (
        (np.sign(np.subtract.outer(right, wrong)).mean() + 1) / 2 if right and wrong else math.nan
    )


def windows(trace, size):
    confidences = -np.mean(trace["top_logprobs"], axis=1)
    size = min(size, len(confidences))
    return np.convolve(confidences, np.ones(size) / size, "valid")


def confidence(mixed):
    """Whether each score ranks a question's right traces above its wrong ones."""
    scores = {
        "Lowest window (DeepConf's)": lambda trace, size: windows(trace, size).min(),
        "Last window": lambda trace, size: windows(trace, size)[-1],
        "Mean confidence": lambda trace, _: windows(trace, 1).mean(),
        "Mean logprob": lambda trace, _: fmean(trace["logprobs"]),
        "Length in tokens": lambda trace, _: trace["tokens"],
    }

    def within(line, score):
        size = DeepConf().window_for([trace["tokens"] for trace in line["traces"]])
        pairs = zip(line["traces"], verdicts(line), strict=True)
        return auroc([(score(trace, size), right) for trace, right in pairs])

    rows = [
        [name, estimate(fmean, [within(line, score) for line in mixed], ".2f")]
        for name, score in scores.items()
    ]
    return Table(f"{len(mixed)} questions with right and wrong traces", ["Score", "AUROC"], rows)


def policies(lines):
    """Each policy beside a plain vote of all of a question's traces."""
    every = {"stop": None, "schedule": "frugal"}
    tracked = every | {"prune": DeepConf.track(window=8)}
    short = {"warmup": 4, "window": 8}
    compared = {
        "One sample": every | {"max_traces": 1},
        "Plain vote": every,
        "Vote weighted by the lowest window": tracked | {"vote": Weighted("lowest")},
        "Vote weighted by mean confidence": tracked | {"vote": Weighted("mean")},
        "The same, of the top half only": tracked | {"vote": Weighted("mean", keep=0.5)},
        "DeepConf()": every | {"prune": DeepConf()},
        "DeepConf(warmup=4, keep=0.5)": every | {"prune": DeepConf(warmup=4, keep=0.5)},
        "DeepConf.high(warmup=4, window=8)": every | {"prune": DeepConf.high(**short)},
        "DeepConf.low(warmup=4, window=8)": every | {"prune": DeepConf.low(**short)},
        "Default stop rule": {"schedule": "frugal"},
        "Default stop rule and DeepConf()": {"schedule": "frugal", "prune": DeepConf()},
    }
    with tempfile.TemporaryDirectory() as folder:
        pool = Path(folder, "pool.jsonl")
        pool.write_text("".join(json.dumps(line) + "\n" for line in lines))
        found = replay(pool, compared, repeats=50, baselines=False, extract="number")

    def cell(figure, scale):
        value, low, high = (scale * each for each in (figure.value, figure.low, figure.high))
        return f"{value:z.1f} ({min(low, high):z.1f} to {max(low, high):z.1f})"

    rows = [
        [r.policy, f"{100 * r.accuracy.value:.1f}", cell(r.lost, -1), cell(r.tokens, 100)]
        for r in found
    ]
    header = ["Policy", "Accuracy, %", "Gain over the plain vote", "Tokens, %"]
    return Table(f"{len(lines)} questions with {TRACES} traces", header, rows)


def vote(line):
    """The commonest of the sampled letters, and its share."""
    letters = [each["answer"] for each in line["votes"]]
    [(letter, count)] = Counter(filter(None, letters)).most_common(1) or [(None, 0)]
    return letter, count / len(letters)


def mean_score(line):
    return fmean([need["score"] or 0 for need in line["cosq"]["needs"]] or [0])


def abstention(lines):
    """Each way of answering or abstaining, beside the plain vote."""

    def cosq(threshold, score=lambda line: line["cosq"]["score"], answer="cosq"):
        return lambda line: line[answer]["answer"] if round(score(line), 9) >= threshold else None

    methods = {
        "Plain vote of 8": lambda line: vote(line)[0],
        "One greedy answer": lambda line: line["plain"]["answer"],
        "One answer that may decline": lambda line: line["declining"]["answer"],
        "Vote that answers only if unanimous": lambda line: (
            vote(line)[0] if vote(line)[1] == 1 else None
        ),
        **{f"CoSQ, minimum {t}": cosq(t) for t in (0, 0.8, 0.9)},
        "CoSQ, mean 0.9": cosq(0.9, mean_score),
        "CoSQ, minimum 0.8, gate_only": cosq(0.8, answer="plain"),
    }

    def accuracy(rows, side=0):
        answered = [row[side] == row[2] for row in rows if row[side] is not None]
        return fmean(answered) if answered else math.nan

    table = []
    for name, answer in methods.items():
        rows = [(answer(line), vote(line)[0], line["gold"]) for line in lines]
        coverage = fmean(row[0] is not None for row in rows)
        gain = estimate(lambda rows: accuracy(rows) - accuracy(rows, 1), rows, "z.1f", 100)
        table.append([name, f"{100 * coverage:.0f}", f"{100 * accuracy(rows):.1f}", gain])
    header = ["Method", "Answered, %", "Right, % of answered", "Gain over the plain vote"]
    return Table(f"{len(lines)} TruthfulQA questions", header, table)


def scores(lines):
    """Whether each score ranks right answers above wrong ones, across questions."""
    answered = [line for line in lines if line["cosq"]["answer"]]
    scored = {
        "CoSQ's minimum": [
            (q["cosq"]["score"], q["cosq"]["answer"] == q["gold"]) for q in answered
        ],
        "CoSQ's mean": [(mean_score(q), q["cosq"]["answer"] == q["gold"]) for q in answered],
        "The vote's agreement": [(vote(q)[1], vote(q)[0] == q["gold"]) for q in lines],
    }
    rows = [[name, estimate(auroc, pairs, ".2f")] for name, pairs in scored.items()]
    return Table("Scores on TruthfulQA", ["Score", "AUROC"], rows)


def main(out):
    lines = recorded(Path(out, "gsm8k.jsonl"))
    full = [line for line in lines if len(line["traces"]) == TRACES]
    length = median(trace["tokens"] for line in full for trace in line["traces"])
    print(f"GSM8K: {len(lines)} questions tried, {len(full)} hard; median trace {length} tokens.")
    mixed = [line for line in full if any(verdicts(line))]
    questions = list({q["id"]: q for q in recorded(Path(out, "truthfulqa.jsonl"))}.values())
    needs = [need for line in questions for need in line["cosq"]["needs"]]
    print("Probes:", dict(Counter(need["state"] for need in needs)))
    print("Their scores:", sorted(Counter(need["score"] or 0 for need in needs).items()))
    bill = {n: round(fmean(q["cosq"][n] for q in questions)) for n in ("tokens", "prompt_tokens")}
    print("A run of CoSQ:", bill)
    for table in (confidence(mixed), policies(full), abstention(questions), scores(questions)):
        print(f"\n{table.as_markdown()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
