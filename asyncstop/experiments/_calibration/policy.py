"""The settings that shape an answer and its score, with their defaults filled in.

Two policies with equal settings here give answers and scores from the same distribution, however
they were spelt and however many streams they may open.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from asyncstop._voting.settings import VoteSettings
from asyncstop.cosq import CoSQ
from asyncstop.experiments._running.manifest import without_secrets
from asyncstop.policy.options import CHANGE_THE_ANSWER, OF_THE_WHOLE_RUN, PLAIN
from asyncstop.rules import Abstain, DeepConf
from asyncstop.strategies import COSQ_FORMS, Strategy

_OF_A_VOTE = [name for name in CHANGE_THE_ANSWER if name in PLAIN.keys() - OF_THE_WHOLE_RUN]
_LIMITS = [name for name in CHANGE_THE_ANSWER if name in OF_THE_WHOLE_RUN]


def of_strategy(strategy: Strategy) -> dict[str, Any]:
    """The settings of a whole strategy."""
    arguments = vote_arguments(strategy)
    if form := COSQ_FORMS.get(strategy.strategy):
        own = {name: getattr(strategy, name) for name in form.takes}
        own |= {name: arguments.pop(name, None) for name in OF_THE_WHOLE_RUN}
        settings = of_cosq(form, own | {"voting": arguments or None})
    else:
        settings = of_vote(arguments) | {"strategy": strategy.strategy}
    # A vote's default temperature is the server's own, which no number equals.
    temperature = 0 if settings["max_traces"] == 1 else None
    sampling = {"temperature": temperature} | public(strategy.sampling)
    return settings | {
        "extract": strategy.extract or "final",
        "output": strategy.output,
        "reason": strategy.reason,
        "instruction": strategy.instruction,
        "preamble": strategy.preamble,
        **{f"sampling.{name}": value for name, value in sampling.items()},
    }


def public(sampling: Mapping[str, Any]) -> dict[str, Any]:
    """`sampling` without credentials, or the placeholders that a stored run has for them."""
    return {
        name: public(value) if isinstance(value, Mapping) else value
        for name, value in without_secrets(sampling).items()
        if name != "extra_headers" and value != "[hidden]"
    }


def vote_arguments(strategy: Strategy) -> dict[str, Any]:
    """`Controller`'s arguments under `strategy`."""
    return strategy.arguments()


def vote_settings(arguments: Mapping[str, Any]) -> VoteSettings:
    """The part of `Controller`'s `arguments` that shapes the vote."""
    return VoteSettings(**{name: arguments[name] for name in _OF_A_VOTE if name in arguments})


def of_vote(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a `Controller` with these arguments."""
    vote = vote_settings(arguments)
    prune = replace(vote.prune, record=False) if isinstance(vote.prune, DeepConf) else vote.prune
    return {
        **{name: getattr(vote, name) for name in _OF_A_VOTE},
        **{name: arguments.get(name) for name in _LIMITS},
        "abstain": vote.abstain or Abstain(undecided=False),
        "prune": None if prune == DeepConf(threshold=-math.inf) else prune,  # It drops nothing.
    }


def of_cosq(form: type[CoSQ], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a form of CoSQ with these arguments."""
    given = {name: arguments.get(name) for name in form.takes}
    configured = form._configure(**{name: v for name, v in given.items() if v is not False})
    voting = arguments.get("voting")
    return {
        "strategy": next(name for name, known in COSQ_FORMS.items() if known is form),
        **of_vote({"stop": None, "max_traces": 1} if voting is None else voting),
        **{name: arguments.get(name) for name in _LIMITS},
        **(asdict(configured.gate) | {"evidence": configured.evidence} if configured else {}),
        "max_needs": arguments.get("max_needs") or 20,
        "gate_only": bool(arguments.get("gate_only")),
    }


def differences(calibrated: Mapping[str, Any], here: Mapping[str, Any]) -> list[str]:
    """In words, each setting that differs; or only the strategy, if that does."""
    names = [name for name in {**calibrated, **here} if calibrated.get(name) != here.get(name)]
    return [
        f"{name} was {calibrated.get(name)!r:.200} and here is {here.get(name)!r:.200}"
        for name in (["strategy"] if "strategy" in names else names)
    ]


def floor_of(score: str, settings: Mapping[str, Any]) -> float:
    """The run's own threshold, below which it has no answers."""
    if score == "cosq":
        return float(settings["threshold"])
    return float(getattr(settings["abstain"], f"min_{score}") or 0.0)


def advice(score: str, settings: Mapping[str, Any], bounded: int) -> Iterator[str]:
    """How another run could give a threshold with more coverage."""
    flag = "--threshold 0" if score == "cosq" else f"--abstain {score}"
    if floor := floor_of(score, settings):
        yield f"The run withheld answers below {floor:g}; one with {flag} lets lower ones be tried."
    if bounded:
        yield (
            f"{bounded:,} votes ended before all their earlier traces had, so their scores were "
            f"taken at their worst; a run with {flag} has exact ones, and often gains coverage."
        )
