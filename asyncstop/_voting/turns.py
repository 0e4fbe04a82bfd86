"""The policy for one turn of a chat, which may hold nothing to vote on.

It is a vote that opens with a single trace. If that reply has nothing to vote on, it is the
turn's reply and no more is spent. Otherwise it is the first ballot of an ordinary vote.
"""

import json
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from asyncstop._engine.ledger import Ledger, Steps
from asyncstop._engine.live import LiveTrace
from asyncstop._voting.reading import Reader
from asyncstop._voting.settings import VoteSettings
from asyncstop._voting.voting import Voting
from asyncstop.answers import JSON
from asyncstop.results import Reason, Result, Status
from asyncstop.rules import PerField
from asyncstop.sources import Source

OPENING_TRIES = 3
"""The run fails if this many opening traces fail, one after another."""

NO_CALLS = "[]"
"""The answer of a reply that could have called a tool, and has only free text."""

_CALLS_START = '[{"arguments":'  # As `canonical_tool_calls` writes them.


class TurnVoting(Voting):
    """Votes on a turn, or passes on its first reply. Either way that reply is `Result.winner`.

    Args:
        tools: Whether a reply may be a tool call.
        always: Whether to vote without waiting to see what the first reply holds.
        ignore: Arguments of calls and fields of answers that are not compared.
    """

    def __init__(
        self,
        source: Source,
        settings: VoteSettings,
        *,
        tools: bool,
        always: bool,
        ignore: Sequence[str],
    ) -> None:
        if isinstance(settings.vote, PerField):
            raise ValueError(
                "a turn returns one real reply, but PerField merges several: use ignore=[...] for "
                "the fields that do not matter"
            )
        compared = PerField(ignore=ignore).key
        if ignore and isinstance(settings.extract, JSON) and not (settings.key or settings.equal):
            settings = replace(settings, key=compared)
        super().__init__(source, settings)
        self._voting = always
        self._passed_on = False
        if tools:
            self._reader = _CallReader(settings, compared, lambda: self._voting)

    def start(self, ledger: Ledger, decide: Callable[[Result], None]) -> None:
        super().start(ledger, lambda result: decide(self._with_reply(result)))

    def _step(self) -> None:
        if self._voting:
            return super()._step()
        tries = len(self._traces)
        last = self._traces[-1] if tries else None
        if last is None or last.status is Status.FAILED:
            if tries == min(OPENING_TRIES, self.settings.max_traces):
                return self._finish(None, Reason.NO_VOTES)
            return self._launch(tries + 1, tries + 1)
        if last.key is not None or last.status is Status.DROPPED:
            self._voting = self._stale = True
        elif last in self._places or last in self._unjudged:
            self._passed_on = True
            self._finish(None, Reason.NO_VOTES)
        return None

    def _with_reply(self, result: Result) -> Result:
        if self._passed_on:
            detail = "not voted on: the first reply has nothing to vote on"
            return replace(result, winner=result.traces[-1], abstained=False, detail=detail)
        if result.winner is None and not result.abstained:
            for status in (Status.FINISHED, Status.TRUNCATED):
                if whole := [trace for trace in result.traces if trace.status is status]:
                    return replace(result, winner=whole[0])
        return result


@dataclass(frozen=True, slots=True)
class _Calls:
    """The key of a turn's tool calls, which no answer in words can equal."""

    calls: frozenset[Hashable]


class _CallReader(Reader):
    """Counts tool calls as they stand, unseen by `extract`, `key` and `equal`."""

    def __init__(
        self,
        settings: VoteSettings,
        compared: Callable[[Any], Hashable],
        voting: Callable[[], bool],
    ) -> None:
        super().__init__(settings)
        self._compared = compared
        self._voting = voting

    def read(self, trace: LiveTrace, done: Callable[[LiveTrace], None]) -> Steps:
        def or_no_calls(trace: LiveTrace) -> None:
            # Were free text to cast no vote, one stray call would beat any number of refusals.
            if trace.key is None and self._voting():
                trace.answer, trace.key = NO_CALLS, _Calls(frozenset())
            done(trace)

        if key := self._calls_in(text := trace.text):
            trace.answer, trace.key = text, key
            done(trace)
        else:
            yield from super().read(trace, or_no_calls)

    def group_of(self, key: Hashable) -> Hashable:
        return key if isinstance(key, _Calls) else super().group_of(key)

    def _calls_in(self, text: str) -> _Calls | None:
        if not text.startswith(_CALLS_START):
            return None
        try:
            calls = [(c["name"], self._compared(c["arguments"])) for c in json.loads(text)]
        except (ValueError, LookupError, TypeError, RecursionError):
            return None  # Prose that only begins like a call.
        return _Calls(frozenset(Counter(calls).items()))
