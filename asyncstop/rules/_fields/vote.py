"""A vote on objects, with a tally for each field."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, final

from asyncstop._values import freeze, kind, members
from asyncstop.rules._fields.cells import Cells, Mark, Object, Path, dotted, is_leaf
from asyncstop.rules._fields.count import FieldCount
from asyncstop.rules._votes import Majority, Vote
from asyncstop.rules.counting import Count
from asyncstop.rules.stopping import Stop
from asyncstop.rules.tally import Ballot, Tally


@final
@dataclass(frozen=True, kw_only=True)
class PerField:
    """Vote on each field of a dict, dataclass or pydantic model, nested ones included.

    The run stops when the stop rule holds for every field, and `Result.fields` gives each one's
    vote. The winning values are merged into one object and validated again; if that fails, the
    answer is the real one closest to them and `Result.detail` says so.

    Fields are named by dotted path, such as ``"vendor.note"``. A list is one field; a path such
    as ``"lines.comment"`` reaches into its items.

    Attributes:
        ignore: Fields that get no vote, such as free text. They come from the closest answer.
        unordered: Lists whose order does not matter, or True for all of them.
        vote: How each field's ballots are weighed.
    """

    ignore: Collection[str] = ()
    unordered: Collection[str] | bool = ()
    vote: Vote = dataclasses.field(default_factory=Majority)

    def __post_init__(self) -> None:
        for name in ("ignore", "unordered"):
            paths = getattr(self, name)
            if name == "unordered" and isinstance(paths, bool):
                continue
            if isinstance(paths, str) or not all(isinstance(path, str) for path in paths):
                raise TypeError(f"{name} must be a list of field names, not {paths!r}")
            object.__setattr__(self, name, tuple(paths))

    def count(self, stop: Stop | None, budget: int) -> Count:
        return FieldCount(self, stop, budget)

    def key(self, answer: Any) -> Hashable:
        """What the whole of `answer` is counted as."""
        return self._key(answer, ())

    def cells(self, answer: Any) -> Cells:
        """The fields of `answer` that are voted on. The object itself has the empty path."""
        return dict(self._walk(answer, ()))

    @staticmethod
    def column(cells: Cells, path: Path) -> tuple[Hashable, Any]:
        """What an object with these `cells` says about `path`: the key, and the value."""
        if path in cells:
            return cells[path]
        parent, _ = cells.get(path[:-1], (None, None))
        return Mark.ORPHAN if is_leaf(parent) else Mark.MISSING, None

    @staticmethod
    def adopt(tallies: Mapping[Path, Tally], won: dict[Path, Hashable]) -> None:
        """Where an object won, take the say in its fields from the traces that lack it."""
        for path in sorted(won, key=len):
            if won[path] is Mark.ORPHAN and not is_leaf(won[path[:-1]]):
                ballots = [b for b in tallies[path].ballots if b.key is not Mark.ORPHAN]
                won[path] = Tally(ballots, tallies[path].weigh).leader

    def merge(
        self, ballots: Sequence[Ballot], tallies: Mapping[Path, Tally], won: Mapping[Path, Hashable]
    ) -> tuple[Any, Ballot, str]:
        """The merged answer, the ballot closest to it, and a note if it had to stand in."""
        matches = Counter(
            ballot.index
            for path, tally in tallies.items()
            for ballot in tally.ballots
            if ballot.key == won[path]
        )
        closest = min(ballots, key=lambda ballot: (-matches[ballot.index], ballot.index))
        children: dict[Path, list[Path]] = {}
        for path in filter(None, tallies):
            children.setdefault(path[:-1], []).append(path)

        def build(path: Path) -> Any:
            key = won[path]
            voters = [ballot for ballot in tallies[path].ballots if ballot.key == key]
            value = min(voters, key=lambda b: (-matches[b.index], b.index)).answer
            if is_leaf(key):
                return key if key is Mark.MISSING else value
            fields = dict(members(value) or {})
            for child in children.get(path, ()):
                if isinstance(value, Mapping) or child[-1] in fields:
                    fields[child[-1]] = build(child)
            return _rebuild(value, {k: v for k, v in fields.items() if v is not Mark.MISSING})

        try:
            return build(()), closest, self._unmatched(ballots)
        except Exception as error:  # A model's own validators may raise anything.
            note = f"the merged object is not valid, so this is trace {closest.index}'s: {error}"
            return closest.answer, closest, note

    def _unmatched(self, ballots: Sequence[Ballot]) -> str:
        named = {*self.ignore, *(() if isinstance(self.unordered, bool) else self.unordered)}
        for ballot in ballots:
            if named:
                named -= set(_names(ballot.answer, ()))
        return f"no answer has the field {', '.join(sorted(named))}" if named else ""

    def _walk(self, value: Any, path: Path) -> Iterator[tuple[Path, tuple[Hashable, Any]]]:
        fields = self._fields(value, path)
        yield path, (self._key(value, path) if fields is None else Object(kind(value)), value)
        for name, member in (fields or {}).items():
            yield from self._walk(member, (*path, name))

    def _fields(self, value: Any, path: Path) -> dict[Hashable, Any] | None:
        fields = members(value)
        if fields is None:
            return None
        return {k: v for k, v in fields.items() if dotted((*path, k)) not in self.ignore}

    def _key(self, value: Any, path: Path) -> Hashable:
        if (fields := self._fields(value, path)) is not None:
            return kind(value), frozenset((k, self._key(v, (*path, k))) for k, v in fields.items())
        if isinstance(value, list | tuple):
            items = tuple(self._key(item, path) for item in value)
            unordered = self.unordered is True or dotted(path) in (self.unordered or ())
            return frozenset(Counter(items).items()) if unordered else items
        return Mark.NONE if value is None else freeze(value)


def _names(value: Any, path: Path) -> Iterator[str]:
    yield dotted(path)
    for name, member in (members(value) or {}).items():
        yield from _names(member, (*path, name))
    for item in value if isinstance(value, list | tuple) else ():
        yield from _names(item, path)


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
