"""A short, seeded version of benchmarks/chaos.py."""

import os
import shutil

import pytest

from benchmarks.chaos import run_chaos
from benchmarks.chaos_faults import Fault, generate_bursts
from benchmarks.hosts import REQUIRED_PROGRAMS


def test_schedule_depends_only_on_the_seed():
    assert list(generate_bursts(200, 1)) == list(generate_bursts(200, 1))
    assert list(generate_bursts(200, 1)) != list(generate_bursts(200, 2))
    assert sum(map(len, generate_bursts(200, 1))) == 200


def test_faults_lose_no_award_revocation_or_bid(tmp_path, postgres_programs):
    if os.geteuid() or not all(map(shutil.which, REQUIRED_PROGRAMS)):
        pytest.skip("needs root, iproute2, nftables, vde-switch and vde-wirefilter")
    # The last burst guarantees the kinds of fault that a short schedule may lack.
    last_burst = [Fault("restore", "backup", 0, 0, 0), Fault("clock", "all", 0.5, 2, 4)]

    run = run_chaos(tmp_path, [*generate_bursts(8, seed=0), last_burst], station_count=3, seed=0)

    assert run.inconsistencies == []
    for name in ("revocations", "market days", "rounds lost in restores", "entries recovered"):
        assert run.counts[name], name
