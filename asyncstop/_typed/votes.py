"""From a prompt and an output type to the `Controller` that votes on it."""

from collections.abc import Mapping
from typing import Any

from asyncstop._sampling import IfSupported, default_temperature
from asyncstop._typed.forms import Form, form_of
from asyncstop._voting.one_request import LabelSource
from asyncstop.answers import Label
from asyncstop.controller import Controller
from asyncstop.policy import Policy
from asyncstop.rules import Majority, Mean, Median, PerField
from asyncstop.sources import Messages, Model, Source, as_messages, describe

_SPARE_TOKENS = 24
"""Extra tokens for a one-request vote, in case the model puts its label in a sentence."""

_LIMITS = ("max_tokens", "max_completion_tokens")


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
    _check_suits(form, options.get("vote"), output)
    if "response_format" in sampling:
        raise ValueError("output sets the response_format, so leave that out of sampling")
    if isinstance(prompt, str) and not prompt.strip():
        raise ValueError(f"prompt must be some text, not {prompt!r}")

    chosen = Policy(**options)
    temperature = default_temperature(voted=chosen.max_traces > 1)
    messages = with_instruction(prompt, form.instruction)
    source = model(
        messages,
        **{"temperature": temperature, **sampling},
        response_format=IfSupported(form.response_format),
    )
    if one_request and form.label and not reason and _needs_no_samples(chosen):
        direct = _ask_directly(model, messages, form.label, sampling)
        source = LabelSource(source, describe(source), direct, form.label)
    return Controller(source, chosen, extract=form, token_events=token_events)


def _check_suits(form: Form, vote: object, output: Any) -> None:
    kinds = map(type, form.label.labels) if form.label else [form.output]
    if isinstance(vote, Mean | Median) and not {*kinds} <= {int, float}:
        raise ValueError(f"{vote!r} needs numbers, but output is {output!r}")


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
