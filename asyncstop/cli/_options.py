"""Groups of flags that several commands share. Each hands its command one object."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, get_args

import click
import msgspec

from asyncstop._voting.settings import Order, Schedule
from asyncstop._wire.api import ApiName
from asyncstop.cosq import Aggregator, OnEmpty
from asyncstop.strategies import NAMED, PRESETS, STRATEGIES, Endpoint, Rules, Strategy

Command = Callable[..., None]
Flags = Mapping[str, dict[str, Any]]


def _rule(what: str, table: Mapping[str, object]) -> dict[str, Any]:
    return {"metavar": "NAME[:ARGS]", "help": f"{what}: {', '.join(table)}."}


_ENDPOINT: Flags = {
    "base_url": {
        "metavar": "URL",
        "help": "An OpenAI-compatible server. Without this, the embedded model runs.",
    },
    "model": {"metavar": "NAME", "help": "The server's model, or a Hub name or folder."},
    "api_key_env": {
        "metavar": "VARIABLE",
        "help": "The environment variable that holds the server's key. By default OPENAI_API_KEY "
        "is sent to OpenAI and to the server in OPENAI_BASE_URL only.",
    },
    "api": {"type": click.Choice(get_args(ApiName)), "help": "The server's format (default chat)."},
    "revision": {"help": "The embedded model's branch, tag or commit."},
    "device": {"help": "The embedded model's device, such as cpu or cuda."},
    "mock": {"is_flag": True, "help": "Use a mock model that makes answers up, for a dry run."},
}
_RULES: Flags = {
    "preset": _rule("A named set of rules", PRESETS),
    "stop": _rule("When the vote is decided (default auto; also none)", NAMED["stop"]),
    "prune": _rule("Drop unconfident traces", NAMED["prune"]),
    "vote": _rule("How votes are weighed (default majority)", NAMED["vote"]),
    "abstain": _rule("Withhold the answer if too weak in", NAMED["abstain"]),
    "max_traces": {"type": int, "help": "The most traces for a question (default 40)."},
    "concurrency": {"type": int, "help": "The most streams open at once."},
    "schedule": {"type": click.Choice(get_args(Schedule)), "help": "Default: auto."},
    "order": {"type": click.Choice(get_args(Order)), "help": "The order of counting votes."},
    "deadline": {"type": float, "metavar": "SECONDS", "help": "Answer after this long."},
    "token_budget": {"type": int, "help": "Answer after this many tokens, prompts included."},
}
_STRATEGY: Flags = {
    "strategy": {"type": click.Choice(list(STRATEGIES)), "help": "Default: vote."},
    "extract": _rule("How answers are read (default final)", NAMED["extract"]),
    "instruction": {"help": "Follows the question, in place of the default instruction."},
}
_COSQ: Flags = {
    "threshold": {
        "type": float,
        "help": "CoSQ: the least score that passes the gate, 0 to 1 (default 0.8; critical 0.7, "
        "adaptive 0.6, binary 1).",
    },
    "aggregator": {
        "type": click.Choice(get_args(Aggregator)),
        "help": "CoSQ: how scores combine (default minimum; critical mean).",
    },
    "evidence": {"type": float, "help": "CoSQ: the score from which the answer is shown a claim."},
    "on_empty": {
        "type": click.Choice(get_args(OnEmpty)),
        "help": "CoSQ: what to do if no need is listed (default abstain).",
    },
    "critical_mean": {"type": float, "help": "Adaptive CoSQ: the least mean critical score."},
    "critical_minimum": {"type": float, "help": "Adaptive CoSQ: the least critical score."},
    "max_needs": {"type": int, "help": "CoSQ: the most needs to probe (default 20)."},
    "gate_only": {"is_flag": True, "help": "CoSQ: on a pass, answer without the claims."},
    "run_everything": {"is_flag": True, "help": "CoSQ: finish every probe, to keep all scores."},
}
_SAMPLING: Flags = {
    "temperature": {
        "type": float,
        "help": "Default: for a vote, a server's own, or 0.7 on the embedded model; "
        "0 for one sample.",
    },
    "top_p": {"type": float, "help": "Nucleus sampling."},
    "max_tokens": {"type": int, "help": "The most tokens in a trace."},
}


def _group(name: str, flags: Flags, build: Callable[..., Any]) -> Callable[[Command], Command]:
    """A decorator that adds `flags`, and passes on ``name=build(**those given)``."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gathered(**values: Any) -> None:
            given = {flag: values.pop(flag) for flag in flags}
            given = {flag: v for flag, v in given.items() if v is not None and v is not False}
            command(**values, **{name: build(**given)})

        decorated: Command = gathered
        for flag, details in reversed(list(flags.items())):
            decorated = click.option(f"--{flag.replace('_', '-')}", **details)(decorated)
        return decorated

    return decorate


def _nested(**given: Any) -> dict[str, Any]:
    """The flags in the shape of a config file, where the sampling settings have their own table."""
    sampling = {name: given.pop(name) for name in _SAMPLING if name in given}
    return given | ({"sampling": sampling} if sampling else {})


_WHOLE_STRATEGY: Flags = {**_STRATEGY, **_RULES, **_COSQ, **_SAMPLING}

endpoint_options = _group("endpoint", _ENDPOINT, Endpoint)
rules_options = _group("rules", _RULES, Rules)
strategy_options = _group(
    "strategy", _WHOLE_STRATEGY, lambda **given: msgspec.convert(_nested(**given), Strategy)
)

# The same flags as plain dicts of those that were given, to lay over a config file.
endpoint_flags = _group("endpoint", _ENDPOINT, dict)
strategy_flags = _group("strategy", _WHOLE_STRATEGY, _nested)
