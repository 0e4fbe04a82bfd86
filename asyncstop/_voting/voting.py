"""The voting policy.

A trace's *place* is its launch index, or its turn to finish under ``order="finish"``. A place is
pending until its trace has been read (`Reader`) and judged (`Pruner`); then it goes on the `Board`
as a ballot or a blank. After each change, `_advance`

1. replays the reference over the places that are newly known in order, asking the stop rule;
2. asks what the pending places could still change (`look_ahead`), and decides if nothing;
3. cancels traces past the horizon, and launches as many as the schedule wants.
"""

import math
import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from asyncstop import _checks
from asyncstop._engine.ledger import Ledger
from asyncstop._engine.live import LiveTrace
from asyncstop._voting.board import Board
from asyncstop._voting.conclusion import conclude
from asyncstop._voting.outlook import Outlook, look_ahead
from asyncstop._voting.pruning import Pruner
from asyncstop._voting.reading import Reader
from asyncstop._voting.schedule import likely_read
from asyncstop._voting.settings import VoteSettings
from asyncstop.events import ThresholdSet, VoteCast
from asyncstop.results import Candidate, Reason, Result, Status
from asyncstop.rules import Ballot, DeepConf, Majority, Tally
from asyncstop.rules._stops import as_stop
from asyncstop.sources import Chunk, Source, TraceRequest, describe, members_of, trace_seed

GIVE_UP_AFTER = 8
"""With a stop rule, the run ends if none of this many first traces is readable or dropped."""


class Voting:
    """Samples `source` until the vote is settled."""

    _ledger: Ledger
    _decide: Callable[[Result], None]

    def __init__(self, source: Source, settings: VoteSettings) -> None:
        _checks.function("source", source)
        self.source, self.settings = source, settings
        self._members = members_of(source)
        _refuse_what_cannot_work(self._members, settings)
        self._stop = None if settings.stop is None else as_stop(settings.stop)
        self._races = self._stop is not None and self._stop.races
        self._by_finish = self._races or settings.order == "finish"
        self._seed = secrets.randbits(63) if settings.seed is None else settings.seed
        self._reader = Reader(settings)
        self._board = Board(settings)
        self._measure = _measure(settings)
        budget, models = settings.max_traces, len(self._members)
        scored = bool(settings.needs) or not isinstance(settings.weigh, Majority)
        self._pruners = [
            Pruner(self._measure, len(range(turn, budget, models)), scored=scored)
            for turn in range(models)
            if self._measure
        ]
        self._held = sum(pruner.warmup for pruner in self._pruners if pruner.holds_warmup)
        self._first_stop = self._held if settings.prune and settings.prune.strict else 1
        self._traces: list[LiveTrace] = []
        self._unjudged: dict[LiveTrace, None] = {}  # Read, but waiting for the threshold.
        self._places: dict[LiveTrace, int] = {}
        self._ungrouped: dict[int, LiveTrace] = {}  # Judged, but waiting for `equal`.
        self._alive: dict[int, bool] = {}  # Which of the first traces were readable or dropped.
        self._asked = self._streaming = 0
        self._grouping = self._advancing = self._stale = self._done = False
        if settings.abstain and self._outlook().hopeless:
            raise ValueError(
                f"with max_traces={budget}, even a unanimous vote would not pass "
                f"{settings.abstain} under {settings.stop}"
            )

    def start(self, ledger: Ledger, decide: Callable[[Result], None]) -> None:
        self._ledger, self._decide = ledger, decide
        self._advance()

    def interrupt(self, reason: Reason) -> None:
        for trace in list(self._unjudged):
            self._seat(trace)
        for place, trace in sorted(self._ungrouped.items()):
            # There is no time to await `equal`, so an async one leaves the answer in its own group.
            if self._reader.group_of(trace.key) is None:
                self._ledger.perform(self._reader.group(trace.key, lambda: None))
            self._cast(place, trace)
        self._finish(None, reason)

    def standing(self) -> tuple[Any, tuple[Candidate, ...]]:
        if self._ungrouped:
            waiting = map(self._ballot, self._ungrouped.values())
            tally = Tally([*self._board.whole().ballots, *waiting], self.settings.weigh)
            candidates = tally.candidates(tally.leader)
            return candidates[0].answer, candidates
        result, _ = self._board.count(None, Reason.CANCELLED, None)
        return result.answer, result.tally

    # One trace, from its first chunk to the board.

    def _on_chunk(self, trace: LiveTrace, chunk: Chunk) -> None:
        if trace.gauge and trace.gauge.feed(chunk):
            self._seat(trace, dropped=True)
            self._advance()

    def _on_closed(self, trace: LiveTrace) -> None:
        self._streaming -= 1
        if self._done:
            return
        if trace.outcome in (Status.FINISHED, Status.TRUNCATED) and trace.gauge:
            trace.gauge.finish()
        if trace.outcome is Status.FINISHED:
            trace.outcome = None  # If the run ends while its key is awaited, it was cancelled.
            self._ledger.perform(self._reader.read(trace, self._on_answer))
            if trace.outcome is not None:
                return  # It was read inline, and the vote has moved on already.
        elif trace not in self._places:
            self._on_read(trace)
        self._advance()

    def _on_answer(self, trace: LiveTrace) -> None:
        if not self._done and trace not in self._places:
            trace.outcome = Status.FINISHED
            self._on_read(trace)
            self._advance()

    def _on_read(self, trace: LiveTrace) -> None:
        if not self._pruners:
            return self._seat(trace)
        pruner = self._pruners[trace.request.index % len(self._pruners)]
        if pruner.is_warmup(trace):
            self._note_life(trace, trace.answer is not None)
        self._unjudged[trace] = None
        judged = [trace]
        if pruner.ended(trace):
            assert pruner.threshold is not None
            self._ledger.emit(ThresholdSet(pruner.threshold, pruner.window, trace.model))
            judged = self._traces[self._pruners.index(pruner) :: len(self._pruners)]
        for other in judged:
            if other not in self._places:
                dropped = pruner.drops(other)
                if dropped or (dropped is not None and other in self._unjudged):
                    self._seat(other, dropped=dropped)
        return None

    def _seat(self, trace: LiveTrace, *, dropped: bool = False) -> None:
        """End a trace and give it its place."""
        self._unjudged.pop(trace, None)
        place = len(self._places) if self._by_finish else trace.request.index
        self._places[trace] = place
        self._note_life(trace, dropped or trace.answer is not None)
        self._ledger.end(trace, Status.DROPPED if dropped else trace.outcome or Status.CANCELLED)
        if trace.status is not Status.FINISHED or trace.key is None:
            self._board.put(place, None)
        elif self._reader.group_of(trace.key) is None:
            self._ungrouped[place] = trace
        else:
            self._cast(place, trace)

    def _cast(self, place: int, trace: LiveTrace) -> None:
        if (group := self._reader.group_of(trace.key)) is not None:
            trace.key = group
        self._board.put(place, self._ballot(trace))
        tally = self._board.whole()
        self._ledger.emit(VoteCast(trace.index, trace.answer, tally.candidates(tally.leader, 10)))

    def _ballot(self, trace: LiveTrace) -> Ballot:
        # Until the window is known, scores would depend on which warm-up trace ended last.
        final = self._held or not any(pruner.warmup for pruner in self._pruners)
        scores = trace.gauge.scores(ended=True) if trace.gauge and final else None
        return Ballot(trace.index, trace.key, trace.answer, scores, trace.text)

    def _note_life(self, trace: LiveTrace, alive: bool) -> None:
        if trace.request.index < GIVE_UP_AFTER or (alive and self._by_finish):
            self._alive.setdefault(trace.request.index, alive)

    def _on_grouped(self) -> None:
        self._grouping = False
        for place, trace in sorted(self._ungrouped.items()):
            if self._reader.group_of(trace.key) is not None:
                self._cast(place, self._ungrouped.pop(place))
        self._advance()

    # The vote as a whole.

    def _advance(self) -> None:
        # A synchronous `equal` calls back in here, so loop instead of nesting.
        self._stale = True
        if not self._advancing:
            self._advancing = True
            while self._stale and not self._done:
                self._stale = False
                self._step()
            self._advancing = False

    def _step(self) -> None:
        board, stop, settings = self._board, self._stop, self.settings
        in_doubt = stop is not None and not any(self._alive.values())
        if in_doubt and len(self._alive) == GIVE_UP_AFTER:
            return self._finish(GIVE_UP_AFTER, Reason.NO_VOTES)
        while stop and self._asked < board.prefix:
            self._asked += 1
            tallies = board.tallies(self._asked) if self._asked >= self._first_stop else {}
            if tallies and all(map(stop, tallies.values())):
                return self._finish(self._asked, Reason.DECIDED)
        if board.prefix == settings.max_traces:
            return self._finish(None, Reason.EXHAUSTED)
        if not self._grouping and (trace := self._ungrouped.get(board.prefix)):
            self._grouping = True
            self._ledger.perform(self._reader.group(trace.key, self._on_grouped))
            if self._stale:
                return None

        outlook = self._outlook()
        if outlook.settled and not in_doubt:
            _, winner = board.count(outlook.horizon, Reason.SETTLED, stop)
            assert winner is not None
            place = self._places[next(t for t in self._traces if t.index == winner.index)]
            if place < board.prefix or self._reader.has_one_form(winner.answer):
                return self._finish(outlook.horizon, Reason.SETTLED)
            # The winning key is known, but an earlier trace may yet give it in other words.
            outlook = Outlook(place, place)
        # Until something but a failure comes in, the run may yet have to raise instead.
        first = self._traces[:GIVE_UP_AFTER]
        if outlook.hopeless and any(t in self._places and t.error is None for t in first):
            return self._finish(outlook.horizon, Reason.HOPELESS)
        if not self._by_finish:
            for trace in self._traces[outlook.horizon :]:
                if trace not in self._places and trace not in self._unjudged:
                    self._ledger.end(trace, Status.CANCELLED)
        needed = min(outlook.needed, GIVE_UP_AFTER) if in_doubt else outlook.needed
        for trace in self._traces[board.prefix : needed]:
            trace.request.speculative = False
        return self._launch(min(self._wanted(needed, in_doubt), outlook.horizon), needed)

    def _outlook(self) -> Outlook:
        board, settings = self._board, self.settings
        if board.prefix < self._held:
            return Outlook(self._held, settings.max_traces)
        if self._races or not (self._stop or settings.abstain):
            return Outlook(settings.max_traces, settings.max_traces)
        return look_ahead(
            list(board.columns.values()),
            board.prefix,
            len(self._traces),
            self._stop,
            settings.abstain,
            majority=isinstance(settings.vote, Majority),
        )

    def _wanted(self, needed: int, in_doubt: bool) -> int:
        """How many traces the schedule would have launched by now."""
        board, settings = self._board, self.settings
        budget = settings.max_traces
        if settings.schedule == "eager" or self._races or len(self._traces) == budget:
            return budget
        # Under a token budget, a spare trace could starve those that are needed.
        frugal = settings.schedule == "frugal" or self._ledger.has_budget
        if frugal or self._stop is None or (in_doubt and self._alive):
            return needed
        if board.prefix < self._held:
            return self._held
        columns = list(board.columns.values())
        return max(needed, likely_read(columns, board.prefix, board.placed, needed, self._stop))

    def _launch(self, wanted: int, needed: int) -> None:
        cap = self.settings.concurrency or math.inf
        while (index := len(self._traces)) < wanted and self._streaming < cap:
            k = self._measure.k if self._measure else 0
            trace = self._ledger.launch(
                self._members[index % len(self._members)],
                TraceRequest(index, trace_seed(self._seed, index), k, speculative=index >= needed),
                on_chunk=self._on_chunk if self._measure else None,
                on_closed=self._on_closed,
            )
            if trace is None:
                break
            self._traces.append(trace)
            self._streaming += 1
            if self._pruners:
                self._pruners[index % len(self._pruners)].watch(trace)

    def _finish(self, read: int | None, reason: Reason) -> None:
        self._done = True
        stop = None if reason.cuts_short else self._stop
        result, winner = self._board.count(read, reason, stop)
        voters = {ballot.index for ballot in self._board.whole(read).ballots}
        for trace in self._traces:
            trace.voted = trace.index in voters
        traces = self._ledger.close_all()
        own = [traces[trace.index] for trace in self._traces[:read]]
        result = replace(result, traces=traces, finish_order=self._by_finish)
        if len(self._pruners) == 1 and (pruner := self._pruners[0]).threshold is not None:
            threshold = pruner.threshold if pruner.threshold > -math.inf else None
            result = replace(result, threshold=threshold, window=pruner.window)
        self._decide(conclude(result, winner and traces[winner.index], own, self.settings))


def _measure(settings: VoteSettings) -> DeepConf | None:
    """How confidence is measured, if anything reads it."""
    if not (settings.prune or settings.needs):
        return None
    measure = settings.prune or DeepConf(threshold=-math.inf)
    return replace(measure, record=True) if "bottom" in settings.needs else measure


def _refuse_what_cannot_work(members: tuple[Source, ...], settings: VoteSettings) -> None:
    if settings.max_traces > len(members) and any(describe(m).greedy for m in members):
        raise ValueError(
            "a vote at temperature 0 would count copies of one reply as agreement: "
            "sample at a temperature such as 0.7, or set max_traces=1"
        )
    threshold = settings.prune and settings.prune.threshold
    fixed = threshold is not None and threshold > -math.inf
    if len(members) > 1 and (fixed or settings.needs - {"probability"}):
        raise ValueError(
            "DeepConf scores cannot be compared between models, so an Ensemble takes no fixed "
            "threshold and no rule that reads them: use DeepConf(), which warms up each model"
        )
