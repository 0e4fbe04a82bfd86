"""A finished run as OpenAI's chat completion, whole or as the chunks of a stream."""

import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from asyncstop._voting.conclusion import raise_if_all_failed
from asyncstop.gateway._errors import NO_RETRY, ApiError
from asyncstop.gateway._request import Chat
from asyncstop.records import as_data
from asyncstop.results import Reason, Result, Status, Trace
from asyncstop.turns import Abstained, reply_of

Json = dict[str, Any]

_DECLINED = ("refusal", "content_filter")


def completion(result: Result, chat: Chat, *, model: str, unvoted: str | None) -> Json:
    """The response to `chat`. `unvoted` is `Plan.unvoted`.

    Raises:
        ApiError: The deadline passed with nothing to return.
        AllTracesFailed: One of the samples that `n` asked for failed.
    """
    if unvoted:
        choices = [_choice(trace) for trace in _samples(result, chat.n)]
        result = replace(result, detail=unvoted, winner=None)
    else:
        try:
            choices = [_choice(reply_of(result))]
        except Abstained as abstention:
            if result.reason is Reason.DEADLINE and not result.tally:
                raise _too_late() from None
            message = {"role": "assistant", "content": None, "refusal": f"Abstained: {abstention}"}
            choices = [{"message": message, "finish_reason": "stop"}]
            result = replace(result, abstained=True, winner=None)
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": i, "logprobs": None} | choice for i, choice in enumerate(choices)],
        "usage": {
            "prompt_tokens": result.prompt_tokens,
            "completion_tokens": result.tokens,
            "total_tokens": result.prompt_tokens + result.tokens,
        },
        "asyncstop": _vote(result) | {"ignored": chat.ignored},
    }


def declined(traces: Sequence[Trace]) -> Result | None:
    """The result of a run whose traces all failed, if that is because the model said no.

    To a vote that is a failure, but to a chat client it is a reply.
    """
    for trace in traces:
        if trace.finish_reason in _DECLINED:
            detail = "not voted on: the upstream declined to answer"
            return Result(reason=Reason.NO_VOTES, detail=detail, winner=trace, traces=tuple(traces))
    return None


def chunks(whole: Json, *, include_usage: bool) -> Iterator[Json]:
    """`whole` as a stream. The vote is on each choice's last chunk, which every client reads."""
    head = {name: whole[name] for name in ("id", "created", "model")}
    head["object"] = "chat.completion.chunk"
    for choice in whole["choices"]:
        delta = dict(choice["message"])
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [{"index": index} | call for index, call in enumerate(calls)]
        place: Json = {"index": choice["index"], "logprobs": None}
        yield head | {"choices": [place | {"delta": delta, "finish_reason": None}]}
        last: Json = place | {"delta": {}, "finish_reason": choice["finish_reason"]}
        vote = {"asyncstop": whole["asyncstop"]} if choice is whole["choices"][-1] else {}
        yield head | {"choices": [last]} | vote
    if include_usage:
        yield head | {"choices": [], "usage": whole["usage"]}


def _samples(result: Result, n: int) -> list[Trace]:
    """The `n` choices of a run with no vote. A greedy run has one trace, which stands for all."""
    traces = list(result.traces)
    for trace in traces:
        if trace.finish_reason not in _DECLINED:
            raise_if_all_failed([trace])
    if result.reason is Reason.DEADLINE:
        raise _too_late()
    if result.reason is Reason.TOKEN_BUDGET:  # Those it cut, or never began, ended on "length".
        return traces + [Trace(index, Status.CANCELLED) for index in range(len(traces), n)]
    return traces * (n // len(traces))


def _choice(trace: Trace) -> Json:
    message: Json = {"role": "assistant", "content": trace.text, "refusal": None}
    reason = "stop"
    if trace.finish_reason == "refusal":
        message |= {"content": None, "refusal": trace.text}
    elif trace.finish_reason == "content_filter":
        reason = "content_filter"
    elif trace.status is not Status.FINISHED:
        reason = "length"
    elif isinstance(trace.payload, Mapping) and trace.payload.get("tool_calls"):
        message |= {name: trace.payload.get(name) for name in ("content", "tool_calls")}
        reason = "tool_calls"
    if trace.reasoning:
        message["reasoning_content"] = trace.reasoning
    return {"message": message, "finish_reason": reason}


def _vote(result: Result) -> Json:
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


def _too_late() -> ApiError:
    message = "The deadline passed before the reply was complete."
    return ApiError(504, "deadline_exceeded", message, headers=NO_RETRY)
