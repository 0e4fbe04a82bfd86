"""Which samples to send, when, and how many in one request. None of it can change the answer.

The default schedule adapts to the cost of prompts and replies, and to the backend's history, which
it keeps in the backend's `Profile`.
"""

from collections.abc import Callable

from asyncstop._engine import Call, Ledger, LiveTrace
from asyncstop._voting.deciding import Decider
from asyncstop._voting.lookahead import GIVE_UP_AFTER, Bounds
from asyncstop._voting.pipeline import Pipeline, Sample
from asyncstop._voting.settings import VoteSettings
from asyncstop.rules.partial import NoKey, PartialVote
from asyncstop.rules.stopping import Rule
from asyncstop.sources import Chunk, Prices, Source, TraceRequest, describe

_USUAL_PRICES = Prices(prompt=1, output=4)

_SHORTEST_COSTLY_PROMPT = 64
"""A prompt with fewer tokens is too cheap to change the schedule."""

_UNKNOWN_REPLY = 100
"""The tokens expected of a reply when nothing is known. A high token limit suggests more."""

_SPECULATIVE_SHARE = 0.1
"""Speculative traces in a shared request may cost this share of the prompt's price."""

_LARGEST_REQUEST = 12
"""Most votes end within this many traces."""

_RARE_DISSENT = 0.16
"""If a smaller share of runs has a dissenting vote, early speculation costs more than it saves."""

_NEWEST_RUN = 0.05
"""The weight of the latest run in a backend's rate of dissent."""

_OPENING = 3
"""How many of a run's first traces are compared to update the backend's rate of dissent."""

_CHEAP_PLAN = 40
"""A plan over no more positions than this is made again after every change."""

_POSITIONS_PER_CHANGE = 8
"""A longer plan is reused: once for every this many positions that it covers."""


class Scheduler:
    """Sends the samples of one vote.

    Args:
        speculation_cap: The default schedule sends no speculative request past this many samples,
            until the vote needs more than that.

    Attributes:
        horizon: The most samples that could be read, by the latest `plan`.
    """

    _bounds: Bounds

    def __init__(
        self,
        ledger: Ledger,
        settings: VoteSettings,
        pipeline: Pipeline,
        decider: Decider,
        speculation_cap: int | None,
    ) -> None:
        self._ledger, self._settings = ledger, settings
        self._pipeline, self._decider, self._models = pipeline, decider, pipeline.models
        self._is_auto = settings.schedule == "auto"
        self._speculation_cap = speculation_cap if self._is_auto else None
        self._profile = profile = describe(self._models[0]).profile
        is_easy = self._is_auto and profile and profile.dissent_rate < _RARE_DISSENT
        self._opening_dissent = 0 if is_easy else 2
        # A drop or a race has to cancel traces one by one.
        self._may_share = self._is_auto and not (
            settings.prune or settings.by_finish or self._models[1:]
        )
        self._stopped_by: str | Callable[[], str] = ""
        if settings.may_cut or ledger.may_cut:
            self._stopped_by = lambda: settings.description  # Only a cache reads it.
        # Of the samples, how many will be read, and how many to have sent by now.
        self._needed = self._wanted = self.horizon = self._marked_needed = 0
        self._plan_uses = self._planned_in_flight = self._planned_fault = 0
        self._replies = self._reply_tokens = 0
        self._open: list[Call] = []
        self._warming: dict[int, LiveTrace] = {}  # By model, the trace that warms its cache.

    def learn_length(self, trace: LiveTrace) -> None:
        """Note the length of a reply. The backend's expected length rises fast and falls slowly."""
        if trace.is_complete:
            self._replies += 1
            self._reply_tokens += trace.tokens
            if profile := trace.info.profile:
                falling = 0.8 * (profile.reply_tokens or 0) + 0.2 * trace.tokens
                profile.reply_tokens = max(trace.tokens, falling)

    def learn_dissent(self) -> None:
        """Record whether the vote's first traces agreed. A lost trace counts as dissent."""
        if self._profile and len(keys := self._decider.known_keys(_OPENING)) > 1:
            dissented = len(set(keys)) > 1 or isinstance(keys[0], NoKey)
            self._profile.dissent_rate += _NEWEST_RUN * (dissented - self._profile.dissent_rate)

    def plan(self) -> Bounds:
        """Find the vote's bounds, and from them how many samples to send.

        Planning after every trace would make a vote of thousands slow, so long plans are reused.
        An old plan's bounds still hold, but are less tight.
        """
        decider, in_flight = self._decider, self._pipeline.in_flight
        self._plan_uses -= 1
        # Once few traces are in flight, the next change may be long in coming.
        is_busy = 2 * in_flight > self._planned_in_flight
        if self._plan_uses < 0 or not is_busy or self._planned_fault != decider.first_fault:
            vote = decider.partial_vote()
            self._bounds = bounds = decider.bounds(vote, len(self._pipeline.samples))
            self._needed, self.horizon = bounds.needed, min(bounds.horizon, decider.first_fault)
            self._wanted = min(max(self._worth_sending(vote), self._needed), self._launch_limit())
            length = max(len(vote.later), self._wanted - vote.counted)
            self._plan_uses = length // _POSITIONS_PER_CHANGE if length > _CHEAP_PLAN else 0
            self._planned_in_flight, self._planned_fault = in_flight, decider.first_fault
        return self._bounds

    def send_planned(self, most: int) -> bool:
        """Send up to `most` requests of the plan. Return whether there may be more to send now."""
        samples = self._pipeline.samples
        for sample in samples[self._marked_needed : self._needed]:
            if sample.trace.call:
                sample.trace.call.request.speculative = False
        self._marked_needed = max(self._marked_needed, min(self._needed, len(samples)))
        is_idle = self._decider.counted >= self._pipeline.first_unsent()
        return all(self._send_next(is_idle=is_idle and not sent) for sent in range(most))

    def send_all(self) -> None:
        """Send as much of the whole budget as may go now, although nothing is being counted."""
        self._needed = self._wanted = self.horizon = self._settings.max_traces
        while self._send_next(is_idle=not self._pipeline.in_flight):
            pass

    def send(self, size: int, *, speculative: bool = False) -> bool:
        """Send a request for the next `size` samples, unless the token budget forbids it."""
        settings, first = self._settings, self._pipeline.first_unsent()
        if not self._ledger.may_send(self._models[first % len(self._models)]):
            return False
        samples = self._pipeline.take(size)
        request = TraceRequest(
            first,
            samples[0].trace.seed,
            settings.measure.k if settings.measure else 0,
            speculative=speculative,
            may_wait=speculative and self._is_auto,
            stopped_by=self._stopped_by,
            ends_loops=settings.end_loops,
            needs_rows="top_logprobs" in getattr(settings.prune, "needs", ()),
        )
        self._open.append(self._ledger.send(request, [sample.trace for sample in samples]))
        if self._is_auto and first < len(self._models):
            self._warm_cache_with(samples[0])
        return True

    def _send_next(self, *, is_idle: bool) -> bool:
        """Send one more request, if it is wanted and may go now. Return whether it was sent.

        Args:
            is_idle: Whether the vote has finished with all earlier requests.
        """
        first = self._pipeline.first_unsent()
        if first >= self._wanted or not self._has_room() or self._waits_for_cache(first):
            return False
        size = self._request_size(first, is_idle=is_idle)
        return size > 0 and self.send(size, speculative=first >= self._needed)

    def _worth_sending(self, vote: PartialVote) -> int:
        """How many samples the schedule would like to have sent; 0 for only the needed ones."""
        settings, decider, stop = self._settings, self._decider, self._decider.count.guide
        if settings.schedule == "eager" or settings.races:
            return settings.max_traces
        if not stop or decider.is_warming_up or not self._may_speculate():
            return 0
        likely = _likely_read(vote, stop, self._opening_dissent)
        return min(likely, GIVE_UP_AFTER) if decider.has_only_early_losses else likely

    def _launch_limit(self) -> int:
        """How many samples may have been sent by now."""
        cap = self._speculation_cap
        return min(cap, self.horizon) if cap and self._needed <= cap else self.horizon

    def _may_speculate(self) -> bool:
        """Whether to send samples that will only probably be read."""
        # Under a token budget, they could starve those that are needed.
        if self._settings.schedule == "frugal" or self._ledger.has_budget:
            return False
        return not self._is_auto or not any(
            self._replies_per_prompt(model, remember=True) > 1 or _is_saturated(model)
            for model in self._models
        )

    def _replies_per_prompt(self, model: Source, *, remember: bool) -> float:
        """How many replies cost as much as the prompt. Above 1, the prompt is most of the bill.

        Args:
            remember: Whether the lengths of earlier runs' replies may be used.
        """
        if (prompt := self._ledger.prompts.size(model)) < _SHORTEST_COSTLY_PROMPT:
            return 0.0
        profile, limit = describe(model).profile, describe(model).max_tokens
        reply = profile.reply_tokens if remember and profile else None
        if self._replies:
            reply = self._reply_tokens / self._replies
        elif reply is None:
            reply = max(_UNKNOWN_REPLY, (limit or 0) / 8)
        prices = profile and profile.prices
        if not (prices and prices.prompt and prices.output):
            prices = _USUAL_PRICES
        return prompt * prices.prompt / (max(min(reply, limit or reply), 1) * prices.output)

    def _request_size(self, first: int, *, is_idle: bool) -> int:
        """How many samples from `first` on to ask for at once; 0 if it is too early to say."""
        most = self._profile.max_n if self._may_share and self._profile else 1
        if most == 1:
            return 1
        # A seeded run must get the same traces each time, and a server may sample differently
        # with `n` than without. So request sizes must not depend on timing: each request waits
        # for the last, earlier runs are ignored, and `n` stays off once it is off.
        seeded = self._settings.seed is not None
        if seeded and not is_idle:
            return 0
        ratio = self._replies_per_prompt(self._models[0], remember=not seeded)
        if ratio <= 1:
            self._may_share = not seeded
            return 1
        needed = max(self._needed - first, 1)
        speculative = 0 if self._ledger.has_budget else int(_SPECULATIVE_SHARE * ratio)
        size = max(needed, min(needed + speculative, _LARGEST_REQUEST))
        return min(size, most, self._launch_limit() - first)

    def _has_room(self) -> bool:
        cap = self._settings.concurrency
        if cap is None:
            return True
        self._open = [call for call in self._open if not call.closed]
        return len(self._open) < cap

    def _waits_for_cache(self, number: int) -> bool:
        trace = self._warming.get(number % len(self._models))
        return bool(trace and trace.call and not (trace.answered or trace.call.closed))

    def _warm_cache_with(self, sample: Sample) -> None:
        """Delay a model's other requests until this one replies, if its provider caches prompts."""
        trace, profile = sample.trace, sample.trace.info.profile
        least = profile.caches_from if profile else None
        if least is not None and self._ledger.prompts.size(trace.source) >= least:
            self._warming[sample.number] = trace
            _after_first_chunk(trace, self._pipeline.on_change)


def _likely_read(vote: PartialVote, stop: Rule, opening_dissent: int) -> int:
    """How many samples to have sent, so that the vote can end in spite of some dissent.

    Until replies disagree, it allows for `opening_dissent` dissenting votes. After that, the
    allowance grows with the dissent so far and with the number of pending traces before the
    earliest end.
    """
    known = vote.at(vote.counted + len(vote.later))
    if not (dissent := known.read - known.pending - known.lead):
        return stop.forecast(vote, opening_dissent)
    earliest = stop.forecast(vote, 0)
    distance = vote.at(max(earliest, vote.counted)).pending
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
