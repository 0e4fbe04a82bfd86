"""Rules by name: ``esc``, ``esc:3`` or ``deepconf:threshold=17,window=64``."""

import inspect
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, NoReturn

import msgspec

from asyncstop import answers, presets, rules
from asyncstop.sources import Model

Table = Mapping[str, Callable[..., Any]]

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
    "fields": lambda *ignore, normalise="", unordered="": rules.PerField(
        ignore=list(map(str, ignore)), normalise=_paths(normalise), unordered=_paths(unordered)
    ),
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
    """`EXTRACTORS`, and the one that needs to know the question and the model that is asked it."""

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
"""What each field of a `Strategy` that takes a name may be set to."""


def build(what: str, spec: str, table: Table) -> Any:
    """The object that `spec` names in `table`; None for ``none``.

    Raises:
        ValueError: The name or one of its arguments is wrong.
    """
    _check_is_name(what, spec)
    name, _, rest = (part.strip() for part in spec.partition(":"))
    name = name.lower().replace("_", "-")
    if name == "none" and not rest and what not in ("vote", "extract"):
        return None
    if name not in table:
        raise ValueError(f"{what} must be one of {', '.join(table)}, not {spec!r}")
    pairs = [item.rpartition("=") for item in rest.split(",") if item.strip()]
    positional = [value(text) for key, _, text in pairs if not key]
    named = {key.strip().replace("-", "_"): value(text) for key, _, text in pairs if key}
    try:
        return table[name](*positional, **named)
    except TypeError:
        known = ", ".join(inspect.signature(table[name]).parameters) or "no arguments"
        raise ValueError(f"cannot read {what} {spec!r}: {name} takes {known}") from None


def build_stop(spec: str) -> Any:
    """Like `build`, for stop rules, which ``|`` and ``&`` may join."""
    _check_is_name("stop", spec)
    either = [[build("stop", one, STOPS) for one in both.split("&")] for both in spec.split("|")]
    if either != [[None]] and any(None in both for both in either):
        raise ValueError(f"none cannot be combined with a stop rule, as in {spec!r}")
    return reduce(operator.or_, (reduce(operator.and_, both) for both in either))


def _check_is_name(what: str, spec: object) -> None:
    if not isinstance(spec, str):
        raise TypeError(f"{what} must be a name here, not {spec!r}; Controller takes the objects")


def value(text: str) -> Any:
    """An argument as it was typed: a number, true or false, or else a word."""
    try:
        return msgspec.json.decode(text.strip().lower())
    except msgspec.DecodeError:
        try:
            return float(text)
        except ValueError:
            return text.strip()


def _paths(names: object) -> list[str]:
    """Field names joined by ``+``."""
    return [name.strip() for name in str(names).split("+") if name.strip()]
