"""`Meaning`: which sentences state a reply's answer, and which group the reply joins."""

import copy
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import pairwise
from typing import Self

import anyio.lowlevel

from asyncstop.answers._extractor import Ask, Group, Parser, Unreadable
from asyncstop.answers._meaning.local_judge import DEFAULT_MODEL, LocalJudge
from asyncstop.answers._meaning.model_judge import ModelJudge
from asyncstop.answers._meaning.statement import Question, Statement, conflict, plainly_same
from asyncstop.answers._meaning.terms import VERDICTS
from asyncstop.answers._reading.reasoning import strip_reasoning
from asyncstop.answers.replies import final_segment, is_refusal
from asyncstop.sources import DescribedSource, Ensemble, Model

_MAX_STATEMENT = 20_000
"""The longest answer that is compared, in characters."""

_MAX_CANDIDATES = 8
"""The most groups that a judge is asked about for one reply."""


class Meaning(Parser[str]):
    """Free text, where replies that give the same answer in other words count as the same.

    An answer is an entire reply, without any ``<think>`` block. A refusal gives ``None``. Replies
    with different numbers, dates or names, or with a negation in only one, are never grouped.
    Replies that differ only in how much of the question they repeat always are. The rest go to the
    judge, and stay apart if it fails or its verdict cannot be read.

    To resist prompt injection, a chat model sees each reply as a quoted JSON string, and chooses
    among labels that no reply can predict.

    Args:
        judge: A chat model, such as ``llm.chat``. Its requests are traces of the run, with the
            role ``"judge"``. It is asked at temperature 0; for other settings, pass a function such
            as ``lambda messages, **settings: llm.chat(messages, reasoning_effort="low")``.
            By default a small local model judges, which needs the ``meaning`` extra and reads
            English. It loads on first use and runs on its own thread. A string names another such
            model, on the Hugging Face Hub or in a folder.
        question: The question that was asked. Without it, more replies need the judge or stay
            apart.

    Raises:
        ImportError: The judge is local, and the extra is not installed.
    """

    instruction = (
        'End your reply with a line that starts with "Answer:" and answers in one sentence.'
    )

    def __init__(self, judge: Model | str | None = None, *, question: str | None = None) -> None:
        if not isinstance(question, str | None):
            raise TypeError(f"question must be the text of the question, not {question!r}")
        self.judge, self.question = judge, question
        self._judge: LocalJudge | ModelJudge
        if judge is None or isinstance(judge, str):
            self._judge = LocalJudge(judge or DEFAULT_MODEL)
        elif callable(judge) and not isinstance(judge, DescribedSource | Ensemble):
            self._judge = ModelJudge(judge)
        else:
            raise TypeError(f"judge must be a chat model such as llm.chat, not {judge!r}")

    def __repr__(self) -> str:
        return f"Meaning({self.judge!r}, question={self.question!r})"

    def _parse(self, text: str) -> str:
        if not (reply := strip_reasoning(text)):
            raise Unreadable("the reply is empty")
        if not (stated := _stated_part(text)):
            raise Unreadable("the reply declines to answer")
        if len(stated) > _MAX_STATEMENT:
            raise Unreadable(f"the answer is over {_MAX_STATEMENT:,} characters long")
        return reply

    def key(self, answer: str) -> str:
        """Return the sentences that state the answer. Replies with equal keys need no judge."""
        return _stated_part(answer) or answer

    def bind(self, ask: Ask) -> Self:
        """Return a copy for one run, which is billed for the judge's tokens."""
        bound = copy.copy(self)
        bound._judge = replace(self._judge, ask=ask, problems=[])
        return bound

    def remark(self) -> str:
        """Say how many of this run's comparisons gave no verdict, and why the first one failed."""
        if not (problems := self._judge.problems):
            return ""
        return f"{len(problems)} comparisons gave no verdict and count as different: {problems[0]}"

    async def assign(self, key: str, groups: Sequence[Group]) -> Group | None:
        """Return the group that a reply joins, or ``None`` if it gives a new answer."""
        read = partial(_statement, question=self.question or "")
        reply = read(key)
        candidates: list[tuple[Group, Statement]] = []
        for group in groups:
            await anyio.lowlevel.checkpoint()
            members = list(map(read, group.members))
            # Check every member: "Bush" may join "Jeb Bush", and "George Bush" then may not.
            if any(conflict(reply, member) for member in members):
                continue
            if any(plainly_same(reply, member) for member in members):
                return group
            # Judge against the most detailed member: both a dog and a cat are "an animal".
            candidates.append((group, max(members, key=lambda member: len(member.main.answer))))
        candidates.sort(key=lambda pair: (-pair[0].votes, -reply.overlap(pair[1])))
        shown = [statement for _, statement in candidates[:_MAX_CANDIDATES]]
        index = await self._judge.choose(reply, shown) if shown else None
        return None if index is None else candidates[index][0]

    async def equal(self, first: str, candidate: str) -> bool:
        """Say whether two keys give the same answer, as when one is scored against a gold."""
        return await self.assign(candidate, [Group([first], votes=1)]) is not None


@lru_cache(maxsize=512)
def _statement(text: str, question: str) -> Statement:
    return Statement(text, _question(question))


_question = lru_cache(maxsize=128)(Question)


# A full stop after an initial or a common abbreviation does not end a sentence.
_SENTENCE_END = re.compile(
    r"""(?: (?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|Mt|Jr|Sr|No|vs))(?<!\bMrs)(?<!\.[a-z])\.
          | (?<=\bNo)\.(?!\ \d) | [!?] ) ["\u201d)*]{0,4} (?=\ [^a-z])
      | [\u3002\uff01\uff1f\n]""",
    re.VERBOSE,
)
_LIST_MARK = re.compile(r"(?m)^(?:\d{1,2}[.)]|[-*\u2022]) (?=\S)")
_CUE = re.compile(r"(?i)(?:answer|\\boxed)(?: is)?\W{0,12}")
_FIRST_WORD = re.compile(r"\W{0,4}(\w{1,10})\**[,.!]")
_TURN = re.compile(r"(?i)\b(?:however|but|nevertheless|that (?:being )?said)\b,? ?")
_COURTESY = re.compile(
    r"""\W{0,4}(?: (?:sure|certainly|of\ course|(?:great|good)\ question)\W*$
      | please\ (?:check|consult|provide|refer|let|verify|clarify)
      | (?:could|can)\ you\ (?:please|provide|clarify) | let\ me\ know | feel\ free
      | (?:i\ )?hope\ th(?:is|at)\ helps )""",
    re.IGNORECASE | re.VERBOSE,
)
_SUGGESTION = re.compile(
    r"""i(?:\ would|'d)?\ (?:recommend|suggest|can\ (?!tell)) | it(?:'s|\ is)\ best | if\ you
      | you\ \w+\ (?:\w+\ )?(?:check|look|consult|try|find|search|visit|ask|contact|refer|want)""",
    re.IGNORECASE | re.VERBOSE,
)
_SOURCE = r"(?:according\ to|based\ on|(?:as\ )?per)\ (?:the|this|your)(?:\ [a-z]++){1,3}"
_ATTRIBUTION = re.compile(
    rf"""^(?i:{_SOURCE}),\ (?=\w) | ,\ {_SOURCE}(?=\.?$)
      | ^The\ (?:context|passage|text|document|policy|article)\ (?:says|states)\ that\ """,
    re.VERBOSE,
)
_CORRECTION = re.compile(
    r"(?i)\W{0,4}(?:(?:but|no|oh|hmm)\W{1,4})?"
    r"(?:actually|wait(?=[,.!:])|correction|on second thoughts?|scratch that|i mean)\b\W*"
)
_OPENING = 300  # A refusal shows within this many characters of a sentence.
_LONGEST_DISCLAIMER = 10  # sentences


def _stated_part(reply: str) -> str | None:
    """Return the sentences that give a reply's answer, one a line, or ``None`` if it declines.

    They run from the marked answer, if there is one, to the end of the reply, since later text may
    retract the answer. After a correction such as "Actually, ...", only the correction counts.
    """
    # Half of a surrogate pair would be refused by any tokenizer or server.
    text = strip_reasoning(reply).encode(errors="replace").decode()
    sentences = [s for s in _sentences(_from_the_mark(text)) if not _COURTESY.match(s)]
    sentences = [_ATTRIBUTION.sub("", sentence) for sentence in sentences]
    for index in reversed(range(1, len(sentences))):
        if correction := _CORRECTION.match(sentences[index]):
            sentences = _sentences(sentences[index][correction.end() :]) + sentences[index + 1 :]
            break
    if sentences and is_refusal(sentences[0][:_OPENING]):
        sentences = _after_disclaimer(sentences)
    return "\n".join([s for s in sentences if not s.endswith("?")] or sentences) or None


def _from_the_mark(text: str) -> str:
    if not (marked := final_segment(text)):
        return text
    # The words after the mark may repeat the answer, so look beside a cue first.
    starts = (
        text.find(marked, cue.start(), cue.end() + len(marked)) for cue in _CUE.finditer(text)
    )
    start = max(starts, default=-1)
    answer = text[start if start >= 0 else max(text.rfind(marked), 0) :]
    opening = _FIRST_WORD.match(text)
    if opening and opening[1].lower() in VERDICTS and not answer.startswith(opening[1]):
        return f"{opening[1]}.\n{answer}"  # "No, the answer is in part 3" still says no.
    return answer


def _after_disclaimer(sentences: list[str]) -> list[str]:
    """The answer in "I have no live data, but in 2021 it was ...", if there is one."""
    for index, sentence in enumerate(sentences[:_LONGEST_DISCLAIMER]):
        rest = "".join(_TURN.split(sentence, maxsplit=1)[1:])
        declines = is_refusal(rest[:_OPENING]) or _SUGGESTION.match(rest) or _COURTESY.match(rest)
        if any(map(str.isalnum, rest)) and not declines:
            return [rest, *sentences[index + 1 :]]
    return []


def _sentences(text: str) -> list[str]:
    text = _LIST_MARK.sub("", "\n".join(" ".join(line.split()) for line in text.splitlines()))
    ends = [0, *(end.end() for end in _SENTENCE_END.finditer(text)), len(text)]
    sentences = (text[start:end].strip() for start, end in pairwise(ends))
    return [sentence for sentence in sentences if any(map(str.isalnum, sentence))]
