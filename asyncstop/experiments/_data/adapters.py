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


def library(name: str, *, extra: str) -> Any:
    """The module that reads some kind of data.

    Raises:
        SetupError: It is not installed.
    """
    try:
        return import_module(name)
    except ImportError:
        raise SetupError(
            f'reading this needs {name}: run `pip install ".[{extra}]"` in a clone of asyncstop'
        ) from None


def dataset_rows(spec: str, split: str | None = None) -> Iterator[tuple[str, Any]]:
    """The rows of the data set ``NAME`` or ``NAME:SUBSET``, of its usual split by default.

    Raises:
        SetupError: The library is not installed, or cannot fetch it.
    """
    name, _, subset = spec.lower().partition(":")
    repository, usual, usual_split = DATASETS[name]
    datasets = library("datasets", extra="datasets")
    try:
        rows = datasets.load_dataset(repository, subset or usual, split=split or usual_split)
    except Exception as error:  # It passes on those of the Hub's client, Arrow and the disk.
        raise SetupError(f"cannot load {repository}: {error!s:.500}") from error
    for number, row in enumerate(rows, 1):
        if name == "mmlu":
            row["gold_index"] = row.pop("answer")
        yield f"row {number}", row
