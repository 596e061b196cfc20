"""The `liars` and `game` parts of benchmarks/guard.py. Peers and payoffs are simulated."""

import itertools
import random
import time
from dataclasses import replace

import numpy as np
import polars as pl

from chargefed.protocol.detection_rules import NORMAL, Condition, Signature
from cs_client.guard.detection.signature_mining import match_signature, mine_signature
from cs_client.guard.detection.training import train_model
from cs_client.guard.flows import LABEL, sample_rows
from cs_client.guard.peers.game import (
    MIN_RATE_STEPS,
    RATE_STEPS,
    AuditPayoffs,
    solve_audit_rates,
)
from cs_client.guard.peers.neighbours import NeighbourRegistry

STATION_COUNT = 20
PERIOD_COUNT = 120
MEASURED_PERIODS = (0, 2, 10, 30, PERIOD_COUNT - 1)
NEW_ATTACK = "doc"


def generate_false_signatures(
    benign: pl.DataFrame, low: float, high: float, rng
) -> list[Signature]:
    """Return 300 signatures that each match a fraction from `low` to `high` of `benign`."""
    signatures = []
    while len(signatures) < 300:
        name = rng.choice(benign.columns)
        start = rng.uniform(0, 1 - low)
        limits = np.quantile(benign[name], [start, min(start + rng.uniform(low, high), 1)])
        condition = Condition(feature=name, min=limits[0], max=limits[1])
        signature = Signature(attack=f"false-{len(signatures)}", conditions=(condition,))
        if low <= match_signature(signature, benign).mean() <= high:
            signatures.append(signature)
    return signatures


def measure_peer_audits(train: pl.DataFrame, test: pl.DataFrame) -> None:
    """Train each station on 400 benign flows. Only station 0 has a signature for NEW_ATTACK."""
    rng = np.random.default_rng(0)
    rows = {key: part for (key,), part in train.partition_by(LABEL, as_dict=True).items()}
    benign_by_station = [sample_rows(rows[NORMAL], 400, seed) for seed in range(STATION_COUNT)]
    models = [
        train_model("table", station, seed=seed) for seed, station in enumerate(benign_by_station)
    ]
    benign_by_station = [station.drop(LABEL) for station in benign_by_station]
    benign, attack = (test.filter(pl.col(LABEL) == label) for label in (NORMAL, NEW_ATTACK))

    def mine_signatures(family: str, station: int, seed: int) -> list[Signature]:
        signature = mine_signature(
            family, sample_rows(rows[family], 20, seed).drop(LABEL), benign_by_station[station]
        )
        return [signature] if signature else []

    others = sorted(set(rows) - {NORMAL, NEW_ATTACK})
    valid_signatures = [
        [
            s
            for index in range(6)
            for s in mine_signatures(others[index % len(others)], station, station * 9 + index)
        ]
        for station in range(STATION_COUNT)
    ]
    valid_signatures[0] = mine_signatures(NEW_ATTACK, 0, 0) + valid_signatures[0]
    pooled = rows[NORMAL].drop(LABEL)
    match_all, broad = (
        generate_false_signatures(pooled, 0.9, 1, rng),
        generate_false_signatures(pooled, 0.05, 0.3, rng),
    )
    narrow = generate_false_signatures(pooled, 0.002, 0.01, rng)

    def build_offer(
        station: int, period: int, is_malicious: bool, stealthy: bool
    ) -> list[Signature]:
        def sample_signatures(pool, count):
            return [pool[index] for index in rng.choice(len(pool), count)]

        if not is_malicious:
            return valid_signatures[station][: 1 + period // 10]
        if stealthy:
            return narrow[station * 15 : station * 15 + 16]
        return [
            sample_signatures(match_all, 1),
            sample_signatures(broad, 3),
            # One false signature among valid ones.
            sample_signatures(broad, 1) + valid_signatures[station],
            sample_signatures(broad, 1000),  # Far more than an offer may hold.
        ][station % 4]

    for count, stealthy in [(0, False), (6, False), (18, False), (18, True)]:
        honest, audit_rng = range(STATION_COUNT - count), random.Random(count)
        registries = [NeighbourRegistry() for _ in honest]
        false_alarms = []
        for period in range(PERIOD_COUNT):
            offers = {
                str(s): build_offer(s, period, s not in honest, stealthy)
                for s in range(STATION_COUNT)
            }
            for station, registry in enumerate(registries):
                registry.update_offers(
                    {name: offers[name] for name in offers if name != str(station)}
                )
            if period in MEASURED_PERIODS:
                scans = [
                    models[s].scan_flows(benign, (), *registries[s].list_active_signatures())
                    for s in honest
                ]
                false_alarms.append(np.mean([(r["verdict"] != NORMAL).mean() for r in scans]))
            for station, registry in enumerate(registries):
                registry.run_audits(benign_by_station[station], audit_rng, period)
        blocks = [
            (int(name) in honest, neighbour.blocked_at)
            for registry in registries
            for name, neighbour in registry.by_station.items()
            if neighbour.blocked_at is not None
        ]
        honest_blocks = sum(is_honest for is_honest, _ in blocks)
        last_block_period = max((at + 1 for _, at in blocks), default=0)
        recalls = [
            (
                models[s].scan_flows(attack, (), *registries[s].list_active_signatures())["verdict"]
                == NEW_ATTACK
            ).mean()
            for s in honest[1:]
        ]
        print(
            f"  {count} {'stealthy ' * stealthy}malicious: {len(blocks) - honest_blocks} of "
            f"{count * len(honest)} malicious peers blocked within {last_block_period} periods, "
            f"{honest_blocks} honest; false alarms {false_alarms[-1]:.2%} "
            f"(worst {max(false_alarms):.2%}); new attack recall at other stations "
            f"{np.mean(recalls):.1%} (min {min(recalls):.1%})",
            flush=True,
        )


def generate_payoffs(rng: np.random.Generator) -> AuditPayoffs:
    return AuditPayoffs(
        malicious_probability=rng.uniform(0, 0.1),
        rational_probability=rng.uniform(0.2, 0.9),
        gain=rng.uniform(0.5, 4),
        penalty=rng.uniform(5, 20),
        detection_rate=rng.uniform(0.7, 1),
        miss_cost=float(np.exp(rng.uniform(np.log(2), np.log(50)))),
    )


def measure_audit_game() -> None:
    rng, max_difference = np.random.default_rng(0), 0.0
    grid = np.arange(MIN_RATE_STEPS, RATE_STEPS + 1) / RATE_STEPS
    all_plans = np.array(list(itertools.product(grid, repeat=3)))
    for _ in range(100):
        payoffs, budget = [generate_payoffs(rng) for _ in range(3)], rng.uniform(0.06, 2)
        plans = all_plans[all_plans.sum(axis=1) <= budget]
        best = sum(s.compute_utility(plans[:, i]) for i, s in enumerate(payoffs)).max()
        utility = sum(
            s.compute_utility(r)
            for s, r in zip(payoffs, solve_audit_rates(payoffs, budget), strict=True)
        )
        max_difference = max(max_difference, abs(best - utility))
    print(
        f"  against brute force, 100 games of 3 neighbours: largest difference {max_difference:.1e}"
    )
    payoffs, start = [generate_payoffs(rng) for _ in range(32)], time.process_time()
    for _ in range(20):
        solve_audit_rates(payoffs, 4.8)
    print(f"  32 neighbours: {(time.process_time() - start) / 20 * 1000:.1f} ms")

    def compute_total_loss(payoffs, rates) -> float:
        return sum(float(s.compute_loss(rate)) for s, rate in zip(payoffs, rates, strict=True))

    for mean_rate in (0.05, 0.1, 0.15, 0.2, 0.3, 0.5):
        ratios = []
        for _ in range(100):
            payoffs = [generate_payoffs(rng) for _ in range(STATION_COUNT - 1)]
            budget, uniform = (
                mean_rate * len(payoffs),
                compute_total_loss(payoffs, [mean_rate] * len(payoffs)),
            )
            estimated = [replace(s, gain=1.5 * s.gain * rng.uniform(0.67, 1.5)) for s in payoffs]
            plans = solve_audit_rates(payoffs, budget), solve_audit_rates(estimated, budget)
            ratios.append([compute_total_loss(payoffs, plan) / uniform for plan in plans])
        exact_ratios, estimated_ratios = np.transpose(ratios)
        print(
            f"  budget {mean_rate:.2f} per neighbour: loss against uniform audits "
            f"{exact_ratios.mean():.2f} "
            f"(at most half in {np.mean(exact_ratios <= 0.5):.0%} of games); "
            f"with gains misjudged by up to 1.5 times {estimated_ratios.mean():.2f}"
        )
