"""Flags that several commands share. Each group of them hands its command one value."""

import functools
from collections.abc import Callable, Mapping
from types import NoneType
from typing import Any, Literal, TypeAlias, get_args, get_origin, get_type_hints

import click
import msgspec
from click.core import ParameterSource

from asyncstop import experiments
from asyncstop.cli._text import show
from asyncstop.policy import files
from asyncstop.policy.names import NAMED
from asyncstop.policy.options import PLAIN
from asyncstop.sources import describe
from asyncstop.strategies import STRATEGIES, Endpoint, Rules, Strategy

Command: TypeAlias = Callable[..., None]
Decorator: TypeAlias = Callable[[Command], Command]
Flags: TypeAlias = Mapping[str, str | dict[str, Any]]
"""By the name of the field that it sets, each flag's help, or else its `flag`."""


def flag(metavar: str | None, help: str, **details: Any) -> dict[str, Any]:
    """A flag's arguments for `click.option`, and any ``spelling`` other than its field's name."""
    return {"metavar": metavar, "help": help, **details}


def flag_group(name: str, owner: type, flags: Flags, build: Callable[..., Any] = dict) -> Decorator:
    """Add `flags` for the fields of `owner`, and give the command ``name=build(**those given)``."""
    hints = get_type_hints(owner)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gathered(**values: Any) -> None:
            given = {field: value for field in flags if (value := values.pop(field)) is not None}
            command(**values, **{name: build(**given)})

        return stacked(*(_option(field, hints.get(field), flags[field]) for field in flags))(
            gathered
        )

    return decorate


def _option(field: str, hint: Any, given: str | dict[str, Any]) -> Decorator:
    """The flag for a field of the type `hint`. It is None unless the user gives it."""
    kind = get_args(hint)[0] if NoneType in get_args(hint) else hint
    details: dict[str, Any] = {"spelling": f"--{field.replace('_', '-')}", "default": None}
    if kind is bool:
        details["is_flag"] = True
    elif kind in (int, float):
        details["type"] = kind
    elif get_origin(kind) is Literal:
        details["type"] = click.Choice(get_args(kind))
    details |= {"help": given} if isinstance(given, str) else given
    return click.option(details.pop("spelling"), field, **details)


def stacked(*decorators: Decorator) -> Decorator:
    """One decorator that does what these do when they are written above one another."""
    return lambda command: functools.reduce(
        lambda inner, add: add(inner), decorators[::-1], command
    )


def _rule(name: str, meaning: str) -> dict[str, Any]:
    """The flag for an option of `Policy`."""
    if name in NAMED:
        return flag("NAME[:ARGS]", f"{meaning}: {', '.join(NAMED[name])}.")
    if PLAIN[name]["plain"] is bool:
        return flag(None, f"{meaning}.", spelling=f"--{name}/--no-{name}".replace("_", "-"))
    return flag(None, f"{meaning}.")


ENDPOINT: Flags = {
    "base_url": flag("URL", "An OpenAI-compatible server. Without this, the embedded model runs."),
    "model": flag("NAME", "The server's model name, or the embedded model's Hub name or folder."),
    "api_key_env": flag(
        "VARIABLE",
        "The environment variable that holds the server's key. By default OPENAI_API_KEY is sent "
        "to OpenAI and to the server in OPENAI_BASE_URL only.",
    ),
    "api": "The server's API (default chat).",
    "revision": "The embedded model's branch, tag or commit.",
    "device": "The embedded model's device, such as cpu or cuda.",
    "mock": "Use a mock model that makes answers up, for a dry run.",
}
_RULES: Flags = {
    "preset": _rule("preset", "A named set of options"),
    **{name: _rule(name, option["help"]) for name, option in PLAIN.items()},
}
_SAMPLING: Flags = {
    "temperature": flag(
        None,
        "Sampling temperature. A vote defaults to the server's, or to 0.7 on the embedded model. "
        "A single sample defaults to 0.",
        type=float,
    ),
    "top_p": flag(None, "Nucleus sampling.", type=float),
    "max_tokens": flag(None, "The most tokens in a trace.", type=int),
}
STRATEGY: Flags = {
    "strategy": flag(None, "How to answer (default vote).", type=click.Choice(list(STRATEGIES))),
    "extract": _rule("extract", "How answers are read (default final)"),
    "output": flag(
        "TYPE",
        "The answer's type: int, float, bool, str, labels such as billing,account, a scale such as "
        "1..5, or module:Class.",
    ),
    "reason": "With --output, let the model reason before it answers.",
    "instruction": "Text to put after the question, in place of the default instruction.",
    **_RULES,
    "threshold": "CoSQ: the minimum score for answering, 0 to 1 (default 0.8; critical 0.7, "
    "adaptive 0.6, binary 1).",
    "aggregator": "CoSQ: how scores combine (default minimum; critical, adaptive, binary: mean).",
    "evidence": "CoSQ: the minimum score for a claim to be put in the final prompt.",
    "on_empty": "CoSQ: what to do if the model lists no facts that it needs (default abstain).",
    "critical_mean": "Adaptive CoSQ: the minimum mean score of the critical facts.",
    "critical_minimum": "Adaptive CoSQ: the minimum score of each critical fact.",
    "max_needs": "CoSQ: the maximum number of facts to score (default 20).",
    "gate_only": "CoSQ: use the scores only to abstain, and answer without the claims.",
    "run_everything": "CoSQ: score every fact, even once the outcome is certain.",
    "plain_replies": "CoSQ: the model writes no reasoning, so a stream may be closed early.",
    **_SAMPLING,
}


def strategy_fields(**given: Any) -> dict[str, Any]:
    """The `STRATEGY` flags as fields of a `Strategy`, which holds the sampling settings apart."""
    sampling = {name: given.pop(name) for name in _SAMPLING if name in given}
    return given | ({"sampling": sampling} if sampling else {})


endpoint_options = flag_group("endpoint", Endpoint, ENDPOINT, Endpoint)
rules_options = flag_group("rules", Rules, _RULES, lambda **given: msgspec.convert(given, Rules))
strategy_options = flag_group(
    "strategy",
    Strategy,
    STRATEGY,
    lambda **given: msgspec.convert(strategy_fields(**given), Strategy),
)
sample_options = stacked(
    click.option(
        "--extract", metavar="NAME", help="How answers are read. Default: as for asyncstop run."
    ),
    click.option("--questions", metavar="FILE", help="A data set of gold answers, matched by id."),
)


def policy_file(command: Command) -> Command:
    """Add ``--policy FILE``, which fills in the flags not given. Put it above their groups."""

    @click.option(
        "--policy",
        type=click.Path(exists=True, dir_okay=False),
        metavar="FILE",
        help="A policy in TOML, such as the one that tune wrote. Other flags override it.",
    )
    @functools.wraps(command)
    def filled(policy: str | None, **values: Any) -> None:
        data = {} if policy is None else files.read(policy)
        if unknown := sorted(data.keys() - ({*_RULES, "extract", "seed"} & values.keys())):
            raise ValueError(f"{policy}: this command takes no policy option {unknown[0]!r}")
        command(**values | {name: v for name, v in data.items() if values[name] is None})

    return filled


calibration_option = click.option(
    "--calibration",
    metavar="FILE",
    help="Abstain at the threshold that calibrate saved. With no policy flags, use its policy too.",
)


def calibrated(path: str, endpoint: Endpoint, strategy: Strategy) -> Strategy:
    """`strategy` with the file's threshold, or the file's policy if the command gave none.

    Raises:
        ValueError: The file is for another model or policy.
    """
    info = describe(endpoint.open().chat("?"))
    revision = (info.identity or {}).get("revision")
    calibration = experiments.Calibration.load(path, model=info.model, revision=revision)
    speed = {"concurrency": strategy.concurrency, "schedule": strategy.schedule}
    source = click.get_current_context().get_parameter_source
    named = ParameterSource.COMMANDLINE in (source("strategy"), source("config"))
    if not named and strategy == msgspec.convert(speed, Strategy):
        given = {name: value for name, value in speed.items() if value is not None}
        strategy = msgspec.structs.replace(calibration.policy, **given)
    strategy = calibration.strategy(strategy)
    threshold = f"{calibration.score} at least {calibration.threshold:g}"
    show(f"Calibrated: {strategy.strategy}, with {threshold}.", err=True)
    return strategy
