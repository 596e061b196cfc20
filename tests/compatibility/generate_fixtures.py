"""Write `fixtures/0.1.0` with real provider and station processes on loopback.

Runs only against an installation of release 0.1.0 (commit 197c55b, Python 3.11), as a script:
`python tests/compatibility/generate_fixtures.py`. It creates and then removes `GENERATION_ROOT`.
All demand, prices and traffic are simulated. All keys and tokens are throwaway.
"""

# The imports are those of release 0.1.0, which this tree cannot classify or upgrade.
# ruff: noqa: I001

import json
import shutil
import subprocess
import sys
import tarfile
import time
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import numpy as np
import polars as pl
from safetensors.numpy import load_file

from common.days import local_day
from common.forecast.simulated import simulate_fleet
from cs_client.folder import StationFolder
from csp_server.coordinator import desk, provision
from csp_server.coordinator.provider import open_provider
from csp_server.settings import Settings
from csp_server.store import history

from cs_client.guard.state import load_state
from cs_client.guard.storage import GuardFolder
from cs_client.privacy.budget import Budget
from csp_server.simulation.demo_fleet import series_csv
from csp_server.simulation.processes import Children, free_ports

from extraction import FIXTURE_DIRECTORY, GENERATION_ROOT

TIMEZONE = "Europe/Berlin"
HISTORY_DAYS = 70
PROVIDER = GENERATION_ROOT / "provider"
AUTHORITY = GENERATION_ROOT / "provider-authority"
STATIONS = GENERATION_ROOT / "stations"
DATA = GENERATION_ROOT / "data"
TRAFFIC = GENERATION_ROOT / "traffic"
INVITATIONS = GENERATION_ROOT / "invitations"
OFFLINE_GUARD = GENERATION_ROOT / "offline-guard"
STATION_NAMES = ["plain", "guarded", "neighbour", "revoked", "private", "poisoner"]
ARCHIVED_STATIONS = ["plain", "guarded", "revoked", "private", "poisoner"]
PROVIDER_SETTINGS = """
[limits]
certificate_days = 3650
invitation_days = 3650

[federation]
min_rounds = 12
max_rounds = 12
"""
SITE_SETTINGS = f"""timezone = "{TIMEZONE}"
grid_limit_kw = 400
flexible_share = 0.3

[battery]
capacity_kwh = 80
power_kw = 40

[[chargers]]
id = "bay-1"
max_kw = 300
"""


def run_command(package, *arguments):
    command = [sys.executable, "-P", "-m", package, *map(str, arguments)]
    return subprocess.run(
        command, stdout=subprocess.PIPE, text=True, timeout=240, check=True
    ).stdout


def run_json_command(package, *arguments):
    return json.loads(run_command(package, *arguments, "--json"))


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"condition is still false after timeout_s={timeout_s}")
        time.sleep(0.05)


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def simulate_flows(kind, row_count, seed):
    generator = np.random.default_rng(seed)
    medians = {"packets": 4000 if kind == "flood" else 40, "bytes": 3000, "seconds": 60}
    columns = {
        name: (median * generator.lognormal(0, 0.2, row_count)).round(2)
        for name, median in medians.items()
    }
    columns["limit"] = generator.choice([90.0] if kind == "overload" else [0.0, 16.0], row_count)
    columns["proto"] = generator.choice(["tcp", "udp"], row_count, p=[0.9, 0.1])
    return pl.DataFrame(columns)


def append_flows(name, flows):
    path = TRAFFIC / f"{name}.csv"
    text = flows.write_csv(include_header=not path.exists())
    with path.open("a") as file:
        file.write(text)


def initialise_provider():
    """As `csp-server init`, but with 512 reference rows: the default 4096 compress to 1.2 MiB."""
    settings = Settings(host="127.0.0.1", port=free_ports(), timezone=TIMEZONE)
    with patch("csp_server.federation.reference.REFERENCE_ROWS", 512):
        provision.found_on_history(PROVIDER, AUTHORITY, settings, 60, [])
    with (PROVIDER / "settings.toml").open("a") as file:
        file.write(PROVIDER_SETTINGS)


def write_inputs(today):
    fleet = simulate_fleet(
        len(STATION_NAMES),
        HISTORY_DAYS,
        end=today,
        timezone=TIMEZONE,
        resolution_minutes=60,
        seed=1,
    )
    for name, series in zip(STATION_NAMES, fleet, strict=True):
        header, *rows = series_csv(series).splitlines(keepends=True)
        if name == "plain":
            write_text(DATA / name / "deleted.csv", "".join([header, *rows[: 28 * 24]]))
            rows = rows[28 * 24 :]
        write_text(DATA / name / "current.csv", "".join([header, *rows]))
    write_text(STATIONS / "private/settings.toml", "[privacy.differential]\nrounds = 60\n")
    write_text(PROVIDER / "sites/plain.toml", SITE_SETTINGS)
    prices = (
        f"{today + timedelta(days=day)} {hour:02}:00,{60 + 5 * abs(hour - 13)}\n"
        for day in range(3)
        for hour in range(24)
    )
    write_text(PROVIDER / "prices/simulated.csv", "".join(["start,price\n", *prices]))


def train_guards():
    TRAFFIC.mkdir()
    parts = [
        simulate_flows(kind, row_count, seed).with_columns(label=pl.lit(kind))
        for seed, (kind, row_count) in enumerate([("normal", 1000), ("flood", 100)])
    ]
    append_flows("train", pl.concat(parts))
    for seed, kind in enumerate(["normal", "flood", "overload"], 10):
        append_flows("scan", simulate_flows(kind, 5, seed))
    run_command("cs_client", "guard", "train", OFFLINE_GUARD, TRAFFIC / "train.csv")
    for name in ("guarded", "neighbour"):
        shutil.copytree(OFFLINE_GUARD / "guard", STATIONS / name / "guard")
        append_flows(name, simulate_flows("normal", 5, 20))


def start_station(children, name):
    directory, invitation = STATIONS / name, INVITATIONS / f"{name}.invitation"
    if name == "poisoner":
        children.start(name, "poisoner", directory, DATA / name, TIMEZONE, invitation)
        return
    flags = ["--data", DATA / name, "--timezone", TIMEZONE, "--invitation", invitation]
    if (directory / "guard").exists():
        flags += ["--traffic-log", TRAFFIC / f"{name}.csv"]
    children.start(name, "cs_client", "run", directory, *flags)


def run_federation(children, provider, forecast_day):
    """Finish campaign 1, decide a guard case, revoke a station, and stop during campaign 2."""

    def query_database(query):
        with provider.database.reading() as connection:
            return query(connection)

    def is_signature_installed():
        state = load_state(GuardFolder(STATIONS / "guarded").state)
        return state.endorsed and not state.must_retrain

    def stop_provider():
        children.processes["provider"].terminate()
        children.processes["provider"].communicate(timeout=30)

    children.start("provider", "csp_server", "run", PROVIDER, "--min-stations", len(STATION_NAMES))
    for name in STATION_NAMES:
        start_station(children, name)
    wait_until(lambda: query_database(history.delivered_campaign))
    wait_until((STATIONS / f"plain/plans/{forecast_day}/summary.json").exists)
    (DATA / "plain/deleted.csv").unlink()

    append_flows("guarded", simulate_flows("overload", 10, 21))
    wait_until(lambda: query_database(desk.queue))
    case = query_database(desk.queue)[0].reference
    run_command("csp_server", "guard", "accept", PROVIDER, case, "--attack", "overload")
    wait_until(is_signature_installed)
    append_flows("guarded", simulate_flows("normal", 10, 22).with_columns(bytes=3e7, seconds=900.0))
    wait_until(lambda: query_database(desk.queue))
    run_command("csp_server", "revoke", PROVIDER, "revoked")

    stop_provider()
    flags = "--rounds", 30, "--min-stations", 4
    children.start("provider", "csp_server", "run", PROVIDER, *flags)
    last_round = query_database(history.read_state).round
    wait_until(lambda: query_database(history.read_state).round >= last_round + 4)
    stop_provider()


def describe_provider(forecast_day):
    with open_provider(PROVIDER) as provider, provider.database.reading() as connection:
        state = history.read_state(connection)
        ledger = history.awards(connection)
        audit_entry_count = provider.audit.verify(connection)
        port = provider.settings.port
    return {
        "port": port,
        "status": run_json_command("csp_server", "status", PROVIDER),
        "rewards": run_json_command("csp_server", "rewards", PROVIDER),
        "ledger": {
            name: [
                {"campaign": award.campaign, "settled_at": award.settled_at, "kwh": award.kwh}
                for award in awards
            ]
            for name, awards in ledger.items()
        },
        "round": state.round,
        "campaign": state.campaign,
        "clustered": state.clustered,
        "published_version": state.published.version,
        "published_absolute_sum": float(np.abs(state.published.models).sum(dtype=float)),
        "open_model_absolute_sums": {
            name: float(np.abs(weights).sum(dtype=float))
            for name, weights in asdict(state.models).items()
        },
        "members": {name: asdict(member) for name, member in state.members.items()},
        "trust": {name: member.trust for name, member in state.members.items()},
        "progress": asdict(state.progress),
        "audit_entry_count": audit_entry_count,
        "audit_text": run_command("csp_server", "audit", PROVIDER),
        "models_text": run_command("csp_server", "models", PROVIDER),
        "portfolio": run_json_command("csp_server", "portfolio", PROVIDER, "--day", forecast_day),
        "guard": {
            name: run_json_command("csp_server", "guard", name, PROVIDER)
            for name in ("queue", "signatures", "verdicts")
        },
    }


def describe_guard(directory):
    guard, output_path = GuardFolder(directory), GENERATION_ROOT / "scan-output.csv"
    run_command("cs_client", "guard", "scan", directory, TRAFFIC / "scan.csv", "--out", output_path)
    state = load_state(guard.state)
    return {
        "state": json.loads(state.model_dump_json()),
        "endorsed_signature_ids": [signature.id for signature in state.endorsed],
        "engine_signature_ids": [signature.id for signature in guard.engines()["table"].signatures],
        "example_counts": dict(guard.examples("table")["label"].value_counts().rows()),
        "scan_csv": output_path.read_text(),
    }


def describe_station(name, forecast_day):
    directory = STATIONS / name
    station = StationFolder(directory)
    series, standing = station.demand(station.options(), 60).series, station.standing()
    description = {
        "history_kwh": float(np.nansum(series.kwh)),
        "interval_count": len(series.kwh),
        "history_start": int(series.start),
        "model_version": station.model().version,
        "forecast_csv": run_command("cs_client", "forecast", directory, "--day", forecast_day),
        "standing": standing and standing.model_dump(),
        "sent_record_count": len(list(station.sent_log().entries())),
        "statement": run_json_command("cs_client", "statement", directory),
    }
    if (exposure_path := directory / "privacy-exposure.safetensors").exists():
        spent = load_file(exposure_path)["spent"]
        description["exposure_row_count"] = len(spent)
        description["exposure_sums"] = spent.sum(axis=0, dtype=float).tolist()
    if differential := station.settings().privacy.differential:
        epsilons = Budget(differential, directory / "privacy-budget.json").epsilons()
        description["epsilon_spent"] = {str(block): value for block, value in epsilons.items()}
    if (directory / "guard").exists():
        description["guard"] = describe_guard(directory)
    return description


def clear_owner(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def write_archive(name, *paths):
    with tarfile.open(FIXTURE_DIRECTORY / f"{name}.tar.xz", "w:xz") as archive:
        for path in paths:
            archive.add(path, path.relative_to(GENERATION_ROOT), filter=clear_owner)


def generate_fixtures():
    today = local_day(time.time(), TIMEZONE)
    forecast_day = today + timedelta(days=1)
    initialise_provider()
    run_command("csp_server", "invite", PROVIDER, *STATION_NAMES, "unused", "--out", INVITATIONS)
    write_inputs(today)
    train_guards()
    with open_provider(PROVIDER) as provider, Children(GENERATION_ROOT / "logs") as children:
        run_federation(children, provider, forecast_day)

    FIXTURE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    run_command("csp_server", "backup", PROVIDER, "--out", GENERATION_ROOT / "backup.zip")
    shutil.copyfile(GENERATION_ROOT / "backup.zip", FIXTURE_DIRECTORY / "backup.zip")
    expected = {
        "note": "Reported by release 0.1.0 for simulated data.",
        "timezone": TIMEZONE,
        "forecast_day": str(forecast_day),
        "provider": describe_provider(forecast_day),
        "stations": {name: describe_station(name, forecast_day) for name in ARCHIVED_STATIONS},
        "offline_guard": describe_guard(OFFLINE_GUARD),
        "generated_at": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    write_text(FIXTURE_DIRECTORY / "expected.json", json.dumps(expected, indent=1) + "\n")
    write_archive("provider", PROVIDER, AUTHORITY, INVITATIONS / "unused.invitation")
    write_archive("guard", OFFLINE_GUARD, *(TRAFFIC / f"{n}.csv" for n in ("scan", "guarded")))
    for name in ARCHIVED_STATIONS:
        write_archive(f"station-{name}", STATIONS / name, DATA / name)


if __name__ == "__main__":
    GENERATION_ROOT.mkdir()
    generate_fixtures()  # A failure leaves the process logs in GENERATION_ROOT.
    shutil.rmtree(GENERATION_ROOT)
