"""`run`: every question of a data set under every condition, into a folder that can resume."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import anyio

from asyncstop._async import task_group
from asyncstop.backends import Cache
from asyncstop.batch import Batch
from asyncstop.errors import SetupError
from asyncstop.experiments._data.loading import load_questions
from asyncstop.experiments._data.questions import Question
from asyncstop.experiments._running.config import Config, Pace
from asyncstop.experiments._running.folder import RunFolder
from asyncstop.experiments._running.store import Outcome, Record, rescored
from asyncstop.experiments._running.worker import Answerer, BatchItem, Worker
from asyncstop.experiments._running.workload import Workload, choose, in_conversation, resolve
from asyncstop.sources import Model

GIVE_UP_AFTER = 20
"""The run stops once this many new questions in a row have failed for no known cause."""

_PROGRESS_SECONDS = 0.25


@dataclass(frozen=True, slots=True, kw_only=True)
class Progress:
    """The progress of a call to `run`, including what earlier calls finished.

    Attributes:
        total: The records of the complete run: questions times conditions times repeats.
        resumed: How many records existed when this call began.
        outcomes: How many records have each outcome, by condition.
        fresh_tokens: Output tokens from the model, including those of the questions under way.
        cached_tokens: Output tokens from the cache.
        error: The error of the latest failure.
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
    on_start: Callable[[Question, list[dict[str, Any]]], object] | None = None,
    on_progress: Callable[[Progress], object] | None = None,
) -> Progress:
    """Run a data set into the folder `out`, or resume the run that is there.

    More questions, conditions or repeats extend that run, and only what is new is asked. Each
    record is written as its question finishes. Cancelling closes every stream, and loses only
    traces that had not finished.

    Args:
        questions: A path or name for `load_questions`, or the questions themselves.
        config: The model, the conditions and the seed. By default, a vote on the embedded model.
        model: Your own model, in place of the config's endpoint.
        pace: Limits on streams, rates and spending. By default, 32 streams at once.
        cache: The `Cache`'s file. True is ``cache.sqlite`` in `out`, and False is none.
        ray: The address of a Ray cluster to run on, or ``"auto"``.
        ray_workers: How many processes share the work there. By default, one for each CPU, or for
            the embedded model one for each GPU, or else each machine.
        on_start: Called with the first question and its prompt for the first condition, before
            anything is written or sent. It may raise to stop the run.
        on_progress: Called four times a second.

    Raises:
        ValueError: A question or a setting is wrong, or `out` holds a different run. No request
            has been sent.
        SetupError: The folder is in use, the disk is full, the spending limit is reached, or the
            model cannot work. Once that is fixed, the same call resumes.
    """
    config, pace = config or Config(), pace or Pace()
    if model is not None and (ray is not None or config.endpoint != Config().endpoint):
        raise ValueError("model cannot be given together with ray, or with the config's endpoint")
    if ray is None and ray_workers is not None:
        raise ValueError(f"ray_workers={ray_workers!r} needs the address of a Ray cluster")
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(RunFolder(Path(out)))
        earlier, source = folder.earlier, ""
        if isinstance(questions, str | os.PathLike):
            source = str(questions)
            # Which columns to leave out was settled when the run began.
            questions = load_questions(questions, config.data, strict=not earlier)
        data = list(questions)
        chosen = choose(data, config, earlier.asked if earlier else {})
        stored = earlier.config if earlier else None
        workload = resolve(config, data, stored, outside_cache=not isinstance(cache, bool))
        worker = Worker(workload, pace, model)
        description = folder.describe(workload.config, chosen, source, worker.model)
        if on_start is not None:
            first = chosen[0]
            strategy = in_conversation(next(iter(workload.config.conditions.values())), first)
            on_start(first, strategy.messages(first.text, first.options))
        folder.begin(*description)
        dispatcher = _Dispatcher(folder, workload, chosen)
        if (progress := dispatcher.progress()).resumed == progress.total:
            return progress
        cache_path = None
        if cache is not False:
            cache_path = folder.path / "cache.sqlite" if cache is True else Path(cache)
            worker.cache = stack.enter_context(Cache(cache_path))
        workers: Sequence[Answerer] = [worker]
        if ray is None:
            await stack.enter_async_context(worker.backend)
        else:
            from asyncstop.experiments._running.ray import cluster

            remote = cluster(ray, ray_workers, workload, pace, cache_path)
            workers = await stack.enter_async_context(remote)
        await dispatcher.run(workers, on_progress)
        return dispatcher.progress()


class _Dispatcher:
    """Gives each worker a `Batch` of the questions that lack a record."""

    def __init__(
        self, folder: RunFolder, workload: Workload, questions: Sequence[Question]
    ) -> None:
        config = workload.config
        self._folder = folder
        self._total = len(questions) * len(config.conditions) * config.repeats
        self._outcomes: dict[str, Counter[Outcome]] = {c: Counter() for c in config.conditions}
        self._fresh = self._cached = 0
        self._error: str | None = None
        self._in_a_row: Counter[str] = Counter()
        self._workers: Sequence[Answerer] = ()
        for record in folder.finished.values():
            if record.condition in config.conditions and record.repeat < config.repeats:
                self._count(rescored(record, config.malformed_is_wrong))
        self._resumed = sum(counts.total() for counts in self._outcomes.values())
        self._left = self._unfinished(workload, questions)

    def progress(self) -> Progress:
        """The current counts."""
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
        """Do all that is left, or raise the first error that stops the run."""
        self._workers = workers
        async with task_group() as watching:
            if on_progress is not None:
                watching.start_soon(self._report, on_progress)
            async with task_group() as tasks:
                for worker in workers:
                    tasks.start_soon(self._feed, worker)
            watching.cancel_scope.cancel()

    def _unfinished(
        self, workload: Workload, questions: Sequence[Question]
    ) -> Iterator[tuple[Question, int, list[str]]]:
        """Each question and repeat, with the conditions that it has yet to be run under."""
        config, finished = workload.config, self._folder.finished
        for repeat, (position, question) in product(range(config.repeats), enumerate(questions)):
            order = workload.running_order(position + repeat)
            if left := [name for name in order if (question.id, name, repeat) not in finished]:
                yield question, repeat, left

    async def _report(self, on_progress: Callable[[Progress], object]) -> None:
        while True:
            on_progress(self.progress())
            await anyio.sleep(_PROGRESS_SECONDS)

    async def _feed(self, worker: Answerer) -> None:
        items = (BatchItem(partial(self._answer, worker, *job)) for job in self._left)
        async with Batch(items, concurrency=worker.at_once) as batch:
            async for _, error in batch:
                # At a spend cap the batch raises by itself, once the other questions have ended.
                if error is not None and not isinstance(error, SetupError):
                    raise error

    async def _answer(
        self, worker: Answerer, question: Question, repeat: int, conditions: list[str]
    ) -> None:
        for condition in conditions:  # In turn, so that each can reuse cached traces.
            record, line, pool_line, is_refused = await worker.answer(question, condition, repeat)
            self._folder.add(line, pool_line, failed=record.outcome == "failed")
            self._count(record)
            if record.outcome != "failed":
                self._in_a_row[condition] = 0
            elif not is_refused and record.key not in self._folder.failed:
                self._in_a_row[condition] += 1
            if self._in_a_row[condition] == GIVE_UP_AFTER:
                raise SetupError(
                    f"{GIVE_UP_AFTER} questions in a row failed under {condition!r}, so the run "
                    f"has stopped. The last failed with {self._error}"
                )

    def _count(self, record: Record) -> None:
        self._outcomes[record.condition][record.outcome] += 1
        self._fresh += record.fresh_tokens
        self._cached += record.cached_tokens
        self._error = record.error or self._error
