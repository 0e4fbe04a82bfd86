"""``asyncstop ask``."""

import asyncio
import json
import sys
from typing import Any

import click
import msgspec
from click.core import ParameterSource
from rich.console import Console

from asyncstop.cli import _options
from asyncstop.cli._text import MOCK_WARNING
from asyncstop.cli._view import show_lines, show_live
from asyncstop.records import as_data
from asyncstop.results import Result
from asyncstop.strategies import VOTES, Endpoint, Strategy, resolved

_NO_ANSWER = 3
"""The exit status when a run ends with no answer. Click uses 1 and 2 for errors."""

_WORKED_EXAMPLES = {
    "A ferry has 4 decks with 25 seats on each. 37 seats are taken. How many are free?": (
        "The ferry has 4 * 25 = 100 seats. With 37 taken, 100 - 37 = 63 are free.\nAnswer: 63"
    ),
    "Which is further north, Rome or Oslo?": (
        "Oslo is in Norway, in northern Europe. Rome is in Italy, in southern Europe.\nAnswer: Oslo"
    ),
}


@click.command()
@click.argument("question")
@click.option("--option", "options", multiple=True, help="One choice; repeat for each.")
@_options.endpoint_options
@_options.policy_file
@_options.strategy_options
@_options.calibration_option
@click.option("--seed", type=int, help="Makes the traces' seeds repeatable.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
def ask(calibration: str | None, endpoint: Endpoint, strategy: Strategy, **arguments: Any) -> None:
    """Answer QUESTION, and watch the traces as they run.

    The exit status is 0 with an answer, 3 with none or an abstention, and 1 on an error.
    """
    typed = click.get_current_context().get_parameter_source("extract")
    if strategy.output and typed is ParameterSource.COMMANDLINE:
        raise ValueError("--output says how replies are read, so --extract does not apply")
    if calibration is not None:
        strategy = _options.calibrated(calibration, endpoint, strategy)
    elif not (endpoint.mock or endpoint.model):
        strategy = _for_the_default_model(strategy, arguments["options"])
    if asyncio.run(_ask(endpoint=endpoint, strategy=strategy, **arguments)).answer is None:
        sys.exit(_NO_ANSWER)


def _for_the_default_model(strategy: Strategy, options: tuple[str, ...]) -> Strategy:
    """A model this small rambles without a limit, and needs to be shown the answer's format."""
    preamble: list[dict[str, Any]] = []
    plain = not (options or strategy.extract or strategy.instruction or strategy.output)
    if plain and strategy.strategy in (*VOTES, "cot"):
        for question, reply in _WORKED_EXAMPLES.items():
            preamble += [*strategy.messages(question), {"role": "assistant", "content": reply}]
    sampling = {"max_tokens": 256} | strategy.sampling
    return msgspec.structs.replace(strategy, preamble=tuple(preamble), sampling=sampling)


def _budget(strategy: Strategy) -> int | None:
    """The most traces that the run may start, if it is nothing but a vote."""
    return resolved(strategy).arguments()["max_traces"] if strategy.strategy in VOTES else None


async def _ask(
    question: str,
    options: tuple[str, ...],
    endpoint: Endpoint,
    strategy: Strategy,
    seed: int | None,
    as_json: bool,
) -> Result:
    if not question.strip():
        raise ValueError("the question is empty")
    if options and strategy.extract:
        raise ValueError("with --option the answer is a letter, so --extract does not apply")
    backend = endpoint.open()
    strategy.prepare(backend.chat, question, options)  # Refuse bad flags before a model loads.
    if endpoint.mock:
        click.echo(MOCK_WARNING, err=True)
    elif endpoint.base_url is None:
        click.echo(f"Loading {backend.model} ...", err=True)
    async with backend, strategy.prepare(backend.chat, question, options, seed=seed) as run:
        console = Console(highlight=False)
        if as_json:
            click.echo(json.dumps(as_data(await run.result())))
        elif console.is_terminal:
            await show_live(run, console, _budget(strategy))
        else:
            await show_lines(run, _budget(strategy))
        return await run.result()
