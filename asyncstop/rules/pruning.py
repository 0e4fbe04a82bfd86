"""Pruners, which drop a trace while it is still being written, and DeepConf, which is one."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol, Self, TypeAlias, final, get_args

from asyncstop import _checks
from asyncstop.rules.confidence import ConfidenceMeter, deepconf_stop_threshold, quantile
from asyncstop.sources import Chunk, SourceInfo

PerToken: TypeAlias = Literal["logprobs", "top_logprobs", "confidences"]

PAPER_WINDOW = 2048
_WINDOWS_PER_TRACE = 8


class Pruner(Protocol):
    """Drops traces early, based on their text or their logprobs.

    Subclass it and write `watch`. A dropped trace casts no vote and does not count against
    agreement. The answer is independent of timing as long as each trace is judged on its own.

    Attributes:
        needs: The per-token fields of `Chunk` that it reads. A run then asks the server for
            logprobs, and replay refuses samples that lack those fields.
        top_logprobs: How many to ask for with each token, if it needs any of those fields.
    """

    @property
    def needs(self) -> Collection[PerToken]:
        return ()

    @property
    def top_logprobs(self) -> int:
        return 20

    def watch(self, source: SourceInfo, /) -> Callable[[Chunk], bool]:
        """Start following one new trace.

        Args:
            source: Where the trace comes from: its `model`, `question_id` and `max_tokens`.

        Returns:
            A function that is called with each chunk in turn, and returns True to drop the trace.
        """


def check_pruner(pruner: object) -> None:
    """Raise unless `pruner` can be used as a `Pruner`."""
    if isinstance(pruner, type) or not callable(getattr(pruner, "watch", None)):
        raise TypeError(f"prune must be DeepConf(...), another Pruner or None, not {pruner!r}")
    needs = getattr(pruner, "needs", ())
    if isinstance(needs, str):
        raise TypeError(f"a pruner's needs must be a tuple, such as ({needs!r},)")
    for name in needs:
        _checks.one_of("each of a pruner's needs", name, get_args(PerToken))
    _checks.whole("a pruner's top_logprobs", getattr(pruner, "top_logprobs", 20), 2)


@final
@dataclass(frozen=True, slots=True, kw_only=True)
class DeepConf:
    """Drop a trace at the first window of tokens whose mean confidence is below a threshold.

    This is the method of Fu et al. (arXiv 2508.15260).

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
