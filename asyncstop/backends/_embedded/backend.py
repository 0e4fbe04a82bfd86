"""A model in this process, through Transformers."""

import dataclasses
import hashlib
import os
import uuid
from collections.abc import AsyncIterator
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from asyncstop._checks import whole
from asyncstop._typed import VotingMethods
from asyncstop.backends._embedded.engine import Engine, Prompt, Row, Settings, holding_exit
from asyncstop.errors import SetupError
from asyncstop.sources import (
    Chunk,
    DescribedSource,
    IfSupported,
    Messages,
    Profile,
    SourceInfo,
    TraceRequest,
    as_messages,
    estimate_tokens,
    is_greedy,
)

if TYPE_CHECKING:
    from asyncstop.backends._embedded.decoder import Decoder
    from asyncstop.backends._embedded.loading import Placement

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class Embedded(VotingMethods):
    """Runs a causal language model in this process, with no server.

    A prompt is read once for all its traces. Live traces are decoded as one batch on a thread,
    new ones join between steps, and a cancelled one gives up its row at the next step.

    ``async with`` loads the model on entry and frees it on exit. Without it, the first trace loads
    the model, and the thread ends whenever no trace is left.

    Args:
        model: A Hugging Face Hub name, a folder, or a loaded model, which is left unchanged. Code
            from a model's repository is never run; load such a model yourself.
        revision: The Hub branch, tag or commit. For a loaded model, your own label for its
            weights, without which cached replies are not shared with another `Embedded`.
        tokenizer: A name, a folder or a loaded tokenizer. By default, the model's own.
        device: By default ``"cuda"`` if there is one, else ``"cpu"``.
        dtype: By default the checkpoint's own on a GPU, and float32 on a CPU. An x86 CPU with
            ``avx512_bf16`` then multiplies in bfloat16 in all linear layers but the output one,
            unless you ask for ``"float32"``.
        max_batch: The most traces that are decoded at once; the rest wait. By default as many as
            free memory holds, up to 256 on a GPU and 32 on a CPU.

    Attributes:
        model: The model's name.

    Raises:
        SetupError: torch or transformers is not installed or, on entry, the model cannot be loaded.
    """

    def __init__(
        self,
        model: Any = DEFAULT_MODEL,
        *,
        revision: str | None = None,
        tokenizer: Any = None,
        device: Any = None,
        dtype: Any = None,
        max_batch: int | None = None,
    ) -> None:
        if missing := [name for name in ("torch", "transformers", "psutil") if not find_spec(name)]:
            raise SetupError(
                f"the embedded model needs {' and '.join(missing)}: run "
                '`pip install ".[embedded]"` in a clone of asyncstop, or use a server '
                "(OpenAICompatible, or --base-url on the command line)"
            )
        if max_batch is not None:
            whole("max_batch", max_batch)
        model, tokenizer = (
            os.path.expanduser(given) if isinstance(given, str | os.PathLike) else given
            for given in (model, tokenizer)
        )
        self._commit: str | None = None
        if isinstance(model, str):
            self.model: str = model
        elif not hasattr(model, "can_generate"):
            raise TypeError(f"model must be a name, a folder or a loaded model, not {model!r}")
        elif device is not None or dtype is not None:
            raise ValueError(f"a loaded model is used as it is; remove {device=} and {dtype=}")
        elif tokenizer is None and not model.name_or_path:
            raise ValueError(f"this {type(model).__name__} has no name, so it needs tokenizer=")
        else:
            self.model = model.name_or_path or type(model).__name__
            # Its weights may have been trained since it was loaded, so its name proves nothing.
            self._commit = revision or uuid.uuid4().hex
        self._given = model
        self._revision = revision
        self._tokenizer = tokenizer
        self._device = device
        self._dtype = dtype
        self._max_batch = max_batch
        self._profile = Profile()
        self._engine = Engine(self._load)

    def __repr__(self) -> str:
        return f"Embedded({self.model!r})"

    async def __aenter__(self) -> Self:
        await self._engine.ready()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Fail any trace that is left and free the model, which a later trace would load again.

        This waits for the decoding step in progress, even if it is cancelled.
        """
        engine, self._engine = self._engine, Engine(self._load)
        await engine.aclose()

    def chat(self, messages: Messages, **settings: Any) -> DescribedSource:
        """A source of replies to `messages`. A setting of None means its default.

        Before the model is loaded, the first call blocks to import torch and to look up the
        revision on the Hub.

        Args:
            messages: A user's message, or a conversation in OpenAI's format with text only.
            **settings: ``temperature`` (1), ``top_p`` (1), ``top_k`` (0, no limit), ``max_tokens``
                or ``max_completion_tokens`` (the checkpoint's limit, or the rest of the context),
                ``stop`` (one or more strings, left out of the reply), ``system`` (a system prompt),
                ``chat_template_kwargs`` and ``continue_final_message`` (go on with the last
                message, which begins the reply; the trace holds what the model adds).

        Raises:
            TypeError: A setting is unknown.
            ValueError: A setting is out of range, or a message is not text.
            SetupError: There is no such model.
        """
        settings = {
            name: value
            for name, value in settings.items()
            if not isinstance(value, IfSupported | None)
        }
        turns = [_as_text(turn) for turn in as_messages(messages, settings.pop("system", None))]
        if "max_completion_tokens" in settings:
            settings["max_tokens"] = settings.pop("max_completion_tokens")
        for name in ("continue_final_message", "add_generation_prompt"):
            if name in settings:
                options = settings.get("chat_template_kwargs", {})
                settings["chat_template_kwargs"] = {**options, name: settings.pop(name)}
        known = [field.name for field in dataclasses.fields(Settings)]
        if unknown := [name for name in settings if name not in known]:
            raise TypeError(
                f"the embedded model has no setting {', '.join(unknown)}; "
                f"it takes {', '.join(known)}"
            )
        prompt = Prompt(turns, Settings(**settings))
        revision, placement = self._resolve(), self._placement
        self._profile.saturated = (
            placement.on_cpu if placement else self._given.device.type == "cpu"
        )
        info = SourceInfo(
            model=self.model,
            greedy=is_greedy(settings),
            prompt_tokens=estimate_tokens(sum(len(turn["content"]) for turn in prompt.messages)),
            identity={
                "backend": "embedded",
                "model": self.model,
                "revision": revision,
                "tokenizer": getattr(self._tokenizer, "name_or_path", self._tokenizer),
                "dtype": placement and placement.identity,
                "messages": prompt.messages,
                "settings": dataclasses.asdict(prompt.settings),
            },
            max_tokens=prompt.settings.max_tokens,
            profile=self._profile,
        )
        return DescribedSource(partial(self._stream, prompt), info)

    def _profiles(self) -> list[Profile]:
        return [self._profile]

    async def _stream(self, prompt: Prompt, request: TraceRequest) -> AsyncIterator[Chunk]:
        row = Row(prompt, request)
        try:
            await self._engine.submit(row)
            while not (chunk := await row.get()).finish_reason:
                yield chunk
            yield chunk
        finally:
            row.closed = True

    @cached_property
    def _placement(self) -> "Placement | None":
        """None for a loaded model, which stays as it is."""
        from asyncstop.backends._embedded.loading import choose_placement

        return choose_placement(self._device, self._dtype) if isinstance(self._given, str) else None

    def _resolve(self) -> str:
        """What names these exact weights: a commit, or a digest of a folder's listing."""
        if self._commit is None and Path(self.model).is_dir():
            files = sorted(path for path in Path(self.model).iterdir() if path.is_file())
            listing = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
            self._commit = hashlib.sha256(repr(listing).encode()).hexdigest()
        elif self._commit is None:
            from huggingface_hub import hf_hub_download

            try:
                config = hf_hub_download(self.model, "config.json", revision=self._revision)
            except Exception as error:
                at = f" at revision {self._revision!r}" if self._revision else ""
                raise SetupError(
                    f"{self.model!r} is not a folder, nor a Transformers model that the Hugging "
                    f"Face Hub gives{at}: {_gist(error)}"
                ) from error
            self._commit = Path(config).parent.name
        return self._commit

    def _load(self) -> "Decoder":
        commit = self._resolve() if isinstance(self._given, str) else None
        try:
            from asyncstop.backends._embedded.decoder import Decoder
            from asyncstop.backends._embedded.loading import download, load_chat, load_model

            if commit and not Path(self.model).is_dir():
                download(self.model, commit)
            with holding_exit():
                model = self._given
                if self._placement:
                    model = load_model(self.model, commit, self._placement)
                name = self.model if self._placement else model.name_or_path
                chat = load_chat(model, name, self._tokenizer, commit)
                return Decoder(model, chat, self._max_batch)
        except Exception as error:
            raise SetupError(f"could not load {self.model!r}: {_gist(error)}") from error


def _as_text(message: dict[str, Any]) -> dict[str, Any]:
    """`message` with its content as one string, which is what chat templates expect."""
    content = message.get("content") or ""
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        content = "\n".join(part["text"] for part in content)
    if not (isinstance(content, str) and isinstance(message.get("role"), str)):
        raise ValueError(f"each message needs a role and text content, not {message!r:.200}")
    return {**message, "content": content}


def _gist(error: Exception) -> str:
    """The start of an error's message, on one line."""
    return " ".join(str(error).split())[:300] or repr(error)
