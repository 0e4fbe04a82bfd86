"""The policy for one turn of a chat, which may hold nothing to vote on.

It is a vote that opens with a single trace. If that reply has nothing to vote on, it is the
turn's reply and no more is spent. Otherwise it is the first ballot of an ordinary vote.

Calls and JSON replies are counted without their free text. Of those that share the winning tally,
the most typical is the turn's reply.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from asyncstop._engine import Ledger, LiveTrace
from asyncstop._voting.comparing import Comparison, Parts
from asyncstop._voting.free_text import most_typical
from asyncstop._voting.outlook import Outlook
from asyncstop._voting.reading import Exact, OtherReplies, Reading
from asyncstop._voting.settings import VoteSettings
from asyncstop._voting.voting import Voting
from asyncstop.answers import JSON
from asyncstop.results import Reason, Result, Status, Trace
from asyncstop.rules.counting import Method
from asyncstop.sources import Source

OPENING_TRIES = 3
"""The run fails if this many opening traces fail, one after another."""

AGREED_TURN = 6
"""The most traces that the default schedule spends on a turn whose replies agree."""

NO_CALLS = "[]"
"""The answer of a reply that could have called a tool, and has only free text."""

_NO_CALLS_KEY = Exact(frozenset())


def compares_fields(settings: VoteSettings) -> bool:
    """Whether answers are JSON whose comparison is left to us."""
    return isinstance(settings.extract, JSON) and not (settings.key or settings.equal)


class TurnVoting(Voting):
    """Votes on a turn, or passes on its first reply. Either way that reply is `Result.winner`.

    Args:
        tools: Whether a reply may be a tool call.
        always: Whether to vote without waiting to see what the first reply holds.
    """

    def __init__(
        self,
        source: Source,
        settings: VoteSettings,
        comparison: Comparison,
        *,
        tools: bool,
        always: bool,
    ) -> None:
        self._comparison = comparison
        self._compares_fields = compares_fields(settings)
        if self._compares_fields:
            settings = replace(settings, key=lambda answer: comparison.of_answer(answer).key)
        if tools or self._compares_fields:
            self._spend_at_first = AGREED_TURN
        calls = _Calls(comparison, lambda: self._voting) if tools else None
        super().__init__(source, settings, calls)
        # Whoever asks for abstention must never get a reply that no vote has seen.
        self._voting = always or settings.abstain is not None
        self._passed_on = False
        self._parts: dict[int, Parts | None] = {}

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

    def _is_settled(self, outlook: Outlook) -> bool:
        """Whether the winning tally is certain, and also which of its wordings is most typical.

        That holds if one wording has most of the tally wherever the reference might stop, even
        should every pending trace join it in other words.
        """
        if not outlook.settled:
            return False
        places = [self._decider.at(place) for place in range(outlook.horizon)]
        keys = [each and each.ballot and self._groups.name(each.ballot.key) for each in places]
        [(leader, _)] = Counter(key for key in keys if key is not None).most_common(1)
        wordings = {
            place: parts.text
            for place, sample in enumerate(places)
            if sample and keys[place] == leader and (parts := self._parts_of(sample.trace))
        }
        if not wordings:
            return True  # An answer in words, which has no fields.
        [(commonest, _)] = Counter(wordings.values()).most_common(1)
        margin = 0
        for place, sample in enumerate(places):
            if sample is None or place in wordings:
                margin += 1 if wordings.get(place) == commonest else -1
            if margin <= 0 and place + 1 >= outlook.needed:
                return False
        return True

    def _parts_of(self, trace: Trace | LiveTrace) -> Parts | None:
        """How a trace that voted was compared; None if it is neither a call nor a JSON reply."""
        if trace.index not in self._parts:
            parts = None
            if isinstance(trace.key, Exact):
                parts = self._comparison.of_calls(trace.text)
            elif self._compares_fields:
                parts = self._comparison.of_answer(trace.answer)
            self._parts[trace.index] = parts
        return self._parts[trace.index]

    def _with_reply(self, result: Result) -> Result:
        if self._passed_on:
            detail = "not voted on: the first reply has nothing to vote on"
            return replace(result, winner=result.traces[-1], abstained=False, detail=detail)
        voted = (self._parts_of(trace) for trace in result.traces if trace.voted)
        self._comparison.check_names(list(filter(None, voted)))
        if result.winner is not None:
            return self._with_typical_winner(result, result.winner)
        if not result.abstained:
            for status in (Status.FINISHED, Status.TRUNCATED):
                if whole := [trace for trace in result.traces if trace.status is status]:
                    return replace(result, winner=whole[0])
        return result

    def _with_typical_winner(self, result: Result, first: Trace) -> Result:
        if first.key == _NO_CALLS_KEY:
            note = "not compared: the words of replies that call no tool"
            return replace(result, detail="; ".join(filter(None, (result.detail, note))))
        voters = [trace for trace in result.traces if trace.voted and trace.key == first.key]
        parts = [each for trace in voters if (each := self._parts_of(trace))]
        # A vote with a count of its own, such as `Best`, has chosen its trace already.
        if not parts or isinstance(self.settings.vote, Method):
            return result
        winner = voters[most_typical([each.text for each in parts])]
        notes = [result.detail]
        if fields := sorted({name for each in parts for name, _ in each.left_out}):
            notes.append(f"not compared: {', '.join(fields)}")
        if not parts[0].has_substance and len({each.text for each in parts}) > 1:
            notes.append("the replies hold nothing else, so their agreement was not tested")
            withheld = self.settings.abstain is not None
            result = replace(result, decided=False, agreement=0.0, abstained=withheld)
        return replace(
            result,
            answer=None if result.abstained else winner.answer,
            winner=winner,
            tally=(replace(result.tally[0], answer=winner.answer), *result.tally[1:]),
            detail="; ".join(filter(None, notes)),
        )


class _Calls(OtherReplies):
    """Counts tool calls, unseen by `extract`, `key` and `equal`."""

    def __init__(self, comparison: Comparison, voting: Callable[[], bool]) -> None:
        self._comparison = comparison
        self._voting = voting

    def recognise(self, text: str) -> Reading | None:
        parts = self._comparison.of_calls(text)
        return None if parts is None else Reading(text, Exact(parts.key))

    def unread(self) -> Reading | None:
        # Were free text to cast no vote, one stray call would beat any number of refusals.
        return Reading(NO_CALLS, _NO_CALLS_KEY) if self._voting() else None
