"""Arguments shared by the provider's commands."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from csp_server.provider import Provider

ProviderDirectory = Annotated[Path, typer.Argument(metavar="DIR", help="The provider's directory.")]
StationName = Annotated[str, typer.Argument(metavar="NAME", help="A station's name.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


def open_provider_directory(directory: Path) -> AbstractContextManager[Provider]:
    """Open `directory` with this process's clock. The imports are deferred to keep --help fast."""
    from chargefed.runtime.clock import load_clock
    from csp_server.provider import open_provider

    return open_provider(directory, load_clock())
