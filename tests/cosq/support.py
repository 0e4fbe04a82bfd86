"""A scripted model that plays CoSQ's stages on a virtual clock."""

import asyncio

import anyio

from asyncstop import Chunk
from asyncstop.cosq import prompts
from asyncstop.testing import run_virtual

FOREVER = float("inf")
TRUNCATE = Chunk(finish_reason="length")


def stage_of(prompt):
    if prompt.endswith((prompts.LIST, prompts.TAGGED_LIST)):
        return "needs"
    if prompt.endswith(prompts.CHECK):
        return "check"
    return "probe" if "\nConfidence: <" in prompt else "answer"


def said(score, claim="It is so.", role=None):
    """A probe's reply."""
    return (f"Role: {role}\n" if role else "") + f"Claim: {claim}\nConfidence: {score}"


class Player:
    """A model whose replies are scripts: text, seconds to wait, or an error to raise, in turn.

    Args:
        probes: The script of each need's probe.
        needs: The list's script; by default a bullet for each of `probes`.
        answer: The final answer's script, or a function from the trace's index to one.
    """

    def __init__(self, probes, *, needs=None, answer="Answer: 42", check="CONSISTENT"):
        self.probes = probes
        listed = "\n".join(f"- {need}" for need in probes) if needs is None else needs
        self.scripts = {"needs": listed, "answer": answer, "check": check}
        self.prompts = {"needs": [], "probe": [], "answer": [], "check": []}
        self.calls = []
        self.started = {}
        self.open = self.most_open = 0

    def __call__(self, messages, **settings):
        prompt = messages[-1]["content"]
        name = stage = stage_of(prompt)
        if stage == "probe":
            (name,) = (need for need in self.probes if prompts.point(need) in prompt)
        planned = self.probes[name] if stage == "probe" else self.scripts[stage]

        async def source(request):
            script = planned(request.index) if callable(planned) else planned
            self.prompts[stage].append(prompt)
            self.calls.append((stage, messages, settings))
            self.started[name] = anyio.current_time()
            self.open += 1
            self.most_open = max(self.most_open, self.open)
            try:
                for step in script if isinstance(script, list) else [script]:
                    if isinstance(step, Exception):
                        raise step
                    if isinstance(step, int | float):
                        await anyio.sleep(step)
                    else:
                        yield step
            finally:
                self.open -= 1

        return source


def scoring(*scores, role=None, **scripts):
    """A player whose needs get `scores` at once."""
    probes = {f"need {i}": said(score, f"claim {i}", role) for i, score in enumerate(scores)}
    return Player(probes, **scripts)


def timed(form, player, **arguments):
    """The result of one run, and how many virtual seconds it took."""

    async def main():
        async with asyncio.timeout(1000):
            result = await form(player, "What is it?", **arguments).run()
        assert player.open == 0
        return result, anyio.current_time()

    return run_virtual(main())


def play(form, player, **arguments):
    """The result of one run."""
    return timed(form, player, **arguments)[0]
