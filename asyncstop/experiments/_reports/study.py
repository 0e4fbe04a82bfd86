"""One or more runs, read into memory without their traces."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Self, TypeAlias

from asyncstop.experiments._replay.as_run import as_run
from asyncstop.experiments._running import store
from asyncstop.strategies import Strategy, cancels_traces

Location: TypeAlias = str | os.PathLike[str]

_MOST_DISTORTED = 0.1
"""A figure that the cache distorts is withheld if it did so in over this share of questions."""


class Observation(NamedTuple):
    """What the statistics need of a `Record`.

    `question` is equal between runs only if the id and the text both are. `score` is CoSQ's, or
    else a vote's agreement. `shared_cache` says that it used cached traces, which may be another
    condition's. `seconds` is 0 where no time was measured.
    """

    question: tuple[str, int]
    repeat: int
    outcome: store.Outcome
    labelled: bool
    score: float | None
    traces: int
    lost_traces: int
    tokens: int
    estimated_tokens: int
    cached_tokens: int
    shared_cache: bool
    prompt_tokens: int
    fresh_prompt_tokens: int
    seconds: float
    error: str | None

    @property
    def answered(self) -> bool:
        return self.outcome in ("correct", "wrong")

    @classmethod
    def of(cls, record: store.Record) -> Self:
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
            shared_cache=record.cached_tokens > 0 and (record.shared_cache or record.version == 1),
            prompt_tokens=record.prompt_tokens,
            fresh_prompt_tokens=record.fresh_prompt_tokens,
            seconds=record.seconds,
            error=record.error,
        )


MEASURES: dict[str, Callable[[Observation], tuple[float, float]]] = {
    "accuracy": lambda row: (row.outcome == "correct", 1),
    "answered_accuracy": lambda row: (row.outcome == "correct", row.answered),
    "coverage": lambda row: (row.answered, 1),
    "wrong_commitment": lambda row: (row.outcome == "wrong", 1),
    "tokens": lambda row: (row.tokens, 1),
}
"""What one result adds to each measure's numerator and denominator."""


@dataclass(frozen=True)
class Condition:
    """A condition's results. `label` is its name, after its run's if there are several."""

    label: str
    name: str
    run: Path
    manifest: store.Manifest
    strategy: Strategy
    finished: list[Observation] = field(default_factory=list)
    failed: list[Observation] = field(default_factory=list)

    def measured(self, measure: str) -> list[Observation]:
        """Those that count towards one of the `MEASURES`."""
        return self.fairly_costed if measure == "tokens" else self.labelled

    @property
    def labelled(self) -> list[Observation]:
        """Those that have a gold answer. Failed ones count, as they are often the hard ones."""
        return [each for each in (*self.finished, *self.failed) if each.labelled]

    @property
    def fairly_costed(self) -> list[Observation]:
        """The finished ones whose tokens the cache did not distort; none if it did for many."""
        if not cancels_traces(self.strategy):
            return self.finished
        return self._uncached(sum(each.shared_cache for each in self.finished))

    @property
    def latencies(self) -> list[float]:
        """The measured times of questions that used no cached trace; none if many did."""
        cached = sum(each.cached_tokens > 0 for each in self.finished)
        return [each.seconds for each in self._uncached(cached) if each.seconds]

    def _uncached(self, distorted: int) -> list[Observation]:
        if distorted > _MOST_DISTORTED * len(self.finished):
            return []
        return [each for each in self.finished if not each.cached_tokens]

    @property
    def mean_tokens(self) -> float:
        return fmean([each.tokens for each in self.finished] or [0])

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
        parent = os.path.commonpath([path.parent for path in paths])
        self.manifests: dict[Path, store.Manifest] = {}
        self.conditions: dict[str, Condition] = {}
        self._by_prefix: dict[str, store.StoredRun] = {}
        for path in paths:
            prefix = f"{path.relative_to(parent).as_posix()}/" if len(paths) > 1 else ""
            run = self._by_prefix[prefix] = _read(path, extract, questions)
            self.manifests[path] = run.manifest
            for name, strategy in run.conditions.items():
                label = prefix + name
                self.conditions[label] = Condition(label, name, path, run.manifest, strategy)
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

    def cautions(self) -> list[str]:
        """What a reader must know before trusting the figures."""
        conditions = self.conditions.values()
        found = []
        if any(manifest.mock for manifest in self.manifests.values()):
            found.append("MOCK MODEL: these answers are made up.")
        if missing := {each.label: each.missing for each in conditions if each.missing}:
            found.append(
                f"The run is incomplete: {sum(missing.values()):,} results are still to come, "
                f"under {', '.join(map(repr, missing))}."
            )
        direct = min(
            (c.mean_tokens for c in conditions if c.strategy.strategy == "direct"), default=0
        )
        for each in conditions:
            found += (f"In {each.label!r}, {caution}" for caution in _cautions(each, direct))
        if any(row.estimated_tokens for each in conditions for row in each.fairly_costed):
            found.append(
                "Token counts marked ~ are partly estimates, since a server reports none for a "
                "trace that is cut off."
            )
        return found

    def records(self) -> Iterator[tuple[str, store.Record]]:
        """Every complete record and its condition's label, read again from disk."""
        for prefix, run in self._by_prefix.items():
            for record in run.records():
                yield prefix + record.condition, record


def _cautions(condition: Condition, direct_tokens: float) -> Iterator[str]:
    finished, failed = condition.finished, condition.failed
    if failed:
        [(error, _)] = Counter(each.error for each in failed).most_common(1)
        yield (
            f"{len(failed):,} failed and count as not correct; the same run command tries again. "
            f"The commonest error: {error!s:.200}"
        )
    if lost := sum(each.lost_traces for each in finished):
        yield f"{lost:,} traces failed even after retries, and cast no vote."
    if finished and not condition.fairly_costed:
        yield (
            "tokens are not shown, because cached traces let it stop sooner than live ones would. "
            "To measure them, run it again under a new name, without --share-traces or --cache."
        )
    if unlabelled := len(finished) + len(failed) - len(condition.labelled):
        yield f"accuracy leaves out {unlabelled:,} with no gold answer."
    if 2 * sum(each.outcome == "unparseable" for each in finished) > len(finished):
        yield "most replies could not be read: check the prompt and max_tokens."
    if condition.strategy.strategy == "cot" and 0 < condition.mean_tokens < 1.2 * direct_tokens:
        yield "replies are hardly longer than direct answers, so may hold no reasoning."


def _read(path: Path, extract: str | None, questions: Location | None) -> store.StoredRun:
    if (path / store.MANIFEST).is_file():
        return store.read_run(path)
    if not path.exists():
        raise ValueError(f"{path} is not a run folder, nor a file of samples")
    return as_run(path, extract=extract, questions=questions)
