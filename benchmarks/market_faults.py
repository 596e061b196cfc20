"""Runs `csp-server` or `cs-client`, and kills the process at a chosen step of the market day.

    python -m benchmarks.market_faults FAULT_FILE csp_server|cs_client ARGUMENTS...

When the process reaches the step named in FAULT_FILE, it deletes the file and gets SIGKILL.
"""

import os
import runpy
import signal
import sys
import threading
from functools import wraps
from pathlib import Path

from chargefed.protocol.service_pb2 import Kind

STATION_STEPS = (
    "before AGGREGATION_KEY",
    "after AGGREGATION_KEY",
    "before MASKED_VECTOR",  # the seed is stored
    "after MASKED_VECTOR",
    "before MASK_SEED",  # the unmasking is stored
    "after MASK_SEED",
)
PROVIDER_STEPS = (
    "on AGGREGATION_KEY",
    "on MASKED_VECTOR",
    "before masked sum commit",
    "on MASK_SEED",
    "before sum commit",
    "before bid commit",
)


def kill_if_requested(fault_path, step):
    if fault_path.exists() and fault_path.read_text() == step:
        fault_path.unlink()
        os.kill(os.getpid(), signal.SIGKILL)


def instrument_station(fault_path):
    from cs_client.transport.connection import ProviderConnection

    send_message = ProviderConnection.send_message

    async def send_with_faults(self, message, summary):
        kill_if_requested(fault_path, f"before {Kind.Name(message.kind)}")
        is_sent = await send_message(self, message, summary)
        kill_if_requested(fault_path, f"after {Kind.Name(message.kind)}")
        return is_sent

    ProviderConnection.send_message = send_with_faults


def instrument_provider(fault_path):
    from csp_server.handlers.aggregation import Aggregator
    from csp_server.storage import aggregates, bids

    handle_message = Aggregator.handle_message

    async def handle_with_faults(self, connection, message):
        kill_if_requested(fault_path, f"on {Kind.Name(message.kind)}")
        await handle_message(self, connection, message)

    def kill_in_transaction(write, step):
        @wraps(write)
        def write_with_faults(db, content, *arguments):
            write(db, content, *arguments)
            if content:
                kill_if_requested(fault_path, step)

        return write_with_faults

    Aggregator.handle_message = handle_with_faults
    for module, name, step in [
        (aggregates, "add_masked_sums", "before masked sum commit"),
        (aggregates, "add_group_sums", "before sum commit"),
        (bids, "add_bid", "before bid commit"),
    ]:
        setattr(module, name, kill_in_transaction(getattr(module, name), step))


def stop_with_parent():
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main():
    fault_path, package = Path(sys.argv.pop(1)), sys.argv.pop(1)
    threading.Thread(target=stop_with_parent, daemon=True).start()
    (instrument_provider if package == "csp_server" else instrument_station)(fault_path)
    runpy.run_module(package, run_name="__main__")


if __name__ == "__main__":
    main()
