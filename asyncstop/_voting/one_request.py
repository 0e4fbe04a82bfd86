"""A vote on labels from the logprobs of one reply, which falls back on sampling.

The reply is followed token by token. At each token, the probability of every listed alternative is
added to the label that it spells or begins. Only the token that was chosen is followed further,
since the server says nothing of what comes after the others.
"""

import math
import re
import secrets
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate
from typing import Any

import msgspec

from asyncstop._engine import Ledger, LiveTrace
from asyncstop._voting.conclusion import conclude
from asyncstop._voting.settings import VoteSettings
from asyncstop._voting.voting import Voting
from asyncstop.answers import Label
from asyncstop.errors import LogprobsError, Scope, SetupError
from asyncstop.results import Candidate, Reason, Result, Status
from asyncstop.rules import Mean, Median
from asyncstop.sources import Chunk, DescribedSource, Source, TraceRequest, describe, trace_seed

DECISIVE = 2 / 3
"""The least probability that is a decision: twice that of everything else together."""

_FLOOR = -9999
"""What servers send for a token that a constraint or a filter has ruled out."""

_DECORATION = " \t\r\n*`\"'"
_TOP_LOGPROBS = 20
_IF_IT_REASONS = "if the model reasons before it answers, pass reason=True"
_LIST_ITEM = re.compile(r"\W*1[.)] +\S")


class _Alternative(msgspec.Struct):
    token: str
    logprob: float | None = None

    @property
    def probability(self) -> float:
        is_real = self.logprob is not None and self.logprob > _FLOOR
        return math.exp(min(self.logprob or 0.0, 1.0)) if is_real else 0.0


class Token(_Alternative):
    """A token of the reply, in the shape of OpenAI's logprobs."""

    top_logprobs: list[_Alternative] | None = None


def usable_tokens(payload: Any) -> list[Token]:
    """The tokens in a trace's payload, or none if they do not show what else the model might say.

    A constraint or a greedy filter that is applied before the logprobs are taken rules out the
    other tokens, and those that remain then add up to 1 however unsure the model was.
    """
    try:
        tokens = msgspec.convert(payload["logprobs"], list[Token])
        alternatives = tokens[0].top_logprobs or ()
    except (LookupError, TypeError, msgspec.ValidationError):
        return []
    listed = [each.probability for each in alternatives]
    if tokens[0].token not in (each.token for each in alternatives):  # They are placeholders.
        return []
    is_filtered = sum(listed) > 0.9999 and (len(listed) < 2 or 0.0 in listed)
    return tokens if 0 < sum(listed) < 1.05 and not is_filtered else []


@dataclass
class Distribution:
    """A distribution over labels. The remaining probability is on replies that are no label.

    Attributes:
        labels: The probability of each label, by its index.
        unknown: The probability of replies that were not followed far enough to tell their label.
    """

    labels: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    unknown: float = 0.0

    def add(self, candidates: set[int], probability: float) -> None:
        """Count replies that may give any of these labels."""
        if len(candidates) == 1:
            self.labels[min(candidates)] += probability
        elif candidates:
            self.unknown += probability


class LabelReader:
    """Finds the `Distribution` over the labels of `label`."""

    def __init__(self, label: Label[Any]) -> None:
        self.label = label
        self._spellings = _fold_all(label.texts)

    def index_in(self, text: str) -> int | None:
        """The label that `text` gives, in any spelling."""
        answer = self.label(text)
        return None if answer is None else self.label.labels.index(answer)

    def distribution(self, tokens: Sequence[Token], written: int | None) -> Distribution:
        """The distribution that `tokens` show. `written` is the label that their reply gives."""
        found, text, reached = Distribution(), "", 1.0
        for token in tokens:
            others = list(token.top_logprobs or ())
            if chosen := next((each for each in others if each.token == token.token), None):
                others.remove(chosen)
            listed = {_fold(text + each.token) for each in (token, *others)}
            for other in others:
                begun = text + other.token
                candidates = self._candidates(begun, listed, has_ended=not other.token)
                if candidates == {written} and self._is_short_prefix(
                    begun, text + token.token, written
                ):
                    continue
                found.add(candidates, reached * other.probability)
            text, reached = text + token.token, reached * (chosen or token).probability
            candidates = self._candidates(text, listed, has_ended=not token.token)
            if not candidates or (len(candidates) == 1 and self.index_in(text) in candidates):
                break
        if written in candidates:
            found.add(candidates, reached)
        elif written is not None:  # It is inside a sentence, so its probability is unknown.
            found.unknown += reached
        return found

    def _candidates(self, text: str, listed: set[str], *, has_ended: bool) -> set[int]:
        """The labels that a reply beginning with `text` may turn out to be.

        Args:
            listed: What all the alternatives spell. If ``10`` is one of them, then the model does
                not write it as ``1`` and ``0``, so ``1`` is complete.
        """
        begun = _fold(text)
        possible = {i for i, each in enumerate(self._spellings) if each.startswith(begun)}
        exact = {i for i in possible if self._spellings[i] == begun}
        if exact and (has_ended or all(self._spellings[i] in listed for i in possible)):
            possible = exact
        if len(exact) > 1 or not possible:  # Labels that differ only in case, or another spelling.
            return {index} if (index := self.index_in(text)) is not None else exact
        return possible

    def _is_short_prefix(self, begun: str, chosen: str, written: int | None) -> bool:
        """Whether `begun` is too short a prefix to count for the label, as "I" of "invoice"."""
        if written is None or self.index_in(begun) == written or _fold(begun) == _fold(chosen):
            return False
        return 2 * len(_fold(begun)) < len(self._spellings[written].split()[0])


@lru_cache(maxsize=64)
def _fold_all(texts: tuple[str, ...]) -> list[str]:
    return list(map(_fold, texts))


def _fold(text: str) -> str:
    return re.sub(r"(?<=\w)[_-]", " ", text.lstrip(_DECORATION).casefold())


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
            return None  # It may be the score 1 with a comment, or the start of a numbered list.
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
