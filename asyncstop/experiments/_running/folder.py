"""Writing a run folder so that the same command can resume the run after any interruption."""

import os
import sqlite3
from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec.structs import asdict, replace

from asyncstop.errors import SetupError
from asyncstop.experiments._data.questions import Question
from asyncstop.experiments._running import store
from asyncstop.experiments._running.config import ResolvedConfig
from asyncstop.experiments._running.manifest import EarlierRun, description
from asyncstop.experiments._running.store import CONFIG, FAILURES, MANIFEST, POOL, RECORDS
from asyncstop.sources import Model


class RunFolder:
    """A run folder, which ``with`` locks and reads. Nothing is made or changed until `begin`.

    Attributes:
        earlier: The run already in the folder. None if nothing has finished, so that a mistyped URL
            or model can still be corrected.
        finished: Each finished record by its key, without its traces and prompts.
        failed: The keys of the records that failed in an earlier call.

    Raises:
        SetupError: Another process has locked the folder.
        ValueError: The folder is damaged, or holds files that are not a run's.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.earlier: EarlierRun | None = None
        self.finished: dict[store.Key, store.Record] = {}
        self.failed: set[store.Key] = set()
        self._intact_bytes = dict.fromkeys((RECORDS, FAILURES, POOL), 0)
        self._stack = ExitStack()
        self._is_locked = False
        self._write_error: SetupError | None = None

    def __enter__(self) -> Self:
        if self.path.exists():
            try:
                self._lock()
                self._read()
            except BaseException:
                self._stack.close()
                raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def describe(
        self, config: ResolvedConfig, questions: Sequence[Question], data: str, model: Model
    ) -> tuple[ResolvedConfig, store.Manifest]:
        """The config and the manifest of the folder's run, with what this call adds to it.

        Raises:
            ValueError: A condition's settings are wrong, or the folder holds a different run.
        """
        config, manifest = description(config, questions, data, model)
        if self.earlier is None:
            return config, manifest
        if found := self.earlier.differences(config, manifest, questions):
            raise ValueError(
                f"{self.path} holds a different run: {'; '.join(found)}. Restore that to resume "
                "it, give a changed condition a new name to add it, or choose another folder"
            )
        return self.earlier.extended(config, manifest, questions)

    def begin(self, config: ResolvedConfig, manifest: store.Manifest) -> None:
        """Write the config and manifest, and truncate any line that a crash left half written."""
        if not self._is_locked:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock()
            if (self.path / MANIFEST).exists():
                raise SetupError(f"{self.path} is in use by another run")
        stored = self.earlier and (self.earlier.config, self.earlier.manifest.hashes)
        if stored != (config, manifest.hashes):
            # The manifest goes first, since it is what marks the folder as ours.
            _replace(self.path / MANIFEST, manifest)
            _replace(self.path / CONFIG, _in_full(config))
        (self.path / RECORDS).touch()
        for name, size in self._intact_bytes.items():
            if (path := self.path / name).exists() and path.stat().st_size > size:
                os.truncate(path, size)

    def add(self, line: bytes, pool_line: bytes, *, failed: bool) -> None:
        """Append a record, and its line of the pool if it has one.

        Raises:
            SetupError: The disk is full or faulty. Nothing more is then appended.
        """
        if self._write_error is not None:
            raise self._write_error
        try:
            # The pool's line goes first: an extra one can be dropped, but a missing one is lost.
            for name, data in ((POOL, pool_line), (FAILURES if failed else RECORDS, line)):
                if data:
                    with (self.path / name).open("ab") as file:
                        file.write(data)
        except OSError as error:
            self._write_error = SetupError(
                f"cannot write to {self.path}: {error.strerror}. Once that is fixed, the same "
                "command resumes the run"
            )
            raise self._write_error from None

    def _lock(self) -> None:
        # SQLite's lock works on every system, and is released however its process ends.
        try:
            lock = sqlite3.connect(self.path / ".lock", timeout=0, isolation_level=None)
            self._stack.enter_context(closing(lock))
            lock.execute("PRAGMA journal_mode = OFF").fetchall()
            lock.execute("BEGIN EXCLUSIVE")
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise SetupError(f"{self.path} is in use by another run") from None
            raise SetupError(f"cannot lock {self.path}: {error}") from None
        self._is_locked = True

    def _read(self) -> None:
        if not (self.path / MANIFEST).exists():
            for name in (CONFIG, RECORDS, FAILURES, POOL):
                if (self.path / name).exists():
                    raise ValueError(
                        f"{self.path} has a {name} but is not a run folder: choose another"
                    )
            return
        manifest = store.read_manifest(self.path)
        asked = self._read_records()
        if not self.finished:
            self._intact_bytes[FAILURES] = 0
            return
        finished = frozenset(condition for _, condition, _ in self.finished)
        tried = finished | {condition for _, condition, _ in self.failed}
        config = store.read_stored_config(self.path)
        conditions = {name: each for name, each in config.conditions.items() if name in tried}
        config = replace(
            config,
            conditions=conditions,
            malformed_is_wrong=tuple(n for n in config.malformed_is_wrong if n in tried),
            defaults={name: each for name, each in config.defaults.items() if name in finished},
            record=config.pool in finished,
            pool=config.pool if config.pool in finished else None,
        )
        self.earlier = EarlierRun(
            config, manifest, asked, frozenset(id for id, *_ in self.finished)
        )
        if (pool := self.path / POOL).exists():
            pooled = sum(condition == config.pool for _, condition, _ in self.finished)
            with pool.open("rb") as lines:
                complete = (line for line in islice(lines, pooled) if line.endswith(b"\n"))
                self._intact_bytes[POOL] = sum(map(len, complete))

    def _read_records(self) -> dict[str, Question]:
        """Note what has finished and failed, and give the questions that were asked."""
        asked: dict[str, Question] = {}
        for name in (RECORDS, FAILURES):
            for record, end in store.scan(self.path / name):
                self._intact_bytes[name] = end
                if name == FAILURES:
                    self.failed.add(record.key)
                else:
                    self.finished.setdefault(record.key, store.abridged(record))
                if record.id not in asked:
                    parts = record.question, record.options, record.gold, record.history
                    asked[record.id] = Question(record.id, *parts)
        return asked


def _in_full(config: ResolvedConfig) -> dict[str, Any]:
    """`config` as a dict, including the fields that have their default value."""
    conditions = {name: asdict(strategy) for name, strategy in config.conditions.items()}
    fields = asdict(config) | {"endpoint": asdict(config.endpoint), "conditions": conditions}
    return {"version": store.VERSION, **fields}


def _replace(path: Path, content: Any) -> None:
    draft = path.with_suffix(".draft")
    with draft.open("wb") as file:
        file.write(msgspec.json.format(msgspec.json.encode(content)) + b"\n")
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
