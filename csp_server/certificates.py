"""The federation's certificate authority."""

import ipaddress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ec import (
    ECDSA,
    EllipticCurvePrivateKey,
    EllipticCurvePublicKey,
)
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from chargefed.runtime.errors import PeerError
from chargefed.runtime.identifiers import StationId
from chargefed.security import tls
from chargefed.security.identity import Identity

# A certificate issued under a clock that ran ahead must stay valid after the correction. This also
# lets a station with a slow clock complete TLS, so that the handshake can report the clock skew.
VALID_FROM = datetime(1970, 1, 1, tzinfo=UTC)

_INVALID_CERTIFICATE_MESSAGE = "expected the certificate of a station of this federation"
_NAME_OIDS = {
    "common": NameOID.COMMON_NAME,
    "serial": NameOID.SERIAL_NUMBER,
    "generation": NameOID.GENERATION_QUALIFIER,
}


@dataclass(frozen=True)
class StationCertificate:
    """The verified fields of a station's certificate. Each renewal increments `generation`."""

    station_id: StationId
    serial: bytes  # of the station's identity
    generation: int
    fingerprint: bytes
    expires: int


@dataclass(frozen=True, repr=False)
class CertificateAuthority:
    federation: str
    key: bytes

    @cached_property
    def _key(self) -> EllipticCurvePrivateKey:
        return tls.load_key(self.key)

    def issue_root_certificate(self, expires: float) -> bytes:
        constraints = x509.BasicConstraints(ca=True, path_length=0)
        return self._sign_certificate(
            self._issuer_name, self._key.public_key(), expires, constraints
        )

    def issue_provider_certificate(self, key: bytes, host: str, expires: float) -> bytes:
        name: x509.GeneralName
        try:
            name = x509.IPAddress(ipaddress.ip_address(host))
        except ValueError:
            name = x509.DNSName(host)
        return self._sign_certificate(
            _build_name(common="Chargefed provider"),
            tls.load_key(key).public_key(),
            expires,
            x509.SubjectAlternativeName([name]),
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        )

    def issue_station_certificate(
        self, request: bytes, identity: Identity, generation: int, expires: float
    ) -> bytes:
        uri = x509.UniformResourceIdentifier(self._uri_prefix + identity.name)
        return self._sign_certificate(
            _build_name(
                common=identity.name, serial=identity.serial.hex(), generation=str(generation)
            ),
            tls.extract_requested_key(request),
            expires,
            x509.SubjectAlternativeName([uri]),
            # Without this restriction, a station could impersonate the provider to another.
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH]),
        )

    def verify_station_certificate(self, pem: bytes) -> StationCertificate:
        """Verify that this CA issued `pem` to a station. Expiry is not checked."""
        certificate = tls.load_certificate(pem)
        try:
            signed_bytes, algorithm = certificate.tbs_certificate_bytes, ECDSA(SHA256())
            self._key.public_key().verify(certificate.signature, signed_bytes, algorithm)
            (uri,) = certificate.extensions.get_extension_for_class(
                x509.SubjectAlternativeName
            ).value
            name, serial, generation = (str(part.value) for part in certificate.subject)
        except (InvalidSignature, x509.ExtensionNotFound, ValueError) as error:
            raise PeerError(_INVALID_CERTIFICATE_MESSAGE) from error
        if uri != x509.UniformResourceIdentifier(self._uri_prefix + name):
            raise PeerError(_INVALID_CERTIFICATE_MESSAGE)
        return StationCertificate(
            StationId(name),
            bytes.fromhex(serial),
            int(generation),
            tls.compute_fingerprint(pem),
            tls.get_expiry_time(pem),
        )

    @property
    def _uri_prefix(self) -> str:
        return f"spiffe://{self.federation}/station/"

    @property
    def _issuer_name(self) -> x509.Name:
        return _build_name(common=f"Chargefed {self.federation}")

    def _sign_certificate(
        self,
        subject: x509.Name,
        key: EllipticCurvePublicKey,
        expires: float,
        *extensions: x509.ExtensionType,
    ) -> bytes:
        builder = x509.CertificateBuilder(
            issuer_name=self._issuer_name,
            subject_name=subject,
            public_key=key,
            serial_number=x509.random_serial_number(),
        )
        builder = builder.not_valid_before(VALID_FROM)
        builder = builder.not_valid_after(datetime.fromtimestamp(expires, UTC))
        for extension in extensions:
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(self._key, SHA256()).public_bytes(tls.PEM)


def _build_name(**parts: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(_NAME_OIDS[part], text) for part, text in parts.items()])
