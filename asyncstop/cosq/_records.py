"""What a CoSQ run gives back, and the events that it adds to those of a vote."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from asyncstop.events import Event
from asyncstop.results import Result, html_table

State: TypeAlias = Literal["scored", "unreadable", "truncated", "failed", "unscored"]


@dataclass(frozen=True, slots=True)
class Need:
    """One thing that the model said it must know, and what it then said about it.

    Attributes:
        text: The need, as listed.
        state: ``"scored"``; ``"unreadable"``, ``"truncated"`` or ``"failed"``, which all score 0;
            or ``"unscored"``, if its probe was cancelled or never sent.
        score: The model's confidence, from 0 to 1; None if unscored.
        claim: What the model believes, in the forms that ask for it.
        critical: Whether the model called it critical; None if it was not asked or did not say.
        accepted: Whether it was put in the prompt for the answer.
        trace: The index of its probe in `Result.traces`.
        reply: The probe's text, as far as it was received.
    """

    text: str
    state: State = "unscored"
    score: float | None = None
    claim: str | None = None
    critical: bool | None = None
    accepted: bool = False
    trace: int | None = field(default=None, repr=False)
    reply: str = field(default="", repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class CoSQResult(Result):
    """A `Result` with CoSQ's needs and score. The fields about votes describe the final answer.

    Attributes:
        score: The gate's score, from 0 to 1: it passes if ``score >= gate_threshold``. None if
            the gate was decided, or the run ended, before every need was scored.
        gate_threshold: The least score that passes; None where there is no gate.
        needs: Every need, in the order listed.
    """

    score: float | None = None
    gate_threshold: float | None = None
    needs: tuple[Need, ...] = ()

    def _repr_html_(self) -> str:
        rows = [
            (need.text, need.claim or "", need.score if need.state == "scored" else need.state)
            for need in self.needs
        ]
        needs = html_table("Needs", ("Need", "Claim", "Score"), rows) if rows else ""
        return Result._repr_html_(self) + needs


@dataclass(frozen=True, slots=True)
class NeedListed(Event):
    """A line of the list is complete."""

    need: Need


@dataclass(frozen=True, slots=True)
class NeedScored(Event):
    """A probe gave its score, or ended without one."""

    need: Need


@dataclass(frozen=True, slots=True)
class GateDecided(Event):
    """The gate passed or refused. `score` is as in `CoSQResult`."""

    passed: bool
    score: float | None
