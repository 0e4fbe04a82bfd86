"""What the embedded backend knows of one trace: its settings, its text and its way home."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import anyio
import anyio.lowlevel

from asyncstop._checks import whole, within
from asyncstop.errors import AsyncstopError
from asyncstop.sources import Chunk, TraceRequest

T = TypeVar("T")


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


@dataclass(slots=True, eq=False)
class Prompt:
    """What the traces of one source share. The model's thread fills in `ids` on first use."""

    messages: list[dict[str, Any]]
    settings: Settings
    ids: tuple[int, ...] = ()


class Mailbox(Generic[T]):
    """Carries items from any thread to the task that made it, on asyncio or trio.

    anyio's own ways in from a thread wait for the loop, so one stalled loop would stall the batch.
    """

    def __init__(self) -> None:
        loop: Any = anyio.lowlevel.current_token().native_token
        self._call_soon = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
        self._items: deque[T] = deque()
        self._arrived = anyio.Event()
        self.closed = False

    def put(self, item: T) -> None:
        """Hand over `item` without waiting. If the reader's loop has ended, close the mailbox."""
        self._items.append(item)
        try:
            self._call_soon(lambda: self._arrived.set())
        except RuntimeError:
            self.closed = True

    async def get(self) -> T:
        """The next item."""
        await anyio.lowlevel.checkpoint()
        while not self._items:
            self._arrived = anyio.Event()
            await self._arrived.wait()
        return self._items.popleft()


@dataclass(slots=True, eq=False)
class Row:
    """One trace. Either side ends it by closing the mailbox."""

    prompt: Prompt
    request: TraceRequest
    mailbox: Mailbox[Chunk | AsyncstopError]

    def fail(
        self, kind: Callable[[str], AsyncstopError], message: str, cause: Exception | None
    ) -> None:
        """End the trace with an error, unless it has already ended."""
        if not self.mailbox.closed:
            error = kind(message)
            error.__cause__ = cause
            self.mailbox.put(error)
            self.mailbox.closed = True


class Reply:
    """Turns tokens into text, holding back half a character or what may become a stop string."""

    def __init__(self, decode: Callable[[list[int]], str], stop: Sequence[str]) -> None:
        self._decode = decode
        self._stop = stop
        # A token's text can depend on the one before, so the last piece stays as context.
        self._context: list[int] = []
        self._unread: list[int] = []
        self._held = ""

    def add(self, token: int | None, *, last: bool) -> tuple[str, bool]:
        """The text that `token` releases, and whether a stop string has ended the reply."""
        if token is not None:
            self._unread.append(token)
        piece = self._decode(self._context + self._unread)[len(self._decode(self._context)) :]
        if last:
            piece = piece.rstrip("\N{REPLACEMENT CHARACTER}")
        elif not piece or piece.endswith("\N{REPLACEMENT CHARACTER}"):
            return "", False
        self._context, self._unread = self._unread, []
        text = self._held + piece
        if found := [text.index(stop) for stop in self._stop if stop in text]:
            return text[: min(found)], True
        end = 0
        while end < len(text) and (last or not any(s.startswith(text[end:]) for s in self._stop)):
            end += 1
        self._held = text[end:]
        return text[:end], False
