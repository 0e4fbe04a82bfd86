"""Continuous batching, with no threads: rows are admitted, and each step gives each a token."""

import math
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import Any
from weakref import WeakValueDictionary

import torch

from asyncstop.backends._embedded.cache import Cohort, PaddedBatch, Prefill, new_batch
from asyncstop.backends._embedded.model import Network, first_tokens
from asyncstop.backends._embedded.rows import Reply, Row, Settings
from asyncstop.errors import SetupError, TraceError
from asyncstop.sources import Chunk

PIECE = 128
"""How many tokens of a prompt are read at a time, with a chance to cancel in between."""


class _Trace:
    """A row that is being decoded."""

    def __init__(self, row: Row, prefill: Prefill, network: Network) -> None:
        self.row = row
        self.prefill = prefill
        self.ids = list(row.prompt.ids)
        self._settings = row.prompt.settings
        self._ends = network.ends
        self._limit = min(network.context, len(self.ids) + (self._settings.max_tokens or math.inf))
        self._reply = Reply(network.decode, self._settings.stop)
        self._random = Random(row.request.seed)

    def advance(self, logprobs: torch.Tensor) -> None:
        """Sample a token from `logprobs` and send it."""
        if logprobs[0].isnan():
            self.row.fail(TraceError, "the model's logits are not finite; try another dtype", None)
            return
        first = len(self.ids) == self.prefill.length
        token = sample(logprobs, self._settings, self._random)
        self.ids.append(token)
        ended, full = token in self._ends, len(self.ids) >= self._limit
        text, stopped = self._reply.add(None if ended else token, last=ended or full)
        wanted = min(self.row.request.top_logprobs, len(logprobs))
        chunk = Chunk(
            text=text,
            tokens=1,
            top_logprobs=[logprobs.topk(wanted).values.tolist()] if wanted else None,
            logprobs=[logprobs[token].item()],
            prompt_tokens=self.prefill.length if first else None,
            output_tokens=len(self.ids) - self.prefill.length,
            finish_reason="stop" if ended or stopped else "length" if full else None,
        )
        self.row.mailbox.put(chunk)
        if chunk.finish_reason:
            self.row.mailbox.closed = True


@dataclass(slots=True)
class _Group:
    """A batch, the traces that are its rows, and those that join it at the next step."""

    batch: PaddedBatch | Cohort
    members: list[_Trace] = field(default_factory=list)
    joining: list[_Trace] = field(default_factory=list)

    def step(self) -> None:
        keep = [at for at, trace in enumerate(self.members) if not trace.row.mailbox.closed]
        joining = [trace for trace in self.joining if not trace.row.mailbox.closed]
        changed = joining or len(keep) < len(self.members)
        self.members, self.joining = [self.members[at] for at in keep] + joining, []
        if not self.members:
            return
        rows = [trace.ids for trace in self.members]
        try:
            if changed:
                self.batch.regroup(keep, [trace.prefill for trace in joining], rows)
            for trace, logprobs in zip(self.members, self.batch.step(rows), strict=True):
                trace.advance(logprobs)
        except Exception as error:
            for trace in self.members:
                trace.row.fail(TraceError, f"the model failed: {error!r}", error)
            self.members = []


class Decoder:
    """The live rows of one model. A row leaves when its mailbox is closed."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._groups: list[_Group] = []
        # A prompt stays read while it has a live trace, and a few stay for traces yet to come.
        self._prefills: WeakValueDictionary[tuple[int, ...], Prefill] = WeakValueDictionary()
        self._recent: deque[Prefill] = deque(maxlen=4)

    @property
    def busy(self) -> bool:
        """Whether any batch still holds memory, which a step would use or free."""
        return bool(self._groups)

    @torch.inference_mode()
    def admit(self, row: Row) -> None:
        """Read the row's prompt if that is new, send its first token, and have it join a batch."""
        try:
            row.prompt.ids = row.prompt.ids or self._network.encode(row.prompt)
            prefill = self._prefills.get(row.prompt.ids) or self._read(row)
            if prefill is None:
                return
            trace = _Trace(row, prefill, self._network)
            trace.advance(prefill.logprobs)
        except SetupError as error:
            row.fail(partial(SetupError, status=400), str(error), None)
        except Exception as error:
            row.fail(TraceError, f"the model failed: {error!r}", error)
        else:
            self._group_for(prefill).joining.append(trace)

    @torch.inference_mode()
    def step(self) -> None:
        """Free the rows that have ended, and give every other its next token."""
        for group in self._groups:
            group.step()
        self._groups = [group for group in self._groups if group.members]

    def _read(self, row: Row) -> Prefill | None:
        ids = row.prompt.ids
        known, cache = self._known_start(ids)
        piece = PIECE if self._network.pads else len(ids)
        for start in range(known, len(ids), piece):
            if row.mailbox.closed:
                return None
            logprobs, cache = self._network.forward([ids[start : start + piece]], cache)
        prefill = self._prefills[ids] = Prefill(logprobs[0], cache, len(ids))
        self._recent.append(prefill)
        return prefill

    def _known_start(self, ids: tuple[int, ...]) -> tuple[int, Any]:
        """How many of `ids` an earlier prompt began with too, and their cache.

        Only whole pieces count, so the numbers are those of reading the prompt afresh.
        """
        known, cache = 0, None
        for other, prefill in self._prefills.items() if self._network.keeps_all else ():
            while (end := known + PIECE) < len(ids) and ids[:end] == other[:end]:
                known, cache = end, prefill.cache
        return known, None if cache is None else first_tokens(cache, known)

    def _group_for(self, prefill: Prefill) -> _Group:
        for group in self._groups:
            if self._network.pads or (group.joining and group.joining[0].prefill is prefill):
                return group
        self._groups.append(_Group(new_batch(self._network)))
        return self._groups[-1]


def sample(logprobs: torch.Tensor, settings: Settings, random: Random) -> int:
    """Draw a token after temperature, then top-k, then top-p."""
    if settings.temperature < 1e-6:
        return int(logprobs.argmax())
    scores = logprobs / settings.temperature
    if 0 < settings.top_k < len(scores):
        scores[scores < scores.topk(settings.top_k).values[-1]] = -math.inf
    chances = scores.softmax(-1)
    # Tokens this unlikely cannot fill the tail between them, so what follows can skip them.
    (tokens,) = (chances > (1 - settings.top_p) / (2 * len(chances))).nonzero(as_tuple=True)
    chances = chances[tokens]
    if settings.top_p < 1:
        likely = chances.sort(descending=True).values
        last = int((likely.cumsum(0)[:-1] < settings.top_p).sum())
        chances[chances < likely[last]] = 0
    # One draw against the running total, where `torch.multinomial` draws once for every token.
    totals = chances.cumsum(0)
    return int(tokens[torch.searchsorted(totals, totals[-1] * (1 - random.random()))])
