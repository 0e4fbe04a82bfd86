"""``asyncstop probe``: what a server really gives."""

import asyncio
import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import click

from asyncstop import backends
from asyncstop.cli._text import show


@click.command()
@click.option("--base-url", metavar="URL", required=True, help="An OpenAI-compatible server.")
@click.option("--model", metavar="NAME", required=True, help="The server's model.")
@click.option("--api-key-env", metavar="VARIABLE", help="The variable that holds its key.")
@click.option("--temperature", type=float, help="Default: the server's own.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def probe(temperature: float | None, as_json: bool, **server: Any) -> None:
    """Find out in seconds what a server supports. It costs a few hundred tokens."""
    llm = backends.OpenAICompatible(**server, retries=1, first_token_timeout=60, idle_timeout=30)
    report = asyncio.run(backends.probe(llm, temperature=temperature))
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(report)))
    else:
        show(*(f"{name:<18}{finding}" for name, finding in _findings(report)))


def _findings(report: backends.ProbeReport) -> Iterator[tuple[str, str]]:
    streaming = {
        True: "yes",
        False: "no: replies are not streamed, so stopping a trace saves nothing",
        None: "unknown: the replies were too short or too quick to tell",
    }
    reasoning = {
        True: "yes",
        False: "no: DeepConf cannot judge this model's traces",
        None: "no separate reasoning was seen" if report.k else "no",
    }
    closing = {
        True: "yes, by the server's own metrics",
        False: "no: the server goes on generating for a closed stream",
        None: "unknown: the server has no metrics, or is busy with other work",
    }
    logprobs = f"top {report.k}" if report.k else "none: voting works, but DeepConf does not"
    if 0 < report.k < 20:
        logprobs += f": use DeepConf(k={report.k})"
    distinct = f"{report.distinct} of {report.samples}"
    if report.distinct == 1 < report.samples:
        distinct += ": copies are not agreement, so raise the temperature or turn off any cache"
    parallel = f"{report.parallel} of {report.samples} at once" if report.parallel else "unknown"
    if report.parallel and report.parallel < report.samples:
        parallel += ": the rest wait, so speculative requests only slow a vote"
    yield "Streaming", streaming[report.streams]
    yield "Logprobs", logprobs
    yield "Scored reasoning", reasoning[report.scores_reasoning]
    yield "Distinct samples", distinct
    yield "Parallel streams", parallel
    yield "Closing stops it", closing[report.close_stops]
    for note in report.notes:
        yield "Note", note
