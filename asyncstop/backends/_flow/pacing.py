"""Which waiting request goes next, and when: the queue, the rate limits and the spend cap.

Nothing here waits or reads a clock. `Limits` calls these classes under its lock.
"""

import bisect
import itertools
import math
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from asyncstop._async import Wakeup
from asyncstop.sources import TraceRequest

FADE = 10.0
"""Seconds after a pause at which the request rate has doubled. After 30 s it is 512 times."""

_FIRST_GAP, _LONGEST_GAP = 0.01, 1.0
_CATCH_UP = 0.05  # Timers fire late, which must not lower the rate.
_MEMORY = 5.0  # Seconds over which the accepted rate is averaged.

BETWEEN_REQUESTS = 0.05
"""Seconds for which a run with no open request counts as under way, as it may send more."""

LONG_RUN = 40
"""How many requests each run is assumed to need, until enough have ended to show otherwise."""

_RANK = attrgetter("rank")


@dataclass(slots=True, eq=False)
class Waiter:
    """A queued request, and the means to wake its task."""

    request: TraceRequest
    wakeup: Wakeup = field(default_factory=Wakeup)


@dataclass(slots=True, eq=False)
class _RunQueue:
    """The waiters of one run."""

    rank: tuple[int, int]
    waiters: list[Waiter] = field(default_factory=list)


class RequestQueue:
    """Waiters grouped by run: oldest run first or, with `take_turns`, least recently served."""

    def __init__(self, *, take_turns: bool) -> None:
        self._take_turns = take_turns
        self._by_run: dict[str, _RunQueue] = {}
        self._queues: list[_RunQueue] = []
        self._tickets = itertools.count(1)
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __contains__(self, run_id: object) -> bool:
        return run_id in self._by_run

    def add(self, waiter: Waiter, *, retry: bool) -> None:
        """Queue a request. A retry has had its turn already, so it goes ahead."""
        request = waiter.request
        queue = self._by_run.get(request.run_id)
        if queue is None:
            queue = self._by_run[request.run_id] = _RunQueue(self._rank(request, ahead=retry))
            bisect.insort(self._queues, queue, key=_RANK)
        queue.waiters.insert(0 if retry else len(queue.waiters), waiter)
        self._count += 1

    def remove(self, waiter: Waiter, *, served: bool) -> None:
        request = waiter.request
        queue = self._by_run[request.run_id]
        queue.waiters.remove(waiter)
        self._count -= 1
        if queue.waiters and (self._order(request) or not served):
            return
        del self._queues[bisect.bisect_left(self._queues, queue.rank, key=_RANK)]
        if queue.waiters:
            queue.rank = self._rank(request, ahead=False)
            bisect.insort(self._queues, queue, key=_RANK)
        else:
            del self._by_run[request.run_id]

    def first(self, favoured: Iterable[str] = ()) -> Waiter:
        """The next waiter: the first non-speculative request, or else the first of all.

        Needed requests of the `favoured` runs go before any other.
        """
        ahead = sorted(filter(None, map(self._by_run.get, favoured)), key=_RANK)
        for queue in itertools.chain(ahead, self._queues):
            for waiter in queue.waiters:
                # Runs clear `speculative` without telling us, so it is read afresh at each turn.
                if not waiter.request.speculative:
                    return waiter
        return self._queues[0].waiters[0]

    def _rank(self, request: TraceRequest, *, ahead: bool) -> tuple[int, int]:
        ticket = next(self._tickets)
        return self._order(request), (-ticket if ahead else ticket)

    def _order(self, request: TraceRequest) -> int:
        return 0 if self._take_turns or request.takes_turns else request.run_order


class Bucket:
    """A token bucket that can run into debt, since a reply's size is known only afterwards."""

    def __init__(self, per_minute: float) -> None:
        # A full bucket and 60 seconds of refill together make up the limit.
        self._rate = self.level = per_minute / 61
        self._filled_at = -math.inf

    def delay(self, amount: float, now: float) -> float:
        """The seconds until `amount` may be taken from `level`."""
        if self._rate == math.inf:
            return 0.0
        self.level = min(self._rate, self.level + max(0.0, now - self._filled_at) * self._rate)
        self._filled_at = now
        return (min(amount, self._rate) - self.level) / self._rate


class Throttle:
    """Pauses at a 429, then resumes gradually, so that the queued requests do not all go at once.

    The gap between requests doubles with each pause, but never beyond the gap at which the server
    has lately been accepting them. It then shrinks with time, slowly at first and ever faster, so a
    real limit is approached gently, and a limit that was lifted is forgotten within a minute.
    """

    def __init__(self) -> None:
        self._next_at = self._resumed_at = -math.inf
        self._gap = 0.0
        self._is_paused = False
        self._accepted = 0  # Since resuming.
        self._lately_accepted = self._lately_seconds = 0.0
        self._doubled_gap = 0.0

    def delay(self, now: float) -> float:
        """The seconds until the next request may go."""
        return self._next_at - now

    def sent(self, now: float) -> None:
        """Note that a request is being sent."""
        if self._is_paused:
            self._resume(now)
        elif self._resumed_at == -math.inf:
            self._resumed_at = now
        self._accepted += 1
        if gap := self._gap_at(now):
            self._next_at = max(self._next_at, now - _CATCH_UP) + gap

    def refused(self, sent_at: float, now: float, pause: float) -> None:
        """Note a 429, and send nothing for `pause` seconds."""
        self._next_at = max(self._next_at, now + pause)
        self._accepted -= 1
        # Requests from before the last pause bring more 429s, which tell us nothing new.
        if sent_at >= self._resumed_at and not self._is_paused:
            self._is_paused = True
            self._doubled_gap = min(_LONGEST_GAP, max(_FIRST_GAP, 2 * self._gap_at(now)))

    def _resume(self, now: float) -> None:
        seconds = now - self._resumed_at
        kept = math.exp(-max(seconds, 0) / _MEMORY)
        self._lately_accepted = self._lately_accepted * kept + self._accepted
        self._lately_seconds = self._lately_seconds * kept + seconds
        self._gap = self._doubled_gap
        if self._lately_accepted > 0:
            self._gap = min(self._gap, self._lately_seconds / self._lately_accepted)
        # Time that passed with nothing to send counts towards shrinking the gap.
        self._resumed_at, self._accepted, self._is_paused = min(now, self._next_at), 0, False

    def _gap_at(self, now: float) -> float:
        return self._gap and self._gap * math.pow(0.5, ((now - self._resumed_at) / FADE) ** 2)


@dataclass(slots=True)
class _RunCost:
    began: float
    open: int = 0
    spent: float = 0.0


class Spend:
    """The spend cap, which lets current runs finish before it starts new ones.

    Money spent on a run that the cap then cuts off is wasted. So a new run begins only if the money
    left would cover it and every run under way. Near the cap, fewer and fewer runs are under way at
    once, until the last one has all that remains.

    Attributes:
        spent: The cost so far.
        reserved: The cost of the output that open requests have yet to receive.
    """

    def __init__(self, cap: float) -> None:
        self.cap = cap
        self.spent = self.reserved = 0.0
        self._runs: dict[str, _RunCost] = {}
        self._idle_since: dict[str, float] = {}
        self._is_tight = False
        self._ended = 0
        self._costs = self._squared_costs = self._longest_seconds = 0.0

    def delay(
        self, request: TraceRequest, cost: float, now: float, queued: Container[str]
    ) -> float:
        """The seconds until it is worth asking again for a request of this cost; 0 to send it.

        Args:
            queued: The runs that have requests waiting.
        """
        if self.cap == math.inf:
            return 0.0
        self._retire(now, queued)
        left = self.cap - self.spent - self.reserved
        if request.run_id in self._runs:
            # A needed request may pass the cap by its own cost, so that its run can finish.
            is_alone = len(self._idle_since) == len(self._runs)
            may_go = left > cost * request.speculative or is_alone
        else:
            may_go = not self._runs or left > (len(self._runs) + 1) * self._reserve_per_run(cost)
            self._is_tight = not may_go
        return 0.0 if may_go else BETWEEN_REQUESTS if self._idle_since else math.inf

    def is_too_late(self, request: TraceRequest, now: float) -> bool:
        """Whether this is a new run that has less time left than recent runs have needed."""
        return request.run_id not in self._runs and request.deadline - now < self._longest_seconds

    def favoured(self) -> Iterable[str]:
        """The runs to serve first: those under way, if a new run is waiting for them to end."""
        return self._runs if self._is_tight else ()

    def opened(self, run_id: str, now: float) -> None:
        """Note that a run has sent a request."""
        if self.cap < math.inf:
            self._runs.setdefault(run_id, _RunCost(now)).open += 1
            self._idle_since.pop(run_id, None)

    def closed(self, run_id: str, cost: float, now: float) -> None:
        """Note that a request has ended, and what it cost in all."""
        if run := self._runs.get(run_id):
            run.open -= 1
            run.spent += cost
            if not run.open:
                self._idle_since[run_id] = now

    def _reserve_per_run(self, request_cost: float) -> float:
        """The money to reserve for each run under way."""
        # Expensive runs last longer, so they are more common among those under way than among all.
        typical = self._squared_costs / self._costs if self._costs else 0.0
        # Cheap runs end first, so the first few to end say little.
        uncertainty = len(self._runs) / (len(self._runs) + self._ended)
        return typical + uncertainty * LONG_RUN * request_cost

    def _retire(self, now: float, queued: Container[str]) -> None:
        for run_id, since in list(self._idle_since.items()):
            if abs(now - since) >= BETWEEN_REQUESTS and run_id not in queued:
                del self._idle_since[run_id]
                run = self._runs.pop(run_id)
                cost = run.spent
                self._longest_seconds = max(since - run.began, 0.95 * self._longest_seconds)
                self._ended += 1
                self._costs = 0.995 * self._costs + cost
                self._squared_costs = 0.995 * self._squared_costs + cost**2
