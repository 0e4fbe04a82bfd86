"""Finishing a vote's result: describing lost traces, and deciding whether to abstain."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from asyncstop._voting.settings import VoteSettings
from asyncstop.answers import Extractor
from asyncstop.errors import AllTracesFailed, SetupError
from asyncstop.results import Reason, Result, Status, Trace, why_lost

_WHY = {
    Reason.FUTILE: "more votes would not help: no answer is clearly ahead",
    Reason.LOST: "more traces were lost than voted for the answer",
}
_IN_WORDS = {"looped": "stuck in a loop", "truncated": "truncated at the token limit"}


def conclude(
    result: Result, read: Sequence[Trace], settings: VoteSettings, extractor: Extractor[Any]
) -> Result:
    """`result` as the user gets it, given the traces that were `read`."""
    notes = [result.detail or _WHY.get(result.reason, "")]
    if winner := result.winner:
        scores = [t.scores.lowest for t in read if t.scores and t.voted and t.key == winner.key]
        if scores:
            result = replace(result, confidence=sum(scores) / len(scores))
        if lost := list(filter(why_lost, read)):
            notes.append(f"{len(lost)} of {len(read)} traces were lost: {_causes(lost, extractor)}")
    elif not result.tally:
        cut_short = "the run was cut short before any trace voted"
        notes.append(cut_short if result.cut_short else _why_no_votes(read, extractor))
    if failed := [t for t in result.traces if t.role == "judge" and t.status is Status.FAILED]:
        notes.append(f"{len(failed)} judgements failed, the first with {describe(failed[0].error)}")
    notes.append(extractor.remark())
    if objection := _objection(result, settings):
        notes.insert(0, objection if winner else "")
        result = replace(result, answer=None, abstained=True)
    reason = result.reason
    if not (winner or result.cut_short or reason is Reason.COPIES):
        reason = Reason.NO_VOTES
    return replace(result, reason=reason, detail="; ".join(filter(None, notes)))


def failure_of(traces: Sequence[Trace]) -> Exception | None:
    """What to raise if `traces` are nothing but failures."""
    if not traces or any(trace.status is not Status.FAILED for trace in traces):
        return None
    cause = traces[0].error
    return cause if isinstance(cause, SetupError) else AllTracesFailed.after(len(traces), cause)


def raise_if_all_failed(traces: Sequence[Trace]) -> None:
    """Raise the `failure_of` these traces, if they have one."""
    if failure := failure_of(traces):
        raise failure


def describe(error: Exception | None) -> str:
    """An error in a few words."""
    return f"{type(error).__name__}: {error!s:.200}"


def _objection(result: Result, settings: VoteSettings) -> str | None:
    if settings.abstain is None:
        return None
    if result.reason is Reason.HOPELESS:
        return "the run would abstain whatever the remaining traces said"
    if result.winner is None:
        return "there is no answer"
    return settings.abstain.objection(result, has_rule=settings.stop is not None)


def _why_no_votes(traces: Sequence[Trace], extractor: Extractor[Any]) -> str:
    for sample in traces:
        if sample.status is not Status.FAILED:
            ending = (sample.text or sample.reasoning)[-200:]
            causes = _causes(traces, extractor)
            why = f"no trace voted: {causes}. Trace {sample.index} ended with {ending!r}"
            if extractor.instruction and "unreadable" in map(_cause, traces):
                why += f". The prompt needs this line: {extractor.instruction:.500}"
            return why
    return "no trace voted"


def _causes(traces: Sequence[Trace], extractor: Extractor[Any]) -> str:
    """Describe how many traces were lost to each cause, with details of the first of each."""
    firsts = {_cause(trace): trace for trace in reversed(traces)}
    parts = []
    for cause, count in Counter(map(_cause, traces)).most_common():
        trace, why = firsts[cause], ""
        if cause == "failed":
            why = f"{trace.model}: " * bool(trace.model) + describe(trace.error)
        elif cause == "unreadable":
            why = extractor.why_unread(trace.text)
        parts.append(f"{count} {cause} ({why})" if why else f"{count} {cause}")
    return ", ".join(parts)


def _cause(trace: Trace) -> str:
    """`why_lost` in more words, and for an unreadable trace more exactly."""
    if (cause := why_lost(trace) or trace.status) != "unreadable":
        return _IN_WORDS.get(cause, cause)
    if trace.answer is not None:
        return "with no key, or no mapping in their variant"
    if trace.reasoning and not trace.text.strip():
        return "with the whole reply sent as reasoning, which is never read"
    return "unreadable"
