"""A temporary PostgreSQL server."""

import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg
from tenacity import RetryError, Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from csp_server.simulation.processes import find_free_ports

# PostgreSQL refuses to run as root.
OWNER = "postgres" if os.geteuid() == 0 else None
START_TIMEOUT_S = 60


def find_postgres_bin_directory():
    """Return the directory of the server binaries, which is not on PATH on Debian."""
    debian_paths = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb = shutil.which("initdb") or (debian_paths and debian_paths[-1])
    return Path(initdb).resolve().parent if initdb else None


def create_server_directory():
    """Create a temporary directory owned by `OWNER`, who cannot access pytest's directories."""
    directory = Path(tempfile.mkdtemp(prefix="chargefed-"))
    if OWNER:
        shutil.chown(directory, OWNER)
    return directory


class PostgresCluster:
    """Listens on `host`. `prefix` is a wrapper command that enters a network namespace."""

    def __init__(self, host="127.0.0.1", prefix=()):
        self._host, self._prefix, self._port = host, prefix, find_free_ports()
        self._password = os.urandom(12).hex()
        self.url = f"postgresql://postgres:{self._password}@{host}:{self._port}/postgres"

    def __enter__(self):
        self._directory, self._process = create_server_directory(), None
        self.local_url = self.url.replace(f"{self._host}:{self._port}/postgres", "/postgres")
        self.local_url += f"?host={self._directory}&port={self._port}"
        try:
            (self._directory / "password").write_text(self._password)
            flags = "--no-sync", "--auth=scram-sha-256", "--pwfile=password", "--locale=C"
            initdb = self._build_command("initdb", "-Ddata", "-Upostgres", "-EUTF8", *flags)
            subprocess.run(initdb, cwd=self._directory, check=True, capture_output=True)
            (self._directory / "data/pg_hba.conf").write_text(
                "local all all scram-sha-256\nhost all all all scram-sha-256\n"
            )
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self._directory)

    def start(self):
        flags = "-Ddata", "-h", self._host, "-p", str(self._port), "-k", str(self._directory)
        with (self._directory / "log").open("ab") as log:
            # -F disables fsync, which is safe because tests crash only the server process.
            command = [*self._prefix, *self._build_command("postgres", *flags, "-F")]
            self._process = subprocess.Popen(command, cwd=self._directory, stdout=log, stderr=log)
        retrying = Retrying(
            retry=retry_if_exception_type(psycopg.OperationalError),
            stop=stop_after_delay(START_TIMEOUT_S),
            wait=wait_fixed(0.1),
        )
        try:
            retrying(psycopg.connect, self.local_url).close()
        except RetryError as error:
            log_text = (self._directory / "log").read_text()
            raise RuntimeError(f"PostgreSQL did not start: {log_text}") from error

    def crash(self):
        """Stop without a checkpoint, so that the next start runs WAL recovery."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()

    def _build_command(self, program, *arguments):
        setpriv_command = ["setpriv", f"--reuid={OWNER}", f"--regid={OWNER}", "--init-groups"]
        return [
            *(setpriv_command if OWNER else []),
            str(find_postgres_bin_directory() / program),
            *arguments,
        ]
