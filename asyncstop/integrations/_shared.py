"""What the frameworks share: a request as a source, and a vote on it.

An adapter describes a `Request`, whose `sample` streams one reply as `Chunk`s and then an `Ending`.
"""

import re
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from msgspec.structs import replace as replace_chunk
from pydantic_core import to_json

from asyncstop import _checks
from asyncstop._wire.faults import sdk_error
from asyncstop.backends import canonical_tool_calls
from asyncstop.backends._transport.requests import describe_request
from asyncstop.errors import AllTracesFailed, SetupError
from asyncstop.results import Result, Trace
from asyncstop.sources import FAULTS, TRUNCATED, Chunk, DescribedSource, TraceRequest
from asyncstop.turns import Turn, reply_of

PerTrace: TypeAlias = Callable[[TraceRequest], Mapping[str, Any]]
"""Gives the arguments that differ between whole runs."""

_NESTED = ("model_kwargs", "extra_args", "extra_body")
# Under any provider's prefix, as in `openai_conversation_id`.
_EFFECTS = re.compile(
    r"(?:^|_)(?:conversation(?:_id)?|background|container|native_tools|mcp_servers"
    r"|web_search_options)$"
)
_EXTRAS = re.compile(r"\b(?:seed|stream_options|include_usage)\b")


@dataclass(frozen=True, slots=True, kw_only=True)
class Ending:
    """A whole reply.

    Attributes:
        payload: The framework's own object.
        text: Any of its text that no chunk held.
        calls: The name and arguments of each call that the framework would run.
        reasons: Whatever the framework and the server said about why it ended.
        usage: The server's count of prompt and output tokens, or zeros.
    """

    payload: Any
    text: str = ""
    calls: Sequence[tuple[str, Any]] = ()
    reasons: Sequence[Any] = ()
    usage: tuple[int, int] = (0, 0)


@dataclass(kw_only=True, eq=False)
class Request:
    """One model turn or whole run, to be sampled many times.

    Attributes:
        sample: Streams one reply. Its second argument says whether to send a seed and ask for
            usage, which some servers reject.
        settings: The sampling settings, by their usual names.
        prompt: The prompt's strings, in any nesting of lists and dicts, to estimate its size.
        effects: The names of whatever acts inside the request, and so would act for every trace.
        tools: As for `Turn`; so are `structured` and `always`.
    """

    sample: Callable[[TraceRequest, bool], AsyncGenerator[Chunk | Ending]]
    model: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    prompt: Any = None
    effects: Sequence[str] = ()
    tools: bool = False
    structured: bool = False
    always: bool = False
    native_errors: dict[BaseException, Exception] = field(default_factory=dict, init=False)
    _extras: bool = field(default=True, init=False)

    def source(self, *, allow_side_effects: bool) -> DescribedSource:
        """The request as a source, or a ValueError if its traces would not be independent."""
        settings = dict(self.settings)
        for name in _NESTED:
            if isinstance(nested := settings.get(name), Mapping):
                settings |= nested
        if (seed := settings.get("seed")) is not None:
            raise ValueError(f"seed={seed!r} would make every trace the same: seed the vote")
        if (n := settings.get("n")) not in (None, 1):
            raise ValueError(f"n={n!r}: each trace is its own request; use max_traces=...")
        effects = [*self.effects, *(k for k, v in settings.items() if v and _EFFECTS.search(k))]
        if effects and not allow_side_effects:
            raise ValueError(
                f"every trace would use {', '.join(effects)} on the provider's side: remove that, "
                "or pass allow_side_effects=True"
            )
        body = settings | {"model": self.model, "messages": self.prompt, "tools": None}
        # No identity: without the messages and tools in full, a cache could confuse two requests.
        return DescribedSource(self._trace, replace(describe_request("", body), identity=None))

    async def _trace(self, trace: TraceRequest) -> AsyncGenerator[Chunk]:
        while True:
            extras, started = self._extras, False
            try:
                async with aclosing(self._reply(trace, extras)) as chunks:
                    async for chunk in chunks:
                        started = True
                        yield chunk
                return
            except Exception as error:
                if (ours := sdk_error(error)) is None:
                    raise
                rejected = ours.status in (400, 422) and _EXTRAS.search(str(ours))
                if started or not (extras and rejected):
                    self.native_errors[ours] = error
                    raise ours from None
                self._extras = False

    async def _reply(self, trace: TraceRequest, extras: bool) -> AsyncGenerator[Chunk]:
        held: list[str] = []  # Prose that turns out to precede a call must stay out of the vote.
        async with aclosing(self.sample(trace, extras)) as pieces:
            async for piece in pieces:
                if isinstance(piece, Ending):
                    ending = piece
                elif self.tools:
                    held.append(piece.text)
                    yield replace_chunk(piece, text="", tokens=piece.count())
                else:
                    yield piece
        said = [str(reason).lower() for reason in ending.reasons if reason]
        cut = next((reason for reason in said if reason in FAULTS | TRUNCATED), None)
        yield Chunk(
            prompt_tokens=ending.usage[0] or None,
            output_tokens=ending.usage[1] or None,
            finish_reason=cut or next(iter(said), None),
            payload=ending.payload,
        )
        if ending.calls and not cut:
            yield Chunk(canonical_tool_calls(ending.calls), tokens=0)
        else:
            yield Chunk("".join(held) + ending.text, tokens=0)


class Voter:
    """The options of a voting model, checked once and applied to each turn."""

    def __init__(
        self,
        *,
        allow_side_effects: bool = False,
        on_result: Callable[[Result], object] | None = None,
        always: bool = False,
        **options: Any,
    ) -> None:
        if on_result is not None:
            _checks.function("on_result", on_result)
        Turn(_no_source, tools=False, structured=False, **options)
        self._allow_side_effects = allow_side_effects
        self._on_result = on_result
        self._always = always
        self._options = options

    async def vote(self, request: Request) -> tuple[Trace, Result]:
        """The trace to return, and the result that it came from."""
        turn = Turn(
            request.source(allow_side_effects=self._allow_side_effects),
            tools=request.tools,
            structured=request.structured,
            always=request.always or self._always,
            **self._options,
        )
        try:
            result = await turn.run()
        except (SetupError, AllTracesFailed) as error:
            # Fallbacks, retries and users' handlers all match on the framework's own errors.
            first = (isinstance(error, AllTracesFailed) and error.__cause__) or error
            failure = request.native_errors.get(first, first)
        else:
            if self._on_result is not None:
                self._on_result(result)
            return reply_of(result), result
        raise failure


def _no_source(trace: TraceRequest) -> Any:
    raise NotImplementedError


def scored(
    entries: Iterable[Mapping[str, Any]], text: str = "", reasoning: str = "", arguments: str = ""
) -> Chunk:
    """A piece of a reply, with OpenAI's entry for each of its tokens if they were sent."""
    if entries := list(entries):
        rows = [[top["logprob"] for top in each.get("top_logprobs") or ()] for each in entries]
        return Chunk(text, rows, reasoning=reasoning, logprobs=[e["logprob"] for e in entries])
    return Chunk(
        text, tokens=Chunk(text + arguments, reasoning=reasoning).count(), reasoning=reasoning
    )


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


def refuse_shared(options: Mapping[str, Any], *names: str) -> None:
    """Refuse the arguments that would have every whole run write to one place."""
    for name in names:
        if options.get(name) is not None:
            raise ValueError(f"all the runs would share {name}: give each its own with per_trace")


def output_text(output: Any) -> str:
    """A whole run's output as text: itself, or its JSON."""
    return output if isinstance(output, str) else to_json(output).decode()
