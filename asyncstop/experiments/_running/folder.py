"""Writing a run folder, so that whatever stops the run, the same command can carry on."""

import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from asyncstop.errors import SetupError
from asyncstop.experiments._running import store as _store
from asyncstop.experiments._running.manifest import differences
from asyncstop.experiments._running.store import (
    CONFIG,
    FAILURES,
    MANIFEST,
    POOL,
    RECORDS,
    Key,
    Manifest,
)
from asyncstop.experiments._running.worker import Answered, Brief


class Folder:
    """A run folder that this process alone may write to.

    Attributes:
        failed: What has failed in an earlier attempt.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._fault: SetupError | None = None
        self.failed: set[Key] = set()

    def recover(self, recorded: str | None) -> Iterator[Brief]:
        """Give what has finished, and then cut off whatever a crash left half written."""
        pooled = 0
        for name in (RECORDS, FAILURES):
            size = 0
            for record, size in _store.scan(self._path / name):  # noqa: B007 (the last is used)
                if name == FAILURES:
                    self.failed.add(record.key)
                else:
                    pooled += record.condition == recorded
                    yield Brief.of(record)
            _cut(self._path / name, size)
        if (pool := self._path / POOL).exists():
            with pool.open("rb") as lines:
                size = sum(len(line) for line in islice(lines, pooled) if line.endswith(b"\n"))
            _cut(pool, size)

    def add(self, answered: Answered) -> None:
        """Store a record.

        Raises:
            SetupError: The disk is full or faulty. Nothing is then added after the torn line.
        """
        if self._fault is not None:
            raise self._fault
        name = FAILURES if answered.brief.outcome == "failed" else RECORDS
        try:
            # The pool's line goes first: `recover` can drop a spare one, but not make one up.
            for path, line in ((POOL, answered.pool_line), (name, answered.line)):
                if line:
                    with (self._path / path).open("ab") as file:
                        file.write(line)
        except OSError as error:
            self._fault = SetupError(
                f"cannot write to {self._path}: {error.strerror}. Once that is put right, the same "
                "command resumes the run"
            )
            raise self._fault from None


@contextmanager
def open_folder(path: Path, resolved: Mapping[str, Any], manifest: Manifest) -> Iterator[Folder]:
    """Lock the folder at `path`, and begin this run there or check that it is the one there.

    Raises:
        SetupError: Another process has it.
        ValueError: It holds another run's records, or somebody else's files.
    """
    path.mkdir(parents=True, exist_ok=True)
    with _locked(path):
        if not _continues(path, resolved, manifest):
            # In this order, a crash at any point leaves a folder that can be begun again.
            for name in (FAILURES, CONFIG):
                (path / name).unlink(missing_ok=True)
            _replace(path / MANIFEST, manifest)
            _replace(path / CONFIG, resolved)
        (path / RECORDS).touch()
        yield Folder(path)


def _continues(path: Path, resolved: Mapping[str, Any], manifest: Manifest) -> bool:
    """Whether this run is the one in the folder. If not, the folder has nothing to lose."""
    if not (path / MANIFEST).exists():
        if taken := [name for name in (CONFIG, RECORDS, FAILURES, POOL) if (path / name).exists()]:
            raise ValueError(f"{path} has a {taken[0]} but is not a run folder: choose another")
        return False
    old = _store.read_manifest(path)
    # Until a question has finished, a mistyped URL or model can still be put right.
    begun = (path / RECORDS).exists() and (path / RECORDS).stat().st_size > 0
    if not (begun or (path / CONFIG).exists()):
        return False
    found = differences(_store.read_config(path), old, resolved, manifest)
    if found and begun:
        raise ValueError(
            f"{path} holds a different run: {'; '.join(found)}. "
            "Restore that to resume it, or choose another folder"
        )
    return not found


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    # SQLite's lock works on every system, and ends with its process, however that dies.
    try:
        with closing(sqlite3.connect(path / ".lock", timeout=0, isolation_level=None)) as lock:
            lock.execute("PRAGMA journal_mode = OFF").fetchall()
            lock.execute("BEGIN EXCLUSIVE")
            yield
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise SetupError(f"{path} is in use by another run") from None
        raise SetupError(f"cannot lock {path}: {error}") from None


def _replace(path: Path, content: Any) -> None:
    draft = path.with_suffix(".draft")
    with draft.open("wb") as file:
        file.write(msgspec.json.format(msgspec.json.encode(content)) + b"\n")
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def _cut(path: Path, size: int) -> None:
    if path.exists() and path.stat().st_size > size:
        os.truncate(path, size)
