"""`PerField`: a vote on objects, which merges the winner of each field into one answer."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, final

from asyncstop import _checks
from asyncstop._values import Comparer, FieldOptions, field_names, ignore_hint, join, members
from asyncstop.results import FieldResult, Reason, Result
from asyncstop.rules._field_tallies import Field, Mark, Object
from asyncstop.rules._votes import Majority, Vote
from asyncstop.rules.counting import Count, Method
from asyncstop.rules.partial import PartialVote, Position
from asyncstop.rules.stopping import ANY_VERDICT, CONTINUES, Rule, Verdicts
from asyncstop.rules.tally import Ballot, Counts, Tally, tally_for

# Spaces and punctuation, except where they are part of a number, as in -1.5, 3-4 or 6".
_STRAY_MARKS = re.compile(
    r"""[.,-](?!\d)|(?<=[^\W\d])-|(?<!\d)["'`\u2018-\u201f]|[!?;]|(?<!\d)\s|\s(?!\d)"""
)


@final
@dataclass(frozen=True, kw_only=True)
class PerField(Method):
    """Vote on each field of a dict, dataclass or pydantic model, nested ones included.

    A list of objects is a table. Its rows are matched across samples, even if some are missing or
    extra. Each cell gets a vote, and so does the order of the rows. A list of plain values is one
    value.

    The run stops once every field has settled or cannot settle. Free text that never comes out the
    same is not waited for: it is taken from the closest answer, and the result is undecided.
    `Result.fields` gives each field's vote. The winning values are merged into one object and
    validated again; if that fails, the answer is the closest real one and `Result.detail` says so.

    Fields are named by dotted path, such as ``"vendor.note"``, or ``"lines.comment"`` for a column.
    The options and schema marks of a `JSON` extractor apply too.

    Attributes:
        ignore: Fields that get no vote, such as free text. They come from the closest answer.
        unordered: Lists whose order does not matter, or True for all of them. Each item then gets
            its own vote.
        ordered: Lists that must match as a whole, in order. Each is one value, not a table.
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
        for option in ("ignore", "unordered", "ordered", "normalise"):
            given = getattr(self, option)
            if option != "unordered" or not isinstance(given, bool):
                names = field_names(option, given)
                object.__setattr__(self, option, given if isinstance(given, Mapping) else names)
        for path, function in self._comparer.options.normalise.items():
            _checks.function(f"normalise[{path!r}]", function)

    def key(self, answer: Any) -> Hashable:
        """What the whole of `answer` is counted as."""
        return self._comparer.key(answer)

    def count(self, stop: Rule | None, budget: int) -> Count:
        return _FieldCount(tally_for(self.vote, budget), stop, self._comparer)

    def extending(self, base: Comparer) -> "PerField":
        """A copy of this vote that also follows an extractor's options and schema."""
        extended = copy(self)
        vars(extended)["_comparer"] = Comparer(self._options.plus(base.options), base.schema)
        return extended

    @property
    def weigh(self) -> Vote:
        return self.vote

    @cached_property
    def _comparer(self) -> Comparer:
        return Comparer(self._options)

    @property
    def _options(self) -> FieldOptions:
        ways, unordered = self.normalise, self.unordered
        return FieldOptions(
            ignore=tuple(self.ignore),
            unordered=unordered if isinstance(unordered, bool) else tuple(unordered),
            ordered=tuple(self.ordered),
            normalise=ways if isinstance(ways, Mapping) else dict.fromkeys(ways, _loosely),
        )


def _loosely(value: Any) -> Any:
    """Text without its case, its spacing, or punctuation outside a number."""
    if not isinstance(value, str):
        return value
    return _STRAY_MARKS.sub("", " ".join(unicodedata.normalize("NFC", value).casefold().split()))


_MOST_NAMED = 8
_FURTHEST = 6
"""How many traces ahead a field is checked for a chance to settle."""


class _FieldCount(Count):
    """Keeps a tally for each field, and merges the winning values."""

    is_predictable = False

    def __init__(self, tally: Tally, stop: Rule | None, comparer: Comparer) -> None:
        super().__init__(tally, stop)
        self._root = Field(comparer, tally)
        self._open = [self._root.tally]  # The tallies that the vote is waiting on.
        self.guide = stop and _EveryField(stop, lambda: self._open)

    def add(self, ballot: Ballot | None, *, lost: bool = False) -> None:
        super().add(ballot, lost=lost)
        self._root.add(ballot, ballot and ballot.answer, lost=lost)
        self._open = [tally for tally in self._root.awaited() if not self.verdict_on(tally)]

    def verdict(self) -> Reason | None:
        if self._open or self.stop is None or not self.tally.ballots:
            return None
        held = _winner_of(self._root, lambda t: (t.leader, self.verdict_on(t) is Reason.DECIDED))
        return Reason.DECIDED if held.is_settled else Reason.FUTILE

    def result(self, reason: Reason) -> tuple[Result, Ballot | None]:
        if not any(self.tally.weights.values()):
            return super().result(reason)
        root = _winner_of(self._root, partial(self.winner_of, reason=reason))
        merger = _Merger(root)
        closest = next(ballot for ballot in self.tally.ballots if ballot.index == merger.closest)
        answer, error = merger.merge()
        notes = []
        if error:
            answer = closest.answer
            whose = f"trace {closest.index}'s"
            notes.append(f"the merged object is not valid, so this is {whose}: {error}")
        if names := self._unknown_names():
            notes.append(f"no answer has the field {', '.join(names)}")
        if self.stop and not root.is_settled:
            notes += _why_unsettled(root, merger)
        result = Result(
            answer=answer,
            decided=root.is_settled,
            agreement=root.agreement,
            reason=reason,
            detail="; ".join(notes),
            tally=self.tally.candidates(closest.key),
            lost=self.tally.lost,
            fields=merger.fields,
        )
        return result, closest

    def _unknown_names(self) -> list[str]:
        comparer = self._root.comparer
        names = set(comparer.options.names)
        for ballot in self.tally.ballots:
            names -= comparer.names_in(ballot.answer) if names else set()
        return sorted(names)


class _EveryField(Rule):
    """Predicts `rule` on the tallies that are still open, knowing only the traces counted."""

    def __init__(self, rule: Rule, open_tallies: Callable[[], list[Tally]]) -> None:
        self._rule, self._open_tallies = rule, open_tallies
        self._earliest: dict[int, int] = {}  # By the number of traces counted.

    def possible(self, counts: Counts, here: Position) -> Verdicts:
        counted = here.vote.counted
        if counted not in self._earliest:
            # Text may yet prove to be free text, which is not waited for.
            votes = [v for v in self._votes() if not isinstance(v.tally.top_two[0], str)]
            self._earliest = {counted: max(map(self._first_chance, votes), default=0)}
        return ANY_VERDICT if here.read >= self._earliest[counted] else CONTINUES

    def forecast(self, vote: PartialVote, dissent: int) -> int:
        # Whole objects seldom agree, so after the start `dissent` says nothing about one field.
        dissent = 0 if vote.counted else dissent
        return max((self._rule.forecast(each, dissent) for each in self._votes()), default=0)

    def _votes(self) -> list[PartialVote]:
        """One for each different count among the open tallies."""
        kinds = {(t.margin, isinstance(t.top_two[0], str)): t for t in self._open_tallies()}
        return [PartialVote(tally) for tally in kinds.values()]

    def _first_chance(self, vote: PartialVote) -> int:
        for here in vote.ahead():
            verdicts = (self._rule.possible(each, here) for each in here.outcomes() if each.lead)
            if here.pending >= _FURTHEST or any(each != CONTINUES for each in verdicts):
                return here.read
        return vote.budget + 1


@dataclass(frozen=True, slots=True)
class _Winner:
    """The vote on one field, and on those of its parts that count.

    Attributes:
        is_copied: Whether voting could not settle it, so it is copied from the closest trace.
        order_decided: False for a table whose samples do not agree on the order of its rows.
    """

    field: Field
    key: Hashable
    decided: bool
    parts: Mapping[Hashable, "_Winner"]
    is_copied: bool
    order_decided: bool = True

    def __iter__(self) -> Iterator["_Winner"]:
        yield self
        for part in self.parts.values():
            yield from part

    @property
    def voters(self) -> list[Ballot]:
        return [ballot for ballot in self.field.tally.ballots if ballot.key == self.key]

    @property
    def agreement(self) -> float:
        """The lowest among this and its parts."""
        shares = [each.field.tally.agreement(each.key) for each in self]
        orders = [each.field.order for each in self if each.key is Mark.TABLE]
        return min(shares + [order.agreement(Mark.USUAL_ORDER) for order in orders if order])

    @property
    def is_settled(self) -> bool:
        """Whether this and all its parts are decided."""
        return all(each.decided and each.order_decided for each in self)


def _winner_of(field: Field, judge: Callable[[Tally], tuple[Hashable, bool]]) -> _Winner:
    """The winners from `field` down. `judge` gives a tally's, and whether that is decided."""
    key, decided = judge(field.tally)
    parts = {label: _winner_of(part, judge) for label, part in field.parts(key).items()}
    if key is not Mark.TABLE and not isinstance(key, Object):
        return _Winner(field, key, decided and not field.is_free_text, parts, field.is_free_text)
    # If the traces agree that there is a further row, but not on what it holds, it is voted out.
    kept = sum(part.key is not Mark.MISSING for part in parts.values())
    usual = field.usual_size(key)
    order = field.order if key is Mark.TABLE else None
    in_order = order is None or judge(order) == (Mark.USUAL_ORDER, True)
    return _Winner(field, key, decided and kept >= usual, parts, 3 * kept < 2 * usual, in_order)


class _Merger:
    """Merges the winners under `root`.

    Attributes:
        closest: The index of the trace that agrees with the most of them.
        fields: The vote on each plain field, table and cell, by dotted path.
    """

    def __init__(self, root: _Winner) -> None:
        self._root = root
        self._matches = Counter(b.index for each in root if not each.is_copied for b in each.voters)
        self.closest = self._nearest(root.field.tally.ballots).index
        self.fields: dict[str, FieldResult] = {}
        self._error: Exception | None = None

    def merge(self) -> tuple[Any, Exception | None]:
        """The merged answer, and the first error if some object in it was not valid."""
        return self._build(self._root, ""), self._error

    def _build(self, winner: _Winner, path: str) -> Any:
        voters = winner.field.tally.ballots if winner.is_copied else winner.voters
        value = self._nearest(voters).answer
        if isinstance(winner.key, Object) and not winner.is_copied:
            return self._build_object(value, winner, path)
        if winner.key is Mark.TABLE and not winner.is_copied:
            rows = [row for row in winner.parts.values() if row.key is not Mark.MISSING]
            built = [self._build(row, join(path, n)) for n, row in enumerate(rows)]
            value = tuple(built) if isinstance(value, tuple) else built
        if path:
            shown = None if value is Mark.MISSING else value
            self.fields[path] = FieldResult(shown, winner.agreement, winner.is_settled)
        return value

    def _build_object(self, like: Any, winner: _Winner, path: str) -> Any:
        fields = dict(members(like) or {})
        for label, part in winner.parts.items():
            value = self._build(part, join(path, label))
            if isinstance(like, Mapping) or label in fields:
                fields[label] = value
        try:
            return _rebuild(like, {k: v for k, v in fields.items() if v is not Mark.MISSING})
        except Exception as error:  # A model's own validators may raise anything.
            self._error = self._error or error
            return like

    def _nearest(self, ballots: list[Ballot]) -> Ballot:
        return min(ballots, key=lambda ballot: (-self._matches[ballot.index], ballot.index))


def _rebuild(like: Any, fields: dict[Any, Any]) -> Any:
    """An object of the same type as `like` with these `fields`, which has passed validation."""
    if members(like) == fields:
        return like
    if isinstance(like, Mapping):
        return fields
    if hasattr(like, "model_validate"):
        built = like.model_validate(fields, by_name=True, by_alias=False)
    else:
        built = type(like)(**fields)
    if members(built) != fields:
        raise ValueError(f"validating {type(like).__name__} a second time changed its values")
    return built


def _why_unsettled(root: _Winner, merger: _Merger) -> Iterator[str]:
    if names := [name for name, field in merger.fields.items() if not field.decided]:
        more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
        yield f"these fields did not settle: {', '.join(names[:_MOST_NAMED])}{more}"
    else:
        yield "the samples did not agree on all the rows or fields"
    if texts := {each.field.comparer.name for each in root if each.field.is_free_text} - {""}:
        yield ignore_hint(texts)
    if tables := sorted({each.field.comparer.name for each in root if not each.order_decided}):
        unordered = "True" if "" in tables else json.dumps(tables, ensure_ascii=False)
        yield f"the order of the rows differs: if it does not matter, pass unordered={unordered}"
