"""A charge point and a back office with OCPP's stacking rules, independent of the source."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime
from importlib import import_module

from ocpp.charge_point import camel_to_snake_case, snake_to_camel_case
from ocpp.routing import on
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve

CYCLES_S = {"Daily": 86400, "Weekly": 7 * 86400}


def parse_time(text):
    return datetime.fromisoformat(text).timestamp()


@dataclass(frozen=True)
class InstalledProfile:
    id: int
    level: int
    purpose: str
    fields: dict
    schedule: dict

    @classmethod
    def from_payload(cls, payload):
        fields = payload.get("csChargingProfiles") or payload["chargingProfile"]
        schedule = fields["chargingSchedule"]
        return cls(
            fields.get("id") or fields["chargingProfileId"],
            fields["stackLevel"],
            fields["chargingProfilePurpose"].replace("ChargingStationMax", "ChargePointMax"),
            fields,
            schedule[0] if isinstance(schedule, list) else schedule,
        )

    def get_limit(self, timestamp):
        elapsed_s = timestamp - parse_time(self.schedule["startSchedule"])
        if elapsed_s < 0 or timestamp >= parse_time(
            self.fields.get("validTo", "2200-01-01T00:00Z")
        ):
            return None
        if self.fields["chargingProfileKind"] == "Recurring":
            elapsed_s %= CYCLES_S[self.fields["recurrencyKind"]]
        if elapsed_s >= self.schedule.get("duration", float("inf")):
            return None
        periods = self.schedule["chargingSchedulePeriod"]
        return float([p["limit"] for p in periods if p["startPeriod"] <= elapsed_s][-1])


class ProfileStack:
    """The profiles of one charger at 230 V, and what its firmware accepts."""

    def __init__(
        self,
        max_kw,
        *,
        phases=3,
        connectors=1,
        max_level=8,
        max_periods=24,
        units=("W", "A"),
        purposes=("ChargePointMaxProfile", "TxDefaultProfile"),
    ):
        self.max_kw, self.phases, self.connectors, self.profiles = max_kw, phases, connectors, []
        self.max_level, self.max_periods = max_level, max_periods
        self.units, self.purposes = units, purposes

    def install_profile(self, payload):
        new = InstalledProfile.from_payload(payload)
        offsets = [period["startPeriod"] for period in new.schedule["chargingSchedulePeriod"]]
        if not (
            new.level <= self.max_level
            and new.purpose in self.purposes
            and new.schedule["chargingRateUnit"] in self.units
            and len(offsets) <= self.max_periods
            and offsets == sorted({0, *offsets})
        ):
            return False
        self.profiles = [
            profile
            for profile in self.profiles
            if profile.id != new.id and (profile.level, profile.purpose) != (new.level, new.purpose)
        ] + [new]
        return True

    def clear_profile(self, profile_id):
        count, self.profiles = len(self.profiles), [p for p in self.profiles if p.id != profile_id]
        return len(self.profiles) < count

    def get_limit_kw(self, timestamp):
        """Within a purpose the highest valid level prevails; across purposes, the lowest limit."""
        kw_by_purpose = {}
        for profile in sorted(self.profiles, key=lambda profile: profile.level):
            if (limit := profile.get_limit(timestamp)) is not None:
                watts_per_unit = (
                    230 * self.phases if profile.schedule["chargingRateUnit"] == "A" else 1
                )
                multiplier = self.connectors if profile.purpose == "TxDefaultProfile" else 1
                kw_by_purpose[profile.purpose] = limit * watts_per_unit * multiplier / 1000
        return min([self.max_kw, *kw_by_purpose.values()])


class BackOffice:
    """Forwards requests to one charge point, after the checks of CitrineOS and SteVe."""

    def __init__(self, central_system, calls):
        self._central_system, self._calls, self._active = central_system, calls, {}

    async def set_profile(self, payload, now):
        profile = InstalledProfile.from_payload(payload)
        if valid_from := profile.fields.get("validFrom"):
            assert parse_time(valid_from) <= now, "validFrom lies ahead"
            assert parse_time(profile.schedule["startSchedule"]) > parse_time(valid_from)
        if valid_to := profile.fields.get("validTo"):
            assert parse_time(valid_to) > now, "validTo has passed"
        key = profile.level, profile.purpose, valid_to
        assert key not in self._active.values(), "same level and validTo as an active profile"
        request = self._calls.SetChargingProfile(**camel_to_snake_case(payload))
        status = (await self._central_system.call(request, suppress=False)).status
        if status == "Accepted":
            self._active[profile.id] = key
        return status

    async def clear_profile(self, payload):
        self._active.pop(next(iter(payload.values())), None)
        request = self._calls.ClearChargingProfile(**camel_to_snake_case(payload))
        return (await self._central_system.call(request, suppress=False)).status

    async def send_files(self, directory, relative_path, now):
        """Send a profile as the manual says: first its Clear request, then the profile."""
        await self.clear_profile(json.loads((directory / "clear" / relative_path).read_text()))
        return await self.set_profile(json.loads((directory / relative_path).read_text()), now)


@asynccontextmanager
async def connect_charge_point(stack, subdirectory):
    """Connect `stack` over a loopback WebSocket. `ocpp` validates each message's schema."""
    package = import_module(f"ocpp.{subdirectory.replace('ocpp', 'v')}")

    class StackingChargePoint(package.ChargePoint):
        @on("SetChargingProfile")
        def set_profile(self, **request):
            is_accepted = stack.install_profile(snake_to_camel_case(request))
            return package.call_result.SetChargingProfile("Accepted" if is_accepted else "Rejected")

        @on("ClearChargingProfile")
        def clear_profile(self, **request):
            is_cleared = stack.clear_profile(request.get("id") or request["charging_profile_id"])
            return package.call_result.ClearChargingProfile("Accepted" if is_cleared else "Unknown")

    async def run_charge_point(socket):
        task = asyncio.create_task(StackingChargePoint("charger", socket).start())
        await socket.wait_closed()
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    async with serve(run_charge_point, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        async with connect(f"ws://127.0.0.1:{port}", proxy=None) as socket:
            central_system = package.ChargePoint("charger", socket)
            task = asyncio.create_task(central_system.start())
            try:
                yield BackOffice(central_system, package.call)
            finally:
                task.cancel()
                await asyncio.gather(task, return_exceptions=True)
