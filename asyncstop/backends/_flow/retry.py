"""Sending a trace within its limits, and again after a transient error."""

import logging
import math
import random
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import anyio

from asyncstop._async import close
from asyncstop._checks import whole
from asyncstop.backends._flow.limits import Gate, Limits, Permit, batch_load
from asyncstop.backends._flow.saturation import Monitor, ReadQueue, Timing
from asyncstop.errors import AsyncstopError, Scope, TraceError
from asyncstop.sources import (
    Chunk,
    DescribedSource,
    Model,
    Profile,
    Source,
    TraceRequest,
    describe,
    wrap_each,
)

log = logging.getLogger("asyncstop.backends")

RETRIES = 3
FIRST_BACKOFF = 0.5
MAX_RETRY_AFTER = 120.0

_monitors: WeakKeyDictionary[Profile, Monitor | None] = WeakKeyDictionary()


def limited(model: Model, limits: Limits, *, retries: int = RETRIES) -> Model:
    """Put any model under `limits`, with the retries that the network backends have.

    A trace is retried, with the same index and seed, if before any output it raises
    `TransientError`, or a `TraceError` whose status is 408, 409, 429 or 5xx. Retries obey
    ``X-Should-Retry`` and a ``Retry-After`` of up to 120 s, or else back off from 0.5 s. A busy
    server that is serving other traces gets eight times as many tries. A 429 pauses every request,
    unless only one prompt keeps failing.
    """
    check_options(limits, retries)

    def call(*args: Any, **settings: Any) -> Source:
        return wrap_each(model(*args, **settings), lambda source: govern(source, limits, retries))

    return call


def check_options(limits: Limits | None, retries: int) -> None:
    if limits is not None and not isinstance(limits, Limits):
        raise TypeError(f"limits must be a Limits, not {limits!r}")
    whole("retries", retries, 0)


def govern(
    source: Source, limits: Limits, retries: int, read_queue: ReadQueue | None = None
) -> DescribedSource:
    """`source` under `limits`, with retries, and with a `Profile` of what is learned as it runs."""
    info = describe(source)
    gate = Gate(limits, info)
    profile = gate.profile
    if profile not in _monitors:
        # A backend that declares itself saturated needs no monitor.
        _monitors[profile] = None if profile.saturated else Monitor()
    # Under nested limits, only the inner layer sees when a request is really sent.
    is_outer = isinstance(source, DescribedSource) and isinstance(source.open, _Governed)
    monitor = None if is_outer else _monitors[profile]
    governed = _Governed(source, gate, retries, monitor, read_queue)
    return DescribedSource(governed, replace(info, profile=profile))


@dataclass(slots=True)
class _Tries:
    """The failed tries of one request.

    Attributes:
        served: `Gate.served` when it was last tried.
        weight: How much they count towards `retries`. A busy server's count for less.
    """

    served: int
    count: int = 0
    weight: float = 0.0


@dataclass(slots=True)
class _Governed:
    """A source that waits for a permit, reports its timing, and retries."""

    source: Source
    gate: Gate
    retries: int
    monitor: Monitor | None
    read_queue: ReadQueue | None
    # `Gate.served` when this prompt began to fail; None while its requests succeed.
    _failing_since: int | None = None
    _most_tries: int = 0  # The most tries that any of its requests has made since then.

    async def __call__(self, request: TraceRequest) -> AsyncGenerator[Chunk | str]:
        gate, monitor = self.gate, self.monitor
        request.mark_queued()
        if monitor and request.may_wait:
            await monitor.hold(request, self.read_queue)
        tries = _Tries(gate.served)
        while True:
            permit = await gate.acquire(request, retry=tries.count > 0)
            request.mark_sent()
            stream, failure, finished = None, None, False
            # Traces that share a request are served together, so their timing shows no queue.
            timing = Timing(monitor, gate.profile) if monitor and request.n == 1 else None
            try:
                stream = self.source(request)
                async for piece in stream:
                    chunk = Chunk(piece) if isinstance(piece, str) else piece
                    permit.count(chunk, tokens := chunk.count())
                    suggests_queue = timing and timing.received(tokens)
                    yield piece
                    # Only a run's stream pauses for this. Any other may have a person watching it.
                    if suggests_queue and monitor and request.run_order:
                        await monitor.refresh(self.read_queue)
                finished = True
                return
            except AsyncstopError as error:
                failure = error
                if (wait := self._plan_retry(error, permit, tries)) == math.inf:
                    raise
            finally:
                try:
                    if timing:
                        timing.end()
                    await close(stream)
                finally:
                    permit.release(finished=finished, error=failure)
                    if permit.started:
                        self._failing_since, self._most_tries = None, 0
            request.mark_queued()
            log.info("Retrying trace %d. %s", request.index, failure)
            if wait:
                with batch_load().held_back(needed=not (request.speculative or self._fails_alone)):
                    await anyio.sleep(wait)

    def _plan_retry(self, error: AsyncstopError, permit: Permit, tries: _Tries) -> float:
        """Note a failure, and give the seconds to sleep before a retry; infinity for no retry."""
        if permit.started or (wait := _pause_after(error, tries.weight)) == math.inf:
            return math.inf
        tries.count += 1
        self._most_tries = max(self._most_tries, tries.count)
        if error.scope is Scope.BACKEND and not self._fails_alone:
            permit.pause(wait)
            wait = 0  # The request waits in the queue instead, with all the others.
        served = self.gate.served
        if self._failing_since is None:
            self._failing_since = served
        # A server that is serving others is busy, not broken, so it gets more tries.
        is_full = error.scope is Scope.BACKEND or error.status == 503
        tries.weight += 0.125 if is_full and served > tries.served else 1
        tries.served = served
        return wait if tries.weight <= self.retries else math.inf

    @property
    def _fails_alone(self) -> bool:
        """Whether this prompt keeps failing while others succeed, so they need not be paused."""
        # Under a real rate limit any request may be refused once or twice, but a retry goes first.
        return self._most_tries > 2 and self.gate.served > (self._failing_since or 0)


def _pause_after(error: AsyncstopError, failures: float) -> float:
    """The seconds to wait before trying again, or infinity if that is not worth it."""
    if not (error.retryable and isinstance(error, TraceError)):
        return math.inf
    wait = error.retry_after
    if wait is None or (wait == 0 and failures >= 1):
        return min(8.0, FIRST_BACKOFF * 2**failures) * random.uniform(0.5, 1)
    return wait if wait <= MAX_RETRY_AFTER else math.inf
