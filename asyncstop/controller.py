"""`Controller` and `Cascade`: the public runs that vote."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, Unpack, final

from asyncstop._engine import Ledger
from asyncstop._voting.conclusion import describe
from asyncstop._voting.one_request import voting_for
from asyncstop._voting.settings import VoteSettings
from asyncstop._voting.voting import Voting
from asyncstop.driver import Run
from asyncstop.errors import AllTracesFailed, SetupError
from asyncstop.events import Escalated
from asyncstop.policy import Options, Policy
from asyncstop.results import AnswerT, Candidate, Reason, Result
from asyncstop.rules import Abstain
from asyncstop.sources import Source


@final
class Controller(Run[AnswerT]):
    """Samples `source` many times at once, and stops as soon as the vote is settled.

    The answer is the one that reading the traces one at a time in launch order would give, though
    its wording may differ. A deadline, a token budget, `answer_now` and finish order are the
    exceptions, and the result says so.

    Args:
        source: Opens one trace: ``llm.chat(...)``, an `Ensemble`, or your own async generator.
        policy: The options as one value.
        extract: As in `Policy`. It gives the answer its type.
        token_events: Whether to publish `TokensReceived` events.
        **options: Any of the options of `Policy`, which override those of `policy`.

    Raises:
        ValueError: An argument is out of range, or `source` samples at temperature 0.
        TypeError: An argument is of the wrong kind.
    """

    def __init__(
        self,
        source: Source,
        policy: Policy | None = None,
        *,
        extract: Callable[[str], Awaitable[AnswerT | None] | AnswerT | None] | None = None,
        token_events: bool = False,
        **options: Unpack[Options],
    ) -> None:
        given = {**options} if extract is None else {**options, "extract": extract}
        settings = VoteSettings.of(policy, given)
        self._voting = voting_for(source, settings)
        super().__init__(
            self._voting,
            deadline=settings.deadline,
            token_budget=settings.token_budget,
            token_events=token_events,
        )


@final
class Cascade(Run[AnswerT]):
    """Votes on a cheap model first, and moves to the next stage only if it would abstain.

    It also moves on if a stage's model is down or out of quota, and `Result.detail` says so. A
    wrong key or model name is raised at once.

    The result is that of the last stage run, with the traces and usage of all of them.

    Args:
        stages: Controllers that have not been started, cheapest first. Any stage but the last that
            has no `abstain` of its own hands over if its vote ends undecided.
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
        votes = []
        for number, stage in enumerate(stages, 1):
            settings = stage._voting.settings
            if number < len(stages) and settings.abstain is None:
                if settings.stop is None:
                    raise ValueError("a stage with stop=None needs abstain=Abstain(min_...=...)")
                settings = replace(settings, abstain=Abstain())
            votes.append(voting_for(stage._voting.source, settings))
        super().__init__(
            _Cascading(votes),
            deadline=deadline,
            token_budget=token_budget,
            token_events=token_events,
        )


class _Cascading:
    """The coordinator of a cascade. It starts the next stage if one has no answer, or is down."""

    _ledger: Ledger
    _decide: Callable[[Result], None]

    def __init__(self, stages: Sequence[Voting]) -> None:
        self._stages = stages
        self._stage = 0
        self._outages: list[str] = []
        for stage in stages[:-1]:
            stage.on_failure = self._on_failure

    def start(self, ledger: Ledger, decide: Callable[[Result], None]) -> None:
        self._ledger, self._decide = ledger, decide
        self._stages[0].start(ledger, self._on_result)

    def interrupt(self, reason: Reason) -> None:
        self._stages[self._stage].interrupt(reason)

    def standing(self) -> tuple[Any, tuple[Candidate, ...]]:
        return self._stages[self._stage].standing()

    def _on_result(self, result: Result) -> None:
        is_last = self._stage + 1 == len(self._stages)
        if result.answer is None and not (result.cut_short or is_last):
            return self._escalate(result)
        detail = "; ".join(filter(None, [result.detail, *self._outages]))
        return self._decide(replace(result, detail=detail))

    def _on_failure(self, error: Exception) -> None:
        outage = error.is_outage if isinstance(error, SetupError) else False
        if not (outage or isinstance(error, AllTracesFailed)):
            raise error
        self._outages.append(detail := f"stage {self._stage} was unavailable ({describe(error)})")
        traces = self._ledger.traces()
        self._escalate(Result(reason=Reason.NO_VOTES, abstained=True, detail=detail, traces=traces))

    def _escalate(self, previous: Result) -> None:
        self._stage += 1
        self._ledger.discard_votes()
        self._ledger.emit(Escalated(self._stage, previous))
        self._stages[self._stage].start(self._ledger, self._on_result)
