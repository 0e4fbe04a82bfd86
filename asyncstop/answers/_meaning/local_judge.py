"""A judge that needs no server: a small model of natural language inference (NLI).

Such a model is good at seeing a contradiction, and poor at seeing that two answers are the same:
any detail that only one has makes them "neutral". So it is asked in both directions. Neither reply
may contradict the other, and one must clearly imply the other or contain its answer's words.

One thread loads and runs the models for the whole process. So a model loads once, many runs do not
compete for the cores, and a comparison that is cancelled before its turn never starts.
"""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import anyio
from anyio.lowlevel import RunVar

from asyncstop.answers._extractor import Ask
from asyncstop.answers._languages import guess_language
from asyncstop.answers._meaning.statement import Statement, adds_an_item
from asyncstop.errors import SetupError, TraceError

DEFAULT_MODEL = "cross-encoder/nli-deberta-v3-small"

# Probabilities above which the model's verdict counts.
_CONTRADICTS = 0.15
_RETRACTS = 0.5
_IMPLIES = 0.8
_MAX_CHARACTERS = 700  # Two such texts and a question fit the model's 512 tokens.
_MAX_TOKENS = 512
_LONGEST_PHRASE = 4
_NOT_LATIN = re.compile(r"[^\W\d\x00-\u024f]{3}")

_thread = ThreadPoolExecutor(1, thread_name_prefix="asyncstop-nli")
_turn: RunVar[anyio.CapacityLimiter] = RunVar("asyncstop.nli")


@dataclass(frozen=True)
class LocalJudge:
    """Compares with one candidate at a time, since each costs a pass of the model.

    Attributes:
        ask: Set if it is judging for a vote. A failure is then recorded instead of raised.
        problems: The failures in that vote.
    """

    model: str
    ask: Ask | None = None
    problems: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if find_spec("torch") is None or find_spec("transformers") is None:
            raise ImportError(
                "Meaning() with no chat model as its judge needs torch and transformers: "
                'pip install ".[meaning]" in a clone'
            )

    async def choose(self, reply: Statement, candidates: Sequence[Statement]) -> int | None:
        """Return the index of the first candidate that gives the same answer as `reply`."""
        for index, candidate in enumerate(candidates):
            try:
                if await self._same(reply, candidate):
                    return index
            except RuntimeError as error:  # what torch raises, as when it is out of memory
                if not self.ask:
                    raise TraceError(f"the local judge failed: {error}") from error
                self.problems.append(f"the local judge failed with {error}")
        return None

    async def _same(self, one: Statement, other: Statement) -> bool:
        shorter, longer = sorted((one, other), key=lambda s: (len(s.main.answer), s.text))
        if _repeats(shorter, longer) and not _repeats(longer, shorter):
            shorter, longer = longer, shorter
        same_words = bool(one.verdicts and other.verdicts) or _repeats(longer, shorter)
        if _would_mislead(shorter, longer) or not (same_words or _can_judge(shorter, longer)):
            return False
        question = one.question.text[-_MAX_CHARACTERS // 2 :]
        asked = question and question.rstrip("? ") + "? "
        texts = asked + _abridged(longer), asked + _abridged(shorter)
        # "Yes. It is very dangerous." contradicts its own yes to "Is it safe?".
        reasons = [_after_yes(each) for each in (one, other) if "yes" in each.verdicts and question]
        claims = [(reason, _as_claim(question)) for reason in reasons if reason]
        forward, backward, *checks = await infer(self.model, [texts, texts[::-1], *claims])
        if any(check.contradiction > _RETRACTS for check in checks):
            return False
        if max(forward.contradiction, backward.contradiction) > _CONTRADICTS:
            return False
        return same_words or max(forward.entailment, backward.entailment) > _IMPLIES


def _repeats(one: Statement, other: Statement) -> bool:
    """Whether `one` contains the words of `other`'s answer; for "Who?", only its names."""
    absent = other.main.beyond(one.whole)
    asked_for = other.question.asks_for
    if any(term.kind in asked_for for term in other.main.new):
        return not any(term.kind in asked_for for term in absent)
    return bool(other.main.answer) and not absent


def _would_mislead(shorter: Statement, longer: Statement) -> bool:
    """Whether this is a kind of pair that the model merges wrongly."""
    phrase = [term for term in longer.whole.terms if term.kind != "mark"]
    narrows = (  # "a sea lion" implies "a lion"
        len(phrase) <= _LONGEST_PHRASE
        and all(term.is_content or term.text in ("a", "an", "the") for term in phrase)
        and not shorter.main.beyond(longer.main)
        and not any(term.is_specific for term in shorter.main.answer[1:] + longer.main.answer[1:])
        and any(term.kind == "word" for term in longer.main.beyond(shorter.main))
    )
    return (
        narrows
        or shorter.lead.endswith("?") != longer.lead.endswith("?")
        or adds_an_item(longer.main, shorter.whole, of_words=True)  # "red or blue" beside "red"
        or adds_an_item(shorter.main, longer.whole, of_words=True)
    )


def _can_judge(shorter: Statement, longer: Statement) -> bool:
    """Whether the model can detect a paraphrase: it reads only English, and knows no names."""
    text = f"{shorter.question.text} {shorter.lead} {longer.lead}"
    if _NOT_LATIN.search(shorter.lead) or guess_language(text) not in (None, "en"):
        return False
    return not (_has_a_name(shorter) or _has_a_name(longer)) or shorter.overlap(longer) > 0


def _has_a_name(statement: Statement) -> bool:
    """Whether its answer has a name. The capital that opens a full sentence does not count."""
    terms = statement.main.terms
    candidates = terms[1:] if len(terms) >= _LONGEST_PHRASE else terms
    return any(term.kind == "name" and term in candidates for term in statement.main.new)


def _as_claim(question: str) -> str:
    """Return what a yes would mean: "it is safe", for "Is it safe?"."""
    parts = re.fullmatch(r"(\w+) ((?:the |an? |my |our |this )?\S+) ([^?]*)\??", question.strip())
    return f"{parts[2]} {parts[1].lower()} {parts[3]}." if parts else question


def _after_yes(statement: Statement) -> str:
    return re.sub(r"^\W*\w+\W*", "", _abridged(statement))


def _abridged(statement: Statement) -> str:
    """All of a statement or, if that is too long, its start and its end."""
    text, half = " ".join(statement.sentences), _MAX_CHARACTERS // 2
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


class Inference(NamedTuple):
    """The probabilities that a premise implies a hypothesis, and that it contradicts it."""

    entailment: float
    contradiction: float


async def infer(model: str, pairs: Sequence[tuple[str, str]]) -> list[Inference]:
    """Return `model`'s probabilities for each pair of premise and hypothesis.

    Raises:
        SetupError: The model cannot be loaded.
    """
    if (turn := _turn.get(None)) is None:
        _turn.set(turn := anyio.CapacityLimiter(1))
    async with turn:
        job = _thread.submit(lambda: _load(model).infer(pairs))
        try:
            return await anyio.to_thread.run_sync(job.result, abandon_on_cancel=True)
        finally:
            job.cancel()


class _Classifier:
    def __init__(self, name: str) -> None:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        # Left unset, trust_remote_code asks on the terminal.
        self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self._model = AutoModelForSequenceClassification.from_pretrained(
            name, trust_remote_code=False
        )
        labels = {label.lower(): index for index, label in self._model.config.id2label.items()}
        if not labels.keys() >= set(Inference._fields):
            raise ValueError(f"its labels are {list(labels)}, not entailment and contradiction")
        self._columns = [labels[label] for label in Inference._fields]

    def infer(self, pairs: Sequence[tuple[str, str]]) -> list[Inference]:
        import torch

        inputs = self._tokenizer(
            list(pairs),
            padding=True,
            truncation=True,
            max_length=_MAX_TOKENS,
            split_special_tokens=True,  # A reply's "[SEP]" is text.
            return_tensors="pt",
        )
        with torch.inference_mode():
            chances = self._model(**inputs).logits.softmax(-1)[:, self._columns]
        return [Inference(*row) for row in chances.tolist()]


@cache
def _load(name: str) -> _Classifier:
    try:
        return _Classifier(name)
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot load {name!r} as a local judge: {error}") from error
