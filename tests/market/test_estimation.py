from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import pytest
from pytest import approx

from chargefed.protocol.market_messages import Declaration, PlannedShift
from chargefed.runtime.market_calendar import MarketCalendar
from chargefed.secure_aggregation.provider_state import GroupSum
from csp_server.market.estimation import estimate_pool
from csp_server.market.members import PoolMember
from csp_server.market.portfolio import (
    build_portfolio,
    create_memory_loader,
    create_memory_sum_loader,
)
from csp_server.market.settings import MarketSettings
from csp_server.market.sizes import AcceptedSize, update_size
from tests.support.market import DAY, ZONE, make_forecast

PEERS = [make_forecast("a", 10), make_forecast("b", 20), make_forecast("c", 30)]
LAST_WEEK = DAY - timedelta(days=7)


def make_portfolio(forecasts, names=None, *, day=DAY, market=None, dequeued=(), limits_kw=None):
    members = [
        PoolMember(name, is_dequeued=name in dequeued, limit_kw=(limits_kw or {}).get(name))
        for name in names or sorted({f.site_id for f in forecasts})
    ]
    return make_pool_portfolio(members, forecasts=forecasts, day=day, market=market)


def make_pool_portfolio(members, sums=(), forecasts=(), *, day=DAY, market=None):
    calendar = MarketCalendar(ZONE, 60)
    loaders = create_memory_loader(forecasts), create_memory_sum_loader(sums)
    pool = estimate_pool(day, calendar, members, *loaders)
    return build_portfolio(day, calendar, pool, market or MarketSettings())


def make_members(group_id=0, **kwh):
    """Each keyword is a station's usual kWh per hour."""
    return [
        PoolMember(name, "aggregate", 1, 168 * x, 168 * x, "ok", group_id)
        for name, x in kwh.items()
    ]


def make_sum(members, kwh, day=DAY, variance=1):
    sizes = {member.station_id: member.declared_kwh for member in members}
    cumulants = np.array([np.full(24, float(kwh)), np.full(24, variance), np.zeros(24)])
    return GroupSum(day, ZONE, repr((day, sizes)).encode(), sizes, cumulants)


def get_estimate_bases(portfolio):
    return {share.name: share.basis for share in portfolio.shares if share.is_estimated}


def test_means_are_additive_and_the_band_is_narrower_than_the_summed_bands():
    portfolio = make_portfolio(PEERS)
    assert portfolio.mean == approx(60)
    assert np.ptp(portfolio.quantiles) < 0.8 * np.ptp(sum(f.quantiles for f in PEERS))
    assert not portfolio.estimated.any()
    assert portfolio.is_ready


def test_sums_and_individual_forecasts_add_up_and_only_the_latter_have_a_kwh():
    group = make_members(x=1, y=3)
    portfolio = make_pool_portfolio([*group, PoolMember("a")], [make_sum(group, 5)], PEERS)
    assert portfolio.mean == approx(15)
    assert [share.kwh for share in portfolio.shares] == [None, None, approx(240)]


def test_absent_station_gets_the_pool_shape_and_an_absent_group_its_last_same_weekday():
    present, absent = make_members(0, a=1, b=3, c=2), make_members(1, d=5, e=5)
    sums = [
        make_sum(present[:2], 6),
        make_sum(present, 1, LAST_WEEK),
        make_sum(absent, 7, LAST_WEEK),
        make_sum(absent, 30, DAY - timedelta(days=1)),
    ]
    portfolio = make_pool_portfolio(present + absent, sums)
    assert get_estimate_bases(portfolio) == dict.fromkeys("cde", "missing")
    assert (portfolio.mean, portfolio.estimated) == (approx(6 + 3 + 7), approx(3 + 7))
    assert portfolio.has_usable_forecast
    assert not portfolio.is_ready


@pytest.mark.parametrize("kwh", [1e12, -1e12, 6000, -200, 0, np.resize([50_000, -48_000], 24)])
def test_implausible_sum_is_replaced_by_the_last_same_weekday(kwh):
    group = make_members(a=500, b=500)
    spoiled = make_sum(group, 0)
    spoiled.cumulants[0] = kwh
    portfolio = make_pool_portfolio(group, [spoiled, make_sum(group, 900, LAST_WEEK)])
    assert get_estimate_bases(portfolio) == dict.fromkeys("ab", "rejected")
    assert portfolio.mean == approx(900)


def test_spoiled_variance_is_limited():
    group = make_members(a=5, b=5)
    portfolio = make_pool_portfolio(group, [make_sum(group, 10, variance=1e11)])
    assert portfolio.quantiles.max() < 2 * 24 * 10


def test_revoked_member_is_removed_from_its_sum_by_size():
    group = make_members(a=1, b=1, c=2)
    assert make_pool_portfolio(group[:2], [make_sum(group, 8)]).mean == approx(4)


def test_station_that_shares_nothing_is_not_in_the_bid():
    group = make_members(a=1, b=1)
    portfolio = make_pool_portfolio([*group, PoolMember("c", "none")], [make_sum(group, 2)], PEERS)
    assert (portfolio.mean, len(portfolio.shares)) == (approx(2), 2)


@pytest.mark.parametrize(("declared_kwh", "sum_kwh"), [(40, 50), (10_000, 20)])
def test_only_the_former_size_is_bought_until_the_new_one_is_accepted(declared_kwh, sum_kwh):
    group = make_members(a=10, b=declared_kwh)
    sums = [make_sum(group, sum_kwh)]
    pending = make_pool_portfolio([group[0], replace(group[1], accepted_kwh=1680)], sums)
    assert pending.mean == approx(20)
    assert "accept-size" in pending.shares[1].note
    assert make_pool_portfolio(group, sums).mean == approx(sum_kwh)


def test_size_cannot_triple_in_steps_or_start_far_above_all_others():
    def declare(weekly_kwh, status="ok"):
        return Declaration(mode="aggregate", timezone=ZONE, weekly_kwh=weekly_kwh, status=status)

    size = AcceptedSize()
    for declared_kwh, expected_kwh in [
        (0, 0),
        (1000, 1000),
        (2900, 2900),
        (3000, 2900),
        (8000, 2900),
        (10, 10),
        (2000, 2000),
    ]:
        size = update_size(size, declare(declared_kwh), 500)
        assert size.accepted_kwh == expected_kwh
    assert update_size(AcceptedSize(), declare(1e9), 500).accepted_kwh == 500
    assert update_size(size, declare(0, "no-forecast"), 500) == size
    guess = update_size(AcceptedSize(), declare(200, "no-history"), 500)
    assert update_size(guess, declare(5000), 500).accepted_kwh == 5000


def test_individual_bid_covers_the_planned_import():
    def get_mean(day, kwh):
        member = PoolMember("a", planned_shift=PlannedShift(day=day, kwh=kwh))
        return make_pool_portfolio([member], forecasts=PEERS).mean

    assert get_mean(DAY, [5, -5] * 12) == approx([15, 5] * 12)
    assert get_mean(LAST_WEEK, [5, -5] * 12) == approx(10)
    assert get_mean(DAY, [1e6] * 24) == approx(10)


def test_site_limit_in_the_wrong_unit_does_not_cut_the_bid():
    member = PoolMember("a", accepted_kwh=168 * 200, limit_kw=0.4)
    assert make_pool_portfolio([member], forecasts=[make_forecast("a", 200)]).mean == approx(200)


def test_sites_with_zero_deciles_contribute_their_means_to_the_bid():
    sparse_forecasts = [
        replace(make_forecast(f"s{n}", 0), mean=np.full(24, 0.1)) for n in range(200)
    ]
    assert make_portfolio(sparse_forecasts).bid == approx(20, rel=0.1)


def test_bid_quantile_follows_the_imbalance_prices():
    portfolio = make_portfolio(
        PEERS, market=MarketSettings(shortage_per_mwh=80, surplus_per_mwh=20)
    )
    assert portfolio.bid == approx(portfolio.quantiles[:, 7])


def test_missing_forecast_is_estimated_from_the_same_weekday_or_from_peers():
    earlier = [
        make_forecast("d", 7 * age_days, day=DAY - timedelta(days=age_days)) for age_days in (1, 7)
    ]
    portfolio = make_portfolio([*PEERS, *earlier], list("abcde"))
    assert get_estimate_bases(portfolio) == {"d": "missing", "e": "missing"}
    assert portfolio.estimated == approx(49 + 20)
    assert portfolio.mean == approx(60 + 49 + 20)


def test_stale_and_dequeued_sites_are_flagged_and_dequeued_totals_are_clipped():
    others = [make_forecast("d", 5, status="stale"), make_forecast("e", 250)]
    portfolio = make_portfolio([*PEERS, *others], dequeued={"e"})
    assert get_estimate_bases(portfolio) == {"d": "stale", "e": "dequeued"}
    assert portfolio.estimated == approx(5 + 30)


@pytest.mark.parametrize("kwh", [5000, 1e9, np.inf, np.nan])
def test_implausible_forecast_does_not_change_the_bid_even_if_repeated(kwh):
    with np.errstate(invalid="ignore"):
        implausible = [
            make_forecast("d", kwh, day=DAY - timedelta(days=age_days)) for age_days in range(15)
        ]
    portfolio = make_portfolio([*PEERS, *implausible])
    assert get_estimate_bases(portfolio) == {"d": "rejected"}
    assert portfolio.bid == approx(make_portfolio(PEERS, list("abcd")).bid)


def test_spike_is_rejected_but_recovery_after_a_holiday_is_accepted():
    def make_history(busy_days):
        days = {
            DAY - timedelta(days=age_days): 200 if age_days in busy_days else 8
            for age_days in range(15)
        }
        return [make_forecast("d", kwh, day=day) for day, kwh in days.items()]

    spike = make_portfolio([*PEERS, *make_history({0})])
    assert (get_estimate_bases(spike), spike.mean) == ({"d": "rejected"}, approx(68))
    assert not get_estimate_bases(make_portfolio([*PEERS, *make_history({0, 10, 11, 12})]))


def test_site_limit_accepts_a_large_site_and_rejects_an_overstated_one():
    fleet = [*PEERS, make_forecast("large", 2000), make_forecast("small", 400)]
    assert not get_estimate_bases(make_portfolio(fleet[:4], limits_kw={"large": 3000}))
    assert get_estimate_bases(make_portfolio(fleet, limits_kw={"large": 3000, "small": 22})) == {
        "small": "rejected"
    }


def test_other_time_zones_and_clock_changes_are_aligned():
    london = make_forecast("a", np.arange(24), zone="Europe/London")
    assert make_portfolio([london]).mean == approx(np.roll(np.arange(24), 1))
    last_week = make_forecast("a", np.arange(24), day=date(2025, 10, 19))
    assert make_portfolio([last_week], day=date(2025, 10, 26)).mean[:5] == approx([0, 1, 2, 2, 3])


@pytest.mark.parametrize("site_ids", [[], ["a"]])
def test_portfolio_without_forecasts_is_not_usable(site_ids):
    assert not make_portfolio([], site_ids).has_usable_forecast
