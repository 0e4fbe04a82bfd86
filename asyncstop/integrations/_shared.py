"""What the adapters share: a framework's request as a source, and the vote on it.

An adapter describes a `Request`, whose `sample` streams one reply as `Chunk`s and then an `Ending`.
A `Sender` turns that into a source, with the limits and the retries that every backend has. A
`Voter` is a sender that also runs the vote, for a `VotingModel`.
"""

import re
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, TypeAlias

from msgspec.structs import replace as replace_chunk
from pydantic_core import to_json

from asyncstop import _checks, turns
from asyncstop._wire.faults import sdk_error
from asyncstop._wire.optional import OptionalFields
from asyncstop._wire.reply import count_piece
from asyncstop._wire.serving import Counts
from asyncstop.backends import Limits, TransientError, canonical_tool_calls
from asyncstop.backends.building import RETRIES, check_options, describe_request, govern
from asyncstop.errors import AllTracesFailed, AsyncstopError, SetupError, Unreachable
from asyncstop.results import Result, Trace
from asyncstop.sources import Chunk, DescribedSource, Finish, TraceRequest

PerTrace: TypeAlias = Callable[[TraceRequest], Mapping[str, Any]]
"""Gives the arguments that differ between whole runs."""

_OF_THE_SENDER = {"allow_side_effects", "limits", "retries"}
_FIELD_LISTS = {"ignore", "unordered", "exact"}
_NESTED = ("model_kwargs", "extra_args", "extra_body")
# Under any provider's prefix, as in `openai_conversation_id`.
_EFFECTS = re.compile(
    r"(?:^|_)(?:conversation(?:_id)?|background|container|native_tools|mcp_servers"
    r"|web_search_options)$"
)
_REPEATED = re.compile(r"^(\w+?)\1+$")  # LangChain joins the reasons of several chunks.


@dataclass(frozen=True, slots=True, kw_only=True)
class Ending:
    """The end of a streamed reply.

    Attributes:
        payload: The framework's own object.
        text: Any of its text that no chunk held.
        calls: The name and arguments of each call that the framework would run.
        reasons: Every finish reason that the framework or the server gave.
        counts: The server's, or zeros.
    """

    payload: Any
    text: str = ""
    calls: Sequence[tuple[str, Any]] = ()
    reasons: Sequence[Any] = ()
    counts: Counts = field(default_factory=Counts)

    def as_chunks(self, prose: str) -> Iterator[Chunk]:
        """Its counts and finish reason, then its calls or else the `prose` that was held back."""
        said = [Finish.of(_REPEATED.sub(r"\1", str(each))) for each in self.reasons if each]
        # A precise reason may come with a vague one, such as "incomplete", that maps to "error".
        cut = sorted((each for each in said if not each.is_complete), key=Finish.ERROR.__eq__)
        yield Chunk(
            prompt_tokens=self.counts.prompt or None,
            output_tokens=self.counts.output or None,
            cache_read_tokens=self.counts.cache_read or None,
            cache_write_tokens=self.counts.cache_write or None,
            finish_reason=str((cut or said)[0]) if said else None,
            payload=self.payload,
        )
        # A malformed call raises here, after the trace has been billed.
        text = canonical_tool_calls(self.calls) if self.calls and not cut else prose + self.text
        yield Chunk(text, tokens=0)


@dataclass(frozen=True, kw_only=True, eq=False)
class Request:
    """One model turn or whole run, to be sampled many times.

    Attributes:
        sample: Streams one reply. Its second argument holds whichever of ``seed`` and
            ``stream_options`` (which asks for usage) the server has not refused.
        settings: The sampling settings, by their usual names.
        prompt: The prompt's strings, in any nesting of lists and dicts, to estimate its size.
        effects: The provider-side tools and settings whose side effects every trace would repeat.
        secrets: Strings to remove from error messages, such as API keys.
        tools: As for `Turn`; so are `structured` and `always`.
        native_errors: The framework's own error for each of ours that a trace raised.
    """

    sample: Callable[[TraceRequest, Mapping[str, Any]], AsyncGenerator[Chunk | Ending]]
    model: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    prompt: Any = None
    effects: Sequence[str] = ()
    secrets: Sequence[str] = field(default=(), repr=False)
    tools: Sequence[Mapping[str, Any]] = ()
    structured: Mapping[str, Any] | Literal[False] = False
    always: bool = False
    native_errors: dict[BaseException, Exception] = field(default_factory=dict, init=False)


class Sender:
    """Sends the requests of one model, and remembers what its server refuses."""

    def __init__(
        self,
        *,
        allow_side_effects: bool = False,
        limits: Limits | None = None,
        retries: int = RETRIES,
    ) -> None:
        check_options(limits, retries)
        self._allow_side_effects = allow_side_effects
        self._limits, self._retries = limits or Limits(), retries
        self._optional = OptionalFields("The model's server")
        self._has_answered = False

    def source(self, request: Request) -> DescribedSource:
        """`request` as a source, or a ValueError if its traces would not be independent."""
        settings = dict(request.settings)
        for name in _NESTED:
            if isinstance(nested := settings.get(name), Mapping):
                settings |= nested
        if (seed := settings.get("seed")) is not None:
            raise ValueError(f"seed={seed!r} would make every trace the same: seed the vote")
        if (n := settings.get("n")) not in (None, 1):
            raise ValueError(f"n={n!r}: each trace is its own request; use max_traces=...")
        effects = [*request.effects, *(k for k, v in settings.items() if v and _EFFECTS.search(k))]
        if effects and not self._allow_side_effects:
            raise ValueError(
                f"every trace would use {', '.join(effects)} on the provider's side: remove that, "
                "or pass allow_side_effects=True"
            )
        messages = [request.prompt, request.tools]
        body = settings | {"model": request.model, "messages": messages, "tools": None}
        # No identity: without the messages and tools in full, a cache could confuse two requests.
        info = replace(describe_request("", body), identity=None)
        required = {"messages", "model", "tools", *(name for name in settings if settings[name])}
        source = DescribedSource(partial(self._trace, request, required), info)
        return govern(source, self._limits, self._retries)

    async def _trace(
        self, request: Request, required: set[str], trace: TraceRequest
    ) -> AsyncGenerator[Chunk]:
        offer = self._optional.offer(required)
        while True:
            extras = offer.keep({"seed": trace.seed, "stream_options": {"include_usage": True}})
            started = False
            prose: list[str] = []  # It stays out of the vote if a call follows it.
            try:
                async with aclosing(request.sample(trace, extras)) as pieces:
                    async for piece in pieces:
                        if not started:
                            started = self._has_answered = True
                            offer.accepted()
                        if isinstance(piece, Ending):
                            for chunk in piece.as_chunks("".join(prose)):
                                yield chunk
                        elif request.tools:
                            prose.append(piece.text)
                            yield replace_chunk(piece, text="", tokens=piece.count())
                        else:
                            yield piece
                return
            except Exception as error:
                fault = sdk_error(
                    error, request.secrets, unreachable=self._unreachable, has_output=started
                )
                if fault is None:
                    raise
                if started or not offer.withdraw(fault):
                    request.native_errors[fault] = error
                    raise fault from None

    def _unreachable(self, reason: str) -> AsyncstopError:
        """If the server has never answered, the address is wrong. If it has, it may be down."""
        message = f"Cannot reach the model's server: {reason}"
        return TransientError(message) if self._has_answered else Unreachable(message)


class Voter(Sender):
    """The options of a voting model, checked once and applied to each turn."""

    def __init__(
        self,
        *,
        on_result: Callable[[Result], object] | None = None,
        always: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**{name: options.pop(name) for name in _OF_THE_SENDER & options.keys()})
        if on_result is not None:
            _checks.function("on_result", on_result)
        turns.check_options(**options)
        self._on_result, self._always, self._options = on_result, always, options
        self._known_fields: set[str] = set()

    async def vote(self, request: Request) -> tuple[Trace, Result]:
        """Vote on one turn, and return the winning trace and the result."""
        options = dict(self._options)
        options["tools"], options["structured"] = request.tools, request.structured
        for name in _FIELD_LISTS & options.keys():
            # An agent's tools may change from turn to turn, so a name need only have matched once.
            matching = turns.fields_among(options[name], **options)
            self._known_fields.update(matching)
            unknown = [each for each in options[name] if each not in self._known_fields]
            # `Turn` rejects the unknown ones.
            options[name] = matching + unknown if request.tools or request.structured else matching
        turn = turns.Turn(self.source(request), always=request.always or self._always, **options)
        try:
            result = await turn.run()
        except (SetupError, AllTracesFailed) as error:
            # Fallbacks, retries and users' handlers all match on the framework's own errors.
            first = (isinstance(error, AllTracesFailed) and error.__cause__) or error
            failure = request.native_errors.get(first, first)
        else:
            if self._on_result is not None:
                self._on_result(result)
            if (reply := turns.reply_of(result)).payload is None:
                raise turns.Abstained(result)  # It looped, and was closed before it had a response.
            return reply, result
        raise failure


def summary(reply: Trace, result: Result) -> dict[str, Any]:
    """The vote as plain data, small enough to keep in a message's history."""
    return {
        "voted": reply.voted,
        "decided": result.decided,
        "agreement": result.agreement,
        "votes": [candidate.votes for candidate in result.tally],
        "traces": len(result.traces),
        "reason": str(result.reason),
    }


def whole_runs(request: Request) -> DescribedSource:
    """A source of an agent's whole runs. None is retried, as its tools may have acted."""
    return Sender(retries=0).source(request)


def responses_reason(status: Any, output_tokens: int, limit: Any) -> Any:
    """Why a reply ended. On the Responses API, most servers call a truncated one completed."""
    return "length" if status == "completed" and limit and output_tokens >= limit else status


def keys_of(model: object) -> list[str]:
    """The API key of a framework's model, from the provider's client that it holds."""
    clients = (getattr(model, name, None) for name in ("client", "_client", "root_async_client"))
    return [key for client in clients if isinstance(key := getattr(client, "api_key", None), str)]


def require_hooks(owner: object, *names: str) -> None:
    """Check for the parts of a framework that we rely on, although they are not public."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise changed_upstream(owner, f"has no {', '.join(missing)}")


def changed_upstream(owner: object, how: str) -> SetupError:
    """The error for a framework that no longer works as an adapter expects."""
    kind = owner if isinstance(owner, type) else type(owner)
    return SetupError(
        f"{kind.__name__} {how}, which asyncstop needs in order to sample it safely. Upgrade "
        "asyncstop, or install an earlier version of the framework."
    )


def scored(
    entries: Iterable[Mapping[str, Any]], text: str = "", reasoning: str = "", arguments: str = ""
) -> Chunk:
    """A piece of a reply, with OpenAI's entry for each of its tokens if they were sent."""
    if entries := list(entries):
        rows = [[top["logprob"] for top in each.get("top_logprobs") or ()] for each in entries]
        return Chunk(text, rows, reasoning=reasoning, logprobs=[e["logprob"] for e in entries])
    tokens = count_piece(len(text) + len(reasoning) + len(arguments))
    return Chunk(text, tokens=tokens, reasoning=reasoning)


def refuse_shared(options: Mapping[str, Any], *names: str) -> None:
    """Reject arguments, such as a session, that concurrent runs would all write to."""
    for name in names:
        if options.get(name) is not None:
            raise ValueError(f"all the runs would share {name}: give each its own with per_trace")


def output_text(output: Any) -> str:
    """A whole run's output as text: itself, or its JSON."""
    return output if isinstance(output, str) else to_json(output).decode()
