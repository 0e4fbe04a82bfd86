"""Turning a request into a run, within the operator's caps."""

import math
from collections.abc import AsyncIterator, Mapping
from typing import Any

import msgspec

from asyncstop import _checks
from asyncstop._wire.api import LIMIT_NAMES, Json
from asyncstop._wire.schemas import requested_schema
from asyncstop._wire.serving import ApiError, invalid, present, take_apart, unsupported
from asyncstop.gateway._models import Models, ServedModel, Upstream
from asyncstop.gateway._passthrough import Unvoted
from asyncstop.gateway._request import Chat
from asyncstop.rules import DeepConf
from asyncstop.sources import (
    Chunk,
    DescribedSource,
    Source,
    TraceRequest,
    describe,
    is_greedy,
    wrap_each,
)
from asyncstop.strategies import TurnRules
from asyncstop.turns import Turn, fields_among

CAPS = ("max_traces", "concurrency", "deadline", "token_budget")
"""The operator's value for each of these is both a request's default and its ceiling."""

# Stop rules run after every vote, on the event loop that all clients share.
MAX_JOINED_RULES = 4
MAX_RULE_LENGTH = 200
MAX_FIELDS = 100

REQUEST_EXTRACTORS = ("final", "json", "math", "number", "text")
"""A request may name one of these, but not its arguments, which could make it costly."""

_FIELD_LISTS = {"ignore", "exact", "unordered"}
_NARROWING = ("top_k", "top_p", "min_p")
_OF_ANY_REPLY = CAPS[1:]


def plan_chat(chat: Chat, upstream: Upstream) -> Turn | Unvoted:
    """The vote on `chat`, not yet started, or why there is none. It raises `ApiError`."""
    served, defaults = upstream.served, upstream.options
    try:
        chosen = {} if isinstance(chat.asyncstop, bool) else _chosen(chat.rules, defaults)
    except (TypeError, ValueError, OverflowError, ImportError) as error:
        raise invalid(str(error), "asyncstop") from None
    options = defaults | chosen
    max_traces, abstains = options["max_traces"], options.get("abstain")
    if chat.n > max_traces:
        raise invalid(f"n may be at most {max_traces}, not {chat.n}.", "n")
    wants_one = chat.asyncstop is False or (max_traces == 1 and not abstains)
    settings = _settings(chat, served)
    if served.temperature is not None and is_greedy(settings) and not wants_one:
        settings = {name: settings[name] for name in settings if name not in _NARROWING}
        settings["temperature"] = served.temperature
    try:
        source = wrap_each(upstream.model(chat.messages, **settings), _taking_turns)
        if wants_one:
            why = "no vote was asked for"
        elif is_greedy(settings) and max_traces > 1:
            why = "at temperature 0, or its equivalent, every sample is a copy of the first"
        elif chat.n > 1:
            why = "n asks for separate samples"
        else:
            return _vote(source, chat, defaults, chosen)
    except (TypeError, ValueError) as error:
        raise invalid(str(error)) from None
    if not wants_one and chosen.keys() - _OF_ANY_REPLY:
        raise invalid(f"The asyncstop field asks for a vote, but {why}.")
    if not wants_one and abstains:
        raise invalid(
            f"This model answers only when a vote agrees, but {why}. "
            'Send "asyncstop": false for a reply with no vote.'
        )
    samples, copies = (1, chat.n) if is_greedy(settings) else (chat.n, 1)
    return Unvoted(source, why, samples, copies, chat.seed, *map(options.get, _OF_ANY_REPLY))


class _Embedding(msgspec.Struct):
    input: str | list[Any]
    model: str = ""
    dimensions: int | None = None
    encoding_format: str | None = None
    input_type: str | None = None
    user: str | None = None


def plan_embeddings(body: Json, models: Models) -> tuple[Upstream, Source]:
    """Where a request for embeddings goes, and its response, or raise `ApiError`."""
    request, unknown = take_apart(body, _Embedding, {})
    upstream = models.find(request.model)
    if upstream.served.embeddings is None:
        message = f"The model {upstream.name!r} has no upstream that gives embeddings."
        raise ApiError(404, "model_not_found", message, param="model")
    fields = _allowed(unknown, upstream.served) | msgspec.structs.asdict(request)
    # Another model's vectors would be of no use, so a name that is not ours is passed on.
    if request.model in ("", upstream.name):
        del fields["model"]
    return upstream, upstream.served.embeddings(**present(**fields))


def _allowed(unknown: Json, served: ServedModel) -> Json:
    """These unknown fields if the operator allows them all, or else raise `ApiError`."""
    for name in unknown:
        if name not in served.pass_fields:
            advice = "leave it out, or have the gateway's operator allow it with --pass-field"
            raise unsupported(name[:100], advice)
    return unknown


def _settings(chat: Chat, served: ServedModel) -> Json:
    """What goes upstream beside the messages, with the token limit lowered to the cap."""
    settings = chat.settings | present(extra_body=_allowed(chat.unknown, served) or None)
    if cap := served.max_tokens:
        limits = {name: min(settings[name], cap) for name in LIMIT_NAMES if name in settings}
        settings |= limits or {"max_tokens": cap}
    return settings


def _chosen(rules: TurnRules, defaults: Mapping[str, Any]) -> Json:
    """The options that a request chose, checked against the operator's caps."""
    given = msgspec.to_builtins(rules)
    for name, rule in given.items():
        for text in rule if name in _FIELD_LISTS else [rule]:
            if isinstance(text, str) and len(text) > MAX_RULE_LENGTH:
                raise ValueError(f"{name} may be at most {MAX_RULE_LENGTH} characters long")
    if rules.stop and rules.stop.count("|") + rules.stop.count("&") >= MAX_JOINED_RULES:
        raise ValueError(f"stop may join at most {MAX_JOINED_RULES} rules")
    if sum(len(given.get(name, ())) for name in _FIELD_LISTS) > MAX_FIELDS:
        raise ValueError(f"ignore, exact and unordered may name at most {MAX_FIELDS} fields")
    if rules.extract is not None:
        _checks.one_of("extract", rules.extract.strip().lower(), REQUEST_EXTRACTORS)
    rules.check_built_in()
    chosen = rules.arguments()  # Caps are checked on these, since a preset sets some too.
    for name in CAPS:
        if name in chosen:
            _checks.within(name, chosen[name], "(0, inf)")
            if chosen[name] > (cap := defaults.get(name, math.inf)):
                raise ValueError(f"{name} may be at most {cap} here, not {chosen[name]}")
    if (k := _logprobs_wanted(chosen)) > (max_k := max(DeepConf().k, _logprobs_wanted(defaults))):
        raise ValueError(f"k may be at most {max_k} here, not {k}")
    return chosen


def _vote(source: Source, chat: Chat, defaults: Json, chosen: Json) -> Turn:
    """The operator's policy covers requests of every kind, so it applies only where it fits."""
    choice = chat.settings.get("tool_choice")
    is_named = isinstance(choice, dict) and choice.get("type") == "function"
    options = defaults | chosen | present(seed=chat.seed)
    options["tools"] = () if choice == "none" else chat.settings.get("tools", ())
    options["structured"] = requested_schema(chat.settings.get("response_format"))
    if options["structured"] and "extract" not in chosen:
        options.pop("extract", None)
    for name in _FIELD_LISTS & defaults.keys() - chosen.keys():
        options[name] = fields_among(defaults[name], **options)
    return Turn(source, always=choice == "required" or is_named, **options)


def _taking_turns(source: Source) -> Source:
    """Ask `Limits` for fair queueing, so that no client waits for all of an older one's vote."""

    def open_trace(request: TraceRequest) -> AsyncIterator[Chunk | str]:
        request.takes_turns = True
        return source(request)

    return DescribedSource(open_trace, describe(source))


def _logprobs_wanted(options: Mapping[str, Any]) -> int:
    return prune.k if isinstance(prune := options.get("prune"), DeepConf) else 0
