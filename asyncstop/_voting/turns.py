"""The policy for one turn of a chat, which may hold nothing to vote on.

It is a vote that opens with a single trace. If that reply has nothing to vote on, it is the
turn's reply and no more is spent. Otherwise it is the first ballot of an ordinary vote.
"""

import json
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from asyncstop._engine import Ledger
from asyncstop._voting.reading import Exact, OtherReplies, Reading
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
        calls = _Calls(compared, lambda: self._voting) if tools else None
        super().__init__(source, settings, calls)
        self._voting = always
        self._passed_on = False

    def start(self, ledger: Ledger, decide: Callable[[Result], None], *more: Any) -> None:
        super().start(ledger, lambda result: decide(self._with_reply(result)), *more)

    def _step(self) -> bool:
        if not self._voting:
            self._open()
        return self._voting and super()._step()

    def _open(self) -> None:
        """Send one trace at a time, until one shows whether there is anything to vote on."""
        tries = len(samples := self._pipeline.samples)
        last = samples[-1] if samples else None
        if last and (last.fault or last.trace.key is not None or last.trace.status == "dropped"):
            self._voting = True
        elif last and not last.ended:
            return
        elif last and last.trace.status is not Status.FAILED:
            self._passed_on = True
            self._finish(Reason.NO_VOTES, tries)
        elif tries == min(OPENING_TRIES, self.settings.max_traces):
            self._finish(Reason.NO_VOTES, tries)
        else:
            self._scheduler.send(1)

    def _with_reply(self, result: Result) -> Result:
        if self._passed_on:
            detail = "not voted on: the first reply has nothing to vote on"
            return replace(result, winner=result.traces[-1], abstained=False, detail=detail)
        if result.winner is None and not result.abstained:
            for status in (Status.FINISHED, Status.TRUNCATED):
                if whole := [trace for trace in result.traces if trace.status is status]:
                    return replace(result, winner=whole[0])
        return result


class _Calls(OtherReplies):
    """Counts tool calls as they stand, unseen by `extract`, `key` and `equal`."""

    def __init__(self, compared: Callable[[Any], Hashable], voting: Callable[[], bool]) -> None:
        self._compared = compared
        self._voting = voting

    def recognise(self, text: str) -> Reading | None:
        if not text.startswith(_CALLS_START):
            return None
        try:
            calls = [(c["name"], self._compared(c["arguments"])) for c in json.loads(text)]
        except (ValueError, LookupError, TypeError, RecursionError):
            return None  # Prose that only begins like a call.
        return Reading(text, Exact(frozenset(Counter(calls).items())))

    def unread(self) -> Reading | None:
        # Were free text to cast no vote, one stray call would beat any number of refusals.
        return Reading(NO_CALLS, Exact(frozenset())) if self._voting() else None
