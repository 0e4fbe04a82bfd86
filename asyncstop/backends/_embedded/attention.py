"""Attention on a CPU for rows that share prompts, of which there is only one copy.

A row attends to its prompt and to its reply separately, and the two results are weighed together,
as in Hydragen (Juravsky et al., arXiv 2402.05099). No padding enters a sum, so a row's numbers do
not depend on its neighbours. That matters in mixed precision, where the least difference can flip
a rounding, and in the end a sampled token.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, TypeVar

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

T = TypeVar("T")

_NAME = "asyncstop_shared_prompts"
_TILE = 4
"""How many rows read a prompt together. It is fixed, because rounding varies with the number."""

# Unlike the public function, this also gives the log of each query's total weight.
_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


class SharedPrompts:
    """Passed to the model as ``shared_prompts``, when its own cache holds only the replies.

    Args:
        caches: The cache of each row's prompt.
        lengths: The length of each row's reply, with the token that is being read.
    """

    def __init__(self, caches: Sequence[Any], lengths: Sequence[int]) -> None:
        self.prompts = list(_stretches(caches))
        self.replies = list(_stretches(lengths))


def install(model: Any) -> bool:
    """Have `model` use this attention if it can, and say whether it now does."""
    if model.config._attn_implementation != "sdpa" or not model.is_backend_compatible():
        return False
    model.set_attn_implementation(_NAME)
    return True


def _attend(
    module: Any,
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    attention_mask: torch.Tensor | None,
    shared_prompts: SharedPrompts | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if shared_prompts is None:
        return sdpa_attention_forward(module, query, keys, values, attention_mask, **options)
    if attention_mask is not None or options.get("position_bias") is not None:
        raise NotImplementedError("a mask or a bias cannot be split between prompt and reply")
    # The heads that share a key go through together, as if they were successive tokens.
    query = query.reshape(len(query), keys.shape[1], -1, query.shape[-1])
    scale = options.get("scaling")
    prompts = [
        _attend_to_prompt(query[rows], cache.layers[module.layer_idx], scale)
        for rows, cache in shared_prompts.prompts
    ]
    replies = [
        _attention(query[rows], keys[rows, :, -length:], values[rows, :, -length:], scale=scale)
        for rows, length in shared_prompts.replies
    ]
    prompt, prompt_weight = map(torch.cat, zip(*prompts, strict=True))
    reply, reply_weight = map(torch.cat, zip(*replies, strict=True))
    shares = torch.stack([prompt_weight, reply_weight], -1).softmax(-1)
    output = prompt * shares[..., :1] + reply * shares[..., 1:]
    return output.to(query.dtype).reshape(len(query), 1, -1, output.shape[-1]), None


def _attend_to_prompt(query: torch.Tensor, layer: Any, scale: float | None) -> list[torch.Tensor]:
    rows = len(query)
    padded = torch.nn.functional.pad(query, (0, 0, 0, 0, 0, 0, 0, -rows % _TILE))
    tiles = torch.unflatten(padded, 0, (-1, _TILE)).transpose(1, 2).flatten(2, 3)
    keys, values = (part.expand(len(tiles), -1, -1, -1) for part in (layer.keys, layer.values))
    return [
        result.unflatten(2, (_TILE, -1)).transpose(1, 2).flatten(0, 1)[:rows]
        for result in _attention(tiles, keys, values, scale=scale)
    ]


def _stretches(items: Sequence[T]) -> Iterator[tuple[slice, T]]:
    """Each stretch of equal neighbours: where it is, and the item."""
    start = 0
    for item, stretch in groupby(items):
        end = start + len(list(stretch))
        yield slice(start, end), item
        start = end


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, sdpa_mask)
