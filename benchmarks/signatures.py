"""Time verifying many stations' signatures one by one, in one batch, and as the provider does."""

import argparse
import json
import time

from resource_usage import create_integer_parser

from chargefed.security.identity import Identity, MasterKey
from chargefed.security.signing import SignedMessage, Signer, verify_batch, verify_signature
from csp_server.rpc.verifier import MAX_BATCH_SIZE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stations", type=create_integer_parser(1), default=1000)
    station_count, master_key, batch = parser.parse_args().stations, MasterKey.generate(), []
    for index in range(station_count):
        identity = Identity.generate("federation", "station", f"station-{index}", 2**32)
        signature = Signer(identity, master_key.extract_signing_key(identity)).sign_message(
            b"hello"
        )
        batch.append(SignedMessage(identity, b"hello", signature))
    public, results = master_key.public, {"stations": station_count}
    for name, verify_all in {
        "one_by_one_cpu_s": lambda: [verify_signature(public, signed) for signed in batch],
        "batch_cpu_s": lambda: verify_batch(public, batch),
        "providers_batches_cpu_s": lambda: [
            valid
            for offset in range(0, station_count, MAX_BATCH_SIZE)
            for valid in verify_batch(public, batch[offset : offset + MAX_BATCH_SIZE])
        ],
    }.items():
        started_at = time.process_time()
        if not all(verify_all()):
            raise SystemExit("a valid signature was rejected")
        results[name] = round(time.process_time() - started_at, 4)
    for ratio, name in (("ratio", "batch"), ("providers_ratio", "providers_batches")):
        results[ratio] = round(results["one_by_one_cpu_s"] / results[f"{name}_cpu_s"], 1)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
