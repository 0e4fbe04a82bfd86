"""Estimating the output of a trace that was closed before the server counted it.

Servers report usage at the end of a reply, so a cancelled trace has only the tokens that we
received. That is far too few for a model whose reasoning is billed but not streamed. Finished
traces show how much output is hidden, and how fast the model writes. Until one has finished, a
silent trace on a paid backend is assumed to have been reasoning, and is estimated again later.
"""

from dataclasses import dataclass

ASSUMED_RATE = 100.0
"""The tokens a second that a silent model is assumed to write, until its speed is known."""

_SILENCE = 1.0
"""A trace is silent if it has run for this many seconds with no output."""

_MEMORY = 0.9
"""The decay factor applied to the running totals each time a reply finishes."""

_HIDDEN_SHARE, _HIDDEN_TOKENS = 1.25, 32
"""A model hides output if it bills this many times what we receive, and this many tokens more."""

_STALLED = 4
"""Caps an estimate at this multiple of the longest reply: a slower trace must have stalled."""


@dataclass(slots=True)
class OutputEstimator:
    """Estimates billed output tokens from running totals of finished replies.

    Attributes:
        backend: The backend-wide estimator, which is used until this one has seen a reply.
        assumed_rate: `ASSUMED_RATE` once the backend has prices, and 0 once a reply has finished.
    """

    backend: "OutputEstimator | None" = None
    assumed_rate: float | None = None
    replies: float = 0.0
    received: float = 0.0
    billed: float = 0.0
    seconds: float = 0.0
    longest: int = 0

    @property
    def typical(self) -> float:
        """The billed length of a reply; 0 until one has finished."""
        known = self._best_informed()
        return known.billed / known.replies if known.replies else 0.0

    def learn(self, received: int, billed: int, seconds: float) -> None:
        """Record a finished reply: our token count, the server's count, and its duration."""
        for each in filter(None, (self, self.backend)):
            each.replies = _MEMORY * each.replies + 1
            each.received = _MEMORY * each.received + received
            each.billed = _MEMORY * each.billed + billed
            each.seconds = _MEMORY * each.seconds + seconds
            each.longest = max(each.longest, billed)

    def estimate(self, received: int, seconds: float, limit: int | None, *, ran_on: bool) -> int:
        """Estimate the billed tokens of a trace from the tokens `received` in `seconds`.

        Args:
            limit: The request's token limit.
            ran_on: Whether the server writes the complete reply although the trace was closed.
        """
        known = self._best_informed()
        if not known.replies:
            is_silent = seconds > _SILENCE and not received
            tokens = max(received, is_silent * seconds * (known.assumed_rate or 0))
        elif 0 <= known.billed - known.received <= 1.01 * known.replies:
            tokens = float(received)  # The one token that ends a reply is billed but not sent.
        elif known.billed <= _HIDDEN_SHARE * known.received + _HIDDEN_TOKENS * known.replies:
            tokens = received * known.billed / max(known.received, 1)
        else:
            tokens = seconds * known.billed / known.seconds if known.seconds else self.typical
            tokens = max(received, min(tokens, _STALLED * (self.backend or self).longest))
        tokens = max(tokens, self.typical) if ran_on else tokens
        return round(min(tokens, max(limit, received)) if limit else tokens)

    def _best_informed(self) -> "OutputEstimator":
        return self if self.replies or self.backend is None else self.backend
