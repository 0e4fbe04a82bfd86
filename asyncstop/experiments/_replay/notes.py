"""What a reader of replayed figures should know about the samples behind them."""

from collections.abc import Iterator

from asyncstop.experiments._replay.scored import Samples, ScoredQuestion

_TOO_MANY_LOST = 0.05


class Notes:
    """Takes in each question, and then gives a sentence for each thing amiss."""

    def __init__(self, samples: Samples, budget: int) -> None:
        self._samples, self._budget = samples, budget
        self._traces = self._lost = self._partial = self._estimated = self._unlabelled = 0

    def add(self, question: ScoredQuestion) -> None:
        """Take in one question."""
        traces = question.traces
        self._traces += len(traces)
        self._lost += sum(trace.group is None for trace in traces)
        self._partial += sum(trace.is_partial for trace in traces)
        self._estimated += sum(trace.estimated for trace in traces)
        self._unlabelled += not question.labelled

    def __iter__(self) -> Iterator[str]:
        count, traces = len(self._samples.sizes), self._traces
        if missing := self._samples.missing:
            yield f"The run is unfinished: {missing:,} more of its questions have no samples yet."
        if short := self._samples.shorter_than(self._budget):
            yield f"{short}, and vote on those they have."
        if self._samples.longest == 1:
            yield "Each question has one trace, so there is nothing to vote on."
        if self._unlabelled:
            yield (
                f"{self._unlabelled:,} of {count:,} questions have no gold answer and are not "
                "scored. --questions FILE takes gold answers from a data set."
            )
        if self._lost > _TOO_MANY_LOST * traces:
            yield (
                f"{self._lost:,} of {traces:,} traces cast no vote: they failed, were cut short or "
                "could not be read. --extract chooses how to read them."
            )
        if self._partial:
            yield (
                f"{self._partial:,} of {traces:,} traces were cut short as they were recorded, so "
                "the plain vote that the figures are relative to lacks their tokens and answers."
            )
        if self._estimated:
            yield f"The token counts of {self._estimated:,} of {traces:,} traces are estimates."
