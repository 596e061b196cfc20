import numpy as np
import pytest

from chargefed.demand.series import DemandSeries
from chargefed.protocol.settlement_messages import DaySpreads
from cs_client.reporting import cost_share
from cs_client.storage.market import Submission, commit_submission, stage_submission
from tests.dashboard.seeding import ZONE
from tests.settlement.seeding import DAY, list_starts


def test_a_single_price_without_fees_costs_the_same_alone(tmp_path, monkeypatch):
    starts, mean = list_starts(DAY), np.full(96, 4.0)
    quantiles = np.outer(mean, np.linspace(0.1, 1.4, 9))
    stage_submission(tmp_path, Submission(DAY, starts, mean, quantiles, mean, ("roof",)))
    commit_submission(tmp_path, DAY)
    spreads = DaySpreads(
        day=DAY,
        sides="+-" * 48,
        shortage_per_mwh=(20,),
        surplus_per_mwh=(-20,),
        pricing="single",
        prices="published",
        currency="EUR",
        bid_level=0.5,
    )
    monkeypatch.setattr(cost_share, "load_spreads", lambda directory: {DAY: spreads})
    series = DemandSeries("roof", ZONE, 15, int(starts[0]), np.full(96, 5.0))

    (month,) = cost_share.build_cost_share_report(tmp_path, {"roof": series}).months

    assert (month.cost.in_pool, month.cost.alone) == pytest.approx((1.92, 1.92))
