"""The CoSQ coordinator: `Questioning`, then the answer as a nested vote, then Adaptive's check."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from string import ascii_uppercase
from typing import Any

from asyncstop._engine.ledger import Ledger
from asyncstop._voting.reading import Exact, OtherReplies, Reading
from asyncstop._voting.settings import VoteSettings
from asyncstop._voting.voting import Voting
from asyncstop.answers import Choice
from asyncstop.cosq import prompts
from asyncstop.cosq._calls import Calls
from asyncstop.cosq._questioning import Questioning
from asyncstop.cosq._records import CoSQResult
from asyncstop.cosq._replies import Verdict, declines
from asyncstop.results import Candidate, Reason, Result, Status

_CONFIDENT = 0.75
"""The score from which Adaptive's answer is asked for plainly, not cautiously."""


class SelfQuestioning:
    """Answers only if the gate passes, the model does not decline and the check does not veto.

    Args:
        questioning: None for the form that has no gate.
        answering: The settings of the final answer, which is a vote even if it has one trace.
    """

    _ledger: Ledger
    _decide: Callable[[Result], None]

    def __init__(
        self,
        calls: Calls,
        questioning: Questioning | None,
        answering: VoteSettings,
        instruction: str,
    ) -> None:
        self._calls, self._questioning, self._answering = calls, questioning, answering
        self._instruction = instruction
        self._voted = answering.max_traces > 1
        self._gate_only = bool(questioning and questioning.gate.gate_only)
        self._adaptive = bool(questioning and questioning.form.adaptive and not self._gate_only)
        self._facts: list[str] = []
        self._voting: Voting | None = None
        self._draft: Result | None = None
        if self._voted or not questioning:
            self._vote()  # Refuse a vote that cannot work now, not after paying for the probes.

    def start(self, ledger: Ledger, decide: Callable[[Result], None]) -> None:
        self._ledger, self._decide = ledger, decide
        if self._questioning:
            self._questioning.start(ledger, self._on_gate)
        else:
            self._on_gate(None)

    def interrupt(self, reason: Reason) -> None:
        if self._voting and not self._draft:
            self._voting.interrupt(reason)
        else:
            self._abstain(reason, "the run was cut short")

    def standing(self) -> tuple[Any, tuple[Candidate, ...]]:
        leader, tally = self._voting.standing() if self._voting else (None, ())
        return None if _is_decline(leader) else leader, tally

    def _evidence(self) -> str:
        claims = self._questioning and self._questioning.form.claims
        heading = prompts.CLAIMS if claims else prompts.KNOWN
        return f"{heading}\n{prompts.bullets(self._facts)}" if self._facts else ""

    def _vote(self, tone: str = "") -> Voting:
        may_decline = "" if self._gate_only else prompts.MAY_DECLINE
        parts = self._evidence(), tone, f"{self._instruction} {may_decline}".strip()
        facts = prompts.bullets(self._facts)
        source = self._calls.source(
            "answer", *parts, voted=self._voted, facts=facts, instruction=self._instruction
        )
        return Voting(source, self._answering, _Refusals(self._answering.extract))

    def _on_gate(self, objection: str | None) -> None:
        if objection:
            return self._abstain(Reason.GATED, objection)
        tone = ""
        if self._questioning and not self._gate_only:
            self._facts = self._questioning.accept()
            if self._adaptive and not self._calls.options:
                sure = (self._questioning.score or 0.0) >= _CONFIDENT
                tone = prompts.PLAINLY if sure else prompts.CAUTIOUSLY
        self._voting = self._vote(tone)
        return self._voting.start(self._ledger, self._on_draft)

    def _on_draft(self, draft: Result) -> None:
        self._draft = draft
        if draft.cut_short:
            self._abstain(draft.reason, "the run was cut short")
        elif _is_decline(draft.answer):
            self._abstain(Reason.DECLINED, "the model said that it does not know")
        elif draft.answer is not None and self._adaptive:
            self._check(draft)
        else:
            self._finish(draft)

    def _check(self, draft: Result) -> None:
        assert self._questioning
        shown, verdict = str(draft.answer), Verdict()
        if option := dict(zip(ascii_uppercase, self._calls.options, strict=False)).get(shown):
            shown = f"{shown}. {option}"
        facts, answer = prompts.bullets(self._facts), prompts.quote(shown)
        parts = self._evidence(), f"Proposed response: {answer}", prompts.CHECK
        self._calls.read(
            self._ledger,
            "check",
            self._calls.source("check", *parts, facts=facts, answer=answer),
            verdict,
            close_early=not self._questioning.gate.run_everything,
            on_read=partial(self._on_verdict, draft, verdict),
        )

    def _on_verdict(self, draft: Result, verdict: Verdict, status: Status) -> None:
        if self._ledger.over:
            return
        if verdict.done:
            self._abstain(Reason.VETOED, "the check found that the answer contradicts the claims")
        elif status is not Status.FINISHED:
            self._abstain(Reason.VETOED, f"the check gave no verdict: its trace is {status}")
        elif not verdict.consistent:
            self._abstain(Reason.VETOED, "the check's verdict was unreadable")
        else:
            self._finish(draft)

    def _abstain(self, reason: Reason, detail: str) -> None:
        draft = self._draft or Result(reason=reason)
        self._finish(
            replace(draft, answer=None, decided=False, abstained=True, reason=reason, detail=detail)
        )

    def _finish(self, result: Result) -> None:
        if result.answer is not None and not self._voted:
            result = replace(result, decided=True, reason=Reason.DECIDED)
        values = {field.name: getattr(result, field.name) for field in fields(Result)}
        if questioning := self._questioning:
            questioning.done = True
            values["needs"], values["score"] = questioning.needs(), questioning.score
            values["gate_threshold"] = questioning.gate.threshold
        values["traces"] = self._ledger.close_all()
        self._decide(CoSQResult(**values))


def _is_decline(answer: object) -> bool:
    return isinstance(answer, str) and answer == prompts.DECLINE


class _Refusals(OtherReplies):
    """Makes "I don't know" a candidate, so that one guess cannot outvote many."""

    def __init__(self, extract: Callable[[str], Any]) -> None:
        self._extract = extract

    def recognise(self, text: str) -> Reading | None:
        # An option may itself say "I have no comment".
        if not declines(text) or (isinstance(self._extract, Choice) and self._extract(text)):
            return None
        return Reading(prompts.DECLINE, Exact(prompts.DECLINE))
