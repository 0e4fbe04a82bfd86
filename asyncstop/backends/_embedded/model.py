"""Loads a Transformers model, and hides how architectures differ in what they are fed."""

import copy
import inspect
import itertools
import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.utils.hub import cached_file

from asyncstop.backends._embedded import attention, packing
from asyncstop.backends._embedded.placement import MIXED, Placement
from asyncstop.backends._embedded.rows import Prompt
from asyncstop.errors import SetupError

_PROBE = [3, 4, 5, 6]
"""Tokens that any vocabulary has, for finding out how a model behaves."""


def download(name: str, commit: str) -> None:
    """Fetch a Hub model's weights ahead of `load`, which unlike this cannot be abandoned."""
    fetch = partial(cached_file, name, revision=commit, _raise_exceptions_for_missing_entries=False)
    if not fetch("model.safetensors") and (index := fetch("model.safetensors.index.json")):
        for shard in sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values())):
            fetch(shard)


def load(
    model: Any, tokenizer: Any, revision: str | None, placement: Placement | None
) -> "Network":
    """Load whichever of `model` and `tokenizer` is a name or a folder.

    `placement` is None for a model that is loaded already.
    """
    # Left unset, trust_remote_code asks on the terminal.
    if tokenizer is None:
        name = model if isinstance(model, str) else model.name_or_path
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    elif isinstance(tokenizer, str):
        tokenizer = AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=False)
    splits_attention = False
    if placement:
        dtype = "auto" if placement.precision == MIXED else placement.precision
        model = AutoModelForCausalLM.from_pretrained(
            model, revision=revision, dtype=dtype, trust_remote_code=False
        )
        model.to(placement.device)
        if placement.on_cpu and not getattr(model, "is_quantized", False):
            (packing.pack_mixed if placement.precision == MIXED else packing.pack)(model)
            splits_attention = attention.install(model)
    elif any(module.training for module in model.modules()):
        # Dropout must be off, and the model is the user's: switch a twin that shares its weights.
        weights = itertools.chain(model.parameters(), model.buffers())
        model = copy.deepcopy(model, {id(tensor): tensor for tensor in weights}).eval()
    return Network(model, tokenizer, splits_attention)


def first_tokens(cache: Any, count: int) -> Any:
    """A view of the start of `cache`, which can be extended without changing it."""
    view = copy.copy(cache)
    view.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in view.layers:
        layer.keys, layer.values = layer.keys[..., :count, :], layer.values[..., :count, :]
    return view


class Network:
    """A causal model with its tokenizer.

    Attributes:
        context: The most tokens that a prompt and its reply may hold together.
        ends: The tokens that end a reply.
        rescales_at: The length past which LongRoPE encodes every position anew, or None.
        takes_positions: Whether the model can be told each token's position, from 0.
        pads: Whether rows of different lengths can share a batch, padded on the left.
        keeps_all: Whether it pads, and every layer keeps every token, so a cache can be cut short.
        shares_prompts: Whether it takes ``shared_prompts``, so rows need no copy of their prompt.
    """

    def __init__(self, model: Any, tokenizer: Any, splits_attention: bool) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self.device: torch.device = model.device
        # An adapter or a compiled model forwards its arguments to the real one inside it.
        inner = next(m for m in model.modules() if hasattr(type(m), "can_generate"))
        self._accepts = inspect.signature(inner.forward).parameters
        self._cache_name = "cache" if "cache" in self._accepts else "past_key_values"

        config = model.config.get_text_config(decoder=True)
        limits = (getattr(config, name, 0) for name in ("max_position_embeddings", "max_seq_len"))
        self.context: int = next((n for n in limits if n and n > 0), sys.maxsize)
        ends = getattr(model, "generation_config", config).eos_token_id
        self.ends = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id}
        rope = getattr(config, "rope_parameters", None) or {}
        self.rescales_at: int | None = None
        if rope.get("rope_type") == "longrope":
            self.rescales_at = rope["original_max_position_embeddings"]

        # Some models number their tokens from 2, and so must be left to number them.
        plain, cache = self.forward([_PROBE], None)
        self.takes_positions = "position_ids" in self._accepts and plain.allclose(
            self.forward([_PROBE], None, position_ids=[range(len(_PROBE))])[0], atol=0.01
        )
        self.pads = (
            self.takes_positions
            and cache is not None
            and all(
                type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and layer.is_initialized
                for layer in cache.layers
            )
            # These two take a row's length from the width of the batch.
            and self.rescales_at is None
            and not getattr(config, "attention_chunk_size", None)
        )
        self.keeps_all = self.pads and not any(layer.is_sliding for layer in cache.layers)
        self.shares_prompts = splits_attention and self.keeps_all and self._can_share(plain, cache)

    def _can_share(self, plain: torch.Tensor, cache: Any) -> bool:
        """Try it, since some models rework their keys between the cache and the attention."""
        *prompt, last = _PROBE
        shared = attention.SharedPrompts([first_tokens(cache, len(prompt))], [1])
        try:
            split, _ = self.forward(
                [[last]],
                first_tokens(cache, 0),
                position_ids=[[len(prompt)]],
                shared_prompts=shared,
            )
        except Exception:
            return False
        # Half precision alone moves a logprob by a few hundredths.
        return bool((split - plain).abs().mean() < 0.1 * plain.std())

    @torch.inference_mode()
    def forward(
        self,
        ids: Any,
        cache: Any,
        shared_prompts: attention.SharedPrompts | None = None,
        **inputs: Any,
    ) -> tuple[torch.Tensor, Any]:
        """Each row's next-token logprobs, and the cache if it is of a kind that we can use."""
        inputs = {name: torch.as_tensor(rows, device=self.device) for name, rows in inputs.items()}
        if cache is not None:
            inputs[self._cache_name] = cache
        if shared_prompts:
            inputs["shared_prompts"] = shared_prompts
        if "logits_to_keep" in self._accepts:
            inputs["logits_to_keep"] = 1
        ids = torch.tensor(ids, device=self.device)
        output = self._model(input_ids=ids, use_cache=True, return_dict=True, **inputs)
        cache = output.get(self._cache_name)
        logprobs = output.logits[:, -1].float().log_softmax(-1)
        # A cache of the model's own kind may hold state that reordering its rows would miss.
        return logprobs, cache if type(cache) is DynamicCache else None

    def encode(self, prompt: Prompt) -> tuple[int, ...]:
        """The prompt's tokens.

        Raises:
            SetupError: The chat template refuses the messages, or they leave no room for a reply.
        """
        messages, templated = prompt.messages, bool(self._tokenizer.chat_template)
        if templated:
            options = prompt.settings.chat_template_kwargs or {}
            try:
                text = self._tokenizer.apply_chat_template(
                    messages, add_generation_prompt=True, tokenize=False, **options
                )
            except Exception as error:
                raise SetupError(f"the chat template refused the messages: {error}") from error
        elif len(messages) == 1:
            text = messages[0]["content"]
        else:
            turns = [f"{message['role'].title()}: {message['content']}" for message in messages]
            text = "\n\n".join([*turns, "Assistant:"])
        ids = self._tokenizer.encode(text, add_special_tokens=not templated, verbose=False)
        if not ids:
            raise SetupError("the prompt is empty")
        if len(ids) >= self.context:
            raise SetupError(
                f"the prompt has {len(ids)} tokens, which leaves no room for a reply in the "
                f"model's context of {self.context}"
            )
        return tuple(ids)

    def decode(self, ids: list[int]) -> str:
        """The text of `ids`, without special tokens."""
        text: str = self._tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text
