"""Generators of simulated traffic."""

import json
from datetime import UTC, datetime

import numpy as np
import polars as pl

START_TIMESTAMP = 1_800_000_000  # A multiple of two minutes.
FEATURE_OVERRIDES = {
    "normal": {},
    "flood": {"packets": 4000},
    "overload": {"limit": 90},
    "scan": {"errors": 30, "bytes": 40},
    "backup": {"bytes": 3e7, "seconds": 900},
}


def generate_flows(kind="normal", count=100, seed=0):
    rng = np.random.default_rng([seed, len(kind)])
    typical = {"packets": 40, "bytes": 3000, "seconds": 60} | FEATURE_OVERRIDES[kind]
    return pl.DataFrame(
        {
            **{
                k: typical[k] * rng.lognormal(0, 0.2, count)
                for k in ("packets", "bytes", "seconds")
            },
            "errors": rng.poisson(typical.get("errors", 0.3), count).astype(float),
            "limit": np.full(count, 90.0) if "limit" in typical else rng.choice([0.0, 16.0], count),
            "proto": rng.choice(["tcp", "udp"], count, p=[0.9, 0.1]),
        }
    )


def generate_labelled_flows(seed=0, **counts):
    parts = [
        generate_flows(kind, n, seed).with_columns(label=pl.lit(kind)) for kind, n in counts.items()
    ]
    return pl.concat(parts)


def format_ocpp_call(time, charger, action, payload=None, response=None):
    timestamp = datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%d %H:%M:%S,%f")[:-3]
    message_id = f"{time:.3f}"
    call = json.dumps([2, message_id, action, payload or {}])
    return (
        f"{timestamp} INFO ocpp {charger}: receive message {call}\n"
        f"{timestamp} INFO ocpp {charger}: send {json.dumps([3, message_id, response or {}])}\n"
    )


def generate_ocpp_log(window_count, start=START_TIMESTAMP, seed=0):
    """Return the log of two chargers that send heartbeats and meter values."""
    rng, lines = np.random.default_rng(seed), []
    for window in range(window_count):
        for charger in ("CP1", "CP2"):
            actions = ["Heartbeat"] * rng.integers(1, 3) + ["MeterValues"] * rng.integers(0, 4)
            for second, action in enumerate(actions):
                lines.append(format_ocpp_call(start + 120 * window + second, charger, action))
    return "".join(lines)


def generate_ocpp_burst(start, action, count, charger="CP1"):
    return "".join(format_ocpp_call(start + index / 10, charger, action) for index in range(count))
