"""Rules as plain data: their names in flags, config files and requests, and their fingerprint.

A rule is written ``esc``, ``esc:3`` or ``deepconf:threshold=17,window=64``. A user's own is written
``module:Class`` or ``module:Class:length=4``, and ``module:name`` for a function or an instance.
"""

import dataclasses
import hashlib
import inspect
import json
import operator
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import suppress
from functools import partial, reduce
from types import CodeType, FunctionType
from typing import Any, NoReturn

import msgspec

from asyncstop import answers, presets, rules
from asyncstop.rules.stopping import Stop, as_stop
from asyncstop.sources import Model

Table = Mapping[str, Callable[..., Any]]


def _per_field(*ignored: object, **lists: object) -> rules.PerField:
    """`PerField`, from the fields to ignore and from lists of field names joined by ``+``."""
    paths: dict[str, Any] = {
        option: names if isinstance(names, bool) else [n.strip() for n in str(names).split("+")]
        for option, names in lists.items()
    }
    paths["ignore"] = [*map(str, ignored), *paths.get("ignore", ())]
    return rules.PerField(**paths)


STOPS: Table = {
    "auto": rules.DiminishingReturns,
    "adaptive": rules.AdaptiveConsistency,
    "esc": rules.ESC,
    "dirichlet": rules.Dirichlet,
    "entropy": rules.Entropy,
    "share": rules.LeaderShare,
    "lead": rules.LeadBy,
    "first": rules.FirstToFinish,
    "cges": rules.CGES,
    "anytime": rules.AnytimeValid,
    "consensus": rules.Consensus,
}
PRUNES: Table = {
    "deepconf": rules.DeepConf,
    "deepconf-low": rules.DeepConf.low,
    "deepconf-high": rules.DeepConf.high,
    "track": rules.DeepConf.track,
}
VOTES: Table = {
    "majority": rules.Majority,
    "weighted": rules.Weighted,
    "cisc": rules.CISC,
    "posterior": rules.Posterior,
    "fields": _per_field,
    "mean": rules.Mean,
    "median": rules.Median,
}
ABSTAINS: Table = {
    "undecided": rules.Abstain,
    "agreement": lambda least=0.0: rules.Abstain(undecided=False, min_agreement=least),
    "votes": lambda least=1: rules.Abstain(undecided=False, min_votes=least),
    "confidence": lambda least=0.0: rules.Abstain(undecided=False, min_confidence=least),
}
EXTRACTORS: Table = {
    "final": answers.FinalAnswer,
    "number": answers.Number,
    "math": answers.Math,
    "text": answers.Text,
    "json": answers.JSON,
}
PRESETS: Table = {
    "deepconf-low": presets.deepconf_low,
    "deepconf-high": presets.deepconf_high,
    "small-budget": presets.small_budget,
}


def extractor_for(vote: object) -> str | None:
    """The name of the extractor that `vote` needs, if answers as text will not do."""
    return {"numbers": "number", "objects": "json"}.get(getattr(vote, "reads", None) or "")


def extractors(question: str | None = None, model: Model | None = None) -> Table:
    """`EXTRACTORS`, plus ``meaning``, which needs the question and a model as judge."""

    def meaning(judge: str = "own") -> answers.Meaning:
        """Free text, judged by the run's own model, the local one, or a named NLI model."""
        if str(judge).lower() == "own":
            return answers.Meaning(model or _no_model, question=question)
        return answers.Meaning(None if str(judge).lower() == "local" else judge, question=question)

    return {**EXTRACTORS, "meaning": meaning}


def _no_model(*_: Any, **__: Any) -> NoReturn:
    raise ValueError("there is no model here to judge meaning: use the extractor meaning:local")


NAMED: Mapping[str, Table] = {
    "stop": STOPS,
    "prune": PRUNES,
    "vote": VOTES,
    "abstain": ABSTAINS,
    "extract": extractors(),
    "preset": PRESETS,
}
"""The names that each option may be set to."""

_OPTIONAL = ("stop", "prune", "abstain", "preset")
_METHODS = {
    "stop": ("verdict", "__call__"),
    "prune": ("watch",),
    "vote": ("__call__", "count"),
    "extract": ("__call__",),
}
"""For each option that takes a user's own class, the methods of which it must have one."""

_SCALARS = (str, int, float, type(None))
_MAX_DEPTH = 12
"""Ends the description of a closure that refers to itself."""

# A built-in rule goes by its name on the command line, so renaming its class changes nothing.
_BUILT_IN = {
    make: f"{option} {name}" for option, table in NAMED.items() for name, make in table.items()
}


def build_all(data: Mapping[str, Any]) -> dict[str, Any]:
    """Keyword options from plain `data`, in which rules are names. They override its ``preset``.

    Raises:
        ValueError: A rule's name or argument is wrong.
    """
    built = {name: build(name, v) if name in NAMED else v for name, v in data.items()}
    return (built.pop("preset", None) or {}) | built


def build(option: str, spec: str, table: Table | None = None) -> Any:
    """The value of `option` that `spec` names; None for ``none``. ``|`` and ``&`` join stop rules.

    Raises:
        ValueError: A name or an argument is wrong.
    """
    if not isinstance(spec, str):
        raise TypeError(f"{option} must be a name here, not {spec!r}; Controller takes the objects")
    if option in _OPTIONAL and spec.strip().lower() == "none":
        return None
    if option != "stop" or not {"|", "&"} & set(spec):
        return _build_one(option, spec, table or NAMED[option])
    either = [[build(option, one) for one in both.split("&")] for both in spec.split("|")]
    if any(None in both for both in either):
        raise ValueError(f"none cannot be combined with a stop rule, as in {spec!r}")
    return reduce(operator.or_, (reduce(operator.and_, map(as_stop, both)) for both in either))


def is_built_in(option: str, spec: str) -> bool:
    """Whether `spec` names only built-in rules. Nothing is imported or built."""
    parts = spec.replace("&", "|").split("|")
    return all(_name_in(one) in (*NAMED[option], "none") for one in parts)


def check_built_in(option: str, spec: str) -> None:
    """Refuse a `spec` that names anything but built-in rules."""
    if not is_built_in(option, spec):
        raise ValueError(f"{option} must be one of {', '.join(NAMED[option])}, not {spec!r}")


def _name_in(spec: str) -> str:
    return spec.partition(":")[0].strip().lower().replace("_", "-")


def _build_one(option: str, spec: str, table: Table) -> Any:
    name, _, arguments = (part.strip() for part in spec.partition(":"))
    make = table.get(_name_in(spec))
    if make is None:
        target, _, arguments = (part.strip() for part in arguments.partition(":"))
        if option not in _METHODS or not target.replace(".", "_").isidentifier():
            own = ", or your own module:Class" if option in _METHODS else ""
            raise ValueError(f"{option} must be one of {', '.join(table)}{own}, not {spec!r}")
        make = _users_own(option, name := f"{name}:{target}")
        if not isinstance(make, type):
            if arguments:
                raise ValueError(f"{name} is not a class, so it takes no arguments")
            return make
    pairs = [item.rpartition("=") for item in arguments.split(",") if item.strip()]
    positional = [value(text) for key, _, text in pairs if not key]
    named = {key.strip().replace("-", "_"): value(text) for key, _, text in pairs if key}
    try:
        return make(*positional, **named)
    except TypeError:
        known = ", ".join(inspect.signature(make).parameters) or "no arguments"
        raise ValueError(f"cannot read {option} {spec!r}: {name} takes {known}") from None


def _users_own(option: str, name: str) -> Any:
    """The class, function or instance at ``module:name``, if it can be a value of `option`."""
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"{option} {name!r} is none of {', '.join(NAMED[option])}, and cannot be imported as "
            f"module:Class: {error}"
        ) from None
    kind = found if isinstance(found, type) else type(found)
    if not set(_METHODS[option]) & set(dir(kind)):
        raise ValueError(f"{name} cannot be used as {option}: it has no {_METHODS[option][0]}")
    return found


def output_type(spec: str) -> Any:
    """The `output` of a typed vote: ``int``, ``billing,account``, ``1..5`` or ``module:Class``.

    Raises:
        ValueError: `spec` is none of these.
    """
    spec = spec.strip()
    if "," in spec:
        return [label.strip() for label in spec.split(",")]
    if scale := re.fullmatch(r"(-?\d{1,3})\.\.(-?\d{1,3})", spec):
        return range(int(scale[1]), int(scale[2]) + 1)
    if kind := {"int": int, "float": float, "bool": bool, "str": str}.get(spec.lower()):
        return kind
    try:
        return pkgutil.resolve_name(spec if ":" in spec else "")
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            "output must be int, float, bool, str, labels such as billing,account, a scale such as "
            f"1..5, or your own module:Class, not {spec!r}" + f" ({error})" * (":" in spec)
        ) from None


def value(text: str) -> Any:
    """An argument as it was typed: a number, true or false, or else a word."""
    try:
        return msgspec.json.decode(text.strip().lower())
    except msgspec.DecodeError:
        try:
            return float(text)
        except ValueError:
            return text.strip()


def spell(option: str, rule: Any) -> Any:
    """The plain data from which `build_all` makes this value of `option`.

    Raises:
        ValueError: There is none.
    """
    if option not in NAMED and isinstance(rule, str | int | float):
        return rule
    for spec in _spellings(option, rule) if option in NAMED else ():
        with suppress(ValueError, ImportError):
            if _are_alike(build(option, spec), rule):
                return spec
    raise ValueError(
        f"{option}={rule!r} cannot be written to a file. A file holds built-in rules, and "
        "functions and dataclasses that can be imported, with numbers or words as arguments"
    )


def _spellings(option: str, rule: Any) -> Iterator[str]:
    """Ways in which `rule` might be written, the plainest first."""
    if rule is None:
        yield "none"
        return
    given = changed_fields(rule) if dataclasses.is_dataclass(rule) else {}
    if option == "stop" and given and all(isinstance(part, Stop) for part in given.values()):
        parts = [spell(option, part) for part in given.values()]
        yield from (sign.join(parts) for sign in (" | ", " & "))
    named = rule if hasattr(rule, "__qualname__") else type(rule)
    arguments = ",".join(
        f"{name}={'+'.join(map(str, v)) if isinstance(v, tuple | list) else v}"
        for name, v in given.items()
    )
    own = f"{named.__module__}:{named.__qualname__}"
    yield from NAMED[option]
    yield from (f"{name}:{arguments}" for name in NAMED[option])
    if named.__module__ != "__main__":
        yield f"{own}:{arguments}".rstrip(":")


def _are_alike(built: Any, rule: Any) -> bool:
    """Whether two rules are equal. If their class has no ``__eq__``, their state is compared."""
    is_plain = type(built) is type(rule) and not hasattr(rule, "__qualname__")
    state = getattr(rule, "__dict__", None) if is_plain else None
    return bool(built == rule) or (state is not None and vars(built) == state)


def changed_fields(rule: Any) -> dict[str, Any]:
    """The arguments of a dataclass that differ from their defaults."""
    changed = {}
    for field in dataclasses.fields(rule):
        make = field.default_factory
        default = field.default if make is dataclasses.MISSING else make()
        if field.init and field.compare and getattr(rule, field.name) != default:
            changed[field.name] = getattr(rule, field.name)
    return changed


def fingerprint(options: Mapping[str, Any]) -> str:
    """A short hash of `options`."""
    return hashlib.sha256(json.dumps(_describe(options, 0)).encode()).hexdigest()[:16]


def _describe(value: Any, depth: int) -> Any:
    if isinstance(value, _SCALARS):
        return int(value) if isinstance(value, float) and value.is_integer() else value
    if depth > _MAX_DEPTH:
        return None
    describe = partial(_describe, depth=depth + 1)
    match value:
        case Mapping():
            return sorted((list(map(describe, pair)) for pair in value.items()), key=repr)
        case Set():
            return sorted(map(describe, value), key=repr)
        case list() | tuple():
            return list(map(describe, value))
        case partial():
            return describe((value.func, value.args, value.keywords))
        case FunctionType() if "<" in value.__qualname__:  # A lambda or a closure.
            return describe((value.__code__, value.__defaults__, _captured(value)))
        case CodeType():
            return describe((value.co_code.hex(), value.co_consts, value.co_names))
    if hasattr(value, "__qualname__"):  # A class, or a function that has a name of its own.
        return value.__qualname__
    name = _BUILT_IN.get(type(value), type(value).__qualname__)
    if dataclasses.is_dataclass(value):
        return [name, describe(changed_fields(value))]
    attributes = getattr(value, "__dict__", {}).items()
    return [name, describe({k: v for k, v in attributes if k[0] != "_" and _is_constant(v)})]


def _captured(function: FunctionType) -> list[Any]:
    """The constants that a closure holds. Its lists, dicts and other objects may be its state."""
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # The variable has not been set yet.
            continue
    return list(filter(_is_constant, values))


def _is_constant(value: object) -> bool:
    return isinstance(value, (*_SCALARS, tuple, frozenset, FunctionType))
