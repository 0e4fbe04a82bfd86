"""`Cache`: whole traces in SQLite, so that none is paid for twice."""

import hashlib
import json
import sqlite3
import threading
import zlib
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, Self, final

import anyio.to_thread
import msgspec

from asyncstop._confidence import token_confidence
from asyncstop.backends._flow.retry import close
from asyncstop.errors import SetupError
from asyncstop.sources import (
    FAULTS,
    Chunk,
    DescribedSource,
    Model,
    Source,
    TraceRequest,
    describe,
    wrap_each,
)

VERSION = 1
_BLOCK = 256
"""Chunks are packed this many at a time, so a long trace never holds up the event loop."""

_SCHEMA = "CREATE TABLE IF NOT EXISTS traces (key BLOB, k INTEGER, chunks BLOB, UNIQUE (key, k))"
_GET = "SELECT chunks FROM traces WHERE key = ? AND ? IN (k, 0) ORDER BY rowid LIMIT 1"
_PUT = "INSERT OR IGNORE INTO traces VALUES (?, ?, ?)"


class Shelf(Protocol):
    """Where packed traces are kept. `k` is the number of logprobs behind their confidences."""

    async def get(self, key: bytes, k: int) -> bytes | None:
        """The trace with this `k`; for 0, the first that was stored with any."""

    async def put(self, key: bytes, k: int, packed: bytes) -> None:
        """Keep a trace, unless there is one already."""


@final
class Cache:
    """Serves a trace again when the endpoint, model, messages, settings and seed are the same.

    Only a trace that ran to its end is kept; one that was cancelled, dropped or broken is not.
    Traces come back chunk for chunk, marked `cached`, with each token's confidence in place of its
    top logprobs, so votes and drops are those of the live stream. Give `Controller` a `seed`, or
    no two runs will ask for the same trace. Processes on one machine may share a file.

    Args:
        path: The SQLite file, which is made if it is missing. Close it with ``with`` or `close`.

    Raises:
        SetupError: The file is not a cache of this version, or later cannot be read or written.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        self._path = Path(path)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._writing = threading.Lock()
        connect = partial(
            sqlite3.connect, timeout=60, isolation_level=None, check_same_thread=False
        )
        with self._explained():
            # In WAL mode a reader never waits, so it needs no thread. A writer may wait for a disk.
            self._reader, self._writer = connect(self._path), connect(self._path)
            try:
                self._prepare()
            except BaseException:
                self.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the file."""
        with self._writing:
            self._reader.close()
            self._writer.close()

    def wrap(self, model: Model) -> Model:
        """`model` behind this cache. A trace from the cache passes by the model's limits.

        The new model raises ValueError for a source that has no `SourceInfo.identity`.
        """
        return cached(model, self)

    async def get(self, key: bytes, k: int) -> bytes | None:
        """See `Shelf`."""
        with self._explained():
            rows = self._reader.execute(_GET, (key, k)).fetchall()
        return rows[0][0] if rows else None

    async def put(self, key: bytes, k: int, packed: bytes) -> None:
        """See `Shelf`."""
        await anyio.to_thread.run_sync(self._write, key, k, packed)

    def _write(self, *row: object) -> None:
        with self._writing, self._explained():
            self._writer.execute(_PUT, row)

    def _prepare(self) -> None:
        execute = self._writer.execute
        [(version, tables)] = execute(
            "SELECT user_version, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version"
        )
        if version != VERSION and (version or tables):
            raise SetupError(f"{self._path} is not an asyncstop cache of version {VERSION}")
        execute("PRAGMA journal_mode = WAL").fetchall()
        execute("PRAGMA synchronous = NORMAL")
        execute(f"PRAGMA user_version = {VERSION}")
        execute(_SCHEMA)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise SetupError(f"cannot use the cache {self._path}: {error}") from None


def cached(model: Model, shelf: Shelf) -> Model:
    """`model`, with its traces kept on `shelf`."""

    def wrap(source: Source) -> Source:
        info = describe(source)
        if info.identity is None:
            raise ValueError(
                "a cache cannot tell what shapes this source's replies: return a DescribedSource "
                "whose SourceInfo has an identity, or use no cache"
            )
        # Not sorted: the order of a JSON schema's properties is the order of the reply's.
        digest = hashlib.sha256(json.dumps(_top_sorted(info.identity)).encode()).digest()
        return DescribedSource(partial(_trace, source, shelf, digest), info)

    return lambda *args, **settings: wrap_each(model(*args, **settings), wrap)


def _top_sorted(value: Any, depth: int = 2) -> Any:
    """`value` with its settings in one order, however they were given."""
    if depth and hasattr(value, "items"):
        return {name: _top_sorted(item, depth - 1) for name, item in sorted(value.items())}
    return value


def with_confidences(chunk: Chunk | str, k: int) -> Chunk:
    """`chunk`, with the confidences that its top `k` logprobs give."""
    if isinstance(chunk, str):
        return Chunk(chunk)
    if not (k and chunk.top_logprobs) or chunk.confidences is not None:
        return chunk
    found = [c for row in chunk.top_logprobs if (c := token_confidence(row, k)) is not None]
    return msgspec.structs.replace(chunk, confidences=found)


class _Kept(msgspec.Struct, array_like=True):
    """The fields of a `Chunk` that are stored."""

    text: str
    reasoning: str
    tokens: int
    confidences: Any
    logprobs: Any
    prompt_tokens: int | None
    output_tokens: int | None
    finish_reason: str | None
    payload: Any


async def _trace(
    source: Source, shelf: Shelf, digest: bytes, request: TraceRequest
) -> AsyncGenerator[Chunk]:
    key, k = digest + str(request.seed).encode(), request.top_logprobs
    request.queued = True  # A shelf may be remote, and nothing has been sent meanwhile.
    packed = await shelf.get(key, k)
    request.queued = False
    if packed is not None:
        for block in msgspec.msgpack.decode(packed):
            for kept in msgspec.msgpack.decode(zlib.decompress(block), type=list[_Kept]):
                yield Chunk(**msgspec.structs.asdict(kept), cached=True)
        return
    packer = _Packer()
    stream = source(request)
    try:
        async for piece in stream:
            chunk = with_confidences(piece, k)
            packer.add(chunk)
            yield chunk
    finally:
        await close(stream)
    if (packed := packer.finish()) is not None:
        # Filed under 0 if the server sent no logprobs, so that it is asked again once it can.
        await shelf.put(key, k if packer.scored else 0, packed)


class _Packer:
    """Compresses a trace as it arrives, and gives up on one that would not come back the same."""

    def __init__(self) -> None:
        self.scored = False
        self._sound = True
        self._chunks: list[_Kept] = []
        self._blocks: list[bytes] = []

    def add(self, chunk: Chunk) -> None:
        self.scored = self.scored or bool(chunk.confidences)
        if chunk.finish_reason in FAULTS or not (chunk.payload is None or _plain(chunk.payload)):
            self._sound = False
        self._chunks.append(
            _Kept(
                chunk.text,
                chunk.reasoning,
                chunk.count(),
                None if chunk.confidences is None else list(chunk.confidences),
                None if chunk.logprobs is None else list(chunk.logprobs),
                chunk.prompt_tokens,
                chunk.output_tokens,
                chunk.finish_reason,
                chunk.payload,
            )
        )
        if len(self._chunks) == _BLOCK:
            self._pack()

    def finish(self) -> bytes | None:
        self._pack()
        return msgspec.msgpack.encode(self._blocks) if self._sound else None

    def _pack(self) -> None:
        try:
            self._blocks.append(zlib.compress(msgspec.msgpack.encode(self._chunks), 1))
        except (TypeError, ValueError, OverflowError):
            self._sound = False
        self._chunks.clear()


def _plain(payload: Any) -> bool:
    try:
        return bool(msgspec.msgpack.decode(msgspec.msgpack.encode(payload)) == payload)
    except (TypeError, ValueError, OverflowError):
        return False
