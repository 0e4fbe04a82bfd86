"""Workers on a Ray cluster.

The driver process owns the folder and dispatches the questions, so records and resuming work as in
a local run. The cache also stays on that machine, behind an actor, because SQLite cannot be shared
over a network.
"""

import asyncio
import logging
import math
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import anyio

from asyncstop import _checks
from asyncstop.backends import Cache
from asyncstop.batch import Batch
from asyncstop.errors import SetupError
from asyncstop.experiments._data.questions import Question
from asyncstop.experiments._running.config import Config, Pace
from asyncstop.experiments._running.worker import Answered, BatchItem, Worker
from asyncstop.experiments._running.workload import Workload

ray = _checks.installed("ray", extra="ray")

_RESTARTS = {"max_restarts": -1, "max_task_retries": 5}


@asynccontextmanager
async def cluster(
    address: str, count: int | None, workload: Workload, pace: Pace, cache: Path | None
) -> AsyncIterator[list["_RemoteWorker"]]:
    """Workers that share `pace`, for the length of the block. Ray restarts one that dies."""
    if count is not None:
        _checks.whole("ray_workers", count)
    if "://" in address:
        raise ValueError("run this on a machine of the Ray cluster, with HOST:PORT or auto")
    async with AsyncExitStack() as stack:
        if not ray.is_initialized():
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
            stack.callback(ray.shutdown)

        def start(kind: type, *arguments: Any, **options: Any) -> Any:
            actor = ray.remote(kind).options(max_concurrency=2**16, **options).remote(*arguments)
            stack.callback(ray.kill, actor)
            return actor

        store = None
        if cache is not None:
            here = ray.get_runtime_context().get_node_id()
            node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(here, soft=False)
            store = start(Cache, cache, num_cpus=0, scheduling_strategy=node, **_RESTARTS)
        count, needs = _placement(workload.config, count)
        # A restarted worker would forget what it had spent.
        options = needs | (_RESTARTS if pace.max_spend is None else {})
        yield [
            _RemoteWorker(start(_WorkerActor, workload, share, store, **options), share)
            for share in _shares(pace, count)
        ]


def _placement(config: Config, count: int | None) -> tuple[int, dict[str, Any]]:
    """How many workers to start, and where."""
    resources = ray.cluster_resources()
    endpoint = config.endpoint
    # Workers reserve no CPU: one that waited for a CPU would leave its share of the limits unused.
    needs: dict[str, Any] = {"num_cpus": 0, "scheduling_strategy": "SPREAD"}
    if endpoint.base_url or endpoint.mock:
        return count or max(1, int(resources.get("CPU", 1))), needs
    if (gpus := int(resources.get("GPU", 0))) and endpoint.device != "cpu":
        return count or gpus, needs | {"num_gpus": 1 / -(-(count or gpus) // gpus)}
    return count or sum(node["Alive"] for node in ray.nodes()), needs


def _shares(pace: Pace, count: int) -> list[Pace]:
    """`pace` in at most `count` parts, which add up to it."""
    count = min(count, pace.concurrency, pace.questions or count)
    rates = {
        name: value / count
        for name in ("requests_per_minute", "tokens_per_minute", "max_spend")
        if (value := getattr(pace, name)) is not None
    }
    return [
        replace(
            pace,
            concurrency=(pace.concurrency + turn) // count,
            questions=pace.questions and (pace.questions + turn) // count,
            **rates,
        )
        for turn in range(count)
    ]


async def _call(method: Any, *arguments: Any) -> Any:
    """The result of an actor's method. Its exception is raised without Ray's wrapper."""
    try:
        return await method.remote(*arguments)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayActorError as error:
        raise SetupError(
            f"a Ray worker died and cannot restart; the same command resumes the run. {error}"
        ) from None


class _RemoteWorker:
    def __init__(self, actor: Any, pace: Pace) -> None:
        self._actor = actor
        # Send more than it can start, so that it never waits for its next question.
        self.at_once: int | None = pace.questions or 2 * pace.concurrency

    async def answer(self, question: Question, condition: str, repeat: int) -> Answered:
        answered: Answered = await _call(self._actor.answer, question, condition, repeat)
        return answered

    def streaming(self) -> int:
        return 0


class _WorkerActor:
    """A `Worker` with its own `Batch`, which starts the questions sent to it as it has room."""

    def __init__(self, workload: Workload, pace: Pace, store: Any) -> None:
        self._worker = Worker(workload, pace)
        self._worker.cache = store and _RemoteStore(store)
        self._post, self._inbox = anyio.create_memory_object_stream[BatchItem](math.inf)
        self._serving: asyncio.Future[None] | None = None

    async def answer(self, question: Question, condition: str, repeat: int) -> Answered:
        # Start on first use, as Ray reruns only `__init__` after a restart. It never stops.
        self._serving = self._serving or asyncio.ensure_future(self._serve())
        answered: asyncio.Future[Answered] = asyncio.Future()

        async def work() -> None:
            try:
                answered.set_result(await self._worker.answer(question, condition, repeat))
            except Exception as error:  # The driver process decides whether this ends the run.
                answered.set_exception(error)

        self._post.send_nowait(BatchItem(work))
        either: list[asyncio.Future[Any]] = [answered, self._serving]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self._serving.done():
            self._serving.result()  # The backend could not be opened.
        return answered.result()

    async def _serve(self) -> None:
        async with self._worker.backend, Batch(self._inbox) as batch:
            async for _ in batch:
                pass


class _RemoteStore:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    async def get(self, key: bytes, k: int) -> bytes | None:
        packed: bytes | None = await _call(self._actor.get, key, k)
        return packed

    async def put(self, key: bytes, k: int, packed: bytes) -> None:
        await _call(self._actor.put, key, k, packed)
