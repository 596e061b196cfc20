"""The round benchmark runs the real provider, and rejects a baseline with other settings."""

import json
import subprocess
import sys
from pathlib import Path

SCRIPT_PATH = Path(__file__).resolve().parents[2] / "benchmarks" / "rounds.py"


def test_benchmark_reports_figures_but_no_ratio_to_a_baseline_with_other_settings():
    baseline = json.dumps(
        {"clients": 3, "params": 1000, "rounds": 9, "warmup": 1, "wire_bytes_per_client_round": 1}
    )
    flags = "--stations=2", "--params=1000", "--rounds=2", "--warmup=1", "--restart"
    command = [sys.executable, SCRIPT_PATH, *flags, "--rival", f"echo '{baseline}'"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert result.stderr.partition("its settings differ: ")[2].strip().split("; ") == [
        "stations is 3, expected 2",
        "station_processes is not reported, expected 2",
        "rounds is 9, expected 2",
        "only one of the runs went through the byte-counting proxy of --wire",
    ]
    assert result.returncode == 1
    figures = json.loads(result.stdout.splitlines()[-1])
    assert figures["fewest_accepted"] == 2
    for name in ("median_s_per_round", "server_cpu_s_per_round", "server_peak_rss_mb"):
        assert figures[name] > 0
    assert figures["all_authenticated_after_restart_s"] > 0
    assert not any(name.startswith("rival_over") for name in figures)
