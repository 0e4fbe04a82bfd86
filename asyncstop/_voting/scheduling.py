"""Which samples to send, when, and how many in one request. None of it can change the answer."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from asyncstop._engine import Call, Ledger, LiveTrace
from asyncstop._voting import costs
from asyncstop._voting.deciding import Decider
from asyncstop._voting.lookahead import GIVE_UP_AFTER, Bounds
from asyncstop._voting.pipeline import Pipeline
from asyncstop._voting.samples import Sample
from asyncstop._voting.settings import VoteSettings
from asyncstop.rules.partial import PENDING, NoKey, PartialVote
from asyncstop.rules.stopping import Rule
from asyncstop.sources import Chunk, Source, TraceRequest, describe, trace_seed

_OPENING = 3
"""How many of a run's first traces are compared to update the backend's rate of dissent."""

_CHEAP_PLAN = 40
"""A plan over no more positions than this is made again after every change."""

_POSITIONS_PER_CHANGE = 8
"""A longer plan is reused: once for every this many positions that it covers."""


@dataclass(frozen=True, slots=True)
class Targets:
    """How many samples to send.

    Attributes:
        needed: How many will be read.
        wanted: How many to have sent by now, speculative ones included.
        horizon: The most that could be read.
    """

    needed: int
    wanted: int
    horizon: int


class Scheduler:
    """Sends the samples of one vote.

    Args:
        seed: The run's seed, from which each sample's seed is derived.
        speculation_cap: The default schedule sends no speculative request past this many samples,
            until the vote needs more than that.
        on_change: Is called when a request that others wait for has begun its reply.
    """

    _plan: tuple[Bounds, Targets]

    def __init__(
        self,
        ledger: Ledger,
        settings: VoteSettings,
        models: Sequence[Source],
        pipeline: Pipeline,
        decider: Decider,
        *,
        seed: int,
        speculation_cap: int | None,
        on_change: Callable[[], None],
    ) -> None:
        self._ledger, self._settings, self._models = ledger, settings, models
        self._pipeline, self._decider, self._on_change = pipeline, decider, on_change
        self._first_seed = trace_seed(seed, 0)
        self._info = describe(models[0])
        self._speculation_cap = speculation_cap if settings.schedule == "auto" else None
        self._replies = self._reply_tokens = self._known_needed = 0
        self._plan_uses = self._planned_in_flight = self._planned_fault = 0
        is_easy = costs.dissent_is_rare(self._info)
        self._opening_dissent = 0 if is_easy and settings.schedule == "auto" else 2
        self._open: list[Call] = []
        self._warming: dict[int, LiveTrace] = {}  # By model, the trace that warms its cache.
        # A drop or a race has to cancel traces one by one.
        singly = settings.prune or settings.by_finish or models[1:]
        self._may_share = settings.schedule == "auto" and not singly

    def learn(self, trace: LiveTrace) -> None:
        """Note the length of a reply that has ended."""
        if trace.is_complete:
            self._replies += 1
            self._reply_tokens += trace.tokens
            costs.learn_length(trace.info, trace.tokens)

    def learn_dissent(self) -> None:
        """Record whether the vote's first traces agreed. A lost trace counts as dissent."""
        keys = self._decider.known_keys(_OPENING)
        if len(keys) > 1:
            dissented = len(set(keys)) > 1 or isinstance(keys[0], NoKey)
            costs.learn_dissent(self._info, dissented)

    def plan(self) -> tuple[Bounds, Targets]:
        """The vote's bounds, and what to launch.

        Planning after every trace would make a vote of thousands slow, so long plans are reused.
        An old plan's bounds still hold, but are less tight.
        """
        decider, in_flight = self._decider, self._pipeline.in_flight
        self._plan_uses -= 1
        # Once few traces are in flight, the next change may be long in coming.
        is_busy = 2 * in_flight > self._planned_in_flight
        if self._plan_uses < 0 or not is_busy or self._planned_fault != decider.first_fault:
            vote = decider.partial_vote()
            bounds = decider.bounds(vote, len(self._pipeline.samples))
            self._plan = bounds, (targets := self._targets(bounds, vote))
            length = max(len(vote.later), targets.wanted - vote.counted)
            self._plan_uses = length // _POSITIONS_PER_CHANGE if length > _CHEAP_PLAN else 0
            self._planned_in_flight, self._planned_fault = in_flight, decider.first_fault
        return self._plan

    def _targets(self, bounds: Bounds, vote: PartialVote) -> Targets:
        settings, decider, stop = self._settings, self._decider, self._decider.count.guide
        wanted = needed = bounds.needed
        if settings.schedule == "eager" or settings.races:
            wanted = settings.max_traces
        elif stop and not decider.is_warming_up and self._may_speculate():
            wanted = _likely_read(vote, stop, self._opening_dissent)
            if decider.has_only_early_losses:
                wanted = min(wanted, GIVE_UP_AFTER)
        horizon = min(bounds.horizon, decider.first_fault)
        return Targets(
            needed, min(max(wanted, needed), self._launch_limit(needed, horizon)), horizon
        )

    def send_next(self, targets: Targets) -> bool:
        """Send one more request, if it is wanted and may go now. Return whether it was sent."""
        first = self._pipeline.first_unsent()
        if first >= targets.wanted or not self._has_room() or self._waits_for_cache(first):
            return False
        size = self._request_size(first, targets)
        return size > 0 and self.send(size, speculative=first >= targets.needed)

    def send(self, size: int, *, speculative: bool = False) -> bool:
        """Send a request for the next `size` samples, unless the token budget forbids it."""
        first = self._pipeline.first_unsent()
        if not self._ledger.may_send(self._models[first % len(self._models)]):
            return False
        samples = self._pipeline.take(size, self._first_seed)
        k = self._settings.measure.k if self._settings.measure else 0
        request = TraceRequest(first, samples[0].trace.seed, k, speculative=speculative)
        request.needs_rows = "top_logprobs" in getattr(self._settings.prune, "needs", ())
        if self._settings.may_cut or self._ledger.may_cut:
            request.stopped_by = lambda: self._settings.description  # Only a cache reads it.
        request.may_wait = speculative and self._settings.schedule == "auto"
        self._open.append(self._ledger.send(request, [sample.trace for sample in samples]))
        self._warm_cache_with(samples[0])
        return True

    def mark_needed(self, targets: Targets) -> None:
        """Tell backends which samples are now surely needed."""
        samples = self._pipeline.samples
        for sample in samples[self._known_needed : targets.needed]:
            if sample.trace.call:
                sample.trace.call.request.speculative = False
        self._known_needed = max(self._known_needed, min(targets.needed, len(samples)))

    def _launch_limit(self, needed: int, horizon: int) -> int:
        """How many samples may have been sent by now."""
        cap = self._speculation_cap
        return min(cap, horizon) if cap and needed <= cap else horizon

    def _may_speculate(self) -> bool:
        """Whether to send samples that will only probably be read."""
        schedule = self._settings.schedule
        # Under a token budget, they could starve those that are needed.
        if schedule == "frugal" or self._ledger.has_budget:
            return False
        return schedule == "balanced" or not any(
            self._replies_per_prompt(model, remember=True) > 1 or _is_saturated(model)
            for model in self._models
        )

    def _replies_per_prompt(self, model: Source, *, remember: bool) -> float:
        """How many replies cost as much as the prompt. `remember` allows using earlier runs."""
        info = describe(model)
        seen = info.profile.reply_tokens if remember and info.profile else None
        if self._replies:
            seen = self._reply_tokens / self._replies
        prompt = self._ledger.prompts.size(model)
        return costs.replies_per_prompt(info, prompt, costs.reply_size(info, seen))

    def _request_size(self, first: int, targets: Targets) -> int:
        """How many samples from `first` on to ask for at once; 0 if it is too early to say."""
        most = self._info.profile.max_n if self._may_share and self._info.profile else 1
        if most == 1:
            return 1
        # A seeded run must get the same traces each time, and a server may sample differently
        # with `n` than without. So request sizes must not depend on timing: each request waits
        # until the last is counted, earlier runs are ignored, and `n` stays off once it is off.
        seeded = self._settings.seed is not None
        if seeded and self._decider.counted < first:
            return 0
        ratio = self._replies_per_prompt(self._models[0], remember=not seeded)
        if ratio <= 1:
            self._may_share = not seeded
            return 1
        free = 0 if self._ledger.has_budget else ratio
        size = costs.request_size(max(targets.needed - first, 1), free)
        return min(size, most, self._launch_limit(targets.needed, targets.horizon) - first)

    def _has_room(self) -> bool:
        cap = self._settings.concurrency
        self._open = [call for call in self._open if cap and not call.closed]
        return cap is None or len(self._open) < cap

    def _waits_for_cache(self, number: int) -> bool:
        trace = self._warming.get(number % len(self._models))
        return bool(trace and trace.call and not (trace.answered or trace.call.closed))

    def _warm_cache_with(self, sample: Sample) -> None:
        """If this is a model's first request and its provider caches prompts, delay the others."""
        trace, profile = sample.trace, sample.trace.info.profile
        if self._settings.schedule != "auto" or sample.number >= len(self._models):
            return
        least = profile.caches_from if profile else None
        if least is not None and self._ledger.prompts.size(trace.source) >= least:
            self._warming[sample.number] = trace
            _after_first_chunk(trace, self._on_change)


def _likely_read(vote: PartialVote, stop: Rule, opening_dissent: int) -> int:
    """How many samples to have sent, so that the vote can end in spite of some dissent.

    Until replies disagree, it allows for `opening_dissent` dissenting votes. After that, the
    allowance grows with the dissent so far and with the number of pending traces before the
    earliest end.
    """
    tally, later = vote.tally, vote.later
    known = Counter(entry for entry in later if entry is not PENDING)
    leads = [tally.counts[key] + n for key, n in known.items() if not isinstance(key, NoKey)]
    dissent = len(tally.slots) + known.total() - max([tally.margin[0], *leads])
    if not dissent:
        return stop.forecast(vote, opening_dissent)
    earliest = stop.forecast(vote, 0)
    distance = vote.between(len(tally.slots), earliest).count(PENDING)
    return stop.forecast(vote, 1 + min(dissent, distance))


def _is_saturated(model: Source) -> bool:
    profile = describe(model).profile
    return profile is not None and profile.saturated


def _after_first_chunk(trace: LiveTrace, then: Callable[[], None]) -> None:
    usual = trace.on_chunk

    def once(trace: LiveTrace, chunk: Chunk) -> None:
        trace.on_chunk = usual
        if usual:
            usual(trace, chunk)
        then()

    trace.on_chunk = once
