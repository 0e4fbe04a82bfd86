"""The ways in which traces share a forward pass.

Most models keep one key and value for each token. Their rows can be padded on the left to a common
width, so a `PaddedBatch` takes any prompt at any step. A `ReplyBatch` does the same with no copy of
the prompt in each row. Other models keep state that cannot be padded; a `Cohort` holds traces that
began the same prompt at the same step, and so stay level.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer

from asyncstop.backends._embedded.attention import SharedPrompts
from asyncstop.backends._embedded.model import Network, first_tokens

SPARE = 64
"""How many tokens a padded batch can grow by before its cache is copied."""


@dataclass(frozen=True, eq=False)
class Prefill:
    """A prompt that the model has read: the first token's logprobs, and the cache to go on from."""

    logprobs: torch.Tensor
    cache: Any
    length: int


class PaddedBatch:
    """Rows of any length. Members are lists of tokens, whose last is yet to be read."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._cache: Any = None

    def regroup(self, keep: list[int], joining: Sequence[Prefill], rows: list[list[int]]) -> None:
        """Keep the rows at these places and add one for each prefill, which gives `rows`."""
        self._restack(keep, [new.cache for new in joining], max(map(len, rows)) - 1)

    def _restack(self, keep: list[int], joining: list[Any], width: int) -> None:
        parts = [(self._cache, row) for row in keep] + [(cache, 0) for cache in joining]
        cache = self._cache or DynamicCache()
        layers: list[Any] = cache.layers if self._cache else list(parts[0][0].layers)
        # A layer at a time, so that the old and the new cache are never both held whole.
        for depth, old in enumerate(layers):
            sources = [(source.layers[depth], row) for source, row in parts]
            keys = [layer.keys[row] for layer, row in sources]
            values = [layer.values[row] for layer, row in sources]
            if old.is_sliding:
                layer, seen = copy.copy(old), min(width, old.sliding_window - 1)
                layer.keys, layer.values = _stack(keys, seen, 0), _stack(values, seen, 0)
                layer.cumulative_length = width
            else:
                layer = _RoomyLayer(_stack(keys, width, SPARE), _stack(values, width, SPARE), width)
            layers[depth] = layer
        cache.layers = layers
        self._cache = cache

    def step(self, rows: list[list[int]]) -> torch.Tensor:
        """Read the last token of each row, and give the logprobs of its next."""
        width, lengths = max(map(len, rows)), torch.tensor([[len(row)] for row in rows])
        logprobs, _ = self._network.forward(
            [row[-1:] for row in rows],
            self._cache,
            attention_mask=(torch.arange(width) >= width - lengths).long(),
            position_ids=lengths - 1,
        )
        return logprobs


class ReplyBatch(PaddedBatch):
    """A padded batch of the replies alone. Attention reads each prompt from its prefill."""

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self._prefills: list[Prefill] = []

    def regroup(self, keep: list[int], joining: Sequence[Prefill], rows: list[list[int]]) -> None:
        self._prefills = [*(self._prefills[at] for at in keep), *joining]
        empty = {new: first_tokens(new.cache, 0) for new in set(joining)}
        self._restack(keep, [empty[new] for new in joining], max(self._lengths(rows)) - 1)

    def step(self, rows: list[list[int]]) -> torch.Tensor:
        logprobs, _ = self._network.forward(
            [row[-1:] for row in rows],
            self._cache,
            SharedPrompts([prefill.cache for prefill in self._prefills], self._lengths(rows)),
            position_ids=[[len(row) - 1] for row in rows],
        )
        return logprobs

    def _lengths(self, rows: list[list[int]]) -> list[int]:
        return [len(row) - own.length for row, own in zip(rows, self._prefills, strict=True)]


class Cohort:
    """Rows of one length, in the model's own cache or, if it has none, read afresh each step."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._cache: Any = None

    def regroup(self, keep: list[int], joining: Sequence[Prefill], rows: list[list[int]]) -> None:
        """Keep the rows at these places or, at the start, make one for each prefill."""
        if joining:
            self._cache, keep = copy.deepcopy(joining[0].cache), [0] * len(joining)
        if self._cache is not None:
            self._cache.reorder_cache(torch.tensor(keep, device=self._network.device))

    def step(self, rows: list[list[int]]) -> torch.Tensor:
        """Read the last token of each row, and give the logprobs of its next."""
        read = len(rows[0]) - 1
        if self._cache is None or read == self._network.rescales_at:
            logprobs, self._cache = self._network.forward(rows, None)
        else:
            last = [row[-1:] for row in rows]
            place = {"position_ids": [[read]] * len(rows)} if self._network.takes_positions else {}
            logprobs, self._cache = self._network.forward(last, self._cache, None, **place)
        return logprobs


def new_batch(network: Network) -> PaddedBatch | Cohort:
    """An empty batch of the kind that shares the most on `network`."""
    if network.shares_prompts:
        return ReplyBatch(network)
    return PaddedBatch(network) if network.pads else Cohort(network)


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
            keys, values = (torch.nn.functional.pad(room, (0, 0, 0, SPARE)) for room in self._room)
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
