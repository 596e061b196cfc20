"""Start-up and error reporting for both command-line programs."""

import gc
import os
import sys
from typing import Annotated

import typer

USER_PATH_ERRORS = (FileNotFoundError, IsADirectoryError, NotADirectoryError, FileExistsError)


def create_command_group(summary: str) -> typer.Typer:
    app = typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_handle_shared_options)
    return app


def _show_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        typer.echo(f"Chargefed {version('chargefed')}")
        raise typer.Exit


def _handle_shared_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the release and exit.")
    ] = False,
) -> None:
    pass


def _print_error(message: str) -> None:
    """A message can quote a site's name or a cell, so its control characters are replaced."""
    text = "".join(c if c.isprintable() or c == "\n" else "?" for c in message)
    typer.echo(f"error: {text}", err=True)


def run_command(app: typer.Typer) -> None:
    # The networks are small, so thread pools cost more than they gain.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # gRPC's own resolver reads one address per name from the hosts file, and so misses a standby.
    os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
    try:
        app()
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        cause = (
            "is a file, not a directory" if isinstance(error, FileExistsError) else error.strerror
        )
        _print_error(f"{prefix}{cause or error}")
        sys.exit(2 if isinstance(error, (*USER_PATH_ERRORS, PermissionError)) else 1)
    except Exception as error:
        # Deferred so that --help does not wait for pydantic.
        from chargefed.runtime.errors import ChargefedError

        if not isinstance(error, ChargefedError):
            raise
        _print_error(str(error))
        sys.exit(error.exit_status)
    finally:
        gc.freeze()  # Skips the collection of every library's objects at interpreter exit.
