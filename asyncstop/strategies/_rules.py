"""The arguments of `Controller` and `Turn` as plain data."""

from dataclasses import replace
from typing import Any

import msgspec

from asyncstop._voting.settings import Order, Schedule
from asyncstop.answers import FinalAnswer
from asyncstop.strategies import _names

_AS_THEY_ARE = ("max_traces", "concurrency", "schedule", "order", "deadline", "token_budget")


class Rules(
    msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True
):
    """How to vote. A field left as None takes the value of `preset`, or else `Controller`'s.

    A rule is written ``name`` or ``name:argument,keyword=value``, and ``none`` turns one off:
    ``Rules(stop="esc:3", prune="deepconf:threshold=17,window=64", abstain="agreement:0.6")``.
    """

    preset: str | None = None
    stop: str | None = None
    prune: str | None = None
    vote: str | None = None
    abstain: str | None = None
    max_traces: int | None = None
    concurrency: int | None = None
    schedule: Schedule | None = None
    order: Order | None = None
    deadline: float | None = None
    token_budget: int | None = None

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments for `Controller`.

        Raises:
            ValueError: A rule's name or argument is wrong.
        """
        chosen: dict[str, Any] = {}
        if self.preset is not None:
            chosen |= _names.build("preset", self.preset, _names.PRESETS) or {}
        if self.stop is not None:
            chosen["stop"] = _names.build_stop(self.stop)
        if self.prune is not None:
            chosen["prune"] = _names.build("prune", self.prune, _names.PRUNES)
        if self.vote is not None:
            chosen["vote"] = _names.build("vote", self.vote, _names.VOTES)
        if self.abstain is not None:
            chosen["abstain"] = _names.build("abstain", self.abstain, _names.ABSTAINS)
        given = {name: getattr(self, name) for name in _AS_THEY_ARE}
        return chosen | {name: value for name, value in given.items() if value is not None}


class TurnRules(Rules, frozen=True, kw_only=True):
    """`Rules`, and what counts as the answer in one turn of a chat.

    Attributes:
        extract: How a reply in words is read: ``final``, ``number``, ``math``, ``text`` or
            ``json``. By default only a marked answer is, such as ``Answer: 42``.
        bare: Also vote on a short reply that marks no answer, such as a label. An extractor
            that is named does so already.
        ignore: Tools' arguments and fields of JSON replies that need not agree.
        exact: Those that must agree, although they look like free text.
    """

    extract: str | None = None
    bare: bool | None = None
    ignore: tuple[str, ...] | None = None
    exact: tuple[str, ...] | None = None

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments for `Turn`."""
        chosen = super().arguments()
        if self.extract is not None or self.bare is not None:
            extract = _names.build("extract", self.extract or "final", _names.EXTRACTORS)
            if isinstance(extract, FinalAnswer) and self.bare is not None:
                extract = replace(extract, bare=self.bare)
            elif self.bare is False:
                raise ValueError(f"bare cannot be turned off for the extractor {self.extract!r}")
            chosen["extract"] = extract
        fields = {"ignore": self.ignore, "exact": self.exact}
        return chosen | {name: paths for name, paths in fields.items() if paths is not None}
