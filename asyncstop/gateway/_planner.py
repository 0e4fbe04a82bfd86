"""From a request to its run, within the operator's caps."""

import math
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from asyncstop import _checks
from asyncstop._voting.settings import VoteSettings
from asyncstop.controller import Controller
from asyncstop.driver import Run
from asyncstop.gateway._errors import invalid
from asyncstop.gateway._request import Chat
from asyncstop.rules import DeepConf
from asyncstop.sources import Model, TraceRequest
from asyncstop.strategies import Rules
from asyncstop.turns import Turn

CAPS = ("max_traces", "concurrency", "deadline", "token_budget")
"""The operator's value for each of these is both a request's default and its ceiling."""

# Every stop rule is asked about each pending trace after each vote, on the loop that all share.
MAX_JOINED_RULES = 4
MAX_RULE_LENGTH = 200

# Clients that cannot send a zero send a tiny number in its place, and mean the same.
_NEARLY_ZERO = 0.01
_NARROWING = ("top_k", "top_p", "min_p")


@dataclass(frozen=True, slots=True)
class Plan:
    """A run that has not started.

    Attributes:
        unvoted: Why there is no vote, if so. Each trace is then a choice of the completion.
    """

    run: Run
    unvoted: str | None = None


class Planner:
    """Makes each request's run.

    Raises:
        ValueError: `rules` or `temperature` could never work.
    """

    def __init__(self, model: Model, rules: Rules, temperature: float | None) -> None:
        if temperature is not None:
            _checks.within("temperature", temperature, f"({_NEARLY_ZERO}, inf)")
        self._model = model
        self._temperature = temperature
        self._defaults: dict[str, Any] = {"max_traces": VoteSettings().max_traces}
        self._defaults |= rules.arguments()
        Turn(_no_source, **self._defaults)
        self._max_k = max(DeepConf().k, _logprobs_wanted(self._defaults))

    def plan(self, chat: Chat) -> Plan:
        """The run for `chat`, or raise `ApiError`."""
        try:
            options = self._defaults | self._chosen(chat.rules)
        except (TypeError, ValueError, OverflowError) as error:
            raise invalid(str(error), "asyncstop") from None
        if chat.n > options["max_traces"]:
            raise invalid(f"n may be at most {options['max_traces']}, not {chat.n}.", "n")
        settings = chat.settings
        if self._temperature is not None and _is_greedy(settings):
            settings = {name: settings[name] for name in settings if name not in _NARROWING}
            settings["temperature"] = self._temperature
        try:
            source = self._model(chat.messages, **settings)
            if chat.n == 1 and not _is_greedy(settings):
                return Plan(Turn(source, seed=chat.seed, **_kind_of_turn(settings), **options))
            why = "n asks for separate samples"
            if _is_greedy(settings):
                why = "at temperature 0, or the like, every sample would be a copy of the first"
            if chat.rules and chat.rules != Rules() and options["max_traces"] > 1:
                raise ValueError(f"The asyncstop field asks for a vote, but {why}.")
            caps = {name: options[name] for name in CAPS if name in options}
            caps["max_traces"] = 1 if _is_greedy(settings) else chat.n
            samples = Controller(source, stop=None, extract=_no_answer, seed=chat.seed, **caps)
        except (TypeError, ValueError) as error:
            raise invalid(str(error)) from None
        return Plan(samples, unvoted=f"not voted on: {why}")

    def _chosen(self, rules: Rules | None) -> dict[str, Any]:
        """The arguments that a request chose, once they are known to be affordable."""
        if rules is None:
            return {}
        for name, rule in msgspec.structs.asdict(rules).items():
            if isinstance(rule, str) and len(rule) > MAX_RULE_LENGTH:
                raise ValueError(f"{name} may be at most {MAX_RULE_LENGTH} characters long")
        if rules.stop and rules.stop.count("|") + rules.stop.count("&") >= MAX_JOINED_RULES:
            raise ValueError(f"stop may join at most {MAX_JOINED_RULES} rules")
        chosen = rules.arguments()  # Caps are checked on these, since a preset sets some too.
        for name in CAPS:
            if name in chosen:
                _checks.within(name, chosen[name], "(0, inf)")
                if chosen[name] > (cap := self._defaults.get(name, math.inf)):
                    raise ValueError(f"{name} may be at most {cap} here, not {chosen[name]}")
        if (k := _logprobs_wanted(chosen)) > self._max_k:
            raise ValueError(f"k may be at most {self._max_k} here, not {k}")
        return chosen


def _kind_of_turn(settings: Mapping[str, Any]) -> dict[str, Any]:
    choice = settings.get("tool_choice")
    tools = "tools" in settings and choice != "none"
    named = isinstance(choice, dict) and choice.get("type") == "function"
    form = settings.get("response_format", {}).get("type")
    return {
        "tools": tools,
        "structured": form in ("json_object", "json_schema"),
        "always": tools and (choice == "required" or named),
    }


def _is_greedy(settings: Mapping[str, Any]) -> bool:
    """Whether all samples would be the same."""
    spread = min(settings.get("temperature", 1), settings.get("top_p", 1))
    return bool(spread <= _NEARLY_ZERO or settings.get("top_k") == 1 or settings.get("min_p") == 1)


def _logprobs_wanted(options: Mapping[str, Any]) -> int:
    prune: DeepConf | None = options.get("prune")
    return prune.k if prune else 0


def _no_answer(text: str) -> None:
    return None


def _no_source(request: TraceRequest) -> AsyncIterator[str]:
    raise NotImplementedError("this only stands in while the rules are checked")
