import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from chargefed.forecasting.day_forecast import QUANTILE_LEVELS
from chargefed.secure_aggregation.cumulants import (
    MEAN,
    THIRD_CUMULANT,
    VARIANCE,
    compute_quantiles,
    compute_site_cumulants,
)
from chargefed.secure_aggregation.noise import add_noise, compute_noise_ratio
from cs_client.privacy.noise import SeededNoise


def build_gamma_cumulants(shape, interval_count=1):
    deciles = np.tile(stats.gamma.ppf(QUANTILE_LEVELS, shape), (interval_count, 1))
    return compute_site_cumulants(np.full(interval_count, float(shape)), deciles)


def sample_noise(cumulants, list_size=2, size_share=0.5, count=2000):
    source = SeededNoise(0)
    noisy = [
        add_noise(cumulants, list_size=list_size, size_share=size_share, noise_source=source)
        for _ in range(count)
    ]
    return np.array(noisy) - cumulants


@pytest.mark.parametrize(("shape", "site_count"), [(1, 1), (1, 4), (3, 2), (2, 30)])
def test_summed_cumulants_give_the_deciles_of_the_sum(shape, site_count):
    (deciles,) = compute_quantiles(site_count * build_gamma_cumulants(shape), QUANTILE_LEVELS)

    expected = stats.gamma(shape * site_count)
    assert deciles == pytest.approx(expected.ppf(QUANTILE_LEVELS), abs=0.15 * expected.std())


def test_a_plan_changes_only_the_mean():
    mean, deciles = np.array([5.0]), np.arange(1.0, 10)[None]

    planned = compute_site_cumulants(mean, deciles, np.array([8.0]))

    assert (planned - compute_site_cumulants(mean, deciles)).tolist() == [[3], [0], [0]]


@given(st.tuples(*[st.floats(-1e12, 1e12)] * 3))
def test_any_noisy_sum_gives_ordered_non_negative_quantiles(values):
    (quantiles,) = compute_quantiles(np.array(values)[:, None], QUANTILE_LEVELS)

    assert np.isfinite(quantiles).all() and quantiles[0] >= 0
    assert (np.diff(quantiles) >= 0).all()


@given(st.integers(2, 16), st.floats(0, 1))
def test_no_claimed_share_lowers_the_noise(list_size, size_share):
    ratio = compute_noise_ratio(list_size, size_share)

    assert ratio >= compute_noise_ratio(list_size, 1 / list_size) >= compute_noise_ratio(16, 0) > 0


def test_a_dominant_station_adds_more_noise():
    assert compute_noise_ratio(8, 0.9) > compute_noise_ratio(2, 0.5) > compute_noise_ratio(8, 0.125)


def test_noise_is_unbiased_in_the_mean_and_reaches_every_cumulant():
    cumulants = build_gamma_cumulants(4, 24)

    noise = sample_noise(cumulants)

    expected_deviation = compute_noise_ratio(2, 0.5) * np.sqrt(cumulants[VARIANCE, 0])
    assert noise[:, MEAN].std() == pytest.approx(expected_deviation, rel=0.05)
    assert abs(noise[:, MEAN].mean()) < 0.06 * expected_deviation
    for row in VARIANCE, THIRD_CUMULANT:
        assert np.median(np.abs(noise[:, row])) > 0.3 * cumulants[row, 0]


def test_averaging_quarter_hours_does_not_remove_the_noise():
    noise = sample_noise(build_gamma_cumulants(4, 96))[:, MEAN]

    assert noise.reshape(-1, 4).mean(axis=1).std() > 0.9 * noise.std()


def test_an_idle_hour_gets_noise():
    cumulants = build_gamma_cumulants(4, 24)
    cumulants[:, 3] = 0

    noise = sample_noise(cumulants, count=500)

    assert noise[:, MEAN, 3].std() > 0.1 * noise[:, MEAN, 12].std()
    assert noise[:, :, 3].all()
