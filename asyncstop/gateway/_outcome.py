"""What a client is told about a vote: its reply, its usage, its progress and its result."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec

from asyncstop._wire.serving import Counts, Json, message_of
from asyncstop.gateway._errors import too_late
from asyncstop.gateway._relay import DECLINED
from asyncstop.records import as_data
from asyncstop.results import Reason, Result, Snapshot, Status, Trace
from asyncstop.sources import Chunk
from asyncstop.turns import Abstained, reply_of

_LEADERS_SHOWN = 3


def reply(result: Result) -> tuple[Chunk, Result]:
    """A turn's whole reply as one chunk, and its result as the client is to see it.

    Raises:
        ApiError: The deadline passed with nothing to return.
    """
    try:
        trace = reply_of(result)
    except Abstained as abstention:
        if result.reason is Reason.DEADLINE and not result.tally:
            raise too_late() from None
        refusal = Chunk(f"Abstained: {abstention}", finish_reason="refusal")
        return refusal, replace(result, abstained=True, winner=None)
    chunk = Chunk(trace.text, reasoning=trace.reasoning, payload=trace.payload)
    if trace.finish_reason in DECLINED:
        reason = trace.finish_reason
    elif trace.status is Status.FINISHED:
        reason = "tool_calls" if message_of(chunk) else "stop"
    else:
        reason = "length"
    return msgspec.structs.replace(chunk, finish_reason=reason), result


def declined(traces: Sequence[Trace]) -> Result | None:
    """The result of a run whose traces all failed, if that is because the model said no."""
    for trace in traces:
        if trace.finish_reason in DECLINED:
            detail = "not voted on: the upstream declined to answer"
            return Result(reason=Reason.NO_VOTES, detail=detail, winner=trace, traces=tuple(traces))
    return None


def counts(traces: Sequence[Trace]) -> Counts:
    """What these traces used, in all."""
    each = ((t.prompt_tokens, t.tokens, t.cache_read_tokens) for t in traces)
    return Counts(*map(sum, zip(*each, strict=True)))


def progress(snapshot: Snapshot) -> Json | None:
    """How a vote stands, or None until the upstream has begun to answer."""
    if not (tokens := sum(trace.tokens for trace in snapshot.traces)):
        return None
    return {
        "traces": len(snapshot.traces),
        "running": sum(trace.status is Status.RUNNING for trace in snapshot.traces),
        "tokens": tokens,
        "tally": as_data(snapshot.tally[:_LEADERS_SHOWN]),
    }


def summary(result: Result) -> Json:
    """The response's ``asyncstop`` field. It has no trace's error, which may name the upstream."""
    return {
        "voted": bool(result.tally),
        "answer": as_data(result.answer),
        "decided": result.decided,
        "agreement": result.agreement,
        "abstained": result.abstained,
        "reason": result.reason,
        "detail": result.detail,
        "finish_order": result.finish_order,
        "tally": as_data(result.tally),
        "winner": result.winner and result.winner.index,
        "traces": [
            {
                "status": trace.status,
                "tokens": trace.tokens,
                "prompt_tokens": trace.prompt_tokens,
                "prompt_estimated": trace.prompt_estimated,
            }
            for trace in result.traces
        ],
    }
