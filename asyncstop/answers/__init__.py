"""Extractors: callables that map a reply's text to an answer, or to ``None``.

An extractor may also have an ``instruction`` (the sentence for the prompt that makes replies
readable), a ``key`` (from an answer to what is counted), an ``equal`` or an ``assign`` (which tally
a new key joins), a ``family`` (which keys need comparing at all) and a ``why_unread``.
"""

from asyncstop.answers._choice import Choice
from asyncstop.answers._final import FinalAnswer, Text
from asyncstop.answers._group import Group
from asyncstop.answers._json import JSON
from asyncstop.answers._math import Math
from asyncstop.answers._meaning import Meaning
from asyncstop.answers._number import Number
from asyncstop.answers._reasoning import strip_reasoning
from asyncstop.answers._regex import Regex
from asyncstop.answers._reply import final_segment
from asyncstop.answers._same import same_answer

__all__ = [
    "JSON",
    "Choice",
    "FinalAnswer",
    "Group",
    "Math",
    "Meaning",
    "Number",
    "Regex",
    "Text",
    "final_segment",
    "same_answer",
    "strip_reasoning",
]
