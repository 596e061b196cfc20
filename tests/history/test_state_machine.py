"""Any sequence of file operations leaves the history equal to the true, simulated sessions."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from cs_client.sites.history.layout import HistoryLayout
from cs_client.sites.history.store import HistoryStore

ORIGIN = 1_704_067_200
# The site, and the minutes since the previous session's end and of the session's duration.
NEW_SESSIONS = st.lists(
    st.tuples(st.sampled_from("AB"), st.integers(7, 900), st.integers(10, 800)),
    min_size=1,
    max_size=4,
)


class ExportMachine(RuleBasedStateMachine):
    """Sessions are exported when they end, so a window may start before the previous one ends."""

    def __init__(self, station):
        super().__init__()
        self.station, self.sessions, self.files = station, [], {}
        self.minute, self.kwh = 1440, 5.0

    def get_unused_kwh(self):
        self.kwh += 0.25
        return self.kwh

    def create_sessions(self, descriptions):
        for site, gap, duration in descriptions:
            self.minute += gap
            self.sessions.append([site, self.minute - duration, self.minute, self.get_unused_kwh()])
        return self.sessions[-len(descriptions) :]

    def write_file(self, name, sessions):
        self.files[name] = sessions
        self.station.write(name, [(s, start / 60, end / 60, k) for s, start, end, k in sessions])

    @rule(descriptions=NEW_SESSIONS)
    def append(self, descriptions):
        self.write_file("s.csv", self.files.get("s.csv", []) + self.create_sessions(descriptions))

    @rule(descriptions=NEW_SESSIONS, overlap=st.integers(0, 3))
    def overwrite(self, descriptions, overlap):
        repeated = self.sessions[-overlap:] if overlap else []
        self.write_file("s.csv", repeated + self.create_sessions(descriptions))

    @precondition(lambda self: "s.csv" in self.files)
    @rule(descriptions=st.none() | NEW_SESSIONS)
    def rotate(self, descriptions):
        for number in range(len(self.sessions) + 20, -1, -1):
            name = f"s-{number}.csv" if number else "s.csv"
            if name in self.files:
                (self.station.data / name).rename(self.station.data / f"s-{number + 1}.csv")
                self.files[f"s-{number + 1}.csv"] = self.files.pop(name)
        if descriptions:
            self.append(descriptions)

    @precondition(lambda self: self.files)
    @rule(data=st.data(), shift=st.sampled_from([0, -60, 60, 135]), is_whole_file=st.booleans())
    def correct(self, data, shift, is_whole_file):
        """Only one file is rewritten, so another may keep a stale copy."""
        name = data.draw(st.sampled_from(sorted(self.files)))
        sessions = self.files[name]
        for session in sessions if is_whole_file else [data.draw(st.sampled_from(sessions))]:
            session[1:3] = session[1] + shift, session[2] + shift
            session[3] = session[3] if shift else self.get_unused_kwh()
        self.write_file(name, sessions)

    @precondition(lambda self: self.files)
    @rule(data=st.data())
    def delete(self, data):
        name = data.draw(st.sampled_from(sorted(self.files)))
        (self.station.data / name).unlink()
        del self.files[name]

    @rule()
    def restart(self):
        self.station.restart()

    @invariant()
    def check_history_equals_the_true_sessions(self):
        totals = self.station.read_totals()
        history = HistoryStore(HistoryLayout(self.station.directory)).load()
        stored = {
            (site, (start - ORIGIN) / 60, (end - ORIGIN) / 60, kwh)
            for export in history.list_exports({})
            for site, start, end, kwh in export.records["site", "start", "end", "kwh"].rows()
        }
        assert stored == set(map(tuple, self.sessions))
        assert totals == {
            site: sum(s[3] for s in self.sessions if s[0] == site) for site, *_ in self.sessions
        }
        assert self.station.watcher.problems == []


def test_history_equals_the_true_sessions_after_any_file_operations(create_station):
    run_state_machine_as_test(
        lambda: ExportMachine(create_station()),
        settings=settings(max_examples=20, stateful_step_count=14),
    )
