"""Answering one admitted request: running it, and telling the client its reply, usage and vote."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence

import anyio
import msgspec
from aiohttp import web

from asyncstop._wire.api import Json
from asyncstop._wire.optional import names_field
from asyncstop._wire.serving import ApiError, Counts, Encoder, message_of
from asyncstop.driver import Run
from asyncstop.errors import AllTracesFailed, AsyncstopError, LogprobsError
from asyncstop.gateway._metrics import Metrics, bill
from asyncstop.gateway._models import Upstream
from asyncstop.gateway._passthrough import PassThrough, Unvoted
from asyncstop.gateway._planner import plan_chat
from asyncstop.gateway._request import Chat
from asyncstop.gateway._response import ResponseWriter, too_late, upstream_error
from asyncstop.records import as_data
from asyncstop.results import Reason, Result, Snapshot, Status, Trace
from asyncstop.sources import Chunk, Finish, Source
from asyncstop.turns import Abstained, Turn, reply_of

PROGRESS_EVERY = 0.5
"""The seconds between a streamed vote's progress events, while they differ."""

_LEADERS_SHOWN = 3


class Replier:
    """Runs one request against its upstream. If the client leaves, aiohttp cancels it."""

    def __init__(self, upstream: Upstream, writer: ResponseWriter, metrics: Metrics) -> None:
        self._upstream, self._writer, self._metrics = upstream, writer, metrics
        self._began = time.monotonic()
        self._has_output = False

    async def answer(self, chat: Chat, encoder: Encoder) -> web.StreamResponse:
        """Send the reply to `chat`, asking again without any hint that the upstream refuses."""
        # A refusal is not remembered, or one client's bad value would affect all the others.
        while True:
            try:
                return await self._answer(chat, encoder)
            except AsyncstopError as error:
                hints = chat.hints()
                fields = {"messages", *chat.settings, *hints}
                named = {name for name in fields if names_field(error, name)}
                refused = hints & named if named or error.status in (500, 501) else hints
                is_rejection = not error.code and error.status in (400, 422, 500, 501)
                if self._has_output or not (is_rejection and refused):
                    raise upstream_error(error, named) from None
            chat = chat.without(refused)

    async def forward(self, source: Source) -> web.StreamResponse:
        """Send the bytes that `source` has as its chunks' payloads."""
        self._writer.heartbeat = math.inf  # One could land in the middle of a JSON value.
        await self._pass_through(Unvoted(source), lambda chunk: chunk.payload or b"")
        return await self._writer.finish(b"")

    async def _answer(self, chat: Chat, encoder: Encoder) -> web.StreamResponse:
        plan = plan_chat(chat, self._upstream)
        if isinstance(plan, Unvoted):
            result = await self._pass_through(plan, encoder.add)
            data, output = b"", result.tokens * plan.copies
        else:
            reply, result = _reply(await self._vote(plan, chat, encoder))
            data, output = encoder.add(reply), reply.count()
        self._metrics.count_reply(result, time.monotonic() - self._began)
        extra = {"asyncstop": _summary(result) | {"ignored": chat.ignored}}
        data += b"".join(map(encoder.end, range(chat.n - 1))) + encoder.end(chat.n - 1, extra)
        data += encoder.finish(_usage(result, output), extra)
        return await self._writer.finish(data)

    async def _pass_through(self, plan: Unvoted, encode: Callable[[Chunk], bytes]) -> Result:
        def write(chunk: Chunk) -> None:
            self._has_output = True
            self._writer.unsent += encode(chunk)

        samples = PassThrough(plan, write, self._writer.send)
        run: Run = Run(samples, deadline=plan.deadline, token_budget=plan.token_budget)
        result = await self._run(run)
        if result.reason is Reason.DEADLINE:
            raise too_late()
        return result

    async def _vote(self, turn: Turn, chat: Chat, encoder: Encoder) -> Result:
        shown: Json | None = None
        wanted = chat.rules.progress

        def progress() -> bytes:
            nonlocal shown
            before, shown = shown, _progress(turn.snapshot())
            if shown == before:
                return b""
            return encoder.progress({"asyncstop_progress": shown}, asked=bool(wanted))

        try:
            return await self._run(turn, progress if chat.stream and wanted is not False else None)
        except AllTracesFailed:
            if refusal := _declined(turn.snapshot().traces):
                return refusal
            raise
        except LogprobsError as error:
            if not chat.rules.arguments():  # Then it is the operator's policy that needs them.
                raise
            told = upstream_error(error)
            raise ApiError(400, told.code, str(told), param="asyncstop") from None

    async def _run(self, run: Run, progress: Callable[[], bytes] | None = None) -> Result:
        """Wait for the result, sending any `progress` meanwhile, or else heartbeats."""
        try:
            async with run:
                while True:
                    wait = await self._writer.keep_alive()
                    with anyio.move_on_after(min(wait, PROGRESS_EVERY) if progress else wait):
                        return await run.result()
                    if progress:
                        await self._writer.send(progress())
        finally:
            self._upstream.stats += run.stats()
            self._metrics.count_bill(self._upstream.name, run.snapshot().traces)


def _reply(result: Result) -> tuple[Chunk, Result]:
    """A turn's reply as one chunk, and its result as the client is to see it.

    Raises:
        ApiError: The deadline passed with nothing to return.
    """
    try:
        trace = reply_of(result)
    except Abstained as abstention:
        if result.reason is Reason.DEADLINE and not result.tally:
            raise too_late() from None
        refusal = Chunk(f"Abstained: {abstention}", finish_reason=Finish.REFUSAL)
        return refusal, dataclasses.replace(result, abstained=True, winner=None)
    chunk = Chunk(trace.text, tokens=trace.tokens, reasoning=trace.reasoning, payload=trace.payload)
    finish = Finish.of(trace.finish_reason)
    if trace.status is Status.FINISHED:
        finish = Finish.TOOL_CALLS if message_of(chunk) else Finish.STOP
    elif not finish.is_declined:
        finish = Finish.LENGTH
    return msgspec.structs.replace(chunk, finish_reason=finish), result


def _declined(traces: Sequence[Trace]) -> Result | None:
    """The result of a run whose traces all failed, if that is because the model declined."""
    for trace in traces:
        if Finish.of(trace.finish_reason).is_declined:
            detail = "not voted on: the upstream declined to answer"
            return Result(reason=Reason.NO_VOTES, detail=detail, winner=trace, traces=tuple(traces))
    return None


def _usage(result: Result, output: int) -> Counts:
    """The usage of the reply alone: the prompt once, and the `output` tokens that were returned.

    Agents read it as the size of their context. Only the first trace of each upstream request has
    the prompt's counts, so they come from the nearest such trace, and from the server if possible.
    """
    traces, last = result.traces, result.winner.index if result.winner else 0
    nearest = [*reversed(traces[: last + 1]), *traces[last + 1 :]]
    charged = [trace for trace in nearest if trace.prompt_tokens]
    prompt = bill(sorted(charged, key=lambda trace: trace.prompt_estimated)[:1])
    return prompt._replace(output=output)


def _progress(snapshot: Snapshot) -> Json | None:
    """How a vote stands, or None until the upstream has begun to answer."""
    if not (tokens := sum(trace.tokens for trace in snapshot.traces)):
        return None
    return {
        "traces": len(snapshot.traces),
        "running": sum(trace.status is Status.RUNNING for trace in snapshot.traces),
        "tokens": tokens,
        "tally": as_data(snapshot.tally[:_LEADERS_SHOWN]),
    }


def _summary(result: Result) -> Json:
    """The response's ``asyncstop`` field. It has no trace's error, which may name the upstream."""
    tokens = {f"{kind}_tokens": count for kind, count in bill(result.traces)._asdict().items()}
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
        "bill": tokens | {"estimated_tokens": result.estimated_tokens, "cost": result.cost},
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
