"""A study's settings: `Config` determines its records, and `Pace` only its speed."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec

from asyncstop import _checks
from asyncstop.backends import Limits
from asyncstop.experiments._data.names import Layout
from asyncstop.policy import files
from asyncstop.policy.options import OF_THE_WHOLE_RUN
from asyncstop.strategies import VOTES, Endpoint, Rules, Strategy

_OF_A_VOTE = set(Rules.__struct_fields__) - set(OF_THE_WHOLE_RUN)


class Config(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The settings of a run over a data set.

    Attributes:
        endpoint: The model. By default, the embedded one.
        conditions: The strategies to compare, by name.
        data: Which columns of the data set to read, if their names do not make it clear.
        repeats: How many times each condition is run, with different seeds.
        seed: Decides the sample, the options' order and every trace's seed.
        option_seed: Decides the options' order in place of `seed`, so that it alone can vary.
        limit: Use only this many of the first questions.
        sample: Use only this many questions, drawn at random.
        balance: Reorder options so that the right one is in each position equally often.
        record: Also write ``pool.jsonl``, for `replay`, with the traces of `recorded`.
        share_traces: Let a condition that cancels traces reuse another condition's cached traces.
            That is cheaper, but its token counts can then not be compared.
        malformed_is_wrong: The conditions in which a reply with no readable answer is scored as
            wrong, and not as unparseable.
    """

    endpoint: Endpoint = msgspec.field(default_factory=Endpoint)
    conditions: dict[str, Strategy] = msgspec.field(default_factory=lambda: {"vote": Strategy()})
    data: Layout = msgspec.field(default_factory=Layout)
    repeats: int = 1
    seed: int = 0
    option_seed: int | None = None
    limit: int | None = None
    sample: int | None = None
    balance: bool = True
    record: bool = False
    share_traces: bool = False
    malformed_is_wrong: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.conditions or not all(
            isinstance(s, Strategy) for s in self.conditions.values()
        ):
            raise ValueError(f"conditions must map names to a Strategy, not {self.conditions!r}")
        _checks.whole("repeats", self.repeats)
        _checks.whole("seed", self.seed, 0, 2**63 - 1)
        if self.option_seed is not None:
            _checks.whole("option_seed", self.option_seed, 0, 2**63 - 1)
            if not self.balance:
                raise ValueError("option_seed has no effect without balance")
        for name in ("limit", "sample"):
            if getattr(self, name) is not None:
                _checks.whole(name, getattr(self, name))
        if self.record and self.recorded is None:
            raise ValueError("record needs a condition whose strategy is majority or vote")
        if unknown := [name for name in self.malformed_is_wrong if name not in self.conditions]:
            raise ValueError(f"malformed_is_wrong names {unknown[0]!r}, which is not a condition")

    @property
    def recorded(self) -> str | None:
        """The condition that `record` stores: the first ``majority``, or else the first vote."""
        named = self.conditions.items() if self.record else ()
        return next((name for kind in VOTES for name, s in named if s.strategy == kind), None)


class ResolvedConfig(Config, frozen=True, kw_only=True):
    """A `Config` with its defaults written out. A run folder keeps one, less its credentials.

    Attributes:
        pool: The condition whose traces are in ``pool.jsonl``.
        route: A hash of whatever else selects the server, such as its URL's query. None in version
            1.
        defaults: For each condition, the defaults that applied when it began. The same command thus
            resumes it, even if the defaults have changed.
        wording: For each condition, a hash of the prompt text around every question.
    """

    pool: str | None = None
    route: str | None = None
    defaults: dict[str, dict[str, Any]] = {}
    wording: dict[str, str] = {}


@dataclass(frozen=True, slots=True, kw_only=True)
class Pace:
    """How fast a run may go. It can differ each time that the run is resumed.

    Attributes:
        concurrency: The most streams open at once, over all questions.
        questions: The most questions under way at once. By default, as many as fill the streams.
        requests_per_minute: As for `Limits`.
        tokens_per_minute: As for `Limits`.
        max_spend: Stop once this call has spent this much. Open streams may add to it.
        prices: The price of a million prompt tokens and of a million output tokens.
    """

    concurrency: int = 32
    questions: int | None = None
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None
    max_spend: float | None = None
    prices: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        _checks.whole("concurrency", self.concurrency)
        if self.questions is not None:
            _checks.whole("questions", self.questions)
        self.limits()

    def limits(self) -> Limits:
        """New `Limits` that keep to this pace."""
        return Limits(
            concurrency=self.concurrency,
            requests_per_minute=self.requests_per_minute,
            tokens_per_minute=self.tokens_per_minute,
            max_spend=self.max_spend,
            prices=self.prices,
        )


def load_config(
    path: str | PathLike[str], *, every: Mapping[str, Any] | None = None, **changes: Any
) -> Config:
    """Load a `Config` from a TOML file. Each condition inherits its ``[defaults]`` table.

    A default applies only to the conditions whose strategy accepts it. In that table or in a
    condition, ``policy = "FILE"`` stands for the options in a policy file.

    Args:
        every: Fields of `Strategy` to set in every condition, overriding the file.
        **changes: Fields of `Config` that override the file. A dict changes only its own keys.

    Raises:
        ValueError: The file is malformed, or a setting is unknown or wrong.
    """
    flags = dict(every or {})
    try:
        data = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        defaults = msgspec.convert(data.pop("defaults", {}), dict[str, Any])
        named = msgspec.convert(data.pop("conditions", {}), dict[str, dict[str, Any]])
        defaults = files.expand(defaults, folder := Path(path).parent)
        named = {name: files.expand(own, folder) for name, own in named.items()}
        named = named or {(defaults | flags).get("strategy", "vote"): {}}
        conditions = {name: _strategy(name, defaults, own, flags) for name, own in named.items()}
        for field in defaults | flags:
            if not any(_takes(each.strategy, field) for each in conditions.values()):
                raise ValueError(f"{field} applies to none of the conditions")
        return msgspec.convert(_merged(data | {"conditions": conditions}, changes), Config)
    except (ValueError, msgspec.DecodeError) as error:
        raise ValueError(f"{path}: {error}") from None


def _strategy(
    name: str, defaults: dict[str, Any], own: dict[str, Any], flags: dict[str, Any]
) -> Strategy:
    kind = str((defaults | own | flags).get("strategy", "vote"))
    under, over = ({f: v for f, v in t.items() if _takes(kind, f)} for t in (defaults, flags))
    try:
        return msgspec.convert(_merged(_merged(under, own), over), Strategy)
    except msgspec.ValidationError as error:
        raise ValueError(f"condition {name!r}: {error}") from None


def _takes(kind: str, field: str) -> bool:
    """Whether a setting meant for all conditions applies to a strategy of this `kind`."""
    if field in _OF_A_VOTE and kind not in VOTES:
        return False  # It would silently turn CoSQ's single answer into a vote.
    return field in Strategy.fields_of(kind) or field not in Strategy.__struct_fields__


def _merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for name, value in over.items():
        tables = isinstance(value, dict) and isinstance(base.get(name), dict)
        merged[name] = _merged(base[name], value) if tables else value
    return merged
