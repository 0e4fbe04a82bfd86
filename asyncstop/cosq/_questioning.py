"""CoSQ up to its gate: the list of needs, and a probe for each.

A probe starts when its line of the list is complete. After each change, `_advance` asks the gate
about the best case, in which every pending probe, and every line that the list still has room for,
scores 1. If even that fails, the run abstains at once. A pass waits for every claim, unless the
answer will use none.

No stream is closed early, and nothing is decided, on text that may yet turn out to be reasoning
(`Reader.in_reply`). So the result does not depend on how replies are split into chunks.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial

from asyncstop._engine.ledger import Ledger
from asyncstop._engine.live import LiveTrace
from asyncstop._voting.conclusion import raise_if_all_failed
from asyncstop.cosq import prompts
from asyncstop.cosq._calls import Calls
from asyncstop.cosq._gates import BEST, WORST, Gate, Item, Ruling
from asyncstop.cosq._records import GateDecided, Need, NeedListed, NeedScored, State
from asyncstop.cosq._replies import NeedList, ProbeReply
from asyncstop.results import Status

_FAULTS: tuple[State, ...] = ("unreadable", "truncated", "failed")


@dataclass(frozen=True, slots=True)
class Form:
    """How one form of CoSQ questions the model.

    Attributes:
        probe: What each probe asks for.
        claims: Whether a probe states a claim.
        tagged: Whether the list marks some needs as supporting, and so not to be probed.
        binary: Whether any score short of certainty is 0.
        adaptive: Whether a probe gives a role, the score sets the answer's tone, and the answer
            is checked against the claims.
    """

    probe: str
    claims: bool = True
    tagged: bool = False
    binary: bool = False
    adaptive: bool = False


@dataclass(slots=True, eq=False)
class _Probe:
    need: Need
    reply: ProbeReply
    trace: LiveTrace | None = None
    item: Item | None = None

    def record(self) -> Need:
        trace = self.trace
        return replace(self.need, trace=trace.index, reply=trace.text) if trace else self.need


class Questioning:
    """Lists and scores the needs, then calls back with the gate's objection, or None.

    Attributes:
        score: The gate's score, once every need has been scored.
        done: Once this is set, nothing more is launched or decided.
    """

    _ledger: Ledger
    _then: Callable[[str | None], None]

    def __init__(self, calls: Calls, form: Form, gate: Gate) -> None:
        self._calls, self.form, self.gate = calls, form, gate
        self._source = calls.source("needs", prompts.TAGGED_LIST if form.tagged else prompts.LIST)
        self._list = NeedList(gate.max_needs, tagged=form.tagged)
        self._listed = self._list.needs
        self._list_status = Status.RUNNING
        self._all: list[_Probe] = []  # Supporting needs too, which are never sent.
        self.score: float | None = None
        self.done = False

    def start(self, ledger: Ledger, then: Callable[[str | None], None]) -> None:
        self._ledger, self._then = ledger, then
        self._calls.read(
            ledger,
            "needs",
            self._source,
            self._list,
            close_early=True,
            on_read=self._take_needs,
            on_chunk=partial(self._take_needs, Status.RUNNING),
            on_closed=self._advance,
        )

    def needs(self) -> tuple[Need, ...]:
        """The record of each need as it stands."""
        return tuple(probe.record() for probe in self._all)

    def accept(self) -> list[str]:
        """Mark and give the claims, or needs, that the answer may rely on."""
        # The floor is not the threshold, so that the answer is the same at any threshold it passes.
        floor = min(self.gate.evidence, self.score or 0.0)
        facts = []
        for probe in self._all:
            need = probe.need
            fact = need.claim if self.form.claims else need.text
            if fact and need.state == "scored" and (need.score or 0.0) >= floor:
                probe.need = replace(need, accepted=True)
                facts.append(fact)
        return facts

    def _take_needs(self, status: Status) -> None:
        """Add a probe for each newly listed need. `status` is the list's."""
        if self.done:
            return
        self._list_status = status
        if self._listed is not self._list.needs:  # What we took for the list was reasoning.
            for trace in filter(None, (probe.trace for probe in self._all)):
                self._ledger.end(trace, Status.CANCELLED)
            self._listed, self._all = self._list.needs, []
        new = self._listed[len(self._all) :]
        for text, critical in new:
            reply = ProbeReply(claims=self.form.claims, revisable=self.form.adaptive)
            self._all.append(probe := _Probe(Need(text, critical=critical), reply))
            self._ledger.emit(NeedListed(probe.need))
        if new or status is not Status.RUNNING:
            self._advance()

    def _launch(self, probes: list[_Probe]) -> None:
        calls = self._calls
        for probe in probes:
            if probe.trace is None and calls.streaming < (calls.concurrency or math.inf):
                need = prompts.quote(probe.need.text)
                point = prompts.point(probe.need.text)
                probe.trace = calls.read(
                    self._ledger,
                    "probe",
                    calls.source("probe", point, self.form.probe, need=need),
                    probe.reply,
                    close_early=not self.gate.run_everything,
                    on_read=partial(self._score, probe),
                    on_closed=self._advance,
                )
                if probe.trace is None:
                    return

    def _score(self, probe: _Probe, status: Status) -> None:
        if self.done or probe not in self._all:
            return
        reply, complete = probe.reply, status is Status.FINISHED
        score = reply.score if complete else None
        state: State = "unreadable" if score is None else "scored"
        if not complete:
            state = "truncated" if status is Status.TRUNCATED else "failed"
        if score is None or (self.form.binary and score < 1):
            score = Fraction(0)
        critical = reply.critical if self.form.adaptive and complete else probe.need.critical
        claim = reply.claim if self.form.claims else None
        probe.item = Item(score, critical)
        probe.need = Need(probe.need.text, state, float(score), claim, critical)
        self._ledger.emit(NeedScored(probe.record()))
        self._advance()

    def _advance(self) -> None:
        """Decide, if the pending probes cannot change the decision. Otherwise launch them."""
        if self.done:
            return None
        probes = [p for p in self._all if not (self.form.tagged and p.need.critical is False)]
        listing = self._list_status is Status.RUNNING
        if listing and not self._list.in_reply:
            return self._launch(probes)
        known = [probe.item for probe in probes if probe.item]
        pending = (self.gate.max_needs if listing else len(probes)) - len(known)
        if not pending:
            self.score, objection = self._judge(known)
            return self._decide(objection)
        if not self.gate.run_everything:
            if objection := self._judge(known + [BEST] * pending).objection:
                return self._decide(objection if self._list_broke else f"at best, {objection}")
            may_pass = self.gate.gate_only and not listing
            if may_pass and not self._judge(known + [WORST] * pending).objection:
                return self._decide(None)
        return self._launch(probes)

    @property
    def _list_broke(self) -> bool:
        return self._list_status not in (Status.RUNNING, Status.FINISHED)

    def _judge(self, items: list[Item]) -> Ruling:
        if not self._list_broke:
            return self.gate.judge(items)
        score, objection = self.gate.judge([WORST])  # The missing needs might score 0.
        ending = "hit the token limit" if self._list_status is Status.TRUNCATED else "failed"
        return Ruling(score, objection and f"the list of needs {ending}")

    def _decide(self, objection: str | None) -> None:
        self.done = True
        raise_if_all_failed(self._ledger.close_all())
        self._ledger.emit(GateDecided(objection is None, self.score))
        self._then(objection and objection + self._hints())

    def _hints(self) -> str:
        """What went wrong with the calls, to follow an objection."""
        states = [probe.need.state for probe in self._all]
        faults = ", ".join(f"{states.count(state)} {state}" for state in _FAULTS if state in states)
        hints = faults and f" (probes: {faults})"
        rambled = any(probe.reply.done for probe in self._all if probe.need.state == "truncated")
        if rambled or (self._list_broke and self._list.done):
            hints += "; if this model writes no reasoning, set plain_replies"
        return hints
