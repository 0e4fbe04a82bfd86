"""A run's token counts: the server's where it gave them, and otherwise estimates."""

from collections import Counter
from collections.abc import Callable

from asyncstop._billing import OutputEstimator
from asyncstop._engine.live import Call, LiveTrace
from asyncstop.errors import is_unbilled
from asyncstop.sources import Chunk, Source, describe


class Prompts:
    """Counts prompt tokens. The server's count for one call is reused for its source's others."""

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}  # By the source's id, since it may not be hashable.
        self._uncounted: Counter[int] = Counter()
        self.total = 0

    def size(self, source: Source) -> int:
        """The tokens in the prompt of `source`; 0 if nothing is known of it."""
        return self._sizes.get(id(source)) or describe(source).prompt_tokens or 0

    def charged_to(self, trace: LiveTrace) -> int:
        """The prompt tokens billed to `trace`: 0 unless it is first in a call that was sent."""
        call = trace.call
        if call is None or call.request.queued or call.traces[0] is not trace:
            return 0
        return self.size(call.source) if call.prompt_tokens is None else call.prompt_tokens

    def add(self, call: Call) -> None:
        """Count a new call."""
        self._uncounted[id(call.source)] += 1
        self.total += self.size(call.source)

    def correct(self, call: Call, chunk: Chunk, count: int) -> None:
        """Replace the call's estimate with the server's `count`, which came in `chunk`."""
        call.cache_read_tokens = chunk.cache_read_tokens or call.cache_read_tokens
        call.cache_write_tokens = chunk.cache_write_tokens or call.cache_write_tokens
        call.long_write_tokens = chunk.long_cache_write_tokens or call.long_write_tokens
        source, estimate = id(call.source), self.size(call.source)
        if call.prompt_tokens is None:
            self._uncounted[source] -= 1
            call.prompt_tokens = estimate
        self.total += count - call.prompt_tokens
        call.prompt_tokens = self._sizes[source] = count
        self.total += (self.size(call.source) - estimate) * self._uncounted[source]


class Outputs:
    """Estimates the output of uncounted traces from the finished traces of the same source.

    Args:
        clock: The clock of `TraceRequest.mark_sent`.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._estimators: dict[int, OutputEstimator] = {}  # By the source's id.
        self._too_early: list[tuple[LiveTrace, int, float, bool]] = []
        self._has_assumed = False  # Whether any of those was charged at the assumed rate.

    def learn(self, trace: LiveTrace) -> int:
        """Note a trace whose stream has ended by itself.

        Traces that were closed before any had finished are estimated again. Returns the change
        in tokens.
        """
        profile = trace.info.profile
        is_billed = trace.is_counted or (profile and profile.bills_in_full)
        if not (is_billed or self._has_assumed) or not trace.is_complete or trace.earlier_tokens:
            return 0
        if (seconds := self._seconds(trace)) is None:
            return 0
        if is_billed:
            self._estimator(trace).learn(trace.received, trace.tokens, seconds)
        earlier, self._too_early, self._has_assumed = self._too_early, [], False
        return sum(self._add_unseen(*each) for each in earlier)

    def settle(self, trace: LiveTrace) -> int:
        """Add the estimated hidden output to a trace that is ending; return the tokens added."""
        seconds, profile = self._seconds(trace), trace.info.profile
        ran_on = bool(profile and profile.bills_in_full) and trace.outcome is None
        was_refused = trace.error is not None and not trace.answered and is_unbilled(trace.error)
        if seconds is None or (trace.is_counted and not ran_on) or was_refused:
            return 0
        return self._add_unseen(trace, trace.tokens - trace.earlier_tokens, seconds, ran_on)

    def _add_unseen(self, trace: LiveTrace, known: int, seconds: float, ran_on: bool) -> int:
        estimator = self._estimator(trace)
        estimate = estimator.estimate(known, seconds, trace.info.max_tokens, ran_on=ran_on)
        if not estimator.typical:
            self._too_early.append((trace, known, seconds, ran_on))
            self._has_assumed |= estimate > known
        unseen = trace.earlier_tokens + estimate - trace.tokens
        trace.tokens += unseen
        trace.tokens_estimated |= unseen != 0
        return unseen

    def _seconds(self, trace: LiveTrace) -> float | None:
        """Seconds since the trace was sent; None if it was never sent or came from a cache."""
        request = trace.call.request if trace.call else None
        if request is None or request.queued or request.sent_at is None or trace.cached:
            return None
        return max(self._clock() - request.sent_at, 0)

    def _estimator(self, trace: LiveTrace) -> OutputEstimator:
        if (source := id(trace.source)) not in self._estimators:
            profile = trace.info.profile
            self._estimators[source] = OutputEstimator(profile.output if profile else None)
        return self._estimators[source]
