"""A calibration, its file, and the check that it is used as it was made.

That check compares *settings*: whatever shapes an answer and its score, with defaults filled in.
Policies with equal settings give answers and scores from the same distribution, however they were
spelt and however many streams they may open.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import msgspec

from asyncstop import _checks
from asyncstop._voting.settings import VoteSettings
from asyncstop.cosq import CoSQ
from asyncstop.experiments._running.manifest import without_secrets
from asyncstop.experiments._running.store import VERSION_2_DEFAULTS, decode
from asyncstop.policy import Policy
from asyncstop.policy.options import CHANGE_THE_ANSWER, OF_THE_WHOLE_RUN, PLAIN
from asyncstop.rules import Abstain, DeepConf
from asyncstop.strategies import COSQ_FORMS, VERSION_1_DEFAULTS, Strategy, resolved

ScoreName: TypeAlias = Literal["agreement", "confidence", "cosq"]

VERSION = 3
_OLD_DEFAULTS = {1: VERSION_1_DEFAULTS, 2: VERSION_2_DEFAULTS}
_MOST_BYTES = 16 * 2**20
_OF_A_VOTE = [name for name in CHANGE_THE_ANSWER if name in PLAIN.keys() - OF_THE_WHOLE_RUN]
_LIMITS = [name for name in CHANGE_THE_ANSWER if name in OF_THE_WHOLE_RUN]


class Calibration(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A threshold at which, with probability 1 - `delta`, at most `alpha` of answers are wrong.

    That holds for `model` under `policy`, on questions drawn like those of `data`.

    Attributes:
        version: Version 1 means ``AdaptiveConsistency()`` if it names no stop rule: give that to
            `abstain` and to your `Controller`. Version 2 means ``Abstain(strict=False)``.
        score: What is compared with `threshold`; an answer that reaches it is given.
        revision: The model's commit, if it is the embedded one.
        policy: The strategy of the run that it was made from, with its defaults written out.
        questions: How many independent labelled questions that had.
        coverage: The share of them that are surely answered at `threshold`.
        answered: How many of the tested answers reach it, of which `errors` are wrong.
        bounded: How many answers had a score that was known only within a range.
    """

    version: int = VERSION
    score: ScoreName
    threshold: float
    alpha: float
    delta: float
    model: str | None
    revision: str | None = None
    policy: Strategy
    data: str
    questions: int
    coverage: float
    answered: int
    errors: int
    bounded: int = 0

    def __post_init__(self) -> None:
        span = "(-inf, inf)" if self.score == "confidence" else "[0, 1]"
        _checks.within("threshold", self.threshold, span)

    @classmethod
    def load(
        cls, path: str | PathLike[str], *, model: str | None, revision: str | None = None
    ) -> Self:
        """Read the file at `path`, for use with the model of this name.

        Raises:
            ValueError: The file is damaged, or is for another model or `revision`.
        """
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise ValueError(f"{path} is not a calibration: it is over {_MOST_BYTES:,} bytes")
        calibration = decode(data, cls, str(path), VERSION)
        if defaults := _OLD_DEFAULTS.get(calibration.version):
            # Version 1 left lost traces out of agreement. That only makes its threshold safer.
            written_out = resolved(calibration.policy, defaults)
            calibration = msgspec.structs.replace(calibration, policy=written_out)
        made = {"model": calibration.model, "revision": revision and calibration.revision}
        here = {"model": model, "revision": calibration.revision and revision}
        _require_same("model", made, here)
        return calibration

    def save(self, path: str | PathLike[str]) -> None:
        """Write it as JSON."""
        Path(path).write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")

    def strategy(self, given: Strategy | None = None) -> Strategy:
        """The calibrated policy, threshold included: call its `prepare` with each question.

        Args:
            given: The strategy that you mean to use, which may differ only in speed. If it names
                no stop rule, it takes the calibrated one.

        Raises:
            ValueError: It differs in more.
        """
        calibrated = self._with_threshold(self.policy)
        if given is None:
            return calibrated
        if "temperature" in calibrated.sampling:  # It is part of what the threshold was fitted to.
            sampling = {"temperature": calibrated.sampling["temperature"]} | given.sampling
            given = msgspec.structs.replace(given, sampling=sampling)
        if self.policy.stop is not None:
            given = resolved(given, {"stop": self.policy.stop})
        if not settings_of(self.policy)["abstain"].strict:
            given = resolved(given, {"strict": False})
        if (here := self._as_stored(settings_of(given))) != settings_of(calibrated):
            _require_same("policy", settings_of(self.policy), here)
        return self._with_threshold(given)

    def abstain(self, *, policy: Policy | None = None, **arguments: Any) -> Abstain:
        """The `abstain` for a `Controller` with this `policy` and these other `arguments`.

        The prompt, the sampling and the extractor cannot be checked here, and must be the same too.

        Raises:
            ValueError: The calibration is of CoSQ, or of a vote with other rules.
        """
        if self.score == "cosq":
            raise ValueError(f"this calibration is for {self.policy.strategy}: use gate()")
        self._require(_settings_of_vote(Policy.combine(policy, {}) | arguments), but="abstain")
        return self._abstain()

    def gate(self, form: type[CoSQ], **arguments: Any) -> float:
        """The `threshold` for this form of CoSQ with these other `arguments`. See `abstain`.

        Raises:
            ValueError: The calibration is of a vote, another form or other arguments.
        """
        self._require(_settings_of_cosq(form, arguments), but="threshold")
        return self.threshold

    def advice(self) -> list[str]:
        """Sentences on how another run could give a threshold with more coverage."""
        settings = settings_of(self.policy)
        return list(advice(self.score, settings, self.bounded)) if self.coverage < 1 else []

    def _require(self, here: dict[str, Any], *, but: str) -> None:
        made = settings_of(self.policy)
        here.pop(but, None)
        _require_same("policy", {name: made.get(name) for name in here}, self._as_stored(here))

    def _as_stored(self, here: dict[str, Any]) -> dict[str, Any]:
        """Files before version 3 do not record `plain_replies`, so they take either value."""
        unrecorded = self.version < 3 and "plain_replies" in here
        return here | {"plain_replies": False} if unrecorded else here

    def _abstain(self) -> Abstain:
        before: Abstain = settings_of(self.policy)["abstain"]
        if self.score == "confidence":
            return replace(before, min_confidence=self.threshold)
        return replace(before, min_agreement=self.threshold)

    def _with_threshold(self, strategy: Strategy) -> Strategy:
        # Left unset, the extractor would be chosen anew for each data set.
        strategy = msgspec.structs.replace(strategy, extract=strategy.extract or "final")
        if self.score == "cosq":
            return msgspec.structs.replace(strategy, threshold=self.threshold)
        given = asdict(self._abstain()).items()
        tests = (f"{k}={v}" for k, v in given if v is not None and (k, v) != ("strict", True))
        return msgspec.structs.replace(strategy, abstain=f"undecided:{','.join(tests)}")


def _require_same(what: str, calibrated: Mapping[str, Any], here: Mapping[str, Any]) -> None:
    """Raise ValueError, naming each setting that differs; or only the strategy, if that does."""
    names = [name for name in {**calibrated, **here} if calibrated.get(name) != here.get(name)]
    if names:
        differences = "; ".join(
            f"{name} was {calibrated.get(name)!r:.200} and here is {here.get(name)!r:.200}"
            for name in (["strategy"] if "strategy" in names else names)
        )
        raise ValueError(f"the calibration was made for another {what}: {differences}")


def settings_of(strategy: Strategy) -> dict[str, Any]:
    """The settings of a whole strategy."""
    arguments = strategy.arguments()
    if form := COSQ_FORMS.get(strategy.strategy):
        own = {name: getattr(strategy, name) for name in form.takes}
        own |= {name: arguments.pop(name, None) for name in OF_THE_WHOLE_RUN}
        settings = _settings_of_cosq(form, own | {"voting": arguments or None})
    else:
        settings = _settings_of_vote(arguments) | {"strategy": strategy.strategy}
    # A vote's default temperature is the server's own, which no number equals.
    temperature = 0 if settings["max_traces"] == 1 else None
    sampling = {"temperature": temperature} | without_credentials(strategy.sampling)
    return settings | {
        "extract": strategy.extract or "final",
        "output": strategy.output,
        "reason": strategy.reason,
        "instruction": strategy.instruction,
        "preamble": strategy.preamble,
        **{f"sampling.{name}": value for name, value in sampling.items()},
    }


def without_credentials(sampling: Mapping[str, Any]) -> dict[str, Any]:
    """`sampling` without credentials, or the placeholders that a stored run has for them."""
    return {
        name: without_credentials(value) if isinstance(value, Mapping) else value
        for name, value in without_secrets(sampling).items()
        if name != "extra_headers" and value != "[hidden]"
    }


def vote_settings(arguments: Mapping[str, Any]) -> VoteSettings:
    """The part of `Controller`'s `arguments` that shapes the vote."""
    return VoteSettings(**{name: arguments[name] for name in _OF_A_VOTE if name in arguments})


def _settings_of_vote(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a `Controller` with these arguments."""
    vote = vote_settings(arguments)
    prune = replace(vote.prune, record=False) if isinstance(vote.prune, DeepConf) else vote.prune
    return {
        **{name: getattr(vote, name) for name in _OF_A_VOTE},
        **{name: arguments.get(name) for name in _LIMITS},
        "abstain": vote.abstain or Abstain(undecided=False),
        "prune": None if prune == DeepConf(threshold=-math.inf) else prune,  # It drops nothing.
    }


def _settings_of_cosq(form: type[CoSQ], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a form of CoSQ with these arguments."""
    gate = form._gate_with(**{name: arguments.get(name) for name in form.takes - {"prompts"}})
    voting = arguments.get("voting")
    if isinstance(voting, Policy):
        voting = voting.arguments()
    return {
        "strategy": next(name for name, known in COSQ_FORMS.items() if known is form),
        **_settings_of_vote({"stop": None, "max_traces": 1} if voting is None else voting),
        **{name: arguments.get(name) for name in _LIMITS},
        **(asdict(replace(gate, run_everything=False)) if gate else {}),  # It changes no answer.
        "prompts": arguments.get("prompts") or None,
    }


def floor_of(score: str, settings: Mapping[str, Any]) -> float:
    """The run's own threshold, below which it has no answers."""
    if score == "cosq":
        return float(settings["threshold"])
    return float(getattr(settings["abstain"], f"min_{score}") or 0.0)


def advice(score: str, settings: Mapping[str, Any], bounded: int) -> Iterator[str]:
    """How another run could give a threshold with more coverage."""
    flag = "--threshold 0" if score == "cosq" else f"--abstain {score}"
    if floor := floor_of(score, settings):
        yield f"The run withheld answers below {floor:g}; one with {flag} lets lower ones be tried."
    if bounded:
        yield (
            f"{bounded:,} votes ended before all their earlier traces had, so their scores were "
            f"taken at their worst; a run with {flag} has exact ones, and often gains coverage."
        )
