"""Whether a certificate from the federation's CA is still the one that its station may use."""

from chargefed.runtime.errors import PeerError
from chargefed.security.identity import Identity
from csp_server.certificates import StationCertificate
from csp_server.storage.registry import Registration


def authorize_certificate(
    registration: Registration | None, certificate: StationCertificate
) -> None:
    """Raise PeerError unless `certificate` is the registered one or a later generation of it.

    Any later generation is valid, so that restoring a backup does not lock out a station that
    has renewed its certificate since.
    """
    station_id = certificate.station_id
    if registration is not None and registration.revoked:
        raise PeerError(f"{station_id} is revoked; ask the provider's operator")
    if registration is not None and registration.fingerprint == certificate.fingerprint:
        return
    if not (
        registration
        and registration.identity
        and Identity.from_bytes(registration.identity).serial == certificate.serial
    ):
        raise PeerError(
            f"this identity of {station_id} is not the enrolled one; it needs an invitation"
        )
    if certificate.generation <= (registration.generation or 0):
        raise PeerError(
            f"this certificate of {station_id} has been replaced; it needs an invitation"
        )
