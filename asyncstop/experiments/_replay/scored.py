"""Recorded traces read, grouped and scored as a live run would do it, once for all replays."""

import json
import os
import random
import re
from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple, TypeAlias

import msgspec
from anyio.from_thread import BlockingPortal

from asyncstop import _checks
from asyncstop._pools import PoolQuestion, RecordedTrace
from asyncstop._values import is_answer
from asyncstop.controller import Controller
from asyncstop.experiments._data.loading import load_questions
from asyncstop.experiments._data.options import Options, right_letters
from asyncstop.experiments._data.questions import Question
from asyncstop.experiments._data.rows import gold_answers
from asyncstop.experiments._replay.files import SampleFile, open_samples
from asyncstop.experiments._running.scoring import default_extract, is_right, scores_every_wording
from asyncstop.policy.names import extractor_for
from asyncstop.results import Status
from asyncstop.rules.tally import DEFAULT_BUDGET
from asyncstop.sources import TraceRequest
from asyncstop.strategies import Strategy

PathLike: TypeAlias = str | os.PathLike[str]
Extractor: TypeAlias = Callable[[str], Any]
Questions: TypeAlias = PathLike | Iterable[Question]

_NAMED = 5
_TOO_MANY_LOST = 0.05
_SAMPLE_NUMBER = re.compile(r"(?:[-_:#/.][a-zA-Z]*)?[-_:#/.]\d+|[-_:#/.][a-zA-Z]+\d+")
"""What follows a question's id in the id of one request for it: ``-3``, ``_s3``, ``-sample-3``."""


@dataclass(slots=True, eq=False)
class ScoredTrace:
    """A recorded trace with its answer read and scored.

    Attributes:
        group: Shared by the traces that count as one answer; None if it casts no vote.
        answer: The answer that stands for its group.
        confidences: A cache of `RecordedTrace.confidences_for`.
    """

    recorded: RecordedTrace
    tokens: int
    group: Hashable = None
    answer: Any = None
    correct: bool | None = None
    confidences: dict[int, Sequence[float] | None] = field(default_factory=dict)

    @property
    def estimated(self) -> bool:
        """Whether `tokens` is an estimate."""
        return self.recorded.estimated or self.recorded.tokens is None


@dataclass(frozen=True, slots=True)
class ScoredQuestion:
    """A question and its traces. `text` is empty if the file does not have it."""

    id: str
    text: str
    options: tuple[str, ...]
    gold: tuple[Any, ...]
    traces: list[ScoredTrace]
    extractor: Extractor
    model: str | None

    @property
    def labelled(self) -> bool:
        """Whether an answer to it can be scored."""
        return bool(self.gold) or any(trace.correct is not None for trace in self.traces)

    @property
    def identity(self) -> Hashable:
        """What is the same for one question in several files or on several lines."""
        return self.text or self.id, repr(self.gold), self.options

    def scored_by(self, winner: ScoredTrace, voters: Iterable[ScoredTrace]) -> ScoredTrace:
        """The trace to score the answer by: `winner`, unless a wording in its group is wrong."""
        if not (winner.correct and scores_every_wording(self.extractor)):
            return winner
        return next((t for t in voters if t.group == winner.group and not t.correct), winner)

    def shuffled(self, dice: random.Random) -> list[ScoredTrace]:
        """Its traces in a random order, since a file may hold them sorted or as they finished."""
        return dice.sample(self.traces, len(self.traces))


class Samples:
    """The samples at some paths.

    Args:
        extract: An extractor, or its name. If given, stored answers are read again.
        questions: A data set whose gold answers and options are used, matched by id.
        votes: Those that will be played, which may need an extractor other than the default.

    Attributes:
        sizes: Each question's id, and how many traces it has.
        longest: The most traces that any question has.
        budget: The default `max_traces`: that of a vote, or `longest` if that is fewer.
        missing: How many more questions the runs that made the files, or `questions`, have.
        extractors: The names of the extractors in use.
    """

    def __init__(
        self,
        paths: PathLike | Iterable[PathLike],
        extract: str | Extractor | None = None,
        questions: Questions | None = None,
        votes: Iterable[object] = (),
    ) -> None:
        needed = set(map(extractor_for, votes))
        if extract is None and len(needed) > 1:
            raise ValueError(
                "these votes read answers in different ways, and all must vote on the same ones: "
                "choose with --extract, such as number or json"
            )
        suited = extract or next(iter(needed), None)
        paths = [paths] if isinstance(paths, str | os.PathLike) else paths
        self.files = [file for path in paths for file in open_samples(Path(path))]
        if isinstance(questions, str | os.PathLike):
            questions = load_questions(questions, strict=False)
        self._asked = None if questions is None else {each.id: each for each in questions}
        self._rereads = suited is not None
        self._seen: Counter[str] = Counter()
        self._surveys = [_survey(file, self._questions(file)) for file in self.files]
        self.extractors = [suited or default_extract(each.golds) for each in self._surveys]
        self.sizes = [size for each in self._surveys for size in each.sizes]
        unsampled = set(self._asked or ()) - {id for id, _ in self.sizes}
        self.missing = max(sum(each.missing for each in self._surveys), len(unsampled))
        self.longest = max((size for _, size in self.sizes), default=0)
        self.budget = min(DEFAULT_BUDGET, self.longest)
        if not self.longest:
            raise ValueError("there are no traces to replay")

    def budget_for(self, max_traces: int | None) -> int:
        """`max_traces` if enough traces were recorded for it, and by default `budget`."""
        budget = self.budget if max_traces is None else max_traces
        _checks.whole("max_traces, within the traces recorded,", budget, 1, self.longest)
        return budget

    def scored(self, portal: BlockingPortal) -> Iterator[tuple[SampleFile, ScoredQuestion]]:
        """Each question in turn, and its file. Extractors may be async, so they run on `portal`."""
        for file, extract, survey in zip(self.files, self.extractors, self._surveys, strict=True):
            for question in self._questions(file):
                if gold := survey.letters.get(str(question.id)):
                    question = msgspec.structs.replace(question, gold=list(gold))
                options, text = question.options or (), question.question
                extractor = Strategy(extract=extract).extractor(options, question=text)
                scored = portal.call(_score, question, extractor, self._rereads, file.model)
                self._seen.update(
                    traces=len(scored.traces),
                    unlabelled=not scored.labelled,
                    lost=sum(trace.group is None for trace in scored.traces),
                    partial=sum(trace.recorded.is_partial for trace in scored.traces),
                    estimated=sum(trace.estimated for trace in scored.traces),
                    textless=sum(trace.recorded.text is None for trace in scored.traces),
                )
                yield file, scored

    def notes(self, budget: int, *, golds: bool = True, texts: bool = False) -> Iterator[str]:
        """A sentence for each thing that limits figures from these samples, once they are `scored`.

        Args:
            golds: Whether to mention missing gold answers.
            texts: Whether to mention missing replies.
        """
        seen, count = self._seen, len(self.sizes)
        of_all = f"of {seen['traces']:,} traces"
        if missing := self.missing:
            yield f"The run is unfinished: {missing:,} more of its questions have no samples yet."
        if short := self.shorter_than(budget):
            yield f"{short}, and vote on those they have."
        if self.longest == 1:
            yield "Each question has one trace, so there is nothing to vote on."
        if golds and seen["unlabelled"]:
            yield (
                f"{seen['unlabelled']:,} of {count:,} questions have no gold answer and are not "
                "scored. --questions FILE takes gold answers from a data set."
            )
        if seen["lost"] > _TOO_MANY_LOST * seen["traces"]:
            yield (
                f"{seen['lost']:,} {of_all} cast no vote: they failed, were cut short or could not "
                "be read. --extract chooses how to read them."
            )
        if seen["partial"]:
            yield (
                f"{seen['partial']:,} {of_all} were cut short as they were recorded, so the plain "
                "vote that the figures are relative to lacks their tokens and answers."
            )
        if seen["estimated"]:
            yield f"The token counts of {seen['estimated']:,} {of_all} are estimates."
        if texts and seen["textless"]:
            yield f"{seen['textless']:,} {of_all} have no stored text, so your rules saw none."

    def shorter_than(self, budget: int) -> str:
        """In words, the questions that have fewer traces than `budget`; empty if none has."""
        short = [f"{id} has {size}" for id, size in self.sizes if size < budget]
        more = f", and {len(short) - _NAMED:,} more" * (len(short) > _NAMED)
        return (
            f"{len(short):,} of {len(self.sizes):,} questions have fewer than {budget} traces "
            f"(question {', '.join(short[:_NAMED])}{more})"
        ) * bool(short)

    def _questions(self, file: SampleFile) -> Iterable[PoolQuestion]:
        return file.questions() if self._asked is None else _matched(file, self._asked)


class _Survey(NamedTuple):
    """What a first reading of a file shows.

    Attributes:
        missing: How many more questions its run was to have.
        letters: By id, the letters of the options that the golds name, unless those are letters.
    """

    sizes: list[tuple[str, int]]
    missing: int
    golds: list[Any]
    letters: dict[str, tuple[str, ...]]


def _survey(file: SampleFile, questions: Iterable[PoolQuestion]) -> _Survey:
    golds: list[Any] = []
    sizes, keyed = [], {}
    for question in questions:
        id, gold = str(question.id), gold_answers(question.gold)
        sizes.append((id, len(question.traces)))
        golds.extend(gold)
        if gold and question.options:
            keyed[id] = f"{file.path}, question {id}", Options(tuple(question.options)), gold
    letters = {}
    if not all(key in tuple(ascii_uppercase) for *_, keys in keyed.values() for key in keys):
        letters = dict(zip(keyed, right_letters(list(keyed.values())), strict=True))
    return _Survey(sizes, max(file.planned - len(dict(sizes)), 0), golds, letters)


def _matched(file: SampleFile, asked: dict[str, Question]) -> Iterable[PoolQuestion]:
    """The questions of `asked` that `file` has samples for, each with all of them."""
    traces: dict[str, list[RecordedTrace]] = {}
    for entry in file.questions():
        id = str(entry.id)
        stems = (id[:end] for end in range(len(id), 0, -1) if _SAMPLE_NUMBER.fullmatch(id, end))
        match = next((name for name in (id, *stems) if name in asked), None)
        if match is None:
            example = next(iter(asked), "q1")
            raise ValueError(
                f"{file.path}: no question has the id {id!r}. A sample's id must be its "
                f"question's, as in {example!r}, or that and a number, as in '{example}-0'"
            )
        traces.setdefault(match, []).extend(entry.traces)
    return [
        PoolQuestion(
            id=id, question=q.text, options=q.options, gold=list(q.gold), traces=traces[id]
        )
        for id, q in asked.items()
        if id in traces
    ]


async def _score(
    question: PoolQuestion, extractor: Extractor, rereads: bool, model: str | None
) -> ScoredQuestion:
    """Group and score a question's traces. If it `rereads`, the file's own answers are ignored."""
    options, gold = tuple(question.options or ()), gold_answers(question.gold)
    traces = [ScoredTrace(trace, trace.length) for trace in question.traces]
    await _group([t for t in traces if t.recorded.outcome is Status.FINISHED], extractor, rereads)
    verdicts: dict[str, bool | None] = {}
    first_wording: dict[Hashable, Any] = {}
    for trace in (trace for trace in traces if trace.group is not None):
        trace.correct = trace.recorded.correct
        if trace.correct is None:
            if (name := repr(trace.answer)) not in verdicts:
                right = await is_right(extractor, trace.answer, gold)
                verdicts[name] = (not rereads and trace.recorded.answer in gold) or right
            trace.correct = verdicts[name]
        trace.answer = first_wording.setdefault(trace.group, trace.answer)
    return ScoredQuestion(
        str(question.id), question.question or "", options, gold, traces, extractor, model
    )


async def _group(traces: Sequence[ScoredTrace], extractor: Extractor, rereads: bool) -> None:
    """Set each trace's group and answer: from its text, or from those that the file gives."""
    replies: dict[ScoredTrace, str] = {}
    stated: dict[str, Any] = {}  # The answers that the file gives, by the reply made up for each.
    for trace in traces:
        recorded = trace.recorded
        if recorded.text is not None and (rereads or recorded.answer is msgspec.UNSET):
            replies[trace] = recorded.text
        elif recorded.group is not None and not rereads:
            trace.group, trace.answer = ("recorded", recorded.group), recorded.answer
        elif is_answer(recorded.answer):
            replies[trace] = _as_reply(recorded.answer)
            stated[replies[trace]] = recorded.answer
    readings = await _read([text for text, _ in Counter(replies.values()).most_common()], extractor)
    for trace, text in replies.items():
        trace.group, trace.answer = readings[text]
        if trace.group is None and text in stated and not rereads:  # The file calls it an answer.
            trace.group, trace.answer = ("unread", text), stated[text]


async def _read(replies: Sequence[str], extractor: Extractor) -> dict[str, tuple[Hashable, Any]]:
    """Each reply's group and answer in one vote on them all. The commonest should come first."""

    async def source(request: TraceRequest) -> AsyncIterator[str]:
        yield replies[request.index]

    if not replies:
        return {}
    result = await Controller(source, extract=extractor, stop=None, max_traces=len(replies)).run()
    traces = (trace for trace in result.traces if trace.role != "judge")
    return {text: (t.key, t.answer) for text, t in zip(replies, traces, strict=True)}


def _as_reply(answer: Any) -> str:
    """A reply that states `answer`."""
    if isinstance(answer, dict | list):
        return json.dumps(answer)
    return rf"\boxed{{{answer}}}" if "\\" in str(answer) else f"Answer: {answer}"
