from datetime import date

from benchmarks.market_month import run_month


def test_four_market_days_with_kills_a_joiner_a_revocation_and_a_clock_change(tmp_path):
    """`run_month` asserts one unchanged bid a day, the settlement, and that nothing leaked."""
    results = run_month(tmp_path, date(2026, 10, 23), day_count=4, seed=0)

    assert (results["frozen_bids"], results["kills"]) == (4, 3)
    assert results["day_lengths_hours"] == [24, 25]
    assert results["patterns_not_found"] > 40
