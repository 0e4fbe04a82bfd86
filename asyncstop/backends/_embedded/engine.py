"""Passes requests from event loops to the model's thread, and their chunks back.

One thread loads the model, and one decodes while there are rows. They belong to no event loop, so
one model serves loops that follow or run beside each other.
"""

import atexit
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import anyio
import anyio.lowlevel

from asyncstop._async import Wakeup
from asyncstop._checks import whole, within
from asyncstop.errors import AsyncstopError, SetupError, TraceError
from asyncstop.sources import Chunk, TraceRequest

if TYPE_CHECKING:
    from asyncstop.backends._embedded.decoder import Decoder


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """How a reply is sampled. `Embedded.chat` describes the fields."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    chat_template_kwargs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        within("temperature", self.temperature, "[0, inf)")
        within("top_p", self.top_p, "(0, 1]")
        whole("top_k", self.top_k, 0)
        if self.max_tokens is not None:
            whole("max_tokens", self.max_tokens)
        stop = list(self.stop) if isinstance(self.stop, list | tuple) else [self.stop]
        if not all(isinstance(text, str) and text for text in stop):
            raise ValueError(f"stop must be one or more non-empty strings, not {self.stop!r}")
        object.__setattr__(self, "stop", stop)
        if not isinstance(self.chat_template_kwargs, Mapping | None):
            raise ValueError(
                f"chat_template_kwargs must be a dict, not {self.chat_template_kwargs!r}"
            )


@dataclass(frozen=True, eq=False)
class Prompt:
    """What the traces of one source share."""

    messages: list[dict[str, Any]]
    settings: Settings


class Row:
    """The request for one trace, and the chunks that the model's thread has sent for it.

    Attributes:
        closed: Set by either side to end the trace.
    """

    def __init__(self, prompt: Prompt, request: TraceRequest) -> None:
        self.prompt, self.request = prompt, request
        self.closed = False
        self._items: deque[Chunk | AsyncstopError] = deque()
        self._wakeup = Wakeup()

    def put(self, item: Chunk | AsyncstopError) -> None:
        """Hand `item` to the reader, without waiting."""
        self._items.append(item)
        try:
            self._wakeup.wake()
        except RuntimeError:  # The reader's loop has ended.
            self.closed = True

    def fail(self, error: AsyncstopError, cause: BaseException | None = None) -> None:
        """End the trace with an error, unless it has already ended."""
        if not self.closed:
            error.__cause__ = cause
            self.put(error)
            self.closed = True

    async def get(self) -> Chunk:
        """Return the next chunk, or raise the error that ended the trace."""
        await anyio.lowlevel.checkpoint()
        while not self._items:
            await self._wakeup.wait()
        if isinstance(item := self._items.popleft(), Chunk):
            return item
        raise item


class Engine:
    """Passes rows to a decoder, which it loads on first use."""

    def __init__(self, load: Callable[[], "Decoder"]) -> None:
        self._load = load
        self._lock = threading.Lock()
        self._loading: _Job | None = None
        self._decoding: _Job | None = None
        self._idle = True
        self._closed = False
        self._arrived: list[Row] = []
        self._given: list[Row] = []

    async def ready(self) -> "Decoder":
        """Wait for the model. A load that failed is tried again by the next call."""
        with self._lock:
            job = self._loading
            if job is None or (job.outcome.done() and job.outcome.exception()):
                job = self._loading = _Job(self._load)
        await job.wait()
        decoder: Decoder = job.outcome.result()
        return decoder

    async def submit(self, row: Row) -> None:
        """Queue `row` for the decoder."""
        row.request.mark_queued()
        decoder = await self.ready()
        with self._lock:
            if self._closed:
                raise SetupError("the embedded model was closed")
            self._arrived.append(row)
            if self._idle:
                self._idle = False
                self._decoding = _Job(lambda: self._decode(decoder))

    async def aclose(self) -> None:
        """Fail the rows that are left, and wait for the step in progress, even if cancelled."""
        self._stop()
        if self._decoding:
            with anyio.CancelScope(shield=True):
                await self._decoding.wait()

    def _stop(self) -> None:
        with self._lock:
            self._closed = True
            for row in self._arrived + self._given:
                row.fail(SetupError("the embedded model was closed"))

    def _decode(self, decoder: "Decoder") -> None:
        with holding_exit(self._stop):
            while True:
                with self._lock:
                    rows, self._arrived = self._arrived, []
                    self._given = [row for row in self._given + rows if not row.closed]
                    if not rows and not decoder.busy:
                        self._idle = True
                        return
                try:
                    decoder.add(rows)
                    decoder.advance()
                except Exception as error:  # Such as a GPU that now fails every call.
                    with self._lock:
                        for row in self._arrived + self._given:
                            row.fail(TraceError(f"the model failed: {error!r}"), error)
                        self._loading, self._idle = None, True  # The next trace loads it again.
                        return


class _Job:
    """A function on a thread of its own, which any loop can wait for."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self.outcome: Future[Any] = Future()
        # A daemon, so that Ctrl-C need not wait for a download.
        self.thread = threading.Thread(target=self._run, args=[work], name="asyncstop", daemon=True)
        self.thread.start()

    def _run(self, work: Callable[[], Any]) -> None:
        try:
            self.outcome.set_result(work())
        except BaseException as error:
            self.outcome.set_exception(error)

    async def wait(self) -> None:
        """Return once the thread has ended. Cancelling this leaves it running."""
        wakeup = Wakeup()

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # The waiter's loop has ended.
                wakeup.wake()

        if not self.outcome.done():
            self.outcome.add_done_callback(wake)
            await wakeup.wait()
        self.thread.join()


@contextmanager
def holding_exit(hurry: Callable[[], None] = lambda: None) -> Iterator[None]:
    """If Python exits during the block, call `hurry` and wait for this thread.

    A daemon thread that is still inside torch when Python ends aborts the process.
    """
    thread = threading.current_thread()

    def wait() -> None:
        hurry()
        thread.join()

    atexit.register(wait)
    try:
        yield
    finally:
        atexit.unregister(wait)
