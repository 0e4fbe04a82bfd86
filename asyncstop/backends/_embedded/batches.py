"""Batches on Transformers' own caches, for the models that cannot use a `PagedBatch`."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer

from asyncstop.backends._embedded.network import Network, Prefill
from asyncstop.backends._embedded.sampling import Trace, sample_traces

_SPARE = 64
"""How many tokens a padded batch can grow by before its cache is copied."""


class Batch(ABC):
    """Traces that get their next tokens in one step.

    Attributes:
        traces: Its rows, oldest first.
        static: Whether sampling avoids shapes that depend on the data.
    """

    def __init__(self, network: Network, static: bool) -> None:
        self._network = network
        self.static = static
        self.traces: list[Trace] = []

    def known(self, ids: tuple[int, ...]) -> Prefill | None:
        """What a new trace needs to join, if the batch already holds this prompt."""
        return None

    def room_for(self, traces: Sequence[Trace]) -> int:
        """How many traces like these, which have the same tokens, memory has room for."""
        return len(traces)

    def fits(self) -> bool:
        """Whether memory has room for the next step."""
        return True

    @abstractmethod
    def add(self, traces: Sequence[Trace], prompt: Prefill, prefill: Prefill) -> None:
        """Add traces, given the reading of their `prompt`, and of all their tokens but the last."""

    @abstractmethod
    def keep(self, traces: list[Trace]) -> None:
        """Remove every row but these."""

    @abstractmethod
    def clear(self) -> None:
        """Remove every row and free the cache, whatever state an error has left it in."""

    @abstractmethod
    def step(self) -> torch.Tensor:
        """Read each row's last token and sample its next, without waiting for a GPU to finish."""


@dataclass(slots=True)
class _Group:
    """A Transformers cache, and the traces of its rows."""

    traces: list[Trace]
    cache: Any


class _PlainBatch(Batch):
    """A batch that uses the caches which the model itself makes."""

    def __init__(self, network: Network, static: bool) -> None:
        super().__init__(network, static)
        self._prefills: dict[Trace, Prefill] = {}
        self._groups: list[_Group] = []

    def add(self, traces: Sequence[Trace], prompt: Prefill, prefill: Prefill) -> None:
        self.traces += traces
        self._prefills |= dict.fromkeys(traces, prefill)

    def keep(self, traces: list[Trace]) -> None:
        self.traces, self._prefills = traces, {trace: self._prefills[trace] for trace in traces}
        self._groups = [group for group in self._groups if self._prefills.keys() & group.traces]

    def clear(self) -> None:
        self.keep([])


class PaddedBatch(_PlainBatch):
    """Rows of any length in one cache, padded on the left. Each has its own copy of its prompt."""

    def step(self) -> torch.Tensor:
        self._groups = self._groups or [_Group([], None)]
        [group] = self._groups
        if group.traces != self.traces:
            self._regroup(group)
        lengths = torch.tensor([[len(trace.ids)] for trace in self.traces])
        width = int(lengths.max())
        logprobs, _ = self._network.forward(
            [trace.ids[-1:] for trace in self.traces],
            group.cache,
            attention_mask=(torch.arange(width) >= width - lengths).long(),
            position_ids=lengths - 1,
        )
        return sample_traces(logprobs, self.traces, self.static)

    def _regroup(self, group: _Group) -> None:
        """Rebuild the cache of `group`, with a row for each of the batch's traces."""
        width = max(len(trace.ids) for trace in self.traces) - 1
        cached = {trace: (group.cache, row) for row, trace in enumerate(group.traces)}
        parts = [cached.get(trace) or (self._prefills[trace].cache, 0) for trace in self.traces]
        cache = group.cache or DynamicCache()
        layers: list[Any] = cache.layers if group.cache else list(parts[0][0].layers)
        # A layer at a time, so that the old and the new cache are never both held in full.
        for depth, old in enumerate(layers):
            sources = [(source.layers[depth], row) for source, row in parts]
            keys = [layer.keys[row] for layer, row in sources]
            values = [layer.values[row] for layer, row in sources]
            if old.is_sliding:
                layer, seen = copy.copy(old), min(width, old.sliding_window - 1)
                layer.keys, layer.values = _stack(keys, seen, 0), _stack(values, seen, 0)
                layer.cumulative_length = width
            else:
                room = _stack(keys, width, _SPARE), _stack(values, width, _SPARE)
                layer = _RoomyLayer(*room, width)
            layers[depth] = layer
        cache.layers = layers
        group.traces, group.cache = list(self.traces), cache


class CohortBatch(_PlainBatch):
    """A forward pass for each group of traces that began one prompt at the same step.

    It is for models whose state cannot be padded. If the model has no standard cache, each step
    reads the whole text again.
    """

    def step(self) -> torch.Tensor:
        grouped = {trace for group in self._groups for trace in group.traces}
        joining: dict[Prefill, list[Trace]] = {}
        for trace in self.traces:
            if trace not in grouped:
                joining.setdefault(self._prefills[trace], []).append(trace)
        for prefill, traces in joining.items():
            self._groups.append(group := _Group(traces, copy.deepcopy(prefill.cache)))
            self._select(group, [0] * len(traces))
        logprobs: dict[Trace, torch.Tensor] = {}
        for group in self._groups:
            kept = [row for row, trace in enumerate(group.traces) if trace in self._prefills]
            if len(kept) < len(group.traces):
                group.traces = [group.traces[row] for row in kept]
                self._select(group, kept)
            logprobs.update(zip(group.traces, self._forward(group), strict=True))
        in_order = torch.stack([logprobs[trace] for trace in self.traces])
        return sample_traces(in_order, self.traces, self.static)

    def _select(self, group: _Group, rows: list[int]) -> None:
        if group.cache is not None:
            group.cache.reorder_cache(torch.tensor(rows, device=self._network.device))

    def _forward(self, group: _Group) -> torch.Tensor:
        rows = [trace.ids for trace in group.traces]
        read = len(rows[0]) - 1
        if group.cache is None or read == self._network.rescales_at:
            logprobs, group.cache = self._network.forward(rows, None)
        else:
            logprobs, group.cache = self._network.extend([r[-1:] for r in rows], group.cache, read)
        return logprobs


class _RoomyLayer(DynamicLayer):
    """Writes each token into spare room, where the stock layer copies the whole cache."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, width: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.lazy_initialization(keys, values)
        self._room = keys, values
        self._show(width)

    def _show(self, width: int) -> tuple[torch.Tensor, torch.Tensor]:
        self.keys, self.values = (room[..., :width, :] for room in self._room)
        return self.keys, self.values

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        width = self.get_seq_length()
        if width == self._room[0].shape[-2]:
            keys, values = (torch.nn.functional.pad(room, (0, 0, 0, _SPARE)) for room in self._room)
            self._room = keys, values
        for room, states in zip(self._room, (key_states, value_states), strict=True):
            room[..., width : width + 1, :] = states
        return self._show(width + 1)


def _stack(rows: list[torch.Tensor], width: int, spare: int) -> torch.Tensor:
    """One tensor of `rows`, each cut or padded on the left to `width` tokens, then `spare` more."""
    *heads, _, size = rows[0].shape
    stacked = rows[0].new_zeros(len(rows), *heads, width + spare, size)
    for target, row in zip(stacked, rows, strict=True):
        tail = row[..., -width:, :]
        target[..., width - tail.shape[-2] : width, :] = tail
    return stacked
