"""``asyncstop serve``."""

import asyncio
import gc
import inspect
import logging
import signal
import sys
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, suppress
from typing import Any

import click
import msgspec

from asyncstop.cli._options import Command, endpoint_options, policy_file, rules_options
from asyncstop.cli._text import MOCK_WARNING
from asyncstop.gateway import Gateway, ServedModel
from asyncstop.gateway.config import Configured, configure, load_config
from asyncstop.strategies import Endpoint, Rules

_OPEN_FILES = 65_536
_OF_THE_GATEWAY = ("host", "port", "max_body", "max_memory", "heartbeat", "drain")


def _option(name: str, kind: type, meaning: str) -> Callable[[Command], Command]:
    """A flag for an argument of `Gateway` or `ServedModel`, which keeps the default."""
    owner = Gateway if name in _OF_THE_GATEWAY else ServedModel
    default = inspect.signature(owner).parameters[name].default
    meaning += "" if default is None else f" Default: {default}."
    return click.option(f"--{name.replace('_', '-')}", type=kind, help=meaning)


def _prices(
    context: click.Context, option: click.Parameter, text: str | None
) -> list[float] | None:
    try:
        return None if text is None else [float(price) for price in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"write the numbers like 0.15,0.6, not {text!r}") from None


@click.command()
@click.option("--port", default=8100, show_default=True, help="The port; 0 picks a free one.")
@_option("host", str, "Any address but loopback needs a key.")
@click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False),
    help="A TOML file of several models, in place of the flags from here to --prices.",
)
@endpoint_options
@policy_file
@rules_options
@click.option(
    "--extract",
    metavar="NAME[:ARGS]",
    help="How answers are read: final, number, math, text or json.",
)
@click.option("--bare", is_flag=True, help="Also vote on short replies that mark no answer.")
@click.option(
    "--ignore",
    metavar="FIELD",
    multiple=True,
    help="A tool's argument or a JSON field that need not agree, such as search.query.",
)
@click.option(
    "--exact", metavar="FIELD", multiple=True, help="A field to vote on even if it seldom repeats."
)
@click.option("--unordered", metavar="FIELD", multiple=True, help="A list whose order is ignored.")
@_option("temperature", float, "Vote at this temperature when a request asks for 0.")
@_option("max_tokens", int, "The most output tokens in a trace, whatever a request asks for.")
@click.option(
    "--pass-field",
    "pass_fields",
    metavar="FIELD",
    multiple=True,
    help="A request field to send upstream as it is. Other unknown fields get a 400.",
)
@click.option(
    "--record", metavar="FILE", help="Run some votes to their full budget, and save them for tune."
)
@click.option("--record-share", type=float, help="The share of votes to record. Default: 0.01.")
@click.option("--record-prompts", is_flag=True, help="Also record prompts and replies.")
@_option("max_requests", int, "The most requests in progress; one more gets a 429.")
@_option("max_streams", int, "The most upstream streams open at once, over all requests.")
@click.option("--requests-per-minute", type=float, help="Upstream rate limit.")
@click.option("--tokens-per-minute", type=float, help="Upstream rate limit, prompts included.")
@click.option("--max-spend", type=float, help="Refuse requests once this much is spent.")
@click.option(
    "--prices",
    metavar="PROMPT,OUTPUT",
    callback=_prices,
    help="Prices per million tokens. Two more prices may follow, for cache reads and writes.",
)
@_option("max_body", int, "The most bytes in a request.")
@_option("max_memory", int, "The most bytes for all requests' bodies. Default: 512 MiB.")
@_option("heartbeat", float, "Seconds of silence before a keep-alive is sent.")
@_option("drain", float, "Seconds that requests get to finish after SIGTERM or Ctrl-C.")
def serve(config: str | None, endpoint: Endpoint, rules: Rules, **flags: Any) -> None:
    """Run a gateway that votes, for clients of OpenAI's and Anthropic's APIs.

    If ASYNCSTOP_API_KEY is set, clients must send it. The rules are each request's default, and
    --max-traces, --concurrency, --deadline and --token-budget are also the most it may choose.
    """
    given = {n: v for n, v in flags.items() if v is not None and v is not False and v != ()}
    options = {name: given.pop(name) for name in _OF_THE_GATEWAY if name in given}
    given |= msgspec.to_builtins(endpoint) | msgspec.to_builtins(rules)
    fallback: str | None
    if config is None:
        only = configure(given)
        models, fallback = {only.upstream_name: only}, only.upstream_name
    elif given:
        name = next(iter(given))
        raise click.UsageError(
            f"With --config, set {name} in the file, for a model or in [defaults]."
        )
    else:
        models, fallback = load_config(config)
    # Before any model loads, so that a wrong setting shows at once.
    gateway = Gateway(
        {name: each.served for name, each in models.items()}, name=fallback, **options
    )
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    _allow_many_sockets()
    # Not on uvloop: it accepts one connection a pass, so under load new clients wait for seconds.
    with suppress(asyncio.CancelledError):
        asyncio.run(_serve(gateway, models))


async def _serve(gateway: Gateway, models: Mapping[str, Configured]) -> None:
    async with AsyncExitStack() as stack:
        for model in models.values():
            if model.endpoint.mock:
                click.echo(MOCK_WARNING, err=True)
            elif model.endpoint.base_url is None:
                click.echo(f"Loading {model.upstream_name} ...", err=True)
            await stack.enter_async_context(model.backend)
        await stack.enter_async_context(gateway)
        # Reference counting frees most of a request's objects, so collect the young generation less
        # often. Long votes leave cycles in the old one, which is collected as often as by default.
        gc.freeze()
        gc.set_threshold(20_000, 1, 1)
        task = asyncio.current_task()
        assert task is not None
        # The first signal ends the wait below, and a second the drain that follows it.
        for number in (signal.SIGINT, signal.SIGTERM):
            with suppress(NotImplementedError):  # Windows, where asyncio handles Ctrl-C.
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        click.echo(f"Serving {', '.join(models)} at {gateway.url}", err=True)
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        task.uncancel()
        click.echo("Finishing the requests in progress; Ctrl-C cuts them short.", err=True)


def _allow_many_sockets() -> None:
    """Each client and each trace holds a socket, and shells often allow only 256 or 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
