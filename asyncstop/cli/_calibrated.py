"""The ``--calibration`` flag of the commands that ask a model."""

import click
import msgspec
from click.core import ParameterSource

from asyncstop import experiments
from asyncstop.cli._text import printable
from asyncstop.sources import describe
from asyncstop.strategies import Endpoint, Strategy

calibration_option = click.option(
    "--calibration",
    metavar="FILE",
    help="Abstain at the threshold that calibrate saved. With no policy flags, use its policy too.",
)


def calibrated(path: str, endpoint: Endpoint, strategy: Strategy) -> Strategy:
    """`strategy` with the file's threshold, or the file's policy if the command gave none.

    Raises:
        ValueError: The file is for another model or policy.
    """
    info = describe(endpoint.open().chat("?"))
    revision = (info.identity or {}).get("revision")
    calibration = experiments.Calibration.load(path, model=info.model, revision=revision)
    speed = {"concurrency": strategy.concurrency, "schedule": strategy.schedule}
    source = click.get_current_context().get_parameter_source
    named = ParameterSource.COMMANDLINE in (source("strategy"), source("config"))
    if not named and strategy == msgspec.convert(speed, Strategy):
        given = {name: value for name, value in speed.items() if value is not None}
        strategy = msgspec.structs.replace(calibration.policy, **given)
    strategy = calibration.strategy(strategy)
    note = f"Calibrated: {strategy.strategy}, with {calibration.score} at least "
    click.echo(printable(f"{note}{calibration.threshold:g}."), err=True)
    return strategy
