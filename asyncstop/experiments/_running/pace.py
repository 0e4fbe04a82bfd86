"""`Pace`: the limits of one call of a run."""

from dataclasses import dataclass

from asyncstop import _checks
from asyncstop.backends import Limits


@dataclass(frozen=True, slots=True, kw_only=True)
class Pace:
    """How fast a run may go. It can differ each time that the run is resumed.

    Attributes:
        concurrency: The most streams open at once, over all questions.
        questions: The most questions under way at once. By default, as many as fill the streams.
        requests_per_minute: As for `Limits`.
        tokens_per_minute: Likewise.
        max_spend: Stop once this call has spent so much. Streams that are open add to it.
        prices: The price of a million prompt tokens and of a million output tokens.
    """

    concurrency: int = 32
    questions: int | None = None
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None
    max_spend: float | None = None
    prices: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        _checks.whole("concurrency", self.concurrency)
        if self.questions is not None:
            _checks.whole("questions", self.questions)
        self.limits()

    def limits(self) -> Limits:
        """New `Limits` that keep to this pace."""
        return Limits(
            concurrency=self.concurrency,
            requests_per_minute=self.requests_per_minute,
            tokens_per_minute=self.tokens_per_minute,
            max_spend=self.max_spend,
            prices=self.prices,
        )
