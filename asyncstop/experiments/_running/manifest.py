"""What a run says about itself, and how it is told from another."""

import hashlib
import json
import platform
import re
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import msgspec

from asyncstop.cosq import _prompts as _wording
from asyncstop.experiments._data.questions import Question
from asyncstop.experiments._running.config import Config
from asyncstop.experiments._running.store import VERSION, Manifest
from asyncstop.sources import Model, Source, SourceInfo, describe
from asyncstop.strategies import Strategy

_PACKAGES = ("asyncstop", "aiohttp", "math-verify", "torch", "transformers", "datasets")
_HASHED = {
    "ids": "the questions' ids",
    "prompts": "the prompts",
    "options": "the options or their order",
    "gold": "the gold answers",
}


def describe_run(
    config: Config, questions: Sequence[Question], data: str, model: Model
) -> tuple[dict[str, Any], Manifest]:
    """The resolved config and the manifest, with no credential in either. No request is sent.

    Raises:
        ValueError: A condition's settings are wrong.
    """
    conditions = {
        name: _resolve(name, strategy, questions[0], model)
        for name, strategy in config.conditions.items()
    }
    info: SourceInfo = describe(model(questions[0].text))
    identity = info.identity or {}
    endpoint = msgspec.structs.asdict(config.endpoint)
    if config.endpoint.base_url:
        endpoint["base_url"] = identity["endpoint"].removesuffix("/chat/completions")
    resolved = {"version": VERSION, **msgspec.structs.asdict(config)}
    resolved |= {"endpoint": endpoint, "conditions": conditions}
    manifest = Manifest(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        data=data,
        questions=len(questions),
        conditions=tuple(conditions),
        repeats=config.repeats,
        seed=config.seed,
        model=info.model,
        revision=identity.get("revision"),
        endpoint=endpoint["base_url"] or identity.get("backend") or identity.get("endpoint"),
        mock=identity.get("endpoint") == "mock",
        versions=_versions(),
        git=_git(),
        hashes={
            "ids": _hash(q.id for q in questions),
            "prompts": _hash(_prompts(config, questions)),
            "options": _hash(q.options for q in questions),
            "gold": _hash(q.gold for q in questions),
        },
    )
    return msgspec.json.decode(msgspec.json.encode(resolved)), manifest


def differences(
    old: Mapping[str, Any], old_manifest: Manifest, new: Mapping[str, Any], manifest: Manifest
) -> list[str]:
    """In words, what keeps a run from being a continuation of an older one."""
    if found := list(_changes("", old, new)):
        return found
    for name in ("model", "revision", "endpoint", "questions"):
        found += _changes(name, getattr(old_manifest, name), getattr(manifest, name))
    changed = [name for name in _HASHED if old_manifest.hashes.get(name) != manifest.hashes[name]]
    return found or [f"{_HASHED[name]} have changed" for name in changed]


def _changes(path: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for name in {**old, **new}:
            yield from _changes(f"{path}.{name}".lstrip("."), old.get(name), new.get(name))
    elif old != new:
        yield f"{path} was {_shown(old)}, and is now {_shown(new)}"


def _shown(value: Any) -> str:
    return "not set" if value is None else "set" if isinstance(value, dict) else f"{value!r:.100}"


def _resolve(name: str, strategy: Strategy, question: Question, model: Model) -> dict[str, Any]:
    """Every field of `strategy`, with the sampling settings as the model gets them."""
    sampling = dict(strategy.sampling)

    def note(messages: Any, **settings: Any) -> Source:
        if not strategy.strategy.endswith("-cosq"):  # Its stages differ in temperature.
            sampling.update(settings)
        return model(messages, **settings)

    try:
        strategy.prepare(note, question.text, question.options)
    except (ValueError, TypeError, ImportError) as error:
        raise ValueError(f"condition {name!r}: {error}") from None
    return msgspec.structs.asdict(strategy) | {"sampling": without_secrets(sampling)}


def without_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings`, with a mark in place of each header's value and each credential."""
    kept = {}
    for name, value in settings.items():
        if name == "extra_headers" and value:
            value = dict.fromkeys(value, "[hidden]")
        elif isinstance(value, str) and re.search(r"(?i)auth|key$|secret|password|token$", name):
            value = "[hidden]"
        kept[name] = without_secrets(value) if isinstance(value, Mapping) else value
    return kept


def _prompts(config: Config, questions: Sequence[Question]) -> Iterator[Any]:
    for _, strategy in sorted(config.conditions.items()):
        yield from (strategy.messages(question.text, question.options) for question in questions)
        if "cosq" in strategy.strategy or strategy.strategy == "cot-abstain":
            # Its prompts are made from the model's replies, so the wording stands in for them.
            yield [
                text
                for name, text in vars(_wording).items()
                if name[0].isupper() and isinstance(text, str)
            ]


def _hash(items: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for item in items:
        digest.update(json.dumps(item, sort_keys=True, default=str).encode() + b"\n")
    return digest.hexdigest()


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


def _git() -> dict[str, Any] | None:
    """The state of the working folder's repository. Untracked files do not make it dirty."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        status = subprocess.run(command, capture_output=True, check=True, timeout=10).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    lines = status.splitlines()
    return {
        "commit": lines[0].removeprefix(b"# branch.oid ").decode(),
        "dirty": any(not line.startswith(b"#") for line in lines),
    }
