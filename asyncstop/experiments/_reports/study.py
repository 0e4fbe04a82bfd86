"""One or more runs, read into memory without their traces."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self, TypeAlias

from asyncstop.experiments._replay.as_run import as_run
from asyncstop.experiments._running.fairness import cancels_traces
from asyncstop.experiments._running.store import (
    MANIFEST,
    Manifest,
    Outcome,
    Record,
    StoredRun,
    read_run,
)
from asyncstop.strategies import Strategy

Location: TypeAlias = str | os.PathLike[str]

_MOST_DISTORTED = 0.1
"""A figure that the cache distorts is withheld if it did so in over this share of questions."""


class Observation(NamedTuple):
    """What the statistics need of a `Record`.

    `question` is equal between runs only if the id and the text both are. `score` is CoSQ's, or
    else a vote's agreement. It has `borrowed` if others may have paid for its cached traces.
    """

    question: tuple[str, int]
    repeat: int
    outcome: Outcome
    labelled: bool
    score: float | None
    traces: int
    lost_traces: int
    tokens: int
    estimated_tokens: int
    cached_tokens: int
    borrowed: bool
    prompt_tokens: int
    fresh_prompt_tokens: int
    seconds: float
    error: str | None

    @classmethod
    def of(cls, record: Record) -> Self:
        traces = [trace for trace in record.traces if trace.role != "judge"]
        voted = len(traces) > 1 and bool(record.tally)
        # Version 1 has no flag, but a server counts the tokens only of a trace that it finishes.
        cut = sum(trace.tokens for trace in traces if trace.status in ("cancelled", "dropped"))
        return cls(
            question=(record.id, hash(record.question)),
            repeat=record.repeat,
            outcome=record.outcome,
            labelled=bool(record.gold),
            score=record.agreement if record.score is None and voted else record.score,
            traces=len(traces),
            lost_traces=sum(trace.status == "failed" for trace in traces),
            tokens=record.tokens,
            estimated_tokens=cut if record.version == 1 else record.estimated_tokens,
            cached_tokens=record.cached_tokens,
            borrowed=record.cached_tokens > 0 and (record.shared_cache or record.version == 1),
            prompt_tokens=record.prompt_tokens,
            fresh_prompt_tokens=record.fresh_prompt_tokens,
            seconds=record.seconds,
            error=record.error,
        )


@dataclass(frozen=True)
class Condition:
    """A condition's results. `label` is its name, after its run's if there are several."""

    label: str
    manifest: Manifest
    strategy: Strategy
    finished: list[Observation]
    failed: list[Observation]

    @property
    def labelled(self) -> list[Observation]:
        """Those that have a gold answer. The failed are among them, as they are often the hard."""
        return [each for each in (*self.finished, *self.failed) if each.labelled]

    @property
    def fairly_costed(self) -> list[Observation]:
        """The finished, less those that the cache made look cheap; none if others paid for many."""
        if not cancels_traces(self.strategy):
            return self.finished
        return self._uncached(sum(each.borrowed for each in self.finished))

    @property
    def fairly_timed(self) -> list[Observation]:
        """The finished that used no cached trace; none if many did."""
        return self._uncached(sum(each.cached_tokens > 0 for each in self.finished))

    def _uncached(self, distorted: int) -> list[Observation]:
        if distorted > _MOST_DISTORTED * len(self.finished):
            return []
        return [each for each in self.finished if not each.cached_tokens]

    @property
    def missing(self) -> int:
        """How many have neither finished nor failed."""
        expected = self.manifest.questions * self.manifest.repeats
        return max(0, expected - len(self.finished) - len(self.failed))


class Study:
    """The conditions of some runs, by label. A run may also be samples that `replay` can read.

    Args:
        extract: For samples, as for `replay`; likewise `questions`.

    Raises:
        ValueError: A path holds no run, or a damaged one.
    """

    def __init__(
        self,
        runs: Sequence[Location],
        extract: str | None = None,
        questions: Location | None = None,
    ) -> None:
        if not runs:
            raise ValueError("give at least one run folder")
        paths = list(dict.fromkeys(Path(run).resolve() for run in runs))
        self._runs = {path: _read(path, extract, questions) for path in paths}
        self.manifests = {path: run.manifest for path, run in self._runs.items()}
        parent = os.path.commonpath([path.parent for path in paths])
        self._prefixes = {
            p: f"{p.relative_to(parent).as_posix()}/" * (len(paths) > 1) for p in paths
        }
        self.conditions = {
            (label := self._prefixes[path] + name): Condition(label, run.manifest, strategy, [], [])
            for path, run in self._runs.items()
            for name, strategy in run.conditions.items()
        }
        for label, record in self.records():
            condition = self.condition(label)
            found = condition.failed if record.outcome == "failed" else condition.finished
            found.append(Observation.of(record))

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
            for record in self._runs[path].records():
                yield prefix + record.condition, record


def _read(path: Path, extract: str | None, questions: Location | None) -> StoredRun:
    if (path / MANIFEST).is_file():
        return read_run(path)
    if not path.exists():
        raise ValueError(f"{path} is not a run folder, nor a file of samples")
    return as_run(path, extract=extract, questions=questions)
