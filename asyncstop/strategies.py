"""Policies and models as plain data, for flags, config files and gateway requests."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from asyncstop import _checks, backends, cosq
from asyncstop._typed import form_of, typed_vote, with_instruction
from asyncstop._wire.api import ApiName
from asyncstop.answers import Choice, FinalAnswer, as_extractor
from asyncstop.backends import Embedded, Limits
from asyncstop.backends.mock import MockModel
from asyncstop.controller import Controller
from asyncstop.cosq import Aggregator, OnEmpty
from asyncstop.cosq.prompts import THINK, compose
from asyncstop.driver import Run
from asyncstop.policy import Policy, names
from asyncstop.policy.options import OF_THE_WHOLE_RUN, PLAIN
from asyncstop.sources import Model, default_temperature

__all__ = ["STRATEGIES", "Endpoint", "Rules", "Strategy", "TurnRules"]

STRATEGIES = {
    "vote": "sample until the stop rule decides",
    "majority": "sample the whole budget, then vote",
    "cot": "one sample that reasons first",
    "direct": "one sample that answers at once",
    "cot-abstain": "one sample that reasons first, and may decline",
    "grounded-cosq": "score a claim for every need, and answer from the accepted claims",
    "critical-cosq": "the same, for the critical needs only",
    "adaptive-cosq": "the same, with floors for critical needs and a check of the answer",
    "graded-cosq": "score every need, without claims",
    "binary-cosq": "ask only whether the model is certain of each need",
}
VOTES = ("majority", "vote")
"""The strategies that are only a vote."""

FIXED_RULES: dict[str, dict[str, Any]] = {
    "majority": {"stop": None},
    "cot": {"stop": None, "max_traces": 1},
    "direct": {"stop": None, "max_traces": 1},
}
COSQ_FORMS: dict[str, type[cosq.CoSQ]] = {
    "cot-abstain": cosq.AbstainingCoT,
    "grounded-cosq": cosq.GroundedCoSQ,
    "critical-cosq": cosq.CriticalCoSQ,
    "adaptive-cosq": cosq.AdaptiveCoSQ,
    "graded-cosq": cosq.GradedCoSQ,
    "binary-cosq": cosq.BinaryCoSQ,
}
_GATE_FIELDS = frozenset().union(*(form.takes for form in COSQ_FORMS.values()))
_OF_A_TYPED_VOTE = frozenset({"output", "reason"})
_OF_MANY_SAMPLES = frozenset({"preset", "stop", "vote", "max_traces", "schedule", "order"})

_TYPES = {"preset": str} | {name: option["plain"] for name, option in PLAIN.items()}
_PolicyFields: Any = msgspec.defstruct(
    "PolicyFields",
    [(name, kind | None, None) for name, kind in _TYPES.items()],
    frozen=True,
    kw_only=True,
    forbid_unknown_fields=True,
    omit_defaults=True,
)


class Endpoint(
    msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True
):
    """A server, the embedded model or the mock. It holds no key, only where to find one.

    Attributes:
        base_url: An OpenAI-compatible server. Without it, the embedded model is used.
        model: The server's name for the model, or the embedded one's Hub name or folder.
        api_key_env: The environment variable that holds the server's key. Without it,
            ``OPENAI_API_KEY`` is sent to OpenAI and to the server in ``OPENAI_BASE_URL`` only.
        api: The format that the server speaks: ``chat`` (the default), ``responses`` or
            ``messages``.
        revision: The embedded model's branch, tag or commit.
        device: The embedded model's device.
        mock: Use `MockModel`, for a dry run.
    """

    base_url: str | None = None
    model: str | None = None
    api_key_env: str | None = None
    api: ApiName | None = None
    revision: str | None = None
    device: str | None = None
    mock: bool = False

    def __post_init__(self) -> None:
        if self.mock and (self.base_url or self.model):
            raise ValueError("the mock model takes no base URL or model name")
        if self.base_url is not None and not self.model:
            raise ValueError("a base URL needs the name of one of that server's models")
        if self.base_url is None and (self.api or self.api_key_env):
            raise ValueError("api and api_key_env apply to a server, so they need a base URL")

    def __repr__(self) -> str:
        return f"Endpoint(model={self.model!r}, ...)"  # A URL may hold a password.

    def open(
        self, limits: Limits | None = None
    ) -> "backends.OpenAICompatible | Embedded | MockModel":
        """The backend, for use in ``async with``. `limits` apply to a server."""
        if self.mock:
            return MockModel()
        if self.base_url is not None and self.model:
            return backends.OpenAICompatible(
                self.base_url,
                model=self.model,
                api_key_env=self.api_key_env,
                api=self.api or "chat",
                limits=limits,
            )
        named = [self.model] if self.model else []
        return Embedded(*named, revision=self.revision, device=self.device)


class Rules(_PolicyFields, msgspec.Struct, frozen=True, kw_only=True):  # type: ignore[misc]
    """A `Policy` as plain data. It has the same fields, less `extract`, `key`, `equal` and `seed`.

    A field left as None takes its value from `preset`, or else its default. A rule is written
    ``name``, ``name:argument,keyword=value`` or ``module:Class``, and ``none`` turns one off:
    ``Rules(stop="esc:3", prune="deepconf:threshold=17,window=64", abstain="agreement:0.6")``.
    """

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments for `Controller`.

        Raises:
            ValueError: A rule's name or argument is wrong.
        """
        given = {name: value for name in _TYPES if (value := getattr(self, name)) is not None}
        return names.build_all(given)

    def check_built_in(self) -> None:
        """Refuse a ``module:Class``, as a server must for rules that a client sent.

        Raises:
            ValueError: A rule is not one of the built-in ones.
        """
        for option in names.NAMED:
            if isinstance(spec := getattr(self, option, None), str):
                names.check_built_in(option, spec)


class TurnRules(Rules, frozen=True, kw_only=True):
    """`Rules`, and what counts as the answer in one turn of a chat.

    Attributes:
        extract: How a text reply is read: ``final``, ``number``, ``math``, ``text`` or
            ``json``. By default only a marked answer is, such as ``Answer: 42``.
        bare: Also vote on a short reply that marks no answer, such as a label. An extractor
            that is named does so already.
        ignore: Tools' arguments and fields of JSON replies that need not agree.
        exact: Those to keep voting on, even if the schema marks them or they seldom repeat.
        unordered: Lists whose order does not count.
    """

    extract: str | None = None
    bare: bool | None = None
    ignore: tuple[str, ...] | None = None
    exact: tuple[str, ...] | None = None
    unordered: tuple[str, ...] | None = None

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments for `Turn`."""
        chosen = super().arguments()
        if self.extract is not None or self.bare is not None:
            extract = names.build("extract", self.extract or "final", names.EXTRACTORS)
            if isinstance(extract, FinalAnswer) and self.bare is not None:
                extract = dataclasses.replace(extract, bare=self.bare)
            elif self.bare is False:
                raise ValueError(f"bare cannot be turned off for the extractor {self.extract!r}")
            chosen["extract"] = extract
        fields = {"ignore": self.ignore, "exact": self.exact, "unordered": self.unordered}
        return chosen | {name: paths for name, paths in fields.items() if paths is not None}


class Strategy(Rules, frozen=True, kw_only=True):
    """`Rules`, and how to put a question to a model.

    The fields from `threshold` on are those of `asyncstop.cosq.CoSQ`. Under CoSQ, any rule other
    than `concurrency`, `deadline` and `token_budget` makes the final answer a vote.

    Attributes:
        strategy: One of `STRATEGIES`.
        extract: ``final``, ``number``, ``math``, ``text``, ``json`` or ``meaning``, or an
            extractor such as ``JSON(Invoice)``. A question with options is always read as a letter.
            By default, a ``mean`` or ``median`` vote reads numbers, and ``fields`` reads JSON.
        output: The answer's type, as for ``llm.vote``, in place of `extract`: ``int``, ``float``,
            ``bool``, ``str``, labels such as ``billing,account``, a scale such as ``1..5``, or
            ``module:Class``.
        reason: With `output`, let the model reason before it answers.
        instruction: Text after the question. It replaces the default request to reason and
            mark the answer.
        preamble: Messages before the question, such as a system prompt and worked examples.
        sampling: Settings for the model. By default a vote is at a server's own temperature, or
            at 0.7 on any other model, and one sample is at 0 if the model takes a temperature.

    Raises:
        ValueError: A field is set that `strategy` would ignore.
    """

    strategy: str = "vote"
    extract: Any = None
    output: str | None = None
    reason: bool = False
    instruction: str | None = None
    preamble: tuple[dict[str, Any], ...] = ()
    sampling: dict[str, Any] = {}
    threshold: float | None = None
    aggregator: Aggregator | None = None
    evidence: float | None = None
    on_empty: OnEmpty | None = None
    critical_mean: float | None = None
    critical_minimum: float | None = None
    max_needs: int | None = None
    gate_only: bool = False
    run_everything: bool = False
    plain_replies: bool = False
    prompts: dict[str, str] | None = None

    def __post_init__(self) -> None:
        _checks.one_of("strategy", self.strategy, STRATEGIES)
        if not (self.extract is None or isinstance(self.extract, str) or callable(self.extract)):
            raise TypeError(
                f"extract must be an extractor or the name of one, not {self.extract!r}"
            )
        if self.reason and self.output is None:
            raise ValueError("reason applies only with output; without it the model always reasons")
        takes = self.fields_of(self.strategy)
        for name in self.__struct_fields__:
            value = getattr(self, name)
            if name not in takes and value is not None and value is not False:
                others = [other for other in STRATEGIES if name in self.fields_of(other)]
                raise ValueError(
                    f"{name} does not apply to the strategy {self.strategy}, "
                    f"only to {', '.join(others)}"
                )

    @classmethod
    def fields_of(cls, strategy: str) -> frozenset[str]:
        """The fields that have an effect under `strategy`."""
        fields = frozenset(cls.__struct_fields__) - _GATE_FIELDS
        if strategy in COSQ_FORMS:
            return fields - _OF_A_TYPED_VOTE | COSQ_FORMS[strategy].takes
        if strategy in ("cot", "direct"):
            return fields - _OF_MANY_SAMPLES - _OF_A_TYPED_VOTE - {"concurrency"}
        return fields - {"preset", "stop"} if strategy == "majority" else fields

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments for `Controller`, with those that `strategy` and `output` imply."""
        implied = names.build_all(self._defaults_of_output())
        return implied | super().arguments() | FIXED_RULES.get(self.strategy, {})

    def _defaults_of_output(self) -> dict[str, str]:
        """As in ``llm.vote``, an object is voted on field by field."""
        is_object = self.output and form_of(names.output_type(self.output), self.reason).has_fields
        return {"vote": "fields"} if is_object else {}

    def extractor(
        self,
        options: Sequence[str] = (),
        *,
        question: str | None = None,
        model: Model | None = None,
    ) -> Callable[[str], Any]:
        """What reads the answer to a question with these `options`.

        Only ``meaning`` needs the `question`, and the `model` as its judge.
        """
        if self.output is not None:
            return form_of(names.output_type(self.output), self.reason)
        if options:
            return Choice(options)
        if callable(self.extract):
            return self.extract  # type: ignore[no-any-return]
        named = names.build("extract", self.extract or "final", names.extractors(question, model))
        if named == FinalAnswer() and (needed := names.extractor_for(self.arguments().get("vote"))):
            named = names.EXTRACTORS[needed]()
        return named  # type: ignore[no-any-return]

    def messages(self, question: str, options: Sequence[str] = ()) -> list[dict[str, Any]]:
        """The conversation that each sample is given. CoSQ adds its accepted claims to it."""
        instruction = self.instruction
        if self.output is not None:
            form = as_extractor(self.extractor(options))
            return with_instruction(self._bare_messages(question), form.instruction)
        if instruction is None:
            manner = "Do not explain." if self.strategy == "direct" else THINK
            instruction = f"{manner} {as_extractor(self.extractor(options)).instruction}"
        content = compose(question, options, instruction)
        return [*self.preamble, {"role": "user", "content": content}]

    def _bare_messages(self, question: str) -> list[dict[str, Any]]:
        """The conversation of a typed vote, which adds its own request for the form."""
        content = "\n\n".join(filter(None, [question, self.instruction]))
        return [*self.preamble, {"role": "user", "content": content}]

    def prepare(
        self, model: Model, question: str, options: Sequence[str] = (), *, seed: int | None = None
    ) -> Run:
        """The run for one question, not yet started.

        Raises:
            ValueError: A setting is wrong.
        """
        arguments = self.arguments()
        extract = self.extractor(options, question=question, model=model)
        if self.output is not None:
            if options:
                raise ValueError("a question with options is answered by a letter: remove output")
            return typed_vote(
                model,
                self._bare_messages(question),
                names.output_type(self.output),
                reason=self.reason,
                sampling=self.sampling,
                seed=seed,
                **arguments,
            )
        if form := COSQ_FORMS.get(self.strategy):
            own = {name: getattr(self, name) for name in form.takes}
            own |= {name: arguments.pop(name, None) for name in OF_THE_WHOLE_RUN}
            return form(
                model,
                question,
                options=options,
                voting=arguments or None,
                extract=extract,
                instruction=self.instruction,
                preamble=self.preamble,
                sampling=self.sampling,
                seed=seed,
                **own,
            )
        temperature = default_temperature(voted=arguments.get("max_traces") != 1)
        sampling = {"temperature": temperature} | self.sampling
        source = model(self.messages(question, options), **sampling)
        return Controller(source, extract=extract, seed=seed, **arguments)


DEFAULTS: Mapping[str, Any] = {
    name: names.spell(name, default)
    for name in PLAIN
    if (default := getattr(Policy, name)) is not None
}
"""The defaults of `Policy`, as plain data."""

VERSION_1_DEFAULTS: Mapping[str, Any] = {
    "stop": "adaptive",
    "schedule": "balanced",
    "vote": "majority",
    "order": "launch",
    "max_traces": 40,
    "temperature": 0.7,
}
"""What null means in a run folder or a calibration of format version 1."""


def defaults_for(strategy: Strategy) -> dict[str, Any]:
    """`DEFAULTS`, with the vote that suits the strategy's `output`."""
    return {**DEFAULTS, **strategy._defaults_of_output()}


def resolved(strategy: Strategy, defaults: Mapping[str, Any] | None = None) -> Strategy:
    """`strategy` with its defaults written out, so that its meaning cannot change once stored.

    Args:
        defaults: Values for the rules of a vote that the strategy and its preset leave unset. Among
            them, ``temperature`` goes to the sampling, and ``strict`` to `Abstain`.

    Raises:
        ValueError: A rule's name or argument is wrong.
    """
    given = Rules.arguments(strategy)
    if not _votes(strategy, given):
        return strategy
    defaults = defaults_for(strategy) if defaults is None else defaults
    unset = Strategy.fields_of(strategy.strategy) - given.keys()
    chosen = {name: value for name, value in defaults.items() if name in unset}
    # Not for CoSQ, whose `sampling` also applies to the calls before its vote.
    if strategy.strategy in VOTES and strategy.max_traces != 1 and "temperature" in defaults:
        chosen["sampling"] = {"temperature": defaults["temperature"]} | strategy.sampling
    abstain, spec = given.get("abstain"), strategy.abstain or ""
    is_strict = abstain and abstain.undecided and abstain.strict
    if is_strict and "strict" in defaults and "strict" not in spec:
        chosen["abstain"] = f"{spec}{',' if ':' in spec else ':'}strict={defaults['strict']}"
    return replace(strategy, **chosen)


def cancels_traces(strategy: Strategy) -> bool:
    """Whether what a `resolved` strategy spends can depend on how fast its traces arrive.

    A cached trace arrives instantly, so with a cache such a strategy decides sooner, and seems
    cheaper than it is. No ``module:Class`` is imported, since a report may be of anyone's run.
    """
    if not all(names.is_built_in(n, getattr(strategy, n) or "none") for n in ("stop", "prune")):
        return True
    is_gated = "run_everything" in Strategy.fields_of(strategy.strategy)
    if strategy.deadline or strategy.token_budget or (is_gated and not strategy.run_everything):
        return True
    given = Rules.arguments(replace(strategy, vote=None))
    if not _votes(strategy, given) or given.get("max_traces") == 1:
        return False
    prune = given.get("prune")
    drops = prune is not None and getattr(prune, "threshold", None) != -math.inf
    return drops or any(given.get(name) is not None for name in ("stop", "abstain"))


def _votes(strategy: Strategy, given: Mapping[str, Any]) -> bool:
    """Whether `strategy` votes on its answer. CoSQ does if it is `given` any rule of a vote."""
    has_rules = bool(given.keys() - set(OF_THE_WHOLE_RUN))
    return strategy.strategy in VOTES or (strategy.strategy in COSQ_FORMS and has_rules)
