"""Where a model runs, and in what precision."""

from dataclasses import dataclass
from typing import Any

import torch

from asyncstop.backends._embedded.packing import has_bfloat16_units

MIXED = "bfloat16-mixed"
"""Linear layers multiply in bfloat16, and all else is in float32."""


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
