"""Negotiation of the protocol version between a station and its provider."""

from dataclasses import dataclass

from chargefed.protocol import service_pb2 as pb
from chargefed.runtime.errors import PeerError


class ProtocolVersionError(PeerError):
    """The station and the provider have no protocol version in common."""


@dataclass(frozen=True)
class VersionRange:
    """Protocol versions from `minimum` to `maximum`, both included."""

    minimum: int
    maximum: int

    @classmethod
    def from_message(cls, message: pb.Challenge | pb.Hello) -> VersionRange:
        """Version 1 had no `versions` field, so its absence means version 1."""
        if not message.HasField("versions"):
            return cls(1, 1)
        minimum, maximum = message.versions.minimum, message.versions.maximum
        if not 1 <= minimum <= maximum:
            raise PeerError(f"malformed protocol version range: {minimum} to {maximum}")
        return cls(minimum, maximum)

    def to_protobuf(self) -> pb.VersionRange:
        return pb.VersionRange(minimum=self.minimum, maximum=self.maximum)

    def __str__(self) -> str:
        if self.minimum == self.maximum:
            return f"version {self.minimum}"
        return f"versions {self.minimum} to {self.maximum}"


SUPPORTED_VERSIONS = VersionRange(2, 2)


def negotiate_version(*, station: VersionRange, provider: VersionRange) -> int:
    """Return the highest version in both ranges, or raise ProtocolVersionError."""
    version = min(station.maximum, provider.maximum)
    if version < max(station.minimum, provider.minimum):
        outdated_role = "station" if station.maximum < provider.minimum else "provider"
        raise ProtocolVersionError(
            f"the {outdated_role} is outdated: the station supports protocol {station} and "
            f"the provider {provider}; upgrade Chargefed on the {outdated_role}"
        )
    return version
