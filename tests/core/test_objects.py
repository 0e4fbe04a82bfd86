"""Votes on objects, and across models."""

import json
from dataclasses import dataclass

import pytest

from asyncstop import Abstain, Cascade, Controller, Ensemble, PerField
from asyncstop.answers import JSON
from asyncstop.events import Escalated
from asyncstop.sources import DescribedSource, SourceInfo
from asyncstop.testing import Script, Scripted, run_virtual


def vote(objects, **arguments):
    source = Scripted([str(index) for index in range(len(objects))])
    arguments = {"vote": PerField(), "stop": None, **arguments}
    controller = Controller(
        source, extract=lambda text: objects[int(text)], max_traces=len(objects), **arguments
    )
    return run_virtual(controller.run())


@dataclass
class Span:
    start: int
    end: int

    def __post_init__(self):
        if self.start > self.end:
            raise ValueError("start is after end")


def test_fields_are_merged_and_ignored_ones_come_from_the_closest_trace():
    """No single trace needs to have been right."""
    objects = [
        {"a": 9, "b": {"c": 9, "note": "x"}, "d": None, "summary": "far"},
        {"a": 1, "b": {"c": 2, "note": "y"}, "d": 9, "summary": "near"},
        {"a": 1, "b": {"c": 8, "note": "z"}, "d": None, "summary": "also near"},
        {"a": 7, "b": {"c": 2, "note": "w"}, "d": None, "summary": "later", "extra": 1},
    ]
    result = vote(objects, vote=PerField(ignore=["summary", "b.note"]))
    assert result.answer == {"a": 1, "b": {"c": 2, "note": "y"}, "d": None, "summary": "near"}
    agreements = {name: field.agreement for name, field in result.fields.items()}
    assert agreements == {"a": 0.5, "b.c": 0.5, "d": 0.75, "extra": 0.75}
    assert (result.agreement, result.winner.index) == (0.5, 1)


def test_free_text_does_not_stop_a_decision():
    """Whole objects never match here."""
    source = Scripted([json.dumps({"total": 5, "summary": f"try {n}"}) for n in range(40)])
    controller = Controller(source, vote=PerField(ignore=["summary"]))
    result = run_virtual(controller.run())
    assert (result.decided, result.answer) == (True, {"total": 5, "summary": "try 0"})


def test_lists_in_or_out_of_order():
    """Repeats still count when order does not."""
    objects = [{"tags": tags} for tags in (["a", "a", "b"], ["a", "b"], ["b", "a"])]
    assert vote(objects).answer == objects[0]
    assert vote(objects, vote=PerField(unordered=["tags"])).answer == objects[1]
    assert vote(objects, vote=PerField(unordered=True)).answer == objects[1]


def test_an_optional_parent_that_wins_keeps_its_fields():
    """Traces without the parent have no say in them."""
    objects = [{"to": None}] * 2 + [{"to": {"city": city}} for city in "abc"]
    result = vote(objects)
    assert (result.answer, result.fields["to.city"].value) == ({"to": {"city": "a"}}, "a")


def test_an_invalid_merge_gives_the_closest_real_trace():
    """And says so."""
    objects = [Span(5, 6), Span(5, 7), Span(1, 2), Span(0, 2)]
    result = vote(objects)
    assert result.answer is objects[0]
    assert "start is after end" in result.detail


def test_pydantic_models_are_validated_again():
    """Nested models and aliases included."""
    pydantic = pytest.importorskip("pydantic")

    class Vendor(pydantic.BaseModel):
        name: str = pydantic.Field(alias="Name")

    class Bill(pydantic.BaseModel):
        vendor: Vendor
        total: int

    bills = [Bill(vendor={"Name": n}, total=t) for n, t in [("x", 1), ("y", 2), ("y", 3), ("z", 1)]]
    result = vote(bills)
    assert (result.answer, result.detail) == (Bill(vendor={"Name": "y"}, total=1), "")


def test_validators_never_change_a_value_twice():
    """An agreed object is returned as it is, and a merge that they would alter is not used."""

    @dataclass
    class Price:
        cents: float
        item: str

        def __post_init__(self):
            self.cents *= 100

    assert vote([Price(4, "a")] * 3).answer.cents == 400
    result = vote([Price(4, "a"), Price(4, "b"), Price(5, "c"), Price(6, "c")])
    assert (result.answer.cents, "second time" in result.detail) == (400, True)


def test_a_misspelt_field_is_named():
    """It would otherwise just keep the vote from deciding."""
    result = vote([{"summary": "a"}], vote=PerField(ignore=["sumary"]))
    assert result.detail == "no answer has the field sumary"


def test_objects_of_different_classes_are_different_answers():
    """Even with the same fields."""

    @dataclass
    class Approve:
        ticket: int

    @dataclass
    class Reject:
        ticket: int

    objects = [Approve(1), Reject(1), Reject(1)]
    for how in ({}, {"vote": lambda ballots: {b.key: b.index for b in ballots}}):
        assert vote(objects, **how).answer == Reject(1)


def named(model, answers):
    scripts = [Script(f"Answer: {answer}", tokens=3, seconds=1) for answer in answers]
    return DescribedSource(Scripted(scripts), SourceInfo(model=model, prompt_tokens=10))


def test_an_ensemble_takes_turns_and_reports_usage_by_model():
    """Traces name their model."""
    ensemble = Ensemble(named("a", "1"), named("b", "2"))
    result = run_virtual(Controller(ensemble, stop=None, max_traces=3).run())
    assert [trace.model for trace in result.traces] == ["a", "b", "a"]
    assert {m: (u.prompt_tokens, u.tokens) for m, u in result.usage.items()} == {
        "a": (20, 6),
        "b": (10, 3),
    }


def test_a_cascade_keeps_one_account():
    """The cheap stage's traces stay in the result, and do not vote."""

    async def main():
        cheap = Controller(named("cheap", "12"), max_traces=6, abstain=Abstain())
        async with Cascade(cheap, Controller(named("strong", "3"), concurrency=1)) as run:
            return [
                event async for event in run if isinstance(event, Escalated)
            ], await run.result()

    (escalated,), result = run_virtual(main())
    assert (result.answer, escalated.previous.abstained) == ("3", True)
    assert list(result.usage) == ["cheap", "strong"]
    assert [trace.index for trace in result.traces] == list(range(len(result.traces)))
    assert {trace.model for trace in result.traces if trace.voted} == {"strong"}


def test_a_cascade_that_is_cut_short_does_not_escalate():
    """Its limits are its own, not its stages'."""
    stages = [Controller(named("cheap", "1")), Controller(named("strong", "2"))]
    result = run_virtual(Cascade(*stages, deadline=0.5).run())
    assert (result.reason, list(result.usage)) == ("deadline", ["cheap"])
    with pytest.raises(ValueError, match="to the Cascade"):
        Cascade(Controller(named("cheap", "1"), deadline=1))
    with pytest.raises(ValueError, match="needs abstain"):
        Cascade(Controller(named("cheap", "1"), stop=None), stages[1])


def test_a_plain_vote_never_takes_a_string_for_free_text():
    """A hard question may get many different wrong answers, which must not count as one."""
    right = "Samuel Langhorne Clemens"
    names = [right if n in range(9, 40, 3) else f"Some other writer, no. {n}" for n in range(40)]
    source = Scripted([json.dumps({"by": name, "sure": True}) for name in names])
    assert run_virtual(Controller(source, extract=JSON()).run()).answer["by"] == right
