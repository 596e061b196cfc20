"""Damage, migration, backup and the history's commands. All data is simulated."""

import errno
import json
import random
import shutil

import pytest
from typer.testing import CliRunner

from chargefed.runtime.errors import ChargefedError, InputError
from cs_client.cli import backup, inspect
from cs_client.sites.history import store as store_module
from cs_client.sites.history.layout import HistoryLayout, encode_document
from cs_client.storage.settings import RunOptions
from tests.compatibility.extraction import extract_fixtures


def run_command(*arguments):
    app, arguments = (
        (inspect.app, arguments[1:]) if arguments[0] == "inspect" else (backup.app, arguments)
    )
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def inspect_station(directory):
    return json.loads(run_command("inspect", "--station", directory, "--json"))


@pytest.fixture
def station(station):
    """A station with 10 kWh that are only in its history, and 5 kWh in a file."""
    station.write("old.csv", [("A", 8, 9, 10)]).read_totals()
    (station.data / "old.csv").unlink()
    station.write("new.csv", [("A", 32, 33, 5)]).read_totals()
    RunOptions(data=[station.data], timezone="UTC").save(station.directory / "options.json")
    return station


def test_any_damaged_file_is_repaired_and_kept(station):
    rng = random.Random(0)
    for path in 3 * sorted(station.directory.glob("history/[pr]*/*")):
        content = bytearray(path.read_bytes())
        content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        path.write_bytes(content := content[: rng.choice([len(content), len(content) // 2])])

        assert station.restart().read_totals() == {"A": 15}
        assert "repaired" in station.watcher.problems[0]
        assert content in [p.read_bytes() for p in station.directory.glob("history/damaged/*")]


@pytest.mark.parametrize(("pattern", "totals"), [("*.parquet", {"A": 5}), ("manifest", {})])
def test_damage_to_both_copies_is_reported_until_a_restore(station, tmp_path, pattern, totals):
    run_command("backup", station.directory, tmp_path / "backup.zip")
    for path in station.directory.rglob(pattern):
        path.write_bytes(b"damaged")

    for _ in range(2):
        assert station.restart().read_totals() == totals
        (problem,) = station.watcher.problems
        assert "cs-client restore" in problem
    with pytest.raises(ChargefedError, match="damaged"):
        run_command("backup", station.directory, tmp_path / "backup.zip")
    run_command("restore", tmp_path / "backup.zip", station.directory)

    assert (station.restart().read_totals(), station.watcher.problems) == ({"A": 15}, [])


@pytest.mark.parametrize("successful_write_count", range(4))
def test_failure_at_any_write_is_reported_and_loses_nothing(station, successful_write_count):
    write_atomically, remaining = store_module.write_atomically, [None] * successful_write_count

    def write_until_full(*arguments, **options):
        if not remaining:
            raise OSError(errno.ENOSPC, "No space left on device")
        remaining.pop()
        write_atomically(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store_module, "write_atomically", write_until_full)
        assert station.write("new.csv", [("A", 56, 57, 2), ("A", 58, 60, 1)]).read_totals() == {
            "A": 18
        }
        assert "No space left" in station.watcher.problems[0]

    assert (station.restart().read_totals(), station.watcher.problems) == ({"A": 18}, [])


def test_later_format_is_refused_and_left_unchanged(station):
    path, content = station.directory / "history/primary/manifest", encode_document({"format": 9})
    path.write_bytes(content)

    assert station.restart().read_totals() == {}
    assert "upgrade Chargefed" in station.watcher.problems[0]
    assert path.read_bytes() == content


def test_store_holds_no_card_number_even_as_a_session_id(station):
    station.write(
        "cards.csv",
        "site,session_id,rfid,start,kwh\nA,CARD-1,CARD-1,2024-01-05 10:03,4\n",
    ).read_totals()

    history = store_module.HistoryStore(HistoryLayout(station.directory)).load()

    assert len(history.segments) == 3
    assert not any("CARD" in f"{s.rows.write_csv()}{s.notes}" for s in history.segments)


def test_inspect_shows_what_is_held_and_why_it_changed(station):
    report = inspect_station(station.directory)

    assert report["kept"] == {"rows": 2, "kwh": 15}
    assert report["history"]["rows"] == {"current": 1, "retained": 1, "feed": 0}
    assert "no longer present" in report["history"]["changes"][0]["description"]
    assert "10.0 kWh left their file" in run_command("inspect", "--station", station.directory)


def test_inspect_shows_an_empty_history(station):
    shutil.rmtree(station.directory / "history")

    assert inspect_station(station.directory)["rows"] == 0
    assert "No data has been read" in run_command("inspect", "--station", station.directory)


def test_discard_removes_the_rows_of_one_export(station):
    run_command("discard", station.directory, station.data / "old.csv")

    assert station.restart().read_totals() == {"A": 5}


def test_backup_restores_a_lost_station(station, tmp_path):
    run_command("backup", station.directory, tmp_path / "backup.zip")
    shutil.rmtree(station.directory)

    run_command("restore", tmp_path / "backup.zip", station.directory)

    assert (tmp_path / "backup.zip").stat().st_mode & 0o077 == 0
    assert inspect_station(station.directory)["kept"]["kwh"] == 15


def test_restore_into_a_station_keeps_its_later_rows_and_corrections(station, tmp_path):
    run_command("backup", station.directory, tmp_path / "backup.zip")
    run_command("discard", station.directory, station.data / "old.csv")
    station.write("new.csv", [("A", 32, 33, 4), ("A", 56, 57, 2)]).read_totals()

    run_command("restore", tmp_path / "backup.zip", station.directory)

    assert station.restart().read_totals() == {"A": 16}


def test_backup_overwrites_no_export_and_a_truncated_one_restores_nothing(station, tmp_path):
    with pytest.raises(InputError, match="not a station's backup"):
        run_command("backup", station.directory, station.data / "new.csv")
    run_command("backup", station.directory, path := tmp_path / "backup.zip")
    path.write_bytes(path.read_bytes()[300:])

    with pytest.raises(InputError, match="damaged"):
        run_command("restore", path, tmp_path / "restored")
    assert not (tmp_path / "restored").exists()


def test_cache_of_release_0_1_0_is_migrated_and_a_damaged_entry_is_kept(tmp_path):
    extract_fixtures(tmp_path)
    plain, private = (tmp_path / "stations" / name for name in ("plain", "private"))
    (entry,) = (private / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:-50])
    entry_count = len(list((plain / "cache").iterdir()))

    report = inspect_station(plain)

    assert len(report["files"]) == entry_count > 1
    assert not (plain / "cache").exists()
    assert inspect_station(plain) == report
    assert str(entry) in inspect_station(private)["history"]["problems"][0]
    assert entry.exists()
