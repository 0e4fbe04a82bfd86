"""One vote over recorded traces, through the real policy code, at one token a second.

`_Server` stands in for the event loop and the model: a heap of the chunks that are due. It models a
server with spare capacity, which takes a request for each trace and streams them all at one speed.
"""

import heapq
import itertools
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from anyio.from_thread import BlockingPortal

from asyncstop._confidence import token_confidence
from asyncstop._engine import Call, Ledger, Steps
from asyncstop._voting.settings import VoteSettings
from asyncstop._voting.voting import Voting
from asyncstop.controller import Controller
from asyncstop.errors import AllTracesFailed, LogprobsError, SetupError, TraceError
from asyncstop.experiments._replay.pools import unpack
from asyncstop.experiments._replay.scored import ScoredQuestion, ScoredTrace
from asyncstop.experiments._running.scoring import is_right
from asyncstop.results import Reason, Result, Status
from asyncstop.rules import Abstain
from asyncstop.sources import Chunk, TraceRequest
from asyncstop.strategies import extractor_for

_PIECES = 64
"""A trace whose progress matters is played in this many chunks, so a drop is at most one late."""

_HOW_TO_RECORD = "record whole traces with `asyncstop run --record --strategy majority`"


@dataclass(frozen=True, slots=True)
class Played:
    """How one vote went.

    Attributes:
        result: None if there was no trace, or every one that was read had failed.
        winner: The trace whose answer was given; None if there was none, or it was withheld.
        tokens: What each launched trace had generated when it ended.
    """

    result: Result | None
    winner: ScoredTrace | None
    tokens: Sequence[float]
    seconds: float


class Player:
    """Plays votes under one policy, given as `Controller`'s arguments with a `max_traces`.

    Args:
        portal: Runs the policy's own async callbacks, which take no virtual time.
    """

    def __init__(self, arguments: Mapping[str, Any], portal: BlockingPortal) -> None:
        if "extract" in arguments:
            raise ValueError("all policies vote on the same answers: give extract to replay itself")
        Controller(_unused, **arguments)  # This checks them.
        given: dict[str, Any] = {"seed": 0, **arguments}
        self._deadline = given.pop("deadline", None)
        self._token_budget = given.pop("token_budget", None)
        given.pop("token_events", None)
        if isinstance(given.get("abstain"), bool):
            given["abstain"] = Abstain() if given["abstain"] else None
        self._settings = VoteSettings(**given, extract=self._read)
        self._portal = portal
        self._traces: Sequence[ScoredTrace] = ()
        self.budget = self._settings.max_traces

    def play(self, traces: Sequence[ScoredTrace]) -> Played:
        """The vote whose trace `i` is ``traces[i]``. Fewer than the budget make a smaller vote."""
        settings, self._traces = self._settings, traces
        if len(traces) >= self.budget:
            policy = Voting(_unused, settings)
        else:
            try:
                policy = Voting(_unused, replace(settings, max_traces=len(traces)))
            except ValueError:  # There are none, or too few for `abstain` ever to pass.
                return Played(None, None, (), 0)
        server = _Server(traces, policy, self._token_budget, self._portal)
        result = server.run(self._deadline)
        winner = traces[result.winner.index] if result and result.winner else None
        return Played(result, None if result and result.abstained else winner, *server.spent())

    def answer(self, question: ScoredQuestion, traces: Sequence[ScoredTrace]) -> Played:
        """`play`, with the winner scored as a data set run would score it."""
        played, vote = self.play(traces), self._settings.vote
        result, winner = played.result, played.winner
        if not (result and winner):
            return played
        if extractor_for(vote) and question.gold:  # The vote has put its answer together.
            answer = result.answer
            right = self._portal.call(is_right, question.extractor, answer, question.gold, vote)
            winner = replace(winner, answer=answer, group=repr(answer), correct=right)
        else:
            winner = question.scored_by(winner, (traces[t.index] for t in result.traces if t.voted))
        return replace(played, winner=winner)

    def _read(self, text: str) -> Any:
        return self._traces[int(text)].answer


class _Server:
    """The ledger's port. A *job* is an iterator: it does a step, and yields when to go on."""

    def __init__(
        self,
        traces: Sequence[ScoredTrace],
        policy: Voting,
        token_budget: int | None,
        portal: BlockingPortal,
    ) -> None:
        self._ledger = Ledger(policy, self, token_budget=token_budget, trace_events=False)
        self._traces, self._portal = traces, portal
        self._now: float = 0
        self._due: list[tuple[float, int, Iterator[float], object]] = []
        self._order = itertools.count()
        self._starts: dict[Call, float] = {}
        self._cancelled: dict[object, float] = {}

    def run(self, deadline: float | None) -> Result | None:
        ledger, due = self._ledger, self._due
        if deadline is not None:
            self._push(deadline, _once(partial(ledger.interrupt, Reason.DEADLINE)))
        try:
            ledger.start()
            while ledger.result is None:
                time, _, job, owner = heapq.heappop(due)
                if owner not in self._cancelled:
                    self._now = time
                    if (later := next(job, None)) is not None:
                        self._push(later, job, owner)
        except AllTracesFailed:
            return None
        return ledger.result

    def spent(self) -> tuple[list[float], float]:
        """Each trace's tokens, whether or not they were delivered, and the time taken."""
        ends = self._cancelled
        return [
            min(self._traces[call.request.index].tokens, ends.get(call, self._now) - start)
            for call, start in self._starts.items()
        ], self._now

    def open(self, call: Call) -> None:
        call.request.queued = False
        self._starts[call] = self._now
        job = self._stream(call, self._traces[call.request.index], self._now)
        self._push(next(job), job, call)

    def wait(self, steps: Steps, value: Awaitable[Any]) -> None:
        async def wait() -> Any:
            return await value

        self._push(self._now, _once(lambda: self._ledger.resume(steps, self._portal.call(wait))))

    def cancel(self, job: Call | Steps) -> None:
        if isinstance(job, Call):
            self._cancelled[job] = self._now
            self._push(self._now, _once(partial(self._ledger.closed, job)))

    def pause(self) -> None:
        """There are no other tasks to give way to."""

    def emit(self, event: object) -> None:
        """Nobody listens."""

    def _push(self, time: float, job: Iterator[float], owner: object = None) -> None:
        heapq.heappush(self._due, (time, next(self._order), job, owner))

    def _stream(self, call: Call, trace: ScoredTrace, start: float) -> Iterator[float]:
        ledger, recorded, size = self._ledger, trace.recorded, trace.tokens
        k, sent = call.request.top_logprobs, 0
        if size and (k or ledger.has_budget):
            scores = _confidences(trace, k) if k else []
            step = max(1, size // _PIECES)
            for upto in (*range(step, size, step), size):
                yield start + upto
                # Servers lose the odd logprob, so spread those that there are over the tokens.
                part = scores[sent * len(scores) // size : upto * len(scores) // size]
                ledger.receive(call, Chunk(tokens=upto - sent, confidences=part if k else None))
                sent = upto
        if trace.is_partial:
            yield start + size + 1
            raise SetupError(
                f"this policy reads past the end of a trace that was {recorded.status} after "
                f"{size} tokens: {_HOW_TO_RECORD}"
            )
        yield start + size
        probability = recorded.probability
        last = Chunk(
            str(call.request.index),
            tokens=size - sent,
            logprobs=[math.log(probability)] if probability else recorded.logprobs,
            prompt_tokens=recorded.prompt_tokens or None,
            finish_reason="length" if recorded.status is Status.TRUNCATED else recorded.finish,
        )
        ledger.receive(call, last)
        if call not in self._cancelled:
            failed = recorded.status is Status.FAILED
            ledger.closed(call, TraceError("it failed when it was recorded") if failed else None)


def _once(action: Callable[[], None]) -> Iterator[float]:
    action()
    yield from ()


def _confidences(trace: ScoredTrace, k: int) -> list[float]:
    recorded = trace.recorded
    if k not in trace.confidences:
        if recorded.confidences is not None and recorded.k == k:
            trace.confidences[k] = unpack(recorded.confidences)
        elif recorded.top_logprobs is not None:
            found = (token_confidence(row, k) for row in recorded.top_logprobs)
            trace.confidences[k] = [each for each in found if each is not None]
        else:
            raise LogprobsError(
                f"this policy needs confidences from the top {k} logprobs, which the pool lacks: "
                f"{_HOW_TO_RECORD}"
            )
    return trace.confidences[k]


def _unused(request: TraceRequest) -> AsyncIterator[Chunk]:
    raise AssertionError("a replay never opens a source")
