"""`cs-client audit`: test what the station's updates leak, and list the messages it has sent."""

import json
from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cs_client.cli.output import print_lines

if TYPE_CHECKING:
    from chargefed.demand.series import DemandSeries
    from chargefed.runtime.executor import Executor
    from cs_client.audit.trials import Trial
    from cs_client.storage.station_store import StationStore

app = typer.Typer()


@app.command("audit")
def audit_station(
    context: typer.Context,
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", description="The station's directory.")
    ],
    rounds: Annotated[
        int,
        typer.Option(
            "--rounds",
            ge=10,
            le=1000,
            description="Rounds of the crafted-model attack per target row.",
        ),
    ] = 40,
    seed: Annotated[int, typer.Option("--seed", ge=0, description="The attacks' random seed.")] = 0,
    site_name: Annotated[
        str | None,
        typer.Option(
            "--site", metavar="NAME", description="The site to attack. By default the largest."
        ),
    ] = None,
    list_sent: Annotated[
        bool, typer.Option("--sent", description="List every message sent, and run no attack.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", description="Print JSON.")] = False,
) -> None:
    """Attack this station's own updates, locally, and list what it has sent.

    The exit status is 1 if an attack recovers more training rows than its control.
    """
    from cs_client.audit import report
    from cs_client.storage.station_store import StationStore

    store = StationStore(directory)
    store.load_options()  # Raises InputError if the directory holds no station.
    records = store.open_sent_log().read_records()
    if list_sent:
        if as_json:
            typer.echo(json.dumps({"sent": [record.to_dict() for record in records]}, indent=2))
        else:
            print_lines(map(report.describe_message, records))
        return

    from chargefed.runtime.executor import open_local_executor

    # Opened first, so that the workers' imports run in parallel with those below.
    executor = context.with_resource(open_local_executor(None, ["cs_client.audit.trials"]))

    from chargefed.api.selection import require_sites
    from cs_client.audit.trials import MAX_RECOVERY_ERROR
    from cs_client.privacy.budget import PrivacyBudget
    from cs_client.sites.station_sites import StationSites

    differential, sites = store.load_settings().privacy.differential, StationSites.load(store)
    site_ids = require_sites(sites.sites, [site_name] if site_name else [])
    site = max((sites.sites[site_id] for site_id in site_ids), key=lambda site: site.total_kwh)
    epsilons: dict[date, float] = {}  # each block's maximum over the sites
    if differential:
        for location in sites.locate_ledgers().values():
            spent = PrivacyBudget(differential, location).compute_spent_epsilons()
            epsilons |= {day: max(value, epsilons.get(day, 0)) for day, value in spent.items()}

    trials = _run_attacks(store, site.series, rounds, seed, executor)
    if as_json:
        result = {
            "site": site.series.site_id,
            "attacks": [asdict(trial) | {"leaked": trial.leaked} for trial in trials],
            "epsilon_spent": {str(block): epsilon for block, epsilon in epsilons.items()},
            "sent": [record.to_dict() for record in records],
        }
        typer.echo(json.dumps(result, indent=2))
    else:
        if len(sites.sites) > 1:
            print_lines([f"Attacked {site.series.site_id!r} alone; --site selects another.", ""])
        print_lines(report.describe_trials(trials, MAX_RECOVERY_ERROR))
        if differential:
            print_lines(report.describe_budget(differential, epsilons))
        print_lines(report.describe_sent(records))
    if any(trial.leaked for trial in trials):
        raise typer.Exit(1)


def _run_attacks(
    store: StationStore, series: DemandSeries, rounds: int, seed: int, executor: Executor
) -> list[Trial]:
    from chargefed.forecasting.network import initialize_weights
    from cs_client.audit.trials import ATTACKS, run_trials

    has_model = store.shared_model_file.exists()
    weights = store.load_shared_model().weights if has_model else initialize_weights(seed)
    policy, trials = store.load_settings().privacy, []
    typer.echo(f"Running {len(ATTACKS)} attacks", err=True)
    for trial in run_trials(series, weights, policy, rounds=rounds, seed=seed, executor=executor):
        trials.append(trial)
        typer.echo(f"Finished attack {len(trials)} of {len(ATTACKS)}: {trial.attack}", err=True)
    return trials
