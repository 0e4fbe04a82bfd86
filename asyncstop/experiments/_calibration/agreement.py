"""The agreement that a stored vote would have had if it had waited for its traces in order.

A vote with no `Abstain` ends once its answer is certain, so its tally depends on which traces were
quick. A calibrated vote waits. Its answer is the same, and its agreement lies between the least and
the most that the unfinished traces could have made it.
"""

from collections import Counter
from collections.abc import Hashable

from asyncstop._values import freeze
from asyncstop._voting.settings import VoteSettings
from asyncstop.experiments._running.store import Record, StoredTrace
from asyncstop.results import Status
from asyncstop.rules import Majority
from asyncstop.rules.prospects import PENDING, Prospect, prospects
from asyncstop.rules.stopping import Margin, Stop, as_stop


def may_settle_early(settings: VoteSettings) -> bool:
    """Whether such a vote can end before an earlier trace has."""
    return bool(settings.stop) and settings.abstain is None and isinstance(settings.vote, Majority)


def left_a_gap(record: Record, settings: VoteSettings) -> bool:
    """Whether this vote did, so that its stored scores are not those of launch order."""
    if not may_settle_early(settings):
        return False
    column = _column(record, settings)
    if PENDING not in column:
        return False
    return not record.decided or any(t.voted for t in record.traces[column.index(PENDING) :])


def agreement_range(record: Record, settings: VoteSettings) -> tuple[float, float]:
    """The least and the most that the launch-order agreement of an answered `record` can be."""
    if settings.stop is None or not left_a_gap(record, settings):
        return record.agreement, record.agreement
    counted = Counter(freeze(trace.answer) for trace in record.traces if trace.voted)
    if counted != {freeze(line.answer): line.votes for line in record.tally}:
        return 0.0, 1.0  # Answers written differently shared a line, and keys are not stored.
    stop, winner, column = as_stop(settings.stop), freeze(record.answer), _column(record, settings)
    shares: list[float] = []
    for here in prospects(column, column.index(PENDING)):
        last = here.read == len(column)
        if last or stop.could_pick(here):
            shares += _shares(here, winner, None if last else stop)
            if stop.must_hold(here):
                break
    return min(shares, default=0.0), max(shares, default=1.0)


def _column(record: Record, settings: VoteSettings) -> list[Hashable]:
    return [*map(_vote, record.traces), *[PENDING] * (settings.max_traces - len(record.traces))]


def _vote(trace: StoredTrace) -> Hashable:
    if trace.voted:
        return freeze(trace.answer)
    unjudged = trace.status == Status.FINISHED and trace.answer is not None
    return PENDING if unjudged or trace.status == Status.CANCELLED else None


def _shares(here: Prospect, winner: Hashable, stop: Stop | None) -> list[float]:
    """Shares that span those the winner could have, if the vote ended here."""
    ours = here.column[: here.read].count(winner)
    votes, pending = here.lead + here.rival + here.others, here.pending
    most = (ours + pending) / (votes + pending)
    if not isinstance(stop, Margin) or here.leader != winner:
        return [most, ours / (votes + pending)]
    # The rule must hold too. A vote against never helps it, so one such vote is the kindest case.
    gains = range(pending + 1)
    unopposed = [g for g in gains if stop.holds(ours + g, here.rival, here.others)]
    opposed = [g for g in gains[:-1] if stop.holds(ours + g, here.rival or 1, here.others)]
    return [
        most,
        *((ours + gain) / (votes + gain) for gain in unopposed[:1]),
        *((ours + gain) / (votes + pending) for gain in opposed[:1]),
    ]
