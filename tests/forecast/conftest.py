from datetime import date

import pytest

from chargefed.forecasting.first_model import load_shipped_weights
from chargefed.forecasting.model import SiteModel
from chargefed.forecasting.simulated import simulate_fleet


@pytest.fixture(scope="session")
def model():
    return SiteModel.from_shared_weights(load_shipped_weights(), 3)


@pytest.fixture(scope="session")
def fleet():
    """Six simulated sites, hourly, from 2025-03-24 to 2025-06-01."""
    return simulate_fleet(
        6, 70, end=date(2025, 6, 2), timezone="Europe/Amsterdam", resolution_minutes=60, seed=4
    )
