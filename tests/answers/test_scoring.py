"""How a data set run scores the answers that the default extractor reads."""

import pytest

from asyncstop.experiments import Config, Question, read_records, run
from asyncstop.strategies import Endpoint, Strategy
from asyncstop.testing import LoopbackServer


@pytest.mark.parametrize(
    ("replies", "outcome"),
    [
        (["7", "7 centimetres", "7"], "correct"),
        (["7", "7 km", "7"], "wrong"),
        (["7 km", "7", "7"], "wrong"),
        ([r"\boxed{7} km"] * 3, "wrong"),
    ],
)
async def test_another_unit_is_wrong_even_behind_a_bare_number(tmp_path, replies, outcome):
    """The whole winning tally has to fit the gold, and not only the wording that stands for it."""
    async with LoopbackServer(lambda request: f"Answer: {replies[request.index]}") as server:
        config = Config(
            endpoint=Endpoint(base_url=server.url, model="m"),
            conditions={"vote": Strategy(max_traces=3, stop="none")},
        )
        await run([Question("a", "How long?", gold=("7 cm",))], tmp_path, config)
    assert [record.outcome for record in read_records(tmp_path)] == [outcome]
