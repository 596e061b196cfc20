"""The subprocess of `DemandWatcher`: updates the history and writes every site's series."""

import sys
from typing import IO

from chargefed.runtime.clock import load_clock
from chargefed.runtime.errors import ChargefedError
from cs_client.sites.history.updating import update_history
from cs_client.sites.reader_protocol import ReadRequest, write_problems, write_series


def answer_request(request: ReadRequest, stream: IO[bytes], now: float) -> None:
    try:
        dataset, problems = update_history(request, now)
        write_series(stream, dataset.iterate_series() if dataset else (), request)
    except (ChargefedError, OSError) as error:
        write_problems(stream, [str(error)], is_complete=False)
    else:
        write_problems(stream, problems, is_complete=True)


if __name__ == "__main__":
    answer_request(
        ReadRequest.from_bytes(sys.stdin.buffer.read()), sys.stdout.buffer, load_clock().now()
    )
