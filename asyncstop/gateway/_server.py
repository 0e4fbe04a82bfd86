"""`Gateway`: the routes, admission, and starting and draining the server."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Any, Self, final

import anyio
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from yarl import URL

from asyncstop import _checks
from asyncstop._wire.api import Json
from asyncstop._wire.chat_server import CHAT
from asyncstop._wire.messages_server import MESSAGES
from asyncstop._wire.responses_server import RESPONSES, ResponsesEncoder
from asyncstop._wire.serving import ApiError, ServedApi
from asyncstop.gateway._access import KEY_VARIABLE, Access
from asyncstop.gateway._body import Memory, RecentItems, read_json
from asyncstop.gateway._metrics import Metrics
from asyncstop.gateway._models import Models, ServedModel, check_room
from asyncstop.gateway._planner import plan_embeddings
from asyncstop.gateway._replier import Replier
from asyncstop.gateway._request import read_chat
from asyncstop.gateway._response import ResponseWriter, api_error, shutting_down
from asyncstop.sources import Model

CLIENT_LEFT = 499
"""The status in the metrics for a client that left first, as in nginx's logs."""

_WRITER = web.RequestKey("writer", ResponseWriter)
_Answer = Callable[[Json, ResponseWriter], Awaitable[web.StreamResponse]]


def _is_safe_to_log(record: logging.LogRecord) -> bool:
    """aiohttp would log malformed HTTP with the line at fault, which may be a client's key."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


_http_log = logging.getLogger("asyncstop.gateway.http")
_http_log.addFilter(_is_safe_to_log)


async def _refuse_websocket(request: web.Request) -> web.Response:
    """Codex CLI tries a WebSocket first. It falls back to HTTP at once only after a 426."""
    raise ApiError(426, "unknown_url", "There are no WebSockets here. POST the request instead.")


@final
class Gateway:
    """Serves chat completions, Responses and Messages, and answers each request with a vote.

    ``async with`` starts listening, on asyncio. Leaving the block stops listening and gives the
    requests in progress `drain` seconds; any that are left, or all if that wait is cancelled, get
    a 503. A client that leaves closes all its upstream streams, and one that reads nothing for 60
    seconds is disconnected.

    Args:
        model: Such as ``llm.chat``. Or a `ServedModel` for each name that a request's `model`
            may choose.
        name: A single model's name in responses; it serves requests for any name. With several,
            the one that serves a name that is not listed, which otherwise gets a 404.
        host: The address to listen on. Any but loopback needs a key.
        port: 0 takes a free one.
        api_key: What clients must send. By default ``ASYNCSTOP_API_KEY``, if that is set.
        max_body: The most bytes in a request. A larger one gets a 413.
        max_memory: The most bytes for all requests' bodies; by default 512 MiB, or 32 times
            `max_body` if more. A body is charged three times its decoded size, and gets a 429 if
            that is over half of the free memory. A stalled upload is ended if a quicker one needs
            its share. A further sixteenth holds recent Responses items, unless ``store`` is false.
        heartbeat: The most seconds that a waiting client's connection is silent.
        drain: The seconds that requests get to finish at shutdown.
        **settings: For a single model, the other fields of `ServedModel`, such as `policy`.

    Attributes:
        url: The base URL for OpenAI's clients, once it is listening. Anthropic's take it without
            its ``/v1``.

    Raises:
        ValueError: An argument is out of range, or `host` needs a key.
        OSError: On entry, the address cannot be listened on.
    """

    def __init__(
        self,
        model: Model | Mapping[str, ServedModel],
        *,
        name: str | None = None,
        host: str = "127.0.0.1",
        port: int = 0,
        api_key: str | None = None,
        max_body: int = 16 * 2**20,
        max_memory: int | None = None,
        heartbeat: float = 20.0,
        drain: float = 25.0,
        **settings: Any,
    ) -> None:
        _checks.whole("port", port, 0, 65535)
        _checks.whole("max_body", max_body)
        max_memory = max(2**29, 32 * max_body) if max_memory is None else max_memory
        _checks.whole("max_memory", max_memory, 2**20)
        _checks.within("heartbeat", heartbeat, "(0, inf]")
        _checks.within("drain", drain, "[0, inf]")
        if not isinstance(model, Mapping):
            if not name:
                raise TypeError("a single model needs a name")
            model = {name: ServedModel(model, **settings)}
        elif settings:
            raise ValueError(f"with several models, give {min(settings)} to each ServedModel")
        self._models = Models(model, name)
        self._access = Access(host, os.environ.get(KEY_VARIABLE) if api_key is None else api_key)
        self._host, self._port, self._max_body = host, port, max_body
        self._heartbeat, self._drain = heartbeat, drain
        self._created = int(time.time())
        self._memory = Memory(max_memory)
        self._items = RecentItems(max_memory // 16)
        self._in_progress: set[anyio.CancelScope] = set()
        self._request_ended = asyncio.Event()
        self._draining = False
        self._metrics = Metrics(self._models.upstreams, self._memory)
        self.url = ""

    async def __aenter__(self) -> Self:
        app = web.Application(middlewares=[self._serve], client_max_size=self._max_body)
        responses = RESPONSES._replace(encoder=partial(ResponsesEncoder, keep=self._items.keep))
        for api in (CHAT, responses, MESSAGES):
            converse = partial(self._converse, api)
            app.router.add_post(f"/v1/{api.path}", partial(self._post, converse))
        app.router.add_get("/v1/responses", _refuse_websocket)
        app.router.add_post("/v1/embeddings", partial(self._post, self._embed))
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_get("/v1/models/{model:.+}", self._show_model)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics.serve)
        self._runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            logger=_http_log,
            shutdown_timeout=2,
            read_bufsize=2**14,  # What waits in a connection's buffer is not in `max_memory`.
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
            self._request_ended.clear()
            await self._request_ended.wait()

    @web.middleware
    async def _serve(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Surrounds every request, those for unknown paths included."""
        is_anthropic = "/messages" in request.path or "Anthropic-Version" in request.headers
        api = MESSAGES if is_anthropic else CHAT
        writer = request[_WRITER] = ResponseWriter(request, api, self._heartbeat)
        status = CLIENT_LEFT
        try:
            self._access.check(request)
            if self._draining:
                raise shutting_down()
            response = await handler(request)
            status = CLIENT_LEFT if writer.client_left else response.status
            return response
        except Exception as error:
            if writer.client_left:
                return web.Response(status=status)
            told = api_error(error, request)
            status = told.status
            return await writer.fail(told)
        finally:
            self._metrics.count_request(request, status)
            del request[_WRITER]  # Or the two would wait for the garbage collector.

    async def _post(self, answer: _Answer, request: web.Request) -> web.StreamResponse:
        """Read a request's body and `answer` it, unless a shutdown ends it first."""
        check_room(self._models.upstreams)  # So that a refused request's body is never read.
        with anyio.CancelScope() as scope, self._memory.claim() as claim:
            self._in_progress.add(scope)
            try:
                # The body gets no name here, so that `answer` can free it.
                reading = read_json(request, self._memory, claim, self._items)
                return await answer(await reading, request[_WRITER])
            finally:
                self._in_progress.remove(scope)
                self._request_ended.set()
        raise shutting_down()

    async def _converse(
        self, api: ServedApi, body: Json, writer: ResponseWriter
    ) -> web.StreamResponse:
        chat = read_chat(api.to_chat(body))
        upstream = self._models.find(chat.model)
        writer.encoder = encoder = api.encoder(body | {"stream": chat.stream}, upstream.name)
        del body  # A translated prompt may be a copy.
        with upstream.admit():
            return await Replier(upstream, writer, self._metrics).answer(chat, encoder)

    async def _embed(self, body: Json, writer: ResponseWriter) -> web.StreamResponse:
        upstream, source = plan_embeddings(body, self._models)
        with upstream.admit():
            return await Replier(upstream, writer, self._metrics).forward(source)

    async def _list_models(self, request: web.Request) -> web.Response:
        cards = [self._card(upstream.name) for upstream in self._models.upstreams]
        page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
        return web.json_response({"object": "list", "data": cards} | page)

    async def _show_model(self, request: web.Request) -> web.Response:
        return web.json_response(self._card(self._models.find(request.match_info["model"]).name))

    def _card(self, name: str) -> Json:
        """A model, with the fields of OpenAI's API and then those of Anthropic's."""
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "asyncstop"}
        created = datetime.fromtimestamp(self._created, UTC).isoformat()
        more = {"type": "model", "display_name": name, "created_at": created, "lifecycle": "active"}
        return card | more

    async def _health(self, request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})
