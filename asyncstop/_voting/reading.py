"""From a reply to what it is counted as: its answer, its key, and the key's group.

`Reader` calls the extractor and then its `key`. `Groups` joins the keys that its `equal` or
`assign` counts as one answer. Any of these may be async. A turn's tool calls and JSON get an
`ObjectKey`.
"""

import inspect
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

from asyncstop._engine import LiveTrace, Steps
from asyncstop._engine.waiting import FirstTrue, Latch
from asyncstop._values import Comparer, freeze, is_answer, key_of
from asyncstop.answers import Extractor, Group


@dataclass(frozen=True, slots=True)
class Exact:
    """A key that agrees only with itself, and that no key of the user's can equal."""

    value: Hashable


@dataclass(frozen=True)
class ObjectKey(Exact):
    """The key of a reply's tool calls or JSON. It keeps the values, for partial comparison.

    Attributes:
        objects: The arguments of each call, or the JSON, with its comparer.
    """

    objects: Sequence[tuple[Comparer, Any]] = field(compare=False, repr=False)

    @classmethod
    def of(cls, *objects: tuple[Comparer, Any]) -> Self:
        """The key of these values."""
        return cls(_key(objects, ()), objects)

    def without(self, names: Collection[str]) -> Hashable:
        """The key that it would have if these fields were ignored."""
        return _key(self.objects, names) if names else self.value

    @cached_property
    def shape(self) -> Hashable:
        """The key that it would have if all its `texts` were ignored."""
        return self.without(self.texts)

    @cached_property
    def texts(self) -> dict[str, tuple[str, ...]]:
        """The strings in each field, except the `exact` fields."""
        found: defaultdict[str, list[str]] = defaultdict(list)
        for comparer, value in self.objects:
            for each, part in comparer.parts(value):
                if each.name and not each.is_exact and isinstance(part, str | None):
                    found[each.full_name] += [] if part is None else [part]
        return {name: tuple(sorted(strings)) for name, strings in found.items()}


def _key(objects: Sequence[tuple[Comparer, Any]], without: Collection[str]) -> Hashable:
    """Parallel calls have no order, but a call that is made twice counts twice."""
    keys = Counter((comparer.tool, comparer.key(value, without)) for comparer, value in objects)
    return frozenset(keys.items())


class Reading(NamedTuple):
    """An answer, and what it is counted as. With no key, it casts no vote."""

    answer: Any
    key: Exact | None


class OtherReplies:
    """Replies that vote although they are not answers, such as tool calls. By default, none."""

    def content(self, trace: LiveTrace) -> Any:
        """What the extractor is given."""
        return trace.text

    def recognise(self, text: str) -> Reading | None:
        """What `text` counts as, if it is such a reply. The extractor then never sees it."""
        return None

    def unread(self) -> Reading | None:
        """What a reply counts as when the extractor finds no answer in it."""
        return None


class Reader:
    """Reads finished traces.

    Attributes:
        values: What each key was before it was made hashable, which is what gets compared.
        unrefined: The original of each key that `Extractor.refine_key` changed.
    """

    def __init__(self, extractor: Extractor[Any], others: OtherReplies) -> None:
        self.values: dict[Hashable, Any] = {}
        self.unrefined: dict[Hashable, Hashable] = {}
        self._extractor, self._others = extractor, others
        self._keys: dict[object, Hashable] = {}
        self._under_way: dict[object, Latch] = {}

    def read(self, trace: LiveTrace) -> Steps:
        """Set the trace's `answer` and `key`, if it has them."""
        reading = self._others.recognise(content := self._others.content(trace))
        if reading is None and is_answer(answer := (yield self._extractor(content))):
            common = trace.info.variant(answer) if trace.info.variant else answer
            trace.answer = answer
            if is_answer(common):
                trace.answer = common
                key = yield from self._key_of(common, trace)
                trace.key = self._extractor.refine_key(key, content)
                if trace.key is not key:
                    self.values.setdefault(trace.key, trace.key)
                    self.unrefined[trace.key] = key
        if trace.key is None and (reading := reading or self._others.unread()):
            trace.answer, trace.key = reading

    def _key_of(self, answer: Any, trace: LiveTrace) -> Steps:
        """The key of `answer`. Equal answers share one call."""
        try:
            same: object = type(answer), key_of(answer)
        except TypeError:
            same = trace
        while same in self._under_way:
            yield self._under_way[same].wait()
        if same not in self._keys:
            value = self._extractor.key(answer)
            if inspect.isawaitable(value):
                self._under_way[same] = Latch()
                try:
                    value = yield value
                finally:
                    self._under_way.pop(same).set()
            self._keys[same] = self._hashable(value, trace)
            self.values.setdefault(self._keys[same], value)
        return self._keys[same]

    def _hashable(self, value: Any, trace: LiveTrace) -> Hashable:
        try:
            key = freeze(value)
        except TypeError:
            if not self._extractor.merges_keys:
                raise
            return trace.index, "left for `equal` to compare"
        return key if key == key else None


class Groups:
    """The groups of one vote.

    Keys are put in groups in counting order, so timing cannot change the groups. A group is named
    by its first key, unrefined if no other group has that name, so that rules see ``7 cm`` as 7.
    Keys are compared only within a family (`Extractor.family`).

    Attributes:
        renamed: How many keys are in a group that has another name.
    """

    def __init__(self, extractor: Extractor[Any], reader: Reader) -> None:
        self._extractor = extractor
        self._compares = extractor.merges_keys
        self.renamed = 0
        self._values, self._unrefined = reader.values, reader.unrefined
        self._names: dict[Hashable, Hashable] = {}  # Each grouped key's group.
        self._groups: dict[Hashable, Group] = {}
        self._families: defaultdict[Hashable, dict[Group, Hashable]] = defaultdict(dict)
        self._ungrouped: defaultdict[Hashable, Counter[Hashable]] = defaultdict(Counter)
        self._family_of: dict[Hashable, Hashable] = {}
        self._contested: set[Hashable] = set()  # Families where an ungrouped key may join another.

    def knows(self, key: Hashable) -> bool:
        """Whether `key` has its group."""
        return key in self._names or isinstance(key, Exact) or not self._compares

    def name(self, key: Hashable) -> Hashable:
        """The group of `key`, which until it is grouped is its own."""
        return self._names.get(key, key)

    def expect(self, key: Hashable) -> bool:
        """Note a vote that will be counted later. Return whether its key has no group to join."""
        if self.knows(key):
            return True
        if key not in self._family_of:
            self._family_of[key] = self._extractor.family(self._values[key])
        family = self._family_of[key]
        self._ungrouped[family][key] += 1
        if family in self._families or len(self._ungrouped[family]) > 1:
            self._contested.add(family)
        return family not in self._contested

    def uncertain(self) -> set[Hashable]:
        """Return the keys whose votes count as pending, because they may yet join another key.

        In a family with no group yet, the most frequent key is left out. If it later joins the
        group of a pending trace, that is the same as the pending trace voting for it.
        """
        keys: set[Hashable] = set()
        for family in self._contested:
            waiting = self._ungrouped[family]
            keys.update(waiting)
            if family not in self._families:
                keys.remove(max(waiting, key=waiting.__getitem__))
        return keys

    def group(self, key: Hashable) -> Steps:
        """Give `key` its group, unless it has one."""
        if self.knows(key):
            return
        family, value = self._family_of[key], self._values[key]
        groups = sorted(self._families.get(family, ()), key=lambda group: -group.votes)
        group = (yield from self._choose(value, groups)) if groups else None
        if group is None:
            unrefined = self._unrefined.get(key, key)
            name = key if unrefined in self._groups else unrefined
            group = self._groups[name] = Group([])
            self._families[family][group] = name
        group.members.append(value)
        self._names[key] = self._families[family][group]
        self.renamed += self._names[key] != key
        del self._ungrouped[family][key]
        if not self._ungrouped[family]:
            self._contested.discard(family)

    def count(self, key: Hashable) -> None:
        """Note that a vote for `key` has been counted."""
        if group := self._groups.get(self.name(key)):
            group.votes += 1

    def _choose(self, value: Any, groups: Sequence[Group]) -> Steps:
        """The group that `value` joins, or None. `groups` has the most votes first."""
        if (chosen := (yield self._extractor.assign(value, groups))) is not NotImplemented:
            return chosen
        equal = self._extractor.equal
        for index, group in enumerate(groups):
            same = equal(group.members[0], value)
            # An async `equal` gets all groups at once, after a leader that is likely to match.
            if inspect.isawaitable(same) and (index or group.votes == 1):
                rest = [equal(other.members[0], value) for other in groups[index + 1 :]]
                found = yield FirstTrue([same, *rest])
                return None if found is None else groups[index + found]
            if (yield same):
                return group
        return None
