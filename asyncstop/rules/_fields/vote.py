"""`PerField`: a vote on objects, with a tally for each field."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, final

from asyncstop import _checks
from asyncstop.rules._fields.comparing import Comparison, loosely
from asyncstop.rules._fields.count import FieldCount
from asyncstop.rules._votes import Majority, Vote
from asyncstop.rules.counting import Count, Method
from asyncstop.rules.stopping import Stop
from asyncstop.rules.tally import tally_for


@final
@dataclass(frozen=True, kw_only=True)
class PerField(Method):
    """Vote on each field of a dict, dataclass or pydantic model, nested ones included.

    A list of objects is a table. Its rows are matched across samples, whether they are missing,
    extra or out of order, and each cell gets a vote. A list of plain values is one value.

    The run stops once every field that can settle has. Free text that never comes out the same is
    not waited for: it is taken from the closest answer, and the result is undecided.
    `Result.fields` gives each field's vote. The winning values are merged into one object and
    validated again; if that fails, the answer is the closest real one and `Result.detail` says so.

    Fields are named by dotted path, such as ``"vendor.note"``, or ``"lines.comment"`` for a column.

    Attributes:
        ignore: Fields that get no vote, such as free text. They come from the closest answer.
        unordered: Lists of plain values whose order does not matter, or True for all of them.
            Each item then gets its own vote.
        ordered: Lists of objects whose order does matter. Each is one value, not a table.
        normalise: Text fields to compare without their case, spacing and punctuation; or, for each
            field, your function from a value to what is compared. The answer keeps a real value.
        vote: How each field's ballots are weighed.
    """

    ignore: Collection[str] = ()
    unordered: Collection[str] | bool = ()
    ordered: Collection[str] = ()
    normalise: Collection[str] | Mapping[str, Callable[[Any], Any]] = ()
    vote: Vote = field(default_factory=Majority)

    reads = "objects"

    def __post_init__(self) -> None:
        for name in ("ignore", "unordered", "ordered", "normalise"):
            paths = getattr(self, name)
            if name == "unordered" and isinstance(paths, bool):
                continue
            named = isinstance(paths, Collection) and all(isinstance(p, str) for p in paths)
            if isinstance(paths, str) or not named:
                raise TypeError(f"{name} must be a list of field names, not {paths!r}")
            if not isinstance(paths, Mapping):
                object.__setattr__(self, name, tuple(paths))
        for path, function in self._comparison.normalise.items():
            _checks.function(f"normalise[{path!r}]", function)

    def key(self, answer: Any) -> Hashable:
        """What the whole of `answer` is counted as."""
        return self._comparison.key(answer, "")

    def count(self, stop: Stop | None, budget: int) -> Count:
        return FieldCount(tally_for(self.vote, budget), stop, self._comparison)

    @property
    def weigh(self) -> Vote:
        return self.vote

    @cached_property
    def _comparison(self) -> Comparison:
        ways = self.normalise
        normalise = ways if isinstance(ways, Mapping) else dict.fromkeys(ways, loosely)
        return Comparison(self.ignore, self.unordered, self.ordered, normalise)
