"""`Cache`: complete traces in SQLite, so that none is paid for twice.

A run that stops early finishes only its fast traces. If another run reused those and sampled the
rest afresh, it would have too many fast ones, unless the server gives the same reply for the same
seed, which few promise. So such traces are stored under a key that includes the run's stopping
rules, and served only to runs with the same rules, which then stop where the first run did.
"""

import hashlib
import json
import sqlite3
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, Self, final

import anyio.lowlevel
import anyio.to_thread
import msgspec

from asyncstop._async import Signal, close
from asyncstop._engine.loops import LoopFinder
from asyncstop.errors import SetupError
from asyncstop.rules.confidence import with_confidences
from asyncstop.sources import (
    Chunk,
    DescribedSource,
    Finish,
    Model,
    Source,
    TraceRequest,
    describe,
    wrap_each,
)

VERSION = 1
_BLOCK = 256
"""Chunks are packed this many at a time, so a long trace never holds up the event loop."""

_LOOPED = b"/loop"
"""The key suffix of a trace that was closed for looping. Only runs that end loops read it."""

_LOCK_TIMEOUT = 60

_HIT_WAIT = 0.005
"""Seconds for which a request is delayed, in case the cached traces are enough to end its run."""

_SCHEMA = "CREATE TABLE IF NOT EXISTS traces (key BLOB, k INTEGER, chunks BLOB, UNIQUE (key, k))"
_GET = "SELECT chunks FROM traces WHERE key = ? AND ? IN (k, 0) ORDER BY rowid LIMIT 1"
_PUT = "INSERT OR IGNORE INTO traces VALUES (?, ?, ?)"


class TraceStore(Protocol):
    """Storage for packed traces. `k` is the number of top logprobs behind their confidences."""

    async def get(self, key: bytes, k: int) -> bytes | None:
        """The trace stored under `key` and `k`. If `k` is 0, the first stored with any `k`."""

    async def put(self, key: bytes, k: int, packed: bytes) -> None:
        """Keep a trace, unless there is one already."""


@final
class Cache:
    """Serves a trace again when the endpoint, model, messages, settings and seed are the same.

    Only a trace that ran to its end, or into a loop, is stored; a cancelled or broken one is not.
    Traces from a vote that reads all its traces can serve any run. Traces from a vote that may stop
    early serve only runs under the same rules, as they are biased towards fast replies.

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
            sqlite3.connect, timeout=_LOCK_TIMEOUT, isolation_level=None, check_same_thread=False
        )
        with self._as_setup_error():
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
        """`model` behind this cache. A cached trace does not count against the model's limits.

        The new model raises ValueError for a source that has no `SourceInfo.identity`.
        """
        return cached(model, self)

    async def get(self, key: bytes, k: int) -> bytes | None:
        """The packed trace under `key`, if there is one."""
        with self._as_setup_error():
            rows = self._reader.execute(_GET, (key, k)).fetchall()
        return rows[0][0] if rows else None

    async def put(self, key: bytes, k: int, packed: bytes) -> None:
        """Keep a packed trace, unless there is one already."""
        await anyio.to_thread.run_sync(self._write, key, k, packed)

    def _write(self, *row: object) -> None:
        with self._writing, self._as_setup_error():
            self._writer.execute(_PUT, row)

    def _prepare(self) -> None:
        execute = self._writer.execute
        [(version, tables)] = execute(
            "SELECT user_version, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version"
        )
        if version != VERSION and (version or tables):
            raise SetupError(f"{self._path} is not an asyncstop cache of version {VERSION}")
        self._use_wal()
        execute("PRAGMA synchronous = NORMAL")
        execute(f"PRAGMA user_version = {VERSION}")
        execute(_SCHEMA)

    def _use_wal(self) -> None:
        """Switch to WAL, retrying while another process has the lock: SQLite does not wait here."""
        give_up_at = time.monotonic() + _LOCK_TIMEOUT
        while True:
            try:
                self._writer.execute("PRAGMA journal_mode = WAL").fetchall()
                return
            except sqlite3.OperationalError as error:
                is_locked = error.sqlite_errorname.startswith("SQLITE_BUSY")
                if not is_locked or time.monotonic() > give_up_at:
                    raise
                time.sleep(0.01)

    @contextmanager
    def _as_setup_error(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise SetupError(f"cannot use the cache {self._path}: {error}") from None


def cached(model: Model, store: TraceStore) -> Model:
    """`model`, with its traces cached in `store`."""

    def wrap(source: Source) -> Source:
        info = describe(source)
        if info.identity is None:
            raise ValueError(
                "a cache needs to know what determines this source's replies: return a "
                "DescribedSource whose SourceInfo has an identity, or use no cache"
            )
        # Schemas are not sorted: the order of their properties determines the order in the reply.
        digest = hashlib.sha256(json.dumps(_top_sorted(info.identity)).encode()).digest()
        return DescribedSource(partial(_trace, source, store, digest, _Hits()), info)

    return lambda *args, **settings: wrap_each(model(*args, **settings), wrap)


def _top_sorted(value: Any, depth: int = 2) -> Any:
    """`value` with the keys of its top `depth` levels sorted."""
    if depth and hasattr(value, "items"):
        return {name: _top_sorted(item, depth - 1) for name, item in sorted(value.items())}
    return value


class _StoredChunk(msgspec.Struct, array_like=True):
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
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    top_logprobs: Any = None


class _Hits(threading.local):
    """Counts one source's traces that are being looked up or served from the store."""

    def __init__(self) -> None:
        self.served = self._open = 0
        self._none_open = Signal()

    @contextmanager
    def look_up(self) -> Iterator[None]:
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1
            if not self._open:
                self._none_open.notify()

    async def wait_until_read(self) -> None:
        """Wait until the cached traces have ended, and the run has had time to react to them."""
        await anyio.lowlevel.checkpoint()
        served = 0
        while self._open or served < self.served:
            if self._open:
                await self._none_open.wait()
            else:
                served = self.served
                await anyio.sleep(_HIT_WAIT)


async def _trace(
    source: Source, store: TraceStore, digest: bytes, hits: _Hits, request: TraceRequest
) -> AsyncGenerator[Chunk]:
    k = request.top_logprobs
    keys = [_keys(digest, request, choice) for choice in range(request.n)]
    request.mark_queued()  # The look-up may be slow, and costs nothing.
    with hits.look_up():
        found = [await _find(store, own, k) for own in keys]
        if any(found):
            request.mark_sent()
            hits.served += 1
            for choice, packed in enumerate(found):
                for stored in _unpack(packed) if packed else ():
                    yield Chunk(**msgspec.structs.asdict(stored), cached=True, choice=choice)
            return  # The run asks again for any others that it needs.
    if request.stopped_by:
        # The earlier run may have ended without this trace, so this run may not need it either.
        await hits.wait_until_read()
    request.mark_sent()
    packers: defaultdict[int, _Packer] = defaultdict(partial(_Packer, request))
    stream, has_ended = source(request), False
    try:
        async for piece in stream:
            chunk = with_confidences(piece, k)
            packers[chunk.choice].add(chunk)
            yield chunk
        has_ended = True
    finally:
        await close(stream)
        for choice, packer in packers.items():
            # One of several traces may be complete although the request was closed for the others.
            is_complete = has_ended or (request.n > 1 and packer.has_finished)
            if (packed := packer.finish()) is not None and (is_complete or packer.loops):
                key = keys[choice][0] + (b"" if is_complete else _LOOPED)
                with anyio.CancelScope(shield=True):
                    # With no logprobs, store under k=0, so that a run that needs them asks again.
                    await store.put(key, k if packer.scored else 0, packed)


def _keys(digest: bytes, request: TraceRequest, choice: int) -> list[bytes]:
    """The keys under which to look for a trace. A new trace is stored under the first."""
    shared = digest + str((request.seed + choice) % 2**31).encode()
    shared += b"/rows" * request.needs_rows
    rules = (hashlib.sha256(name.encode()).digest()[:8] for name in request.stopped_by.splitlines())
    keys = [*(shared + b"/" + each for each in rules), shared]
    return keys + [key + _LOOPED for key in keys if request.ends_loops]


async def _find(store: TraceStore, keys: list[bytes], k: int) -> bytes | None:
    for key in keys:
        if (packed := await store.get(key, k)) is not None:
            return packed
    return None


def _unpack(packed: bytes) -> Iterator[_StoredChunk]:
    for block in msgspec.msgpack.decode(packed):
        yield from msgspec.msgpack.decode(zlib.decompress(block), type=list[_StoredChunk])


class _Packer:
    """Compresses a trace as it arrives. One that failed or would not round-trip is not stored."""

    def __init__(self, request: TraceRequest) -> None:
        self.scored = self.has_finished = self.loops = False
        self._request = request
        self._loop_finders = {"reasoning": LoopFinder(), "text": LoopFinder()}
        self._is_storable = True
        self._chunks: list[_StoredChunk] = []
        self._blocks: list[bytes] = []

    def add(self, chunk: Chunk) -> None:
        self.scored = self.scored or bool(chunk.confidences)
        self.has_finished = self.has_finished or bool(chunk.finish_reason)
        if Finish.of(chunk.finish_reason).is_failure or not (
            chunk.payload is None or _round_trips(chunk.payload)
        ):
            self._is_storable = False
        self._chunks.append(
            _StoredChunk(
                chunk.text,
                chunk.reasoning,
                chunk.count(),
                None if chunk.confidences is None else list(chunk.confidences),
                None if chunk.logprobs is None else list(chunk.logprobs),
                chunk.prompt_tokens,
                chunk.output_tokens,
                chunk.finish_reason,
                chunk.payload,
                chunk.cache_read_tokens,
                chunk.cache_write_tokens,
                chunk.top_logprobs if self._request.needs_rows else None,
            )
        )
        if len(self._chunks) == _BLOCK:
            self._pack()

    def finish(self) -> bytes | None:
        self._pack()
        return msgspec.msgpack.encode(self._blocks) if self._is_storable else None

    def _pack(self) -> None:
        for part, finder in self._loop_finders.items():
            if self._request.ends_loops and not self.loops:
                self.loops = finder.feed(
                    "".join(getattr(stored, part) or "" for stored in self._chunks)
                )
        try:
            self._blocks.append(zlib.compress(msgspec.msgpack.encode(self._chunks), 1))
        except (TypeError, ValueError, OverflowError):
            self._is_storable = False
        self._chunks.clear()


def _round_trips(payload: Any) -> bool:
    try:
        return bool(msgspec.msgpack.decode(msgspec.msgpack.encode(payload)) == payload)
    except (TypeError, ValueError, OverflowError):
        return False
