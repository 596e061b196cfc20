from datetime import date

import pytest

from chargefed.forecasting.simulated import simulate_fleet


@pytest.fixture(scope="session")
def simulate_site():
    def simulate_one_site(days, *, seed=0, timezone="Europe/Berlin", resolution_minutes=60):
        (site,) = simulate_fleet(
            1,
            days,
            end=date(2025, 6, 2),
            timezone=timezone,
            resolution_minutes=resolution_minutes,
            seed=seed,
        )
        return site

    return simulate_one_site
