"""What the frameworks' tests share."""

from dataclasses import dataclass, field

from asyncstop.sources import trace_seed
from asyncstop.testing import Reply

SEED = 7


@dataclass
class Outcome:
    """What a user sees of an agent's run."""

    output: object
    usage: tuple[int, int]
    history: str
    streamed: str = ""


@dataclass
class Tools:
    """A tool that notes each time it runs."""

    ran: list[str] = field(default_factory=list)

    def make(self):
        async def weather(city: str) -> str:
            """Give the weather in a city."""
            self.ran.append(city)
            return "sunny"

        return weather

    def make_search(self):
        async def search(query: str) -> str:
            """Search the web."""
            self.ran.append(query)
            return "sunny"

        return search


def call(city, prose=""):
    return Reply(prose, tool_calls=[("weather", {"city": city})])


def by_index(*script, after_tool="It is sunny."):
    """Replies to a vote with `SEED` by trace index, the last repeated, until a tool has run."""

    def reply(received):
        if any(m.get("role") == "tool" or "output" in m for m in received.messages):
            return after_tool
        index = received.body["seed"] - trace_seed(SEED, 0) if "seed" in received.body else None
        return script[min(received.index if index is None else index, len(script) - 1)]

    return reply
