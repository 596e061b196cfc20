"""One update from many sites, with privacy accounting per site."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from chargefed.forecasting.first_model import load_first_model
from chargefed.forecasting.round_types import SkippedRound, Task, TrainingSettings, Update
from cs_client.privacy.budget import PrivacyBudget
from cs_client.privacy.ledger_location import ROW_LEDGER_FILE, LedgerLocation
from cs_client.privacy.policy import PrivacyPolicy
from cs_client.storage.privacy_directories import locate_ledgers, migrate_single_site_ledgers
from cs_client.training.learner_factory import open_learner
from cs_client.training.station_learner import MAX_COHORT_SIZE, StationLearner, select_cohort
from tests.station.fleets import HOSTILE_NAME, simulate_sites

TASK = Task(1, 1, load_first_model().weights, TrainingSettings(steps=4, batches=4, batch_size=16))
ONE_ROUND = PrivacyPolicy(differential={"rounds": 1})


def train_station(directory, fleet, policy=PrivacyPolicy(), aliases=None, task=TASK):  # noqa: B008
    """Run one round as a restarted station would."""
    learner = StationLearner(partial(open_learner, "owner", policy))
    return learner.train(task, fleet, locate_ledgers(directory, fleet, aliases or {}))


def test_one_update_charges_each_site_for_its_own_rows(tmp_path):
    fleet = simulate_sites(["Depot", "DEPOT", HOSTILE_NAME], 20)
    fleet["DEPOT"] = fleet["DEPOT"].until(fleet["DEPOT"].start + 10 * 86_400)
    fleet["New"] = fleet["Depot"].until(fleet["Depot"].start + 86_400)

    update = train_station(tmp_path, fleet)

    locations = locate_ledgers(tmp_path, fleet, {})
    paths = {
        name: location.directories[0] / ROW_LEDGER_FILE for name, location in locations.items()
    }
    assert not paths.pop("New").exists()
    assert set(tmp_path.rglob("*.safetensors")) == set(paths.values())
    ledgers = {name: load_file(path)["spent"] for name, path in paths.items()}
    assert len(ledgers["DEPOT"]) < len(ledgers["Depot"])
    assert update.example_count == sum(map(len, ledgers.values()))
    assert sum(spent.any(axis=1).sum() for spent in ledgers.values()) == TASK.settings.draw_count


def test_exhausted_allowance_is_the_stated_reason_and_a_new_site_has_its_own(tmp_path):
    fleet, policy = simulate_sites(["Depot", "Mall"], 7), PrivacyPolicy(max_exposure=1e-6)
    depot = {"Depot": fleet["Depot"]}

    results = [train_station(tmp_path, depot, policy) for _ in range(6)]

    assert isinstance(results[0], Update)
    assert "privacy allowance" in results[-1].reason
    assert isinstance(train_station(tmp_path, fleet, policy), Update)
    short = {"Park": fleet["Mall"].until(fleet["Mall"].start + 86_400)}
    assert train_station(tmp_path, short, policy).reason == "too little data to train on"


@pytest.fixture
def spent_fleet(tmp_path):
    """Two sites, of which only Depot has spent its differential-privacy budget."""
    pytest.importorskip("dp_accounting")
    fleet = simulate_sites(["Depot", "Mall"], 60)
    assert isinstance(train_station(tmp_path, {"Depot": fleet["Depot"]}, ONE_ROUND), Update)
    return fleet


def test_each_site_has_its_own_differential_budget(tmp_path, spent_fleet):
    assert train_station(tmp_path, spent_fleet, ONE_ROUND).private
    assert "budget is spent" in train_station(tmp_path, spent_fleet, ONE_ROUND).reason

    for location in locate_ledgers(tmp_path, spent_fleet, {}).values():
        epsilons = PrivacyBudget(ONE_ROUND.differential, location).compute_spent_epsilons()
        assert list(epsilons.values()) == pytest.approx([8] * len(epsilons), rel=1e-3)
        assert epsilons


@pytest.mark.parametrize(
    ("name", "aliases"), [("depot", {}), ("Renamed", {}), ("Mall", {"Depot": "Mall"})]
)
def test_renaming_or_merging_does_not_reset_the_budget(tmp_path, spent_fleet, name, aliases):
    result = train_station(tmp_path, {name: spent_fleet["Depot"]}, ONE_ROUND, aliases)

    assert isinstance(result, SkippedRound)


def test_splitting_a_merged_site_does_not_reset_the_budget(tmp_path, spent_fleet):
    merged = {name: spent_fleet[name] for name in ("Depot", "Mall")}
    assert isinstance(train_station(tmp_path, merged, ONE_ROUND, {"Annex": "Mall"}), Update)

    result = train_station(tmp_path, merged | {"Annex": spent_fleet["Mall"]}, ONE_ROUND)

    assert isinstance(result, SkippedRound)


@pytest.mark.parametrize("is_migrated", [True, False])
def test_released_budget_binds_its_site_or_else_every_site(tmp_path, is_migrated):
    pytest.importorskip("dp_accounting")
    fleet = simulate_sites(["Depot", "Mall"], 60)
    released_learner = open_learner("owner", ONE_ROUND, LedgerLocation((tmp_path,)))
    released_learner.set_series(fleet["Depot"])
    released_learner.train(TASK)
    if is_migrated:
        migrate_single_site_ledgers(tmp_path, locate_ledgers(tmp_path, ["Depot"], {})["Depot"])

    assert isinstance(train_station(tmp_path, {"Depot": fleet["Depot"]}, ONE_ROUND), SkippedRound)
    assert isinstance(train_station(tmp_path, fleet, ONE_ROUND), Update) == is_migrated


def test_round_uses_a_bounded_cohort_that_the_next_campaign_replaces(tmp_path):
    (series,) = simulate_sites(["Depot"], 7).values()
    fleet = {f"Site {index}": series for index in range(3 * MAX_COHORT_SIZE)}

    ledger_counts = []
    for campaign in (1, 1, 2):
        update = train_station(tmp_path, fleet, task=replace(TASK, campaign=campaign))
        assert np.any(update.codes)
        ledger_counts.append(len(list(tmp_path.rglob(ROW_LEDGER_FILE))))

    assert ledger_counts == [MAX_COHORT_SIZE, MAX_COHORT_SIZE, 2 * MAX_COHORT_SIZE]


@given(site_count=st.integers(0, 200), first_rotation=st.integers(0, 2**63))
def test_successive_cohorts_cover_every_site(site_count, first_rotation):
    site_ids, rotation_count = list(range(site_count)), -(-site_count // MAX_COHORT_SIZE)

    cohorts = [select_cohort(site_ids, first_rotation + step) for step in range(rotation_count)]

    assert all(len(cohort) == min(site_count, MAX_COHORT_SIZE) for cohort in cohorts)
    assert {site_id for cohort in cohorts for site_id in cohort} == set(site_ids)
