"""Answer from a document in the model's own words, or admit that its replies disagree.

python examples/free_text.py http://localhost:8000/v1 MODEL [--local]

The model judges which of its replies agree. With --local, a small model on this machine does.
"""

import asyncio
import sys

from asyncstop import Controller, Meaning
from asyncstop.backends import OpenAICompatible

POLICY = """\
Unused items may be returned within 30 days of delivery. We pay for return postage when an item is
faulty; otherwise the customer does. Refunds reach the original card in about 5 working days."""
QUESTIONS = [
    "How long do I have to return an item?",
    "Who pays the postage if I simply changed my mind?",
    "Which courier collects the parcel?",
]


async def main(base_url, model, *flags):
    async with OpenAICompatible(base_url, model=model) as llm:
        judge = None if "--local" in flags else llm.chat
        for question in QUESTIONS:
            prompt = f"{POLICY}\n\nAnswer from the text above, in one sentence. {question}"
            result = await Controller(
                llm.chat(prompt, max_tokens=60),
                extract=Meaning(judge, question=question),
                max_traces=8,
                abstain=True,
            ).run()
            print(question)
            print(f"  {result.answer or 'No answer that the replies agree on.'}")
            print(f"  agreement {result.agreement:.0%}, {result.tokens} output tokens")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
