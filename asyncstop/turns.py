"""`Turn`: a vote on one turn of a chat, for agent frameworks and the gateway."""

from collections.abc import Sequence
from typing import Any, final

from asyncstop._voting.turns import TurnVoting
from asyncstop.answers import JSON, FinalAnswer
from asyncstop.controller import Controller
from asyncstop.driver import Run
from asyncstop.errors import AsyncstopError
from asyncstop.results import Result, Trace
from asyncstop.sources import Source

__all__ = ["Abstained", "Turn", "reply_of"]


@final
class Turn(Run):
    """Votes on a tool call, structured output or a marked answer, and passes on anything else.

    One trace goes first. If it has nothing to vote on, or is truncated, it is the reply; if it
    fails, another takes its place, up to three in all. Get the reply with `reply_of`.

    Args:
        source: Opens one reply. A tool call is the text that `canonical_tool_calls` gives.
        tools: Whether the model may call a tool. Once a vote is under way, replies in free text
            count together as the answer ``"[]"``: no call.
        structured: Whether any reply but a tool call is JSON. It implies `always`.
        always: Start the vote at once, as when the request requires a tool call. If no trace
            votes, the first whole one is the reply, unless `abstain` is set.
        ignore: Tools' arguments and fields of JSON output, named as for `PerField`, that are left
            out of the comparison: say, an explanation that is never worded the same twice.
        deadline: As for `Controller`.
        token_budget: Likewise.
        token_events: Likewise.
        **options: `Controller`'s other arguments. `extract` is by default ``JSON()`` if
            `structured`, and otherwise ``FinalAnswer(bare=False)``. It never sees a tool call,
            nor do `key` and `equal`.

    Raises:
        ValueError: As for `Controller`, or `vote` is `PerField`, whose answer is no one reply.
    """

    def __init__(
        self,
        source: Source,
        *,
        tools: bool = False,
        structured: bool = False,
        always: bool = False,
        ignore: Sequence[str] = (),
        deadline: float | None = None,
        token_budget: int | None = None,
        token_events: bool = False,
        **options: Any,
    ) -> None:
        if options.get("extract") is None:
            options["extract"] = JSON() if structured else FinalAnswer(bare=False)
        settings = Controller(source, **options)._policy.settings
        super().__init__(
            TurnVoting(source, settings, tools=tools, always=always or structured, ignore=ignore),
            deadline=deadline,
            token_budget=token_budget,
            token_events=token_events,
        )


class Abstained(AsyncstopError):
    """A turn has no reply: its vote abstained, or ended before any trace was whole.

    Attributes:
        result: The run's result, with its tally, its traces and their usage.
    """

    def __init__(self, result: Result) -> None:
        # Not `detail` when no trace voted, as that quotes a reply and errors end up in logs.
        why = result.detail if result.tally or result.cut_short else "no trace voted"
        super().__init__(f"no reply after {len(result.traces)} traces: {why}")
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
