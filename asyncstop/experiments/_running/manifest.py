"""What a run folder says about its run, and whether a later call may resume or extend that run.

A run may gain questions, conditions and repeats. Nothing that has a record may change. No
credential is stored, and no request is sent.
"""

import hashlib
import json
import platform
import re
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from asyncstop.cosq import prompts as cosq_prompts
from asyncstop.experiments._data.options import unlettered
from asyncstop.experiments._data.questions import Question
from asyncstop.experiments._running.config import ResolvedConfig
from asyncstop.experiments._running.store import Manifest
from asyncstop.experiments._running.workload import in_conversation
from asyncstop.records import as_data
from asyncstop.sources import Model, Source, describe
from asyncstop.strategies import COSQ_FORMS, Strategy

_PACKAGES = ("asyncstop", "aiohttp", "math-verify", "torch", "transformers", "datasets")
_PLACEHOLDER_QUESTIONS = (Question("1", "?"), Question("2", "?", ("a", "b")))


def description(
    config: ResolvedConfig, questions: Sequence[Question], data: str, model: Model
) -> tuple[ResolvedConfig, Manifest]:
    """The config and the manifest to store for a run that begins now.

    Raises:
        ValueError: A condition's settings are wrong.
    """
    conditions = {
        name: _with_sampling(name, strategy, questions[0], model)
        for name, strategy in config.conditions.items()
    }
    info = describe(model(questions[0].text))
    identity, endpoint = info.identity or {}, config.endpoint
    if endpoint.base_url:
        public = re.sub("/(chat/completions|responses|messages)$", "", identity["endpoint"])
        endpoint = replace(endpoint, base_url=public)
    stored = replace(
        config,
        endpoint=endpoint,
        conditions=conditions,
        route=_hash([identity.get("route")]),
        wording={
            n: _hash(_prompts(each, _PLACEHOLDER_QUESTIONS)) for n, each in conditions.items()
        },
    )
    return stored, Manifest(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        data=data,
        questions=len(questions),
        conditions=tuple(conditions),
        repeats=config.repeats,
        seed=config.seed,
        model=info.model,
        revision=identity.get("revision"),
        endpoint=endpoint.base_url or identity.get("backend") or identity.get("endpoint"),
        mock=identity.get("endpoint") == "mock",
        versions=_versions(),
        git=_git(),
        hashes=_hashes(conditions, questions),
    )


@dataclass(frozen=True, slots=True)
class EarlierRun:
    """A run in which something has finished.

    Attributes:
        config: It has `defaults` for just the conditions under which a question has finished.
        asked: Each question that has a record, as it was shown.
        finished: The ids of those that have finished. The others may still be corrected.
    """

    config: ResolvedConfig
    manifest: Manifest
    asked: Mapping[str, Question]
    finished: frozenset[str]

    def differences(
        self, config: ResolvedConfig, manifest: Manifest, questions: Sequence[Question]
    ) -> list[str]:
        """In words, what keeps a call of this `description` from resuming the run."""
        found = list(_changes("", _fixed(self.config), _fixed(config)))
        for name in ("model", "revision", "endpoint") if not found else ():
            found += _changes(name, getattr(self.manifest, name), getattr(manifest, name))
        if self.config.route not in (None, config.route):
            found.append("the query of the server's URL has changed")
        for name in sorted(self.config.defaults.keys() & config.conditions.keys()):
            found += self._condition_changes(name, config)
        return found or self._question_changes({question.id: question for question in questions})

    def extended(
        self, config: ResolvedConfig, manifest: Manifest, questions: Sequence[Question]
    ) -> tuple[ResolvedConfig, Manifest]:
        """A later call's `description`, with this run's origin and its other conditions."""
        old = self.config
        others = [name for name in old.malformed_is_wrong if name not in config.conditions]
        config = replace(
            config,
            conditions=old.conditions | config.conditions,
            defaults=old.defaults | config.defaults,
            wording=old.wording | config.wording,
            malformed_is_wrong=(*others, *config.malformed_is_wrong),
            repeats=max(old.repeats, config.repeats),
            record=old.record or config.record,
        )
        return config, replace(
            manifest,
            conditions=tuple(config.conditions),
            repeats=config.repeats,
            hashes=_hashes(config.conditions, questions),
            extended=(*self.manifest.extended, _origin(manifest)),
            **_origin(self.manifest),
        )

    def _condition_changes(self, name: str, config: ResolvedConfig) -> list[str]:
        if config.pool == name != self.config.pool:
            return [f"{name!r} was not recorded from the start"]
        old, new = (
            msgspec.json.decode(msgspec.json.encode(asdict(each.conditions[name])))
            for each in (self.config, config)
        )
        found = list(_changes(f"conditions.{name}", old, new))
        if not found and self.config.wording.get(name) not in (None, config.wording[name]):
            return [f"this release words the prompts of {name!r} differently"]
        return found

    def _question_changes(self, now: Mapping[str, Question]) -> list[str]:
        if gone := [id for id in self.asked if id not in now]:
            return [f"{len(gone):,} of its questions would be left out, such as {gone[0]!r}"]
        for id, question in self.asked.items():
            old, new = as_data(question), as_data(now[id])
            if list(map(unlettered, question.options)) == list(now[id].options):
                old["options"] = new["options"]  # Version 1 stored them with their own letters.
            for part in ("text", "history", "options", "gold"):
                if old[part] != new[part] and id in self.finished:
                    return list(_changes(f"the {part} of question {id!r}", old[part], new[part]))
        return []


def _fixed(config: ResolvedConfig) -> dict[str, Any]:
    """The settings of the whole run that may never change."""
    endpoint = asdict(config.endpoint) | {"api_key_env": None, "api": config.endpoint.api or "chat"}
    others = {name: getattr(config, name) for name in ("seed", "option_seed", "balance")}
    return {"endpoint": endpoint, **others}


def _origin(manifest: Manifest) -> dict[str, Any]:
    return {name: getattr(manifest, name) for name in ("created", "versions", "git")}


def _changes(path: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for name in {**old, **new}:
            yield from _changes(f"{path}.{name}".lstrip("."), old.get(name), new.get(name))
    elif old != new:
        yield f"{path} was {_shown(old)}, and is now {_shown(new)}"


def _shown(value: Any) -> str:
    return "not set" if value is None else "set" if isinstance(value, dict) else f"{value!r:.100}"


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


def _hashes(conditions: Mapping[str, Strategy], questions: Sequence[Question]) -> dict[str, str]:
    strategies = [strategy for _, strategy in sorted(conditions.items())]
    return {
        "ids": _hash(q.id for q in questions),
        "prompts": _hash(p for each in strategies for p in _prompts(each, questions)),
        "options": _hash(q.options for q in questions),
        "gold": _hash(q.gold for q in questions),
    }


def _prompts(strategy: Strategy, questions: Sequence[Question]) -> Iterator[Any]:
    for question in questions:
        yield in_conversation(strategy, question).messages(question.text, question.options)
    if strategy.strategy in COSQ_FORMS:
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
