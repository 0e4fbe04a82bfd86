"""Compare policies on recorded samples, with no model call."""

import random
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, get_args

import numpy as np
from anyio.from_thread import BlockingPortal, start_blocking_portal

from asyncstop import _checks
from asyncstop.errors import SetupError
from asyncstop.experiments._bootstrap import Array
from asyncstop.experiments._replay.baselines import (
    Arguments,
    baseline_policies,
    depends_on_timing,
    is_fixed,
    sequential,
)
from asyncstop.experiments._replay.player import Played, Player, plain_vote
from asyncstop.experiments._replay.scored import (
    Extractor,
    PathLike,
    Questions,
    Samples,
    ScoredQuestion,
    ScoredTrace,
)
from asyncstop.experiments._replay.summary import Replay, Sums
from asyncstop.policy import Policy, Schedule
from asyncstop.rules import AdaptiveConsistency, Stop


def replay(
    pools: PathLike | Iterable[PathLike],
    policies: Mapping[str, Policy | Arguments] | None = None,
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
        policies: Each a `Policy` or `Controller`'s arguments, by name. By default, the default
            rule under each schedule.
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
        policies = {name: {"schedule": name} for name in get_args(Schedule)}
    given = {name: _arguments(each) for name, each in policies.items()}
    for each in given.values():
        own = each.pop("extract", None)
        extract = extract or own
        if own not in (None, extract):
            raise ValueError("all policies vote on the same answers: give extract to replay itself")
    samples = Samples(pools, extract, questions, (each.get("vote") for each in given.values()))
    budget = samples.budget_for(max_traces)
    budgets = [samples.budget_for(each.get("max_traces", budget)) for each in given.values()]
    named = {**(baseline_policies(budget) if baselines else {}), **given}
    if against is not None:
        _checks.one_of("against", against, named)

    # A question that is in several files is still one piece of evidence.
    sums: dict[Hashable, Array] = defaultdict(lambda: np.zeros((len(named) + 1, len(Sums._fields))))
    with start_blocking_portal() as portal:
        contestants = list(_contestants(named, budget, portal))
        for number, (_, question) in enumerate(samples.scored(portal)):
            dice, labelled = random.Random(f"{seed} {number}"), question.labelled
            for repeat in range(repeats):
                traces = question.shuffled(dice)
                plain = plain_vote(question, traces[:budget])
                runs = [*_play_all(contestants, question, traces, repeat), (plain, plain)]
                sums[question.identity] += [_sums(*run, traces, labelled) for run in runs]
    notes = samples.notes(max([budget, *budgets]), texts=any(map(_has_own_code, given.values())))
    return Replay(list(named), np.array(list(sums.values())), budget, against, list(notes))


def _arguments(policy: Policy | Arguments) -> dict[str, Any]:
    return policy.arguments() if isinstance(policy, Policy) else dict(policy)


def _has_own_code(arguments: Arguments) -> bool:
    """Whether a policy has a pruner, a score or a rule of the user's, which may read the text."""
    parts = [arguments.get(name) for name in ("stop", "prune", "vote")]
    parts += [score for part in parts for score in getattr(part, "scorers", ())]
    own = [part for part in parts if part and not part.__module__.startswith("asyncstop.")]
    # A stop rule that leaves `Stop.__call__` as it is reads only the counts.
    return any(not isinstance(part, Stop) or "__call__" in vars(type(part)) for part in own)


def sweep(
    policies: Mapping[str, Policy | Arguments], parameter: str, values: Sequence[Any]
) -> dict[str, Arguments]:
    """Each policy at each value of `parameter`, such as ``concurrency`` or ``stop.threshold``.

    Where a policy names no stop rule, ``stop.threshold`` is that of `AdaptiveConsistency`.
    """
    argument, _, field = parameter.partition(".")
    default = getattr(Policy(), argument, None)
    swept: dict[str, Arguments] = {}
    for name, policy in policies.items():
        arguments = _arguments(policy)
        rule: Any = arguments.get(
            argument, AdaptiveConsistency() if parameter == "stop.threshold" else default
        )
        if field and not (is_dataclass(rule) and hasattr(rule, field)):
            raise ValueError(f"cannot sweep {parameter}: {name} has {argument}={rule!r}")
        for value in values:
            setting = replace(rule, **{field: value}) if field else value
            swept[f"{name}, {parameter}={value}"] = {**arguments, argument: setting}
    return swept


class _Contestant(NamedTuple):
    """A policy, with a player for it and one for its sequential form."""

    name: str
    arguments: Arguments
    player: Player
    in_order: Player


def _contestants(
    policies: Mapping[str, Arguments], budget: int, portal: BlockingPortal
) -> Iterator[_Contestant]:
    """Equal policies share a player, so that each vote is played once."""
    known: list[Arguments] = []
    players: list[Player] = []

    def player(arguments: Arguments) -> Player:
        if arguments not in known:
            known.append(arguments)
            players.append(Player(arguments, portal))
        return players[known.index(arguments)]

    for name, given in policies.items():
        arguments = {"max_traces": budget, **given}
        yield _Contestant(name, arguments, player(arguments), player(sequential(arguments)))


def _play_all(
    contestants: Sequence[_Contestant],
    question: ScoredQuestion,
    traces: Sequence[ScoredTrace],
    repeat: int,
) -> Iterator[tuple[Played, Played]]:
    """Each policy's vote on one shuffle of the traces, and that of its sequential form."""
    play = cache(partial(Player.play, question=question, traces=traces, repeat=repeat))
    is_complete = not any(trace.recorded.is_partial for trace in traces)
    for name, arguments, player, in_order in contestants:
        try:
            if is_fixed(arguments) and is_complete:
                run = expected = plain_vote(question, traces[: player.budget])
            else:
                run = play(player)
                # Only timing can make the two differ, so other policies are checked just once.
                expected = play(in_order) if repeat == 0 or depends_on_timing(arguments) else run
        except SetupError as error:
            raise type(error)(
                f"on question {question.id}, cannot replay {name!r}: {error}"
            ) from None
        yield run, expected


def _sums(run: Played, in_order: Played, traces: Sequence[ScoredTrace], labelled: bool) -> Sums:
    winner, expected = run.winner, in_order.winner
    right = bool(winner and winner.correct)
    return Sums(
        runs=1,
        labelled=labelled,
        answered=winner is not None,
        abstained=bool(run.result and run.result.abstained),
        right=right,
        wrong=labelled and winner is not None and not right,
        tokens=sum(run.tokens),
        prompt_tokens=run.prompt_tokens(traces),
        seconds=run.seconds,
        differ=(winner and winner.group) != (expected and expected.group),
    )
