"""Printing text that may contain a site name or a peer's text."""

from collections.abc import Iterable

import typer


def print_lines(lines: Iterable[str], *, err: bool = False) -> None:
    """Print `lines` with terminal control characters replaced."""
    from chargefed.protocol.codec import sanitize_text

    for line in lines:
        typer.echo(sanitize_text(line, max_length=len(line)).rstrip(), err=err)


def print_warnings(warnings: Iterable[str]) -> None:
    print_lines((f"warning: {warning}" for warning in warnings), err=True)
