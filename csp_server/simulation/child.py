"""Entry point of a demo process: the provider, an honest station or the poisoner.

It terminates on EOF on standard input, so a killed parent leaves no orphans.
"""

import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any


def main() -> None:
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    role = sys.argv.pop(1)
    if role == "poisoner":
        _run_poisoner(*sys.argv[1:])
    else:
        import runpy

        runpy.run_module(role, run_name="__main__")


def _stop_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _run_poisoner(station_directory: str, data: str, timezone: str, invitation: str) -> None:
    from chargefed.runtime.clock import load_clock
    from chargefed.runtime.logs import configure_logs
    from cs_client.station import run_station
    from cs_client.storage.settings import RunOptions
    from cs_client.storage.station_store import StationStore
    from cs_client.training.learner_factory import open_learner
    from csp_server.simulation.attacks import Poisoner

    def create_poisoner(*arguments: Any) -> Any:
        return Poisoner(open_learner(*arguments))

    configure_logs()
    options = RunOptions(data=(Path(data),), timezone=timezone, invitation=Path(invitation))
    run_station(StationStore(Path(station_directory)), options, load_clock(), create_poisoner)


if __name__ == "__main__":
    main()
