"""`Limits`: when a request may be sent.

Requests wait in one queue, and only the first has a timer. An arrival, a departure or a freed slot
wakes that request, and it checks again. A request takes its own permit, with no await between the
check and the taking, so cancellation can never leak a permit.
"""

import math
import os
import threading
from collections import Counter, deque
from collections.abc import Sequence
from typing import final

import anyio

from asyncstop._async import current_time
from asyncstop._billing import ASSUMED_RATE, OutputEstimator
from asyncstop._checks import whole, within
from asyncstop._engine.load import Load, current_load
from asyncstop.backends._flow.pacing import Bucket, RequestQueue, Spend, Throttle, Waiter
from asyncstop.errors import LimitExceeded, is_unbilled
from asyncstop.sources import Chunk, Prices, Profile, SourceInfo, TraceRequest

MOST_REQUESTS = 10_000
"""The most requests open at once when no `concurrency` is given, if the process may open them."""

_DEFAULT_RESERVE = 16_000
"""The tokens to reserve for a reply with no token limit, until a reply has shown the usual size."""

_NO_BATCH = Load()  # Takes the counts of requests outside a batch. Nothing reads it.


@final
class Limits:
    """Limits on a backend, shared by all its runs. Several backends, or threads, may share one.

    Requests wait for as long as it takes. Needed requests go before speculative ones, and an older
    run goes before a newer. A 429 pauses every request that has not yet been sent, and sending then
    resumes gradually.

    Args:
        concurrency: The most traces under way at once; a request for `n` counts as that many. By
            default, 10,000 requests, or half as many as the process may have files open.
        requests_per_minute: Retries count. Requests are spread evenly, in bursts of at most a
            second's worth, because providers enforce their limits over less than a minute.
        tokens_per_minute: Prompt and output tokens together.
        max_spend: Once this much is spent, nothing more is sent, and a run that needs another
            trace raises `LimitExceeded` with status 402. As the cap nears, new runs wait so that
            those under way can finish. It needs `prices`.
        prices: `Prices`, or its numbers in order: for a million prompt tokens, output tokens and,
            optionally, tokens read from and written to the provider's prompt cache.
        max_queue: The most requests that may wait; one more raises `LimitExceeded` with status
            429. For a service that should shed load.
        take_turns: Whether to serve runs round-robin, so that a small run need not wait for all of
            an older big one. For a service with many clients.

    Attributes:
        prices: The `Prices`, or None.
        in_flight: The traces that are under way now.
    """

    def __init__(
        self,
        *,
        concurrency: int | None = None,
        requests_per_minute: float | None = None,
        tokens_per_minute: float | None = None,
        max_spend: float | None = None,
        prices: Prices | Sequence[float] | None = None,
        max_queue: int | None = None,
        take_turns: bool = False,
    ) -> None:
        whole("concurrency", 1 if concurrency is None else concurrency)
        whole("max_queue", 1 if max_queue is None else max_queue)
        self.prices = None if prices is None else _as_prices(prices)
        if max_spend is not None and not any(self.prices or ()):
            raise ValueError(f"max_spend={max_spend!r} needs prices=(prompt, output)")
        self.in_flight = 0
        self._concurrency = concurrency
        self._free_requests = concurrency or _most_requests()
        self._requests = Bucket(positive("requests_per_minute", requests_per_minute))
        self._tokens = Bucket(positive("tokens_per_minute", tokens_per_minute))
        self._spend = Spend(positive("max_spend", max_spend))
        self._throttle = Throttle()
        self._max_queue = max_queue or math.inf
        self._queue = RequestQueue(take_turns=take_turns)
        self._lock = threading.RLock()
        self._metered = prices is not None or tokens_per_minute is not None
        self._bounded = bool(concurrency or requests_per_minute or tokens_per_minute)
        self._profiles: dict[str | None, Profile] = {}  # By model, for sources without one.
        # Requests that were closed before their backend had finished any reply.
        self._too_early: dict[Profile, deque[Permit]] = {}
        self._mean_output = 0.0
        self._served = 0

    @property
    def spent(self) -> float:
        """The cost so far, from the server's counts where it gave them, or else estimates."""
        return self._spend.spent

    @property
    def waiting(self) -> int:
        """The requests that are queued now."""
        return len(self._queue)

    def __repr__(self) -> str:
        return f"<Limits: {self.in_flight} in flight, {self.waiting} waiting, {self.spent:g} spent>"

    def _first(self) -> Waiter:
        return self._queue.first(self._spend.favoured())

    def _wake(self) -> None:
        if self._queue:
            self._first().wakeup.wake()


class Gate:
    """Gives permits for the requests of one source, under `Limits` that others may share.

    Attributes:
        profile: The source's profile, adjusted to the limits.
        prompt: The prompt's size in tokens: an estimate, until the server gives a count.
        cache_read: The prompt tokens that the provider last read from its cache.
        output: Estimates the output of traces that the server does not count.
    """

    def __init__(self, limits: Limits, info: SourceInfo) -> None:
        self.limits = limits
        self.profile = profile = info.profile or limits._profiles.setdefault(info.model, Profile())
        profile.prices = limits.prices or profile.prices
        if profile.prices and profile.output.assumed_rate is None:
            profile.output.assumed_rate = ASSUMED_RATE
        profile.max_n = min(profile.max_n, limits._concurrency or profile.max_n)
        self.prompt, self.cache_read = info.prompt_tokens or 0, 0
        self.max_tokens = info.max_tokens
        self.output = OutputEstimator(profile.output)

    @property
    def served(self) -> int:
        """How many requests under these limits have begun a reply, from any source."""
        return self.limits._served

    @property
    def likely_output(self) -> float:
        """The tokens to reserve for one reply."""
        seen = max(self.limits._mean_output, self.output.typical)
        return seen or self.max_tokens or _DEFAULT_RESERVE

    def cost(self, *tokens: float) -> float:
        """`Prices.cost`, or 0 if there are no prices."""
        return self.limits.prices.cost(*tokens) if self.limits.prices else 0.0

    async def acquire(self, request: TraceRequest, *, retry: bool) -> "Permit":
        """Wait until `request` may be sent.

        Raises:
            LimitExceeded: The queue is full, or the spend cap has been reached.
        """
        with batch_load().held_back(needed=not request.speculative):
            while (permit := await self._acquire(request, retry)) is None:
                await anyio.sleep_forever()  # Until the run's deadline, with nothing spent.
        return permit

    async def _acquire(self, request: TraceRequest, retry: bool) -> "Permit | None":
        """Wait for a permit. None if, under a spend cap, the run could no longer end in time."""
        limits = self.limits
        with limits._lock:
            if not limits._queue and self._delay(request) <= 0:
                return Permit(self, request)
            if limits.waiting >= limits._max_queue and not retry:
                raise LimitExceeded(f"max_queue={limits._max_queue} traces are waiting", status=429)
            limits._queue.add(waiter := Waiter(request), retry=retry)
        queued_at, is_served = current_time(), False
        try:
            while True:
                with limits._lock:
                    delay = math.inf
                    if limits._first() is waiter and (delay := self._delay(request)) <= 0:
                        was_in_time = not limits._spend.is_too_late(request, queued_at)
                        if was_in_time and limits._spend.is_too_late(request, current_time()):
                            return None
                        is_served = True
                        return Permit(self, request)
                    if (first := limits._first()) is not waiter:
                        first.wakeup.wake()
                with anyio.move_on_after(delay):
                    await waiter.wakeup.wait()
        finally:
            with limits._lock:
                limits._queue.remove(waiter, served=is_served)
                limits._wake()

    def _delay(self, request: TraceRequest) -> float:
        """The seconds until `request` could be sent."""
        limits = self.limits
        if limits.spent >= limits._spend.cap:
            if request.speculative:
                return 0.1  # Its run may still finish on traces that are already paid for.
            raise LimitExceeded(f"max_spend={limits._spend.cap:g} has been spent", status=402)
        too_many = limits.in_flight + request.n > (limits._concurrency or math.inf)
        if limits.in_flight and (too_many or not limits._free_requests):
            return math.inf
        now = current_time()
        cost = self.cost(self.prompt, request.n * self.likely_output)
        delay = max(
            limits._throttle.delay(now),
            limits._requests.delay(1, now),
            limits._tokens.delay(self.prompt + request.n * limits._mean_output, now),
            limits._spend.delay(request, cost, now, limits._queue),
        )
        return delay if delay > 1e-6 else 0.0  # A wait below the clock's resolution never ends.


class Permit:
    """One request's slot under its `Limits`, and the record of what it has used.

    Attributes:
        cost: What it has cost so far.
        started: Whether its reply has begun.
    """

    def __init__(self, gate: Gate, request: TraceRequest) -> None:
        self._gate = gate
        self._limits = limits = gate.limits
        self._run_id, self._traces = request.run_id, request.n
        self._sent_at = current_time()
        self._prompt, self._read, self._written, self._long = gate.prompt, 0, 0, 0
        self._prompt_is_counted = self._is_cached = self.started = False
        self._received: Counter[int] = Counter()  # Our own count, by choice.
        self._outputs: Counter[int] = Counter()
        self._counted: set[int] = set()  # The choices whose output is the server's count.
        # Set when it ends: the choices with output that we did not see, and the estimate of it.
        self._inexact: set[int] = set()
        self._unseen, self._seconds, self._ran_on = 0, 0.0, False
        self._likely_output = request.n * gate.likely_output
        self.cost = self._reserved = self._tokens = 0.0
        self._load = batch_load()
        self._load.limited += limits._bounded
        limits.in_flight += request.n
        limits._free_requests -= 1
        limits._requests.level -= 1
        limits._throttle.sent(self._sent_at)
        limits._spend.opened(request.run_id, self._sent_at)
        # Without a reserve for output, any number of short prompts with long replies would pass.
        self._charge(gate.prompt + request.n * limits._mean_output)

    def count(self, chunk: Chunk, tokens: int) -> None:
        """Charge for a chunk of this many tokens. Its request's traces share the prompt."""
        if not self.started:
            self.started = True
            self._limits._served += 1
        if not self._limits._metered:
            return
        self._received[chunk.choice] += tokens
        if chunk.cached:
            self._prompt = self._read = self._written = self._long = 0
            self._prompt_is_counted = self._is_cached = True
        elif chunk.output_tokens:
            self._outputs[chunk.choice] = chunk.output_tokens
            self._counted.add(chunk.choice)
        elif tokens:
            self._outputs[chunk.choice] += tokens
            self._counted.discard(chunk.choice)
        if chunk.prompt_tokens and not chunk.cached:
            self._prompt_is_counted = True
            self._gate.prompt = self._prompt = chunk.prompt_tokens
            self._gate.cache_read = self._read = chunk.cache_read_tokens or self._read
            self._written = chunk.cache_write_tokens or self._written
            self._long = chunk.long_cache_write_tokens or self._long
        self._charge(max(self._tokens, self._prompt + self._outputs.total()))

    def pause(self, seconds: float) -> None:
        """Pause all requests, because this one hit the server's rate limit."""
        with self._limits._lock:
            self._limits._throttle.refused(self._sent_at, current_time(), seconds)

    def release(self, *, finished: bool, error: Exception | None) -> None:
        """Free the slot, and record the final cost.

        Args:
            finished: Whether the stream ran to its end.
            error: The error that broke it, if any. A request that the server refused costs nothing.
        """
        limits, profile, now = self._limits, self._gate.profile, current_time()
        with limits._lock:
            if error is not None and not self.started and is_unbilled(error):
                self._prompt = 0
            elif limits._metered and not self._is_cached:
                self._settle(now - self._sent_at, finished=finished)
            if output := self._outputs.total() + self._unseen:
                traces = len(self._received) if finished else self._traces
                gap = output / traces - limits._mean_output
                limits._mean_output += gap / 16 if limits._mean_output else gap
            self._likely_output = 0
            self._charge(self._prompt + output)
            limits._spend.closed(self._run_id, self.cost, now)
            limits.in_flight -= self._traces
            limits._free_requests += 1
            limits._wake()
        self._load.limited -= limits._bounded
        self._load.unhindered += self.started and not (limits._bounded or profile.saturated)

    def _settle(self, seconds: float, *, finished: bool) -> None:
        """Estimate tokens that the server did not count, or learn from those that it did."""
        gate, profile, too_early = self._gate, self._gate.profile, self._limits._too_early
        if not self._prompt_is_counted:
            self._prompt, self._read = gate.prompt, gate.cache_read
        self._seconds, self._ran_on = seconds, profile.bills_in_full and not finished
        choices = set(self._received if finished else range(self._traces))
        exact = choices if finished and profile.bills_in_full else self._counted
        self._inexact = choices if self._ran_on else choices - exact
        if finished:
            for choice in exact:
                gate.output.learn(self._received[choice], self._outputs[choice], seconds)
            profile.output.assumed_rate = 0
            for permit in too_early.pop(profile, ()):
                permit._estimate_unseen()
                permit._charge(permit._prompt + permit._outputs.total() + permit._unseen)
        elif profile.output.assumed_rate:
            too_early.setdefault(profile, deque(maxlen=MOST_REQUESTS)).append(self)
        self._estimate_unseen()

    def _estimate_unseen(self) -> None:
        estimate, limit = self._gate.output.estimate, self._gate.max_tokens
        known = [self._outputs[choice] for choice in self._inexact]
        totals = (estimate(each, self._seconds, limit, ran_on=self._ran_on) for each in known)
        self._unseen = sum(totals) - sum(known)

    def _charge(self, tokens: float) -> None:
        """Bring the spend up to date, and charge the rate limit for `tokens` in all."""
        limits, output = self._limits, self._outputs.total() + self._unseen
        cost = self._gate.cost(self._prompt, output, self._read, self._written, self._long)
        reserved = self._gate.cost(0, max(self._likely_output - output, 0))
        with limits._lock:
            limits._spend.spent += cost - self.cost
            limits._spend.reserved += reserved - self._reserved
            limits._tokens.level -= tokens - self._tokens
        self._load.spent += cost - self.cost
        self.cost, self._reserved, self._tokens = cost, reserved, tokens


def batch_load() -> Load:
    """The counts of the batch that the current task belongs to."""
    return current_load.get(_NO_BATCH)


def _as_prices(prices: Prices | Sequence[float]) -> Prices:
    if isinstance(prices, tuple | list) and 2 <= len(prices) <= 4:
        given = [*prices[:2], *(price for price in prices[2:] if price is not None)]
        if all(isinstance(price, int | float) and 0 <= price < math.inf for price in given):
            return Prices(*prices)
    raise ValueError(
        "prices must be (prompt, output) or (prompt, output, cache_read, cache_write), each for "
        f"a million tokens, not {prices!r}"
    )


def _most_requests() -> int:
    """The default cap on open requests: each takes a socket, so half the limit on open files."""
    files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return min(files // 2, MOST_REQUESTS) if files > 0 else MOST_REQUESTS


def positive(name: str, value: float | None) -> float:
    """Check that `value` is positive and return it; None becomes infinity."""
    if value is None:
        return math.inf
    within(name, value, "(0, inf]")
    return value
