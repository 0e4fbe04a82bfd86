"""Extractors, which read the answer from a reply and say which answers count as the same."""

from asyncstop._exports import publish
from asyncstop.answers._extractor import Extractor, Group, as_extractor, same_answer
from asyncstop.answers._json import JSON
from asyncstop.answers._label import Choice, Label
from asyncstop.answers._math import Math
from asyncstop.answers._meaning.extractor import Meaning
from asyncstop.answers._number import Number
from asyncstop.answers._reading.reasoning import strip_reasoning
from asyncstop.answers._text import FinalAnswer, Regex, Text
from asyncstop.answers.replies import final_segment

__all__ = [
    "JSON",
    "Choice",
    "Extractor",
    "FinalAnswer",
    "Group",
    "Label",
    "Math",
    "Meaning",
    "Number",
    "Regex",
    "Text",
    "as_extractor",
    "final_segment",
    "same_answer",
    "strip_reasoning",
]
publish(__name__)
