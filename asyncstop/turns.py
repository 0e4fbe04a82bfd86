"""`Turn`: a vote on one turn of a chat, for agent frameworks and the gateway."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, TypeAlias, final

from asyncstop._exports import publish
from asyncstop._schemas import Schema, tool_schemas
from asyncstop._tool_calls import ToolCall
from asyncstop._values import FieldOptions, field_names
from asyncstop._voting.settings import VoteSettings
from asyncstop._voting.turns import OUTPUT, Comparison, Schemas, TurnVoting, is_field
from asyncstop.answers import JSON, FinalAnswer
from asyncstop.driver import Run
from asyncstop.errors import AsyncstopError
from asyncstop.results import Result, Trace
from asyncstop.rules import PerField
from asyncstop.sources import Source, describe

__all__ = [
    "ANY_OBJECT",
    "Abstained",
    "ToolCall",
    "Turn",
    "check_options",
    "fields_among",
    "reply_of",
]

ANY_OBJECT: Mapping[str, Any] = {"type": "object"}
"""The schema of output that may have any field, as in JSON mode."""

_Tools: TypeAlias = bool | Sequence[Mapping[str, Any]]
_Structured: TypeAlias = bool | Mapping[str, Any]


@final
class Turn(Run):
    """Votes on a tool call, structured output or a marked answer, and returns other replies as is.

    One trace is sent first. If it has nothing to vote on, or is truncated, it is the reply. If it
    fails, loops or is empty, another is sent, up to three in all. Get the reply with `reply_of`.

    Every argument and field must agree. If a string is worded differently in nearly every sample,
    the vote ends early with the most typical reply. It is then undecided, and `Result.detail` gives
    the `ignore` that would settle it.

    Args:
        source: Opens one reply. A tool call is the text that `canonical_tool_calls` gives.
        tools: The definitions of the tools that the model may call, or True to use the source's.
            Once a vote is under way, replies in prose count together as the answer ``"[]"``.
        structured: The JSON Schema of any reply but a tool call, or True for any JSON. It implies
            `always`.
        always: Start the vote at once, as when the request requires a tool call; `abstain` implies
            it. If no trace votes, the first complete one is the reply, unless `abstain` is set.
        ignore: Arguments and fields that need not agree, by dotted path. A tool's name may go in
            front, as in ``"search.query"``. A schema can mark one with ``"x-asyncstop": "ignore"``.
        unordered: Lists whose order does not matter. The mark is ``"x-asyncstop": "unordered"``.
        exact: Fields to keep voting on, even if they are marked or seldom repeat.
        token_events: As for `Controller`.
        **options: `policy`, and any options that override it. `extract` is by default ``JSON()`` if
            `structured`, and otherwise ``FinalAnswer(bare=False)``. Tool calls are never passed to
            `extract`, `key` or `equal`.

    Raises:
        ValueError: As for `Controller`; or `vote` is `PerField`, which merges replies; or a named
            field is not in the tools or the output. With no schema to check against, that last
            error is raised during the run, if no reply has the field.
    """

    def __init__(
        self,
        source: Source,
        *,
        tools: _Tools = False,
        structured: _Structured = False,
        always: bool = False,
        ignore: Collection[str] = (),
        unordered: Collection[str] = (),
        exact: Collection[str] = (),
        token_events: bool = False,
        **options: Any,
    ) -> None:
        fields = _field_options(ignore, unordered, exact)
        settings = _settings(options, structured=structured is not False)
        if tools is True:
            tools = (describe(source).identity or {}).get("request", {}).get("tools") or True
        schemas, json = _schemas(tools, structured, settings), settings.json
        comparison = Comparison(
            schemas,
            fields,
            json.comparer.options if json else FieldOptions(),
            is_described=tools is not True and (OUTPUT in schemas or not json),
        )
        voting = TurnVoting(
            source,
            settings,
            comparison,
            Schema(structured),
            tools=bool(tools),
            always=always or structured is not False,
        )
        super().__init__(
            voting,
            deadline=settings.deadline,
            token_budget=settings.token_budget,
            token_events=token_events,
        )


def check_options(
    *,
    ignore: Collection[str] = (),
    unordered: Collection[str] = (),
    exact: Collection[str] = (),
    token_events: bool = False,
    **options: Any,
) -> None:
    """Validate a `Turn`'s options now, without a request."""
    _field_options(ignore, unordered, exact)
    _settings(options, structured=False)


def fields_among(
    names: Collection[str],
    *,
    tools: Sequence[Mapping[str, Any]] = (),
    structured: Mapping[str, Any] | Literal[False] = False,
    **options: Any,
) -> list[str]:
    """The `names` that a `Turn` with these arguments would accept as field names.

    Use it to filter a list that is shared by many kinds of turn, such as a gateway's.
    """
    if not names:
        return []
    reading = {
        name: value
        for name, value in options.items()
        if name in ("policy", "extract", "key", "equal")
    }
    schemas = _schemas(tools, structured, _settings(reading, structured=structured is not False))
    return [name for name in names if is_field(name, schemas)]


def _field_options(ignore: object, unordered: object, exact: object) -> FieldOptions:
    options = FieldOptions(
        ignore=field_names("ignore", ignore),
        unordered=field_names("unordered", unordered),
        exact=field_names("exact", exact),
    )
    if both := sorted({*options.ignore} & {*options.exact}):
        raise ValueError(f"{both[0]!r} cannot be in both ignore and exact")
    return options


def _settings(options: Mapping[str, Any], *, structured: bool) -> VoteSettings:
    given = dict(options)
    extract = JSON() if structured else FinalAnswer(bare=False)
    settings = VoteSettings.of(given.pop("policy", None), given, extract=extract)
    if isinstance(settings.vote, PerField):
        raise ValueError(
            "a turn returns one real reply, but PerField merges several: use ignore=[...] for "
            "the fields that do not matter"
        )
    return settings


def _schemas(tools: _Tools, structured: _Structured, settings: VoteSettings) -> Schemas:
    schemas = {} if isinstance(tools, bool) else tool_schemas(tools)
    if settings.json and (output := settings.json.comparer.schema or Schema(structured)):
        schemas[OUTPUT] = output
    return schemas


class Abstained(AsyncstopError):
    """Raised when a turn or a `consensus` call has nothing to return.

    Its vote abstained, or ended before any trace was complete.

    Attributes:
        result: The run's result, with its tally, its traces and their usage.
    """

    def __init__(self, result: Result) -> None:
        # Leave out `detail`: it may quote a reply, and errors end up in logs.
        if result.cut_short:
            why = f"the run was cut short ({result.reason})"
        elif result.tally:
            votes = " to ".join(str(candidate.votes) for candidate in result.tally[:5])
            why = f"a vote of {votes}, with {result.lost} lost, did not pass ({result.reason})"
        else:
            why = "no trace voted"
        super().__init__(f"no answer after {len(result.traces)} traces: {why}")
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.result,)


def reply_of(result: Result) -> Trace:
    """The trace to return for a `Turn`. Its `voted` is false if the turn was not voted on.

    Raises:
        Abstained: There is none.
    """
    if result.abstained or result.winner is None:
        raise Abstained(result)
    return result.winner


publish(__name__)
