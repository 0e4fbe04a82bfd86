"""An agent on the OpenAI Agents SDK that refunds only when its samples agree on the amount.

pip install ".[agents]"
python examples/openai_agents.py --base-url http://localhost:8000/v1 --model NAME

If the server needs a key, put it in API_KEY.
"""

import argparse
import asyncio
import os

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

from asyncstop.integrations.agents import VotingModel
from asyncstop.turns import Abstained

REQUEST = "I bought 3 mugs at 8 euros each, with 25% off. Two came broken. Please refund those."


@function_tool
def refund(euros: float) -> str:
    """Pay an amount back to the customer."""
    print(f"tool: refund({euros})")
    return "paid"


async def main(base_url: str, model: str) -> None:
    set_tracing_disabled(True)
    async with AsyncOpenAI(base_url=base_url, api_key=os.getenv("API_KEY", "-")) as client:
        voting = VotingModel(
            OpenAIChatCompletionsModel(model, client),
            max_traces=12,
            abstain=True,
            on_result=lambda result: print(f"vote: {result.tally}"),
        )
        try:
            result = await Runner.run(Agent(name="shop", model=voting, tools=[refund]), REQUEST)
        except Abstained as error:
            print(f"Over to a person: {error}")
        else:
            print(f"reply: {result.final_output!r}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--base-url", required=True)
    parser.add_argument("--model", required=True)
    asyncio.run(main(**vars(parser.parse_args())))
