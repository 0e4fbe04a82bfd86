"""A threshold for one-request labels, from a study to an application."""

import json

from asyncstop import experiments
from asyncstop.backends import OpenAICompatible
from asyncstop.strategies import Endpoint, Strategy
from asyncstop.testing import LoopbackServer
from tests.typed.scored_server import greedy


def reply(request):
    """Sure of billing for an even ticket, and only leaning towards it for an odd one."""
    number = int(request.messages[-1]["content"].split()[1])
    share = 0.7 if number % 2 else 0.95
    return greedy({"": {"billing": share, "account": 0.99 - share}})


async def test_a_calibrated_threshold_withholds_the_unsure_labels(tmp_path):
    rows = [
        {"question": f"Ticket {n} here", "answer": "account" if n % 2 else "billing"}
        for n in range(80)
    ]
    (data := tmp_path / "tickets.jsonl").write_text("\n".join(map(json.dumps, rows)))
    async with LoopbackServer(reply) as server, OpenAICompatible(server.url, model="m") as llm:
        strategy = Strategy(output="billing,account", abstain="agreement")
        endpoint = Endpoint(base_url=server.url, model="m")
        config = experiments.Config(endpoint=endpoint, conditions={"vote": strategy})
        await experiments.run(data, tmp_path / "run", config)
        assert len(server.requests) == len(rows)
        abstain = experiments.calibrate(tmp_path / "run", alpha=0.1).abstain()
        results = [
            await llm.vote(f"Ticket {n} here", ["billing", "account"], abstain=abstain).run()
            for n in (0, 1)
        ]
    assert [result.answer for result in results] == ["billing", None]
