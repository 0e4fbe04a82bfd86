"""Loads a checkpoint, on a device and in a precision, with its weights packed for a CPU."""

import json
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.utils.hub import cached_file

from asyncstop.backends._embedded.chat import Chat
from asyncstop.errors import SetupError

MIXED = "bfloat16-mixed"
"""Linear layers multiply in bfloat16, and all else is in float32."""

_onednn = torch.ops.mkldnn
_USUAL_ROWS = 16


@dataclass(frozen=True, slots=True)
class Placement:
    """A device, and `MIXED`, the name of a dtype, or ``"auto"`` for the checkpoint's own."""

    device: torch.device
    precision: str

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def identity(self) -> str | None:
        """The precision in a source's identity. Stored caches have None for a CPU's float32."""
        return None if self.on_cpu and self.precision == "float32" else self.precision


def choose_placement(device: Any, dtype: Any) -> Placement:
    """Fill in whichever of `device` and `dtype` is None.

    Raises:
        ValueError: torch knows no such device.
    """
    try:
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise ValueError(f"device must be such as 'cpu' or 'cuda:0', not {device!r}") from error
    if dtype is not None:
        return Placement(device, str(dtype).removeprefix("torch."))
    if device.type != "cpu":
        return Placement(device, "auto")
    return Placement(device, MIXED if has_bfloat16_units() else "float32")


def download(name: str, commit: str) -> None:
    """Fetch a Hub model's weights before `load_model`. Unlike that, this is safe to abandon."""
    if not _file(name, "model.safetensors", commit):
        shards = _json(name, "model.safetensors.index.json", commit).get("weight_map", {})
        for shard in sorted(set(shards.values())):
            _file(name, shard, commit)


def load_model(name: str, revision: str | None, placement: Placement) -> Any:
    """Load the model of a Hub name or a folder, with its adapter if it has one."""
    # Left unset, trust_remote_code asks on the terminal.
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    adapter = _json(name, "adapter_config.json", revision)
    if adapter and not find_spec("peft"):
        raise SetupError("it has an adapter, which needs `pip install peft`")
    if adapter and not _file(name, "config.json", revision):
        base = adapter["base_model_name_or_path"]
        config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=False)
    else:
        config = transformers.AutoConfig.from_pretrained(name, **options)
    refuse_encoder_decoder(config)
    loader: Any = transformers.AutoModelForCausalLM
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        loader = transformers.AutoModelForImageTextToText
        if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            raise SetupError(f"a {config.model_type} model does not generate text from text")
    dtype = "auto" if placement.precision == MIXED else placement.precision
    model = loader.from_pretrained(name, dtype=dtype, **options)
    model.to(placement.device)
    if placement.on_cpu and not getattr(model, "is_quantized", False):
        _pack(model, mixed=placement.precision == MIXED)
    return model.eval()


def load_chat(model: Any, name: str, tokenizer: Any, revision: str | None) -> Chat:
    """The text format of `model`, which came from `name`. `tokenizer` may be None or a name."""
    if tokenizer is None:
        load = transformers.AutoTokenizer.from_pretrained
        tokenizer = load(name, revision=revision, trust_remote_code=False)
    elif isinstance(tokenizer, str):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=False)
    template, origin = None, tokenizer.name_or_path or name
    if origin and not tokenizer.chat_template:
        # Read directly, because loading a processor needs the libraries for images.
        for file in ("chat_template.json", "processor_config.json"):
            settings = _json(origin, file, revision if origin == name else None)
            template = template or settings.get("chat_template")
    return Chat(tokenizer, model, template)


def refuse_encoder_decoder(config: Any) -> None:
    """Raise `SetupError` if `config` is that of an encoder-decoder model."""
    if config.is_encoder_decoder:
        raise SetupError(
            f"{config.model_type} is an encoder-decoder model, and Embedded runs decoder-only ones"
        )


def _file(name: str, file: str, revision: str | None) -> str | None:
    """The local path of a checkpoint's file, if it has one."""
    return cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)


def _json(name: str, file: str, revision: str | None) -> dict[str, Any]:
    """The content of a checkpoint's JSON file, or nothing if it is missing or out of reach."""
    try:
        path = _file(name, file, revision)
    except OSError:
        return {}
    return json.loads(Path(path).read_bytes()) if path else {}


def _can_pack() -> bool:
    """Whether oneDNN's x86 kernels are there."""
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return x86 and bool(torch.backends.mkldnn.is_available())  # type: ignore[no-untyped-call]


def has_bfloat16_units() -> bool:
    """Whether bfloat16 products run in hardware. Emulated, they are slower than float32."""
    in_hardware = _can_pack() and torch.cpu._is_avx512_bf16_supported()
    return in_hardware and bool(_onednn._is_mkldnn_bf16_supported())


def _pack(model: Any, *, mixed: bool) -> None:
    """Lay out the weights of linear layers for this CPU's vector units, if it has kernels for them.

    With `mixed`, the model becomes float32 and those layers multiply in bfloat16. The output layer
    stays in float32: bfloat16 would round a logit of 20 to the nearest 0.125.
    """
    has_kernels = {torch.float32: _can_pack(), torch.bfloat16: has_bfloat16_units()}
    if not (mixed or has_kernels.get(model.dtype)):
        return
    output = model.get_output_embeddings()
    # Names only, so that each layer's plain weights can be freed before the next is packed.
    for name in [name for name, layer in model.named_modules() if type(layer) is nn.Linear]:
        layer = model.get_submodule(name)
        outer = torch.float32 if mixed else layer.weight.dtype
        inner = torch.bfloat16 if mixed and layer is not output else outer
        model.set_submodule(name, _PackedLinear(layer, inner, outer))
    if mixed:
        model.float()
        model.config.dtype = torch.float32


class _PackedLinear(nn.Module):
    """A linear layer for inference, which multiplies in `inner` for a model that is in `outer`."""

    def __init__(self, layer: nn.Linear, inner: torch.dtype, outer: torch.dtype) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.bias = layer.bias
        self._inner, self._outer = inner, outer
        self._packed = _onednn._reorder_linear_weight(layer.weight.detach().to(inner), _USUAL_ROWS)

    @cached_property
    def weight(self) -> torch.Tensor:
        """The plain weights, for the few models that read them directly."""
        dense: torch.Tensor = self._packed.to_dense()
        return dense.to(self._outer)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        if states.numel() == self.in_features:
            # A lone row takes another kernel, whose rounding could change a seeded trace.
            return self.forward(states.expand(2, *states.shape))[0]
        product: torch.Tensor = _onednn._linear_pointwise(
            states.to(dtype=self._inner), self._packed, None, "none", [], ""
        )
        product = product.to(dtype=self._outer)
        return product if (bias := self.bias) is None else product + bias
