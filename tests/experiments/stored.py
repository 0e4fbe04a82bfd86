"""Run folders written directly, for tests of what reads them."""

import gzip
import json
from pathlib import Path

import msgspec
from click.testing import CliRunner

from asyncstop.cli import main
from asyncstop.experiments import Manifest, Record
from asyncstop.strategies import Strategy, resolved

OUTCOMES = {"+": "correct", "-": "wrong", "a": "abstained", "u": "unparseable", "f": "failed"}


def records(condition, outcomes, **fields):
    """A record for each character of `outcomes`. A field given as a list has a value for each."""
    made = []
    for place, mark in enumerate(outcomes):
        own = {name: v[place] if isinstance(v, list) else v for name, v in fields.items()}
        usual = {"id": str(place), "question": f"Question {place}?", "gold": ("1",)}
        usual["answer"] = {"+": "1", "-": "2"}.get(mark)
        outcome = OUTCOMES.get(mark, "unlabelled")
        made.append(Record(condition=condition, outcome=outcome, **usual | own))
    return made


def store(folder, rows, strategies=None, **manifest):
    """Write `rows` as a run in `folder`, and give the folder."""
    names = tuple(dict.fromkeys(row.condition for row in rows))
    usual = {
        "created": "2026-01-01T00:00:00+00:00",
        "data": "questions.jsonl",
        "model": "small",
        "questions": len({row.id for row in rows}),
        "repeats": 1 + max(row.repeat for row in rows),
    }
    conditions = {
        n: msgspec.structs.asdict((strategies or {}).get(n, resolved(Strategy()))) for n in names
    }
    files = {
        "manifest.json": [Manifest(conditions=names, **usual | manifest)],
        "config.json": [{"version": 3, "conditions": conditions}],
        "records.jsonl": [row for row in rows if row.outcome != "failed"],
        "failures.jsonl": [row for row in rows if row.outcome == "failed"],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, lines in files.items():
        (folder / name).write_bytes(msgspec.json.Encoder().encode_lines(lines))
    return folder


def shortened_example_pool(folder):
    """Write a part of the example pool in `folder`, under its name, for examples to run quickly."""
    whole = Path(__file__).parents[2] / "examples/pool.jsonl.gz"
    questions = map(json.loads, gzip.decompress(whole.read_bytes()).splitlines()[:30])
    lines = (json.dumps(each | {"traces": each["traces"][:12]}) for each in questions)
    (folder / whole.name).write_bytes(gzip.compress("\n".join(lines).encode()))


def command(*arguments):
    """The outcome of ``asyncstop`` with these arguments."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
