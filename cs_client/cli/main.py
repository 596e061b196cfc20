"""The `cs-client` command. Its modules import heavy libraries only inside commands."""

from chargefed.runtime.command import create_command_group, run_command
from cs_client.cli import audit, backup, forecast, guard, inspect, statement, station

app = create_command_group("Run a charging station's side of a Chargefed federation.")
for module in (station, forecast, inspect, statement, audit, backup, guard):
    app.add_typer(module.app)


def main() -> None:
    run_command(app)
