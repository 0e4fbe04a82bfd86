"""From a labelled run, or samples from elsewhere, to a `Calibration`."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

import msgspec
import scipy

from asyncstop import _checks
from asyncstop._voting.settings import VoteSettings
from asyncstop.errors import AsyncstopError
from asyncstop.experiments._calibration.agreement import (
    agreement_range,
    ended_in_order,
    lost_traces,
)
from asyncstop.experiments._calibration.bound import Bound, choose_threshold, fewest_answers
from asyncstop.experiments._calibration.calibration import (
    Calibration,
    ScoreName,
    advice,
    floor_of,
    settings_of,
    vote_settings,
    without_credentials,
)
from asyncstop.experiments._replay.as_run import played_run
from asyncstop.experiments._replay.scored import PathLike, Questions, Samples
from asyncstop.experiments._running.store import MANIFEST, Record, StoredRun, read_run
from asyncstop.results import Reason
from asyncstop.rules import DeepConf
from asyncstop.strategies import Strategy


class NoThreshold(AsyncstopError):
    """No threshold can be shown to keep the error within alpha. The message says why."""


class _Answer(NamedTuple):
    """The least and the most that an answer's score can be, and whether it is wrong."""

    low: float
    high: float
    wrong: bool


def calibrate(
    folder: PathLike,
    *,
    alpha: float,
    delta: float = 0.1,
    score: ScoreName | None = None,
    condition: str | None = None,
    strategy: Strategy | None = None,
    model: str | None = None,
    questions: Questions | None = None,
) -> Calibration:
    """The lowest threshold whose error is at most `alpha`, with probability 1 - `delta`.

    Each question with a gold answer counts once: in its first repeat, and under one of its ids.

    Args:
        folder: A finished run, or samples that `replay` can read. Thresholds below a run's own
            are not tried.
        score: By default CoSQ's; else confidence, if the run's `abstain` reads it; else agreement.
        condition: Which one to calibrate, if the run has several.
        strategy: For samples: the rules to vote under, and the prompt and sampling that made them.
        model: For samples: the name by which their model will be asked. By default, the log's.
        questions: For samples: a data set that has their gold answers.

    Raises:
        NoThreshold: None qualifies.
        ValueError: The run cannot support the guarantee; the message gives the fix.
    """
    _checks.within("alpha", alpha, "(0, 1)")
    _checks.within("delta", delta, "(0, 1)")
    run = _labelled_run(folder, score, strategy, model, questions)
    manifest = run.manifest
    if condition is None:
        condition, *others = manifest.conditions
        if others:
            names = ", ".join(manifest.conditions)
            raise ValueError(f"choose one of the run's conditions with --condition: {names}")
    _checks.one_of("condition", condition, manifest.conditions)
    strategy = run.conditions[condition]
    strategy = msgspec.structs.replace(strategy, sampling=without_credentials(strategy.sampling))
    settings = settings_of(strategy)
    vote = vote_settings(strategy.arguments())
    score = _checked_score(score, settings, vote)
    if strategy.prune == "track" and not strategy.preset:  # Later runs need not record.
        strategy = msgspec.structs.replace(strategy, prune=None)

    distinct = _distinct_answers(run, condition, score, vote)
    answers = [answer for answer in distinct if answer]
    floor = floor_of(score, settings)
    # Where a score is only bounded, assume the worst: that can only raise each p-value.
    scores = [answer.high if answer.wrong else answer.low for answer in answers]
    wrong = [answer.wrong for answer in answers]
    bound = choose_threshold(scores, wrong, alpha=alpha, delta=delta, floor=floor)
    bounded = sum(answer.low < answer.high for answer in answers)
    if bound is None or not bound.passed:
        why = _why_not(bound, len(answers), len(distinct), alpha, delta)
        raise NoThreshold(" ".join([why, *advice(score, settings, bounded)]))
    return Calibration(
        score=score,
        threshold=bound.threshold,
        alpha=alpha,
        delta=delta,
        model=manifest.model,
        revision=manifest.revision,
        policy=strategy,
        data=manifest.data,
        questions=len(distinct),
        coverage=sum(answer.low >= bound.threshold for answer in answers) / len(distinct),
        answered=bound.answered,
        errors=bound.errors,
        bounded=bounded,
    )


def _labelled_run(
    path: PathLike,
    score: str | None,
    strategy: Strategy | None,
    model: str | None,
    questions: Questions | None,
) -> StoredRun:
    """The run at `path`, or the one that `strategy` would have made of the samples there.

    Raises:
        ValueError: The samples cannot stand in for such a run; the message gives the fix.
    """
    if Path(path, MANIFEST).is_file():
        if strategy or model or questions:
            raise ValueError(
                "a run has its own model, policy and questions: those flags are only for samples"
            )
        return read_run(path)
    strategy = strategy or Strategy()
    if strategy.strategy not in ("vote", "majority"):
        raise ValueError(f"samples can be calibrated for a vote, not for {strategy.strategy}")
    arguments = strategy.arguments()
    samples = Samples([path], strategy.extract, questions, [arguments.get("vote")])
    budget = arguments.get("max_traces", samples.budget)
    if short := samples.shorter_than(budget):
        raise ValueError(
            f"{short}, and a smaller vote would score differently: "
            "sample them again, or lower --max-traces"
        )
    # With `abstain` a vote waits for its traces in order, so its scores are exact.
    strategy = msgspec.structs.replace(
        strategy,
        max_traces=budget,
        abstain=strategy.abstain or ("confidence" if score == "confidence" else "agreement"),
        extract="math" if "math" in samples.extractors else strategy.extract,
    )
    run = played_run(samples, str(path), {"vote": strategy})
    if not (model := model or run.manifest.model):
        raise ValueError(f"{path} does not say which model made its samples: name it with --model")
    return replace(run, manifest=msgspec.structs.replace(run.manifest, model=model))


def _checked_score(
    score: ScoreName | None, settings: Mapping[str, Any], vote: VoteSettings
) -> ScoreName:
    """The score to calibrate, if a later run with a threshold would score as this one did."""
    if timed := [name for name in ("deadline", "token_budget") if settings[name] is not None]:
        raise ValueError(
            f"a run that {timed[0]} can cut short has scores that depend on the server's speed: "
            f"run again without --{timed[0].replace('_', '-')}"
        )
    if vote.by_finish:
        raise ValueError(
            "votes counted as they finish have scores that depend on the server's speed: "
            "run again without --order finish and --stop first"
        )
    if settings["strategy"] == "cot-abstain":
        raise ValueError("cot-abstain has no score to calibrate: run a form of CoSQ, or a vote")
    gated, confident = "threshold" in settings, settings["abstain"].min_confidence is not None
    score = score or ("cosq" if gated else "confidence" if confident else "agreement")
    _checks.one_of("score", score, get_args(ScoreName))
    if gated != (score == "cosq"):
        fits = "cosq" if gated else "agreement or confidence"
        raise ValueError(f"the score of {settings['strategy']} is {fits}, not {score}")
    # Reading confidence makes a vote wait for the warm-up to choose its window.
    deepconf = vote.prune if isinstance(vote.prune, DeepConf) else None
    window_fixed = deepconf and (deepconf.window or deepconf.threshold is not None)
    if score == "confidence" and not (vote.needs or window_fixed):
        raise ValueError(
            "this run did not measure confidence as a calibrated one would: "
            "run again with --abstain confidence"
        )
    if score == "agreement" and vote.max_traces == 1:
        raise ValueError(
            "one sample always agrees with itself: run a vote, or use --abstain confidence"
        )
    return score


def _distinct_answers(
    run: StoredRun, condition: str, score: ScoreName, vote: VoteSettings
) -> list[_Answer | None]:
    """The answer to each distinct labelled question; None where none was given."""
    found: dict[tuple[bytes, str], _Answer | None] = {}
    finished = failed = 0
    for record in run.records():
        if record.condition == condition and record.repeat == 0:
            failed += record.outcome == "failed"
            finished += record.outcome != "failed"
            if record.gold:
                asked = [record.question or record.id, sorted(record.options), *record.history]
                digest = hashlib.sha256(json.dumps(asked).encode()).digest()
                found[digest, record.id] = _answer(record, score, vote)
    if finished < (planned := run.manifest.questions):
        raise ValueError(
            f"only {finished:,} of the run's {planned:,} questions have finished "
            f"({failed:,} failed), and the rest may be the hard ones: give the same run command "
            "again to complete it"
        )
    if not found:
        raise ValueError("calibration needs gold answers, and this run's questions have none")
    # In order of a hash, so that neither the file's order nor the finish order picks the pilots.
    return list({digest: found[digest, id] for digest, id in sorted(found)}.values())


def _answer(record: Record, score: ScoreName, vote: VoteSettings) -> _Answer | None:
    if record.outcome not in ("correct", "wrong"):
        return None
    wrong = record.outcome == "wrong"
    if not wrong and _might_be_withheld(record, vote):
        return None
    if score == "agreement":
        return _Answer(*agreement_range(record, vote), wrong)
    if score == "confidence":
        value = record.confidence or 0.0
        low, high = (value, value) if ended_in_order(record, vote) else (0.0, math.inf)
        return _Answer(low, high, wrong)
    if record.score is None:
        raise ValueError(
            "this run passed its gate before every need was scored: run again with --run-everything"
        )
    return _Answer(record.score, record.score, wrong)


def _might_be_withheld(record: Record, vote: VoteSettings) -> bool:
    """Whether a calibrated vote might abstain at any threshold, although this one answered."""
    if record.version == 1 and record.tally and vote.abstain and vote.abstain.undecided:
        return lost_traces(record) > record.tally[0].votes  # Version 1 called that decided.
    return record.reason == Reason.COPIES


def _why_not(bound: Bound | None, answers: int, questions: int, alpha: float, delta: float) -> str:
    opening = f"no threshold qualifies for alpha {alpha:g} and delta {delta:g}."
    if bound is None or answers < fewest_answers(alpha, delta):
        return (
            f"{opening} The run answered {answers:,} of {questions:,} distinct labelled questions, "
            f"and even with no errors it takes {fewest_answers(alpha, delta):,} answers. "
            "Run more questions, or raise alpha."
        )
    errors, answered = bound.errors, bound.answered
    right = answered - errors
    limit = scipy.stats.beta.isf(bound.level, errors + 1, right) if right else 1.0
    cure = "More questions may show it." if errors < alpha * answered else "Raise alpha."
    return (
        f"{opening} The nearest was {bound.threshold:g}, where {errors:,} of {answered:,} tested "
        f"answers are wrong, which bounds the error only by {limit:.1%}. {cure}"
    )
