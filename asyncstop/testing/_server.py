"""A model server on loopback, for testing from the server's side."""

import asyncio
import inspect
import json
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext, suppress
from dataclasses import replace
from typing import Any, Literal, Self, final

import msgspec
from aiohttp import web

from asyncstop import _checks
from asyncstop._async import close
from asyncstop._wire.chat_server import CHAT, COMPLETIONS, DONE, ChatEncoder
from asyncstop._wire.messages_server import MESSAGES
from asyncstop._wire.responses_server import RESPONSES
from asyncstop._wire.serving import ApiError, Counts, ServedApi
from asyncstop.backends.mock import PromptCache
from asyncstop.errors import AsyncstopError
from asyncstop.sources import Chunk, Model, TraceRequest, estimate_tokens
from asyncstop.testing._scripts import Received, Reply, chunks_for

_APIS = {api.path: api for api in (CHAT, COMPLETIONS, RESPONSES, MESSAGES)}
_NOT_SETTINGS = {"model", "messages", "seed", "n", "include"}
_NOT_SETTINGS |= {"stream", "stream_options", "logprobs", "top_logprobs"}

Responder = Callable[[Received], Reply | str | Awaitable[Reply | str]]


@final
class LoopbackServer:
    """Serves chat completions, completions, Responses, Messages and embeddings on 127.0.0.1.

    Use it in ``async with``, on asyncio. An exception in `reply` is raised when the block ends.

    Args:
        reply: The reply to every request; a list of them, in order of arrival with the last
            repeated; or a function, plain or async, from a `Received` to one.
        model: An asyncstop model to serve instead. It gets each request's seed, and an index
            that counts the requests of the same run.
        slots: How many requests are served at once. The rest wait, without headers.
        api_key: If set, a request without it gets a 401.
        model_name: If set, a request for another model gets a 404.
        max_n: The most choices that a request may ask for with `n`; more is a 400. ``"refuse"``
            gives a 400 for any `n`, even 1, and ``"ignore"`` sends one choice whatever is asked.
            Each choice takes its own `reply`, and the first one's status and headers are used.
        usage_per_choice: Send a usage event after each choice, counting that choice and the whole
            prompt, as llama-server does. By default one event at the end has the totals.
        caches_from: A prompt of at least this many tokens is reported as cached, once a reply to
            it has begun. By default nothing is.

    Attributes:
        url: The base URL, ending in ``/v1``.
        requests: Everything received so far.
        open: How many requests are being served, or are waiting for a slot.
        most_open: The highest that `open` has been.
    """

    def __init__(
        self,
        reply: Reply | str | Sequence[Reply | str] | Responder = "Answer: 42",
        *,
        model: Model | None = None,
        slots: int | None = None,
        api_key: str | None = None,
        model_name: str | None = None,
        max_n: int | Literal["refuse", "ignore"] = "ignore",
        usage_per_choice: bool = False,
        caches_from: int | None = None,
    ) -> None:
        if max_n not in ("refuse", "ignore"):
            _checks.whole("max_n", max_n)
        self._max_n, self._usage_per_choice = max_n, usage_per_choice
        self._cache = PromptCache(caches_from)
        self._later_choices = 0
        self._reply = [reply] if isinstance(reply, Reply | str) else reply
        self._model = model
        self._slots: AbstractAsyncContextManager[Any] = (
            nullcontext() if slots is None else asyncio.Semaphore(slots)
        )
        self._api_key = api_key
        self._model_name = model_name
        self._run_sizes: Counter[str] = Counter()
        self._changed = asyncio.Event()
        self._errors: list[Exception] = []
        self._arrivals = 0
        self.url = ""
        self.requests: list[Received] = []
        self.open = self.most_open = 0

    async def __aenter__(self) -> Self:
        app = web.Application(client_max_size=2**26)
        app.router.add_get("/v1/models", self._models)
        # Azure's client puts the deployment before the API's own path.
        paths = "|".join([*_APIS, "embeddings"])
        app.router.add_post(f"/{{_:v1|openai.*?}}/{{api:{paths}}}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    async def __aexit__(self, *exception: object) -> None:
        assert self._runner.server
        for connection in self._runner.server.connections:
            if connection.transport:
                connection.transport.abort()
        await self._runner.cleanup()
        if self._errors:
            raise self._errors[0]

    @property
    def connections(self) -> int:
        """How many sockets are open, idle ones included."""
        server = self._runner.server
        return sum(each.transport is not None for each in server.connections) if server else 0

    async def until(self, condition: Callable[[], object], *, timeout: float = 10.0) -> None:  # noqa: ASYNC109
        """Wait until `condition()` is true, or raise TimeoutError after `timeout` seconds.

        It is checked whenever a request arrives, is sent a token or ends, and every 10 ms.
        """
        async with asyncio.timeout(timeout):
            while not condition():
                self._changed.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(0.01):
                        await self._changed.wait()

    async def idle(self, *, timeout: float = 10.0) -> None:  # noqa: ASYNC109
        """Wait until no request is open, or raise TimeoutError after `timeout` seconds."""
        await self.until(lambda: not self.open, timeout=timeout)

    async def _models(self, request: web.Request) -> web.Response:
        model = {"id": self._model_name or "mock", "object": "model", "created": 0, "owned_by": ""}
        return web.json_response({"object": "list", "data": [model]})

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        body = msgspec.json.decode(await request.read())
        received = Received(self._arrivals, request.path, body, request.headers)
        self._arrivals += 1
        self.requests.append(received)
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        self._changed.set()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            async with self._slots:
                return await self._serve(request, response, received)
        except asyncio.CancelledError:
            received.abandoned = True
            raise
        except ConnectionError:
            received.abandoned = True
            return response
        except Exception as error:
            if not isinstance(error, AsyncstopError | ApiError):
                self._errors.append(error)
            if response.prepared:
                return _hang_up(request, response)
            return _error(Reply(str(error), status=getattr(error, "status", None) or 500))
        finally:
            received.open = False
            self.open -= 1
            self._changed.set()

    def _refusal(self, received: Received) -> Reply | None:
        keys = [f"Bearer {received.headers.get(name)}" for name in ("api-key", "x-api-key")]
        keys.append(received.headers.get("Authorization", ""))
        if self._api_key and f"Bearer {self._api_key}" not in keys:
            return Reply("Incorrect API key provided", status=401)
        if self._model_name not in (None, name := received.body.get("model")):
            return Reply(f"The model {name!r} does not exist", status=404)
        if self._max_n == "refuse" and "n" in received.body:
            return Reply("Unsupported parameter: 'n' is not supported with this model.", status=400)
        if isinstance(self._max_n, int) and received.body.get("n", 1) > self._max_n:
            return Reply(f"'n' must be at most {self._max_n}", status=400)
        return None

    def _choices(self, received: Received) -> list[Received]:
        """One `Received` for each choice: `received`, then copies with consecutive seeds."""
        n = received.body.get("n", 1) if isinstance(self._max_n, int) else 1
        seed = received.body.get("seed", received.index)
        bodies = [received.body | {"seed": seed + choice} for choice in range(1, n)]
        return [received, *(replace(received, body=b, choice=i) for i, b in enumerate(bodies, 1))]

    async def _choose(self, received: Received, position: int) -> Reply:
        if callable(self._reply):
            chosen = self._reply(received)
            reply = await chosen if inspect.isawaitable(chosen) else chosen
        else:
            reply = self._reply[min(position, len(self._reply) - 1)]
        return Reply(reply) if isinstance(reply, str) else reply

    async def _serve(
        self, request: web.Request, response: web.StreamResponse, received: Received
    ) -> web.StreamResponse:
        if refusal := self._refusal(received):
            self._later_choices -= 1
            return _error(refusal)
        choices, position = self._choices(received), received.index + self._later_choices
        self._later_choices += len(choices) - 1
        replies = [await self._choose(each, position + each.choice) for each in choices]
        first = replies[0]
        if first.status != 200:
            return _error(first)
        if first.fault == "disconnect":
            return _hang_up(request, response)
        if first.fault == "silence":
            await asyncio.Event().wait()
        response.headers.update(first.headers)
        if (path := request.match_info["api"]) == "embeddings":
            return _embeddings(received)
        return await self._play(_APIS[path], request, response, choices, replies)

    async def _play(
        self,
        api: ServedApi,
        request: web.Request,
        response: web.StreamResponse,
        choices: list[Received],
        replies: list[Reply],
    ) -> web.StreamResponse:
        """Send each choice's reply, all at once."""
        received, first = choices[0], replies[0]
        streamed = received.body.get("stream") or first.raw is not None
        encoder = api.encoder(received.body, received.body.get("model", "mock"))
        prompt = estimate_tokens(len(json.dumps(received.messages)))
        counts = Counts(prompt, cache_read=self._cache.read(received.messages) or 0)
        outputs: Counter[int] = Counter()
        each_usage = self._usage_per_choice and isinstance(encoder, ChatEncoder) and encoder.usage

        async def send(data: bytes) -> None:
            if streamed:
                await response.prepare(request)
                await response.write(data)

        async def play(asked: Received, reply: Reply) -> None:
            nonlocal counts
            choice = asked.choice
            if reply.raw is None:
                chunks = self._sample(api, asked) if self._model else chunks_for(reply, asked)
                async with aclosing(chunks):
                    async for chunk in chunks:
                        if not outputs:
                            self._cache.write(received.messages)
                        chunk = msgspec.structs.replace(chunk, choice=choice) if choice else chunk
                        outputs[choice] = chunk.output_tokens or outputs[choice] + chunk.count()
                        if chunk.prompt_tokens:
                            read = chunk.cache_read_tokens or counts.cache_read
                            counts = Counts(
                                chunk.prompt_tokens, 0, read, chunk.cache_write_tokens or 0
                            )
                        await send(encoder.add(chunk))
                        received.tokens += chunk.count()
                        self._changed.set()
                await send(encoder.add(Chunk(choice=choice)))  # An empty reply still opens.
            for piece in reply.raw or ():
                await asyncio.sleep(reply.delay)
                await send(piece)
            if reply.hold:
                await (asyncio.Event() if reply.hold is True else reply.hold).wait()
            if not reply.fault and reply.raw is None:
                own = counts._replace(output=outputs[choice])
                await send(encoder.end(choice) + (each_usage(own) if each_usage else b""))

        try:
            async with asyncio.TaskGroup() as group:
                for asked, reply in zip(choices, replies, strict=True):
                    group.create_task(play(asked, reply))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        counts = counts._replace(output=outputs.total())
        fault = next((reply.fault for reply in replies if reply.fault), None)
        if fault == "error" and streamed:
            ending = DONE if isinstance(encoder, ChatEncoder) else b""
            await send(encoder.fail(ApiError(500, None, "The engine died")) + ending)
        elif fault and (fault != "unfinished" or not streamed):
            return _hang_up(request, response)
        elif not streamed:
            body = encoder.finish(counts, {})
            return web.json_response(body=body, headers=first.headers)
        elif not fault and first.raw is None:
            await send(DONE if each_usage else encoder.finish(counts, {}))
        await send(b"")
        await response.write_eof()
        return response

    async def _sample(self, api: ServedApi, received: Received) -> AsyncGenerator[Chunk]:
        assert self._model
        run_id = received.headers.get("X-Session-ID", "")
        index = self._run_sizes[run_id]
        self._run_sizes[run_id] += 1
        seed = received.body.get("seed", received.index)
        chat = api.to_chat(received.body)
        settings = {name: value for name, value in chat.items() if name not in _NOT_SETTINGS}
        source = self._model(chat["messages"], **settings)
        stream = source(TraceRequest(index, seed, received.top_logprobs, run_id))
        try:
            async for chunk in stream:
                yield Chunk(chunk) if isinstance(chunk, str) else chunk
        finally:
            await close(stream)


def _embeddings(received: Received) -> web.Response:
    """One vector for each input: its position and its length."""
    inputs = received.body["input"]
    inputs = [inputs] if isinstance(inputs, str) else inputs
    data = [
        {"object": "embedding", "index": position, "embedding": [float(position), float(len(each))]}
        for position, each in enumerate(inputs)
    ]
    usage = dict.fromkeys(["prompt_tokens", "total_tokens"], estimate_tokens(sum(map(len, inputs))))
    model = received.body.get("model")
    return web.json_response({"object": "list", "data": data, "model": model, "usage": usage})


def _error(reply: Reply) -> web.Response:
    error = {"message": "".join(reply.text) or "Scripted error", "type": "error", "code": None}
    body = b"".join(reply.raw or [msgspec.json.encode({"error": error})])
    return web.json_response(body=body, status=reply.status, headers=reply.headers)


def _hang_up(request: web.Request, response: web.StreamResponse) -> web.StreamResponse:
    if request.transport:
        request.transport.close()
    return response
