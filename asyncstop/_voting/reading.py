"""From a trace's text to what is counted: `extract`, then `key`, then `equal`.

Any of them may be async, so the procedures here are `Steps`.
"""

from collections.abc import Callable, Hashable
from typing import Any

from asyncstop._engine.ledger import Steps
from asyncstop._engine.live import LiveTrace
from asyncstop._values import freeze, is_answer
from asyncstop._voting.settings import VoteSettings
from asyncstop.rules import PerField


class Reader:
    """Sets each trace's `answer` and `key`."""

    def __init__(self, settings: VoteSettings) -> None:
        self._extract = settings.extract
        self._key, self._equal = settings.key, settings.equal
        self._has_one_form = None
        if isinstance(settings.vote, PerField):
            self._key = settings.vote.key
        elif not (self._key or self._equal):
            self._key = getattr(settings.extract, "key", None)
            self._equal = getattr(settings.extract, "equal", None)
            self._has_one_form = getattr(settings.extract, "has_one_form", None)
        self._keys: dict[object, Hashable] = {}
        self._sharing: dict[object, list[LiveTrace]] = {}
        self._values: dict[Hashable, Any] = {}  # What each key was frozen from.
        self._groups: dict[Hashable, Hashable] = {}

    def read(self, trace: LiveTrace, done: Callable[[LiveTrace], None]) -> Steps:
        """Read a finished trace, then call `done`. Equal answers share one call of `key`."""
        answer = yield self._extract(trace.text)
        if not is_answer(answer):
            return done(trace)
        trace.answer = answer
        try:
            same: object = type(answer), freeze(answer)
        except TypeError:
            same = trace
        sharing = self._sharing.setdefault(same, [])
        sharing.append(trace)
        if same not in self._keys:
            if len(sharing) > 1:
                return None  # The first trace with this answer is still waiting for its key.
            value = (yield self._key(answer)) if self._key else answer
            key = self._keys[same] = self._freeze(value, trace)
            self._values.setdefault(key, value)
        for waiting in self._sharing.pop(same):
            waiting.key = self._keys[same]
            done(waiting)
        return None

    def has_one_form(self, answer: Any) -> bool:
        """Whether every trace that is counted with `answer` gave that very answer."""
        if self._equal or self._key:
            return not self._equal and bool(self._has_one_form and self._has_one_form(answer))
        return True

    def group_of(self, key: Hashable) -> Hashable:
        """The key of the group that `key` belongs to; None until `group` has compared it."""
        return self._groups.get(key) if self._equal else key

    def group(self, key: Hashable, done: Callable[[], None]) -> Steps:
        """Compare `key` with each group's first member in turn, then call `done`."""
        assert self._equal is not None
        group = key
        for first in dict.fromkeys(self._groups.values()):
            if (yield self._equal(self._values[first], self._values[key])):
                group = first
                break
        self._groups[key] = group
        done()

    def _freeze(self, value: Any, trace: LiveTrace) -> Hashable:
        try:
            key = freeze(value)
        except TypeError:
            if not self._equal:
                raise
            return trace.index, "left for `equal` to compare"
        return key if key == key else None
