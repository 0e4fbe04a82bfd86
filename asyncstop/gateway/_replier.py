"""Answering one request that has been let in: by a vote, live with no vote, or by forwarding it."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress

from aiohttp import web

from asyncstop._wire.optional import OptionalFields
from asyncstop._wire.serving import ApiError, Encoder, Json, Meter, chunks_of
from asyncstop.errors import AllTracesFailed, AsyncstopError, LogprobsError
from asyncstop.gateway import _hints, _outcome
from asyncstop.gateway._metrics import Metrics
from asyncstop.gateway._models import Upstream
from asyncstop.gateway._relay import Relay
from asyncstop.gateway._request import Chat
from asyncstop.gateway._response import ResponseWriter
from asyncstop.results import Result
from asyncstop.sources import Chunk, Source, TraceRequest, describe
from asyncstop.strategies import TurnRules
from asyncstop.turns import Turn

PROGRESS_EVERY = 0.5
"""The seconds between a streamed vote's reports, while they differ."""


class Replier:
    """One request's dealings with its upstream. If the client leaves, aiohttp cancels it."""

    def __init__(
        self, upstream: Upstream, writer: ResponseWriter, metrics: Metrics, heartbeat: float
    ) -> None:
        self._upstream, self._writer = upstream, writer
        self._metrics, self._heartbeat = metrics, heartbeat
        self._began = time.monotonic()
        self._has_output = False

    async def answer(self, chat: Chat, encoder: Encoder) -> web.StreamResponse:
        """Send the reply to `chat`, asking again without any hint that the upstream refuses."""
        # What was refused is not remembered, or one client's bad value would cost all the others.
        hints = dict.fromkeys(_hints.hints_in(chat))
        offer = OptionalFields(self._upstream.name).offer({"messages", *chat.settings} - set(hints))
        while True:
            refused = hints.keys() - offer.keep(hints)
            try:
                return await self._answer(
                    _hints.without(chat, refused) if refused else chat, encoder
                )
            except (AsyncstopError, ApiError) as error:
                refusal = AsyncstopError(str(error), status=error.status)
                if self._has_output or not offer.withdraw(refusal):
                    raise

    async def forward(self, source: Source) -> web.StreamResponse:
        """Send the bytes that `source` has as its chunks' payloads."""
        meter = Meter(describe(source).prompt_tokens or 0)
        request = TraceRequest(0, 0, run_id=uuid.uuid4().hex)
        # No heartbeats: one could land in the middle of a value.
        async with aclosing(chunks_of(source, request)) as chunks:
            async for chunk in chunks:
                meter.add(chunk)
                await self._writer.send(chunk.payload)
        self._metrics.count_usage(self._upstream.name, (), meter.counts())
        return await self._writer.finish(b"")

    async def _answer(self, chat: Chat, encoder: Encoder) -> web.StreamResponse:
        plan = self._upstream.planner.plan(chat)
        if isinstance(plan, Relay):
            result, data = await self._relay(plan, encoder), b""
            counts = plan.counts()
        else:
            reply, result = _outcome.reply(await self._vote(plan, chat, encoder))
            data, counts = encoder.add(reply), _outcome.counts(result.traces)
        seconds = time.monotonic() - self._began
        voted, abstained = bool(result.tally), result.abstained
        self._metrics.count_reply(voted=voted, abstained=abstained, seconds=seconds)
        extra = {"asyncstop": _outcome.summary(result) | {"ignored": chat.ignored}}
        data += b"".join(map(encoder.end, range(chat.n - 1))) + encoder.end(chat.n - 1, extra)
        return await self._writer.finish(data + encoder.finish(counts, extra))

    async def _relay(self, relay: Relay, encoder: Encoder) -> Result:
        def emit(chunk: Chunk) -> Awaitable[None]:
            self._has_output = True
            return self._writer.send(encoder.add(chunk))

        try:
            async with self._keeping_alive():
                return await relay.run(emit)
        finally:
            self._metrics.count_usage(self._upstream.name, relay.traces(), relay.counts())

    async def _vote(self, turn: Turn, chat: Chat, encoder: Encoder) -> Result:
        shown: Json | None = None

        def news() -> bytes:
            nonlocal shown
            before, shown = shown, _outcome.progress(turn.snapshot())
            if shown == before:
                return b""
            return encoder.progress({"asyncstop_progress": shown}, asked=bool(chat.progress))

        watched, traces = chat.stream and chat.progress is not False, None
        try:
            async with self._keeping_alive(news if watched else None):
                result = await turn.run()
            traces = result.traces
            return result
        except AllTracesFailed:
            if refusal := _outcome.declined(turn.snapshot().traces):
                return refusal
            raise
        except LogprobsError as error:
            if chat.rules == TurnRules():  # Then it is the operator's policy that needs them.
                raise
            raise ApiError(400, "logprobs_unavailable", str(error), param="asyncstop") from None
        finally:
            traces = traces or turn.snapshot().traces
            self._metrics.count_usage(self._upstream.name, traces, _outcome.counts(traces))

    @asynccontextmanager
    async def _keeping_alive(self, news: Callable[[], bytes] | None = None) -> AsyncIterator[None]:
        """During the block, send any `news` now and then, and heartbeats when there is none."""

        async def report() -> None:
            with suppress(ConnectionError):  # The request's own task is being cancelled.
                while True:
                    wait = await self._writer.keep_alive(self._heartbeat)
                    await asyncio.sleep(min(wait, PROGRESS_EVERY) if news else wait)
                    if news:
                        await self._writer.send(news())

        reporting = asyncio.create_task(report())
        try:
            yield
        finally:
            reporting.cancel()
