"""The health probe for the local provider. It avoids heavy imports, because it runs often."""

import os
from pathlib import Path

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from pydantic import BaseModel, ConfigDict, model_validator

from chargefed.protocol.network import (
    DEFAULT_PORT,
    ENROLMENT_PORT_OFFSET,
    format_address,
    is_loopback,
)
from chargefed.runtime.documents import Document
from chargefed.runtime.errors import ChargefedError, InputError
from chargefed.runtime.files import read_toml
from csp_server.paths import SECRETS_FILE, SETTINGS_FILE


class _Endpoint(BaseModel):
    """Only the address settings: `Settings` imports NumPy, and fails on unrelated errors."""

    host: str
    port: int = DEFAULT_PORT
    listen: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _apply_environment_overrides(cls, values: dict[str, object]) -> dict[str, object]:
        overrides = {name: os.environ.get(f"CHARGEFED_{name.upper()}") for name in cls.model_fields}
        return values | {name: value for name, value in overrides.items() if value}

    @property
    def local_host(self) -> str:
        if self.listen is None:
            return self.host if is_loopback(self.host) else "127.0.0.1"
        return "127.0.0.1" if self.listen in ("::", "0.0.0.0") else self.listen


class _TrustAnchor(Document):
    """The public part of the provider's secrets."""

    model_config = ConfigDict(extra="ignore")

    ca_certificate: bytes


def check_health(directory: Path, timeout_s: float) -> str:
    """Return the address that responded within `timeout_s`, or raise ChargefedError.

    The probe connects to the listen address. At the public host name, a standby's probe would
    reach the leader.
    """
    if not (directory / SECRETS_FILE).is_file():
        raise InputError(f"{directory} holds no federation; create one with `csp-server init`")
    settings = read_toml(directory / SETTINGS_FILE, _Endpoint)
    credentials = grpc.ssl_channel_credentials(
        _TrustAnchor.load(directory / SECRETS_FILE).ca_certificate
    )
    target_address = format_address(settings.local_host, settings.port + ENROLMENT_PORT_OFFSET)
    options = [
        ("grpc.ssl_target_name_override", settings.host),
        ("grpc.enable_http_proxy", False),
        ("grpc.service_config_disable_resolution", True),
        ("grpc.use_local_subchannel_pool", True),
    ]
    try:
        with grpc.secure_channel(f"dns:///{target_address}", credentials, options) as channel:
            # A provider that does not serve closes its ports, so any response means healthy.
            HealthStub(channel).Check(HealthCheckRequest(), timeout=timeout_s)
    except grpc.RpcError as error:
        raise ChargefedError(
            f"not serving at {target_address}: {_describe_rpc_error(error, timeout_s)}"
        ) from error
    return target_address


def _describe_rpc_error(error: grpc.RpcError, timeout_s: float) -> str:
    details = error.details() or error.code().name
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return f"no answer within {timeout_s:g} s"
    if "connection refused" in details.lower():
        return "the provider is stopped, standing by, or without its database"
    return details
