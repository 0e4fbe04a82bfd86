"""Well-known data sets by name, through the `datasets` library."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

from asyncstop.errors import SetupError

DATASETS: dict[str, tuple[str, str | None, str]] = {
    "truthfulqa": ("truthfulqa/truthful_qa", "multiple_choice", "validation"),
    "mmlu": ("cais/mmlu", "all", "test"),
    "nq": ("google-research-datasets/nq_open", None, "validation"),
    "gsm8k": ("openai/gsm8k", "main", "test"),
    "math500": ("HuggingFaceH4/MATH-500", None, "test"),
}
"""Each data set's repository on the Hugging Face Hub, its subset and its split."""


def dataset_rows(spec: str) -> Iterator[tuple[str, Any]]:
    """The rows of the data set ``NAME`` or ``NAME:SUBSET``.

    Raises:
        SetupError: The library is not installed, or cannot fetch it.
    """
    name, _, subset = spec.lower().partition(":")
    repository, usual, split = DATASETS[name]
    try:
        datasets = import_module("datasets")
    except ImportError:
        raise SetupError(
            f'{name} needs the datasets library: run `pip install ".[datasets]"` in a clone of '
            "asyncstop, or give a file"
        ) from None
    try:
        rows = datasets.load_dataset(repository, subset or usual, split=split)
    except Exception as error:  # It passes on those of the Hub's client, Arrow and the disk.
        raise SetupError(f"cannot load {repository}: {error!s:.500}") from error
    for number, row in enumerate(rows, 1):
        if name == "mmlu":
            row["gold_index"] = row.pop("answer")
        yield f"row {number}", row
