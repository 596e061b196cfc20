"""A restored station never spends its privacy budget, or unmasks a day, a second time."""

from dataclasses import asdict
from datetime import date, timedelta

import pytest

from chargefed.forecasting.features import build_examples
from chargefed.forecasting.simulated import simulate_fleet
from chargefed.protocol.market_messages import MarketInfo
from chargefed.runtime.market_calendar import MarketCalendar
from chargefed.secure_aggregation.station_state import AggregationRefusedError, require_not_unmasked
from cs_client.privacy.budget import PrivacyBudget
from cs_client.privacy.policy import DifferentialPrivacy
from cs_client.privacy.row_ledger import RowPrivacyLedger
from cs_client.sites.history.maintenance import restore_station
from cs_client.storage.aggregation import load_unmask_ledger
from cs_client.storage.backup import write_backup
from cs_client.storage.market import save_market
from cs_client.storage.privacy_directories import locate_ledgers
from cs_client.storage.settings import RunOptions
from cs_client.storage.station_store import StationStore

CALENDAR, TODAY = MarketCalendar("Europe/Berlin", 60), date(2026, 6, 10)
NOW = CALENDAR.get_day_bounds(TODAY)[0] + 6 * 3600


def restore_copy(root, **options):
    original, restored = StationStore(root / "original"), StationStore(root / "restored")
    RunOptions(timezone=CALENDAR.timezone).save(original.options_file)
    save_market(
        original.path, MarketInfo(**asdict(CALENDAR), shortage_per_mwh=1, surplus_per_mwh=1)
    )
    write_backup(original.path, root / "backup.zip", [])
    restore_station(root / "backup.zip", restored, NOW, **options)
    return restored.path, locate_ledgers(restored.path, ["depot"], {})["depot"]


@pytest.mark.parametrize("is_final", [False, True])
def test_only_days_after_the_restore_are_trained_on(tmp_path, is_final):
    _, location = restore_copy(tmp_path, is_final=is_final)
    (series,) = simulate_fleet(
        1,
        30,
        end=TODAY + timedelta(days=5),
        timezone=CALENDAR.timezone,
        resolution_minutes=60,
        seed=0,
    )
    examples = build_examples(series)

    usable = RowPrivacyLedger(location).drop_exhausted_days(examples, max_exposure=16)

    tomorrow = (TODAY - date(1970, 1, 1)).days + 1
    assert usable.days.min() == (examples.days.min() if is_final else tomorrow)


def test_only_blocks_that_end_after_the_restore_have_a_budget(tmp_path):
    pytest.importorskip("dp_accounting")
    _, location = restore_copy(tmp_path)
    location.directories[0].mkdir(parents=True)
    ended, open_block = TODAY - timedelta(days=28), TODAY - timedelta(days=20)

    charged = PrivacyBudget(DifferentialPrivacy(), location).charge_round([ended, open_block])

    assert charged == [open_block]


def test_tomorrow_is_not_unmasked_again(tmp_path):
    ledger = load_unmask_ledger(restore_copy(tmp_path)[0])

    require_not_unmasked(ledger, *CALENDAR.get_day_bounds(TODAY + timedelta(days=2)))
    with pytest.raises(AggregationRefusedError, match="before its restore"):
        require_not_unmasked(ledger, *CALENDAR.get_day_bounds(TODAY + timedelta(days=1)))
