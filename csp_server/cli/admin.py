"""Operator commands. None of them needs a running provider."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import Annotated

import typer

from chargefed.runtime.identifiers import StationId
from csp_server.cli.arguments import AsJson, ProviderDirectory, StationName, open_provider_directory

app = typer.Typer()


@app.command("status")
def show_status(directory: ProviderDirectory, as_json: AsJson = False) -> None:
    """Show whether the provider runs, and each station's state, trust and awards."""
    from csp_server.admin import operations
    from csp_server.admin.planning import list_planning_problems
    from csp_server.storage import recovery
    from csp_server.storage.leadership import has_leader

    with open_provider_directory(directory) as provider, provider.database.begin_read() as db:
        status, problems = operations.get_status(db), list_planning_problems(provider, db)
        is_running, is_recovering = has_leader(db, directory), recovery.is_recovering(db)
        awaited_ids = sorted(recovery.list_recovery_stations(db, presented=False))
        missing_numbers = recovery.list_missing_redemptions(db)
    if not is_running:  # A killed provider has not recorded its disconnections.
        status = replace(status, stations=[replace(s, connected=False) for s in status.stations])
    if as_json:
        extra_fields = {
            "planning_problems": problems,
            "running": is_running,
            "recovering": is_recovering,
            "absent_since_restore": awaited_ids,
            "missing_redemptions": missing_numbers,
        }
        typer.echo(json.dumps(asdict(status) | extra_fields))
        return
    phase = f"campaign {status.campaign} is open" if status.training else "no campaign is open"
    typer.echo(f"Round {status.round}, model {status.model_version}; {phase}.")
    connected_count = sum(station.connected for station in status.stations)
    typer.echo(
        f"The provider is running; stations connected: {connected_count}."
        if is_running
        else "The provider is not running."
    )
    if awaited_ids:
        effect = "rounds and sums wait for" if is_recovering else "the ledger may lack entries of"
        problems = [f"since the restore, {effect} {', '.join(awaited_ids)}", *problems]
    if missing_numbers:
        problems = [f"the restore lost the redemptions numbered {missing_numbers}", *problems]
    print_table(
        ["Station", "State", "Trust", "Awards (kWh)", "Reason"],
        [
            (
                s.name,
                s.state,
                "-" if s.state in ("revoked", "invited") else f"{s.trust:.0%}",
                f"{s.reward_kwh:.1f}",
                s.reason,
            )
            for s in status.stations
        ],
        "No stations yet; add them with `csp-server invite`.",
    )
    print_warnings(problems)


@app.command("revoke")
def revoke_station(directory: ProviderDirectory, name: StationName) -> None:
    """Revoke a station's access. Its open stream is closed within a second."""
    from csp_server.admin import operations

    with open_provider_directory(directory) as provider:
        operations.revoke_station(provider, StationId(name))
    typer.echo(f"{name} is revoked.")


@app.command("reinstate")
def reinstate_station(directory: ProviderDirectory, name: StationName) -> None:
    """Restore a revoked station's access, or put a dequeued station on probation."""
    from csp_server.admin import operations

    with open_provider_directory(directory) as provider:
        operations.reinstate_station(provider, StationId(name))
    typer.echo(f"{name} is reinstated.")


@app.command("erase")
def erase_station(directory: ProviderDirectory, name: StationName) -> None:
    """Delete a former station's forecasts, plans, round results and guard reports."""
    from csp_server.admin import erasure

    with open_provider_directory(directory) as provider:
        result = erasure.erase_station(provider, StationId(name))
    counts = dict(result.row_counts)
    typer.echo(
        f"Erased {name}: forecasts {counts.pop('forecasts'):,}, plans {result.plan_count:,}, "
        f"round results {counts.pop('verdicts'):,}, guard reports {counts.pop('guard_reports'):,}, "
        f"other records {sum(counts.values()):,}.\n"
        "Kept: its awards and redemptions in the ledger, its revocation, the frozen bids, and the "
        f"audit chain, whose {result.audit_entry_count:,} entries verify and still name it.\n"
        "Earlier backups, and your own files in sites/, are unchanged."
    )


@app.command("models")
def list_models(directory: ProviderDirectory) -> None:
    """List the stored models. The last one is the published model."""
    from csp_server.storage import history

    with open_provider_directory(directory) as provider, provider.database.begin_read() as db:
        models, timezone = history.list_models(db), provider.get_timezone(db)
    rows = [(row.version, _format_time(row.published_at, timezone), row.origin) for row in models]
    print_table(["Version", "Published", "Origin"], rows, "No models.")


@app.command("rollback")
def roll_back_model(
    directory: ProviderDirectory,
    version: Annotated[int, typer.Argument(help="A version listed by `models`.")],
) -> None:
    """Republish an earlier model."""
    from csp_server.admin import operations

    with open_provider_directory(directory) as provider:
        new_version = operations.roll_back_model(provider, version)
    typer.echo(f"Model {version} is published as model {new_version}.")


@app.command("audit")
def show_audit_log(
    directory: ProviderDirectory,
    last: Annotated[
        int, typer.Option("--last", min=0, max=10**9, metavar="N", help="Entries to show.")
    ] = 50,
) -> None:
    """Verify the audit log's HMAC chain and the frozen bids, and show the latest entries."""
    from csp_server.storage.audit import list_latest_entries
    from csp_server.storage.bids import verify_bids

    with open_provider_directory(directory) as provider, provider.database.begin_read() as db:
        entry_count, timezone = provider.audit.verify(db), provider.get_timezone(db)
        verify_bids(db)
        entries = list_latest_entries(db, last)[::-1]
    rows = [
        (e.number, _format_time(e.at, timezone), e.actor, e.action, e.subject, e.detail)
        for e in entries
    ]
    print_table(["No.", "When", "Who", "Action", "Subject", "Detail"], rows, "")
    typer.echo(f"The log is whole: {entry_count} entries.")


def _format_time(timestamp: int, timezone: str) -> str:
    from chargefed.runtime.local_time import format_local_time

    return format_local_time(timestamp, timezone)


def escape_text(text: str) -> str:
    """A message can quote a file's cells, whose control characters must not reach the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)


def print_warnings(messages: Iterable[str]) -> None:
    for message in messages:
        typer.echo(f"warning: {escape_text(message)}", err=True)


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], empty_message: str
) -> None:
    """Print aligned columns without wrapping or truncation, so that grep works on the output."""
    lines = [list(header), *([escape_text(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = ["  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines]
    typer.echo("\n".join(text) if len(lines) > 1 else empty_message)
