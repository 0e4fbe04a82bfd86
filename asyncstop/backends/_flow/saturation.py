"""Telling from timing alone that a server is full, so that spare traces would only cost time.

A full server either queues requests or slows every stream. A hosted API does neither, but its
latency varies so much that slowness alone proves nothing. So each test here looks for something
that chance does not give: streams whose timing follows what *our other streams* do.
"""

import math
import threading
from collections import deque
from dataclasses import dataclass

import anyio

from asyncstop.sources import Profile, TraceRequest

FEW_SLOTS = 4
"""A server with this many slots or fewer has none to spare even for one run."""

SLOWDOWN = 0.4
"""A server is full if 1% more streams make each token take this many percent longer."""

_SPARES_HELD = 32
_GLANCE, _LONG_SILENCE = 0.01, 1.0  # Seconds.
_SAMPLE_TOKENS = 4


class Monitor:
    """Keeps `Profile.saturated` up to date from the timing of a backend's streams.

    Attributes:
        waiting: Requests that have been sent and have no token yet.
        producing: Streams that have given a token and not yet ended.
    """

    def __init__(self) -> None:
        self.waiting = self.producing = self._spares = 0
        self.queueing, self.slowing = _Queueing(), _Slowing()
        self.lock = threading.Lock()

    async def hold(self, spare: TraceRequest) -> None:
        """Put off a new backend's spare until it is needed, or two streams have run at once.

        On a server with one slot, as Ollama has by default, it would delay the needed traces, and
        that server can be told only after a few of them. One that stays silent may be thinking
        about them all, so then the spare goes.
        """
        self._spares += 1
        silence = 0.0 if self._spares <= _SPARES_HELD else math.inf
        while spare.speculative and not self.queueing.has_overlapped and silence < _LONG_SILENCE:
            await anyio.sleep(_GLANCE)  # A run does not tell us when it comes to need a spare.
            silence = 0.0 if self.producing else silence + _GLANCE

    def is_saturated(self) -> bool:
        slots = self.queueing.slots
        queues = slots is not None and (slots <= FEW_SLOTS or self.waiting + self.producing > slots)
        return queues or self.slowing.is_found


class Timing:
    """Reports one request to its backend's `Monitor`, from being sent until `end`."""

    def __init__(self, monitor: Monitor, profile: Profile) -> None:
        self._monitor, self._profile = monitor, profile
        self._sent_at = anyio.current_time()
        self._started_at: float | None = None
        self._sampled_at: float | None = None
        self._tokens = self._streams = 0
        self._samples = _Sums()
        with monitor.lock:
            monitor.waiting += 1

    def received(self, tokens: int) -> None:
        monitor = self._monitor
        self._tokens += tokens
        if self._started_at is None:
            if tokens:
                self._started_at = now = anyio.current_time()
                with monitor.lock:
                    monitor.waiting -= 1
                    monitor.producing += 1
                    monitor.queueing.started(self._sent_at, now, monitor.producing)
                self._profile.saturated = monitor.is_saturated()
        elif self._tokens >= _SAMPLE_TOKENS:
            now = anyio.current_time()
            if self._sampled_at is not None:  # The first few tokens often come in one burst.
                streams = (self._streams + monitor.producing) / 2
                self._samples.add(streams, (now - self._sampled_at) / self._tokens)
            self._sampled_at, self._tokens, self._streams = now, 0, monitor.producing
            if monitor.producing == 1 and monitor.waiting >= 3:
                monitor.queueing.alone(self._started_at - self._sent_at, now - self._started_at)
                self._profile.saturated = monitor.is_saturated()

    def end(self) -> None:
        monitor = self._monitor
        with monitor.lock:
            if self._started_at is None:
                monitor.waiting -= 1
            else:
                monitor.producing -= 1
                monitor.queueing.ended(self._sent_at, self._started_at, anyio.current_time())
                monitor.slowing.add(self._samples)
            if not monitor.waiting:
                monitor.queueing.drained()
        self._profile.saturated = monitor.is_saturated()


@dataclass(frozen=True, slots=True)
class _Ended:
    sent_at: float
    started_at: float
    ended_at: float


class _Queueing:
    """Finds a server with a fixed number of slots, from its handovers.

    In a handover, a request that was already waiting starts when another stream ends. One can be
    chance. A streak of them is not, if each comes promptly, or after the same delay as the last.

    Attributes:
        slots: How many streams the server serves at once, if it has been seen to queue.
        has_overlapped: Whether it has ever served two at once.
    """

    PROOF = 12
    """The points that a streak needs. A backend's first streak starts with a third of them."""

    PATIENCE = 24
    """How many streams may start with no sign of a queue before the finding lapses."""

    def __init__(self) -> None:
        self.slots: int | None = None
        self._freed: deque[_Ended] = deque(maxlen=64)
        self._level = 1  # The number of slots that the streak suggests.
        self._peak = 0  # The most streams at once since requests began to wait.
        self._points = self.PROOF // 3
        self._last_delay = math.inf
        self._since_sign = 0
        self.has_overlapped = False

    def alone(self, first_token: float, seconds: float) -> None:
        """One stream has run for `seconds` while several others got nothing."""
        if not self.has_overlapped and seconds >= max(1.0, 2 * first_token):
            self.slots, self._since_sign = 1, 0

    def started(self, sent_at: float, now: float, producing: int) -> None:
        self.has_overlapped |= producing > 1
        self._since_sign += 1
        if producing > (self.slots or math.inf) or self._since_sign > self.PATIENCE:
            self.slots = None
        self._peak = max(self._peak, producing)
        freed = self._freed.popleft() if self._freed else None
        if freed is None or freed.ended_at <= sent_at:  # A slot was free when it was sent.
            self._last_delay = now - sent_at
            if producing <= self._level:
                return
        elif self._peak == self._level:
            points = self._handover(freed, sent_at, now)
            # Chance seldom gives strictly one stream at a time, so there one miss is forgiven.
            if points or self._level == 1:
                self._points = min(max(self._points + (points or -3), 0), self.PROOF)
                if self._points == self.PROOF or (points and self.slots == self._level):
                    self.slots, self._since_sign = self._level, 0
                return
        self._level = self._peak = producing
        self._points = 0
        self._freed.clear()

    def ended(self, sent_at: float, started_at: float, now: float) -> None:
        self._freed.append(_Ended(sent_at, started_at, now))

    def drained(self) -> None:
        """No request is waiting, so the slots that are free now will not be handed over."""
        self._freed.clear()
        self._peak = 0

    def _handover(self, freed: _Ended, sent_at: float, now: float) -> int:
        """Points for how unlike chance it is that a request started now, in `freed`'s slot."""
        delay, last_delay = now - freed.ended_at, self._last_delay
        self._last_delay = delay
        # How long the request went unserved for each slot, while the other stream was running.
        unserved = (freed.ended_at - max(freed.started_at, sent_at)) / self._level
        if 8 * delay < unserved and self._level == 1:
            return 4
        # Requests that are sent at even intervals also start at even intervals.
        sent_together = abs(sent_at - freed.sent_at) < delay / 2
        is_regular = sent_together and last_delay / 1.5 < delay < last_delay * 1.5
        return 2 * delay < unserved or is_regular


@dataclass(slots=True)
class _Sums:
    """For a regression of `y`, the seconds a token, on `x`, the streams that are producing."""

    count: float = 0.0
    x: float = 0.0
    y: float = 0.0
    xx: float = 0.0
    xy: float = 0.0
    yy: float = 0.0

    def add(self, x: float, y: float) -> None:
        self.count += 1
        self.x += x
        self.y += y
        self.xx += x * x
        self.xy += x * y
        self.yy += y * y


class _Slowing:
    """Finds a server whose streams speed up when others end, and slow down when others start.

    Each stream is compared only with itself, since a hosted API serves some faster than others.
    """

    KEPT = 0.97
    """The weight that earlier evidence keeps when a stream ends."""

    def __init__(self) -> None:
        self.is_found = False
        self._count = self._xx = self._xy = self._yy = 0.0

    def add(self, stream: _Sums) -> None:
        count = stream.count
        if count < 2 or stream.y <= 0:
            return
        # Taken about the stream's own means, and as shares of them.
        x, y = stream.x / count, stream.y / count
        self._count = self.KEPT * self._count + count - 1
        self._xx = self.KEPT * self._xx + stream.xx / (x * x) - count
        self._xy = self.KEPT * self._xy + stream.xy / (x * y) - count
        self._yy = self.KEPT * self._yy + stream.yy / (y * y) - count
        if self._count < 16 or self._xx < 0.05:
            self.is_found = False
            return
        slope = self._xy / self._xx
        error = math.sqrt(max(self._yy - slope * self._xy, 0) / self._count / self._xx)
        if self.is_found:
            self.is_found = slope > 0.6 * SLOWDOWN and slope > error
        else:
            self.is_found = slope > SLOWDOWN and slope - 4 * error > SLOWDOWN / 2
