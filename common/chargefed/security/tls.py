"""P-256 keys, certificate requests and certificates, all as PEM."""

import hashlib

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256

from chargefed.runtime.errors import PeerError
from chargefed.security.identity import AuthenticationError

PEM = serialization.Encoding.PEM


def generate_key() -> bytes:
    return ec.generate_private_key(ec.SECP256R1()).private_bytes(
        PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def load_key(key: bytes) -> ec.EllipticCurvePrivateKey:
    private_key = serialization.load_pem_private_key(key, None)
    if not isinstance(private_key, ec.EllipticCurvePrivateKey):
        raise ValueError("expected a P-256 key")
    return private_key


def load_certificate(certificate: bytes) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(certificate)
    except (ValueError, x509.InvalidVersion) as error:
        raise PeerError("malformed certificate") from error


def create_certificate_request(key: bytes) -> bytes:
    builder = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([]))
    return builder.sign(load_key(key), SHA256()).public_bytes(PEM)


def extract_requested_key(request: bytes) -> ec.EllipticCurvePublicKey:
    """Return the public key. Other fields are ignored, so a station cannot choose its name."""
    try:
        csr = x509.load_pem_x509_csr(request)
        key, is_signature_valid = csr.public_key(), csr.is_signature_valid
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion) as error:
        raise PeerError("malformed certificate request") from error
    if not (
        is_signature_valid
        and isinstance(key, ec.EllipticCurvePublicKey)
        and key.curve.name == "secp256r1"
    ):
        raise PeerError("a certificate request must be signed by its own P-256 key")
    return key


def compute_fingerprint(certificate: bytes) -> bytes:
    der = load_certificate(certificate).public_bytes(serialization.Encoding.DER)
    return hashlib.sha256(der).digest()


def get_expiry_time(certificate: bytes) -> int:
    return int(load_certificate(certificate).not_valid_after_utc.timestamp())


def is_valid_at(certificate: bytes, timestamp: float) -> bool:
    valid_from = load_certificate(certificate).not_valid_before_utc.timestamp()
    return valid_from <= timestamp < get_expiry_time(certificate)


def prove_possession(key: bytes, message: bytes) -> bytes:
    return load_key(key).sign(message, ec.ECDSA(SHA256()))


def verify_possession(certificate: bytes, message: bytes, signature: bytes) -> None:
    key = load_certificate(certificate).public_key()
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise AuthenticationError
    try:
        key.verify(signature, message, ec.ECDSA(SHA256()))
    except InvalidSignature as error:
        raise AuthenticationError from error
