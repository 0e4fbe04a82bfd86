"""The built-in stop rules.

The default comes first. Then come the rules that read the number of votes for each answer, those
that read the order of the traces, and those that read their confidence.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, final, overload

from asyncstop import _checks
from asyncstop._values import is_answer
from asyncstop.rules._statistics import beta_probability, chance_largest, has_evidence, least_lead
from asyncstop.rules._votes import Posterior, Score
from asyncstop.rules.partial import DROPPED, LOST, PENDING, PartialVote, Position
from asyncstop.rules.stopping import (
    CONTINUE,
    CONTINUES,
    DECIDE,
    DECIDES,
    GIVE_UP,
    MAY_DECIDE,
    Margin,
    Rule,
    Stop,
    Verdict,
    Verdicts,
)
from asyncstop.rules.tally import DEFAULT_BUDGET, Ballot, Counts, Tally, heaviest

# `DiminishingReturns` at the default budget. A larger one scales `_SPAN` linearly, and the others
# by the square root.
_MARGIN = 3
"""The lead that ends a vote at its start."""
_SPAN = 45
"""The required lead falls linearly, and would reach 0 after this many traces."""
_PATIENCE = 20
"""A vote in which no two replies agree ends after this many traces."""

_STRICT, _STRICT_AT_END = 5, 3
"""The sign test's squared z-score for a strict decision: before the last trace, and on it."""


@final
@dataclass(frozen=True)
class DiminishingReturns(Stop):
    """Stop once more votes would hardly change the chance that the leader is right.

    It requires a lead of 3 at first, and less as the vote goes on, since two answers that stay
    close are about equally likely to be right. A clear lead, such as 3-0, 4-1 or 5-2, is a
    decision. A narrow one, such as 9-7, ends the vote undecided with the reason ``futile``, and
    so do 20 traces of which no two agree. A `max_traces` above 40 requires larger leads: a
    unanimous vote takes 5 traces at 100, and 11 at 512. So does `Abstain.strict`.
    """

    def verdict(self, counts: Counts) -> Verdict:
        lead, rival, others, read, budget = counts
        scale = max(1.0, budget / DEFAULT_BUDGET)
        span, root, margin = _SPAN * scale, math.sqrt(scale), lead - rival
        enough = margin * span >= _MARGIN * root * (span - read - others / 2)
        clear = margin**2 > counts.votes  # More than a tie's standard deviation.
        if clear and (enough or read == budget):
            return DECIDE
        return GIVE_UP if enough or (lead == 1 and read >= _PATIENCE * root) else CONTINUE


@final
@dataclass(frozen=True)
class Strict(Stop):
    """`DiminishingReturns`, deciding only on a lead that a coin flip seldom reaches.

    That is 5-0, 8-1, 10-2, 12-3 and so on. A budget below five has to be unanimous.
    """

    def verdict(self, counts: Counts) -> Verdict:
        lead, rival, others, read, budget = counts
        verdict = DiminishingReturns().verdict(counts)
        if verdict is DECIDE:
            least = _STRICT if read < budget else min(_STRICT_AT_END, budget)
            return DECIDE if (lead - rival) ** 2 >= least * (lead + rival) else CONTINUE
        # A leader with two thirds of the votes, as at 6-3, may still reach that lead.
        return CONTINUE if lead >= 2 * (rival + others) > 0 and read < budget else verdict


@final
@dataclass(frozen=True)
class AdaptiveConsistency(Margin):
    """Stop once the leader is more likely than the runner-up with probability `threshold`.

    The Beta rule of Aggarwal et al. (arXiv 2305.11860). At 0.95 it stops at 4-0, 6-1, 8-2, 9-3
    and so on. The threshold is not an error bound: see `AnytimeValid`.
    """

    threshold: float = 0.95

    def __post_init__(self) -> None:
        _checks.within("threshold", self.threshold, "(0, 1)")

    def holds(self, lead: int, rival: int, others: int) -> bool:
        return lead >= least_lead(rival, self.threshold)


@overload
def adaptive_consistency_stop(
    answers: Iterable[Hashable], *, threshold: float = ..., return_prob: Literal[False] = ...
) -> bool: ...
@overload
def adaptive_consistency_stop(
    answers: Iterable[Hashable], *, threshold: float = ..., return_prob: Literal[True]
) -> tuple[bool, float]: ...
def adaptive_consistency_stop(
    answers: Iterable[Hashable], *, threshold: float = 0.95, return_prob: bool = False
) -> bool | tuple[bool, float]:
    """Whether `AdaptiveConsistency` stops on `answers`, and on request its probability.

    None, the empty string and NaN are not answers.

    Raises:
        ValueError: `threshold` is not in (0, 1).
    """
    _checks.within("threshold", threshold, "(0, 1)")
    lead, rival, *_ = *sorted(Counter(filter(is_answer, answers)).values(), reverse=True), 0, 0
    probability = beta_probability(lead, rival)
    stop = bool(probability >= threshold)
    return (stop, probability) if return_prob else stop


@final
@dataclass(frozen=True)
class LeadBy(Margin):
    """Stop once the leader is `k` votes ahead of the runner-up."""

    k: int = 3

    def __post_init__(self) -> None:
        _checks.whole("k", self.k)

    def holds(self, lead: int, rival: int, others: int) -> bool:
        return lead - rival >= self.k


@final
@dataclass(frozen=True)
class LeaderShare(Margin):
    """Stop once the leader has two or more votes and `threshold` of all votes (above a half)."""

    threshold: float = 0.8

    def __post_init__(self) -> None:
        _checks.within("threshold", self.threshold, "(0.5, 1]")

    def holds(self, lead: int, rival: int, others: int) -> bool:
        return lead > 1 and lead / (lead + rival + others) >= self.threshold


@final
@dataclass(frozen=True)
class AnytimeValid(Margin):
    """Stop once the leader is certified as the model's single most likely answer.

    For independent traces, the chance of ever stopping on any other answer is at most `error`,
    however many answers there are and however long the run. It certifies the mode, not that the
    mode is correct. At 0.05 the earliest stop is 9-0.
    """

    error: float = 0.05

    def __post_init__(self) -> None:
        _checks.within("error", self.error, "(0, 1)")

    def holds(self, lead: int, rival: int, others: int) -> bool:
        # The j-th answer to appear is tested on its later votes only, at level error / j(j + 1);
        # these levels sum to `error`. If another answer is as likely, the evidence against that
        # one is a supermartingale and is no less than the evidence against the runner-up, so
        # Ville's inequality applies. The counts bound j from above.
        j = 1 + bool(rival) + others
        return lead > rival and has_evidence(lead - 1, rival, j * (j + 1) / self.error)


@final
@dataclass(frozen=True)
class Dirichlet(Stop):
    """Stop once the leader is the most likely of all answers, with probability `threshold`.

    The Dirichlet rule of Aggarwal et al. With two answers it is `AdaptiveConsistency`.
    """

    threshold: float = 0.95

    def __post_init__(self) -> None:
        _checks.within("threshold", self.threshold, "(0, 1)")

    def verdict(self, counts: Counts) -> Verdict | None:
        if counts.lead < least_lead(counts.rival, self.threshold):
            return CONTINUE
        doubt = 1 - beta_probability(counts.lead, counts.rival)
        union_bound = (1 + counts.others) * doubt
        return DECIDE if not counts.others or union_bound <= 1 - self.threshold else None

    def __call__(self, tally: Tally, /) -> bool:
        if (verdict := self.verdict(tally.totals)) is not None:
            return verdict is DECIDE
        lead = tally.totals.lead
        rivals = tuple(sorted((tally.sizes - Counter([lead])).items()))
        return chance_largest(lead, rivals) >= self.threshold


@final
@dataclass(frozen=True)
class Entropy(Stop):
    """Stop, from the second vote on, once the votes' entropy is at most `threshold`.

    The entropy is divided by the most that this many different answers could have.
    """

    threshold: float = 0.75

    def __post_init__(self) -> None:
        _checks.within("threshold", self.threshold, "[0, 1)")

    def verdict(self, counts: Counts) -> Verdict | None:
        if counts.others > 1:  # How those are split matters.
            return None
        sizes = Counter(filter(None, (counts.lead, counts.rival, counts.others)))
        return DECIDE if self._holds(sizes) else CONTINUE

    def __call__(self, tally: Tally, /) -> bool:
        return self._holds(tally.sizes)

    def _holds(self, sizes: Counter[int]) -> bool:
        total = sum(votes * keys for votes, keys in sizes.items())
        entropy = -math.fsum(keys * n / total * math.log(n / total) for n, keys in sizes.items())
        return total > 1 and entropy <= self.threshold * math.log(sizes.total())


def esc_stop(window_answers: Iterable[object]) -> bool:
    """Whether a window is unanimous: not empty, and all the same answer.

    None, the empty string and NaN are not answers.
    """
    answers = list(window_answers)
    return bool(answers) and all(is_answer(a) and a == answers[0] for a in answers)


@final
@dataclass(frozen=True)
class ESC(Rule):
    """Stop at the first unanimous `window` of traces, and return that window's answer.

    Early-Stopping Self-Consistency (Li et al., arXiv 2401.10480). Windows do not overlap, and a
    trace that casts no vote breaks its window.
    """

    window: int = 5

    def __post_init__(self) -> None:
        _checks.whole("window", self.window)

    def __call__(self, tally: Tally, /) -> bool:
        keys = {ballot and ballot.key for ballot in tally.slots[-self.window :]}
        return len(tally.slots) % self.window == 0 and len(keys) == 1 and None not in keys

    def winner(self, tally: Tally) -> Hashable:
        return tally.ballots[-1].key

    def possible(self, counts: Counts, here: Position) -> Verdicts:
        entries = self._open_window(here.vote, here.read)
        return MAY_DECIDE if PENDING in entries else DECIDES if entries else CONTINUES

    def picks_leader(self, here: Position) -> bool:
        entries = self._open_window(here.vote, here.read)
        return not entries or here.leader in entries

    def forecast(self, vote: PartialVote, dissent: int) -> int:
        # Two dissenting votes break one window. After more, a unanimous one is soon unlikely.
        broken = max(dissent - 1, 0) ** 2
        first = vote.counted - vote.counted % self.window + self.window
        for read in range(first, vote.budget, self.window):
            if entries := self._open_window(vote, read):
                if not broken or PENDING not in entries:
                    return read
                broken -= 1
        return vote.budget

    def _open_window(self, vote: PartialVote, read: int) -> set[Hashable]:
        """The entries of the window that ends at `read`, if there is one and it could agree."""
        entries = set() if read % self.window else set(vote.between(read - self.window, read))
        return set() if len(entries - {PENDING}) > 1 or entries & {LOST, DROPPED} else entries


@final
@dataclass(frozen=True)
class FirstToFinish(Stop):
    """Launch every trace at once, and vote among the first `m` readable ones to finish.

    This is fast, but favours short traces, and `Result.finish_order` says so. A rule that is joined
    to it also sees the traces in finish order.
    """

    m: int = 3
    races: ClassVar[bool] = True

    def __post_init__(self) -> None:
        _checks.whole("m", self.m)

    def __call__(self, tally: Tally, /) -> bool:
        return len(tally.ballots) >= self.m


@final
@dataclass(frozen=True)
class Consensus(Stop):
    """Stop once the leader has `threshold` of the vote's weight: DeepConf's own stop.

    A lone vote has all the weight, so this belongs after a warm-up, as in `presets.deepconf_low`.
    Without one, it waits for `min_votes`.
    """

    threshold: float = 0.95
    min_votes: int = 2

    def __post_init__(self) -> None:
        _checks.within("threshold", self.threshold, "(0, 1]")
        _checks.whole("min_votes", self.min_votes)

    def verdict(self, counts: Counts) -> Verdict | None:
        return CONTINUE if counts.votes < self.min_votes else None

    def __call__(self, tally: Tally, /) -> bool:
        return len(tally.ballots) >= self.min_votes and tally.top_share >= self.threshold


@final
@dataclass(frozen=True)
class CGES(Stop):
    """Stop once one answer's `Posterior` reaches `threshold`, and return that answer.

    Confidence-Guided Early Stopping (Aghazadeh et al.). Give ``vote=Posterior(score)`` as well,
    so that a run that never stops is judged the same way.
    """

    threshold: float = 0.95
    score: Score = "probability"
    min_votes: int = 1

    def __post_init__(self) -> None:
        _checks.within("threshold", self.threshold, "(0, 1)")
        _checks.whole("min_votes", self.min_votes)
        Posterior(self.score)

    def verdict(self, counts: Counts) -> Verdict | None:
        return CONTINUE if counts.votes < self.min_votes else None

    def __call__(self, tally: Tally, /) -> bool:
        best = tally.top_weight_by(self._posterior)
        return len(tally.ballots) >= self.min_votes and best >= self.threshold

    @cached_property
    def _posterior(self) -> Posterior:
        return Posterior(self.score)

    @property
    def needs(self) -> frozenset[str]:
        return self._posterior.needs

    @property
    def scorers(self) -> tuple[Callable[[Ballot], Any], ...]:
        return self._posterior.scorers

    def winner(self, tally: Tally) -> Hashable:
        return heaviest(tally.weights_by(self._posterior))
