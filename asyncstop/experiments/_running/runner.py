"""`run`: every question of a data set under every condition, into a folder that can resume."""

import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TypeAlias

import anyio
import anyio.abc
from msgspec.structs import replace

from asyncstop.backends import Cache
from asyncstop.errors import SetupError
from asyncstop.experiments._data import balance as _balance
from asyncstop.experiments._data.loading import load_questions
from asyncstop.experiments._data.questions import Question
from asyncstop.experiments._running.config import Config
from asyncstop.experiments._running.folder import Folder, open_folder
from asyncstop.experiments._running.manifest import describe_run
from asyncstop.experiments._running.store import Key, Outcome
from asyncstop.experiments._running.worker import Answerer, Brief, Pace, Worker
from asyncstop.sources import Model

CACHE = "cache.sqlite"
GIVE_UP_AFTER = 20
"""The run stops once this many new questions in a row have failed under one condition."""

_PROGRESS_SECONDS = 0.25

_Job: TypeAlias = tuple[Question, int, list[str]]
"""A question, a repeat, and the conditions that it has yet to be run under."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Progress:
    """How far a run has got, counting what earlier calls finished.

    Attributes:
        total: The records of the complete run: questions times conditions times repeats.
        resumed: How many were there when this call began.
        outcomes: How many have each outcome, by condition.
        fresh_tokens: Output tokens from the model, with those of the questions under way.
        cached_tokens: Output tokens from the cache.
        error: Why the latest failure failed.
    """

    total: int
    resumed: int
    outcomes: dict[str, Counter[Outcome]]
    fresh_tokens: int
    cached_tokens: int
    error: str | None

    @property
    def failed(self) -> int:
        """How many failed in this call. The next call tries them again."""
        return sum(counts["failed"] for counts in self.outcomes.values())

    @property
    def done(self) -> int:
        """How many have finished."""
        return sum(counts.total() for counts in self.outcomes.values()) - self.failed


async def run(
    questions: str | os.PathLike[str] | Iterable[Question],
    out: str | os.PathLike[str],
    config: Config | None = None,
    *,
    model: Model | None = None,
    pace: Pace | None = None,
    cache: bool | str | os.PathLike[str] = True,
    ray: str | None = None,
    ray_workers: int | None = None,
    on_progress: Callable[[Progress], object] | None = None,
) -> Progress:
    """Run a data set into the folder `out`, or resume the run that is there.

    Each record is written as its question finishes. Cancelling closes every stream, and loses only
    traces that had not finished.

    Args:
        questions: What `load_questions` takes, or what it gives.
        config: The model, the conditions and the seed. By default, a vote on the embedded model.
        model: Your own model, in place of the config's endpoint.
        pace: Limits on streams, rates and spending. By default, 32 streams at once.
        cache: The `Cache`'s file. True is ``cache.sqlite`` in `out`, and False is none.
        ray: The address of a Ray cluster to run on, or ``"auto"``.
        ray_workers: How many processes share the work there. By default, one for each CPU, or for
            the embedded model one for each GPU, or else each machine.
        on_progress: Called four times a second.

    Raises:
        ValueError: A question or a setting is wrong, or `out` holds a different run. No request
            has been sent.
        SetupError: The folder is in use, the disk is full, the spending limit is reached, or the
            model cannot work. Once that is put right, the same call resumes.
    """
    config, pace, folder_path = config or Config(), pace or Pace(), Path(out)
    if model is not None and (ray is not None or config.endpoint != Config().endpoint):
        raise ValueError("model cannot be given together with ray, or with the config's endpoint")
    if ray is None and ray_workers is not None:
        raise ValueError(f"ray_workers={ray_workers!r} needs the address of a Ray cluster")
    data = str(questions) if isinstance(questions, str | os.PathLike) else ""
    chosen = _choose(load_questions(data) if data else list(questions), config)  # type: ignore[arg-type]
    config = _resolve(config, chosen)
    worker = Worker(config, pace, model)
    resolved, manifest = describe_run(config, chosen, data, worker.model)
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(open_folder(folder_path, resolved, manifest))
        schedule = _Schedule(folder, config, chosen)
        if schedule.jobs:
            if cache is not False:
                path = folder_path / CACHE if cache is True else Path(cache)
                worker.shelf = stack.enter_context(Cache(path))
            workers: Sequence[Answerer]
            if ray is None:
                workers = [await stack.enter_async_context(worker)]
            else:
                from asyncstop.experiments._running.ray import cluster

                shared = None if cache is False else path
                workers = await stack.enter_async_context(
                    cluster(ray, ray_workers, config, pace, shared)
                )
            await schedule.run(workers, on_progress)
        return schedule.progress()


def _choose(questions: list[Question], config: Config) -> list[Question]:
    """The questions of the run, with their options in the order shown."""
    if not questions or not all(isinstance(question, Question) for question in questions):
        raise ValueError(f"questions must be one or more of Question, not {questions!r:.80}")
    [(id, count)] = Counter(question.id for question in questions).most_common(1)
    if count > 1:
        raise ValueError(f"{count} questions have the id {id!r}")
    questions = questions[: config.limit]
    if config.sample is not None:
        questions = _balance.sample(questions, config.sample, config.seed)
    if config.balance:
        questions = _balance.balance(questions, config.seed)
    _balance.refuse_fixed_gold(questions)
    return questions


def _resolve(config: Config, questions: Sequence[Question]) -> Config:
    """`config`, with the settings that depend on the data or on `record` filled in."""
    latex = any("\\" in gold for q in questions for gold in q.gold if isinstance(gold, str))
    conditions = dict(config.conditions)
    for name, strategy in conditions.items():
        if strategy.concurrency is not None:
            raise ValueError(f"condition {name!r}: concurrency is one limit for the whole run")
        if latex and strategy.extract is None:
            if not find_spec("math_verify"):
                raise ValueError(
                    'the gold answers have LaTeX: run `pip install ".[math]"` in a clone of '
                    "asyncstop to accept equal expressions, or set extract to final to compare text"
                )
            strategy = replace(strategy, extract="math")
        if (
            name == config.recorded
            and strategy.prune is None
            and "prune" not in strategy.arguments()
        ):
            strategy = replace(strategy, prune="track")
        conditions[name] = strategy
    return replace(config, conditions=conditions)


class _Schedule:
    """Hands out what is left to do, and writes and counts what comes back."""

    def __init__(self, folder: Folder, config: Config, questions: Sequence[Question]) -> None:
        self._folder = folder
        self._total = len(questions) * len(config.conditions) * config.repeats
        self._outcomes: dict[str, Counter[Outcome]] = {c: Counter() for c in config.conditions}
        self._fresh = self._cached = 0
        self._error: str | None = None
        self._in_a_row: Counter[str] = Counter()
        self._workers: Sequence[Answerer] = ()
        done: set[Key] = set()
        for brief in folder.recover(config.recorded):
            if brief.key not in done:
                done.add(brief.key)
                self._count(brief)
        self._resumed = len(done)
        self.jobs: deque[_Job] = deque(
            (question, repeat, left)
            for repeat in range(config.repeats)
            for question in questions
            if (left := [c for c in config.conditions if (question.id, c, repeat) not in done])
        )

    def progress(self) -> Progress:
        return Progress(
            total=self._total,
            resumed=self._resumed,
            outcomes={name: counts.copy() for name, counts in self._outcomes.items()},
            fresh_tokens=self._fresh + sum(worker.streaming() for worker in self._workers),
            cached_tokens=self._cached,
            error=self._error,
        )

    async def run(
        self, workers: Sequence[Answerer], on_progress: Callable[[Progress], object] | None
    ) -> None:
        self._workers = workers
        try:
            async with anyio.create_task_group() as watching:
                if on_progress is not None:
                    watching.start_soon(self._report, on_progress)
                async with anyio.create_task_group() as tasks:
                    for worker in workers:
                        tasks.start_soon(self._feed, worker, tasks)
                watching.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            first: BaseException = group
            while isinstance(first, BaseExceptionGroup):
                first = first.exceptions[0]
            raise first from first.__cause__

    async def _report(self, on_progress: Callable[[Progress], object]) -> None:
        while True:
            on_progress(self.progress())
            await anyio.sleep(_PROGRESS_SECONDS)

    async def _feed(self, worker: Answerer, tasks: anyio.abc.TaskGroup) -> None:
        places = anyio.Semaphore(worker.pace.questions or worker.pace.backlog)
        while self.jobs:
            await places.acquire()
            await worker.room()
            if self.jobs:
                tasks.start_soon(self._do, worker, self.jobs.popleft(), places)

    async def _do(self, worker: Answerer, job: _Job, places: anyio.Semaphore) -> None:
        question, repeat, conditions = job
        for condition in conditions:  # In turn, so that each finds the last one's traces cached.
            answered = await worker.answer(question, condition, repeat)
            self._folder.add(answered)
            self._count(answered.brief)
            if answered.brief.outcome != "failed":
                self._in_a_row[condition] = 0
            elif answered.brief.key not in self._folder.failed:
                self._in_a_row[condition] += 1
            if self._in_a_row[condition] == GIVE_UP_AFTER:
                raise SetupError(
                    f"{GIVE_UP_AFTER} questions in a row failed under {condition!r}, so the run "
                    f"has stopped. The last failed with {self._error}"
                )
        places.release()

    def _count(self, brief: Brief) -> None:
        self._outcomes[brief.key[1]][brief.outcome] += 1
        self._fresh += brief.fresh_tokens
        self._cached += brief.cached_tokens
        self._error = brief.error or self._error
