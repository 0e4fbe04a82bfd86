"""Turns recorded samples into the records of a run, for reports and calibration."""

import random
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from anyio.from_thread import start_blocking_portal

from asyncstop.experiments._replay.player import Played, Player
from asyncstop.experiments._replay.scored import (
    Extractor,
    PathLike,
    Questions,
    Samples,
    ScoredQuestion,
    ScoredTrace,
)
from asyncstop.experiments._running.store import Manifest, Outcome, Record, StoredRun, StoredTrace
from asyncstop.results import Status
from asyncstop.strategies import Strategy, resolved

ONE_SAMPLE = "one sample"


def as_run(
    path: PathLike, *, extract: str | Extractor | None = None, questions: Questions | None = None
) -> StoredRun:
    """The samples at `path` under three conditions.

    ``one sample`` has a record for every sample, so its accuracy is their mean. ``majority`` is a
    vote of all of a question's samples, and ``vote`` is the default policy.

    Raises:
        ValueError: A file is malformed or empty.
    """
    samples = Samples([path], extract, questions)
    conditions = {ONE_SAMPLE: Strategy(strategy="cot")}
    if samples.longest > 1:
        conditions["majority"] = Strategy(stop="none", max_traces=samples.longest)
        conditions["vote"] = Strategy(max_traces=samples.budget)
    return played_run(samples, str(path), conditions)


def played_run(samples: Samples, data: str, conditions: Mapping[str, Strategy]) -> StoredRun:
    """One vote on each question under each of `conditions`, which must set a `max_traces`."""
    conditions = {name: resolved(strategy) for name, strategy in conditions.items()}
    records = list(_records(samples, conditions))
    written = max(Path(file.path).stat().st_mtime for file in samples.files)
    manifest = Manifest(
        created=datetime.fromtimestamp(written, UTC).isoformat(timespec="seconds"),
        data=data,
        questions=len(samples.sizes) + samples.missing,
        conditions=tuple(conditions),
        model=samples.files[0].model,
    )
    return StoredRun(manifest, conditions, records.__iter__)


def _records(samples: Samples, conditions: Mapping[str, Strategy]) -> Iterator[Record]:
    with start_blocking_portal() as portal:
        players = {
            name: Player(strategy.arguments(), portal)
            for name, strategy in conditions.items()
            if name != ONE_SAMPLE
        }
        for number, (file, question) in enumerate(samples.scored(portal)):
            id = f"{file.path.stem}/{question.id}" if samples.files[1:] else question.id
            if ONE_SAMPLE in conditions:
                for repeat, trace in enumerate(question.traces):
                    alone = Played(None, None if trace.group is None else trace, [trace.tokens], 0)
                    yield _record(question, [trace], alone, id, ONE_SAMPLE, repeat)
                if not question.traces:
                    yield _record(question, [], Played(None, None, [], 0), id, ONE_SAMPLE)
            traces = question.shuffled(random.Random(number))
            for name, player in players.items():
                yield _record(question, traces, player.play(question, traces), id, name)


def _record(
    question: ScoredQuestion,
    traces: Sequence[ScoredTrace],
    played: Played,
    id: str,
    condition: str,
    repeat: int = 0,
) -> Record:
    launched = traces[: len(played.tokens)]
    groups = {trace.group: n for n, trace in enumerate(launched) if trace.group is not None}
    stored = [_stored(trace, index, played, groups) for index, trace in enumerate(launched)]
    tokens, prompts = sum(t.tokens for t in stored), sum(t.prompt_tokens for t in stored)
    of_the_vote: dict[str, Any] = {}
    if result := played.result:
        names = "decided", "agreement", "abstained", "reason", "confidence", "tally"
        of_the_vote = {name: getattr(result, name) for name in names}
        of_the_vote["winner"] = result.winner and result.winner.index
    right = (trace.answer for trace in question.traces if trace.correct)
    return Record(
        id=id,
        condition=condition,
        repeat=repeat,
        question=question.text,
        options=question.options,
        # A file may mark each trace right or wrong, and give no gold answer.
        gold=question.gold or ((next(right, None),) if question.labelled else ()),
        answer=played.winner and played.winner.answer,
        outcome=_outcome(played, stored),
        tokens=tokens,
        fresh_tokens=tokens,
        estimated_tokens=sum(trace.tokens for trace in stored if trace.tokens_estimated),
        prompt_tokens=prompts,
        fresh_prompt_tokens=prompts,
        traces=tuple(stored),
        **of_the_vote,
    )


def _stored(
    trace: ScoredTrace, index: int, played: Played, groups: Mapping[Any, int]
) -> StoredTrace:
    live = played.result and played.result.traces[index]
    status = live.status if live else trace.recorded.outcome
    complete = status not in (Status.CANCELLED, Status.DROPPED)
    return StoredTrace(
        index=index,
        status=status,
        answer=trace.answer if complete else None,
        tokens=round(played.tokens[index]),
        tokens_estimated=trace.estimated,
        prompt_tokens=trace.recorded.prompt_tokens,
        text=(trace.recorded.text or "") if complete else "",
        group=groups.get(trace.group),
        voted=live.voted if live else trace.group is not None,
    )


def _outcome(played: Played, traces: Sequence[StoredTrace]) -> Outcome:
    if played.winner is not None:
        right = played.winner.correct
        return "unlabelled" if right is None else "correct" if right else "wrong"
    if played.result and played.result.abstained:
        return "abstained"
    return "failed" if all(trace.status == Status.FAILED for trace in traces) else "unparseable"
