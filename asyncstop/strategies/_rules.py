"""`Controller`'s arguments as plain data."""

from typing import Any

import msgspec

from asyncstop._voting.schedule import Schedule
from asyncstop._voting.settings import Order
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
