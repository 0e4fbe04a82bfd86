"""Extractors: callables that map a reply's text to an answer, or to ``None``.

An extractor may also have an ``instruction`` (the sentence for the prompt that makes replies
readable), a ``key`` (from an answer to what is counted) and an ``equal`` (whether a candidate joins
the group of a first member). Any of those callables may be ``async``. With a ``key``, a vote
waits for any earlier trace that could word the winner differently, unless ``has_one_form(answer)``.
"""

from asyncstop.answers._choice import Choice
from asyncstop.answers._final import FinalAnswer, Number, Text
from asyncstop.answers._group import Group
from asyncstop.answers._json import JSON
from asyncstop.answers._math import Math
from asyncstop.answers._regex import Regex
from asyncstop.answers._same import same_answer
from asyncstop.answers._segment import final_segment, strip_reasoning

__all__ = [
    "JSON",
    "Choice",
    "FinalAnswer",
    "Group",
    "Math",
    "Number",
    "Regex",
    "Text",
    "final_segment",
    "same_answer",
    "strip_reasoning",
]
