"""Run a model of natural language inference off the event loop.

One thread loads and runs the models for the whole process. So a model loads once, many runs do not
fight over the cores, and a comparison that is cancelled before its turn never starts.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import anyio
from anyio.lowlevel import RunVar

from asyncstop.errors import SetupError

_MAX_TOKENS = 512

_thread = ThreadPoolExecutor(1, thread_name_prefix="asyncstop-nli")
_turn: RunVar[anyio.CapacityLimiter] = RunVar("asyncstop.nli")


class Inference(NamedTuple):
    """The chances that a premise implies a hypothesis, and that it rules it out."""

    entailment: float
    contradiction: float


async def infer(model: str, pairs: Sequence[tuple[str, str]]) -> list[Inference]:
    """Return what `model` makes of each premise and hypothesis.

    Raises:
        SetupError: The model cannot be loaded.
    """
    if (turn := _turn.get(None)) is None:
        _turn.set(turn := anyio.CapacityLimiter(1))
    async with turn:
        job = _thread.submit(lambda: _load(model).infer(pairs))
        try:
            return await anyio.to_thread.run_sync(job.result, abandon_on_cancel=True)
        finally:
            job.cancel()


class _Classifier:
    def __init__(self, name: str) -> None:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        # Left unset, trust_remote_code asks on the terminal.
        self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self._model = AutoModelForSequenceClassification.from_pretrained(
            name, trust_remote_code=False
        )
        labels = {label.lower(): index for index, label in self._model.config.id2label.items()}
        if not labels.keys() >= set(Inference._fields):
            raise ValueError(f"its labels are {list(labels)}, not entailment and contradiction")
        self._columns = [labels[label] for label in Inference._fields]

    def infer(self, pairs: Sequence[tuple[str, str]]) -> list[Inference]:
        import torch

        inputs = self._tokenizer(
            list(pairs),
            padding=True,
            truncation=True,
            max_length=_MAX_TOKENS,
            split_special_tokens=True,  # A reply's "[SEP]" is text.
            return_tensors="pt",
        )
        with torch.inference_mode():
            chances = self._model(**inputs).logits.softmax(-1)[:, self._columns]
        return [Inference(*row) for row in chances.tolist()]


@cache
def _load(name: str) -> _Classifier:
    try:
        return _Classifier(name)
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot load {name!r} as a local judge: {error}") from error
