"""`Limits`: when a trace may be sent.

Traces wait in one queue. Only the one whose turn it is watches the clock; whatever changes the
picture (an arrival, a departure, a freed slot) wakes that one, and it looks again. A trace takes
its own permit, with no await between the check and the taking, so a cancel can never strand one.
"""

import asyncio
import math
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import final

import anyio

from asyncstop._checks import whole, within
from asyncstop._wire.faults import LimitExceeded
from asyncstop.sources import Chunk, TraceRequest


@final
class Limits:
    """Limits on a backend, shared by all its controllers. Several backends may share one.

    Runs take turns, and a trace that is surely needed goes before any speculative one. A 429
    pauses every trace that has not yet been sent, and they resume gradually. Threads that each
    call `run_sync` may share it.

    Args:
        concurrency: The most streams open at once.
        requests_per_minute: Retries count. Requests are spread evenly, in bursts of at most a
            second's worth, because providers enforce their limits over less than a minute.
        tokens_per_minute: Prompt and output tokens together.
        max_spend: Once this much is spent, nothing more is sent, and a run that needs another
            trace raises `LimitExceeded` with status 402. It needs `prices`.
        prices: The price of a million prompt tokens and of a million output tokens.
        max_queue: The most traces that may wait; one more raises `LimitExceeded` with status 429.

    Attributes:
        spent: The cost so far, from the server's counts where it gave them, or else estimates.
        in_flight: The streams that are open now.
        waiting: The traces that are queued now.
    """

    def __init__(
        self,
        *,
        concurrency: int | None = None,
        requests_per_minute: float | None = None,
        tokens_per_minute: float | None = None,
        max_spend: float | None = None,
        prices: tuple[float, float] | None = None,
        max_queue: int = 10_000,
    ) -> None:
        whole("concurrency", 1 if concurrency is None else concurrency)
        whole("max_queue", max_queue)
        if prices is not None and not (
            isinstance(prices, tuple | list)
            and len(prices) == 2
            and all(isinstance(price, int | float) and 0 <= price < math.inf for price in prices)
        ):
            raise ValueError(f"prices must be (prompt, output) per million tokens, not {prices!r}")
        if max_spend is not None and not any(prices or ()):
            raise ValueError(f"max_spend={max_spend!r} needs prices=(prompt, output)")
        self._concurrency = concurrency or math.inf
        self._requests = _Bucket(positive("requests_per_minute", requests_per_minute))
        self._tokens = _Bucket(positive("tokens_per_minute", tokens_per_minute))
        self._max_spend = positive("max_spend", max_spend)
        self._prices = prices or (0.0, 0.0)
        self._max_queue = max_queue
        self._metered = prices is not None or tokens_per_minute is not None
        self._bounded = bool(concurrency or requests_per_minute or tokens_per_minute)
        self._lock = threading.RLock()
        self._runs: OrderedDict[str, list[_Waiter]] = OrderedDict()
        self._paused_until = self._slowed_at = -math.inf
        self._gap = 0.0  # Seconds between requests, since a 429.
        self._usual_output = 0.0
        self._served = 0
        self.spent = 0.0
        self.in_flight = 0
        self.waiting = 0

    def __repr__(self) -> str:
        return f"<Limits: {self.in_flight} in flight, {self.waiting} waiting, {self.spent:g} spent>"

    async def _admit(self, request: TraceRequest, prompt: int, *, retry: bool) -> "Permit":
        waiter = _Waiter(request, prompt, threading.get_ident())
        with self._lock:
            if not self._runs and self._delay(waiter) <= 0:
                return Permit(self, prompt)
            if self.waiting >= self._max_queue and not retry:
                raise LimitExceeded(f"max_queue={self._max_queue} traces are waiting", status=429)
            waiter.call_soon = _thread_safe_call_soon()
            line = self._runs.setdefault(request.run_id, [])
            line.insert(0 if retry else len(line), waiter)
            if retry:
                self._runs.move_to_end(request.run_id, last=False)
            self.waiting += 1
        request.queued = True
        try:
            while True:
                with self._lock:
                    waiter.event = anyio.Event()
                    delay = math.inf
                    if (head := self._head()) is not waiter:
                        head.wake()
                    elif (delay := self._delay(waiter)) <= 0:
                        self._runs.move_to_end(request.run_id)
                        return Permit(self, prompt)
                with anyio.move_on_after(delay):
                    await waiter.event.wait()
        finally:
            with self._lock:
                line.remove(waiter)
                if not line:
                    del self._runs[request.run_id]
                self.waiting -= 1
                self._wake()

    def _head(self) -> "_Waiter":
        # Runs clear `speculative` without telling us, so it is read afresh at each turn.
        for line in self._runs.values():
            for waiter in line:
                if not waiter.request.speculative:
                    return waiter
        return next(iter(self._runs.values()))[0]

    def _wake(self) -> None:
        if self._runs:
            self._head().wake()

    def _delay(self, waiter: "_Waiter") -> float:
        """The seconds until `waiter` could be sent."""
        if self.spent >= self._max_spend:
            if waiter.request.speculative:
                return 0.1  # Its run may yet end well on traces that are already paid for.
            raise LimitExceeded(f"max_spend={self._max_spend:g} has been spent", status=402)
        if self.in_flight >= self._concurrency:
            return math.inf
        now = anyio.current_time()
        delay = max(
            self._paused_until - now,
            self._requests.delay(1, now),
            self._tokens.delay(waiter.prompt + self._usual_output, now),
        )
        return delay if delay > 1e-6 else 0.0  # Rounding must not leave a wait too short to end.

    def _pause(self, seconds: float) -> None:
        with self._lock:
            now = anyio.current_time()
            self._paused_until = max(self._paused_until, now + seconds)
            # The requests that were already on their way bring more 429s, which are no news.
            if now > self._slowed_at + 1:
                self._slowed_at, self._gap = now, min(1.0, max(0.01, 2 * self._gap))

    def _space_out(self) -> None:
        """Hold the next request back a little, and less each time, so a backlog is not a flood."""
        if self._gap:
            self._paused_until = anyio.current_time() + self._gap
            self._gap = self._gap * 0.995 if self._gap > 0.001 else 0.0


class Permit:
    """One request's hold on its `Limits`, and the account of what it has used."""

    def __init__(self, limits: Limits, prompt: int) -> None:
        self._limits = limits
        self._prompt, self._output = prompt, 0
        self._cost = 0.0
        self._tokens = 0.0
        limits.in_flight += 1
        limits._requests.level -= 1
        limits._space_out()
        # Without a reserve for output, any number of short prompts with long replies would pass.
        self._charge(prompt + limits._usual_output)

    def count(self, chunk: Chunk | str) -> None:
        """Charge for a chunk."""
        chunk = Chunk(chunk) if isinstance(chunk, str) else chunk
        if chunk.cached:
            self._prompt = self._output = 0
        else:
            self._prompt = chunk.prompt_tokens or self._prompt
            self._output = chunk.output_tokens or self._output + chunk.count()
        self._charge(max(self._tokens, self._prompt + self._output))

    def release(self, *, refused: bool) -> None:
        """Free the slot and settle up. A request that the server `refused` cost nothing."""
        limits = self._limits
        with limits._lock:
            if refused:
                self._prompt = 0
            elif self._output:
                gap = self._output - limits._usual_output
                limits._usual_output += gap / 16 if limits._usual_output else gap
            self._charge(self._prompt + self._output)
            limits.in_flight -= 1
            limits._wake()

    def _charge(self, tokens: float) -> None:
        limits = self._limits
        cost = (self._prompt * limits._prices[0] + self._output * limits._prices[1]) / 1e6
        with limits._lock:
            limits.spent += cost - self._cost
            limits._tokens.level -= tokens - self._tokens
        self._cost, self._tokens = cost, tokens


class _Bucket:
    """A token bucket that can run into debt, since a reply's size is known only afterwards."""

    def __init__(self, per_minute: float) -> None:
        # A full bucket and 60 seconds of refill together make up the limit.
        self._rate = self.level = per_minute / 61
        self._filled_at = -math.inf

    def delay(self, amount: float, now: float) -> float:
        if self._rate == math.inf:
            return 0.0
        self.level = min(self._rate, self.level + max(0.0, now - self._filled_at) * self._rate)
        self._filled_at = now
        return (min(amount, self._rate) - self.level) / self._rate


@dataclass(slots=True, eq=False)
class _Waiter:
    request: TraceRequest
    prompt: int
    thread: int
    call_soon: Callable[[Callable[[], None]], object] | None = None
    event: anyio.Event | None = None

    def wake(self) -> None:
        if self.event and self.thread == threading.get_ident():
            self.event.set()
        elif self.event and self.call_soon:
            self.call_soon(self.event.set)


def _thread_safe_call_soon() -> Callable[[Callable[[], None]], object]:
    try:
        return asyncio.get_running_loop().call_soon_threadsafe
    except RuntimeError:
        token = sys.modules["trio"].lowlevel.current_trio_token()
        return token.run_sync_soon  # type: ignore[no-any-return]


def positive(name: str, value: float | None) -> float:
    """`value` once checked, with None as infinity."""
    if value is None:
        return math.inf
    within(name, value, "(0, inf]")
    return value
