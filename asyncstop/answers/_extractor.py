"""The `Extractor` base class, and the adapter that makes one from a plain function."""

import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from inspect import isawaitable
from typing import Any, Generic, TypeAlias, TypeVar

from asyncstop._values import Comparer
from asyncstop.results import Trace
from asyncstop.sources import Source

T_co = TypeVar("T_co", covariant=True)
T = TypeVar("T")

Ask: TypeAlias = Callable[[Source], Awaitable[Trace]]
"""Runs one trace of a source, and bills it to the current run."""


@dataclass(slots=True, eq=False)
class Group:
    """A set of answers that are counted as the same.

    Attributes:
        members: Each distinct key in the group, in launch order.
        votes: How many traces gave any of those keys.
    """

    members: list[Any]
    votes: int = 0


class Extractor(ABC, Generic[T_co]):
    """Reads the answer from a reply, and says which answers count as the same.

    A subclass must define `__call__`. Every other member has a default. `__call__`, `key`, `equal`
    and `assign` may be plain or async. They run on the event loop, so plain ones should be quick.

    `assign`, `family` and `refine_key` are written for one `equal`. So a class that defines its own
    `equal` does not inherit them from a parent such as `Number`.

    Attributes:
        instruction: A sentence for the prompt that makes replies readable by this extractor.
    """

    instruction: str = ""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "equal" in vars(cls):
            for name in {"assign", "family", "refine_key"} - vars(cls).keys():
                setattr(cls, name, getattr(Extractor, name))

    @abstractmethod
    def __call__(self, text: str) -> T_co | Awaitable[T_co | None] | None:
        """Return the answer in a reply, or ``None`` if it has none and so casts no vote."""

    @property
    def schema(self) -> dict[str, Any] | None:
        """The JSON Schema of the answers, if they are JSON."""
        return None

    @property
    def comparer(self) -> Comparer | None:
        """How the fields of its answers are compared, if they are JSON. `PerField` follows it."""
        return None

    def why_unread(self, text: str) -> str:
        """Say why a reply gave no answer, for `Result.detail`."""
        return ""

    def key(self, answer: Any) -> Any:
        """Return the key under which an answer is counted. By default, the answer itself."""
        return answer

    def refine_key(self, key: Hashable, text: str) -> Hashable:
        """Add to a key anything in its reply that matters and that the answer lacks, as a unit.

        The result must be `equal` to ``key``.
        """
        return key

    def equal(self, first: Any, candidate: Any) -> bool | Awaitable[bool]:
        """Say whether the key ``candidate`` joins the group whose first key is ``first``."""
        return bool(first == candidate)

    def assign(self, key: Any, groups: Sequence[Group]) -> Any:
        """Return the group that a new key joins, or ``None`` to start a new one.

        Override it if a key must be compared with several groups at once. ``groups`` is sorted by
        votes, most first. The default returns ``NotImplemented``, so `equal` is used.
        """
        return NotImplemented

    def family(self, key: Any) -> Hashable:
        """Return a coarse class for a key. Keys of different families are never compared.

        Narrow families save comparisons, and let a vote end without waiting for slow traces.
        """
        return None

    @property
    def merges_keys(self) -> bool:
        """Whether unequal keys may be merged: true if `equal` or `assign` is overridden."""
        return (type(self).equal, type(self).assign) != (Extractor.equal, Extractor.assign)

    def watch(self) -> Callable[[str], bool] | None:
        """Return a function that follows one streamed reply, or ``None`` to read it to its end.

        The function is given each piece of text. It returns true once no further text could change
        what `__call__` reads. The run then closes the stream, and the trace votes.
        """
        return None

    def remark(self) -> str:
        """Return a note for `Result.detail` about the run that this extractor is bound to."""
        return ""

    def bind(self, ask: Ask) -> "Extractor[T_co]":
        """Return the extractor to use for one run. By default it is this one.

        Args:
            ask: ``await ask(source)`` runs one trace of a judge, and bills it to the run.
        """
        return self


class Unreadable(ValueError):
    """A reply gives no answer. The message says why."""


class Parser(Extractor[T_co]):
    """An extractor whose one method either reads the answer or says why it cannot."""

    @abstractmethod
    def _parse(self, text: str) -> T_co:
        """Return the answer in a reply, or raise `Unreadable`."""

    def __call__(self, text: str) -> T_co | None:
        """Return the answer in ``text``, or ``None``."""
        try:
            return self._parse(text)
        except Unreadable:
            return None

    def why_unread(self, text: str) -> str:
        """Say why ``text`` gives no answer."""
        try:
            self._parse(text)
        except Unreadable as error:
            return str(error)
        return ""


def likeliest(fitting: Sequence[Group]) -> Group | None:
    """Return the first of the groups that a key fits, unless the second has as many votes.

    After one ``7 cm`` and one ``7 km``, a bare ``7`` is no evidence for either.
    """
    tied = len(fitting) > 1 and fitting[0].votes == fitting[1].votes
    return fitting[0] if fitting and not tied else None


def groups_fitting(
    key: Any, groups: Sequence[Group], equal: Callable[[Any, Any], bool]
) -> list[Group]:
    """Return the groups in which every member is `equal` to ``key``.

    A bare ``7`` may join ``7 cm`` or ``7 km``, but it must not bring those two together.
    """
    return [group for group in groups if all(equal(member, key) for member in group.members)]


def as_extractor(
    extract: Callable[[str], Awaitable[T | None] | T | None],
    *,
    key: Callable[[Any], Any] | None = None,
    equal: Callable[[Any, Any], Any] | None = None,
) -> Extractor[T]:
    """Wrap any function from a reply to its answer as an `Extractor`.

    Args:
        extract: An extractor or a function. Any of its attributes that is named like a member of
            `Extractor` replaces that member's default.
        key: Replaces `Extractor.key`. If it or ``equal`` is given, none of ``extract``'s own
            comparison methods are used.
        equal: Replaces `Extractor.equal`.
    """
    if isinstance(extract, Extractor) and not (key or equal):
        return extract
    return _Adapter(extract, key, equal)


class _Adapter(Extractor[Any]):
    def __init__(
        self,
        read: Callable[[str], Any],
        key: Callable[[Any], Any] | None,
        equal: Callable[[Any, Any], Any] | None,
    ) -> None:
        self._read, self._key, self._equal = read, key, equal
        members = {n: getattr(read, n, None) for n in ("instruction", "why_unread", "watch")}
        if key or equal:
            members |= {"key": key, "equal": equal}
        else:
            names = ("key", "refine_key", "equal", "assign", "family")
            members |= {name: getattr(read, name, None) for name in names}
        vars(self).update({name: member for name, member in members.items() if member})

    def __call__(self, text: str) -> Any:
        return self._read(text)

    @property
    def schema(self) -> dict[str, Any] | None:
        return getattr(self._read, "schema", None)

    @property
    def merges_keys(self) -> bool:
        return "equal" in vars(self) or "assign" in vars(self)

    def bind(self, ask: Ask) -> Extractor[Any]:
        bind = getattr(self._read, "bind", None)
        return as_extractor(bind(ask), key=self._key, equal=self._equal) if bind else self


async def same_answer(extractor: Callable[[str], Any], answer: Any, gold: Any) -> bool:
    r"""Say whether an extractor's answer counts as the same as the gold answer.

    The gold is read by the same extractor: unchanged, as ``\boxed{gold}`` or as ``Answer: gold``,
    whichever first gives an answer. A gold that cannot be read is used as it is. The two are then
    compared by the extractor's ``key`` and ``equal``.

    Args:
        extractor: Any extractor, sync or async.
        answer: What ``extractor`` gave for a reply. No answer is never right.
        gold: The right answer as the data set has it. A dict or a list is read as JSON.
    """
    if answer is None or answer == "" or gold is None:
        return False
    written = json.dumps(gold, default=str) if isinstance(gold, dict | list) else str(gold)
    expected = await _read(extractor, written)
    if expected is None:
        expected = written if isinstance(answer, str) else gold
        if type(expected) is not type(answer):  # key and equal expect the extractor's own type
            return bool(answer == expected)
    rules = as_extractor(extractor)
    answer, expected = await _call(rules.key, answer), await _call(rules.key, expected)
    return bool(answer == expected or await _call(rules.equal, expected, answer))


async def _read(extractor: Callable[[str], Any], gold: str) -> Any:
    for text in (gold, rf"\boxed{{{gold}}}", f"Answer: {gold}"):
        # A user's extractor may fail on a form that its model never writes.
        with suppress(ValueError, LookupError, AttributeError):
            if (read := await _call(extractor, text)) not in (None, ""):
                return read
    return None


async def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    result = function(*arguments)
    return await result if isawaitable(result) else result
