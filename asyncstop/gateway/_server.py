"""`Gateway`: the routes, admission, and starting and draining the server."""

import asyncio
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self, final

import anyio
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from yarl import URL

from asyncstop import _checks
from asyncstop._voting.settings import MAX_TRACES
from asyncstop.backends import Limits, limited
from asyncstop.driver import Run
from asyncstop.errors import AllTracesFailed, LogprobsError
from asyncstop.gateway._access import KEY_VARIABLE, Access
from asyncstop.gateway._completion import completion, declined
from asyncstop.gateway._errors import ApiError, api_error
from asyncstop.gateway._metrics import Metrics
from asyncstop.gateway._planner import Planner
from asyncstop.gateway._request import read_chat
from asyncstop.gateway._response import Responder
from asyncstop.results import Result
from asyncstop.sources import Model
from asyncstop.strategies import Rules

CLIENT_LEFT = 499
"""The status in the metrics for a client that left first, as in nginx's logs."""

_RESPONDER = web.RequestKey("responder", Responder)
_RETRY_SOON = {"Retry-After": "1"}


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp would log malformed HTTP with the line at fault, which may be a client's key."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


_http_log = logging.getLogger("asyncstop.gateway.http")
_http_log.addFilter(_is_our_fault)


@final
class Gateway:
    """Serves OpenAI's chat completions API, and answers each request with a vote on `model`.

    ``async with`` starts listening, on asyncio. Leaving the block stops listening and gives the
    requests in progress `drain` seconds; any that are left, or all if that wait is cancelled, get
    a 503. A client that leaves closes all its upstream streams.

    Args:
        model: Such as ``llm.chat``.
        name: The model's name in responses. A request's own `model` chooses nothing.
        rules: The default policy. Its `max_traces`, `concurrency`, `deadline` and `token_budget`
            are also the most that a request may choose.
        host: The address to listen on. Any but loopback needs a key.
        port: 0 takes a free one.
        api_key: What clients must send. By default ``ASYNCSTOP_API_KEY``, if that is set.
        temperature: Replaces a request's temperature of 0, which otherwise gets no vote.
        max_requests: The most chat requests in progress. One more gets a 429.
        max_streams: The most upstream streams open at once. Other traces wait their turn.
        max_body: The most bytes in a request. A larger one gets a 413.
        heartbeat: The most seconds that a waiting client's connection is silent.
        drain: In seconds.

    Attributes:
        url: The base URL for clients, once it is listening.

    Raises:
        ValueError: An argument is out of range, or `host` needs a key.
        OSError: On entry, the address cannot be listened on.
    """

    def __init__(
        self,
        model: Model,
        *,
        name: str,
        rules: Rules | None = None,
        host: str = "127.0.0.1",
        port: int = 0,
        api_key: str | None = None,
        temperature: float | None = None,
        max_requests: int = 256,
        max_streams: int = 1024,
        max_body: int = 16 * 2**20,
        heartbeat: float = 20.0,
        drain: float = 25.0,
    ) -> None:
        _checks.function("model", model)
        _checks.whole("port", port, 0, 65535)
        _checks.whole("max_requests", max_requests)
        _checks.whole("max_streams", max_streams)
        _checks.whole("max_body", max_body)
        _checks.within("heartbeat", heartbeat, "(0, inf]")
        _checks.within("drain", drain, "[0, inf]")
        # Load is shed at the door, so the queue has room for every trace of those let in.
        limits = Limits(
            concurrency=max_streams, max_queue=max_requests * MAX_TRACES, take_turns=True
        )
        self._planner = Planner(limited(model, limits, retries=0), rules or Rules(), temperature)
        self._access = Access(host, os.environ.get(KEY_VARIABLE) if api_key is None else api_key)
        self._name, self._host, self._port = name, host, port
        self._max_requests, self._max_body = max_requests, max_body
        self._heartbeat, self._drain = heartbeat, drain
        self._created = int(time.time())
        self._in_progress: set[anyio.CancelScope] = set()
        self._one_ended = asyncio.Event()
        self._draining = False
        self._metrics = Metrics(self._in_progress, limits)
        self.url = ""

    async def __aenter__(self) -> Self:
        app = web.Application(middlewares=[self._serve], client_max_size=self._max_body)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{model:.+}", self._models)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics.serve)
        self._runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, logger=_http_log, shutdown_timeout=2
        )
        await self._runner.setup()
        self._site = web.TCPSite(self._runner, self._host, self._port, backlog=1024)
        try:
            await self._site.start()
        except BaseException:
            await self._runner.cleanup()
            raise
        host, port, *_ = self._runner.addresses[0]
        self.url = str(URL.build(scheme="http", host=host, port=port, path="/v1"))
        self._draining = False
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._draining = True
        try:
            await self._site.stop()
            with anyio.move_on_after(self._drain):
                await self._idle()
        finally:
            for scope in self._in_progress:
                scope.cancel()
            with anyio.CancelScope(shield=True):
                await self._idle()
                await self._runner.cleanup()

    async def _idle(self) -> None:
        while self._in_progress:
            self._one_ended.clear()
            await self._one_ended.wait()

    @web.middleware
    async def _serve(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Surrounds every request, those for unknown paths included."""
        responder = request[_RESPONDER] = Responder(request)
        status = CLIENT_LEFT
        try:
            self._access.check(request)
            if self._draining:
                raise _shutting_down()
            response = await handler(request)
            status = response.status
            return response
        except Exception as error:
            if request.transport is None or request.transport.is_closing():
                return web.Response(status=status)  # Nobody is there to be told.
            told = api_error(error, request)
            status = told.status
            return await responder.fail(told)
        finally:
            self._metrics.count_request(request, status)

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        responder, began = request[_RESPONDER], time.monotonic()
        with self._place():
            chat = await read_chat(request)
            plan = self._planner.plan(chat)
            responder.stream = chat.stream
            try:
                result = await self._finish(plan.run, responder)
            except LogprobsError as error:
                if chat.rules is None:  # Then it is the operator's policy that needs them.
                    raise
                raise ApiError(400, "logprobs_unavailable", str(error), param="asyncstop") from None
        whole = completion(result, chat, model=self._name, unvoted=plan.unvoted)
        vote, seconds = whole["asyncstop"], time.monotonic() - began
        self._metrics.count_reply(voted=vote["voted"], abstained=vote["abstained"], seconds=seconds)
        return await responder.complete(whole, include_usage=chat.include_usage)

    @contextmanager
    def _place(self) -> Iterator[None]:
        """Hold one of the `max_requests` places, until the block ends or a drain ends it."""
        if len(self._in_progress) >= self._max_requests:
            message = f"The gateway is serving its limit of {self._max_requests} requests."
            raise ApiError(429, "gateway_busy", message, headers=_RETRY_SOON)
        with anyio.CancelScope() as scope:
            self._in_progress.add(scope)
            try:
                yield
            finally:
                self._in_progress.remove(scope)
                self._one_ended.set()
        if scope.cancelled_caught:
            raise _shutting_down()

    async def _finish(self, run: Run, responder: Responder) -> Result:
        """Run to the end. aiohttp cancels this when the client leaves, which ends the block."""
        try:
            async with run:
                while True:
                    with anyio.move_on_after(self._heartbeat):
                        return await run.result()
                    await responder.heartbeat()
        except AllTracesFailed:
            if result := declined(run.snapshot().traces):
                return result
            raise
        finally:
            self._metrics.count_traces(run.snapshot().traces)

    async def _models(self, request: web.Request) -> web.Response:
        card: dict[str, Any] = {"id": self._name, "object": "model", "created": self._created}
        card["owned_by"] = "asyncstop"
        return web.json_response(card if request.match_info else {"object": "list", "data": [card]})

    async def _health(self, request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})


def _shutting_down() -> ApiError:
    return ApiError(503, "shutting_down", "The gateway is shutting down.", headers=_RETRY_SOON)
