import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from cs_client.privacy.noise import SecureNoise, SeededNoise


@pytest.mark.parametrize("source", [SeededNoise(0), SecureNoise()], ids=["seeded", "secure"])
def test_noise_is_standard_normal(source):
    draws = source.sample_normal(100_001)

    assert len(draws) == 100_001
    assert stats.kstest(draws, "norm").pvalue > 1e-9
    assert abs(np.corrcoef(draws[:50_000] ** 2, draws[50_001:] ** 2)[0, 1]) < 0.03


def test_only_seeded_noise_is_reproducible():
    assert np.array_equal(
        SeededNoise((1, 2)).sample_normal(8), SeededNoise((1, 2)).sample_normal(8)
    )
    assert not np.array_equal(SecureNoise().sample_normal(8), SecureNoise().sample_normal(8))


@given(st.integers(1, 50), st.integers(1, 200))
def test_indices_do_not_repeat_within_an_epoch(population, count):
    indices = SeededNoise(0).sample_indices(population, count)

    assert len(indices) == count
    for start in range(0, count, population):
        epoch = indices[start : start + population]
        assert len(set(epoch)) == len(epoch)
        assert set(epoch) <= set(range(population))


def test_first_sampled_index_is_uniform():
    source = SeededNoise(0)

    first_indices = [source.sample_indices(10, 4)[0] for _ in range(2000)]

    assert stats.chisquare(np.bincount(first_indices)).pvalue > 1e-3
