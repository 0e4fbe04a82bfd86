"""The last word on a counted vote: why it has no answer, or whether to withhold the one it has."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from asyncstop._voting.settings import VoteSettings
from asyncstop.errors import AllTracesFailed
from asyncstop.results import Reason, Result, Status, Trace


def conclude(
    result: Result, winner: Trace | None, read: Sequence[Trace], settings: VoteSettings
) -> Result:
    """`result` as the user gets it, given the traces that were `read`.

    Raises:
        AllTracesFailed: Every one of them failed.
    """
    hopeless = result.reason is Reason.HOPELESS
    if winner is not None:
        backers = [t for t in result.traces[read[0].index :] if t.voted and t.key == winner.key]
        scores = [trace.scores.lowest for trace in backers if trace.scores]
        confidence = sum(scores) / len(scores) if scores else None
        result = replace(result, winner=winner, confidence=confidence)
        if result.decided and result.reason is Reason.SETTLED:
            result = replace(result, reason=Reason.DECIDED)
    elif result.cut_short:
        result = replace(result, detail="the run was cut short before any trace voted")
    else:
        ended = [trace for trace in read if trace.status is not Status.CANCELLED]
        raise_if_all_failed(ended)
        result = replace(result, reason=Reason.NO_VOTES, detail=_why_no_votes(ended))
    if settings.abstain is None:
        return result
    objection = settings.abstain.objection(result, has_rule=settings.stop is not None)
    if hopeless:
        objection = "no outcome of the remaining traces could pass"
    if objection is None:
        return result
    return replace(
        result, answer=None, abstained=True, detail=objection if winner else result.detail
    )


def raise_if_all_failed(traces: Sequence[Trace]) -> None:
    """Raise `AllTracesFailed` from the first error, if `traces` are nothing but failures."""
    if traces and all(trace.status is Status.FAILED for trace in traces):
        cause = traces[0].error
        which = f"all {len(traces)} traces failed; the first" if traces[1:] else "the trace failed"
        raise AllTracesFailed(
            f"{which} with {type(cause).__name__}: {cause}", status=getattr(cause, "status", None)
        ) from cause


def _why_no_votes(traces: Sequence[Trace]) -> str:
    causes = Counter(map(_cause, traces))
    summary = ", ".join(f"{count} {cause}" for cause, count in causes.most_common())
    for sample in traces:
        if sample.status is not Status.FAILED:
            ending = (sample.text or sample.reasoning)[-200:]
            return f"no trace voted: {summary}. Trace {sample.index} ended with {ending!r}"
    return "no trace voted"


def _cause(trace: Trace) -> str:
    if trace.status is Status.FINISHED:
        return "unreadable" if trace.answer is None else "with a key of None"
    return "truncated at the token limit" if trace.status is Status.TRUNCATED else trace.status
