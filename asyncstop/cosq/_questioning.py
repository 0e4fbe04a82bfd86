"""CoSQ up to its gate: the list of needs, and a probe for each.

A probe starts when its line of the list is complete. After each change, `_advance` asks the gate
about the best that could still happen: every pending probe, and every line that the list still has
room for, scoring 1. If even that fails, the run abstains at once. A pass has to wait for every
claim, unless the answer will use none.

Nothing is cut short or decided on text that may yet turn out to be reasoning: see `is_reply`.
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
from asyncstop.cosq._gates import BEST, WORST, Item, Ruling
from asyncstop.cosq._plan import Form, Plan
from asyncstop.cosq._records import GateDecided, Need, NeedListed, NeedScored, State
from asyncstop.cosq._replies import NeedList, ProbeReply, Reader
from asyncstop.errors import SetupError
from asyncstop.results import Status
from asyncstop.sources import Chunk


@dataclass(slots=True, eq=False)
class _Probe:
    need: Need
    reply: ProbeReply
    trace: LiveTrace | None = None
    item: Item | None = None


class Questioning:
    """Lists and scores the needs, then calls back with the gate's objection, or None.

    Attributes:
        score: The gate's score, once every need has been scored.
    """

    _ledger: Ledger
    _then: Callable[[str | None], None]

    def __init__(self, plan: Plan, form: Form) -> None:
        self._plan, self._form = plan, form
        self._source = plan.source(prompts.TAGGED_LIST if form.tagged else prompts.LIST)
        self._list = NeedList(plan.max_needs, tagged=form.tagged)
        self._listed = self._list.needs
        self._all: list[_Probe] = []  # Supporting needs too, which are never sent.
        self._listing = True
        self._broken: Status | None = None  # How the list ended, if before its time.
        self._streaming = 0
        self._done = False
        self._list_trace: LiveTrace | None = None
        self.launched = 0
        self.score: float | None = None

    def start(self, ledger: Ledger, then: Callable[[str | None], None]) -> None:
        self._ledger, self._then = ledger, then
        self._list_trace = ledger.launch(
            self._source,
            self._plan.request(0),
            on_chunk=self._on_list_chunk,
            on_closed=self._on_list_closed,
            role="needs",
        )
        if self._list_trace:
            self.launched = self._streaming = 1

    def stop(self) -> None:
        """Launch and decide nothing more."""
        self._done = True

    def needs(self) -> tuple[Need, ...]:
        """The record of each need as it stands."""
        return tuple(map(_record, self._all))

    def accept(self) -> list[str]:
        """Mark and give the claims, or needs, that the answer may rely on."""
        # The floor is not the threshold, so that the answer is the same at any threshold it passes.
        floor = min(self._form.evidence, self.score or 0.0)
        facts = []
        for probe in self._all:
            need = probe.need
            fact = need.claim if self._form.claims else need.text
            if fact and need.state == "scored" and (need.score or 0.0) >= floor:
                probe.need = replace(need, accepted=True)
                facts.append(fact)
        return facts

    def is_reply(self, trace: LiveTrace, reader: Reader) -> bool:
        """Whether what `reader` has read of an open stream is surely the reply.

        A chat template may open ``<think>`` in the prompt. Reasoning then looks like the reply
        until ``</think>`` arrives. So without a tag, a reply is trusted only if it began in its
        format, the list did too or has ended, and nothing so far began in reasoning.
        """
        if reader.has_tags or trace.reasoning_bytes:
            return True
        readers = [self._list, *(probe.reply for probe in self._all)]
        if any(each.began_in_reasoning for each in readers):
            return False
        return bool(reader.began_in_format and (self._list.began_in_format or not self._listing))

    def settle(self, trace: LiveTrace, reader: Reader) -> Status:
        """End a trace whose stream has closed, finish its `reader`, and give its status."""
        self._ledger.end(trace, trace.outcome or Status.CANCELLED)
        if isinstance(trace.error, SetupError):
            raise trace.error
        if trace.status is Status.FINISHED:
            reader.finish()
        return trace.status

    # The list.

    def _on_list_chunk(self, trace: LiveTrace, chunk: Chunk) -> None:
        if self._listing:
            self._list.feed(chunk.text)
            grown = self._take_needs()
            if self._list.done and self.is_reply(trace, self._list):
                self._listing = False
                if not chunk.finish_reason:
                    self._ledger.end(trace, Status.CANCELLED)
            if grown or not self._listing:
                self._advance()

    def _on_list_closed(self, trace: LiveTrace) -> None:
        self._streaming -= 1
        status = self.settle(trace, self._list)
        if self._listing and not self._done:
            self._listing = False
            self._broken = None if status is Status.FINISHED else status
            self._take_needs()
        self._advance()

    def _take_needs(self) -> bool:
        """Catch up with the list, and say whether it has grown."""
        if self._listed is not self._list.needs:  # What we took for the list was reasoning.
            self._cancel_probes()
            self._listed, self._all = self._list.needs, []
        new = self._listed[len(self._all) :]
        for text, critical in new:
            reply = ProbeReply(claims=self._form.claims, revisable=self._form.adaptive)
            self._all.append(probe := _Probe(Need(text, critical=critical), reply))
            self._ledger.emit(NeedListed(probe.need))
        return bool(new)

    # The probes.

    def _probes(self) -> list[_Probe]:
        return [p for p in self._all if not (self._form.tagged and p.need.critical is False)]

    def _launch(self) -> None:
        for probe in self._probes():
            if probe.trace is None and self._streaming < (self._plan.concurrency or math.inf):
                probe.trace = self._ledger.launch(
                    self._plan.source(prompts.point(probe.need.text), self._form.probe),
                    self._plan.request(self.launched),
                    on_chunk=partial(self._on_probe_chunk, probe),
                    on_closed=partial(self._on_probe_closed, probe),
                    role="probe",
                )
                if probe.trace is None:
                    return
                self.launched += 1
                self._streaming += 1

    def _on_probe_chunk(self, probe: _Probe, trace: LiveTrace, chunk: Chunk) -> None:
        probe.reply.feed(chunk.text)
        if not chunk.finish_reason and self._cut_if_complete(probe):
            self._advance()

    def _cut_if_complete(self, probe: _Probe) -> bool:
        trace = probe.trace
        if self._plan.run_everything or not trace or trace.status is not Status.RUNNING:
            return False
        if complete := probe.reply.done and self.is_reply(trace, probe.reply):
            self._ledger.end(trace, Status.CANCELLED)
            self._score(probe, Status.FINISHED)
        return complete

    def _on_probe_closed(self, probe: _Probe, trace: LiveTrace) -> None:
        self._streaming -= 1
        status = self.settle(trace, probe.reply)
        if status is not Status.CANCELLED and not self._done and probe in self._all:
            complete = probe.reply.done and self.is_reply(trace, probe.reply)
            self._score(probe, Status.FINISHED if complete else status)
        self._advance()

    def _score(self, probe: _Probe, status: Status) -> None:
        reply, whole = probe.reply, status is Status.FINISHED
        score = reply.score if whole else None
        state: State = "unreadable" if score is None else "scored"
        if not whole:
            state = "truncated" if status is Status.TRUNCATED else "failed"
        if score is None or (self._form.binary and score < 1):
            score = Fraction(0)
        critical = reply.critical if self._form.adaptive and whole else probe.need.critical
        claim = reply.claim if self._form.claims else None
        probe.item = Item(score, critical)
        probe.need = Need(probe.need.text, state, float(score), claim, critical)
        self._ledger.emit(NeedScored(_record(probe)))

    def _cancel_probes(self) -> None:
        for probe in self._all:
            if probe.trace is not None:
                self._ledger.end(probe.trace, Status.CANCELLED)

    # The gate.

    def _advance(self) -> None:
        if self._done:
            return None
        probes = self._probes()
        for probe in probes:
            self._cut_if_complete(probe)
        if self._listing and self._list_trace and not self.is_reply(self._list_trace, self._list):
            return self._launch()
        known = [probe.item for probe in probes if probe.item]
        room = self._plan.max_needs if self._listing else len(probes)
        if not (pending := room - len(known)):
            self.score, objection = self._judge(known)
            return self._decide(objection)
        if not self._plan.run_everything:
            if objection := self._judge(known + [BEST] * pending).objection:
                return self._decide(objection if self._broken else f"at best, {objection}")
            passes = not self._listing and not self._judge(known + [WORST] * pending).objection
            if passes and self._plan.gate_only:
                return self._decide(None)
        return self._launch()

    def _judge(self, items: list[Item]) -> Ruling:
        if self._broken is None:
            return self._form.gate.judge(items)
        score, objection = self._form.gate.judge([WORST])  # What it left out could be anything.
        ending = "hit the token limit" if self._broken is Status.TRUNCATED else "failed"
        return Ruling(score, objection and f"the list of needs {ending}")

    def _decide(self, objection: str | None) -> None:
        self._done = True
        raise_if_all_failed(self._ledger.close_all())
        self._ledger.emit(GateDecided(objection is None, self.score))
        states = [probe.need.state for probe in self._all]
        faults = [f"{states.count(s)} {s}" for s in _FAULTS if s in states]
        self._then(
            f"{objection} (probes: {', '.join(faults)})" if objection and faults else objection
        )


_FAULTS: tuple[State, ...] = ("unreadable", "truncated", "failed")


def _record(probe: _Probe) -> Need:
    trace = probe.trace
    return replace(probe.need, trace=trace.index, reply=trace.text) if trace else probe.need
