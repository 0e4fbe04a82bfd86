"""Votes whose answer has a declared type: ``llm.vote(prompt, int)``."""

import json
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeVar, Unpack, get_origin, overload

import msgspec
from typing_extensions import TypeForm

from asyncstop._schemas import resolve
from asyncstop._values import Comparer
from asyncstop._voting.one_request import LabelSource
from asyncstop._wire.schemas import response_format
from asyncstop.answers import JSON, Extractor, FinalAnswer, Label, Number
from asyncstop.controller import Controller
from asyncstop.policy import Options, Policy
from asyncstop.rules import Majority, Mean, Median, PerField
from asyncstop.sources import (
    DescribedSource,
    IfSupported,
    Messages,
    Model,
    Profile,
    Source,
    as_messages,
    default_temperature,
    describe,
)
from asyncstop.stats import Stats

T = TypeVar("T")

_SPARE_TOKENS = 24
"""Extra tokens for a one-request vote, in case the model puts its label in a sentence."""

_LIMITS = ("max_tokens", "max_completion_tokens")
_KINDS = "int, float, bool, str, a Literal, an Enum, a list of labels, or a class with fields"


class VoteOptions(Options, total=False):
    """The keyword arguments of `VotingMethods.vote`."""

    reason: bool
    one_request: bool
    system: str | None
    temperature: float | None
    top_p: float | None
    max_tokens: int | None
    sampling: Mapping[str, Any] | None
    policy: Policy | None
    token_events: bool


class VotingMethods(ABC):
    """Gives a backend `vote` and `stats`."""

    @abstractmethod
    def chat(self, messages: Messages, **settings: Any) -> DescribedSource:
        """A source of replies to a conversation."""

    @abstractmethod
    def _profiles(self) -> Iterable[Profile]:
        """The profiles of this backend's sources."""

    @overload
    def vote(
        self, prompt: Messages, output: TypeForm[T], **options: Unpack[VoteOptions]
    ) -> Controller[T]: ...
    @overload
    def vote(
        self, prompt: Messages, output: Sequence[T], **options: Unpack[VoteOptions]
    ) -> Controller[T]: ...
    def vote(self, prompt: Messages, output: Any, **options: Any) -> Controller[Any]:
        """A vote whose answer has the type `output`. Start it with ``await ....run()``.

        It asks for an answer of that type, with constrained decoding if the server has it.
        A reply in another form casts no vote. Objects are voted on field by field.

        A label is read from the logprobs of one request if the server gives them, and
        `Result.probabilities` then has the probability of each label.

        Args:
            prompt: A user's message, or a conversation in OpenAI's chat format.
            output: ``int``, ``float``, ``bool``, ``str``, a ``Literal``, an ``Enum``, a list or
                range of labels, a dataclass, a ``TypedDict`` or a pydantic model.
            **options: `policy` and any options of `Policy` but `extract`, and these.
                ``reason=True`` lets the model reason before it answers. ``one_request=False``
                samples labels too, as does a `stop` or a `prune` of your own. `system`,
                `temperature`, `top_p` and `max_tokens` go to `chat`, with any other settings in
                the dict `sampling`.

        Raises:
            TypeError: `output` or an option is of the wrong kind, or an option is unknown.
            ValueError: An option is out of range, or does not suit `output`.
        """
        if "extract" in options:
            raise TypeError(f"output says how replies are read, so remove {options['extract']!r}")
        common = {n: options.pop(n, None) for n in ("system", "temperature", "top_p", "max_tokens")}
        sampling = {**(options.pop("sampling", None) or {})}
        sampling |= {name: value for name, value in common.items() if value is not None}
        return typed_vote(self.chat, prompt, output, sampling=sampling, **options)

    def stats(self) -> Stats:
        """What this backend's votes have cost, and how many answers they changed. It is printable.

        A vote over several backends counts, with its whole bill, for each of them.
        """
        return sum((profile.stats.total for profile in self._profiles()), Stats())


def typed_vote(
    model: Model,
    prompt: Messages,
    output: Any,
    *,
    reason: bool = False,
    one_request: bool = True,
    sampling: Mapping[str, Any],
    policy: Policy | None = None,
    token_events: bool = False,
    **options: Any,
) -> Controller[Any]:
    """The vote of ``llm.vote``, on any `model`. `sampling` has all the settings of a request."""
    form = form_of(output, reason)
    try:
        options = Policy.combine(policy, options)
    except TypeError as error:
        raise TypeError(f"{error}. Give other settings of the request in sampling=") from None
    options.pop("extract", None)  # A policy's own is for replies of no declared type.
    if form.has_fields and not options.keys() & {"key", "equal"}:
        options.setdefault("vote", PerField())
    if isinstance(vote := options.get("vote"), Mean | Median) and not form.is_numeric:
        raise ValueError(f"{vote!r} needs numbers, but output is {output!r}")
    if "response_format" in sampling:
        raise ValueError("output sets the response_format, so leave that out of sampling")
    if isinstance(prompt, str) and not prompt.strip():
        raise ValueError(f"prompt must be some text, not {prompt!r}")

    chosen = Policy(**options)
    temperature = default_temperature(voted=chosen.max_traces > 1)
    source = model(
        with_instruction(prompt, form.instruction),
        **{"temperature": temperature, **sampling},
        response_format=IfSupported(form.response_format),
    )
    if one_request and isinstance(form, _LabelForm) and not reason and _needs_no_samples(chosen):
        messages = with_instruction(prompt, form.bare_instruction)
        direct = _ask_directly(model, messages, form.output, sampling)
        source = LabelSource(source, describe(source), direct, form.output)
    return Controller(source, chosen, extract=form, token_events=token_events)


def _needs_no_samples(policy: Policy) -> bool:
    """Whether the labels' probabilities can stand in for the vote that `policy` describes."""
    abstain = policy.abstain
    counts_votes = getattr(abstain, "min_votes", 1) > 1 or getattr(abstain, "needs", None)
    has_own_rules = policy.arguments().keys() & {"stop", "prune", "key", "equal", "record"}
    return isinstance(policy.vote, Majority | Mean | Median) and not (counts_votes or has_own_rules)


def _ask_directly(
    model: Model, messages: Messages, label: Label[Any], sampling: Mapping[str, Any]
) -> Source:
    """Ask for the label alone, with no constraint, so that the model is free to say something else.

    The reply is greedy, so that it spells out the likeliest label.
    """
    settings = {name: v for name, v in sampling.items() if name not in ("top_p", "top_k", "min_p")}
    settings["temperature"] = default_temperature(voted=False)
    if not settings.keys() & _LIMITS:
        settings["max_tokens"] = max(len(text.encode()) for text in label.texts) + _SPARE_TOKENS
    return model(messages, **settings)


def with_instruction(prompt: Messages, instruction: str) -> list[dict[str, Any]]:
    """`prompt`, with `instruction` at the end of its last message if that is the user's."""
    messages = as_messages(prompt)
    last = messages[-1]
    if last.get("role") != "user" or not last.get("content"):
        messages.append({"role": "user", "content": instruction})
    elif isinstance(last["content"], str):
        last["content"] += f"\n\n{instruction}"
    else:
        last["content"] = [*last["content"], {"type": "text", "text": instruction}]
    return messages


@dataclass(frozen=True)
class Form(Extractor[Any]):
    """Asks for JSON of the type `output`, and reads it.

    Servers constrain only objects, so anything else is asked for as ``{"answer": ...}``. Subclasses
    also read a number, a string or a label from a reply that gives it in words: ``Answer: 5``.

    Attributes:
        output: The answer's type, or a `Label`.
        reason: Whether the object begins with a ``reasoning`` field.
    """

    output: Any
    reason: bool = False

    def __post_init__(self) -> None:
        _ = self._reply  # This raises TypeError now if JSON cannot be decoded to `output`.

    @cached_property
    def has_fields(self) -> bool:
        """Whether the answer is an object."""
        schema = self.unwrapped.schema
        return "properties" in (resolve(schema.get("$ref"), schema) or schema)

    @property
    def is_numeric(self) -> bool:
        """Whether every answer is a number."""
        kinds = map(type, self.output.labels) if isinstance(self.output, Label) else [self.output]
        return {*kinds} <= {int, float}

    @property
    def comparer(self) -> Comparer:
        return self.unwrapped.comparer

    @cached_property
    def response_format(self) -> dict[str, Any]:
        """The setting that makes a server keep to the form."""
        return response_format(self._reply.type)

    @cached_property
    def instruction(self) -> str:  # type: ignore[override]
        """The request for this form."""
        if self._reply is self.unwrapped:
            return f"Reply with only {self._wanted()}"
        reasoning = '"reasoning": "<your reasoning, step by step>", ' * self.reason
        fields = f'{{{reasoning}"answer": X}}'
        return f"Reply with only the JSON object {fields}, where X is {self._wanted()}."

    def __call__(self, text: str) -> Any:
        if (reply := self._reply(text)) is None:
            return self._in_words(text)
        return reply if self._reply is self.unwrapped else reply.answer

    def why_unread(self, text: str) -> str:
        return self._reply.why_unread(text)

    def key(self, answer: Any) -> Hashable:
        return self.unwrapped.key(answer)

    def watch(self) -> Callable[[str], bool] | None:
        return self._reply.watch()

    @cached_property
    def unwrapped(self) -> JSON[Any]:
        """The extractor for the answer's own JSON."""
        return JSON(self.output)

    @cached_property
    def _reply(self) -> JSON[Any]:
        """The extractor for the object that is asked for."""
        if self.has_fields and not self.reason:
            return self.unwrapped
        fields = [*[("reasoning", str)] * self.reason, ("answer", self.unwrapped.type)]
        return JSON(msgspec.defstruct("Reply", fields, forbid_unknown_fields=True))

    def _wanted(self) -> str:
        schema = msgspec.json.encode(self.unwrapped.schema).decode()
        return f"JSON that fits this JSON Schema: {schema}"

    def _in_words(self, text: str) -> Any:
        return None


class _NumberForm(Form):
    """An ``int`` or a ``float``. Units in a reply in words are compared as `Number` does."""

    _number = Number()
    family, equal, assign = _number.family, _number.equal, _number.assign

    def refine_key(self, key: Hashable, text: str) -> Hashable:
        return key if self._reply(text) else self._number.refine_key(key, text)

    def _wanted(self) -> str:
        return "a whole number" if self.output is int else "a number"

    def _in_words(self, text: str) -> int | float | None:
        number = self._number(text)
        if self.output is int:
            return number if isinstance(number, int) else None
        return None if number is None or abs(number) > 1e300 else float(number)


class _TextForm(Form):
    def key(self, answer: str) -> str:
        return " ".join(unicodedata.normalize("NFC", answer).casefold().split()).rstrip(".")

    def _wanted(self) -> str:
        return "a short string"

    def _in_words(self, text: str) -> str | None:
        answer = FinalAnswer()(text)
        return None if answer is None or answer.startswith(("{", "[")) else answer


class _LabelForm(Form):
    output: Label[Any]

    @property
    def bare_instruction(self) -> str:
        """The request for the label alone, which must never go with the `response_format`.

        A model that is constrained to JSON, but asked for something else, may write only blanks.
        """
        return f"Reply with exactly {self._wanted()}, without quotes or any other words."

    def __call__(self, text: str) -> Any:
        reply = self._reply(text)
        return self.output(text if reply is None else reply.answer)

    def why_unread(self, text: str) -> str:
        return self.output.why_unread(text)

    def key(self, answer: Any) -> Any:
        return answer

    @cached_property
    def unwrapped(self) -> JSON[Any]:
        listed: Any = Literal[self.output.texts]
        return JSON(listed)

    def _wanted(self) -> str:
        listed = (json.dumps(text, ensure_ascii=False) for text in self.output.texts)
        return f"one of {', '.join(listed)}"


def form_of(output: Any, reason: bool) -> Form:
    """The form for the `output` of ``llm.vote``.

    Raises:
        TypeError: `output` is not a supported type.
        ValueError: It lists fewer than two labels, or a blank or repeated one.
    """
    if not isinstance(reason, bool):
        raise TypeError(f"reason must be True or False, not {reason!r}")
    is_list = isinstance(output, Sequence) and not isinstance(output, str | bytes)
    is_enum = isinstance(output, type) and issubclass(output, Enum)
    if is_list or is_enum or output is bool or get_origin(output) is Literal:
        return _cached_form(Label(list(output) if is_list else output), reason, repr(output))
    if not (isinstance(output, type) or get_origin(output)):
        raise TypeError(f"output must be {_KINDS}, not {output!r}")
    try:
        return _cached_form(output, reason, "")
    except TypeError as error:
        raise TypeError(f"output must be {_KINDS}: {error}") from None


@lru_cache(maxsize=256)
def _cached_form(output: Any, reason: bool, written: str) -> Form:
    """`written` keeps apart labels that are equal, such as ``[0, 1]`` and ``[False, True]``."""
    if isinstance(output, Label):
        return _LabelForm(output, reason)
    return {int: _NumberForm, float: _NumberForm, str: _TextForm}.get(output, Form)(output, reason)
