"""Builds a run's stored config and manifest, without credentials. It sends no request."""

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

from msgspec.structs import asdict, replace

from asyncstop.cosq import prompts as cosq_prompts
from asyncstop.experiments._data.questions import Question
from asyncstop.experiments._running.config import StoredConfig
from asyncstop.experiments._running.store import Manifest
from asyncstop.experiments._running.workload import Workload, in_conversation
from asyncstop.sources import Model, Source, describe
from asyncstop.strategies import Strategy

_PACKAGES = ("asyncstop", "aiohttp", "math-verify", "torch", "transformers", "datasets")
_PLACEHOLDER_QUESTIONS = (Question("1", "?"), Question("2", "?", ("a", "b")))


def stored_config(workload: Workload, question: Question, model: Model) -> StoredConfig:
    """The config of one call, as its folder would keep it.

    Raises:
        ValueError: A condition's settings are wrong.
    """
    config, endpoint = workload.config, workload.config.endpoint
    conditions = {
        name: _with_sampling(name, strategy, question, model)
        for name, strategy in config.conditions.items()
    }
    identity = describe(model(question.text)).identity or {}
    if endpoint.base_url:
        public = re.sub("/(chat/completions|responses|messages)$", "", identity["endpoint"])
        endpoint = replace(endpoint, base_url=public)
    return StoredConfig(
        **asdict(replace(config, endpoint=endpoint, conditions=conditions)),
        pool=workload.recorded,
        route=_hash([identity.get("route")]),
        defaults=workload.defaults,
        wording={
            name: _hash(_prompts(each, _PLACEHOLDER_QUESTIONS)) for name, each in conditions.items()
        },
    )


def new_manifest(
    config: StoredConfig, questions: Sequence[Question], data: str, model: Model
) -> Manifest:
    """The manifest of a run that begins now."""
    info = describe(model(questions[0].text))
    identity = info.identity or {}
    strategies = [strategy for _, strategy in sorted(config.conditions.items())]
    return Manifest(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        data=data,
        questions=len(questions),
        conditions=tuple(config.conditions),
        repeats=config.repeats,
        seed=config.seed,
        model=info.model,
        revision=identity.get("revision"),
        endpoint=config.endpoint.base_url or identity.get("backend") or identity.get("endpoint"),
        mock=identity.get("endpoint") == "mock",
        versions=_versions(),
        git=_git(),
        hashes={
            "ids": _hash(q.id for q in questions),
            "prompts": _hash(p for each in strategies for p in _prompts(each, questions)),
            "options": _hash(q.options for q in questions),
            "gold": _hash(q.gold for q in questions),
        },
    )


def _with_sampling(name: str, strategy: Strategy, question: Question, model: Model) -> Strategy:
    """`strategy` with no secrets, and with the temperature that its samples get."""
    calls: list[tuple[Source, dict[str, Any]]] = []

    def note(messages: Any, **settings: Any) -> Source:
        calls.append((source := model(messages, **settings), settings))
        return source

    try:
        strategy.prepare(note, question.text, question.options)
    except (ValueError, TypeError, ImportError) as error:
        raise ValueError(f"condition {name!r}: {error}") from None
    sampling = strategy.sampling
    if calls and not strategy.strategy.endswith("-cosq"):  # Its stages differ in temperature.
        source, settings = calls[0]
        sent = (describe(source).identity or {}).get("request") or settings
        if "temperature" in settings.keys() & sent:  # A vote's default is not sent to a server.
            sampling = {"temperature": settings["temperature"]} | sampling
    return replace(strategy, sampling=without_secrets(sampling))


def without_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings`, with each header's value and each credential replaced by ``[hidden]``."""
    kept = {}
    for name, value in settings.items():
        if name == "extra_headers" and value:
            value = dict.fromkeys(value, "[hidden]")
        elif isinstance(value, str) and re.search(r"(?i)auth|key$|secret|password|token$", name):
            value = "[hidden]"
        kept[name] = without_secrets(value) if isinstance(value, Mapping) else value
    return kept


def _prompts(strategy: Strategy, questions: Sequence[Question]) -> Iterator[Any]:
    for question in questions:
        yield in_conversation(strategy, question).messages(question.text, question.options)
    if "cosq" in strategy.strategy or strategy.strategy == "cot-abstain":
        # Its prompts depend on the model's replies, so hash their templates instead.
        constants = (text for name, text in vars(cosq_prompts).items() if name[0].isupper())
        yield [text for text in constants if isinstance(text, str)]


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
