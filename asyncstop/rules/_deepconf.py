"""DeepConf (Fu et al., arXiv 2508.15260), the pruner that drops unconfident traces."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, final

from asyncstop import _checks
from asyncstop.rules.confidence import ConfidenceMeter, deepconf_stop_threshold, quantile
from asyncstop.sources import Chunk, SourceInfo

PAPER_WINDOW = 2048
_WINDOWS_PER_TRACE = 8


@final
@dataclass(frozen=True, slots=True, kw_only=True)
class DeepConf:
    """Drop a trace at the first window of tokens whose mean confidence is below a threshold.

    With no arguments it is cautious. The first eight traces run to their end and all vote, and
    the stop rule may fire among them, so an easy question pays nothing. They set the window and
    the threshold, and nothing is dropped unless at least half of them voted.

    A threshold holds for one server, model, `k`, window and temperature only.

    Attributes:
        threshold: A fixed threshold, which skips warm-up.
        window: Tokens in the sliding window. By default an eighth of the median warm-up trace,
            up to 2048; with a fixed threshold, 2048.
        keep: The share of warm-up traces that the threshold would let through.
        warmup: How many traces set the threshold. A failed one is not replaced.
        k: How many top logprobs make a token's confidence.
        strict: Follow the paper: no stop before warm-up ends, and warm-up traces and those
            shorter than a window are judged at their end. A fixed threshold is always strict.
        record: Keep each token's confidence on the trace, at 8 bytes a token.
    """

    threshold: float | None = None
    window: int | None = None
    keep: float = 0.9
    warmup: int = 8
    k: int = 20
    strict: bool = False
    record: bool = False

    needs: ClassVar[tuple[Literal["confidences"]]] = ("confidences",)

    def __post_init__(self) -> None:
        if self.threshold is not None:
            _checks.within("threshold", self.threshold, "[-inf, inf)")
        if self.window is not None:
            _checks.whole("window", self.window)
        _checks.within("keep", self.keep, "(0, 1]")
        _checks.whole("warmup", self.warmup)
        _checks.whole("k", self.k, 2)  # With one logprob, the measure runs the wrong way.

    @classmethod
    def low(cls, **changes: Any) -> Self:
        """The paper's DeepConf-low: 16 warm-up traces, a window of 2048, keep the top 10%."""
        paper: dict[str, Any] = {"keep": 0.1, "warmup": 16, "window": PAPER_WINDOW, "strict": True}
        return cls(**paper | changes)

    @classmethod
    def high(cls, **changes: Any) -> Self:
        """The paper's DeepConf-high: like `low`, but keep the top 90%."""
        return cls.low(**{"keep": 0.9} | changes)

    @classmethod
    def track(cls, *, window: int = PAPER_WINDOW, k: int = 20) -> Self:
        """Drop nothing, and record each token's confidence so that `rejudge` can."""
        return cls(threshold=-math.inf, window=window, k=k, record=True)

    @classmethod
    def from_scores(cls, scores: Iterable[float], *, keep: float = 0.9, **changes: Any) -> Self:
        """Skip warm-up, given earlier traces' `Scores.lowest` under the same `window` and `k`."""
        return cls(threshold=deepconf_stop_threshold(scores, keep=keep), **changes)

    @property
    def top_logprobs(self) -> int:
        """How many top logprobs a run asks for: `k`."""
        return self.k

    def watch(self, source: SourceInfo, /) -> Callable[[Chunk], bool]:
        """Follow one trace under a fixed `threshold`, as any `Pruner` does.

        Raises:
            ValueError: There is no fixed threshold. Only a run can warm up.
        """
        if self.threshold is None:
            raise ValueError("DeepConf needs a threshold to watch a trace outside a run's warm-up")
        return ConfidenceMeter(self.k, self.window_for([]), self.threshold)

    def window_for(self, lengths: Sequence[int]) -> int:
        """The window to use, given the lengths of the warm-up traces."""
        if self.window is not None or not lengths:
            return self.window or PAPER_WINDOW
        return max(1, min(PAPER_WINDOW, int(quantile(lengths, 0.5)) // _WINDOWS_PER_TRACE))
