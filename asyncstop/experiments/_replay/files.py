"""The samples at a path: a recorded run, a pool, another tool's log, or a folder of logs."""

import gzip
import io
import json
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from asyncstop._pools import PoolQuestion
from asyncstop.experiments._data.rows import MAX_BYTES, TOO_LARGE
from asyncstop.experiments._replay import logs
from asyncstop.experiments._running import store

if sys.version_info >= (3, 14):
    import zipfile
else:
    from backports.zstd import zipfile  # Inspect compresses its logs with Zstandard.

_LISTS = ("traces", "samples", "responses")
"""What a pool's line may call its list of traces."""

_SHAPES = (
    'a line must look like {"id": 1, "gold": "42", "traces": ["a reply", "another"]} or '
    '{"id": 1, "gold": "42", "text": "a reply"}, or come from lm-eval, Inspect or a batch runner'
)


@dataclass(frozen=True)
class SampleFile:
    """The samples in one file.

    Attributes:
        questions: Reads them again at each call. A pool is streamed, as logprobs make it large.
        model: The model that made them, if the file says.
        planned: How many questions the run was to have, if the file says.
    """

    path: Path
    questions: Callable[[], Iterable[PoolQuestion]]
    model: str | None = None
    planned: int = 0


def open_samples(path: Path) -> list[SampleFile]:
    """The file at `path`, or each file of samples in the folder there.

    Raises:
        ValueError: There are none, or one is malformed; the message names the file and the line.
    """
    if path.name == store.POOL and path.with_name(store.MANIFEST).is_file():
        path = path.parent  # The folder also knows which questions failed.
    if not path.is_dir():
        return [_open(path)]
    if (path / store.MANIFEST).is_file():
        return [_recorded_run(path)]
    # Inspect names a log in JSON by its time, its task and an id.
    patterns = ("samples_*.jsonl", "*.eval", "????-??-??T*_*_*.json")
    files = [_open(found) for found in sorted(chain(*map(path.rglob, patterns)))]
    if not files:
        raise ValueError(f"{path} is not a run folder, and has no log of lm-eval or Inspect in it")
    if len(models := {file.model for file in files if file.model}) > 1:
        names = ", ".join(sorted(models))
        raise ValueError(f"{path} has logs of several models ({names}): name the files to read")
    return files


def _recorded_run(folder: Path) -> SampleFile:
    manifest, pool = store.read_manifest(folder), folder / store.POOL
    if not pool.is_file():
        raise ValueError(f"{folder} has no recorded traces: make the run with --record")

    def questions() -> Iterator[PoolQuestion]:
        seen, replies = set(), cache(partial(_replies, folder))
        for question in _pool(pool):
            seen.add(str(question.id))
            # Before version 0.3, only the run's records held the replies.
            if all(trace.text is None for trace in question.traces):
                stored = replies().get((str(question.id), *(t.tokens for t in question.traces)), ())
                for n, (text, reasoning) in enumerate(stored):
                    question.traces[n] = replace(question.traces[n], text=text, reasoning=reasoning)
            yield question
        # A question that failed may be a hard one, so it counts, with no traces.
        for record, _ in store.scan(folder / store.FAILURES):
            if record.id not in seen:
                seen.add(record.id)
                yield PoolQuestion(id=record.id, gold=list(record.gold), traces=[])

    return SampleFile(folder, questions, manifest.model, manifest.questions)


def _replies(folder: Path) -> dict[tuple[object, ...], list[tuple[str, str]]]:
    """The text and reasoning of each record's samples, by its id and their lengths."""
    found: dict[tuple[object, ...], list[tuple[str, str]]] = {}
    for record, _ in store.scan(folder / store.RECORDS):
        samples = [trace for trace in record.traces if trace.role != "judge"]
        found[record.id, *(t.tokens for t in samples)] = [(t.text, t.reasoning) for t in samples]
    return found


def _open(path: Path) -> SampleFile:
    if zipfile.is_zipfile(path):
        return _inspect_archive(path)
    rows = _rows(path)
    location, first = next(rows, ("", None))
    if first is None:
        raise ValueError(f"{path} has no samples in it")
    rows = chain([(location, first)], rows)
    with _reading(path, location):
        if "eval" in first:
            samples = enumerate(first.get("samples") or (), 1)
            return _inspect(path, first, ((f"sample {n}", sample) for n, sample in samples))
        model = logs.batch_body(first).get("model") if "custom_id" in first else None
    if "custom_id" in first:
        return SampleFile(path, _joined(path, rows, logs.from_batch).__iter__, model)
    if "resps" in first:
        questions = _joined(path, _first_filter(rows, first.get("filter")), logs.from_lm_eval)
        return SampleFile(path, questions.__iter__, _lm_eval_model(path))
    if first.keys().isdisjoint(_LISTS):
        return SampleFile(path, _joined(path, rows, _from_reply).__iter__)
    return SampleFile(path, partial(_pool, path))


def _pool(path: Path) -> Iterator[PoolQuestion]:
    for number, (location, row) in enumerate(_rows(path), 1):
        with _reading(path, location):
            listed = next((row[name] for name in _LISTS if name in row), None)
            if not isinstance(listed, list):
                raise ValueError(_SHAPES)
            question = _question({"id": number, "gold": row.get("answer")} | row, listed)
        yield question


def _from_reply(row: logs.Entry) -> PoolQuestion:
    """A line that holds one reply. Its ``answer`` is ignored, since that may be the gold answer."""
    if not {"id", "text"} <= row.keys():
        raise ValueError(_SHAPES)
    trace = {name: value for name, value in row.items() if name != "answer"}
    return _question(row, [trace])


def _question(row: logs.Entry, listed: Iterable[Any]) -> PoolQuestion:
    """Convert leniently, since pandas writes 12 as 12.0. A null text is an empty reply."""
    given = ({"text": each} if isinstance(each, str | None) else each for each in listed)
    traces = [each | {"text": each["text"] or ""} if "text" in each else each for each in given]
    return msgspec.convert({**row, "traces": traces}, PoolQuestion, strict=False)


def _first_filter(
    rows: Iterable[tuple[str, logs.Entry]], name: str | None
) -> Iterator[tuple[str, logs.Entry]]:
    """lm-eval logs every document again for each of a task's filters, and may not name them."""
    seen = set()
    for location, row in rows:
        replies = repr((row.get("doc_id"), row.get("resps")))
        if row.get("filter") == name and replies not in seen:
            yield location, row
        if name is None:
            seen.add(replies)


def _lm_eval_model(samples: Path) -> str | None:
    """The model's name, from the results that lm-eval wrote at the same time as `samples`."""
    results = samples.with_name(f"results_{samples.stem.rpartition('_')[2]}.json")
    return next(_rows(results))[1].get("model_name") if results.is_file() else None


def _inspect_archive(path: Path) -> SampleFile:
    with zipfile.ZipFile(path) as archive:

        def read(name: str) -> Any:
            with _reading(path, name):
                if archive.getinfo(name).file_size > MAX_BYTES:
                    raise ValueError(TOO_LARGE)
                return json.loads(archive.read(name))

        # A sample that was retried is in the archive twice, and its name gives the later one.
        names = dict.fromkeys(archive.namelist())
        header = next((n for n in ("header.json", "_journal/start.json") if n in names), None)
        if header is None:
            raise ValueError(f"{path} is an archive, but not a log of Inspect: {_SHAPES}")
        samples = ((name, read(name)) for name in sorted(names) if name.startswith("samples/"))
        return _inspect(path, read(header), samples)


def _inspect(path: Path, header: logs.Entry, samples: Iterable[tuple[str, Any]]) -> SampleFile:
    questions, task = _joined(path, samples, logs.from_inspect), header["eval"]
    if not questions:
        raise ValueError(f"{path} has no samples in it: run Inspect without --no-log-samples")
    planned = len(task["dataset"].get("sample_ids") or ())
    return SampleFile(path, questions.__iter__, task["model"], planned)


def _joined(
    path: Path, rows: Iterable[tuple[str, Any]], convert: Callable[[Any], PoolQuestion]
) -> list[PoolQuestion]:
    """One question for each id, with the traces of all its rows."""
    questions: dict[str, PoolQuestion] = {}
    for location, row in rows:
        with _reading(path, location):
            part = convert(row)
            whole = questions.setdefault(str(part.id), part)
            if (whole.gold, whole.options) != (part.gold, part.options):
                raise ValueError(f"the id {part.id!r} had another gold answer or other options")
        if whole is not part:
            whole.traces.extend(part.traces)
    return list(questions.values())


def _rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a JSONL or JSON file, gzipped or not, each with its location."""
    with _reading(path, "the text"):
        raw = gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # noqa: SIM115
        text = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]))
    with text:
        for location, value in _values(path, text):
            many = isinstance(value, list)
            for number, row in enumerate(value if many else [value], 1):
                where = f"item {number}" if many else location
                if not isinstance(row, dict):
                    raise _Unreadable(f"{path}, {where}: {_SHAPES}")
                yield where, row


def _values(path: Path, text: io.TextIOBase) -> Iterator[tuple[str, Any]]:
    with _reading(path, "the text"):
        for number, line in enumerate(iter(partial(text.readline, MAX_BYTES), ""), 1):
            with _reading(path, f"line {number}"):
                # Indented JSON opens with a line that is not a whole value.
                if line.rstrip().endswith(("[", "{", ",")):
                    line += text.read(MAX_BYTES - len(line))
                if len(line) >= MAX_BYTES:
                    raise ValueError(TOO_LARGE)
                if line.isspace():
                    continue
                value = json.loads(line)
            yield f"line {number}", value


class _Unreadable(ValueError):
    """An error that names its file and location already."""


@contextmanager
def _reading(path: Path, location: str) -> Iterator[None]:
    """Turn whatever a malformed entry causes into a message that names it."""
    damaged = EOFError, gzip.BadGzipFile, zlib.error, zipfile.BadZipFile, RecursionError
    try:
        yield
    except _Unreadable:
        raise
    except json.JSONDecodeError as error:
        raise _Unreadable(f"{path}, {location}: not valid JSON ({error}); {_SHAPES}") from None
    except KeyError as error:
        raise _Unreadable(f"{path}, {location}: the field {error} is missing") from None
    except (ValueError, TypeError, AttributeError, msgspec.ValidationError, *damaged) as error:
        raise _Unreadable(f"{path}, {location}: {error}") from None
