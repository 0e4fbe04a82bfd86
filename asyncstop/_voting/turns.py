"""The vote on one turn of a chat, which may have nothing to vote on.

It opens with a single trace. If that reply has nothing to vote on, it is the turn's reply and no
more is spent. Otherwise it is the first ballot of an ordinary vote.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from asyncstop._engine import LiveTrace
from asyncstop._schemas import NO_SCHEMA, Schema
from asyncstop._tool_calls import ToolCall, read_tool_calls
from asyncstop._values import FREE_TEXT_SAMPLES, Comparer, FieldOptions
from asyncstop._voting.reading import Exact, ObjectKey, OtherReplies, Reading
from asyncstop._voting.settings import VoteSettings
from asyncstop._voting.voting import Voting
from asyncstop._voting.wording import WordingDecider
from asyncstop.answers import JSON, Extractor
from asyncstop.results import LOOP, Reason, Result, Status
from asyncstop.sources import Source

OPENING_TRIES = 3
"""The most opening traces that may fail, loop or be empty, one after another."""

_NO_CALLS = Reading("[]", Exact("no calls"))

OUTPUT = ""
"""Stands for structured output, where a tool's name is expected."""

Schemas: TypeAlias = Mapping[str, Schema]
"""Each tool's schema by its name, and the `OUTPUT`'s."""


class Comparison:
    """Gives the `ObjectKey` of each reply in one turn.

    Args:
        output_options: The extractor's own options, which apply to structured output only.
        is_described: Whether `schemas` declare every field. If not, names are checked on replies.

    Raises:
        ValueError: A name in `options` is not a field of the schemas.
    """

    def __init__(
        self,
        schemas: Schemas,
        options: FieldOptions,
        output_options: FieldOptions,
        *,
        is_described: bool,
    ) -> None:
        self._schemas, self._options = schemas, options
        output = Comparer(options.plus(output_options), schemas.get(OUTPUT, NO_SCHEMA))
        self._comparers = {OUTPUT: output}
        self._undeclared = [name for name in options.names if not is_field(name, schemas)]
        if is_described and self._undeclared:
            known = [f"{t}.{name}" if t else name for t, s in schemas.items() for name in s.names]
            raise ValueError(
                f"{self._undeclared[0]!r} is not a field of this turn's tools or output: "
                f"{_listed(known)}"
            )

    def of_output(self, answer: Any) -> ObjectKey:
        """The key of a JSON reply, once decoded."""
        return ObjectKey.of((self._comparers[OUTPUT], answer))

    def of_calls(self, calls: Sequence[ToolCall]) -> ObjectKey | None:
        """The key of a reply's calls; None if any has nested its arguments or copied its schema."""
        objects = [(self._comparer(call.name), call.arguments) for call in calls]
        if any(comparer.schema.misplaced_fields(arguments) for comparer, arguments in objects):
            return None
        return ObjectKey.of(*objects)

    def check_names(self, keys: Collection[ObjectKey]) -> None:
        """Raise ValueError for a name that neither the schemas nor these replies have."""
        if not (keys and self._undeclared):
            return
        seen = {n for key in keys for each, value in key.objects for n in each.names_in(value)}
        if unknown := [name for name in self._undeclared if name not in seen]:
            raise ValueError(
                f"{unknown[0]!r} is not a field of any reply: {_listed(sorted(seen))}. If it is "
                "optional, or another tool's, give the definitions in tools= or structured="
            )

    def _comparer(self, tool: str) -> Comparer:
        if tool not in self._comparers:
            schema = self._schemas.get(tool, NO_SCHEMA)
            self._comparers[tool] = Comparer(self._options, schema, tool=tool)
        return self._comparers[tool]


def is_field(name: str, schemas: Schemas) -> bool:
    """Whether a field may have this dotted name, with or without its tool's in front."""
    return any(
        schema.may_have(path.split("."))
        for tool, schema in schemas.items()
        for path in {name, name.removeprefix(f"{tool}.")}
    )


def _listed(names: Sequence[str]) -> str:
    some = ", ".join(repr(name[:60]) for name in names[:20]) + (", ..." if names[20:] else "")
    return f"the fields are {some}" if names else "there are no fields to compare"


class TurnVoting(Voting):
    """Votes on a turn, or passes on its first reply. Either way that reply is `Result.winner`.

    Args:
        output: The schema of structured output, as the model was given it.
        tools: Whether a reply may be a tool call.
        always: Whether to vote without waiting to see what the first reply holds.
    """

    _closes_early = False  # A framework's own response arrives only with the last chunk.

    def __init__(
        self,
        source: Source,
        settings: VoteSettings,
        comparison: Comparison,
        output: Schema,
        *,
        tools: bool,
        always: bool,
    ) -> None:
        self._comparison, self._tools = comparison, tools
        if json := settings.json:
            settings = replace(settings, extract=_Output(json, output, comparison))
        super().__init__(
            source, settings, _Calls(comparison, lambda: self._voting) if tools else None
        )
        if tools or json:
            self._speculation_cap, self._decider_type = FREE_TEXT_SAMPLES, WordingDecider
        # Whoever asks for abstention must never get a reply that no vote has seen.
        self._voting = always or settings.abstain is not None
        self._passed_on = False

    def _deliver(self, result: Result) -> None:
        self._decide(self._with_reply(result))

    def _step(self) -> bool:
        if not self._voting:
            self._open()
        return self._voting and super()._step()

    def _open(self) -> None:
        """Send one trace at a time, until one shows whether there is anything to vote on."""
        tries = len(samples := self._pipeline.samples)
        last = samples[-1] if samples else None
        if last and (last.fault or self._starts_a_vote(last.trace)):
            self._voting = True
        elif last and not last.ended:
            return
        elif last and _is_a_reply(last.trace):
            self._passed_on = True
            self._finish(Reason.NO_VOTES, tries)
        elif tries == min(OPENING_TRIES, self.settings.max_traces):
            self._finish(Reason.NO_VOTES, tries)
        else:
            self._scheduler.send(1)

    def _starts_a_vote(self, trace: LiveTrace) -> bool:
        if trace.key is not None or trace.status is Status.DROPPED:
            return True
        return self._tools and trace.status is Status.FINISHED and bool(read_tool_calls(trace.text))

    def _with_reply(self, result: Result) -> Result:
        if self._passed_on:
            detail = "not voted on: the first reply has nothing to vote on"
            return replace(result, winner=result.traces[-1], abstained=False, detail=detail)
        keys = [trace.key for trace in result.traces if trace.voted]
        self._comparison.check_names([key for key in keys if isinstance(key, ObjectKey)])
        if result.winner is None and not result.abstained:
            ended = [t for t in result.traces if t.status in (Status.FINISHED, Status.TRUNCATED)]
            ended.sort(key=lambda trace: (not trace.text.strip(), trace.status != Status.FINISHED))
            return replace(result, winner=next(iter(ended), None))
        if result.winner is not None and result.winner.key == _NO_CALLS.key:
            voters = (t for t in result.traces if t.voted and t.key == _NO_CALLS.key)
            winner = next((trace for trace in voters if trace.text.strip()), result.winner)
            notes = (result.detail, "not compared: the words of replies that call no tool")
            return replace(result, winner=winner, detail="; ".join(filter(None, notes)))
        return result


def _is_a_reply(trace: LiveTrace) -> bool:
    """Whether a trace can be passed on: it has text, or reached the token limit."""
    if trace.status is Status.FINISHED:
        return bool(trace.text.strip())
    return trace.status is not Status.FAILED and trace.finish_reason != LOOP


class _Output(Extractor[Any]):
    """Reads structured output, and compares it by the turn's options."""

    def __init__(self, json: JSON[Any], schema: Schema, comparison: Comparison) -> None:
        self._json, self._schema, self._comparison = json, schema, comparison

    def __call__(self, text: str) -> Any:
        answer = self._json(text)
        return None if self._schema.misplaced_fields(answer) else answer

    def why_unread(self, text: str) -> str:
        return self._schema.misplaced_fields(self._json(text)) or self._json.why_unread(text)

    def key(self, answer: Any) -> ObjectKey:
        return self._comparison.of_output(answer)


class _Calls(OtherReplies):
    """Reads tool calls as votes. `extract`, `key` and `equal` never see them."""

    def __init__(self, comparison: Comparison, voting: Callable[[], bool]) -> None:
        self._comparison = comparison
        self._voting = voting

    def recognise(self, text: str) -> Reading | None:
        calls = read_tool_calls(text)
        return Reading(text, self._comparison.of_calls(calls)) if calls else None

    def unread(self) -> Reading | None:
        # If prose cast no vote, one stray call would beat any number of refusals.
        return _NO_CALLS if self._voting() else None
