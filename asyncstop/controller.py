"""`Controller` and `Cascade`: the voting policies under the driver."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, final

from asyncstop._voting.cascade import Cascading
from asyncstop._voting.settings import Order, Schedule, VoteSettings
from asyncstop._voting.voting import Voting
from asyncstop.driver import Run
from asyncstop.results import AnswerT
from asyncstop.rules import Abstain, DeepConf, StopRule, Vote
from asyncstop.rules.counting import Method
from asyncstop.sources import Source

_DEFAULT = VoteSettings()


@final
class Controller(Run[AnswerT]):
    """Samples `source` many times at once, and stops as soon as the vote is settled.

    The answer is the one, give or take its wording, that reading the traces one at a time, by
    index, would give. A deadline, a token budget, `answer_now` and finish order are the exceptions,
    and the result says so.

    Args:
        source: Opens one trace: ``llm.chat(...)``, an `Ensemble`, or your own async generator.
        stop: When to stop. None uses the whole budget. The default gives way to the own rule of
            `Mean`, `Median` or `Best`.
        prune: Drops traces whose confidence falls.
        vote: How the answer comes from the ballots: by majority, by weight, field by field
            (`PerField`), as an estimate (`Mean`, `Median`) or by a score (`Best`).
        abstain: When to withhold the answer. True means ``Abstain()``: when undecided.
        extract: Maps a finished trace's text to an answer, or None. Under `PerField`, the default
            reads JSON, and under `Mean` and `Median` a number.
        key: Maps an answer to what is counted; None loses the vote. Equal answers share one call.
        equal: Says whether a key belongs with the first of a group: ``equal(first, key)``. Keys
            are taken in launch order, and join the group with the most votes that matches. Without
            `key` and `equal`, the extractor's own are used. All three may be async, and run on the
            event loop. An async `equal` is asked about several groups at once.
        max_traces: The budget, up to 4096.
        concurrency: The most streams open at once. None sets no cap.
        schedule: ``"frugal"`` launches only traces that will surely be read, ``"balanced"`` those
            that probably will be, and ``"eager"`` all of them. ``"auto"`` is balanced, unless the
            prompt is most of the bill or the server is saturated. It also asks for short replies
            several to a request, and lets one request warm a provider's prompt cache.
        order: ``"finish"`` counts votes as they arrive, which favours short traces.
        seed: Makes the traces' seeds repeatable.
        deadline: Seconds from entering the block until the run answers with what it has.
        token_budget: Prompt and output tokens after which it does so. Under a budget, only
            ``"eager"`` launches spare traces.
        token_events: Whether to publish `TokensReceived` events.

    Raises:
        ValueError: An argument is out of range, or `source` samples at temperature 0.
        TypeError: An argument is of the wrong kind.
    """

    def __init__(
        self,
        source: Source,
        *,
        stop: StopRule | None = _DEFAULT.stop,
        prune: DeepConf | None = None,
        vote: Vote | Method = _DEFAULT.vote,
        abstain: Abstain | bool | None = None,
        extract: Callable[[str], Awaitable[AnswerT | None] | AnswerT | None] = _DEFAULT.extract,
        key: Callable[[Any], Any] | None = None,
        equal: Callable[[Any, Any], Any] | None = None,
        max_traces: int = _DEFAULT.max_traces,
        concurrency: int | None = None,
        schedule: Schedule = _DEFAULT.schedule,
        order: Order = _DEFAULT.order,
        seed: int | None = None,
        deadline: float | None = None,
        token_budget: int | None = None,
        token_events: bool = False,
    ) -> None:
        settings = VoteSettings(
            stop=stop,
            prune=prune,
            vote=vote,
            abstain=Abstain() if abstain is True else None if abstain is False else abstain,
            extract=extract,
            key=key,
            equal=equal,
            max_traces=max_traces,
            concurrency=concurrency,
            schedule=schedule,
            order=order,
            seed=seed,
        )
        self._policy = Voting(source, settings)
        super().__init__(
            self._policy, deadline=deadline, token_budget=token_budget, token_events=token_events
        )


@final
class Cascade(Run[AnswerT]):
    """Votes on a cheap model first, and moves to the next stage only if it would abstain.

    It also moves on if a stage's model is down or out of quota, and `Result.detail` says so. A
    wrong key or model name is raised at once.

    The result is that of the last stage run, with the traces and usage of all of them.

    Args:
        stages: Controllers that have not been started, cheapest first. One that is followed by
            another and has no `abstain` of its own hands over when its vote ends undecided.
        deadline: As for `Controller`, over all stages.
        token_budget: Likewise.
        token_events: As for `Controller`.
    """

    def __init__(
        self,
        *stages: Controller[AnswerT],
        deadline: float | None = None,
        token_budget: int | None = None,
        token_events: bool = False,
    ) -> None:
        if not stages or not all(isinstance(stage, Controller) for stage in stages):
            raise TypeError(f"Cascade takes one or more Controllers, not {stages!r}")
        if any(stage._has_run_options for stage in stages):
            raise ValueError(
                "give deadline, token_budget and token_events to the Cascade, not to its stages"
            )
        policies = []
        for number, stage in enumerate(stages, 1):
            settings = stage._policy.settings
            if number < len(stages) and settings.abstain is None:
                if settings.stop is None:
                    raise ValueError("a stage with stop=None needs abstain=Abstain(min_...=...)")
                settings = replace(settings, abstain=Abstain())
            policies.append(Voting(stage._policy.source, settings))
        super().__init__(
            Cascading(policies),
            deadline=deadline,
            token_budget=token_budget,
            token_events=token_events,
        )
