"""What `market_month.py` checks after its run. Each function raises AssertionError on a fault."""

import csv
import io
import json
import sqlite3
import zipfile
from contextlib import closing
from datetime import datetime

import numpy as np

from chargefed.secure_aggregation.masks import encode_fixed_point
from cs_client.storage.aggregation import load_unmask_ledger
from cs_client.storage.market import load_submissions
from csp_server.storage import aggregates

SPREAD_PER_KWH = 30 / 1000  # the default of `market.shortage_per_mwh` and `surplus_per_mwh`
MAX_NOISE_SCORE = 8
DECILE_RANGE_SCORE = 2.56  # q90 - q10 of the standard normal distribution


def check_one_bid_per_day(database_path, days):
    with closing(sqlite3.connect(database_path)) as db:
        frozen_days = [
            day for (day,) in db.execute("SELECT day FROM bids WHERE NOT late ORDER BY 1")
        ]
        audited_days = [
            day
            for (day,) in db.execute("SELECT subject FROM audit WHERE action = 'freeze' ORDER BY 1")
        ]
    assert frozen_days == audited_days == [str(day) for day in days], (frozen_days, audited_days)


def check_sums(db, station_directories, days):
    """Each sum must be its members' own submissions, up to noise. Return the list sizes."""
    ledgers = {
        name: load_unmask_ledger(path).unmasked for name, path in station_directories.items()
    }
    for name, unmasked in ledgers.items():
        assert len({item.day for item in unmasked}) == len(unmasked), f"{name} unmasked twice"
    list_sizes = []
    for day in days:
        sums = aggregates.load_group_sums(db, day)
        names = [name for group_sum in sums for name in group_sum.weekly_kwh]
        assert len(names) == len(set(names)), f"a station is in two sums for {day}"
        for group_sum in sums:
            members = [
                submission
                for name in group_sum.weekly_kwh
                for submission in load_submissions(station_directories[name], day, day)
            ]
            assert len(members) == len(group_sum.weekly_kwh) >= 2, day
            error = group_sum.cumulants[0] - sum(member.import_kwh for member in members)
            scale = sum(
                np.ptp(member.quantiles, axis=1).max() / DECILE_RANGE_SCORE + member.mean.max()
                for member in members
            )
            assert 0 < np.abs(error).max() < MAX_NOISE_SCORE * scale, day
            list_sizes.append(len(members))
    return list_sizes


def check_settlement(reports, bid_tables, meter_kwh):
    """Recompute `reports` from each day's CSV at its freeze and from the meter. Return the cost."""
    expected = {}
    for day, table in bid_tables.items():
        rows = list(csv.DictReader(io.StringIO(table)))
        bid = [float(row["bid"]) for row in rows]
        meter = [meter_kwh[int(datetime.fromisoformat(row["start"]).timestamp())] for row in rows]
        shortage = sum(max(0, used - bought) for used, bought in zip(meter, bid, strict=True))
        surplus = sum(max(0, bought - used) for used, bought in zip(meter, bid, strict=True))
        expected[str(day)] = {
            "bid_kwh": sum(bid),
            "meter_kwh": sum(meter),
            "shortage_kwh": shortage,
            "surplus_kwh": surplus,
            "cost": SPREAD_PER_KWH * (shortage + surplus),
        }
    actual = {row["day"]: row for report in reports for row in report["days"]}
    for day, values in expected.items():
        assert actual[day]["state"] == "settled", actual[day]
        for key, value in values.items():
            assert abs(actual[day][key] - value) < 0.02, (day, key, actual[day][key], value)
    for key in ("bid_kwh", "meter_kwh", "cost"):
        total = sum(report["total"][key] for report in reports)
        assert abs(total - sum(values[key] for values in expected.values())) < 0.1, key
    return sum(values["cost"] for values in expected.values())


def check_no_individual_forecast(provider_paths, backup_path, station_directories, days):
    """Search every byte for each station's forecasts and seeds. Return the number of patterns."""
    contents = {str(path): path.read_bytes() for path in provider_paths}
    with zipfile.ZipFile(backup_path) as backup:
        contents |= {f"backup:{name}": backup.read(name) for name in backup.namelist()}
    pattern_count = 0
    for name, directory in station_directories.items():
        patterns = []
        for submission in load_submissions(directory, days[0], days[-1]):
            own_file = directory / "submissions" / f"{submission.day}.safetensors"
            encodings = _encode_peak(submission.mean)
            assert any(item in own_file.read_bytes() for item in encodings), "the search is blind"
            patterns += encodings
        patterns += [item.seed for item in load_unmask_ledger(directory).unmasked]
        for location, content in contents.items():
            assert not any(item in content for item in patterns), f"{location} has data of {name}"
        pattern_count += len(patterns)
    return pattern_count


def check_no_individual_rows(database_path):
    with closing(sqlite3.connect(database_path)) as db:
        assert db.execute("SELECT count(*) FROM forecasts").fetchone() == (0,)
        lists = db.execute("SELECT members FROM group_sums").fetchall()
    assert min(len(json.loads(members)) for (members,) in lists) >= 2


def _encode_peak(mean):
    """Return the two values from the day's peak on, in each form that the product could store."""
    index = min(int(mean.argmax()), len(mean) - 2)
    pair = mean[index : index + 2]
    return [
        pair.astype("<f8").tobytes(),
        pair.astype("<f4").tobytes(),
        encode_fixed_point(pair).tobytes(),
        repr(float(mean.max())).encode(),
    ]
