"""The only source of wall-clock time. Timeouts use the monotonic clock and do not need this."""

import asyncio
import os
import time
from pathlib import Path

SIMULATED_CLOCK_VARIABLE = "CHARGEFED_SIMULATED_CLOCK"


class Clock:
    """The system's clock. Timestamps are seconds since 1970 in UTC."""

    poll_interval_s = 10.0

    def now(self) -> float:
        return time.time()

    async def sleep_until(self, timestamp: float) -> None:
        """Read the clock every `poll_interval_s`, because it can jump during the wait."""
        while (remaining_s := timestamp - self.now()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(min(remaining_s, self.poll_interval_s))


class SimulatedClock(Clock):
    """The system's clock plus an offset, which processes share through the file at `path`."""

    poll_interval_s = 0.05

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def environment(self) -> dict[str, str]:
        """The variables with which `load_clock` returns this clock in a child process."""
        return {SIMULATED_CLOCK_VARIABLE: str(self.path)}

    def now(self) -> float:
        return super().now() + float(self.path.read_text())

    def set_time(self, timestamp: float) -> None:
        """Create the offset file, or replace it so that no reader sees a partial one."""
        temporary = self.path.with_name(f".{self.path.name}.{os.getpid()}")
        temporary.write_text(repr(timestamp - super().now()))
        temporary.replace(self.path)

    def advance(self, duration_s: float) -> None:
        self.set_time(self.now() + duration_s)


SYSTEM_CLOCK = Clock()


def load_clock() -> Clock:
    """The clock of this process. Only entry points call this; they pass the result on."""
    path = os.environ.get(SIMULATED_CLOCK_VARIABLE)
    return SimulatedClock(Path(path)) if path else SYSTEM_CLOCK
