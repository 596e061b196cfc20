"""The `csp-server` command. Its modules import heavy libraries only inside commands."""

from chargefed.runtime.command import create_command_group, run_command
from csp_server.cli import (
    admin,
    backtest,
    demo,
    energy,
    guard,
    operations,
    portfolio,
    provider,
    rewards,
    settlement,
)

app = create_command_group("Run the charging provider's side of a Chargefed federation.")
for commands in (
    demo,
    provider,
    admin,
    rewards,
    settlement,
    backtest,
    energy,
    portfolio,
    guard,
    operations,
):
    app.add_typer(commands.app)


def main() -> None:
    run_command(app)
