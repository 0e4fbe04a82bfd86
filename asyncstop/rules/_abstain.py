"""When a vote's answer is withheld."""

from dataclasses import dataclass
from typing import final

from asyncstop import _checks
from asyncstop.results import Reason, Result


@final
@dataclass(frozen=True, slots=True, kw_only=True)
class Abstain:
    """Withhold the answer unless the vote passes every test given here.

    A run with no votes, or with nothing but copies, always abstains. The decision never depends on
    which traces finished first. So unless `undecided` is its only test, the run waits for its
    traces in launch order, and `Result.agreement` does not depend on timing either.

    Attributes:
        undecided: Abstain unless `Result.decided`. With ``stop=None``, only if the run was cut
            short.
        min_agreement: The least `Result.agreement` that passes.
        min_votes: The least number of votes cast, for any answer. No rule stops on fewer.
        min_confidence: The least `Result.confidence` that passes.
        strict: With `undecided`, the default stop rule decides only on a lead that a coin flip
            seldom reaches: 5-0, 8-1, 10-2 and so on. A budget below five must be unanimous. False
            accepts its usual 3-0, 4-1 or 5-2.
    """

    undecided: bool = True
    min_agreement: float = 0.0
    min_votes: int = 1
    min_confidence: float | None = None
    strict: bool = True

    def __post_init__(self) -> None:
        _checks.within("min_agreement", self.min_agreement, "[0, 1]")
        _checks.whole("min_votes", self.min_votes)
        if self.min_confidence is not None:
            _checks.within("min_confidence", self.min_confidence, "(-inf, inf)")

    @property
    def needs(self) -> frozenset[str]:
        """The `Scores` that this reads."""
        return frozenset() if self.min_confidence is None else frozenset(["lowest"])

    @property
    def asks_only_a_decision(self) -> bool:
        """Whether a decided vote passes, whatever its tally."""
        return self == Abstain(strict=self.strict)

    def objection(self, result: Result, *, has_rule: bool) -> str | None:
        """Why the answer of `result` should be withheld, or None if it passes."""
        votes = sum(candidate.votes for candidate in result.tally)
        if result.reason is Reason.COPIES:
            return "copies are not agreement"
        if self.undecided and not result.decided and (has_rule or result.cut_short):
            return "the vote ended undecided"
        if votes < self.min_votes:
            return f"{votes} of the {self.min_votes} votes required were cast"
        if result.agreement < self.min_agreement:
            return f"agreement is {result.agreement:.3g}, below {self.min_agreement:g}"
        if self.min_confidence is not None and (result.confidence or 0.0) < self.min_confidence:
            return f"confidence is {result.confidence or 0.0:.3g}, below {self.min_confidence:g}"
        return None
