"""The one list of a run's options, with their defaults and checks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias, TypedDict, get_args

from asyncstop import _checks
from asyncstop.policy import files, names
from asyncstop.recorder import Recorder
from asyncstop.rules import Abstain, DiminishingReturns, Majority, Pruner, StopRule, Vote
from asyncstop.rules.counting import Method
from asyncstop.rules.pruning import check_pruner
from asyncstop.rules.stopping import as_stop
from asyncstop.rules.tally import DEFAULT_BUDGET

Schedule: TypeAlias = Literal["auto", "frugal", "balanced", "eager"]
Order: TypeAlias = Literal["launch", "finish"]

MAX_TRACES = 4096
"""The largest budget: eight times that of DeepConf's paper."""


def check_limits(deadline: float | None, token_budget: int | None) -> None:
    """Raise if `deadline` or `token_budget` is out of range."""
    if deadline is not None:
        _checks.within("deadline", deadline, "(0, inf]")
    if token_budget is not None:
        _checks.whole("token_budget", token_budget)


def _option(
    default: Any,
    help: str = "",
    *,
    plain: object = None,
    scope: Literal["vote", "run"] = "vote",
    changes_answer: bool = True,
) -> Any:
    """A field of `Policy`. Flags, config files and calibrations are derived from these.

    Args:
        help: The text of its command-line flag.
        plain: Its type in flags and config files; None if it is not set there with the others.
        scope: ``"run"`` if it also limits a run that is not a vote.
        changes_answer: Whether it can change the answer, given the same traces.
    """
    metadata = {"help": help, "plain": plain, "scope": scope, "changes_answer": changes_answer}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Policy:
    """How a vote is run. Pass it as ``policy=`` wherever these options are taken as keywords.

    A keyword that is given beside a policy overrides that one option.

    Attributes:
        stop: When to stop. None uses the whole budget. Under `Mean`, `Median` or `Best`, the
            default is that vote's own rule.
        prune: Drops weak traces early, as `DeepConf` does.
        end_loops: Whether to end a trace that is stuck repeating itself, which then counts as
            lost. It applies in addition to any `prune`.
        vote: How the answer comes from the ballots: by majority, by weight, field by field
            (`PerField`), as an estimate (`Mean`, `Median`) or by a score (`Best`).
        abstain: When to withhold the answer. True means ``Abstain()``.
        extract: Maps a finished trace's text to an answer, or None. The default reads a marked
            answer; under `PerField` it reads JSON, and under `Mean` and `Median` a number.
        key: Maps an answer to what is counted; None loses the vote. It is called once for each
            distinct answer.
        equal: Says whether a key belongs with the first of a group: ``equal(first, key)``. Keys
            are taken in launch order, and join the group with the most votes that matches. Without
            `key` and `equal`, the extractor's own are used. All three may be async, and run on the
            event loop. An async `equal` is asked about several groups at once.
        max_traces: The budget, up to 4096.
        concurrency: The most streams open at once. None sets no cap.
        schedule: How many traces to launch ahead of the stop rule. ``"frugal"`` launches only
            those that will surely be read, ``"balanced"`` those that probably will be, and
            ``"eager"`` all of them. ``"auto"`` adapts to the prompt, the prices and the backend.
        order: ``"finish"`` counts votes as they arrive, which favours short traces.
        seed: Makes the traces' seeds repeatable.
        deadline: Seconds from the start of the run until it answers with what it has.
        token_budget: Prompt and output tokens after which the run answers with what it has. Under a
            budget, only ``"eager"`` launches speculative traces.
        record: Runs a share of votes to their full budget, and saves them for ``asyncstop tune``.

    Raises:
        ValueError: An option is out of range.
        TypeError: An option is of the wrong kind.
    """

    stop: StopRule | None = _option(DiminishingReturns(), "When to stop (default auto)", plain=str)
    prune: Pruner | None = _option(None, "Drop weak traces early", plain=str)
    end_loops: bool = _option(True, "End traces that repeat themselves (default on)", plain=bool)
    vote: Vote | Method = _option(Majority(), "How votes count (default majority)", plain=str)
    abstain: Abstain | bool | None = _option(None, "When to withhold the answer", plain=str)
    extract: Callable[[str], Any] | None = _option(None)
    key: Callable[[Any], Any] | None = _option(None)
    equal: Callable[[Any, Any], Any] | None = _option(None)
    max_traces: int = _option(DEFAULT_BUDGET, "The most traces in a vote (default 40)", plain=int)
    concurrency: int | None = _option(
        None, "The most streams open at once", plain=int, scope="run", changes_answer=False
    )
    schedule: Schedule = _option(
        "auto",
        "How many traces to launch early, trading tokens for time (default auto)",
        plain=Schedule,
        changes_answer=False,
    )
    order: Order = _option("launch", "The order in which votes are counted", plain=Order)
    seed: int | None = _option(None, scope="run", changes_answer=False)
    deadline: float | None = _option(
        None, "Answer after this many seconds", plain=float, scope="run"
    )
    token_budget: int | None = _option(
        None, "Answer after this many tokens, prompts included", plain=int, scope="run"
    )
    record: Recorder | None = _option(None, changes_answer=False)

    def __post_init__(self) -> None:
        if isinstance(self.abstain, bool):
            object.__setattr__(self, "abstain", Abstain() if self.abstain else None)
        if self.stop is not None:
            as_stop(self.stop)
        if self.prune is not None:
            check_pruner(self.prune)
        if not isinstance(self.end_loops, bool):
            raise TypeError(f"end_loops must be True or False, not {self.end_loops!r}")
        if not isinstance(self.abstain, Abstain | None):
            raise TypeError(f"abstain must be Abstain(...), a bool or None, not {self.abstain!r}")
        if not isinstance(self.record, Recorder | None):
            raise TypeError(f"record must be Recorder(path) or None, not {self.record!r}")
        weigh = self.vote.weigh if isinstance(self.vote, Method) else self.vote
        _checks.rule("vote", weigh, "Majority()")
        for name in ("extract", "key", "equal"):
            if getattr(self, name) is not None:
                _checks.function(name, getattr(self, name))
        _checks.whole("max_traces", self.max_traces, 1, MAX_TRACES)
        _checks.one_of("schedule", self.schedule, get_args(Schedule))
        _checks.one_of("order", self.order, get_args(Order))
        if self.concurrency is not None:
            _checks.whole("concurrency", self.concurrency)
        if self.seed is not None:
            _checks.whole("seed", self.seed, -(2**128))
        check_limits(self.deadline, self.token_budget)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """The policy in a TOML file, such as the one that ``asyncstop tune`` writes.

        Its keys are the options, with rules written as on the command line: ``stop = "esc:3"``.
        A file can name your own ``module:Class``, which is imported, so load only files you trust.

        Raises:
            ValueError: The file is malformed, or an option is unknown or wrong.
        """
        data = files.read(path)
        try:
            return cls(**cls.combine(None, names.build_all(data)))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}: {error}") from None

    def to_toml(self) -> str:
        """The text of a file that `load` reads. Options that have their defaults are left out.

        Raises:
            ValueError: An option has no written form, as a lambda has none.
        """
        return files.text({name: names.spell(name, v) for name, v in self.arguments().items()})

    def save(self, path: str | PathLike[str]) -> None:
        """Write `to_toml` to a file."""
        Path(path).write_text(self.to_toml(), encoding="utf-8")

    def arguments(self) -> dict[str, Any]:
        """The options that differ from their defaults, as keyword arguments."""
        values = ((each, getattr(self, each.name)) for each in _FIELDS)
        return {each.name: value for each, value in values if value != each.default}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the options that can change an answer, which is the same in any process.

        `schedule`, `concurrency` and `seed` are left out.
        """
        given = self.arguments()
        return names.fingerprint({name: given[name] for name in CHANGE_THE_ANSWER if name in given})

    @staticmethod
    def combine(policy: "Policy | None", options: Mapping[str, Any]) -> dict[str, Any]:
        """The keyword arguments for `policy`, overridden by `options`.

        Raises:
            TypeError: `policy` is not a `Policy`, or a name in `options` is not an option.
        """
        if not isinstance(policy, Policy | None):
            raise TypeError(f"policy must be a Policy, such as Policy.load(path), not {policy!r}")
        if unknown := [name for name in options if name not in _NAMES]:
            raise TypeError(f"{unknown[0]!r} is not an option; these are: {', '.join(_NAMES)}")
        return {**(policy.arguments() if policy else {}), **options}


class Options(TypedDict, total=False):
    """The options of `Policy` as keyword arguments, for type checkers. `extract` is typed apart."""

    stop: StopRule | None
    prune: Pruner | None
    end_loops: bool
    vote: Vote | Method
    abstain: Abstain | bool | None
    key: Callable[[Any], Any] | None
    equal: Callable[[Any, Any], Any] | None
    max_traces: int
    concurrency: int | None
    schedule: Schedule
    order: Order
    seed: int | None
    deadline: float | None
    token_budget: int | None
    record: Recorder | None


_FIELDS = fields(Policy)
_NAMES = tuple(each.name for each in _FIELDS)

PLAIN = {each.name: each.metadata for each in _FIELDS if each.metadata["plain"]}
"""The options that flags, config files and gateway requests set, with their metadata."""

OF_THE_WHOLE_RUN = tuple(name for name in PLAIN if PLAIN[name]["scope"] == "run")
"""The options that limit any run, and so do not turn a single answer into a vote."""

CHANGE_THE_ANSWER = tuple(each.name for each in _FIELDS if each.metadata["changes_answer"])
