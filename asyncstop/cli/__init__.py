"""The ``asyncstop`` command."""

import os
import sys
from importlib import import_module
from typing import Any

import click

from asyncstop.cli._text import printable
from asyncstop.errors import AsyncstopError

__all__ = ["main"]

# Each command's module and its line in ``--help``. The module is imported only to run the command.
_COMMANDS = {
    "ask": ("_ask", "Answer a question, and watch the traces as they run."),
    "probe": ("_probe", "Find out in seconds what a server supports."),
    "run": ("_run", "Answer every question in a file, or resume a run."),
    "replay": ("_policies", "Compare policies on recorded samples."),
    "tune": ("_policies", "Find the cheapest policy for recorded samples."),
    "evaluate": ("_reports", "Show each condition's accuracy, coverage and cost."),
    "analyze": ("_reports", "Test whether conditions differ."),
    "table": ("_reports", "Show one table over several models and data sets."),
    "report": ("_reports", "Write Markdown, an HTML page, figures, JSON and CSV."),
    "list": ("_reports", "Show the strategies, rules and data sets, and the runs here."),
    "calibrate": ("_policies", "Find a threshold for abstaining that keeps errors low."),
    "serve": ("_serve", "Run an OpenAI-compatible gateway that votes."),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, _ = _COMMANDS[cmd_name]
        commands = vars(import_module(f"{__name__}.{module}")).values()
        return next(c for c in commands if isinstance(c, click.Command) and c.name == cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(130)
        except BrokenPipeError:
            raise  # Click ends quietly when a pipe's reader leaves.
        except (AsyncstopError, ValueError, OSError) as error:
            raise click.ClickException(printable(str(error), keep="\n")) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="asyncstop")
def main() -> None:
    """Ask a model many times, stop as soon as the vote is settled, and abstain when unsure."""
    # torch's threads spin for milliseconds while they wait for each other. If another program has
    # one of their cores, that makes the embedded model many times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # So that a flag can name a module:Class in this folder. Installed packages come first.
    if "" not in sys.path:
        sys.path.append("")
