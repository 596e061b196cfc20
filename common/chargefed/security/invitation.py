"""The single-use file with which a station enrols. Field aliases are the stored keys."""

from typing import Annotated

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from pydantic import Field

from chargefed.runtime.documents import Document
from chargefed.security.identity import AuthenticationError, PublicParameters

# A constant nonce is safe, because each wrapping key encrypts exactly one message.
WRAP_NONCE = bytes(12)


class FederationInfo(Document):
    """A federation's public configuration."""

    federation: Annotated[str, Field(alias="federation")]
    host: Annotated[str, Field(alias="host", pattern=r"^[A-Za-z0-9._:-]+$")]
    port: Annotated[int, Field(alias="port", ge=1, le=65533)]
    resolution_minutes: Annotated[int, Field(alias="resolution_minutes")]
    ca_certificate: Annotated[bytes, Field(alias="ca_certificate")]
    public: Annotated[PublicParameters, Field(alias="public")]


class Invitation(Document):
    federation_info: Annotated[FederationInfo, Field(alias="card")]
    identity: Annotated[bytes, Field(alias="identity")]
    token: Annotated[bytes, Field(alias="token", min_length=32, max_length=32, repr=False)]
    expires_at: Annotated[int, Field(alias="expires")]

    @property
    def auth_token(self) -> bytes:
        """Sent to the provider, which cannot derive the wrapping key from it."""
        return self._derive_key(b"v1/auth")

    def wrap_key(self, signing_key: bytes) -> bytes:
        return AESGCM(self._derive_key(b"v1/wrap")).encrypt(WRAP_NONCE, signing_key, self.identity)

    def unwrap_key(self, wrapped_key: bytes) -> bytes:
        try:
            return AESGCM(self._derive_key(b"v1/wrap")).decrypt(
                WRAP_NONCE, wrapped_key, self.identity
            )
        except InvalidTag as error:
            raise AuthenticationError from error

    def _derive_key(self, purpose: bytes) -> bytes:
        return HKDF(SHA256(), 32, salt=None, info=purpose).derive(self.token)
