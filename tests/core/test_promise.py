"""Promise 1: whatever order traces finish in, the answer is that of reading them one at a time."""

import inspect
import json
import random
import zlib
from dataclasses import replace

import anyio
import pytest

from asyncstop import (
    ESC,
    Abstain,
    AdaptiveConsistency,
    AllTracesFailed,
    Cascade,
    Controller,
    DeepConf,
    DiminishingReturns,
    PerField,
    SetupError,
)
from asyncstop.rules import (
    AnytimeValid,
    Ballot,
    Dirichlet,
    Entropy,
    LeadBy,
    LeaderShare,
    Stop,
    Tally,
    Verdict,
    Weighted,
)
from asyncstop.testing import Script, Scripted, run_virtual
from tests.core import reference
from tests.core.reference import Sample


def asked_in_order(rule):
    """A rule whose arithmetic is tested elsewhere, for the reference to ask after each trace."""
    return rule, lambda slots: rule(Tally([a and Ballot(i, a) for i, a in enumerate(slots)]))


def three_votes(tally):
    return len(tally.ballots) >= 3


STOPS = [
    (AdaptiveConsistency(), reference.beta(0.95)),
    (AdaptiveConsistency(0.8), reference.beta(0.8)),
    (LeadBy(2), reference.lead_by(2)),
    (ESC(3), reference.esc(3)),
    (ESC(2) | LeadBy(3), lambda slots: reference.esc(2)(slots) or reference.lead_by(3)(slots)),
    (
        LeadBy(1) & ESC(2),
        lambda slots: bool(reference.esc(2)(slots)) and reference.lead_by(1)(slots),
    ),
    asked_in_order(Dirichlet(0.8)),
    asked_in_order(Entropy()),
    asked_in_order(LeaderShare(0.7)),
    asked_in_order(AnytimeValid(0.4)),
    asked_in_order(three_votes),
    (None, None),
]
PRUNES = [
    DeepConf(),
    DeepConf(warmup=3, keep=0.5),
    DeepConf.low(warmup=4, window=4),
    DeepConf.high(warmup=10, window=2),
    DeepConf(threshold=6, window=4),
]
ABSTAINS = [Abstain(), Abstain(undecided=False, min_agreement=0.6), Abstain(min_votes=3)]

ERRORS = {"error": OSError("broken"), "refused": SetupError("bad request", status=400)}
PROSE = "This reply takes its time, and comes to the point only at its very end.\n" * 5


def for_seeds(count):
    """Runs a test on this many seeded `dice`, and names the seed that fails."""

    def decorate(check):
        def test(**parameters):
            for seed in range(count):
                try:
                    check(random.Random(f"{seed} {parameters}"), **parameters)
                except Exception as error:
                    error.add_note(f"with seed {seed}")
                    raise

        _, *parameters = inspect.signature(check).parameters.values()
        test.__signature__ = inspect.Signature(parameters)
        return test

    return decorate


def any_timing(dice):
    return {
        "schedule": dice.choice(["auto", "frugal", "balanced", "eager"]),
        "concurrency": dice.choice([None, None, 1, 3]),
    }


def question(dice, answers=("A", "B", "C", None), lengths=(1,)):
    """Up to 24 traces, from a mix of answers and endings that differs between questions."""
    mix = [dice.random() ** 2 for _ in answers]
    faults = dice.choice([0, 0.1, 0.1, 8])
    return [
        Sample(
            dice.choices(answers, mix)[0],
            dice.choices(["stop", "length", "error"], [1, faults / 3, faults])[0],
            tuple(dice.randint(4, 12) for _ in range(dice.choice(lengths))),
            dice.choice([0, 1, 2, 3, 5, 8, 30]) * dice.random(),
        )
        for _ in range(dice.randint(6, 24))
    ]


def source_of(samples, write=lambda answer: answer or ""):
    return Scripted(
        [
            Script(
                PROSE * sample.is_copy + write(sample.answer),
                seconds=sample.seconds,
                confidence=sample.confidences,
                finish_reason=sample.ending,
                error=ERRORS.get(sample.ending),
            )
            for sample in samples
        ]
    )


def outcome(run):
    try:
        result = run_virtual(run.run())
    except (AllTracesFailed, SetupError):
        return "error", False
    assert all(trace.status == "finished" for trace in result.traces if trace.voted)
    return result.answer, result.abstained


def last_line(text):
    return text.rpartition("\n")[2]


class Arbitrary(Stop):
    """A rule with no order in it at all: each count has a verdict drawn at random."""

    def __init__(self, seed):
        self.seed = seed

    def says(self, lead, rival, others, read):
        drawn = zlib.crc32(repr((self.seed, lead, rival, others, read)).encode())
        return {0: True, 1: True, 2: True, 3: "futile"}.get(drawn % max(40 - 3 * read, 7), False)

    def verdict(self, counts):
        said = self.says(*counts[:4])
        return {False: Verdict.CONTINUE, True: Verdict.DECIDE, "futile": Verdict.GIVE_UP}[said]

    def holds(self, slots):
        lead, rival = reference.top_two(slots)
        return self.says(lead, rival, len(slots) - slots.count(None) - lead - rival, len(slots))


def any_rule(dice, budget, abstain=None):
    """A stop rule and its reference: the default, a built-in one or an arbitrary one."""
    default = reference.strict if abstain and abstain.undecided else reference.diminishing
    arbitrary = Arbitrary(dice.randrange(10**6))
    # A policy that would withhold even a unanimous vote is refused.
    unanimous = range(abstain.min_votes if abstain else 1, budget + 1)
    while not any(arbitrary.says(n, 0, 0, n) is True for n in unanimous):
        arbitrary.seed += 1
    kinds = (
        (DiminishingReturns(), default(budget)),
        dice.choice(STOPS),
        (arbitrary, arbitrary.holds),
    )
    return dice.choice(kinds)


@pytest.mark.parametrize("pruned", [False, True])
@pytest.mark.parametrize("abstaining", [False, True])
@for_seeds(300)
def test_answer_is_the_references(dice, pruned, abstaining):
    """Every stop rule, schedule and cap gives the reference's answer, and closes every stream."""
    samples = question(dice, lengths=(1, 2, 4, 8, 16) if pruned else (1,))
    timing = any_timing(dice)
    prune = dice.choice(PRUNES) if pruned else None
    abstain = dice.choice(ABSTAINS) if abstaining else None
    rule, holds = any_rule(dice, len(samples), abstain)
    weighted = pruned and dice.random() < 0.5
    source = source_of(samples)
    run = Controller(
        source,
        stop=rule,
        prune=prune,
        abstain=abstain,
        extract=str,
        max_traces=len(samples),
        **({"vote": Weighted()} if weighted else {}),
        **timing,
    )
    *expected, read = reference.read(
        samples, holds, prune=prune, abstain=abstain, weighted=weighted
    )
    assert outcome(run) == tuple(expected)
    assert source.open == []
    assert source.most_open <= (timing["concurrency"] or len(samples))
    if timing["schedule"] == "frugal" and not weighted:
        assert len(source.requests) <= max(read, prune.warmup if prune else 0)


@for_seeds(500)
def test_timing_never_makes_a_decision(dice):
    """A run that ends ahead of its stragglers is decided only if the reference would be."""
    samples, timing = question(dice), any_timing(dice)
    rule, holds = any_rule(dice, len(samples))
    if holds and reference.read(samples, holds, abstain=Abstain())[1]:
        run = Controller(
            source_of(samples), stop=rule, extract=str, max_traces=len(samples), **timing
        )
        assert not run_virtual(run.run()).decided


@for_seeds(300)
def test_copies_are_found_whatever_the_timing(dice):
    """Some, most or all of the replies are the same long prose."""
    samples, timing = question(dice), any_timing(dice)
    abstain = dice.choice([None, Abstain()])
    rule, holds = any_rule(dice, len(samples), abstain)
    odd_ones = dice.sample(range(7), dice.randint(0, 2))
    samples = [replace(s, is_copy=n not in odd_ones) for n, s in enumerate(samples)]
    arguments = {"stop": rule, "abstain": abstain, "extract": last_line}
    run = Controller(source_of(samples), max_traces=len(samples), **arguments, **timing)
    assert outcome(run) == reference.read(samples, holds, abstain=abstain)[:2]


@for_seeds(300)
def test_an_error_that_the_reference_never_meets_changes_nothing(dice):
    """The very next trace is refused, and at once."""
    samples, timing = question(dice), any_timing(dice)
    abstain = dice.choice([None, Abstain()])
    rule, holds = any_rule(dice, len(samples), abstain)
    *expected, read = reference.read(samples, holds, abstain=abstain)
    samples[read : read + 1] = [Sample(None, "refused", (1,), 0)] * (read < len(samples))
    arguments = {"stop": rule, "abstain": abstain, "extract": str, "max_traces": len(samples)}
    assert outcome(Controller(source_of(samples), **arguments, **timing)) == tuple(expected)


@for_seeds(150)
def test_async_key_and_equality(dice):
    """Keys and comparisons that take their own time change nothing."""
    samples, timing = question(dice, ("a", "A", "b", "B", "c", None)), any_timing(dice)
    stop, use_equal = dice.choice(STOPS), dice.random() < 0.5

    async def key(answer):
        await anyio.sleep(ord(answer) % 7)
        return answer.upper()

    async def equal(first, other):
        return await key(first) == await key(other)

    how = {"equal": equal} if use_equal else {"key": key}
    run = Controller(
        source_of(samples), stop=stop[0], extract=str, max_traces=len(samples), **how, **timing
    )
    folded = [Sample(s.answer and s.answer.upper(), s.ending, (1,), 0) for s in samples]
    answer, _ = outcome(run)
    assert (answer if answer in (None, "error") else answer.upper()) == reference.read(
        folded, stop[1]
    )[0]


@for_seeds(150)
def test_per_field(dice):
    """A vote by field stops at the first trace after which the rule holds for every field."""
    samples, timing = question(dice, ("Ax", "Ay", "Bx", "By", "Az")), any_timing(dice)
    stop = dice.choice(STOPS[:3])
    rule, holds = stop
    rows = [sample.answer if sample.ending == "stop" else None for sample in samples]
    if not any(rows[:8]):
        return

    def columns(read):
        return [[row and row[field] for row in rows[:read]] for field in (0, 1)]

    reads = (n for n in range(1, len(rows)) if any(rows[:n]) and all(map(holds, columns(n))))
    first, second = (reference.leader(column) for column in columns(next(reads, len(rows))))
    source = source_of(samples, lambda row: json.dumps({"one": row[0], "deep": {"two": row[1]}}))
    run = Controller(
        source, stop=rule, vote=PerField(), extract=json.loads, max_traces=len(rows), **timing
    )
    assert outcome(run) == ({"one": first, "deep": {"two": second}}, False)


@for_seeds(150)
def test_cascade(dice):
    """The strong model is asked exactly when the cheap one's reference would abstain or fail."""
    cheap, strong, timing = question(dice), question(dice, ("X", "Y", None)), any_timing(dice)
    sources = [source_of(cheap), source_of(strong)]
    stages = [
        Controller(source, extract=str, max_traces=len(samples), **timing)
        for source, samples in zip(sources, (cheap, strong), strict=True)
    ]
    answer, abstained, _ = reference.read(cheap, reference.strict(len(cheap)), abstain=Abstain())
    abstained = abstained or answer == "error"
    expected = (
        reference.read(strong, reference.diminishing(len(strong)))[0] if abstained else answer
    )
    assert outcome(Cascade(*stages)) == (expected, False)
    assert bool(sources[1].requests) == abstained


@for_seeds(100)
def test_unanimous_question_starts_at_most_eight(dice):
    """However slow its first traces are, an easy question is not sampled widely by default."""
    seconds, prune = [100 * dice.random() ** 4 for _ in range(40)], dice.choice([None, DeepConf()])
    source = Scripted([Script("Answer: 7", seconds=each) for each in seconds])
    result = run_virtual(Controller(source, prune=prune).run())
    assert (result.answer, result.decided) == ("7", True)
    assert len(result.traces) <= 8
