"""What can be used by name, and the runs under a folder."""

import inspect
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from asyncstop.experiments._data.files import DATASETS
from asyncstop.experiments._reports.study import Location
from asyncstop.experiments._running.store import CONFIG, MANIFEST, read_manifest, read_records
from asyncstop.policy.names import NAMED
from asyncstop.strategies import STRATEGIES


@dataclass(frozen=True, slots=True, kw_only=True)
class RunSummary:
    """A run folder at a glance.

    Attributes:
        expected: How many records it has when complete.
        problem: Why it could not be read, in which case only `folder` is filled in.
    """

    folder: str
    created: str = ""
    model: str | None = None
    data: str = ""
    conditions: tuple[str, ...] = ()
    finished: int = 0
    failed: int = 0
    expected: int = 0
    problem: str | None = None


def catalogue() -> dict[str, dict[str, str]]:
    """The names that each flag takes, each with what it does or takes, and the named data sets."""
    return {
        "strategy": dict(STRATEGIES),
        **{flag: {name: _about(table[name]) for name in table} for flag, table in NAMED.items()},
        "data": {name: f"{hub}, {split} split" for name, (hub, _, split) in DATASETS.items()},
    }


def list_runs(folder: Location = ".", *, depth: int = 4) -> list[RunSummary]:
    """The runs in `folder` and up to `depth` levels below it, leaving out hidden folders.

    Raises:
        ValueError: There is no such folder.
    """
    if not Path(folder).is_dir():
        raise ValueError(f"{folder} is not a folder")
    runs = []
    for place, inner, names in os.walk(folder):
        deeper = len(Path(place).relative_to(folder).parts) < depth
        inner[:] = sorted(name for name in inner if deeper and not name.startswith("."))
        if MANIFEST in names and CONFIG in names:
            runs.append(_summary(str(Path(place))))
    return runs


def _summary(folder: str) -> RunSummary:
    try:
        manifest = read_manifest(folder)
        failed = Counter(record.outcome == "failed" for record in read_records(folder))
    except (ValueError, OSError) as error:
        return RunSummary(folder=folder, problem=str(error))
    return RunSummary(
        folder=folder,
        created=manifest.created,
        model=manifest.model,
        data=manifest.data,
        conditions=manifest.conditions,
        finished=failed[False],
        failed=failed[True],
        expected=manifest.questions * manifest.repeats * len(manifest.conditions),
    )


def _about(rule: Callable[..., object]) -> str:
    """A rule's summary, and its arguments with their defaults as they are typed after its name."""
    summary = (rule.__doc__ or "").partition("\n")[0].replace("`", "")
    arguments = ",".join(
        each.name if each.default in (each.empty, None) else f"{each.name}={each.default}"
        for each in inspect.signature(rule).parameters.values()
        if each.kind is not each.VAR_KEYWORD
    )
    return f"{summary} [{arguments}]".removesuffix("[]").strip()
