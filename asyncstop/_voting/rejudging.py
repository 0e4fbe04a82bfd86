"""A finished run judged again under other settings, with no model call."""

import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from typing import Any

from asyncstop._engine import Call, Ledger, Steps
from asyncstop._voting.settings import VoteSettings
from asyncstop._voting.voting import Voting
from asyncstop.errors import TraceError
from asyncstop.events import Event
from asyncstop.results import Result, Status, Trace
from asyncstop.rules import Abstain, DeepConf, Majority, StopRule, Vote
from asyncstop.rules.counting import Method
from asyncstop.sources import Chunk, SourceInfo, TraceRequest


def rejudge(
    result: Result,
    *,
    prune: DeepConf | None = None,
    vote: Vote | Method | None = None,
    stop: StopRule | None = None,
    abstain: Abstain | None = None,
) -> Result:
    """What the traces of `result` would have given under another threshold, window or vote.

    Run with ``prune=DeepConf.track()`` to keep what this needs. In the new result, a dropped
    trace has its `cut_at`, and `tokens` counts only those up to the cut. A trace that never ran to
    its end casts no vote. By default nothing is dropped, every trace is read, and the vote is a
    majority. Confidences keep the `k` that they were recorded with.

    Raises:
        ValueError: Confidences are needed and were not recorded, or `result` spans models or
            stages.
    """
    result = replace(result, traces=tuple(t for t in result.traces if t.role != "judge"))
    player = _Player(result.traces)
    settings = VoteSettings(
        stop=stop,
        prune=prune,
        vote=vote or Majority(),
        abstain=abstain,
        extract=lambda text: player.current.answer,
        key=None if hasattr(vote, "key") else lambda answer: player.current.key,
        max_traces=len(result.traces),
        concurrency=1,
    )
    # The traces of one vote have consecutive seeds.
    if len({(trace.seed - n) % 2**31 for n, trace in enumerate(result.traces)}) > 1:
        raise ValueError("this result has several stages: judge the run of one Controller")
    recorded = all(trace.confidences is not None or not trace.tokens for trace in result.traces)
    if prune or settings.needs:
        if not recorded:
            raise ValueError("these traces have no confidences: run with prune=DeepConf.track()")
        if len(result.usage) > 1:
            raise ValueError("confidences cannot be compared between this result's models")
    if recorded:
        settings = replace(
            settings, prune=prune or DeepConf(threshold=-math.inf, window=result.window)
        )
    judged = player.play(Voting(_unused, settings))
    traces = tuple(map(_merge, result.traces, judged.traces))
    return replace(judged, traces=traces, winner=judged.winner and traces[judged.winner.index])


class _Player:
    """A port that plays recorded traces into a ledger, one at a time."""

    current: Trace

    def __init__(self, traces: tuple[Trace, ...]) -> None:
        self._traces = traces
        self._opened: deque[Call] = deque()

    def play(self, policy: Voting) -> Result:
        ledger = Ledger(policy, self)
        ledger.start()
        while ledger.result is None:
            call = self._opened.popleft()
            trace = self.current = self._traces[call.request.index]
            probability = trace.scores and trace.scores.probability
            chunk = Chunk(
                trace.text,
                tokens=trace.tokens,
                confidences=trace.confidences,
                logprobs=[math.log(probability)] if probability else None,
                finish_reason=trace.finish_reason,
            )
            ledger.receive(call, chunk)
            if trace.status is Status.CANCELLED or (trace.cut_at is not None and trace.key is None):
                ledger.end(call.traces[0], trace.status)
            ledger.closed(call, trace.error and TraceError(str(trace.error)))
        return ledger.result

    def open(self, call: Call) -> None:
        call.traces[0].info = SourceInfo(model=self._traces[call.request.index].model)
        self._opened.append(call)

    def wait(self, steps: Steps, value: Awaitable[Any]) -> None:
        raise TypeError(f"cannot judge an answer that is awaitable: {value!r}")

    def cancel(self, job: Call | Steps) -> None:
        """Nothing runs in the background."""

    def pause(self) -> None:
        """Nothing else is waiting for a turn."""

    def emit(self, event: Event | Callable[[], Event]) -> None:
        """Nobody listens."""


def _unused(request: TraceRequest) -> AsyncIterator[Chunk]:
    raise AssertionError("the player never opens a source")


def _merge(original: Trace, judged: Trace) -> Trace:
    return replace(
        original,
        status=judged.status,
        voted=judged.voted,
        scores=judged.scores or original.scores,
        cut_at=judged.cut_at,
        tokens=original.tokens if judged.cut_at is None else judged.cut_at + 1,
    )
