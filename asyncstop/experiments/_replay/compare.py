"""Compare policies on recorded pools, with no model call."""

import os
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncstop import _checks
from asyncstop._engine.virtual_time import run_virtual
from asyncstop._voting.settings import VoteSettings
from asyncstop.errors import SetupError
from asyncstop.experiments._replay import baselines as _baselines
from asyncstop.experiments._replay.playback import Played, Tape, play
from asyncstop.experiments._replay.pools import read_pool
from asyncstop.experiments._running.store import POOL

Arguments = Mapping[str, Any]
Paths = Iterable[str | os.PathLike[str]]

_RESAMPLES = 2000


@dataclass(frozen=True, slots=True)
class Estimate:
    """A figure, and its 95% interval from resampling the questions."""

    value: float
    low: float
    high: float


@dataclass(frozen=True, slots=True)
class Comparison:
    """How one policy did over all runs.

    Attributes:
        accuracy: The share of runs with the gold answer; None if the pools have none.
        tokens: Tokens generated, relative to the whole budget.
        latency: Time taken, relative to launching the whole budget at once and waiting for it.
        differ: How many runs gave another answer than the same rules read one trace at a time.
    """

    policy: str
    runs: int
    accuracy: Estimate | None
    tokens: Estimate
    latency: Estimate
    differ: int


def replay(
    pools: Paths,
    policies: Mapping[str, Arguments] | None = None,
    *,
    max_traces: int | None = None,
    repeats: int = 5,
    seed: int = 0,
    baselines: bool = True,
) -> list[Comparison]:
    """Play pools through the real `Controller` on a virtual clock, every stream at one speed.

    This models a server with spare capacity. It blocks, and runs its own event loop.

    Args:
        pools: Pool files, or the folders of recorded runs.
        policies: `Controller` arguments by name. By default, the three schedules.
        max_traces: How many of a question's traces each run draws, without replacement. By
            default 40, or all that a question has if that is fewer.
        repeats: Runs for each question.
        baselines: Whether to add other libraries' policies.

    Raises:
        SetupError: A policy needs confidences, or a part of a trace, that was not recorded.
        ValueError: A pool is malformed, empty or has too few traces.
    """
    _checks.whole("repeats", repeats)
    pools = [pools] if isinstance(pools, str | os.PathLike) else list(pools)
    paths = [Path(pool, POOL) if Path(pool).is_dir() else Path(pool) for pool in pools]
    if policies is None:
        policies = {name: {"schedule": name} for name in ("frugal", "balanced", "eager")}
    fewest = min((len(q.traces) for path in paths for q in read_pool(path)), default=0)
    if not fewest:
        raise ValueError("a pool must have at least one question, and a trace for every question")
    asked = [
        arguments["max_traces"] for arguments in policies.values() if "max_traces" in arguments
    ]
    budget = max_traces or max(asked, default=min(VoteSettings.max_traces, fewest))
    _checks.whole("max_traces, within the traces recorded for each question,", budget, 1, fewest)
    if max(asked, default=0) > budget:
        raise ValueError(f"a policy asks for {max(asked)} traces, and runs draw only {budget}")
    named = {**(_baselines.baselines(budget) if baselines else {}), **policies}
    named = {name: {"max_traces": budget, **arguments} for name, arguments in named.items()}
    sums = run_virtual(_measure(paths, named, budget, repeats, random.Random(seed)))
    return [_summarise(name, sums[:, column], repeats) for column, name in enumerate(named)]


def sweep(
    policies: Mapping[str, Arguments], parameter: str, values: Sequence[Any]
) -> dict[str, Arguments]:
    """Each policy at each value of `parameter`, such as ``concurrency`` or ``stop.threshold``."""
    argument, _, field = parameter.partition(".")
    swept: dict[str, Arguments] = {}
    for name, arguments in policies.items():
        rule = arguments.get(argument, getattr(VoteSettings(), argument, None))
        if field and not (is_dataclass(rule) and hasattr(rule, field)):
            raise ValueError(f"cannot sweep {parameter}: {name} has {argument}={rule!r}")
        for value in values:
            setting = replace(rule, **{field: value}) if field else value
            swept[f"{name}, {parameter}={value}"] = {**arguments, argument: setting}
    return swept


async def _measure(
    paths: Sequence[Path],
    policies: Mapping[str, Arguments],
    budget: int,
    repeats: int,
    dice: random.Random,
) -> NDArray[np.float64]:
    """For each question and policy, the sums over repeats that `_summarise` reads."""
    references = [_baselines.sequential(arguments) for arguments in policies.values()]
    rows = []
    for question in (question for path in paths for question in read_pool(path)):
        tapes = [Tape(trace, question.gold) for trace in question.traces]
        labelled = any(tape.correct is not None for tape in tapes)
        row = np.zeros((len(policies), 7))
        for _ in range(repeats):
            drawn = dice.sample(tapes, budget)
            lengths = [tape.trace.tokens for tape in drawn]
            known: dict[int, Played] = {}  # Policies that differ only in timing share a reference.
            for column, (name, arguments) in enumerate(policies.items()):
                twin = references.index(references[column])
                try:
                    if twin not in known:
                        known[twin] = await play(drawn, references[twin])
                    same = arguments == references[twin]
                    run = known[twin] if same else await play(drawn, arguments)
                except SetupError as error:
                    raise type(error)(f"cannot replay {name!r} on {question.id}: {error}") from None
                ours, theirs = (each.winner and each.winner.key for each in (run, known[twin]))
                right = bool(run.winner and run.winner.correct)
                costs = run.tokens, sum(lengths), run.seconds, max(lengths)
                row[column] += (right, labelled, *costs, ours != theirs)
        rows.append(row)
    return np.array(rows)


def _summarise(name: str, sums: NDArray[np.float64], repeats: int) -> Comparison:
    dice = np.random.default_rng(0)
    draws = np.array(
        [sums[dice.integers(len(sums), size=len(sums))].sum(0) for _ in range(_RESAMPLES)]
    )
    total = sums.sum(0)

    def ratio(top: int, bottom: int) -> Estimate:
        low, high = np.quantile(draws[:, top] / draws[:, bottom].clip(1), [0.025, 0.975])
        return Estimate(float(total[top] / max(total[bottom], 1)), float(low), float(high))

    accuracy = ratio(0, 1) if total[1] else None
    return Comparison(name, len(sums) * repeats, accuracy, ratio(2, 3), ratio(4, 5), int(total[6]))
