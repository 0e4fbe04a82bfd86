"""A vote on labels from the logprobs of one reply, which falls back on sampling."""

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from asyncstop._engine import Ledger, LiveTrace
from asyncstop._voting.conclusion import conclude
from asyncstop._voting.probabilities import Distribution, LabelReader, Token, usable_tokens
from asyncstop._voting.settings import VoteSettings
from asyncstop._voting.voting import Voting
from asyncstop.answers import Label
from asyncstop.errors import LogprobsError, Scope, SetupError
from asyncstop.results import Candidate, Reason, Result, Status
from asyncstop.rules import Mean, Median
from asyncstop.sources import Chunk, DescribedSource, Source, TraceRequest, describe, trace_seed

DECISIVE = 2 / 3
"""The least probability that is a decision: twice that of everything else together."""

_TOP_LOGPROBS = 20
_IF_IT_REASONS = "if the model reasons before it answers, pass reason=True"
_LIST_ITEM = re.compile(r"\W*1[.)] +\S")


@dataclass(frozen=True, slots=True, eq=False)
class LabelSource(DescribedSource):
    """A source for a vote on labels, with one request whose logprobs can replace sampling.

    Attributes:
        direct: The source of that request. It asks for the label alone, with no constraint.
    """

    direct: Source
    label: Label[Any]


def voting_for(source: Source, settings: VoteSettings) -> Voting:
    """The coordinator of a vote on `source`."""
    return (OneRequest if isinstance(source, LabelSource) else Voting)(source, settings)


class OneRequest(Voting):
    """Reads the labels' probabilities from one reply, and samples only if that cannot be done."""

    source: LabelSource
    _was_refused = False
    _trace: LiveTrace | None = None

    def start(self, ledger: Ledger, decide: Callable[[Result], None]) -> None:
        self._ledger, self._decide = ledger, decide
        self._profile = describe(self.source).profile
        if self._profile and self._profile.gives_probabilities is False:
            super().start(ledger, decide)
            return
        seed = secrets.randbits(63) if self.settings.seed is None else self.settings.seed
        request = TraceRequest(0, trace_seed(seed, -1), _TOP_LOGPROBS, token_texts=True)
        self._trace = ledger.launch(
            self.source.direct, request, on_closed=self._read, on_chunk=self._watch
        )

    def interrupt(self, reason: Reason) -> None:
        if self._has_started:
            return super().interrupt(reason)
        return self._conclude(Result(reason=reason))

    def _watch(self, trace: LiveTrace, chunk: Chunk) -> None:
        # After reasoning, a label's probability is conditional on that reasoning, and nearly 1.
        if chunk.reasoning.strip() or trace.text.lstrip().startswith("<think"):
            self._give_up(trace, remember=True)

    def _read(self, trace: LiveTrace) -> None:
        if trace.status is not Status.RUNNING:
            return None
        error = trace.error
        if isinstance(error, LogprobsError):
            return self._give_up(trace, remember=True)
        if isinstance(error, SetupError) and error.scope is Scope.BACKEND:
            self._ledger.close_all()
            return self._fail(error)
        self._was_refused = isinstance(error, SetupError) and error.code is None
        if error:
            return self._give_up(trace, remember=False)
        if not (tokens := usable_tokens(trace.payload)):
            is_empty = trace.outcome is Status.FINISHED and not trace.text.strip()
            return self._give_up(trace, remember=not is_empty)
        if not (result := self._result(trace, tokens)):
            return self._give_up(trace, remember=False)
        if self._profile and result.tally:
            self._profile.gives_probabilities = True
        return self._conclude(result)

    def _deliver(self, result: Result) -> None:
        # If the samples succeeded, the server refused the direct request and not the prompt.
        if self._was_refused and result.tally:
            self._remember_to_sample()
        self._decide(result)

    def _remember_to_sample(self) -> None:
        if self._profile and self._profile.gives_probabilities is None:
            self._profile.gives_probabilities = False

    def _result(self, trace: LiveTrace, tokens: list[Token]) -> Result | None:
        """The result that the tokens give, or None if too much probability is unassigned."""
        reader = LabelReader(self.source.label)
        if (written := reader.index_in(trace.text)) is None:
            written = reader.index_in(trace.text.strip().partition("\n")[0])
        if written is not None and _LIST_ITEM.match(trace.text):
            return None  # It may be the mark 1 with a comment, or the start of a numbered list.
        found = reader.distribution(tokens, written)
        # Samples are constrained, so they would hide that the model prefers no label at all.
        outside = 0.0 if written is not None else 1 - found.unknown - sum(found.labels.values())
        if found.unknown > max([outside, *found.labels.values()]):
            return None
        labels, vote, unknown = reader.label.labels, self.settings.vote, found.unknown
        if isinstance(vote, Mean | Median) and unknown * (max(labels) - min(labels)) > vote.within:
            return None  # As when "1" may begin "10": leaving it out would bias the estimate.
        if written is not None:
            trace.answer = trace.key = labels[written]
        trace.voted = any(found.labels.values())
        result = _summarise(found, labels, self.settings)
        if written is None and trace.outcome is Status.TRUNCATED and not result.decided:
            return replace(result, detail="; ".join(filter(None, [result.detail, _IF_IT_REASONS])))
        return result

    def _conclude(self, result: Result) -> None:
        traces = self._ledger.close_all()
        read = [traces[self._trace.index]] if self._trace and not result.cut_short else []
        result = replace(result, traces=traces, winner=read[0] if result.tally else None)
        self._decide(conclude(result, read, self.settings, self.source.label))

    def _give_up(self, trace: LiveTrace, *, remember: bool) -> None:
        if remember:
            self._remember_to_sample()
        trace.role = "probe"
        self._ledger.end(trace, trace.outcome or Status.CANCELLED)
        super().start(self._ledger, self._decide)


def _summarise(found: Distribution, labels: tuple[Any, ...], settings: VoteSettings) -> Result:
    """The result that unlimited samples from this distribution would give."""
    total = max(sum(found.labels.values()), 1.0)  # Rounding may take it just over 1.
    probabilities = {label: found.labels[i] / total for i, label in enumerate(labels)}
    ranked = sorted((p for p in probabilities.items() if p[1]), key=lambda pair: -pair[1])
    if not ranked:
        return Result(reason=Reason.NO_VOTES, lost=1, probabilities=probabilities)
    answer, agreement = ranked[0]
    certainty, on_labels = agreement, sum(probabilities.values())
    if isinstance(vote := settings.vote, Mean | Median):
        answer, certainty = _estimate(vote, probabilities), on_labels
        agreement = sum(p for score, p in ranked if abs(score - answer) <= vote.within)
    notes = [f"no label has a probability of {DECISIVE:.0%}"] * (certainty < DECISIVE)
    if on_labels < DECISIVE:
        notes = [f"{1 - on_labels:.0%} of the probability is on replies that show no single label"]
    return Result(
        answer=answer,
        decided=certainty >= DECISIVE,
        agreement=agreement,
        reason=Reason.DECIDED if certainty >= DECISIVE else Reason.FUTILE,
        detail="".join(notes),
        tally=tuple(Candidate(label, int(n == 0), p) for n, (label, p) in enumerate(ranked)),
        probabilities=probabilities,
    )


def _estimate(vote: Mean | Median, probabilities: dict[float, float]) -> float:
    total = sum(probabilities.values())
    if isinstance(vote, Mean):
        return sum(score * p for score, p in probabilities.items()) / total
    scores = sorted(probabilities)
    so_far = accumulate(probabilities[score] for score in scores)
    return next(score for score, p in zip(scores, so_far, strict=True) if p >= total / 2)
