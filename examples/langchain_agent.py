"""A LangChain agent that votes on which queue a ticket goes to, and files it once.

pip install ".[langchain]"
python examples/langchain_agent.py --base-url http://localhost:8000/v1 --model NAME

If the server needs a key, put it in API_KEY.
"""

import argparse
import asyncio
import os
from typing import Literal

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langsmith import tracing_context

from asyncstop.integrations.langchain import VotingModel

TICKET = "File this ticket: I was charged twice this month, and the invoice page will not load."


def file_ticket(queue: Literal["billing", "bugs", "sales"], note: str) -> str:
    """File the ticket in a queue, with a note for whoever picks it up."""
    print(f"tool: file_ticket({queue!r})")
    return "filed"


async def main(base_url: str, name: str) -> None:
    key = os.getenv("API_KEY", "-")
    model = ChatOpenAI(model=name, base_url=base_url, api_key=key)
    # The queue has to agree. The note is free text, so the most typical one is used.
    agent = create_agent(VotingModel(model, max_traces=12), [file_ticket])
    async with model.root_async_client:
        with tracing_context(enabled=False):
            state = await agent.ainvoke({"messages": [("user", TICKET)]})
    for message in state["messages"]:
        if message.type == "ai":
            print(f"vote: {message.response_metadata['asyncstop']}")
    print(f"reply: {str(state['messages'][-1].text)!r}")


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    options.add_argument("--base-url", required=True)
    options.add_argument("--model", required=True)
    given = options.parse_args()
    asyncio.run(main(given.base_url, given.model))
