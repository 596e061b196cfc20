"""The online detector and the provider's alert review, connected without a transport."""

import json
import shutil
from datetime import UTC

import polars as pl
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from chargefed.protocol.detection_rules import Condition, Signature
from chargefed.protocol.guard_messages import MAX_CASES, Notice, PeerAuditCounts, Report
from chargefed.runtime.errors import InputError, PeerError
from chargefed.security.guard_offers import sign_offer
from chargefed.security.identity import Identity, MasterKey
from chargefed.security.signing import Signer
from cs_client.guard.detector import DetectorSettings, IntrusionDetector
from cs_client.guard.flows import Flows
from cs_client.guard.parsers.network_logs import ZeekParser
from cs_client.guard.parsers.ocpp import OcppParser
from cs_client.guard.parsers.reading import split_numbered_lines
from cs_client.guard.storage import GuardStore
from csp_server.admin import alert_listings, alert_review, operations
from csp_server.handlers.guard_relay import select_neighbours
from csp_server.storage import audit, guard
from tests.guard.traffic import (
    START_TIMESTAMP,
    generate_flows,
    generate_ocpp_burst,
    generate_ocpp_log,
)

MASTER_KEY = MasterKey.generate()
MATCH_ALL = Signature(attack="typo", conditions=(Condition(feature="packets", min=0),))


def create_signer(name, master=MASTER_KEY):
    identity = Identity.generate("fed", "station", name, 2**40)
    return Signer(identity, master.extract_signing_key(identity))


def create_detector(station_directory, **settings):
    return IntrusionDetector(
        GuardStore(station_directory),
        create_signer("north"),
        MASTER_KEY.public,
        DetectorSettings(**settings),
    )


def count_alerted_flows(detector, rows, now=START_TIMESTAMP):
    context = pl.DataFrame({"src_ip": ["10.9.8.7"] * rows.height})
    counts = {}
    for event in detector.process_flows(
        Flows("table", rows, context), now
    ) + detector._aggregator.add_flows([], 2e9):
        verdict = event["guard"]["verdict"]
        counts[verdict] = counts.get(verdict, 0) + event["guard"]["flows"]
    return counts


@pytest.fixture
def station_directory(trained_directory, tmp_path):
    return shutil.copytree(trained_directory, tmp_path / "north")


def exchange_messages(provider, detector):
    with provider.database.begin_admin_write() as db:
        guard.add_reports(
            db, {"north": Report.from_bytes(detector.build_report().to_bytes())}, START_TIMESTAMP
        )
        endorsed = tuple(entry.signature for entry in guard.list_endorsed_signatures(db).values())
        notice = Notice(
            endorsed=endorsed,
            decisions=guard.list_decisions(db).get("north", {}),
            mutes=guard.list_mute_requests(db).get("north", {}),
            withdrawn=guard.list_withdrawn_attacks(db),
        )
        pending_cases = alert_listings.list_pending_cases(db, guard.list_reports(db))
    detector.apply_notice(Notice.from_bytes(notice.to_bytes()), START_TIMESTAMP)
    return pending_cases


def test_built_in_signatures_alert_during_the_learning_period(tmp_path):
    def process_log(detector, text):
        parser = OcppParser(UTC)
        parts = parser.parse_lines(split_numbered_lines(text.encode())), parser.flush_windows()
        return [
            event["guard"]
            for part in parts
            for event in detector.process_flows(part, START_TIMESTAMP)
        ]

    settings = {"learning_period_s": 10 * 3600}
    detector = create_detector(tmp_path, **settings)
    flood = generate_ocpp_burst(START_TIMESTAMP, "Heartbeat", 400, "CP3")
    [alert] = process_log(
        detector,
        flood + generate_ocpp_burst(START_TIMESTAMP, "DataTransfer", 1) + generate_ocpp_log(280),
    )
    assert (alert["verdict"], alert["charger"]) == ("heartbeat-flood", "CP3")
    assert detector.build_report().learning
    detector.save_state()

    detector = create_detector(tmp_path, **settings)
    assert process_log(detector, generate_ocpp_log(40, START_TIMESTAMP + 280 * 120)) == []
    assert not detector.build_report().learning
    [alert] = process_log(
        detector, generate_ocpp_burst(START_TIMESTAMP + 86_400, "UnlockConnector", 9)
    )
    assert alert["verdict"] == "unknown" and alert["unusual"]["unlocks"] == 9


def test_decisions_retrain_the_model_and_persist_across_restarts(provider, station_directory):
    detector = create_detector(station_directory)
    assert count_alerted_flows(
        detector, pl.concat([generate_flows("overload", 30), generate_flows("backup", 30)])
    ) == {"unknown": 60}
    assert b"10.9.8.7" not in detector.build_report().to_bytes()
    for pending_case in exchange_messages(provider, detector):
        if (
            "limit" in pending_case.case.unusual_features
            and pending_case.case.unusual_features["limit"] == 90
        ):
            alert_review.accept_case(
                provider, pending_case.reference, attack="overload", conditions=["limit>=50"]
            )
        else:
            alert_review.dismiss_case(provider, pending_case.reference)
    with pytest.raises(InputError, match="no case"):
        alert_review.dismiss_case(provider, "north:00000000")
    assert exchange_messages(provider, detector) == []
    detector.run_due_tasks(START_TIMESTAMP)

    detector = create_detector(station_directory)
    assert [family.name for family in detector.model.families] == ["flood", "overload"]
    assert count_alerted_flows(detector, generate_flows("overload", seed=1)) == {"overload": 100}
    assert sum(count_alerted_flows(detector, generate_flows("backup", seed=1)).values()) <= 20


def test_retraining_resumes_after_the_clock_is_set_back(station_directory):
    detector = create_detector(station_directory)
    count_alerted_flows(detector, generate_flows("flood", 20))
    detector.run_due_tasks(START_TIMESTAMP + 40 * 86_400)
    detector.state.needs_retraining = True

    detector.run_due_tasks(START_TIMESTAMP)
    detector.run_due_tasks(START_TIMESTAMP + DetectorSettings().retrain_interval_s)

    assert not detector.state.needs_retraining


def test_known_attack_alert_can_be_dismissed(provider, station_directory):
    detector = create_detector(station_directory)
    assert count_alerted_flows(detector, generate_flows("flood", 20)) == {"flood": 20}
    pending_cases = exchange_messages(provider, detector)
    assert pending_cases and not any(pending.is_anomaly for pending in pending_cases)
    for pending_case in pending_cases:
        alert_review.dismiss_case(provider, pending_case.reference)
    exchange_messages(provider, detector)
    assert count_alerted_flows(detector, generate_flows("flood", 20)) == {}


def test_imported_match_all_signature_is_rejected(provider, station_directory, tmp_path):
    path = tmp_path / "signatures.toml"
    path.write_text(
        '[[signature]]\nattack = "typo"\nconditions = [{ feature = "Packets", min = 0 }]\n'
        '[[signature]]\nattack = "scan"\nconditions = [{ feature = "errors", min = 10 }]\n'
    )
    assert [alert_review.import_signatures(provider, path) for _ in range(2)] == [2, 0]
    detector = create_detector(station_directory)
    count_alerted_flows(detector, generate_flows(count=1))
    exchange_messages(provider, detector)
    assert count_alerted_flows(
        detector, pl.concat([generate_flows(count=20), generate_flows("scan", 5)])
    ) == {"scan": 5}
    exchange_messages(provider, detector)
    alert_review.withdraw_signature(
        provider, next(s.id for s in detector.state.endorsed if s.attack == "scan")
    )
    with provider.database.begin_read() as db:
        endorsed = [
            (s.signature, s.refused_by)
            for s in alert_listings.list_signatures(db, guard.list_reports(db))
            if s.endorsed
        ]
    assert endorsed == [(MATCH_ALL, ["north"])]


def test_offer_with_invalid_proof_is_ignored(station_directory):
    genuine = sign_offer(create_signer("east"), (MATCH_ALL,))
    altered = sign_offer(create_signer("south"), ()).model_copy(update={"signatures": (MATCH_ALL,)})
    foreign = sign_offer(create_signer("west", MasterKey.generate()), (MATCH_ALL,))
    detector = create_detector(station_directory)
    assert (
        len(detector.apply_notice(Notice(offers=(genuine, altered, foreign)), START_TIMESTAMP)) == 2
    )
    assert list(detector.state.neighbours.by_station) == ["east"]


def test_case_and_signature_counts_are_bounded(station_directory):
    detector = create_detector(station_directory)
    rows = generate_flows(count=300).with_columns(
        pl.selectors.float() * pl.col("packets").rank() ** 4
    )
    assert sum(count_alerted_flows(detector, rows.with_columns(pl.all().shuffle())).values()) > 250
    assert 0 < len(detector.build_report().cases) <= MAX_CASES
    assert max(case.flow_count for case in detector.build_report().cases) > 1
    report = json.loads(detector.build_report().to_bytes())
    report["offer"]["signatures"] *= 17
    with pytest.raises(PeerError, match="at most 16"):
        Report.from_bytes(json.dumps(report).encode())


def test_peer_blocks_are_listed_and_do_not_change_station_status(provider):
    blocking_report = Report(
        peer_audits={"north": PeerAuditCounts(passed=0, failed=9, blocked=True)}
    )
    with provider.database.begin_admin_write() as db:
        before = operations.get_status(db)
        guard.add_reports(
            db,
            {"north": Report(), "east": blocking_report, "south": blocking_report},
            START_TIMESTAMP,
        )
        reputations = alert_listings.list_reputations(guard.list_reports(db))
        assert [r.cut_off_by for r in reputations] == [[], ["east", "south"], []]
        assert operations.get_status(db) == before


@pytest.mark.parametrize("count", [0, 1, 3])
def test_encode_parts_decodes_to_an_equal_notice(count):
    endorsed, offers = (
        (MATCH_ALL,) * count,
        (sign_offer(create_signer("east"), (MATCH_ALL,)),) * count,
    )
    decisions = {f"{number:08x}": "flood" if number else None for number in range(count)}
    texts = ([part.model_dump_json() for part in parts] for parts in (endorsed, offers))
    decoded = Notice.from_bytes(Notice.encode_parts(*texts, decisions=decisions))
    assert decoded == Notice(endorsed=endorsed, offers=offers, decisions=decisions)


def test_select_neighbours_returns_at_most_32_stations():
    names = [f"s{index:03}" for index in range(100)]
    assert select_neighbours("s090", names) == names[91:] + names[:23]
    assert select_neighbours("b", ["a", "b", "c"]) == ["c", "a"]
    assert select_neighbours("a", []) == []


def test_only_a_mute_request_disables_a_signature(station_directory):
    scan = Signature(attack="scan", conditions=(Condition(feature="errors", min=10),))
    detector = create_detector(station_directory)
    count_alerted_flows(detector, generate_flows(count=1))
    detector.apply_notice(Notice(endorsed=(scan,)), START_TIMESTAMP)
    assert count_alerted_flows(detector, generate_flows("scan", 5)) == {"scan": 5}

    dismissals = {case.id: None for case in detector.build_report().cases}
    detector.apply_notice(Notice(endorsed=(scan,), decisions=dismissals), START_TIMESTAMP)
    assert detector.build_report().cases == ()
    assert count_alerted_flows(detector, generate_flows("scan", 5)) == {"scan": 5}

    detector.apply_notice(Notice(endorsed=(scan,), mutes={scan.id: True}), START_TIMESTAMP)
    assert detector.build_report().muted == {scan.id: "scan"}
    assert count_alerted_flows(detector, generate_flows("scan", 5)) == {"unknown": 5}

    detector.apply_notice(Notice(endorsed=(scan,), mutes={scan.id: False}), START_TIMESTAMP)
    assert count_alerted_flows(detector, generate_flows("scan", 5, seed=1)) == {"scan": 5}


def test_withdrawal_reaches_a_station_that_missed_the_endorsement(provider, station_directory):
    detector = create_detector(station_directory)
    count_alerted_flows(detector, generate_flows("overload", 10))
    reference = exchange_messages(provider, detector)[0].reference
    signature = alert_review.accept_case(provider, reference, attack="overload")
    alert_review.withdraw_signature(provider, signature.id)

    exchange_messages(provider, detector)
    detector.run_due_tasks(START_TIMESTAMP)

    assert count_alerted_flows(detector, generate_flows("overload", 10)) == {"unknown": 10}


def test_withdrawal_keeps_local_labels_and_drops_neighbours_copies(station_directory):
    copy = Signature(attack="flood", conditions=(Condition(feature="limit", min=50),))
    detector = create_detector(station_directory)
    count_alerted_flows(detector, generate_flows(count=1))
    offers = (sign_offer(create_signer("east"), (copy,)),)

    detector.apply_notice(Notice(offers=offers, withdrawn=("flood",)), START_TIMESTAMP)

    assert count_alerted_flows(detector, generate_flows("flood", 10)) == {"flood": 10}
    assert count_alerted_flows(detector, generate_flows("overload", 10)) == {"unknown": 10}


def test_attack_accepted_without_a_signature_is_not_shared(provider, station_directory):
    detector = create_detector(station_directory)
    count_alerted_flows(detector, generate_flows("overload", 10))
    reference = exchange_messages(provider, detector)[0].reference
    assert alert_review.accept_case(provider, reference, attack="overload", conditions=[]) is None

    exchange_messages(provider, detector)
    detector.run_due_tasks(START_TIMESTAMP)

    assert [signature.attack for signature in detector.model.signatures] == ["flood", "overload"]
    assert [signature.attack for signature in detector.build_report().offer.signatures] == ["flood"]


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        ("limit=>20", "the operator must be"),
        ("limit==20", "the operator must be"),
        ("limit!=20", "the operator must be"),
        ("limit>=20 and errors<=3", "one condition at a time"),
        ("limit>20", "expected FEATURE>=N"),
        ("limit>=2O", "expected a number"),
        ("limit=2O", "limit is a number"),
        ("proto>=3", "proto is a category"),
        ("limt>=20", "no feature 'limt'; the closest are limit"),
    ],
)
def test_mistyped_condition_is_refused(provider, station_directory, condition, cause):
    detector = create_detector(station_directory)
    count_alerted_flows(detector, generate_flows("overload", 1))
    [pending] = exchange_messages(provider, detector)

    with pytest.raises(InputError, match=cause):
        alert_review.accept_case(provider, pending.reference, conditions=[condition])

    assert exchange_messages(provider, detector) == [pending]


def test_repeated_actions_change_nothing(provider, station_directory):
    detector = create_detector(station_directory)
    count_alerted_flows(detector, pl.concat(generate_flows(k, 1) for k in ("overload", "scan")))
    first, second = exchange_messages(provider, detector)

    for _ in range(2):
        signature = alert_review.accept_case(provider, first.reference, attack="new")
        alert_review.dismiss_case(provider, second.reference)
        exchange_messages(provider, detector)
        exchange_messages(provider, detector)
    for _ in range(2):
        alert_review.withdraw_signature(provider, signature.id)

    with provider.database.begin_read() as db:
        actions = [entry.action for entry in audit.list_latest_entries(db, 5)]
    assert actions[:4] == ["guard-withdraw", "guard-dismiss", "guard-endorse", "guard-accept"]
    assert not actions[4].startswith("guard")


def test_long_zeek_connection_does_not_end_the_learning_period(tmp_path):
    def format_record(start, duration):
        return json.dumps({"ts": start, "duration": duration, "conn_state": "SF"}) + "\n"

    detector = create_detector(tmp_path, min_learning_flows=50)
    short_records = "".join(format_record(START_TIMESTAMP + 10 * n, 1) for n in range(99))
    for text in (format_record(START_TIMESTAMP - 9 * 86_400, 9 * 86_400), short_records):
        detector.process_flows(ZeekParser().parse_lines(split_numbered_lines(text.encode())), 0)

    assert detector.build_report().learning
    assert detector.state.learning_started_at == START_TIMESTAMP


@given(st.text(max_size=6), st.integers(1, 120), st.booleans())
@example("ß", 100, True)
@example("\ufdfa", 100, False)
@example("J\u030c", 1, False)
def test_accepted_notice_round_trips(text, repeat_count, as_feature):
    feature, category = (
        (text * repeat_count, "tcp") if as_feature else ("proto", text * repeat_count)
    )
    signature = {"attack": "a", "conditions": [{"feature": feature, "one_of": [category]}]}
    try:
        notice = Notice.from_bytes(json.dumps({"endorsed": [signature]}).encode())
    except PeerError:
        return
    assert Notice.from_bytes(notice.to_bytes()) == notice
