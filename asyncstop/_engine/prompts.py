"""The prompt tokens of a run's calls: a server's count where there is one, or else an estimate."""

from collections import Counter

from asyncstop._engine.live import Call, LiveTrace
from asyncstop.sources import Chunk, Source, describe


class Prompts:
    """Estimates a prompt by the server's count for another call to the same source, if it can."""

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}  # By the source's id, since it may not be hashable.
        self._uncounted: Counter[int] = Counter()
        self.total = 0

    def size(self, source: Source) -> int:
        """The tokens in the prompt of `source`; 0 if nothing is known of it."""
        return self._sizes.get(id(source)) or describe(source).prompt_tokens or 0

    def charged_to(self, trace: LiveTrace) -> int:
        """The first trace of a call pays for its prompt, once that has been sent."""
        call = trace.call
        if call is None or call.request.queued or call.traces[0] is not trace:
            return 0
        return self.size(call.source) if call.prompt_tokens is None else call.prompt_tokens

    def add(self, call: Call) -> None:
        """Count a new call."""
        self._uncounted[id(call.source)] += 1
        self.total += self.size(call.source)

    def correct(self, call: Call, chunk: Chunk, count: int) -> None:
        """Take in a chunk that has the server's `count`."""
        call.cache_read_tokens = chunk.cache_read_tokens or call.cache_read_tokens
        call.cache_write_tokens = chunk.cache_write_tokens or call.cache_write_tokens
        source, estimate = id(call.source), self.size(call.source)
        if call.prompt_tokens is None:
            self._uncounted[source] -= 1
            call.prompt_tokens = estimate
        self.total += count - call.prompt_tokens
        call.prompt_tokens = self._sizes[source] = count
        self.total += (self.size(call.source) - estimate) * self._uncounted[source]
