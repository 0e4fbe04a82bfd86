"""The batch for models with ordinary attention: any traces together, in steps of static shape."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from asyncstop.backends._embedded import pages, sampling
from asyncstop.backends._embedded.batches import Batch
from asyncstop.backends._embedded.graphs import CudaRecorder, Graphs, NewRecorder, release_memory
from asyncstop.backends._embedded.network import PROBE, Network, Prefill
from asyncstop.backends._embedded.pages import Page, PagedCache, Side
from asyncstop.backends._embedded.sampling import Trace

logger = logging.getLogger("asyncstop")


@dataclass(frozen=True, slots=True)
class Tuning:
    """The sizes that suit a kind of device.

    Attributes:
        max_batch: The default limit on rows. More would add little throughput.
        piece: How many tokens of a prompt are read at a time, with a chance to cancel in between.
        prompt_page: The number of tokens in a page of a prompt.
        reply_page: The same for a reply.
        recorder: Makes what records steps for replay, if the device gains from that.
    """

    max_batch: int
    piece: int
    prompt_page: int
    reply_page: int
    recorder: NewRecorder | None = None


CPU = Tuning(max_batch=32, piece=128, prompt_page=512, reply_page=32)
CUDA = Tuning(max_batch=256, piece=2048, prompt_page=256, reply_page=128, recorder=CudaRecorder)


class PagedBatch(Batch):
    """Traces whose keys and values are in a `PagedCache`, with one copy of each prompt."""

    def __init__(self, network: Network, tuning: Tuning) -> None:
        super().__init__(network, static=tuning.recorder is not None)
        self._cache = PagedCache(network.probed.cache, tuning.prompt_page, tuning.reply_page)
        self._graphs = Graphs(network.device, tuning.recorder)
        # The first token's logprobs, and the readers that the prompt's pages share.
        self._prompts: dict[tuple[int, ...], tuple[Prefill, list[Trace]]] = {}
        self._layout: _Layout | None = None

    def works(self) -> bool:
        """Try one step, since some models rework their keys between the cache and the attention."""
        cache, probed = self._cache, self._network.probed
        rows: list[Any] = ["probe"]
        try:
            pages.install_attention(self._network.attention_name)
            cache.resize(cache.prompts.size + cache.replies.size)
            cache.store(cache.prompts, probed.cache, range(2), rows)
            cache.store(cache.replies, probed.cache, range(2, 3), rows)
            layout = _Layout(cache, rows, self._round)
            inputs = layout.inputs([PROBE] * len(layout.rows))
            logprobs = self._logprobs(*(tensor.to(self._network.device) for tensor in inputs))
            # Half precision alone moves a logprob by a few hundredths.
            finite = probed.logprobs[0].isfinite()
            gap = (logprobs - probed.logprobs)[:, finite].abs().mean()
            if not gap < 0.1 * probed.logprobs[:, finite].std():
                raise RuntimeError(f"its logprobs were off by {gap:.2g}")
        except Exception as error:
            logger.info("this model cannot use the paged cache: %r", error)
            return False
        self.clear()
        return True

    def known(self, ids: tuple[int, ...]) -> Prefill | None:
        return self._prompts[ids][0] if ids in self._prompts else None

    def room_for(self, traces: Sequence[Trace]) -> int:
        cache, first = self._cache, traces[0]
        prompt = 0 if first.prompt in self._prompts else cache.prompts.slots_for(len(first.prompt))
        reply = cache.replies.slots_for(len(first.ids) - len(first.prompt) + 1)
        # Every row keeps a page to grow into, so that a new one is not evicted at once.
        taken = cache.used + prompt + cache.replies.size * len(self.traces)
        enough = taken + reply * len(traces) <= cache.capacity
        return len(traces) if enough else max(0, (cache.limit() - taken) // reply)

    def add(self, traces: Sequence[Trace], prompt: Prefill, prefill: Prefill) -> None:
        cache, ids = self._cache, traces[0].prompt
        if ids not in self._prompts:
            self._reserve(cache.prompts.slots_for(len(ids)))
            readers: list[Trace] = []
            self._prompts[ids] = Prefill(prompt.logprobs, None), readers
            cache.store(cache.prompts, prompt.cache, range(len(ids)), readers)
        for trace in traces:
            if reply := range(len(ids), len(trace.ids) - 1):
                self._reserve(cache.replies.slots_for(len(reply)))
                cache.store(cache.replies, prefill.cache, reply, [trace])
        self._prompts[ids][1].extend(traces)
        self.traces += traces
        self._layout = None

    def keep(self, traces: list[Trace]) -> None:
        kept, cache = set(traces), self._cache
        if any(trace.overflowed for trace in self.traces):
            cache.remove_overflows()
        for readers in (
            *(readers for _, readers in self._prompts.values()),
            *(page.readers for page in cache.replies.pages),
        ):
            readers[:] = [trace for trace in readers if trace in kept]
        self._prompts = {ids: held for ids, held in self._prompts.items() if held[1]}
        self.traces, self._layout = traces, None
        cache.compact()
        # A small cache stays for the next vote, and with it any graphs.
        if not traces and cache.capacity > cache.limit() // 4:
            self.clear()

    def clear(self) -> None:
        self.traces, self._prompts, self._layout = [], {}, None
        for side in self._cache.sides:
            side.pages.clear()
        self._resize(0)

    def fits(self) -> bool:
        needed = self._cache.used + self._cache.replies.size * len(self._outgrown())
        return needed <= self._cache.capacity or needed <= self._cache.limit()

    def step(self) -> torch.Tensor:
        replies = self._cache.replies
        if outgrown := self._outgrown():
            self._reserve(replies.size * len(outgrown))
            for trace in outgrown:
                start = len(trace.ids) - 1
                replies.pages.append(Page(start, start + replies.size, [trace]))
            self._layout = None
        layout = self._layout = self._layout or _Layout(self._cache, self.traces, self._round)
        inputs = [sampling.controls(layout.rows), *layout.inputs([t.ids for t in layout.rows])]
        top = sampling.top_count(self.traces)
        if self._network.hooks:
            sampled = self._sample(top, *(tensor.to(self._network.device) for tensor in inputs))
        else:
            sampled = self._graphs.run(self._sample, top, inputs)
        return sampled[: len(self.traces)]

    def _sample(self, top: int, controls: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return sampling.sample(self._logprobs(*inputs), controls, top, self.static)

    def _logprobs(
        self, rows: torch.Tensor, parts: torch.Tensor, *tables: torch.Tensor
    ) -> torch.Tensor:
        tokens, positions, slots = rows
        spans = [
            pages.Pages(side.span(len(table)), table, side.size, self._filled(side))
            for side, table in zip(self._cache.sides, tables, strict=True)
        ]
        step = pages.PagedStep(self._cache.layers, positions, slots, spans, parts)
        logprobs, _ = self._network.call(
            tokens[:, None],
            position_ids=positions[:, None],
            attention_mask=step.mask,
            use_cache=False,
            paged_step=step,
        )
        if step.unused:
            raise RuntimeError(f"layers {sorted(step.unused)} did not use the paged cache")
        return logprobs

    def _filled(self, side: Side) -> int:
        """How much of each page to read. For a graph, that must not vary."""
        if self.static:
            return side.size
        most = max(page.end - page.start for page in side.pages)
        return most + -most % 16

    def _outgrown(self) -> list[Trace]:
        """The traces whose next key and value need a new page."""
        size = self._cache.replies.size
        return [t for t in self.traces if (len(t.ids) - 1 - len(t.prompt)) % size == 0]

    def _reserve(self, slots: int) -> None:
        if (needed := self._cache.used + slots) > self._cache.capacity:
            self._resize(max(needed, min(2 * needed, self._cache.limit())))

    def _resize(self, capacity: int) -> None:
        self._graphs.clear()
        self._cache.resize(capacity)
        self._layout = None
        if self._network.device.type == "cuda":
            release_memory()

    def _round(self, count: int, least: int = 8) -> int:
        """Round a size up, so that few shapes occur: 8, 16, 32, 64, 128, 192 and so on."""
        if not self.static:
            return count
        power = max(least, 1 << (count - 1).bit_length())
        unit = max(min(power, 64), power // 8)
        return math.ceil(count / unit) * unit


class _Layout:
    """The index tensors of `PagedStep`, which hold until a row or a page is added or removed.

    Attributes:
        rows: The traces, padded with the first. Its copies write the same values to the same slot.
    """

    def __init__(self, cache: PagedCache, traces: Sequence[Trace], round_up: Callable[..., int]):
        self.rows = [*traces, *[traces[0]] * (round_up(len(traces)) - len(traces))]
        row_of = {trace: row for row, trace in enumerate(traces)}
        results: dict[Trace, list[tuple[int, int]]] = {trace: [] for trace in traces}
        tables, first_result = [], 0
        for side in cache.sides:
            least = 8 if side.at_end else 2  # Every row reads a prompt's page, so it costs more.
            count = min(round_up(len(side.pages), least), cache.capacity // side.size)
            most = max(len(page.readers) for page in side.pages)
            width = 1 if side.at_end else round_up(most + -most % pages.TILE)
            table = [[0] * (2 + width)] * count
            for index, page in enumerate(side.pages):
                place = count - 1 - index if side.at_end else index
                readers = [row_of[trace] for trace in page.readers]
                table[place] = [page.start, page.end, *readers, *[0] * (width - len(readers))]
                for result, trace in enumerate(page.readers, first_result + place * width):
                    results[trace].append((page.start, result))
            tables.append(table)
            first_result += count * width

        # In order of position, so that rounding does not depend on where the pages are.
        parts = [[result for _, result in sorted(results[trace])] for trace in self.rows]
        longest = round_up(max(map(len, parts)))
        parts = [row + [-1] * (longest - len(row)) for row in parts]
        self._tensors = [torch.tensor(each, device="cpu") for each in (parts, *tables)]
        by_start = sorted(enumerate(cache.replies.pages), key=lambda pair: pair[1].start)
        self._offsets = {p.readers[0]: cache.replies.first_slot(at) - p.start for at, p in by_start}

    def inputs(self, ids: Sequence[Sequence[int]]) -> list[torch.Tensor]:
        """Each row's last token, its position and its slot; then `parts` and both page tables."""
        positions = [len(row) - 1 for row in ids]
        slots = [self._offsets[t] + at for t, at in zip(self.rows, positions, strict=True)]
        rows = torch.tensor([[row[-1] for row in ids], positions, slots], device="cpu")
        return [rows, *self._tensors]
