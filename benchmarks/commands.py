"""Time every command, page and API function on simulated inputs of two sizes. Needs Linux.

    python -m benchmarks.commands [--scales 1 10] [--only provider station files api]

Each is run once, in a fresh process or over HTTP. The result is a Markdown table of wall times and
peak RSS, summed over a command's processes. A page has two times: the first visit, until nothing is
loading, and the next.
"""

import argparse
import sys
import tempfile
import time
from collections import defaultdict
from datetime import timedelta
from pathlib import Path

import httpx2
import typer.main

from benchmarks import inputs
from benchmarks.resource_usage import create_integer_parser, measure_process, run_interruptible
from cs_client.cli.main import app as client_app
from cs_client.storage.station_store import StationStore
from csp_server.cli.main import app as server_app
from csp_server.provider import open_provider
from csp_server.simulation.processes import ChildProcesses, find_free_ports
from tests.dashboard import seeding
from tests.guard import traffic
from tests.support.subprocess_federation import wait_until_blocking

PROGRAMS = {"csp-server": ("csp_server", server_app), "cs-client": ("cs_client", client_app)}
TIMEZONE_FLAGS = "--timezone", seeding.ZONE
PAGES = [
    "/",
    "/portfolio",
    "/stations",
    "/stations/site-0007",
    "/settlement",
    "/rewards",
    "/guard",
    "/audit",
]
DOWNLOADS = ["/portfolio.csv", "/rewards.csv", "/redemptions.csv", "/settlement.csv", "/metrics"]
SSGD_SCRIPT = """
import torch
module, inputs = torch.nn.Linear(30, 1), torch.randn(256, 30)
loss = lambda outputs, targets: (outputs - targets).square().sum(dim=1)
optimizer = chargefed.SSGD(module, loss, learning_rate=0.05, batches=16)
for _ in range(int(argv[1])):
    optimizer.step(inputs, inputs[:, :1])
"""


class CommandBenchmark:
    def __init__(self, root, scale):
        self.root, self.scale, self.cells = root, scale, {}
        self.provider_directory = root / "provider"

    def record_result(self, label, cell):
        self.cells[label] = cell
        print(f"{self.scale:>3}x  {label}: {cell}", file=sys.stderr, flush=True)

    def measure_command(self, command, *arguments, variant=""):
        program, *subcommands = command.split()
        label = f"{command} {variant}".strip()
        self.measure_python(label, "-m", PROGRAMS[program][0], *subcommands, *arguments)

    def measure_python(self, label, *arguments):
        usage = measure_process(*arguments, whole_tree=True)
        self.record_result(label, f"{usage.wall_s:.2f} s, {usage.peak_mib:.0f} MiB")

    def measure_startup(self, children, command, *arguments, is_ready):
        """Start a service, and record the time until `is_ready()` is true."""
        program, started_at = command.split()[0], time.perf_counter()
        children.start(program, PROGRAMS[program][0], "run", *arguments)
        wait_until_blocking(lambda: children.require_running() or is_ready())
        self.record_result(command, f"{time.perf_counter() - started_at:.2f} s")

    def measure_provider_startup(self, children, variant):
        def is_serving():
            return '"serving"' in children.get_log_path("csp-server").read_text()

        self.measure_startup(
            children, f"csp-server run {variant}", self.provider_directory, is_ready=is_serving
        )

    def measure_init(self):
        self.measure_command(
            "csp-server init",
            self.provider_directory,
            "--host=127.0.0.1",
            "--port",
            find_free_ports(),
            *TIMEZONE_FLAGS,
        )


def measure_provider(benchmark):
    """300 stations with 90 days of history, 30 settled days, and site files for 30.

    The scale multiplies the stations, the settled days and the site files.
    """
    root, directory = benchmark.root, benchmark.provider_directory
    names = [f"site-{number:04}" for number in range(300 * benchmark.scale)]
    benchmark.measure_command("csp-server invite", directory, *names, "--out", root / "invitations")
    with open_provider(directory) as provider:
        inputs.populate_members(provider, names)
        inputs.populate_provider(provider, names, 90)
        inputs.populate_settlement(provider, 30 * benchmark.scale)
        with ChildProcesses(root / "logs") as children:
            benchmark.measure_provider_startup(children, "(large)")
            benchmark.measure_command("csp-server health", directory)
            measure_pages(benchmark, provider)

    for subcommand in ("status", "rewards", "models", "audit", "portfolio", "sizes", "imports"):
        benchmark.measure_command(f"csp-server {subcommand}", directory)
    month = f"{seeding.get_tomorrow() - timedelta(days=28):%Y-%m}"
    benchmark.measure_command("csp-server settlement", directory, "--month", month)
    benchmark.measure_command("csp-server redeem", directory, names[1], 10, "--reference", "INV-1")
    measure_process("-m", "csp_server", "revoke", directory, names[9])
    for subcommand, argument in (
        ("revoke", names[7]),
        ("reinstate", names[7]),
        ("erase", names[9]),
        ("accept-size", names[1]),
        ("rollback", 0),
    ):
        benchmark.measure_command(f"csp-server {subcommand}", directory, argument)
    for subcommand in ("queue", "signatures", "verdicts", "mutes"):
        benchmark.measure_command(f"csp-server guard {subcommand}", directory)
    rules = root / "rules.toml"
    rule = '[[signature]]\nattack = "flood"\nconditions = [{{ feature = "calls", min = {} }}]\n'
    rules.write_text("".join(map(rule.format, range(100, 100 + 10 * benchmark.scale))))
    offered = inputs.build_offered_signature(20).id
    for subcommand, argument in (
        ("accept", f"{names[0]}:{seeding.build_case(0).id}"),
        ("dismiss", f"{names[0]}:{seeding.build_case(1).id}"),
        ("endorse", offered),
        ("withdraw", offered),
        ("import", rules),
    ):
        benchmark.measure_command(f"csp-server guard {subcommand}", directory, argument)
    benchmark.measure_command(
        "csp-server guard unmute", directory, names[0], inputs.MUTED_SIGNATURE_ID
    )
    benchmark.measure_command("csp-server backup", directory, "--out", root / "backup.zip")
    benchmark.measure_command("csp-server restore", root / "backup.zip", root / "restored")
    inputs.write_planning_files(directory, names[::10])
    benchmark.measure_command(
        "csp-server plan", "--federation", directory, "--out", root / "p", variant="--federation"
    )


def measure_pages(benchmark, provider):
    headers = {"Authorization": f"Bearer {seeding.read_token(provider)}"}
    with httpx2.Client(
        base_url=seeding.get_origin(provider), headers=headers, trust_env=False
    ) as client:

        def measure_request(method, path):
            """Return the milliseconds until the response has no aria-busy element."""
            started_at = time.perf_counter()
            wait_until_blocking(lambda: "aria-busy" not in send_request(method, path).text)
            return f"{1000 * (time.perf_counter() - started_at):.0f}"

        def send_request(method, path):
            if (response := client.request(method, path, timeout=120)).is_error:
                sys.exit(f"{method} {path} returned {response.status_code}: {response.text[:300]}")
            return response

        benchmark.record_result(
            "GET /login, which starts the dashboard", f"{measure_request('GET', '/login')} ms"
        )
        as_json = ["/api/overview", *(f"/api{path}" for path in PAGES[1:])]
        for path in PAGES + as_json + DOWNLOADS:
            benchmark.record_result(
                f"GET {path}",
                f"{measure_request('GET', path)}, then {measure_request('GET', path)} ms",
            )
        case, offered = (
            f"/guard/cases/site-0010/{seeding.build_case(0).id}",
            inputs.build_offered_signature(10).id,
        )
        for label, path in (
            ("revoke", "/stations/site-0008"),
            ("reinstate", "/stations/site-0008"),
            ("accept", case),
            ("dismiss", case.replace("0010", "0020")),
            ("endorse", f"/guard/signatures/{offered}"),
            ("withdraw", f"/guard/signatures/{offered}"),
        ):
            benchmark.record_result(
                f"POST {label}", f"{measure_request('POST', f'/api{path}/{label}')} ms"
            )


def measure_station(benchmark):
    """A site with 120 days of 60 sessions and of 30 records sent, times the scale."""
    root, days = benchmark.root, 120 * benchmark.scale
    store, data = StationStore(root / "depot"), root / "depot.csv"
    inputs.write_sessions(data, 1, days, 60)
    measure_process(
        "-m", "csp_server", "invite", benchmark.provider_directory, "depot", "--out", root
    )
    flags = "--data", data, *TIMEZONE_FLAGS, "--invitation", root / "depot.invitation"
    with ChildProcesses(root / "station-logs") as children:
        benchmark.measure_provider_startup(children, "(new)")
        benchmark.measure_startup(
            children, "cs-client run", store.path, *flags, is_ready=store.forecast_file.exists
        )
    log = store.open_sent_log()
    for _ in range(30 * days):
        log.append_record("update", b"simulated", "a simulated record", now=time.time())
    benchmark.measure_command("cs-client inspect", data, *TIMEZONE_FLAGS)
    benchmark.measure_command("cs-client forecast", store.path)
    benchmark.measure_command(
        "cs-client statement", store.path, "--out", root / "s.html", variant="--out"
    )
    benchmark.measure_command("cs-client audit", store.path, "--sent", variant="--sent")
    benchmark.measure_command("cs-client audit", store.path)
    benchmark.measure_command("cs-client inspect", "--station", store.path, variant="--station")
    benchmark.measure_command("cs-client backup", store.path, root / "depot.zip")
    benchmark.measure_command("cs-client restore", root / "depot.zip", root / "restored-depot")
    benchmark.measure_command("cs-client discard", root / "restored-depot", data)
    with ChildProcesses(root / "leave-logs") as children:
        benchmark.measure_provider_startup(children, "(new)")
        benchmark.measure_command("cs-client leave", store.path)


def measure_files(benchmark):
    """5 sites with 200 days of 30 sessions, 30 sites to plan, and 6,000 flows to train on and
    100,000 to scan, times the scale."""
    root, scale = benchmark.root, benchmark.scale
    data, output_flags = root / "fleet.csv", ("--out", root / "out")
    inputs.write_sessions(data, 5 * scale, 200, 30)
    for program in PROGRAMS:
        benchmark.measure_command(program, "--help", variant="--help")
    benchmark.measure_command(
        "cs-client forecast", "--data", data, *TIMEZONE_FLAGS, variant="--data"
    )
    history = "--host=127.0.0.1", "--history", data, *TIMEZONE_FLAGS
    benchmark.measure_command("csp-server init", root / "second", *history, variant="--history")
    benchmark.measure_command(
        "csp-server demo", "--data", data, *TIMEZONE_FLAGS, "--out", root / "demo", "--exit"
    )
    benchmark.measure_command(
        "csp-server backtest", data, *TIMEZONE_FLAGS, "--days", 14, *output_flags
    )

    inputs.write_planning_files(root, [f"site-{number}" for number in range(30 * scale)])
    input_flags = "--forecast", root / "forecast.csv", "--prices", root / "prices" / "prices.csv"
    benchmark.measure_command(
        "csp-server plan", *input_flags, "--site", root / "sites", *output_flags
    )

    training_path, scan_path = root / "known.csv", root / "new.csv"
    traffic.generate_labelled_flows(
        normal=5000 * scale, flood=500 * scale, scan=500 * scale
    ).write_csv(training_path)
    traffic.generate_labelled_flows(1, normal=99_000 * scale, backup=1000 * scale).drop(
        "label"
    ).write_csv(scan_path)
    benchmark.measure_command("cs-client guard train", root / "guard", training_path)
    benchmark.measure_command(
        "cs-client guard scan", root / "guard", scan_path, "--out", root / "verdicts.csv"
    )


def measure_api(benchmark):
    """5 sites with 200 days of 30 sessions, 30 sites to plan, and 100 steps, times the scale."""
    root, data = benchmark.root, benchmark.root / "fleet.csv"
    inputs.write_sessions(data, 5 * benchmark.scale, 200, 30)
    inputs.write_planning_files(root, [f"site-{number}" for number in range(30 * benchmark.scale)])
    for name, script, *arguments in (
        ("read_demand", "chargefed.read_demand(argv[1], timezone=argv[2])", data, seeding.ZONE),
        (
            "forecast_demand",
            "chargefed.forecast_demand(argv[1], timezone=argv[2])",
            data,
            seeding.ZONE,
        ),
        (
            "plan_site",
            "chargefed.plan_site(*argv[1:])",
            root / "forecast.csv",
            root / "prices" / "prices.csv",
            root / "sites",
        ),
        ("SSGD", SSGD_SCRIPT, 100 * benchmark.scale),
    ):
        benchmark.measure_python(
            f"chargefed.{name}",
            "-c",
            f"import chargefed\nfrom sys import argv\n{script}",
            *arguments,
        )


def iterate_commands(name, command):
    if hasattr(command, "commands"):
        for word, subcommand in command.commands.items():
            yield from iterate_commands(f"{name} {word}", subcommand)
    else:
        yield name


def main():
    groups = {
        "files": measure_files,
        "api": measure_api,
        "station": measure_station,
        "provider": measure_provider,
    }
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"{name}: {group.__doc__}" for name, group in groups.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--scales", type=create_integer_parser(1), nargs="+", default=[1, 10], metavar="N"
    )
    parser.add_argument("--only", nargs="+", choices=groups, default=list(groups))
    options, rows = parser.parse_args(), defaultdict(list)
    print(parser.epilog, file=sys.stderr)
    for scale in options.scales:
        with tempfile.TemporaryDirectory() as root:
            benchmark = CommandBenchmark(Path(root), scale)
            benchmark.measure_init()
            for name, group in groups.items():
                if name in options.only:
                    group(benchmark)
        for label, cell in benchmark.cells.items():
            rows[label].append(cell)
    print("| | " + " | ".join(f"{scale}×" for scale in options.scales) + " |")
    print("|---" * (1 + len(options.scales)) + "|")
    for label, cells in rows.items():
        print(f"| `{label}` | {' | '.join(cells)} |")
    for program, (_, app) in PROGRAMS.items():
        for command in iterate_commands(program, typer.main.get_command(app)):
            if not any(f"{label} ".startswith(f"{command} ") for label in rows):
                print(f"Not timed: {command}", file=sys.stderr)


if __name__ == "__main__":
    run_interruptible(main)
