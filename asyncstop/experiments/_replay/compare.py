"""Compare policies on recorded samples, with no model call."""

import os
import random
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from anyio.from_thread import BlockingPortal, start_blocking_portal

from asyncstop import _checks
from asyncstop._voting.settings import VoteSettings
from asyncstop.errors import SetupError
from asyncstop.experiments._replay.baselines import (
    Arguments,
    baseline_policies,
    depends_on_timing,
    is_fixed,
    sequential,
)
from asyncstop.experiments._replay.notes import Notes
from asyncstop.experiments._replay.playback import Played, Player
from asyncstop.experiments._replay.scored import (
    Extractor,
    PathLike,
    Questions,
    Samples,
    ScoredQuestion,
    ScoredTrace,
)
from asyncstop.experiments._replay.summary import Replay, Sums
from asyncstop.rules import AdaptiveConsistency


def replay(
    pools: PathLike | Iterable[PathLike],
    policies: Mapping[str, Arguments] | None = None,
    *,
    max_traces: int | None = None,
    repeats: int = 5,
    seed: int = 0,
    baselines: bool = True,
    against: str | None = None,
    extract: str | Extractor | None = None,
    questions: Questions | None = None,
) -> Replay:
    """Play recorded samples through the real voting code, every stream at one speed.

    This models a server with spare capacity. Each run shuffles a question's traces, and every
    policy reads them in that order, so no policy's figures depend on the others. It blocks.

    Args:
        pools: Pool files, recorded runs, or the logs of lm-eval, Inspect or a batch runner.
        policies: `Controller` arguments by name. By default, the three schedules.
        max_traces: The budget of the plain vote that the figures are relative to, and of each
            policy that sets none. By default 40, or the most that any question has if that is
            fewer. A question with too few traces votes on those it has.
        repeats: Runs for each question.
        baselines: Whether to add fixed votes and other libraries' policies.
        against: The policy to pair the others with. By default, the plain vote.
        extract: An extractor or its name, to read, group and score the replies. By default it
            is chosen as for a data set run.
        questions: A data set or its path, for samples that have no gold answers of their own.

    Raises:
        SetupError: A policy needs confidences, or a part of a trace, that was not recorded.
        ValueError: A file is malformed or empty, or no question has enough traces for a budget.
    """
    _checks.whole("repeats", repeats)
    if policies is None:
        policies = {name: {"schedule": name} for name in ("frugal", "balanced", "eager")}
    paths = [pools] if isinstance(pools, str | os.PathLike) else pools
    samples = Samples(paths, extract, questions, (each.get("vote") for each in policies.values()))
    budget = samples.budget if max_traces is None else max_traces
    largest = budget
    for asked in (budget, *(each.get("max_traces", budget) for each in policies.values())):
        _checks.whole("max_traces, within the traces recorded,", asked, 1, samples.longest)
        largest = max(largest, asked)
    named = {**(baseline_policies(budget) if baselines else {}), **policies}
    if against is not None:
        _checks.one_of("against", against, named)

    notes = Notes(samples, largest)
    sums: dict[Hashable, Any] = {}
    with start_blocking_portal() as portal:
        contest = _Contest(named, budget, portal)
        for number, (_, question) in enumerate(samples.scored(portal)):
            notes.add(question)
            dice = random.Random(f"{seed} {number}")
            try:
                runs = list(contest.runs(question, dice, repeats))
            except SetupError as error:
                raise type(error)(f"on question {question.id}, {error}") from None
            # A question that is in several files is still one piece of evidence.
            same = question.text or question.id, repr(question.gold), question.options
            sums[same] = sums.get(same, 0) + np.sum(runs, axis=0, dtype=float)
    return Replay(list(named), np.array(list(sums.values())), budget, against, list(notes))


def sweep(
    policies: Mapping[str, Arguments], parameter: str, values: Sequence[Any]
) -> dict[str, Arguments]:
    """Each policy at each value of `parameter`, such as ``concurrency`` or ``stop.threshold``.

    Where a policy names no stop rule, ``stop.threshold`` is that of `AdaptiveConsistency`.
    """
    argument, _, field = parameter.partition(".")
    default = getattr(VoteSettings(), argument, None)
    swept: dict[str, Arguments] = {}
    for name, arguments in policies.items():
        rule = arguments.get(
            argument, AdaptiveConsistency() if parameter == "stop.threshold" else default
        )
        if field and not (is_dataclass(rule) and hasattr(rule, field)):
            raise ValueError(f"cannot sweep {parameter}: {name} has {argument}={rule!r}")
        for value in values:
            setting = replace(rule, **{field: value}) if field else value
            swept[f"{name}, {parameter}={value}"] = {**arguments, argument: setting}
    return swept


class _Entry(NamedTuple):
    """A policy. Unless it is `timed` it cannot differ, and one run of a question checks that."""

    name: str
    player: Player
    reference: Player
    fixed: bool
    timed: bool


class _Contest:
    """The policies, each with its one-at-a-time reference. Equal ones are played only once."""

    def __init__(self, policies: Mapping[str, Arguments], budget: int, portal: BlockingPortal):
        self._budget = budget
        self._entries: list[_Entry] = []
        made: list[tuple[Arguments, Player]] = []

        def player(arguments: Arguments) -> Player:
            found = next((player for known, player in made if known == arguments), None)
            if found is None:
                made.append((arguments, found := Player(arguments, portal)))
            return found

        for name, given in policies.items():
            arguments = {"max_traces": budget, **given}
            players = player(arguments), player(sequential(arguments))
            kind = is_fixed(arguments), depends_on_timing(arguments)
            self._entries.append(_Entry(name, *players, *kind))

    def runs(
        self, question: ScoredQuestion, dice: random.Random, repeats: int
    ) -> Iterator[list[Sums]]:
        """For each shuffle, a run of each policy, and last the plain vote of the whole budget."""
        labelled, whole = question.labelled, not any(t.is_partial for t in question.traces)
        for repeat in range(repeats):
            traces = question.shuffled(dice)
            play = cache(partial(Player.answer, question=question, traces=traces))
            sums = []
            for name, player, reference, fixed, timed in self._entries:
                try:
                    if fixed and whole:
                        run = expected = _plain_vote(question, traces[: player.budget])
                    else:
                        run = play(player)
                        expected = play(reference) if timed or repeat == 0 else run
                except SetupError as error:
                    raise type(error)(f"cannot replay {name!r}: {error}") from None
                sums.append(_sums(run, expected, traces, labelled))
            plain = _plain_vote(question, traces[: self._budget])
            yield [*sums, _sums(plain, plain, traces, labelled)]


def _plain_vote(question: ScoredQuestion, traces: Sequence[ScoredTrace]) -> Played:
    """All of `traces` at once. A tie goes to the first, which after a shuffle shares the credit."""
    votes = Counter(trace.group for trace in traces if trace.group is not None)
    winner = max(traces, key=lambda trace: votes[trace.group]) if votes else None
    tokens = [trace.tokens for trace in traces]
    return Played(
        None, winner and question.scored_by(winner, traces), tokens, max(tokens, default=0)
    )


def _sums(run: Played, reference: Played, traces: Sequence[ScoredTrace], labelled: bool) -> Sums:
    winner, expected = run.winner, reference.winner
    right = bool(winner and winner.correct)
    return Sums(
        runs=1,
        labelled=labelled,
        answered=winner is not None,
        abstained=bool(run.result and run.result.abstained),
        right=right,
        wrong=labelled and winner is not None and not right,
        tokens=sum(run.tokens),
        prompt_tokens=sum(trace.recorded.prompt_tokens for trace in traces[: len(run.tokens)]),
        seconds=run.seconds,
        differ=(winner and winner.group) != (expected and expected.group),
    )
