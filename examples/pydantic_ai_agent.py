"""A pydantic-ai agent that votes on its tool call and on its answer.

pip install ".[pydantic-ai]"
python examples/pydantic_ai_agent.py --base-url http://localhost:8000/v1 --model NAME

If the server needs a key, put it in API_KEY.
"""

import argparse
import asyncio
import os

from openai import AsyncOpenAI
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from asyncstop.answers import FinalAnswer
from asyncstop.integrations.pydantic_ai import VotingModel


def stock(item: str) -> int:
    """Count the units of an item in the warehouse."""
    print(f"tool: stock({item!r})")
    return 84


async def main(base_url: str, name: str) -> None:
    async with AsyncOpenAI(base_url=base_url, api_key=os.getenv("API_KEY", "-")) as client:
        model = OpenAIChatModel(name, provider=OpenAIProvider(openai_client=client))
        agent = Agent(
            VotingModel(model, max_traces=12),  # The one line that makes it vote.
            instructions=FinalAnswer.instruction,
            tools=[stock],
        )
        result = await agent.run("We sell 12 kettles a day. For how many days will our stock last?")
    print(f"reply: {result.output!r}")
    print(f"vote: {result.response.metadata['asyncstop']}")
    print(f"output tokens of all traces: {result.usage.output_tokens}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--base-url", required=True)
    parser.add_argument("--model", required=True)
    arguments = parser.parse_args()
    asyncio.run(main(arguments.base_url, arguments.model))
