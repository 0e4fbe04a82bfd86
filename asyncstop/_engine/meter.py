"""One trace's confidence, measured as its chunks arrive."""

import math
from array import array
from collections.abc import Sequence
from typing import final

from asyncstop._confidence import FLOOR, SlidingMean, token_confidence
from asyncstop.errors import LogprobsError
from asyncstop.results import Scores
from asyncstop.sources import Chunk

# Servers lose the odd entry, so the logprobs are refused only if this many tokens lack them...
_PATIENCE = 16
# ...before this many have them.
_PROOF = 4


@final
class ConfidenceMeter:
    """Turns logprobs into a sliding confidence, and notes where it falls below `threshold`.

    Args:
        k: How many logprobs make a token's confidence.
        window: The window's length in tokens.
        record: Whether to keep each token's confidence for the result.
        provisional: Whether `restart` may follow, which needs the confidences until then.
    """

    def __init__(self, k: int, window: int, threshold: float, *, record: bool, provisional: bool):
        self.sliding = SlidingMean(window)
        self.threshold = threshold
        self.cut_at: int | None = None
        self.record = array("d") if record else None
        self._kept = array("d") if provisional and not record else self.record
        self._k = k
        self._scored = self._unscored = self._unscored_reasoning = 0
        self._bad_row: Sequence[float | None] | None = None
        self._logprob_sum = 0.0
        self._logprob_count = 0
        self._final: Scores | None = None

    def feed(self, chunk: Chunk) -> bool:
        """Take in a chunk, and say whether the trace should be dropped.

        Raises:
            LogprobsError: The first tokens show that the source gives no usable logprobs.
        """
        confidences = chunk.confidences
        if confidences is None:
            k = self._k
            confidences = [
                confidence
                for row in chunk.top_logprobs or ()
                if (confidence := token_confidence(row, k)) is not None
            ]
        if self._scored < _PROOF:
            self._vet(chunk, len(confidences))
        for logprob in chunk.logprobs or ():
            if logprob is not None and FLOOR < logprob <= 0:
                self._logprob_sum += logprob
                self._logprob_count += 1
        if self._kept is not None:
            self._kept.extend(confidences)
        if self.sliding.size == self._scored and self.cut_at is None:  # Else `catch_up` reads them.
            self.cut_at = self.sliding.extend(confidences, self.threshold)
        self._scored += len(confidences)
        return self.cut_at is not None

    def finish(self) -> None:
        """Note that the stream ended whole.

        Raises:
            LogprobsError: It had tokens, and none of them usable logprobs.
        """
        if self._unscored and not self._scored:
            raise self._refusal()

    def restart(self, window: int, threshold: float) -> None:
        """Judge the trace again from its first token, as `catch_up` is called."""
        self.threshold = threshold
        if self._kept is not None:
            self.sliding, self._final = SlidingMean(window), None

    def catch_up(self, most: int) -> int:
        """Judge up to `most` of the tokens that `restart` left, and say how many there were."""
        start = self.sliding.size
        if self._kept is None or self.cut_at is not None or start == self._scored:
            self._kept = self.record
            return 0
        self.cut_at = self.sliding.extend(self._kept[start : start + most], self.threshold)
        self._final = None
        return self.sliding.size - start

    def scores(self, *, whole: bool) -> Scores | None:
        """The trace's scores so far; those that take a pass over it only if it is `whole`."""
        if self._final is not None or not self.sliding.size:
            return self._final
        count = self._logprob_count
        probability = math.exp(self._logprob_sum / count) if count else None
        scores = self.sliding.scores(self.record if whole else None, probability)
        self._final = scores if whole else None
        return scores

    def _vet(self, chunk: Chunk, scored: int) -> None:
        answering = scored and chunk.text and not chunk.reasoning
        if answering and self._unscored_reasoning > _PROOF + self._scored:
            raise self._refusal()
        if not scored and chunk.reasoning:
            self._unscored_reasoning += chunk.count()
        if chunk.top_logprobs and scored < len(chunk.top_logprobs):
            self._bad_row = chunk.top_logprobs[-1]
        self._unscored += max(chunk.count() - scored, 0)
        if self._unscored >= _PATIENCE and self._scored + scored < _PROOF:
            raise self._refusal()

    def _refusal(self) -> LogprobsError:
        row = self._bad_row
        real = [value for value in row or () if value is not None and value > FLOOR]
        if row is None and self._unscored_reasoning:
            cause = (
                "the reasoning tokens came without logprobs. The server may score only the answer, "
                "or its reasoning parser may discard them"
            )
        elif not row:
            cause = (
                "the source sent no top logprobs. The server or model may not support them in "
                "streams, or a router in between may remove them"
            )
        elif any(value > 0 for value in real):
            cause = "its values are above zero: the server may be set to send raw logits"
        elif len(real) == len(row) and not any(real):
            cause = "its logprobs are all zero: the server may be using speculative decoding"
        else:
            cause = (
                "it gives a single real logprob for each token. The server may ignore "
                "top_logprobs, or report values after top-p or top-k filtering"
            )
        return LogprobsError(f"this run needs each token's top logprobs, but {cause}")
