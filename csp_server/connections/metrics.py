"""The provider's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from csp_server.federation.state import FederationState


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.leading = self._create_gauge(
            "leading", "1 while this provider serves, 0 while it stands by"
        )
        self.recovering = self._create_gauge(
            "recovering", "1 while a restored provider waits for the stations' signed records"
        )
        self.connected = self._create_gauge("stations_connected", "Stations with a live session")
        self.dequeued = self._create_gauge(
            "stations_dequeued", "Stations below the trust threshold"
        )
        self.round = self._create_gauge("round", "The last stored round")
        self.training = self._create_gauge("training", "1 while a campaign is open")
        self.model_version = self._create_gauge("model_version", "Version of the published model")
        self.meter_overdue_days = self._create_gauge(
            "meter_overdue_days", "Days with a frozen bid whose meter total is overdue"
        )
        self.bid_missing = self._create_gauge(
            "bid_missing", "1 if the last freeze time passed without a frozen bid"
        )
        self.bid_estimated_share = self._create_gauge(
            "bid_estimated_share", "The estimated share of the last frozen bid; 1 without one"
        )
        self.refusals = self._create_counter(
            "refusals", "Refused enrolments, handshakes and records"
        )
        self.unused_updates = self._create_counter("unused_updates", "Updates rejected or missing")
        self.forecasts = self._create_counter("forecasts", "Forecasts received")
        self.store_failures = self._create_counter("store_failures", "Failures of the database")
        self.round_seconds = Histogram(
            "chargefed_round_seconds",
            "Time from sending a round's tasks to committing its result",
            buckets=(0.1, 0.3, 1, 3, 10, 30, 100, 300),
            registry=self.registry,
        )

    def observe_state(self, state: FederationState) -> None:
        self.round.set(state.round)
        self.training.set(state.training)
        self.model_version.set(state.published.version)
        self.dequeued.set(sum(member.dequeued for member in state.members.values()))

    def _create_gauge(self, name: str, description: str) -> Gauge:
        return Gauge(f"chargefed_{name}", description, registry=self.registry)

    def _create_counter(self, name: str, description: str) -> Counter:
        return Counter(f"chargefed_{name}", description, registry=self.registry)
