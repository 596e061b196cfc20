"""`csp-server guard`: review of cases and signatures. It needs no running provider."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from chargefed.runtime.command import create_command_group
from csp_server.cli.arguments import AsJson, ProviderDirectory, open_provider_directory

app = typer.Typer()
guard_app = create_command_group("Review the stations' intrusion alerts, and manage signatures.")
app.add_typer(guard_app, name="guard")

CaseReference = Annotated[str, typer.Argument(metavar="CASE", help="From `guard queue`.")]
SignatureId = Annotated[str, typer.Argument(metavar="ID", help="From `guard signatures`.")]


@guard_app.command("queue")
def list_cases(
    directory: ProviderDirectory,
    include_known: Annotated[
        bool, typer.Option("--all/--anomalies", help="Whether to include known attacks.")
    ] = True,
    as_json: AsJson = False,
) -> None:
    """List the undecided cases, each with a proposed signature."""
    from chargefed.runtime.local_time import format_local_time
    from csp_server.admin import alert_listings
    from csp_server.storage import guard

    with open_provider_directory(directory) as provider, provider.database.begin_read() as db:
        reports, timezone = guard.list_reports(db), provider.get_timezone(db)
        all_cases = alert_listings.list_pending_cases(db, reports)
    pending_cases = [pending for pending in all_cases if include_known or pending.is_anomaly]
    for station_id, report in reports.items():
        if report.problem:
            problem = alert_listings.LOG_PROBLEMS[report.problem]
            typer.echo(f"warning: at {station_id}, {problem}", err=True)
    if as_json:
        rows = [
            {"case": pending.reference, "station": pending.station, **pending.case.model_dump()}
            for pending in pending_cases
        ]
        typer.echo(json.dumps(rows))
        return
    for pending in pending_cases:
        case = pending.case
        likely = f", likely {case.likely_attack}" if case.likely_attack else ""
        first, last = (format_local_time(time, timezone) for time in case.time_range)
        features = ", ".join(f"{name}={value}" for name, value in case.unusual_features.items())
        typer.echo(
            f"{pending.reference}  {case.flow_count:,} {case.log} flows from "
            f"{first} to {last}, score {case.score:.2f} ({case.detector}{likely})\n"
            f"  unusual:  {features}\n"
            f"  proposal: {case.proposal.rule if case.proposal else 'none; give one with --when'}"
        )
    if not pending_cases:
        typer.echo(f"No {'anomalies' if all_cases else 'cases'} are pending.")


@guard_app.command("accept")
def accept_case(
    directory: ProviderDirectory,
    case: CaseReference,
    attack: Annotated[
        str | None, typer.Option("--attack", metavar="NAME", help="The attack's name.")
    ] = None,
    conditions: Annotated[
        list[str] | None,
        typer.Option(
            "--when",
            metavar="CONDITION",
            help="Replaces the proposal: 'calls>=60', 'calls=3..9', 'proto=tcp'. Repeatable.",
        ),
    ] = None,
    no_signature: Annotated[
        bool, typer.Option("--no-signature", help="Update only the reporting station.")
    ] = False,
) -> None:
    """Confirm a case as an attack, and send its signature to every station."""
    from csp_server.admin import alert_review

    if no_signature and conditions:
        raise typer.BadParameter("--no-signature and --when exclude each other")
    with open_provider_directory(directory) as provider:
        signature = alert_review.accept_case(
            provider, case, attack=attack, conditions=() if no_signature else conditions or None
        )
    if signature:
        typer.echo(f"Endorsed {signature.id} for {signature.attack}: {signature.rule}")
    else:
        typer.echo("Accepted. The case has no signature, so only the reporting station is updated.")


@guard_app.command("dismiss")
def dismiss_cases(
    directory: ProviderDirectory,
    cases: Annotated[list[str], typer.Argument(metavar="CASE...", help="From `guard queue`.")],
    mute: Annotated[
        bool, typer.Option("--mute", help="Also disable each case's signature at its station.")
    ] = False,
) -> None:
    """Close cases as false positives. Their stations allowlist flows that a model flagged."""
    from csp_server.admin import alert_review

    with open_provider_directory(directory) as provider:
        for case in cases:
            alert_review.dismiss_case(provider, case, mute=mute)
            typer.echo(f"Dismissed {case}.")


@guard_app.command("mutes")
def list_mutes(directory: ProviderDirectory, as_json: AsJson = False) -> None:
    """List the signatures that are muted at a station."""
    from csp_server.admin import alert_listings
    from csp_server.storage import guard

    with open_provider_directory(directory) as provider, provider.database.begin_read() as db:
        mutes = alert_listings.list_mutes(db, guard.list_reports(db))
    if as_json:
        typer.echo(json.dumps([asdict(mute) for mute in mutes]))
        return
    lines = [f"{mute.station}  {mute.signature_id}  {mute.attack}" for mute in mutes]
    typer.echo("\n".join(lines) or "No signature is muted.")


@guard_app.command("unmute")
def unmute_signature(
    directory: ProviderDirectory,
    station: Annotated[str, typer.Argument(metavar="STATION")],
    signature_id: Annotated[str, typer.Argument(metavar="ID", help="From `guard mutes`.")],
) -> None:
    """Enable a muted signature at a station."""
    from chargefed.runtime.identifiers import StationId
    from csp_server.admin import alert_review

    with open_provider_directory(directory) as provider:
        alert_review.unmute_signature(provider, StationId(station), signature_id)
    typer.echo(f"Unmuted {signature_id} at {station}.")


@guard_app.command("import")
def import_signatures(
    directory: ProviderDirectory,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="[[signature]] tables in TOML.")],
) -> None:
    """Endorse the signatures in a file."""
    from csp_server.admin import alert_review

    with open_provider_directory(directory) as provider:
        typer.echo(f"New signatures: {alert_review.import_signatures(provider, file)}.")


@guard_app.command("signatures")
def list_signatures(directory: ProviderDirectory, as_json: AsJson = False) -> None:
    """List the endorsed signatures, and those that stations offer each other."""
    from csp_server.admin import alert_listings
    from csp_server.storage import guard

    with open_provider_directory(directory) as provider, provider.database.begin_read() as db:
        listings = alert_listings.list_signatures(db, guard.list_reports(db))
    if as_json:
        rows = [
            asdict(item) | {"id": item.signature.id, "signature": item.signature.model_dump()}
            for item in listings
        ]
        typer.echo(json.dumps(rows))
        return
    for item in listings:
        signature, state = item.signature, "endorsed" if item.endorsed else "offered"
        typer.echo(f"{signature.id}  {state} ({item.origin})  {signature.attack}: {signature.rule}")
        if item.refused_by:
            typer.echo(f"  disabled at {', '.join(item.refused_by)}: matches benign flows")
        if item.muted_by:
            typer.echo(f"  muted at {', '.join(item.muted_by)}")
        if item.is_unusable:
            typer.echo("  cannot match: no station's log has its features")
    if not listings:
        typer.echo("No signatures yet.")


@guard_app.command("endorse")
def endorse_signature(directory: ProviderDirectory, signature_id: SignatureId) -> None:
    """Endorse a signature that a station offers, so that every station trains on it."""
    from csp_server.admin import alert_review

    with open_provider_directory(directory) as provider:
        signature = alert_review.endorse_signature(provider, signature_id)
    typer.echo(f"Endorsed {signature.id} for {signature.attack}: {signature.rule}")


@guard_app.command("withdraw")
def withdraw_signature(directory: ProviderDirectory, signature_id: SignatureId) -> None:
    """Withdraw an endorsed signature from every station."""
    from csp_server.admin import alert_review

    with open_provider_directory(directory) as provider:
        alert_review.withdraw_signature(provider, signature_id)
    typer.echo(f"Withdrew {signature_id}.")


@guard_app.command("verdicts")
def list_reputations(directory: ProviderDirectory, as_json: AsJson = False) -> None:
    """Show the results of the peer audits of each station's signatures."""
    from csp_server.admin import alert_listings
    from csp_server.storage import guard

    with open_provider_directory(directory) as provider, provider.database.begin_read() as db:
        reputations = alert_listings.list_reputations(guard.list_reports(db))
    if as_json:
        typer.echo(json.dumps([asdict(reputation) for reputation in reputations]))
        return
    for reputation in reputations:
        phase = " (learning)" if reputation.learning else ""
        auditor_count = len(reputation.heard_by) + len(reputation.cut_off_by)
        typer.echo(
            f"{reputation.station}{phase}: {reputation.passed} passed and {reputation.failed} "
            f"failed in audits by {auditor_count} neighbours; "
            f"blocked by {', '.join(reputation.cut_off_by) or 'none'}"
        )
    if not reputations:
        typer.echo("No station runs the guard.")
