import asyncio
import json
import time

import numpy as np
import pytest
from typer.testing import CliRunner

from chargefed.forecasting.features import Examples
from chargefed.forecasting.first_model import load_shipped_weights
from chargefed.forecasting.model import SiteModel
from chargefed.runtime.errors import InputError
from cs_client.audit import trials
from cs_client.audit.trials import AttackScore, run_trials, score_guesses
from cs_client.cli.audit import app
from cs_client.privacy.policy import PrivacyPolicy
from cs_client.storage.settings import RunOptions
from csp_server.simulation.demo_fleet import format_series_csv
from tests.support.in_process_federation import create_in_process_federation


@pytest.fixture
def station(tmp_path, simulate_site):
    """The store of an enrolled station with 12 days of data."""

    async def enrol_station():
        async with create_in_process_federation(tmp_path) as federation:
            federation.start_provider()
            return (await federation.enrol_station("depot")).store

    store, data = asyncio.run(enrol_station()), tmp_path / "depot.csv"
    data.write_text(format_series_csv(simulate_site(12)))
    RunOptions(data=(data,), timezone="Europe/Berlin").save(store.options_file)
    store.shared_model_file.write_bytes(
        SiteModel.from_shared_weights(load_shipped_weights(), 1).to_bytes()
    )
    return store


def run_audit(directory, *flags):
    return CliRunner().invoke(app, [str(directory), *flags], catch_exceptions=False)


def select_attack(monkeypatch, selected):
    for name in set(trials.ATTACKS) - {selected}:
        monkeypatch.delitem(trials.ATTACKS, name)


def test_default_policy_blocks_attacks_that_succeed_unprotected(station):
    result = run_audit(station.path, "--json")

    report = json.loads(result.stdout)
    assert result.exit_code == 0
    assert len(report["attacks"]) == 3
    for attack in report["attacks"]:
        assert attack["protected"]["hits"] == 0
        assert attack["unprotected"]["hits"] > 0
    assert [message["kind"] for message in report["sent"]] == ["enrolment"]
    assert not list(station.path.glob("privacy-*"))


def test_zero_noise_is_reported_as_a_leak(station, monkeypatch):
    select_attack(monkeypatch, "crafted model")
    (station.path / "settings.toml").write_text("[privacy]\nnoise = 0\n")

    result = run_audit(station.path, "--rounds", "12")

    assert result.exit_code == 1
    assert "RECOVERED" in result.stdout
    assert "the invitation and a public key" in result.stdout


def test_audit_does_not_charge_the_privacy_budget(station, simulate_site, monkeypatch):
    pytest.importorskip("dp_accounting")
    select_attack(monkeypatch, "first-layer ratio")
    station.load_options().data[0].write_text(format_series_csv(simulate_site(60)))
    (station.path / "settings.toml").write_text("[privacy.differential]\nepsilon = 3\n")

    result = run_audit(station.path)

    assert result.exit_code == 0
    assert "it recovered nothing" in result.stdout
    assert "epsilon 3 and delta 1e-05" in result.stdout
    assert not list(station.path.glob("privacy-*"))


def test_audit_with_too_little_data_lists_sent_messages(station, simulate_site):
    station.load_options().data[0].write_text(format_series_csv(simulate_site(2)))

    result = run_audit(station.path)

    assert result.exit_code == 0
    assert "no update to attack" in result.stdout
    assert "enrolment" in result.stdout


def test_sent_lists_every_message_without_control_characters(station):
    sent_log = station.open_sent_log()
    for number in range(1, 31):
        sent_log.append_record("update", b"x" * number, "delta\x1b[2J", number, now=time.time())

    lines = run_audit(station.path, "--sent").stdout.splitlines()

    assert len(lines) == 31
    assert "round 30" in lines[-1]
    assert "\x1b" not in lines[-1]


def test_directory_without_station_raises_input_error(tmp_path):
    with pytest.raises(InputError, match="holds no station"):
        run_audit(tmp_path)


def test_averaging_attack_succeeds_only_without_exposure_limit(simulate_site):
    def count_hits(policy):
        site, weights = simulate_site(13), load_shipped_weights()
        (trial,) = run_trials(site, weights, policy, rounds=45, attacks=["crafted model"])
        return trial.protected.hits

    assert count_hits(PrivacyPolicy(noise=0.3, max_exposure=1e6)) > 0
    assert count_hits(PrivacyPolicy(noise=0.3)) == 0


def test_guess_is_scored_against_the_nearest_real_row():
    rows = np.array([[10.0, 0], *[[0, 100]] * 6])
    real_rows = Examples(rows, rows, days=np.arange(7))

    result = score_guesses(np.array([[10, 0.5], [0, 108], [0, 120]]), real_rows)

    assert result == AttackScore(guesses=3, hits=2, routine=1, closest=pytest.approx(0.05))
