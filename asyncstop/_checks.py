"""Argument checks that name the argument and its value."""

import inspect
import math
from collections.abc import Collection
from importlib import import_module
from numbers import Integral, Real
from typing import Any

from asyncstop.errors import SetupError


def whole(name: str, value: object, low: float = 1, high: float = math.inf) -> None:
    """Require an integer from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be a whole number {span}, not {value!r}")


def within(name: str, value: object, interval: str) -> None:
    """Require a number in `interval`, which is written like ``"(0, 1]"``."""
    low, high = map(float, interval[1:-1].split(","))
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    above = number >= low if interval[0] == "[" else number > low
    below = number <= high if interval[-1] == "]" else number < high
    if not (above and below):
        raise ValueError(f"{name} must be a number in {interval}, not {value!r}")


def one_of(name: str, value: object, choices: Collection[str]) -> None:
    """Require one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def rule(name: str, value: object, example: str) -> None:
    """Require a rule: a synchronous function or callable instance."""
    plain = callable(value) and not isinstance(value, type)
    if not plain or any(map(inspect.iscoroutinefunction, (value, type(value).__call__))):
        raise TypeError(f"{name} must be a synchronous rule such as {example}, not {value!r}")


def function(name: str, value: object) -> None:
    """Require something that can be called."""
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {value!r}")


def installed(module: str, *, extra: str) -> Any:
    """Import a module that the package's `extra` installs, or raise SetupError saying how."""
    try:
        return import_module(module)
    except ImportError:
        raise SetupError(
            f'this needs {module}: run `pip install ".[{extra}]"` in a clone of asyncstop'
        ) from None
