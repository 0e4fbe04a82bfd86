"""What a run folder holds, and how to read it.

::

    config.json      the resolved configuration
    manifest.json    a `Manifest`
    records.jsonl    a `Record` for each question, condition and repeat that has finished
    failures.jsonl   a `Record` for each attempt that failed
    pool.jsonl       with ``record``, the traces in the form that `replay` reads

The ``.jsonl`` files are only ever appended to, so a crash can harm no more than the last line.
Each line has its own version, since an older run gains lines of a newer version when it resumes.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

import msgspec
from msgspec.structs import replace

from asyncstop.cosq import Need
from asyncstop.experiments._running.config import ResolvedConfig
from asyncstop.results import Candidate, Trace
from asyncstop.strategies import VERSION_1_DEFAULTS, Strategy, resolved

VERSION = 3
VERSION_2_DEFAULTS: Mapping[str, Any] = {"strict": False}
"""In version 2, abstention accepted every decision of the default stop rule, such as 3-0."""

CONFIG, MANIFEST = "config.json", "manifest.json"
RECORDS, FAILURES, POOL = "records.jsonl", "failures.jsonl", "pool.jsonl"

Outcome: TypeAlias = Literal["correct", "wrong", "abstained", "unparseable", "failed", "unlabelled"]
Key: TypeAlias = tuple[str, str, int]
"""A question's id, a condition's name and a repeat."""

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class StoredTrace(Trace):
    """A `Trace` as a run stores it: without its key, payload and per-token values.

    Attributes:
        error: Why it failed, as text.
        group: A number shared by the record's traces that give the same answer. None in version 1.
        prompt: The index of its prompt in the record's `prompts`; None if it was never opened.
        start: When it was launched, in seconds from the start of its question.
        end: When it ended, on the same clock.
        curve: Its confidence, if it was scored: the means of up to 32 equal spans of its tokens.
    """

    key: None = None
    error: str | None = None  # type: ignore[assignment]
    group: int | None = None
    prompt: int | None = None
    start: float = 0.0
    end: float = 0.0
    curve: tuple[float, ...] = ()


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """One question under one condition in one repeat. Fields not listed are those of `Result`.

    Attributes:
        version: In version 1, `agreement` is a share of the votes alone and leaves out the traces
            that were lost, and there are no `prompts` or `estimated_tokens`.
        question: The question's text.
        history: The messages before it, if it ends a conversation.
        options: Its choices, in the order shown.
        gold: The right answers, any of which will do; letters, if there are options.
        answer: The predicted answer, or None.
        outcome: ``"unlabelled"`` is an answer to a question with no gold. ``"failed"`` says that
            the server gave too little to score, and `error` says why.
        seconds: Wall time from the question's start, waits for a free stream included.
        tokens: Output tokens, the sum of `fresh_tokens` (from the model) and `cached_tokens`.
            It includes traces that failed and were requested again, which `traces` leaves out.
        estimated_tokens: How many of `tokens` no server counted, as in a cancelled trace.
        shared_cache: Whether a strategy that cancels traces could be served another's. If not,
            its cached traces are its own, from a call that was stopped. Version 1 always shared.
        prompt_tokens: Like `tokens`, for prompts.
        prompts: Each conversation as it was sent to the model.
        score: CoSQ's gate score.
        needs: What CoSQ listed and probed.
    """

    version: int = VERSION
    id: str
    condition: str
    repeat: int = 0
    question: str
    history: tuple[dict[str, Any], ...] = ()
    options: tuple[str, ...] = ()
    gold: tuple[Any, ...] = ()
    answer: Any = None
    outcome: Outcome
    error: str | None = None
    seed: int = 0
    seconds: float = 0.0
    tokens: int = 0
    fresh_tokens: int = 0
    cached_tokens: int = 0
    estimated_tokens: int = 0
    cost: float | None = None
    shared_cache: bool = False
    prompt_tokens: int = 0
    fresh_prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    decided: bool = False
    agreement: float = 0.0
    lost: int = 0
    abstained: bool = False
    cut_short: bool = False
    reason: str = ""
    detail: str = ""
    score: float | None = None
    needs: tuple[Need, ...] = ()
    confidence: float | None = None
    threshold: float | None = None
    window: int | None = None
    winner: int | None = None
    tally: tuple[Candidate, ...] = ()
    probabilities: dict[str, float] = {}
    prompts: tuple[list[dict[str, Any]], ...] = ()
    traces: tuple[StoredTrace, ...] = ()

    @property
    def key(self) -> Key:
        """The record's unique key within a run."""
        return self.id, self.condition, self.repeat


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """Where a run came from.

    Attributes:
        created: When it first started, in ISO 8601 and UTC.
        data: The file or data set that the questions came from.
        questions: How many there are. A complete run has this many records for each of
            `conditions` in each of `repeats`.
        model: The model's name.
        revision: Its commit, if it is the embedded one.
        endpoint: The server's URL without credentials, ``"embedded"`` or ``"mock"``.
        mock: Whether the answers are made up.
        versions: Of Python, asyncstop and the packages that shape its results.
        git: The ``commit`` of the working folder's repository and whether it was ``dirty``.
        hashes: SHA-256 of the ``ids``, ``prompts``, ``options`` in their order, and ``gold``.
        extended: The ``created``, ``versions`` and ``git`` of each later call that added to it.
    """

    version: int = VERSION
    created: str
    data: str
    questions: int
    conditions: tuple[str, ...]
    repeats: int = 1
    seed: int = 0
    model: str | None = None
    revision: str | None = None
    endpoint: str | None = None
    mock: bool = False
    versions: dict[str, str] = {}
    git: dict[str, Any] | None = None
    hashes: dict[str, str] = {}
    extended: tuple[dict[str, Any], ...] = ()


@dataclass(frozen=True, slots=True)
class StoredRun:
    """A run as it is read back, from its folder or from samples that were made elsewhere.

    Attributes:
        conditions: Each strategy by name, with its defaults written out.
        records: Gives the records anew at each call, as `read_records` does.
    """

    manifest: Manifest
    conditions: Mapping[str, Strategy]
    records: Callable[[], Iterable[Record]]


def read_run(folder: str | PathLike[str]) -> StoredRun:
    """The run in `folder`.

    Raises:
        ValueError: The folder holds no run, or one that this version cannot read.
    """
    manifest, conditions = read_manifest(folder), read_stored_config(folder).conditions
    return StoredRun(manifest, conditions, partial(read_records, folder))


def read_manifest(folder: str | PathLike[str]) -> Manifest:
    """The manifest of the run in `folder`.

    Raises:
        ValueError: The folder holds no run, or one that this version cannot read.
    """
    path = Path(folder, MANIFEST)
    if not path.is_file():
        raise ValueError(f"{folder} is not a run folder: it has no {MANIFEST}")
    return decode(path.read_bytes(), Manifest, str(path))


def read_config(folder: str | PathLike[str]) -> dict[str, Any]:
    """The resolved config of the run in `folder`: a ``version``, and every field of `Config`.

    Raises:
        ValueError: It is damaged, or of a version that this one cannot read.
    """
    path = Path(folder, CONFIG)
    return decode(path.read_bytes(), dict[str, Any], str(path))


def read_stored_config(folder: str | PathLike[str]) -> ResolvedConfig:
    """`read_config` as a `ResolvedConfig`. The defaults of older versions are written out."""
    fields = read_config(folder)
    version = fields.pop("version")
    try:
        config = msgspec.convert(fields, ResolvedConfig)
    except msgspec.ValidationError as error:
        raise ValueError(f"{Path(folder, CONFIG)} is damaged: {error}") from None
    if version > 2:
        return config
    for each in config.conditions.values():  # These versions had no module:Class to import.
        replace(each, extract=None).check_built_in()
    if version == 2:
        conditions = {n: resolved(s, VERSION_2_DEFAULTS) for n, s in config.conditions.items()}
        defaults = {n: {**each, **VERSION_2_DEFAULTS} for n, each in config.defaults.items()}
        return replace(config, conditions=conditions, defaults=defaults)
    conditions = {
        name: replace(resolved(each, VERSION_1_DEFAULTS), extract=each.extract or "final")
        for name, each in config.conditions.items()
    }
    defaults = {n: {**VERSION_1_DEFAULTS, "extract": s.extract} for n, s in conditions.items()}
    return replace(config, conditions=conditions, defaults=defaults, pool=config.recorded)


def abridged(record: Record) -> Record:
    """`record` without its long parts, so that those of a whole run fit in memory."""
    return replace(record, traces=(), prompts=(), needs=(), tally=(), history=(), question="")


def rescored(record: Record, malformed_is_wrong: Collection[str]) -> Record:
    """`record`, with an unreadable answer scored as a config's `malformed_is_wrong` says."""
    if record.answer is not None or record.outcome not in ("wrong", "unparseable"):
        return record
    is_wrong = record.gold and record.condition in malformed_is_wrong
    return replace(record, outcome="wrong" if is_wrong else "unparseable")


def read_records(folder: str | PathLike[str]) -> Iterator[Record]:
    """The records of the run in `folder`, read one at a time, even while the run goes on.

    Each question, condition and repeat comes at most once: finished, or else as its last failure.
    An incomplete last line is ignored.

    Raises:
        ValueError: A line is damaged, or of a version that this one cannot read.
    """
    has_config = Path(folder, CONFIG).exists()
    strict = read_config(folder).get("malformed_is_wrong", ()) if has_config else ()
    seen: set[Key] = set()
    for record, _ in scan(Path(folder, RECORDS)):
        if record.key not in seen:
            seen.add(record.key)
            yield rescored(record, strict)
    failures = Path(folder, FAILURES)
    latest = {record.key: end for record, end in scan(failures)}
    for record, end in scan(failures):
        if record.key not in seen and latest.get(record.key) == end:
            yield record


def scan(path: Path) -> Iterator[tuple[Record, int]]:
    """Each complete record in the file, if it exists, and the offset at which its line ends."""
    if not path.exists():
        return
    with path.open("rb") as lines:
        end = 0
        for number, line in enumerate(lines, 1):
            end += len(line)
            if not line.endswith(b"\n"):
                return
            if line.strip():
                try:
                    record = decode(line, Record, f"{path}, line {number}")
                except _NotJSON:
                    if lines.read(1):
                        raise
                    return  # An incomplete last line, to which an editor has added a newline.
                yield record, end


class _NotJSON(ValueError):
    pass


class _Versioned(msgspec.Struct):
    version: int


def decode(data: bytes, kind: type[_T], where: str, newest: int = VERSION) -> _T:
    """JSON whose ``version`` is from 1 to `newest`, as a `kind`.

    Raises:
        ValueError: It is of another version, or damaged; the message begins with `where`.
    """
    try:
        version = msgspec.json.decode(data, type=_Versioned).version
        if not 1 <= version <= newest:
            raise ValueError(f"{where} has format version {version}; this release reads {newest}")
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        fault = ValueError if isinstance(error, msgspec.ValidationError) else _NotJSON
        raise fault(f"{where} is damaged: {error}") from None
