"""One or more run folders, read into memory without their traces."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

from asyncstop.experiments._running.store import (
    Manifest,
    Outcome,
    Record,
    read_config,
    read_manifest,
    read_records,
)

Folder: TypeAlias = str | os.PathLike[str]


class Row(NamedTuple):
    """What the statistics need of a `Record`.

    `question` is equal between folders only if the id and the text both are. `score` is CoSQ's,
    or else a vote's agreement.
    """

    question: tuple[str, int]
    repeat: int
    outcome: Outcome
    labelled: bool
    score: float | None
    traces: int
    tokens: int
    prompt_tokens: int
    fresh_tokens: int
    fresh_prompt_tokens: int
    seconds: float
    error: str | None

    @classmethod
    def of(cls, record: Record) -> Self:
        votes = len(record.traces) > 1 and bool(record.tally)
        return cls(
            (record.id, hash(record.question)),
            record.repeat,
            record.outcome,
            bool(record.gold),
            record.agreement if record.score is None and votes else record.score,
            len(record.traces),
            record.tokens,
            record.prompt_tokens,
            record.fresh_tokens,
            record.fresh_prompt_tokens,
            record.seconds,
            record.error,
        )


@dataclass(frozen=True)
class Condition:
    """A condition's results. `label` is its name, after its folder's if there are several."""

    label: str
    manifest: Manifest
    settings: dict[str, Any]
    finished: list[Row]
    failed: list[Row]

    @property
    def labelled(self) -> list[Row]:
        """The finished rows that have a gold answer."""
        return [row for row in self.finished if row.labelled]

    @property
    def missing(self) -> int:
        """How many rows have neither finished nor failed."""
        expected = self.manifest.questions * self.manifest.repeats
        return expected - len(self.finished) - len(self.failed)


class Study:
    """The conditions of `folders`, by label.

    Raises:
        ValueError: A folder holds no run, or a damaged one.
    """

    def __init__(self, folders: Sequence[Folder]) -> None:
        if not folders:
            raise ValueError("give at least one run folder")
        paths = list(dict.fromkeys(Path(folder).resolve() for folder in folders))
        self.manifests = {path: read_manifest(path) for path in paths}
        parent = os.path.commonpath([path.parent for path in paths])
        self._prefixes = {
            p: f"{p.relative_to(parent).as_posix()}/" * (len(paths) > 1) for p in paths
        }
        self.conditions = {
            (label := self._prefixes[path] + name): Condition(label, manifest, settings, [], [])
            for path, manifest in self.manifests.items()
            for name, settings in read_config(path)["conditions"].items()
        }
        for label, record in self.records():
            condition = self.condition(label)
            rows = condition.failed if record.outcome == "failed" else condition.finished
            rows.append(Row.of(record))

    def condition(self, label: str) -> Condition:
        """The condition with this label.

        Raises:
            ValueError: There is none.
        """
        if label not in self.conditions:
            known = ", ".join(map(repr, self.conditions))
            raise ValueError(f"there is no condition {label!r}; the conditions are {known}")
        return self.conditions[label]

    def records(self) -> Iterator[tuple[str, Record]]:
        """Every whole record and its condition's label, read again from disk."""
        for path, prefix in self._prefixes.items():
            for record in read_records(path):
                yield prefix + record.condition, record
