"""Route a file of support tickets, one to a line, and send the unsure ones to a person.

python examples/tickets.py http://localhost:8000/v1 MODEL tickets.txt
"""

import asyncio
import sys
from dataclasses import dataclass
from typing import Literal

from asyncstop import Batch, Controller
from asyncstop.answers import JSON
from asyncstop.backends import Limits, OpenAICompatible

GUIDE = """\
Route each support ticket to one team, and reply in JSON.
billing: charges, refunds, invoices and payment cards.
delivery: parcels that are late, lost or damaged.
account: signing in, passwords and personal details.
"""
EXAMPLES = {
    "There is a payment on my card that I do not recognise.": "billing",
    "My package never came.": "delivery",
    "I forgot my username.": "account",
}


@dataclass
class Route:
    team: Literal["billing", "delivery", "account"]


def vote_on(llm, ticket):
    messages = [{"role": "system", "content": GUIDE}]
    for example, team in EXAMPLES.items():
        messages.append({"role": "user", "content": example})
        messages.append({"role": "assistant", "content": f'{{"team": "{team}"}}'})
    messages.append({"role": "user", "content": ticket})
    source = llm.chat(messages, response_format=Route, max_tokens=30)
    return Controller(source, extract=JSON(Route), abstain=True)


async def route_all(base_url, model, tickets, max_spend=5.00):
    # Prices are for a million prompt tokens and a million output tokens.
    limits = Limits(requests_per_minute=3000, max_spend=max_spend, prices=(0.15, 0.60))
    async with OpenAICompatible(base_url, model=model, limits=limits) as llm:
        results = await Batch((vote_on(llm, ticket) for ticket in tickets), progress=True).run()
    for ticket, result in zip(tickets, results, strict=True):
        if isinstance(result, Exception):
            print(f"person    {ticket!r}: {type(result).__name__}")
        elif result.abstained:
            print(f"person    {ticket!r}: {result.detail}")
        else:
            print(f"{result.answer.team:10}{ticket!r}")
    print(f"spent {limits.spent:.6f}")


if __name__ == "__main__":
    base_url, model, path = sys.argv[1:]
    with open(path, encoding="utf-8-sig") as lines:
        tickets = [line.strip() for line in lines if line.strip()]
    asyncio.run(route_all(base_url, model, tickets))
