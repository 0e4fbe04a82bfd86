"""Continuous batching, with no threads: traces wait, join a batch, and get a token at each step."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch

from asyncstop.backends._embedded.batches import Batch, CohortBatch, PaddedBatch
from asyncstop.backends._embedded.chat import Chat, Encoded
from asyncstop.backends._embedded.engine import Prompt, Row
from asyncstop.backends._embedded.network import Network, Prefill, first_tokens
from asyncstop.backends._embedded.paged import CPU, CUDA, PagedBatch, Tuning
from asyncstop.backends._embedded.sampling import Trace, sample_traces
from asyncstop.errors import SetupError, TraceError


class Decoder:
    """The waiting and live traces of one model. A trace leaves when its row is closed.

    When memory is full, the newest traces go back to waiting. They keep their tokens, which the
    model reads again once there is room.

    Args:
        model: A Transformers model.
        chat: Its text format.
        max_batch: The most traces to decode at once, or None for the device's default.
        tuning: The sizes to use, or None for those of the model's device.
    """

    def __init__(
        self, model: Any, chat: Chat, max_batch: int | None = None, tuning: Tuning | None = None
    ) -> None:
        self._chat, self._given_max_batch, self._given_tuning = chat, max_batch, tuning
        self._encoded: WeakKeyDictionary[Prompt, Encoded] = WeakKeyDictionary()
        self._waiting: list[Trace] = []
        self._unsent: list[Trace] = []
        self._set_up(model)

    @torch.inference_mode()
    def _set_up(self, model: Any) -> None:
        """Find out what the model supports, and forget whatever it computed before."""
        network = self._network = Network(model)
        tuning = self._given_tuning or (CUDA if network.device.type == "cuda" else CPU)
        self._piece, self._static = tuning.piece, tuning.recorder is not None
        self._max_batch = self._max_rows = self._given_max_batch or tuning.max_batch
        # A prompt stays read while a batch needs it, and a few stay for traces yet to come.
        self._prefills: WeakValueDictionary[tuple[int, ...], Prefill] = WeakValueDictionary()
        self._recent: deque[Prefill] = deque(maxlen=4)
        self.batch: Batch = (PaddedBatch if network.pads else CohortBatch)(network, self._static)
        # Pages keep the tokens that a sliding window has left, which pays only with CUDA graphs.
        if network.keeps_all or (network.pads and self._static):
            paged = PagedBatch(network, tuning)
            self.batch = paged if paged.works() else self.batch

    @property
    def busy(self) -> bool:
        """Whether `advance` has anything to do."""
        return bool(self._waiting or self._unsent or self._count())

    def add(self, rows: Sequence[Row]) -> None:
        """Queue these rows."""
        for row in rows:
            try:
                if row.prompt not in self._encoded:
                    self._encoded[row.prompt] = self._chat.encode(row.prompt)
                self._waiting.append(Trace(row, self._encoded[row.prompt], self._chat))
            except SetupError as error:
                row.fail(SetupError(str(error), status=400))
            except Exception as error:
                row.fail(TraceError(f"the tokenizer failed: {error!r}"), error)

    @torch.inference_mode()
    def advance(self) -> None:
        """Free the traces that have ended. Then admit a prompt's traces, or else take a step."""
        if len(live := [trace for trace in self.batch.traces if trace.live]) < self._count():
            with self._recovering(live, self.batch):
                self.batch.keep(live)
        if not self._admit():
            self._step()
        if not self._count():
            self._send()
            if not self._waiting:
                self._max_rows = self._max_batch

    def _count(self) -> int:
        return len(self.batch.traces)

    def _admit(self) -> bool:
        """Start the next waiting traces that have the same tokens, and say if there were any."""
        if not self._waiting or (room := self._max_rows - self._count()) <= 0:
            return False
        waiting = [trace for trace in self._waiting if trace.live]
        self._waiting = sorted(waiting, key=lambda trace: trace.row.request.speculative)
        if not waiting:
            return False
        first = self._waiting[0]
        traces = list(takewhile(lambda trace: trace.ids == first.ids, self._waiting[:room]))
        traces = traces[: self.batch.room_for(traces)]
        if not traces and self._count():
            return False
        del self._waiting[: len(traces) or 1]
        if not traces:
            self._fail_for_memory(first)
            return True
        self._send()
        with self._recovering(traces, None):
            self._start(traces)
        return True

    def _start(self, traces: list[Trace]) -> None:
        """Read the tokens of `traces` if they are new, send their next, and add them to a batch."""
        if not self._count():
            self._notice_changes()
        for trace in traces:
            trace.row.request.queued = False  # Not `mark_sent`: this thread has no loop's clock.
        prompt = prefill = self._read_prompt(traces)
        if prompt and len(traces[0].ids) > len(traces[0].prompt):
            prefill = self._read(tuple(traces[0].ids), traces)
        if not (prompt and prefill):
            return
        logprobs = prefill.logprobs.expand(len(traces), -1)
        self._append(traces, sample_traces(logprobs, traces, self._static))
        self._send()
        if live := [trace for trace in traces if trace.live]:
            with self._recovering(live, self.batch):
                self.batch.add(live, prompt, prefill)

    def _notice_changes(self) -> None:
        """Reuse no cached prompt or graph if the user has changed the model since the last vote."""
        if self._network.has_changed():
            self._set_up(self._network.model)
        if self._network.update_hooks():
            self._prefills.clear()

    def _read_prompt(self, traces: list[Trace]) -> Prefill | None:
        ids = traces[0].prompt
        prefill = self._prefills.get(ids) or self.batch.known(ids)
        if prefill is None and (prefill := self._read(ids, traces)):
            self._prefills[ids] = prefill
            self._recent.append(prefill)
        return prefill

    def _read(self, ids: tuple[int, ...], traces: list[Trace]) -> Prefill | None:
        """Have the model read `ids`, unless all of `traces` are cancelled meanwhile."""
        known, cache = self._known_start(ids)
        piece = self._piece if self._network.pads else len(ids)
        for start in range(known, len(ids), piece):
            if not any(trace.live for trace in traces):
                return None
            logprobs, cache = self._network.extend([ids[start : start + piece]], cache, start)
        return Prefill(logprobs, cache)

    def _known_start(self, ids: tuple[int, ...]) -> tuple[int, Any]:
        """How many of `ids` an earlier prompt began with too, and their cache.

        Only complete pieces count, so the numbers are those of reading the prompt afresh.
        """
        known, cache = 0, None
        for other, prefill in self._prefills.items() if self._network.keeps_all else ():
            while (end := known + self._piece) < len(ids) and ids[:end] == other[:end]:
                known, cache = end, prefill.cache
        return known, None if cache is None else first_tokens(cache, known)

    def _step(self) -> None:
        batch = self.batch
        with self._recovering([], batch):
            while not batch.fits():
                *others, newest = batch.traces
                batch.keep(others)
                if others:
                    self._waiting.insert(0, newest)
                else:
                    self._fail_for_memory(newest)
            if batch.traces:
                sampled = batch.step()
                # The last step's tokens are sent while a GPU works on this one.
                self._send()
                self._append(batch.traces, sampled)
                if not self._static:
                    self._send()

    def _append(self, traces: list[Trace], sampled: torch.Tensor) -> None:
        for trace, row in zip(traces, sampled.tolist(), strict=True):
            trace.append(row)
        self._unsent += traces

    def _send(self) -> None:
        unsent, self._unsent = self._unsent, []
        for trace in unsent:
            try:
                trace.send()
            except Exception as error:
                trace.row.fail(TraceError(f"the tokenizer failed: {error!r}"), error)

    @contextmanager
    def _recovering(self, traces: list[Trace], batch: Batch | None) -> Iterator[None]:
        """If the block raises, fail `traces` and `batch`. If memory ran out, retry with fewer."""
        try:
            yield
        except Exception as error:
            self._send()
            affected = list(dict.fromkeys([*(batch.traces if batch else ()), *traces]))
            if batch:
                batch.clear()
            rows = self._count() + len(affected)
            if isinstance(error, torch.OutOfMemoryError) and rows > 1:
                self._recent.clear()
                self._max_rows = min(rows // 2, self._max_rows)
                self._waiting[:0] = affected
                return
            for trace in affected:
                if isinstance(error, SetupError):
                    trace.row.fail(SetupError(str(error)))
                else:
                    trace.row.fail(TraceError(f"the model failed: {error!r}"), error)

    def _fail_for_memory(self, trace: Trace) -> None:
        self._send()
        trace.row.fail(
            TraceError(f"free memory does not hold one trace of {len(trace.ids)} tokens")
        )
