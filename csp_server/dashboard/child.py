"""The dashboard's process. It exits as soon as the provider's pipe closes."""

import gc
import json
import os
import socket
import sys
import threading
import time
from pathlib import Path

NICENESS = 10
STALE_METRICS_S = 10


class ProviderPipe:
    """Reads the settings, and then the metrics, from standard input."""

    def __init__(self) -> None:
        self.settings = sys.stdin.readline()
        self._latest_metrics = "", -float("inf")
        threading.Thread(target=self._read_metrics, daemon=True).start()

    def get_metrics(self) -> str | None:
        """None after `STALE_METRICS_S` without an update, so a hung provider fails its scrape."""
        text, received_at = self._latest_metrics
        return text if time.monotonic() - received_at < STALE_METRICS_S else None

    def _read_metrics(self) -> None:
        try:
            for line in sys.stdin:
                self._latest_metrics = json.loads(line), time.monotonic()
        finally:
            os._exit(0)  # Immediately, since a restarted provider needs the port.


def main(directory: Path, descriptor: int) -> None:
    os.nice(NICENESS)
    pipe = ProviderPipe()

    # Deferred so that the provider's exit is detected while these load.
    import uvicorn

    from chargefed.runtime.clock import load_clock
    from chargefed.runtime.logs import configure_logs
    from csp_server.dashboard.app import build_app
    from csp_server.paths import DATABASE_FILE, SECRETS_FILE
    from csp_server.provider import Provider, Secrets
    from csp_server.settings import Settings
    from csp_server.storage.database import Database

    configure_logs()
    # The provider's settings, not the file's, and no query yet: metrics must outlive the database.
    settings = Settings.model_validate_json(pipe.settings)
    database = Database(settings.database_url or directory / DATABASE_FILE)
    secrets = Secrets.load(directory / SECRETS_FILE)
    provider = Provider(directory, settings, secrets, database, load_clock())
    config = uvicorn.Config(
        build_app(provider, pipe.get_metrics),
        log_level="critical",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        lifespan="off",
        ws="none",
        limit_concurrency=500,
    )
    gc.freeze()
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
