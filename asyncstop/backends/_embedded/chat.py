"""Messages to tokens and tokens to text, as a checkpoint's template and settings define them."""

import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, permutations
from typing import Any

from asyncstop.answers.replies import REASONING_MARKS
from asyncstop.backends._embedded.engine import Prompt
from asyncstop.errors import SetupError

_MARKER = "QZXJ"
"""Added to a message, to find where the chat template puts it."""

_REASONING_TAG = re.compile(r"[<\[].*(?:think|thought|reason).*[>\]]", re.IGNORECASE)
_CLOSES = re.compile("/|end|stop|close", re.IGNORECASE)

_CONTEXT_NAMES = (
    "max_position_embeddings",
    "max_seq_len",
    "max_sequence_length",
    "max_target_positions",
    "seq_length",
)


@dataclass(frozen=True, slots=True)
class Encoded:
    """A prompt as the model reads it.

    Attributes:
        ids: Its tokens.
        opener: The tag of a reasoning block that it leaves open, or an empty string.
        limit: The most tokens that the prompt and its reply may have together.
        stop: The strings that end the reply.
    """

    ids: tuple[int, ...]
    opener: str
    limit: int
    stop: Sequence[str]


class Chat:
    """A checkpoint's text format.

    Args:
        tokenizer: Its tokenizer.
        model: Its model, whose configuration gives the context length and how replies end.
        processor_template: The chat template of its processor, for a tokenizer that has none.

    Attributes:
        context: The model's context length in tokens.
        ends: The tokens that end a reply.
    """

    def __init__(self, tokenizer: Any, model: Any, processor_template: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._processor_template = processor_template
        self._generation = getattr(model, "generation_config", None)
        self._special = cache(lambda token: _special_text(tokenizer, token))
        self._own_tags = self._reasoning_tags()
        config = model.config.get_text_config(decoder=True)
        self.context = _context_length(config)
        stated = (getattr(part, "eos_token_id", None) for part in (self._generation, config))
        ends = next((ends for ends in stated if ends not in (None, [])), tokenizer.eos_token_id)
        self.ends = {*_as_list(ends), *self._end_of_turn()}

    def encode(self, prompt: Prompt) -> Encoded:
        """Apply the chat template to `prompt`, and tokenize it.

        Raises:
            SetupError: The template refuses the messages, or they leave no room for a reply.
        """
        settings, options = prompt.settings, prompt.settings.chat_template_kwargs or {}
        try:
            text, after = self._render(prompt.messages, options)
        except Exception as error:
            raise SetupError(f"the chat template refused the messages: {error}") from error
        # A tokenizer's template writes every special token. A processor's may leave out the first.
        first = self._tokenizer.bos_token
        complete = self._tokenizer.chat_template or (first and text.startswith(first))
        ids = self._tokenizer.encode(text, add_special_tokens=not complete, verbose=False)
        if not ids:
            raise SetupError("the prompt is empty")
        new_tokens = settings.max_tokens or getattr(self._generation, "max_new_tokens", None)
        length = getattr(self._generation, "max_length", None) or sys.maxsize
        limit = min(self.context, len(ids) + new_tokens if new_tokens else length)
        if len(ids) >= limit:
            cause = "context" if len(ids) >= self.context else "max_length (set max_tokens)"
            raise SetupError(
                f"the prompt has {len(ids)} tokens, which leaves no room for a reply in the "
                f"model's {cause} of {limit}"
            )
        after = self._with_usual_tags(after)
        still_open = (tag for tag, closer in REASONING_MARKS if tag in after.split(closer)[-1])
        stop = [*settings.stop, *_as_list(getattr(self._generation, "stop_strings", None))]
        return Encoded(tuple(ids), next(still_open, ""), limit, stop)

    def reply(self, prompt: Encoded) -> "Reply":
        """A new reply to `prompt`. It shows only the special tokens of reasoning and of stops."""
        wanted = [*prompt.stop, *self._own_tags, *(tag for pair in REASONING_MARKS for tag in pair)]

        def is_shown(token: int) -> bool:
            text = self._special(token)
            return not text or any(text in each or text.startswith(each) for each in wanted)

        def decode(ids: list[int]) -> str:
            shown = list(filter(is_shown, ids))
            text = self._tokenizer.decode(shown, clean_up_tokenization_spaces=False)
            return self._with_usual_tags(text)

        return Reply(decode, list(map(self._with_usual_tags, prompt.stop)), prompt.opener)

    def token_text(self, token: int) -> str:
        """The text of `token` after another, so with any leading space. An end token has none."""
        if token in self.ends:
            return ""
        decode = partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
        before = self._tokenizer.encode("a", add_special_tokens=False)
        text: str = decode([*before, token]).removeprefix(decode(before))
        return text

    def _with_usual_tags(self, text: str) -> str:
        for own, usual in self._own_tags.items():
            text = text.replace(own, usual)
        return text

    def _render(self, messages: list[dict[str, Any]], options: Any) -> tuple[str, str]:
        """The prompt's text, and the part of it that begins the reply."""
        begun = bool(options.get("continue_final_message"))
        if not (self._tokenizer.chat_template or self._processor_template):
            return _without_template(messages, begun)
        options = {"add_generation_prompt": not begun, **options}
        last = max(len(messages) - 1 - begun, 0)
        marked = [*messages]
        marked[last] = messages[last] | {"content": messages[last]["content"] + _MARKER}
        as_parts, rendered = self._apply_marked(marked, options)
        return self._apply(messages, options, as_parts), rendered.rpartition(_MARKER)[2]

    def _apply_marked(self, messages: list[dict[str, Any]], options: Any) -> tuple[bool, str]:
        """Whether the template reads content only as a list of parts, and what it renders.

        Templates that also take images may raise on a plain string, or silently leave it out.
        """
        try:
            if _MARKER in (text := self._apply(messages, options, as_parts=False)):
                return False, text
        except (TypeError, AttributeError):
            pass
        return True, self._apply(messages, options, as_parts=True)

    def _apply(self, messages: list[dict[str, Any]], options: Any, as_parts: bool) -> str:
        if as_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        options = {"chat_template": self._processor_template, **options}
        text: str = self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
        return text

    def _end_of_turn(self) -> list[int]:
        """The special token with which the template closes a reply, if there is one.

        Fine-tuned checkpoints often omit it from their end tokens, and then invent a next turn.
        """
        after = self._rendered_reply().partition(_MARKER)[2].strip()
        ids = self._tokenizer.encode(after, add_special_tokens=False)
        return ids if len(ids) == 1 and self._special(ids[0]) == after else []

    def _reasoning_tags(self) -> dict[str, str]:
        """The model's reasoning tokens that extractors do not know, each with the usual tag."""
        tokenizer = self._tokenizer
        tags: dict[str, str] = {}
        for pair in (_declared_tags(tokenizer), self._template_tags(), *_named_tags(tokenizer)):
            are_tokens = all(len(tokenizer.encode(t, add_special_tokens=False)) == 1 for t in pair)
            if are_tokens and pair not in REASONING_MARKS:
                tags |= dict(zip(pair, ("<think>", "</think>"), strict=True))
        return tags

    def _template_tags(self) -> tuple[str, str]:
        """The added tokens between which the chat template writes an earlier reply's reasoning."""
        reasoning = _MARKER.lower()
        fields = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
        text = self._rendered_reply(**fields)
        before, _, after = text.partition(reasoning)
        # A token that the conversation has twice also marks something other than reasoning.
        added = [tag for tag in self._tokenizer.get_added_vocab() if text.count(tag) == 1]
        opener = next((tag for tag in added if before.rstrip().endswith(tag)), "")
        closer = next((tag for tag in added if after.lstrip().startswith(tag)), "")
        return opener, closer

    def _rendered_reply(self, **fields: str) -> str:
        """A short conversation whose reply is `_MARKER`; empty if the template refuses it."""
        reply = {"role": "assistant", "content": _MARKER, **fields}
        try:
            return self._apply_marked([{"role": "user", "content": "Hi"}, reply], {})[1]
        except Exception:  # There is no template, or it needs other messages.
            return ""


class Reply:
    """Turns tokens into text, holding back half a character or what may become a stop string.

    Args:
        decode: Gives the text of some tokens.
        stop: Strings that end the reply and are left out of it.
        opener: Text that comes before the first token's.
    """

    def __init__(
        self, decode: Callable[[list[int]], str], stop: Sequence[str], opener: str = ""
    ) -> None:
        self._decode = decode
        self._stop = stop
        self._opener = opener
        # A token's text can depend on the one before, so the last piece stays as context.
        self._context: list[int] = []
        self._unread: list[int] = []
        self._held = ""

    def add(self, token: int | None, *, last: bool) -> tuple[str, bool]:
        """The text that `token` releases, and whether a stop string has ended the reply."""
        if token is not None:
            self._unread.append(token)
        piece = self._decode(self._context + self._unread)[len(self._decode(self._context)) :]
        if last:
            piece = piece.rstrip("\N{REPLACEMENT CHARACTER}")
        elif not piece or piece.endswith("\N{REPLACEMENT CHARACTER}"):
            return "", False
        self._context, self._unread = self._unread, []
        opener, self._opener = self._opener, ""
        text = self._held + piece
        if found := [text.index(stop) for stop in self._stop if stop in text]:
            return opener + text[: min(found)], True
        end = 0
        while end < len(text) and (last or not any(s.startswith(text[end:]) for s in self._stop)):
            end += 1
        self._held = text[end:]
        return opener + text[:end], False


def _without_template(messages: list[dict[str, Any]], begun: bool) -> tuple[str, str]:
    """A lone message as it is, or a paragraph for each turn; and the part that begins the reply."""
    last = messages[-1]["content"]
    if len(messages) == 1:
        return last, last if begun else "".join(last.split()[-1:])
    turns = [f"{message['role'].title()}: {message['content']}" for message in messages]
    return ("\n\n".join(turns), last) if begun else ("\n\n".join([*turns, "Assistant:"]), "")


def _context_length(config: Any) -> int:
    """The context length that `config` states, extended by its RoPE scaling."""
    stated = (getattr(config, name, None) or 0 for name in _CONTEXT_NAMES)
    length: int = next((n for n in stated if n > 0), sys.maxsize)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("linear", "yarn"):
        trained = rope.get("original_max_position_embeddings") or length
        return max(length, math.floor(trained * (rope.get("factor") or 1)))
    return length


def _declared_tags(tokenizer: Any) -> tuple[str, str]:
    """The tags around reasoning in the tokenizer's description of a response."""
    fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    field = fields.get("reasoning_content") or fields.get("thinking") or {}
    return str(field.get("open", "")).strip(), str(field.get("close", "")).strip()


def _named_tags(tokenizer: Any) -> Iterator[tuple[str, str]]:
    """Pairs of added tokens whose names say that they open and close reasoning."""
    added = tokenizer.get_added_vocab().keys() - chain(*REASONING_MARKS)
    names = sorted(filter(_REASONING_TAG.fullmatch, added))
    for opener, closer in permutations(names, 2):
        if _CLOSES.search(closer) and not _CLOSES.search(opener) and _stem(opener) == _stem(closer):
            yield opener, closer


def _stem(tag: str) -> str:
    return re.sub(r"start|begin|open|end|stop|close|[\W_]", "", tag.lower())


def _special_text(tokenizer: Any, token: int) -> str:
    """The text of `token` if it is a special one, or else an empty string."""
    return "" if tokenizer.decode([token], skip_special_tokens=True) else tokenizer.decode([token])


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
