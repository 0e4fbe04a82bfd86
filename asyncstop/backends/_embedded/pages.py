"""A key-value cache of fixed pages, and attention over it.

Traces join and leave without moving the others, and the traces of a prompt share its pages. Each
page is attended to separately by the rows that read it. A row's results are then combined by their
total weights, as in Hydragen (Juravsky et al., arXiv 2402.05099). So the cache is never copied or
gathered, and every shape is known before the step, as a CUDA graph requires.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil
import torch
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

TILE = 4
"""How many rows read a page together on a CPU. It is fixed, as rounding varies with the number."""

_MASKED = -3e4
"""Added to a masked score. It is finite, in float16 too, so a fully masked page gives no NaN."""

_MEMORY_SHARE = 0.8
"""How much of the free memory the cache may take. Reading prompts and sampling need the rest."""


class Layer(NamedTuple):
    """One layer's cache. Both tensors have the shape (slots, heads, size)."""

    keys: torch.Tensor
    values: torch.Tensor
    window: int | None


@dataclass(slots=True, eq=False)
class Page:
    """The tokens from position `start` to before `end`. It is in use while it has readers."""

    start: int
    end: int
    readers: list[Any]


class Side:
    """Pages of one size, with no gaps, at the start or at the end of the cache."""

    def __init__(self, size: int, *, at_end: bool) -> None:
        self.size, self.at_end = size, at_end
        self.pages: list[Page] = []

    @property
    def used(self) -> int:
        """The number of slots in its pages."""
        return len(self.pages) * self.size

    def slots_for(self, tokens: int) -> int:
        """The number of slots in enough pages for `tokens`."""
        return -(-tokens // self.size) * self.size

    def first_slot(self, index: int) -> int:
        """Where a page begins. At the end of the cache this is negative, so resizing keeps it."""
        return -(index + 1) * self.size if self.at_end else index * self.size

    def span(self, count: int) -> slice:
        """The slots of its first `count` pages, which must be at least one."""
        return slice(-count * self.size, None) if self.at_end else slice(count * self.size)

    def slots(self, indices: Sequence[int], device: torch.device) -> torch.Tensor:
        """The slots of these pages, with a row for each."""
        firsts = torch.tensor([[self.first_slot(index)] for index in indices], device=device)
        return firsts + torch.arange(self.size, device=device)


class PagedCache:
    """Keys and values: prompts fill it from the start, and replies from the end.

    Args:
        example: A Transformers cache of the same model, which gives each layer's shape.
        prompt_page: The number of tokens in a page of a prompt.
        reply_page: The same for a reply.
    """

    def __init__(self, example: Any, prompt_page: int, reply_page: int) -> None:
        self.prompts = Side(prompt_page, at_end=False)
        self.replies = Side(reply_page, at_end=True)
        self.sides = (self.prompts, self.replies)
        self.layers = [
            Layer(
                _zeros(layer.keys[0].transpose(0, 1), 0),
                _zeros(layer.values[0].transpose(0, 1), 0),
                layer.sliding_window if layer.is_sliding else None,
            )
            for layer in example.layers
        ]
        self._device = self.layers[0].keys.device
        self._slot_bytes = sum(t.shape[1:].numel() * t.element_size() for t in self._tensors())

    @property
    def capacity(self) -> int:
        """The number of slots."""
        return len(self.layers[0].keys)

    @property
    def used(self) -> int:
        """The number of slots in use."""
        return self.prompts.used + self.replies.used

    def limit(self) -> int:
        """The number of slots that memory has room for now."""
        spare = free_memory(self._device) // self._slot_bytes
        return max(self.capacity, int(_MEMORY_SHARE * (self.capacity + spare)))

    def resize(self, capacity: int) -> None:
        """Move to new tensors, a layer at a time, so that the cache is never held twice."""
        spans = [side.span(len(side.pages)) for side in self.sides if side.pages]
        for depth, old in enumerate(self.layers):
            keys, values = (_zeros(t, capacity) for t in old[:2])
            for span in spans:
                keys[span], values[span] = old.keys[span], old.values[span]
            self.layers[depth] = Layer(keys, values, old.window)

    def store(self, side: Side, cache: Any, tokens: range, readers: list[Any]) -> None:
        """Copy the positions `tokens` of a Transformers cache to new pages on `side`."""
        first, count = len(side.pages), side.slots_for(len(tokens)) // side.size
        # A prompt is spread evenly over its pages, so that a step can skip their empty ends.
        each = side.size if side.at_end else math.ceil(len(tokens) / count)
        for start in tokens[::each]:
            end = start + each
            side.pages.append(Page(start, end if side.at_end else min(end, tokens.stop), readers))
        slots = side.slots(range(first, len(side.pages)), self._device)[:, :each].flatten()
        for layer, source in zip(self.layers, cache.layers, strict=True):
            # A sliding layer has only its last tokens, and no row will look at the others.
            missing = source.get_seq_length() - source.keys.shape[2]
            begin = min(max(tokens.start, missing), tokens.stop)
            target = slots[begin - tokens.start : len(tokens)]
            for tensor, states in zip(layer[:2], (source.keys, source.values), strict=True):
                tensor[target] = states[0].transpose(0, 1)[begin - missing :][: len(target)]

    def compact(self) -> None:
        """Free the pages that have no readers, and fill the gaps, so that steps get cheaper."""
        for side in self.sides:
            kept = [index for index, page in enumerate(side.pages) if page.readers]
            gaps = [index for index in range(len(kept)) if not side.pages[index].readers]
            movers = kept[len(kept) - len(gaps) :]
            for gap, mover in zip(gaps, movers, strict=True):
                side.pages[gap] = side.pages[mover]
            del side.pages[len(kept) :]
            if gaps:
                target, source = (side.slots(each, self._device) for each in (gaps, movers))
                for tensor in self._tensors():
                    tensor[target] = tensor[source]

    def remove_overflows(self) -> None:
        """Zero what is not finite. A mask does not hide it from the next trace on its page."""
        for tensor in self._tensors():
            tensor.nan_to_num_(0, 0, 0)

    def _tensors(self) -> Iterator[torch.Tensor]:
        for layer in self.layers:
            yield from (layer.keys, layer.values)


def _zeros(like: torch.Tensor, slots: int) -> torch.Tensor:
    """Room for keys or values. A CPU reads them faster if each head's are together in memory."""
    _, heads, size = like.shape
    if like.is_cpu:
        return like.new_zeros(heads, slots, size).transpose(0, 1)
    return like.new_zeros(slots, heads, size)


def free_memory(device: torch.device) -> int:
    """The bytes that could still be allocated on `device`."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


class Pages(NamedTuple):
    """Consecutive pages of the cache.

    Attributes:
        slots: Where they are in each `Layer`.
        table: For each page: the position of its first token, the position that its tokens end
            before, and the rows that read it.
        size: The number of slots in a page.
        filled: How many slots at the start of each page may hold tokens.
    """

    slots: slice
    table: torch.Tensor
    size: int
    filled: int


class PagedStep:
    """One decoding step, passed to the model as ``paged_step`` in place of a cache.

    Args:
        layers: The cache.
        positions: The position of each row's token.
        slots: Where each row's new key and value go.
        pages: The pages of the prompts, and those of the replies.
        parts: For each row, the indices of its results among those of every page's every reader.
            It is padded with -1.

    Attributes:
        mask: A stand-in for the attention mask, which keeps Transformers from building one.
        unused: The layers that have not yet attended.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        positions: torch.Tensor,
        slots: torch.Tensor,
        pages: Sequence[Pages],
        parts: torch.Tensor,
    ) -> None:
        self._layers, self._positions, self._pages = layers, positions, pages
        self._slots = slots % len(layers[0].keys)
        self._readers = [each.table[:, 2:].flatten() for each in pages]
        # Padding repeats the row's own first result, as zero times another row's NaN is NaN.
        self._parts = torch.where(parts < 0, parts[:, :1], parts).flatten()
        self._padding = (parts < 0)[..., None]
        self._biases: dict[object, list[torch.Tensor]] = {}
        self.mask = positions.new_ones(len(positions), 1, 1, 1, dtype=torch.bool)
        self.unused = set(range(len(layers)))

    def attend(
        self, depth: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: Any
    ) -> torch.Tensor:
        """Store a layer's new keys and values, and attend to everything that each row has read."""
        self.unused.remove(depth)
        layer = self._layers[depth]
        layer.keys.index_copy_(0, self._slots, key.squeeze(2))
        layer.values.index_copy_(0, self._slots, value.squeeze(2))
        # The query heads that share a key head go through together, like successive tokens.
        rows, heads, _, size = key.shape
        grouped = query.reshape(rows, heads, -1, size).transpose(1, 2).contiguous()
        group = grouped.shape[1]
        if (kind := (layer.window, group, heads)) not in self._biases:
            self._biases[kind] = [self._bias(pages, layer, group) for pages in self._pages]

        outputs, weights = [], []
        for pages, readers, bias in zip(
            self._pages, self._readers, self._biases[kind], strict=True
        ):
            count = len(bias)
            queries = grouped.index_select(0, readers).view(count, -1, heads, size)
            keys, values = (t[pages.slots].view(count, pages.size, heads, -1) for t in layer[:2])
            keys, values = keys[:, : pages.filled], values[:, : pages.filled]
            output, weight = _attention((queries, keys, values), bias, scale, group)
            outputs.append(output.reshape(len(readers), group * heads, -1))
            weights.append(weight.reshape(len(readers), -1))
        own = torch.cat(weights).index_select(0, self._parts).view(rows, -1, group * heads)
        shares = own.masked_fill_(self._padding, -torch.inf).softmax(1).view(-1, group * heads, 1)
        results = torch.cat(outputs).index_select(0, self._parts).mul_(shares)
        combined = results.view(rows, -1, group, heads, results.shape[-1]).sum(1)
        return combined.transpose(1, 2).reshape(rows, 1, heads * group, -1)

    def _bias(self, pages: Pages, layer: Layer, group: int) -> torch.Tensor:
        """What to add to the scores, with the shape (pages, heads, readers * group, slots)."""
        table = pages.table[..., None]
        places = table[:, :1] + torch.arange(pages.filled, device=table.device)
        behind = self._positions[table[:, 2:]] - places
        hidden = (behind < 0) | (places >= table[:, 1:2])
        if layer.window:
            hidden |= behind >= layer.window
        bias = layer.keys.new_zeros(len(table), hidden.shape[1], group, pages.filled)
        bias.masked_fill_(hidden[:, :, None], _MASKED)
        return bias.flatten(1, 2)[:, None].expand(-1, layer.keys.shape[1], -1, -1)


def _attention(
    inputs: Sequence[torch.Tensor], bias: torch.Tensor, scale: Any, group: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attention and its log-sum-exp, for queries, keys and values of (pages, tokens, heads, size).

    These are the kernels behind ``scaled_dot_product_attention``, which drops the second result.
    On a CPU, the results may have a row for each tile of readers in place of each page.
    """
    queries, keys, values = inputs
    if queries.is_cpu and (tiles := queries.shape[1] // (TILE * group)) > 1:
        results = [
            _attention(
                (query.unflatten(0, (tiles, -1)), *(t.expand(tiles, *t.shape) for t in cached)),
                mask.unflatten(1, (tiles, -1)).transpose(0, 1),
                scale,
                group,
            )
            for mask, query, *cached in zip(bias, *inputs, strict=True)
        ]
        outputs, weights = zip(*results, strict=True)
        return results[0] if len(results) == 1 else (torch.cat(outputs), torch.cat(weights))
    queries, keys, values = queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2)
    if queries.is_cpu:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        output, weight = kernel(queries, keys, values, attn_mask=bias, scale=scale)
    else:
        kernel = torch.ops.aten._scaled_dot_product_efficient_attention
        output, padded, *_ = kernel(queries, keys, values, bias, True, scale=scale)
        weight = padded[..., : queries.shape[2]]
    return output.transpose(1, 2), weight.transpose(1, 2)


@functools.cache
def install_attention(name: str) -> None:
    """Have Transformers' attention function `name` accept ``paged_step``.

    Other calls reach it unchanged. This way, a model that the user loaded needs no new setting.
    """
    AttentionInterface.register(name, functools.partial(_dispatch, ALL_ATTENTION_FUNCTIONS[name]))


def _dispatch(
    usual: Callable[..., Any], *inputs: Any, paged_step: PagedStep | None = None, **options: Any
) -> Any:
    if paged_step is None:
        return usual(*inputs, **options)
    module, query, key, value, mask = inputs
    extras = [
        name for name in ("position_bias", "softcap", "s_aux") if options.get(name) is not None
    ]
    if extras or (mask is not None and mask is not paged_step.mask):
        raise NotImplementedError(f"its attention uses {', '.join(extras) or 'a mask of its own'}")
    return paged_step.attend(module.layer_idx, query, key, value, options.get("scaling")), None
