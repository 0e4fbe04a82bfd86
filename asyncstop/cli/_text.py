"""Text from a model, a server or a file, made safe to show in a terminal."""

import click

MOCK_WARNING = "MOCK MODEL: these answers are made up."


def printable(text: object, *, keep: str = "") -> str:
    """`text` with control characters, other than those in `keep`, written as escapes.

    Pass the result to rich as `rich.text.Text`, so that brackets are not read as markup.
    """
    return "".join(
        char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in str(text)
    )


def show(*lines: object, err: bool = False) -> None:
    """Print each of `lines` as `printable` text on one line."""
    click.echo("\n".join(map(printable, lines)), err=err)


def show_text(text: object) -> None:
    """Print `printable` text that has several lines, such as a table."""
    click.echo(printable(text, keep="\n"))


def shortened(value: object) -> str:
    """`value` as `printable` text, cut to fit about one line."""
    text = str(value)
    return printable(text if len(text) <= 120 else f"{text[:117]}...")
