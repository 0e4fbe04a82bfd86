"""Reads a trace's answer and key, with `extract` and then `key`. Either may be async."""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from asyncstop._engine import LiveTrace, Steps
from asyncstop._engine.waiting import Signal
from asyncstop._values import freeze, is_answer, key_of
from asyncstop.answers import Extractor


@dataclass(frozen=True, slots=True)
class Exact:
    """A key that agrees only with itself, and that no key of the user's can equal."""

    value: Hashable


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
        values: What each key was before it was made hashable.
    """

    def __init__(
        self, extractor: Extractor[Any], others: OtherReplies, *, closes_early: bool = False
    ) -> None:
        self._closes_early = closes_early
        self.values: dict[Hashable, Any] = {}
        self._extractor, self._others = extractor, others
        self._keys: dict[object, Hashable] = {}
        self._under_way: dict[object, Signal] = {}

    def watch(self) -> Callable[[str], bool] | None:
        """`Extractor.watch` for a new trace, if this vote may close traces at their answer."""
        return self._extractor.watch() if self._closes_early else None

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
                self.values.setdefault(trace.key, trace.key)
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
                self._under_way[same] = Signal()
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
