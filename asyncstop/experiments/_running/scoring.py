"""Whether an answer is right: the one scorer of runs, replays and calibrations."""

from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec
from typing import Any

from asyncstop._typed import Form
from asyncstop.answers import Choice, FinalAnswer, Math, as_extractor, same_answer
from asyncstop.experiments._running.store import Outcome
from asyncstop.results import Result
from asyncstop.rules import Mean, Median, PerField

_SYNONYMS = {"true": "Yes", "false": "No", "yes": "True", "no": "False"}


def default_extract(golds: Iterable[Any]) -> str:
    """The name of the extractor for a data set with these gold answers.

    Raises:
        ValueError: They have LaTeX, and the package that compares it is not installed.
    """
    if not any("\\" in gold for gold in golds if isinstance(gold, str)):
        return "final"
    if not find_spec("math_verify"):
        raise ValueError(
            'the gold answers have LaTeX: run `pip install ".[math]"` in a clone of '
            "asyncstop to accept equal expressions, or set extract to final to compare text"
        )
    return "math"


async def is_right(
    extractor: Callable[[str], Any], answer: Any, gold: Sequence[Any], vote: object = None
) -> bool | None:
    """Whether `answer` counts as the same as any of `gold`; None if there is no gold.

    Args:
        answer: What `extractor` read from a reply.
        gold: The gold answers, as in `Question.gold`: letters, if `extractor` is a `Choice`.
        vote: The voting method. An estimate is right if it is within the method's ``within``, and
            `PerField` compares with the gold as it compares two samples.
    """
    if not gold:
        return None
    if isinstance(extractor, Choice):
        return answer in gold
    if isinstance(extractor, Form) and extractor.has_fields:
        extractor = extractor.unwrapped  # A gold object has no reasoning around it.
    if isinstance(vote, Mean | Median):
        reach = vote.within * (1 + 1e-9)
        extractor = as_extractor(extractor, equal=lambda one, other: abs(one - other) <= reach)
    elif isinstance(vote, PerField):
        comparer = as_extractor(extractor).comparer
        extractor = as_extractor(
            extractor, key=(vote.extending(comparer) if comparer else vote).key
        )
    synonyms = filter(None, (_SYNONYMS.get(str(each).lower()) for each in gold))
    for each in (*gold, *synonyms):
        if await same_answer(extractor, answer, each):
            return True
    return False


def scores_every_wording(extractor: object) -> bool:
    """Whether a group of answers is right only if every answer in it is.

    A bare 7 may represent a group that includes 7 km, and so does not match the gold 7 cm.
    """
    return isinstance(extractor, FinalAnswer | Math)


async def outcome(
    extractor: Callable[[str], Any], result: Result, gold: Sequence[Any], vote: object
) -> Outcome:
    """How a result is scored."""
    if result.abstained:
        return "abstained"
    if result.answer is None:
        return "unparseable"
    right = await is_right(extractor, result.answer, gold, vote)
    if right and result.winner and scores_every_wording(extractor):
        wordings = {t.answer for t in result.traces if t.voted and t.key == result.winner.key}
        for wording in wordings - {result.answer}:
            right = right and await is_right(extractor, wording, gold, vote)
    return "unlabelled" if right is None else "correct" if right else "wrong"
