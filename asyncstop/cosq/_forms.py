"""The public classes: one for each form of CoSQ."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, final

from asyncstop import _checks
from asyncstop._voting.settings import VoteSettings
from asyncstop.answers import Choice, FinalAnswer
from asyncstop.cosq import prompts as wording
from asyncstop.cosq._calls import Calls
from asyncstop.cosq._coordinator import SelfQuestioning
from asyncstop.cosq._gates import Aggregator, Gate, OnEmpty
from asyncstop.cosq._questioning import Form, Questioning
from asyncstop.cosq._records import CoSQResult
from asyncstop.driver import Run
from asyncstop.policy import Policy
from asyncstop.sources import Model, as_messages

_EVERY_GATE = frozenset(
    {"threshold", "max_needs", "gate_only", "run_everything", "plain_replies", "prompts"}
)


class CoSQ(Run):
    """The base class of every form of CoSQ. Use one like a `Controller`.

    The decision is the one that making the same calls one at a time would give. A run that is cut
    short abstains. `result` raises `AllTracesFailed` if every call failed, or every attempt at the
    final answer did.

    Args:
        model: Called as ``model(messages, **sampling)``, like ``llm.chat``.
        question: The question, with no instruction on how to answer.
        options: The texts of 2 to 26 choices. The answer is then a capital letter.
        threshold: The least score that passes, from 0 to 1. It affects only whether the run
            answers, not the answer. Its default depends on the form, as do the next two.
        aggregator: ``"minimum"``, ``"mean"``, ``"product"`` or ``"geometric"`` (mean).
        evidence: The minimum score for a claim to be put in the final prompt. If the gate's
            score is lower, that is the minimum.
        on_empty: With ``"answer"``, a list with nothing to probe scores 1 instead of 0.
        critical_mean: For `AdaptiveCoSQ`, the least mean of the critical needs' scores.
        critical_minimum: Likewise, the least score of any critical need.
        max_needs: The list is cut after this many needs to probe. Default 20, at most 100.
        gate_only: On a pass, answer by plain chain of thought, with no claims and no check.
        run_everything: Let every probe finish, so that the result always has a `score`.
        plain_replies: Declares that the model writes no reasoning before its reply, so a stream
            may be closed once it has given what was asked for. Otherwise it stays open until a
            ``</think>`` tag, since earlier text may be reasoning.
        prompts: Your own templates, by stage. Each has ``{question}``, which the options follow
            unless you place ``{options}``. ``{{word}}`` is a word in braces. The model's needs and
            claims are quoted, with labels and chat-template tokens broken up.

            - ``needs`` asks for one need a line; for Critical, tagged ``[critical]`` or
              ``[supporting]``.
            - ``probe`` has ``{need}``, and asks for lines labelled ``Claim:`` and ``Confidence:``;
              for Adaptive also ``Role:``.
            - ``answer`` has ``{facts}`` unless there are none, and may have ``{instruction}``. It
              asks for a marked answer, or "I don't know".
            - ``check`` has ``{facts}`` and ``{answer}``, and asks for CONSISTENT or CONTRADICTORY.
        voting: `Controller`'s keyword arguments, to vote on the final answer; ``{}`` takes its
            defaults. Declining counts as a candidate.
        extract: Reads the final answer. By default `FinalAnswer`, or `Choice` with `options`.
        instruction: Asks for the final answer, in place of our request to reason and mark it.
        preamble: Messages before every prompt, such as a system prompt.
        sampling: Settings for every call. The default temperature is 0 where the model takes one.
            A voted answer is at a server's own temperature, or at 0.7 on any other model.
        concurrency: The most streams open at once. None sets no cap.
        seed: Makes the traces' seeds repeatable.
        deadline: Seconds from entering the block until the run abstains.
        token_budget: Prompt and output tokens after which the run abstains.
        token_events: Whether to publish `TokensReceived` events.

    Attributes:
        takes: Which of the arguments from `threshold` to `prompts` apply to this form.

    Raises:
        ValueError: An argument is out of range, or does not apply to this form.
        TypeError: An argument is of the wrong kind.
    """

    takes: ClassVar[frozenset[str]] = _EVERY_GATE | {
        "aggregator",
        "evidence",
        "on_empty",
        "prompts",
    }
    _form: ClassVar[Form]
    _gate: ClassVar[Gate | None]

    def __init__(
        self,
        model: Model,
        question: str,
        *,
        options: Sequence[str] = (),
        threshold: float | None = None,
        aggregator: Aggregator | None = None,
        evidence: float | None = None,
        on_empty: OnEmpty | None = None,
        critical_mean: float | None = None,
        critical_minimum: float | None = None,
        max_needs: int | None = None,
        gate_only: bool = False,
        run_everything: bool = False,
        plain_replies: bool = False,
        prompts: Mapping[str, str] | None = None,
        voting: Policy | Mapping[str, Any] | None = None,
        extract: Callable[[str], Any] | None = None,
        instruction: str | None = None,
        preamble: Sequence[Mapping[str, Any]] = (),
        sampling: Mapping[str, Any] | None = None,
        concurrency: int | None = None,
        seed: int | None = None,
        deadline: float | None = None,
        token_budget: int | None = None,
        token_events: bool = False,
    ) -> None:
        if type(self) is CoSQ:
            raise TypeError("CoSQ is only a base: use a form such as GroundedCoSQ")
        _checks.function("model", model)
        if not isinstance(question, str) or not question.strip():
            raise ValueError(f"question must be some text, not {question!r}")
        if not isinstance(options, Sequence):
            raise TypeError(f"options must be a list of texts, not {options!r}")
        gate = self._gate_with(
            threshold=threshold,
            aggregator=aggregator,
            evidence=evidence,
            on_empty=on_empty,
            critical_mean=critical_mean,
            critical_minimum=critical_minimum,
            max_needs=max_needs,
            gate_only=gate_only or None,
            run_everything=run_everything or None,
            plain_replies=plain_replies or None,
        )
        default = Choice(options) if options else FinalAnswer()
        seed = secrets.randbits(63) if seed is None else seed
        answering = _answering(
            voting, extract=extract or default, concurrency=concurrency, seed=seed
        )
        if instruction is None:
            marking = answering.extractor.instruction or default.instruction
            instruction = f"{wording.THINK} {marking}"
        calls = Calls(
            model=model,
            question=question,
            options=tuple(options),
            preamble=as_messages(preamble) if preamble else (),
            sampling=dict(sampling or {}),
            templates=self._templates(prompts or {}, gate),
            plain_replies=plain_replies,
            concurrency=concurrency,
            seed=seed,
        )
        questioning = Questioning(calls, self._form, gate) if gate else None
        super().__init__(
            SelfQuestioning(calls, questioning, answering, instruction),
            deadline=deadline,
            token_budget=token_budget,
            token_events=token_events,
        )

    @classmethod
    def _gate_with(cls, **arguments: Any) -> Gate | None:
        """This form's gate, with those of its `arguments` that are not None."""
        given = {name: value for name, value in arguments.items() if value is not None}
        if others := [name for name in given if name not in cls.takes]:
            raise ValueError(f"{others[0]} does not apply to {cls.__name__}")
        if "evidence" in given and given.get("gate_only"):
            raise ValueError("evidence does not apply with gate_only, whose answer uses none")
        return cls._gate and replace(cls._gate, **given)

    @classmethod
    def _templates(cls, given: Mapping[str, str], gate: Gate | None) -> dict[str, str]:
        """The user's prompts, checked against the stages that this form has."""
        if not isinstance(given, Mapping):
            raise TypeError(f"prompts must map stages to templates, not {given!r:.80}")
        has_facts = gate is not None and not gate.gate_only
        stages = ["needs", "probe", "answer"] if gate else ["answer"]
        if has_facts and cls._form.adaptive:
            stages.append("check")
        for stage, template in given.items():
            _checks.one_of("a stage in prompts", stage, stages)
            wording.check_template(stage, template, has_facts=has_facts)
        return dict(given)

    if TYPE_CHECKING:

        async def result(self) -> CoSQResult: ...

        async def run(self) -> CoSQResult: ...

        def run_sync(self) -> CoSQResult: ...


@final
class GroundedCoSQ(CoSQ):
    """Gets a claim and a score for every need, and answers from the accepted claims.

    By default the minimum score must reach 0.8, and `evidence` is 0.8. See `CoSQ`.
    """

    _form = Form(wording.CLAIM_PROBE)
    _gate = Gate(0.8, "minimum")


@final
class CriticalCoSQ(CoSQ):
    """Like `GroundedCoSQ`, but needs that the list tags as supporting are not probed.

    By default the mean score must reach 0.7, and `evidence` is 0.4. See `CoSQ`.
    """

    _form = Form(wording.CLAIM_PROBE, tagged=True)
    _gate = Gate(0.7, "mean", evidence=0.4)


@final
class AdaptiveCoSQ(CoSQ):
    """Asks whether each need is critical, and checks the answer against the accepted claims.

    By default the mean score must reach 0.6. Whatever the threshold, some need must be critical,
    and the critical scores must have a mean of 0.65 and a minimum of 0.4. `evidence` is 0.4. See
    `CoSQ`.
    """

    takes = _EVERY_GATE | {"evidence", "critical_mean", "critical_minimum"}
    _form = Form(wording.ROLE_PROBE, adaptive=True)
    _gate = Gate(0.6, "mean", evidence=0.4, critical_mean=0.65, critical_minimum=0.4)


@final
class GradedCoSQ(CoSQ):
    """Gets a score for every need, but no claim. The defaults are those of `GroundedCoSQ`."""

    _form = Form(wording.GRADED_PROBE, claims=False)
    _gate = Gate(0.8, "minimum")


@final
class BinaryCoSQ(CoSQ):
    """Asks only whether the model is certain of each need.

    The score is the share of needs that it is certain of, which by default must be 1. See `CoSQ`.
    """

    takes = _EVERY_GATE | {"on_empty"}
    _form = Form(wording.BINARY_PROBE, claims=False, binary=True)
    _gate = Gate(1.0, "mean")


@final
class AbstainingCoT(CoSQ):
    """The control: one chain of thought that may say "I don't know", with no gate. See `CoSQ`."""

    takes = frozenset({"prompts"})
    _gate = None


def _answering(voting: Policy | Mapping[str, Any] | None, **shared: Any) -> VoteSettings:
    """The settings of the final answer, which by default is a vote with one trace."""
    if voting is None:
        return VoteSettings(stop=None, max_traces=1, **shared)
    if not isinstance(voting, Policy | Mapping):
        raise TypeError(f"voting must be a Policy or a dict of its options, not {voting!r}")
    options = voting.arguments() if isinstance(voting, Policy) else voting
    if limits := sorted({"deadline", "token_budget"} & options.keys()):
        raise ValueError(f"{limits[0]} limits the whole run, so give it beside voting, not in it")
    try:
        Policy.combine(None, options)
    except TypeError as error:
        raise ValueError(f"voting: {error}") from None
    return VoteSettings.of(None, options, **shared)
