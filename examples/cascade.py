"""Vote on a cheap model, and pay for a strong one only when the cheap one is unsure.

python examples/cascade.py http://localhost:8000/v1 CHEAP_MODEL STRONG_MODEL
"""

import asyncio
import sys

from asyncstop import Cascade, Controller, Ensemble
from asyncstop.backends import OpenAICompatible

QUESTION = "How many positive divisors does 360 have? End with 'Answer: N'."


async def main(base_url, cheap_model, strong_model):
    async with (
        OpenAICompatible(base_url, model=cheap_model) as cheap_llm,
        OpenAICompatible(base_url, model=strong_model) as strong_llm,
    ):
        cheap = cheap_llm.chat(QUESTION)
        strong = strong_llm.chat(QUESTION)

        cascade = Cascade(Controller(cheap, max_traces=8, abstain=True), Controller(strong))
        result = await cascade.run()
        print(f"cascade: {result.answer!r}", result.usage)

        # Or let both models take turns in a single vote.
        result = await Controller(Ensemble(cheap, strong)).run()
        print(f"ensemble: {result.answer!r}", result.usage)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
