"""Strategies with their defaults written out, so that a stored one never changes its meaning."""

from collections.abc import Mapping
from typing import Any

import msgspec

from asyncstop.strategies._strategy import Strategy

VERSION_1_DEFAULTS: Mapping[str, Any] = {
    "stop": "adaptive",
    "schedule": "balanced",
    "vote": "majority",
    "order": "launch",
    "max_traces": 40,
}
"""What null means in a run folder or a calibration of format version 1."""

DEFAULTS: Mapping[str, Any] = {**VERSION_1_DEFAULTS}
"""`Controller`'s defaults, by name."""

_OF_THE_WHOLE_RUN = {"concurrency", "deadline", "token_budget"}


def votes(strategy: Strategy) -> bool:
    """Whether `strategy` samples its answer under the rules of a vote."""
    if strategy.strategy in ("vote", "majority"):
        return True
    has_rules = bool(strategy.arguments().keys() - _OF_THE_WHOLE_RUN)
    return has_rules and "max_traces" in Strategy.fields_of(strategy.strategy)


def resolved(strategy: Strategy, defaults: Mapping[str, Any] = DEFAULTS) -> Strategy:
    """`strategy`, with each rule of a vote that it and its preset leave open set from `defaults`.

    Raises:
        ValueError: A rule's name or argument is wrong.
    """
    if not votes(strategy):
        return strategy
    unset = Strategy.fields_of(strategy.strategy) - strategy.arguments().keys()
    return msgspec.structs.replace(strategy, **{n: v for n, v in defaults.items() if n in unset})
