"""Scripted chat models that act as judges."""

import json

import anyio

from asyncstop import Chunk
from asyncstop.sources import DescribedSource, SourceInfo


class Judge:
    """A chat model that answers `respond(case)`: text, chunks, or an error to raise."""

    def __init__(self, respond, seconds=0):
        self.respond, self.seconds = respond, seconds
        self.messages, self.settings = [], []
        self.open = 0

    @property
    def cases(self):
        return [json.loads(messages[-1]["content"]) for messages in self.messages]

    def __call__(self, messages, **settings):
        async def stream(request):
            self.messages.append(messages)
            self.settings.append(settings)
            self.open += 1
            try:
                await anyio.sleep(self.seconds)
                response = self.respond(json.loads(messages[-1]["content"]))
                if isinstance(response, Exception):
                    raise response
                if isinstance(response, str):
                    response = Chunk(response, tokens=2, prompt_tokens=100)
                yield response
            finally:
                self.open -= 1

        return DescribedSource(stream, SourceInfo(model="judge"))


def last_label(case):
    """Agrees with anything."""
    return list(case["options"])[-1]


def first_label(case):
    """Agrees with nothing."""
    return next(iter(case["options"]))


def by_topic(*topics):
    """Two texts agree if each has a word of the same topic."""

    def topic(text):
        return next((t for t in topics if any(word in text for word in t.split())), text)

    def respond(case):
        same = (k for k, text in case["options"].items() if topic(text) == topic(case["reply"]))
        return next(same, first_label(case))

    return respond
