"""From a labelled run to a `Calibration`."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple, get_args

import msgspec
from scipy import stats

from asyncstop import _checks
from asyncstop._voting.settings import VoteSettings
from asyncstop.errors import AsyncstopError
from asyncstop.experiments._calibration import policy
from asyncstop.experiments._calibration.agreement import agreement_range, left_a_gap
from asyncstop.experiments._calibration.bound import Bound, choose_threshold, fewest_answers
from asyncstop.experiments._calibration.file import Calibration, ScoreName
from asyncstop.experiments._running.store import (
    Manifest,
    Record,
    read_config,
    read_manifest,
    read_records,
)
from asyncstop.rules.stopping import as_stop
from asyncstop.strategies import Strategy


class NoThreshold(AsyncstopError):
    """No threshold can be shown to keep the error within alpha. The message says why."""


class _Answer(NamedTuple):
    low: float
    high: float
    wrong: bool


def calibrate(
    folder: str | PathLike[str],
    *,
    alpha: float,
    delta: float = 0.1,
    score: ScoreName | None = None,
    condition: str | None = None,
) -> Calibration:
    """The lowest threshold whose error is at most `alpha`, with probability 1 - `delta`.

    Each question with a gold answer counts once: in its first repeat, and under one of its ids.

    Args:
        folder: A finished run. Thresholds below its own are not tried.
        score: By default CoSQ's; else confidence, if the run's `abstain` reads it; else agreement.
        condition: Which one to calibrate, if the run has several.

    Raises:
        NoThreshold: None qualifies.
        ValueError: The run cannot support the guarantee; the message gives the fix.
    """
    _checks.within("alpha", alpha, "(0, 1)")
    _checks.within("delta", delta, "(0, 1)")
    manifest = read_manifest(folder)
    condition = _only(manifest.conditions) if condition is None else condition
    _checks.one_of("condition", condition, manifest.conditions)
    strategy = msgspec.convert(read_config(folder)["conditions"][condition], Strategy)
    strategy = msgspec.structs.replace(strategy, sampling=policy.public(strategy.sampling))
    settings = policy.of_strategy(strategy)
    vote = policy.vote_settings(policy.vote_arguments(strategy))
    score = _checked_score(score, settings, vote)
    if strategy.prune == "track" and not strategy.preset:  # Later runs need not record.
        strategy = msgspec.structs.replace(strategy, prune=None)

    # In order of a hash, so that neither the file's order nor the finish order picks the pilots.
    found = sorted(_questions(folder, manifest, condition, score, vote), key=lambda pair: pair[:2])
    questions = {digest: answer for digest, _, answer in found}
    if not questions:
        raise ValueError("calibration needs gold answers, and this run's questions have none")
    answers = [answer for answer in questions.values() if answer]
    floor = _floor(score, settings)
    # Where a score is only bounded, assume the worst: that can only raise each p-value.
    scores = [answer.high if answer.wrong else answer.low for answer in answers]
    wrong = [answer.wrong for answer in answers]
    bound = choose_threshold(scores, wrong, alpha=alpha, delta=delta, floor=floor)
    bounded = sum(answer.low < answer.high for answer in answers)
    if bound is None or not bound.passed:
        why = _why_not(bound, len(answers), len(questions), alpha, delta)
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
        questions=len(questions),
        coverage=sum(answer.low >= bound.threshold for answer in answers) / len(questions),
        answered=bound.answered,
        errors=bound.errors,
        bounded=bounded,
    )


def advice(score: ScoreName, settings: Mapping[str, Any], bounded: int) -> Iterator[str]:
    """How another run could give a threshold with more coverage."""
    flag = "--threshold 0" if score == "cosq" else f"--abstain {score}"
    if floor := _floor(score, settings):
        yield f"The run withheld answers below {floor:g}; one with {flag} lets lower ones be tried."
    if bounded:
        yield (
            f"{bounded:,} votes ended before all their earlier traces had, so their scores were "
            f"taken at their worst; a run with {flag} has exact ones, and often gains coverage."
        )


def _only(conditions: Sequence[str]) -> str:
    if len(conditions) > 1:
        raise ValueError(
            f"choose one of the run's conditions with --condition: {', '.join(conditions)}"
        )
    return conditions[0]


def _checked_score(
    score: ScoreName | None, settings: Mapping[str, Any], vote: VoteSettings
) -> ScoreName:
    """The score to calibrate, if a later run with a threshold would score as this one did."""
    if timed := [name for name in ("deadline", "token_budget") if settings[name] is not None]:
        raise ValueError(
            f"a run that {timed[0]} can cut short has scores that depend on the server's speed: "
            f"run again without --{timed[0].replace('_', '-')}"
        )
    if vote.order == "finish" or (vote.stop and as_stop(vote.stop).races):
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
    window_fixed = vote.prune and (vote.prune.window or vote.prune.threshold is not None)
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


def _floor(score: ScoreName, settings: Mapping[str, Any]) -> float:
    """The run's own threshold, below which it has no answers."""
    if score == "cosq":
        return float(settings["threshold"])
    return float(getattr(settings["abstain"], f"min_{score}") or 0.0)


def _questions(
    folder: str | PathLike[str],
    manifest: Manifest,
    condition: str,
    score: ScoreName,
    vote: VoteSettings,
) -> Iterator[tuple[bytes, str, _Answer | None]]:
    """Each labelled question's digest and id, and its answer if it gave one."""
    finished = failed = 0
    for record in read_records(folder):
        if record.condition == condition and record.repeat == 0:
            failed += record.outcome == "failed"
            finished += record.outcome != "failed"
            if record.gold:
                text = json.dumps([record.question, sorted(record.options)])
                yield (
                    hashlib.sha256(text.encode()).digest(),
                    record.id,
                    _answer(record, score, vote),
                )
    if finished < manifest.questions:
        raise ValueError(
            f"only {finished:,} of the run's {manifest.questions:,} questions have finished "
            f"({failed:,} failed), and the rest may be the hard ones: give the same run command "
            "again to complete it"
        )


def _answer(record: Record, score: ScoreName, vote: VoteSettings) -> _Answer | None:
    if record.outcome not in ("correct", "wrong"):
        return None
    wrong = record.outcome == "wrong"
    if score == "agreement":
        return _Answer(*agreement_range(record, vote), wrong)
    if score == "confidence":
        value = record.confidence or 0.0
        return (
            _Answer(0.0, math.inf, wrong)
            if left_a_gap(record, vote)
            else _Answer(value, value, wrong)
        )
    if record.score is None:
        raise ValueError(
            "this run passed its gate before every need was scored: run again with --run-everything"
        )
    return _Answer(record.score, record.score, wrong)


def _why_not(bound: Bound | None, answers: int, questions: int, alpha: float, delta: float) -> str:
    opening = f"no threshold qualifies for alpha {alpha:g} and delta {delta:g}."
    if bound is None or answers < fewest_answers(alpha, delta):
        return (
            f"{opening} The run answered {answers:,} of {questions:,} distinct labelled questions, "
            f"and even with no errors it takes {fewest_answers(alpha, delta):,} answers. "
            "Run more questions, or raise alpha."
        )
    errors, answered = bound.errors, bound.answered
    limit = stats.beta.isf(bound.level, errors + 1, answered - errors) if errors < answered else 1.0
    cure = "More questions may show it." if errors < alpha * answered else "Raise alpha."
    return (
        f"{opening} The nearest was {bound.threshold:g}, where {errors:,} of {answered:,} tested "
        f"answers are wrong, which bounds the error only by {limit:.1%}. {cure}"
    )
