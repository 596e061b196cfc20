"""Both sides of secure aggregation in one process without I/O, for backtests and tests."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import date
from functools import cache

from chargefed.protocol.aggregation_messages import AggregationKey
from chargefed.protocol.market_messages import MIN_LIST_SIZE
from chargefed.runtime.identifiers import StationId
from chargefed.runtime.market_calendar import MarketCalendar
from chargefed.secure_aggregation.cumulants import Cumulants
from chargefed.secure_aggregation.groups import assign_groups
from chargefed.secure_aggregation.noise import NoiseSource
from chargefed.secure_aggregation.participants import AggregationScope, find_invalid_entries
from chargefed.secure_aggregation.provider_state import (
    Advertising,
    Candidate,
    GroupSum,
    MaskedSum,
    Masking,
    close_advertising,
    close_masking,
    start_attempt,
    unmask_sum,
)
from chargefed.secure_aggregation.station_state import (
    EntryVerifier,
    UnmaskLedger,
    advertise,
    mask_contribution,
    reveal_seed,
)
from chargefed.security.identity import Identity, MasterKey
from chargefed.security.signing import Signer

FEDERATION = "in-memory"


class _NullSigner(Signer):
    def __init__(self, identity: Identity) -> None:
        self.identity = identity

    def sign_message(self, message: bytes) -> bytes:
        return b""


class InMemoryPool:
    """Stations with generated identities, in the groups that the provider would assign.

    Signatures take most of the time and never change a sum. Unless `signed`, they are left empty
    and are not verified.
    """

    def __init__(self, station_ids: Iterable[StationId], *, signed: bool = True) -> None:
        self._verify_entries: EntryVerifier = find_invalid_entries if signed else lambda *_: set()
        self.groups = assign_groups(dict.fromkeys(station_ids))
        master_key = MasterKey.generate()
        self.public = master_key.public
        self.signers: dict[StationId, Signer] = {}
        for index, station_id in enumerate(self.groups):
            identity = Identity.generate(FEDERATION, "station", f"station-{index}", not_after=0)
            self.signers[station_id] = (
                Signer(identity, master_key.extract_signing_key(identity))
                if signed
                else _NullSigner(identity)
            )

    def aggregate(
        self,
        calendar: MarketCalendar,
        day: date,
        cumulants: Mapping[StationId, Cumulants],
        weekly_kwh: Mapping[StationId, float],
        noise_source: NoiseSource,
    ) -> list[GroupSum]:
        """Return one sum for each group that has at least two stations in `cumulants`."""
        scope = AggregationScope.from_calendar(FEDERATION, self.public, calendar, day)
        groups = defaultdict[int, dict[StationId, Cumulants]](dict)
        for station_id, vector in cumulants.items():
            groups[self.groups[station_id]][station_id] = vector
        results = (
            self._aggregate_group(scope, members, weekly_kwh, noise_source)
            for _, members in sorted(groups.items())
        )
        return [unmask_sum(*result, calendar.timezone) for result in results if result]

    def _aggregate_group(
        self,
        scope: AggregationScope,
        cumulants: Mapping[StationId, Cumulants],
        weekly_kwh: Mapping[StationId, float],
        noise_source: NoiseSource,
    ) -> tuple[MaskedSum, dict[StationId, bytes]] | None:
        candidates = {key: Candidate(self.signers[key].identity.encoded) for key in cumulants}
        if not isinstance(advertising := start_attempt(scope, candidates), Advertising):
            return None
        attempts, keys = {}, {}
        for station_id, vector in cumulants.items():
            attempts[station_id] = attempt = advertise(
                UnmaskLedger(),
                self.signers[station_id],
                scope,
                vector,
                weekly_kwh=weekly_kwh[station_id],
                prices_digest=b"",
            )
            keys[station_id] = AggregationKey(
                request_id=advertising.request.request_id, advertisement=attempt.advertisement
            )
        if not isinstance(masking := close_advertising(advertising, keys), Masking):
            return None
        verify_entries, seeds, vectors = cache(self._verify_entries), {}, {}  # once per list
        ledgers = {}
        for station_id in masking.members:
            ledgers[station_id], vectors[station_id] = mask_contribution(
                UnmaskLedger(),
                attempts[station_id],
                masking.request,
                min_list_size=MIN_LIST_SIZE,
                noise_source=noise_source,
                verify_entries=verify_entries,
            )
        if not isinstance(masked := close_masking(masking, vectors), MaskedSum):
            return None
        for station_id, ledger in ledgers.items():
            seeds[station_id] = reveal_seed(ledger, masked.request)[1].seed
        return masked, seeds
