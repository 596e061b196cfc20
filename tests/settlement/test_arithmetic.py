from datetime import date

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chargefed.demand.series import DemandSeries
from chargefed.planning.cost_share import Spreads, compute_cost_share
from chargefed.runtime.errors import InputError
from chargefed.runtime.market_calendar import MarketCalendar
from csp_server.federation.policy import Policy
from csp_server.federation.rewards import compute_budget, scale_awards
from csp_server.market.settlement import ImbalancePrices, build_baseline_bid, settle_day
from csp_server.market.settlement_checks import find_time_shift
from csp_server.market.tradable import to_tradable
from tests.dashboard.seeding import ZONE
from tests.settlement.seeding import DAY, build_profile, list_days, list_starts

CALENDAR = MarketCalendar(ZONE, 15)
seeds = st.integers(0, 2**32 - 1)


def test_a_quarter_hour_in_megawatts_is_rounded_to_the_nearest_lot():
    tradable = to_tradable(np.array([0, 12.4, 12.5, 80, 75]), 900, "MW", 0.1)

    assert tradable.quantity.tolist() == [0, 0, 0.1, 0.3, 0.3]
    assert tradable.remainder_kwh == pytest.approx([0, 12.4, -12.5, 5, 0])


@given(
    seeds, st.sampled_from([900, 1800, 3600]), st.sampled_from(["kWh", "MW"]), st.floats(0.001, 50)
)
def test_lots_and_remainder_add_up_to_the_bid(seed, step_s, unit, lot):
    bid = np.random.default_rng(seed).gamma(1, 400, 24)

    tradable = to_tradable(bid, step_s, unit, lot)

    assert tradable.quantity_kwh + tradable.remainder_kwh == pytest.approx(bid, abs=1e-5)
    assert np.abs(tradable.remainder).max() <= lot / 2 + 1e-6
    assert tradable.quantity / lot == pytest.approx(np.round(tradable.quantity / lot), abs=1e-5)


@pytest.mark.parametrize("lot", [0, -1, np.nan, np.inf])
def test_an_invalid_lot_is_refused(lot):
    with pytest.raises(InputError, match="the lot must be"):
        to_tradable(np.ones(2), 900, "MW", lot)


def test_dual_prices_penalise_both_sides_and_a_single_price_nets_them():
    position, meter, day_ahead = (
        np.array([1000.0, 1000]),
        np.array([1500.0, 500]),
        np.full(2, 100.0),
    )
    dual = ImbalancePrices(np.full(2, 140.0), np.full(2, 80.0))
    single = ImbalancePrices(np.full(2, 140.0), np.full(2, 140.0))

    assert settle_day(position, meter, dual.to_spreads(day_ahead)).costs.tolist() == [20, 10]
    assert settle_day(position, meter, single.to_spreads(day_ahead)).cost == 0
    assert settle_day(position, meter, single.to_spreads(day_ahead, 2)).cost == pytest.approx(2)
    assert dual.compute_charges(meter - position).tolist() == [70, -40]


def test_one_unknown_interval_leaves_the_totals_unknown():
    result = settle_day(np.ones(2), np.array([2, np.nan]), Spreads(30, 30))

    assert (result.cost, result.shortage_kwh, result.surplus_kwh) == (None, None, None)


@given(seeds)
def test_shares_add_up_to_the_pools_cost_and_none_exceeds_bidding_alone(seed):
    rng = np.random.default_rng(seed)
    delivered, submitted = rng.gamma(2, 5, (2, 6, 96))
    spreads = Spreads(*rng.uniform(0, 90, (2, 96)))
    pool = settle_day(submitted.sum(axis=0), delivered.sum(axis=0), spreads)

    shares = [
        compute_cost_share(*station, pool.imbalance_kwh, spreads)
        for station in zip(delivered, submitted, strict=True)
    ]

    assert sum(share.in_pool for share in shares) == pytest.approx(pool.cost)
    assert all(share.in_pool <= share.alone + 1e-9 for share in shares)


@pytest.mark.parametrize("level", [None, 0.5, 0.8])
def test_the_baseline_uses_only_similar_days_that_were_known_at_the_gate(level):
    days = list_days(date(2025, 5, 1), 45)
    kwh = np.random.default_rng(0).gamma(2, 5, (len(days), 96))
    meter = DemandSeries("meter", ZONE, 15, int(list_starts(days[0])[0]), kwh.ravel())
    known = kwh[[2 <= (DAY - day).days < 30 and day.weekday() < 5 for day in days]]

    expected = known.mean(axis=0) if level is None else np.quantile(known, level, axis=0)

    assert build_baseline_bid(meter, CALENDAR, DAY, level) == pytest.approx(expected)


@pytest.mark.parametrize("day", [date(2025, 3, 30), date(2025, 10, 26), date(2025, 10, 30)])
def test_the_baseline_follows_local_time_across_a_clock_change(day):
    starts = list_starts(*list_days(date(2025, 1, 1), 330))
    is_eight = np.isin(starts, [list_starts(one)[-64] for one in list_days(date(2025, 1, 1), 330)])
    meter = DemandSeries("meter", ZONE, 15, int(starts[0]), is_eight.astype(float))

    bid = build_baseline_bid(meter, CALENDAR, day, 0.5)

    assert np.flatnonzero(bid).tolist() == [len(list_starts(day)) - 64]


@given(seeds, st.sampled_from([-2, -1, 0, 1, 2, 7]))
def test_a_week_shows_a_time_shift_and_noise_shows_none(seed, hours):
    expected = build_profile(*list_days(DAY, 7))
    meter = np.roll(expected, 4 * hours) * np.random.default_rng(seed).gamma(
        25, 0.04, len(expected)
    )

    shift = find_time_shift(meter, expected, 900)

    assert (shift[0] if shift else 0) == hours


@given(st.lists(st.floats(0, 1000), min_size=1, max_size=30), st.floats(0, 1e6))
def test_scaled_awards_keep_their_proportions_within_the_budget(amounts, pool_kwh):
    unscaled = dict(enumerate(amounts))

    awards = scale_awards(unscaled, compute_budget(Policy(budget_share=0.02), pool_kwh))

    factor = min(1, 0.02 * pool_kwh / sum(amounts)) if sum(amounts) else 1
    assert sum(awards.values()) <= 0.02 * pool_kwh + 1e-9
    assert list(awards.values()) == pytest.approx([factor * kwh for kwh in amounts], abs=0.0011)


def test_the_lower_of_the_two_budgets_holds():
    assert compute_budget(Policy(), 1000) is None
    assert compute_budget(Policy(budget_share=0.02, budget_kwh=15), 1000) == 15
    assert compute_budget(Policy(budget_share=0.02, budget_kwh=25), 1000) == 20
