"""TLS channels to the provider, and the text of their errors."""

from dataclasses import dataclass
from typing import Self
from urllib.request import getproxies_environment, proxy_bypass

import grpc

from chargefed.protocol.network import CONNECTION_OPTIONS, format_address, is_loopback
from chargefed.runtime.errors import InputError
from chargefed.security.invitation import FederationInfo

MAX_FRAME_BYTES = 64 << 20


@dataclass(frozen=True)
class ProviderEndpoint:
    federation_info: FederationInfo
    host: str
    port: int

    @classmethod
    def from_federation_info(
        cls, federation_info: FederationInfo, server: str | None = None
    ) -> Self:
        """`server`, as HOST:PORT, overrides the address in `federation_info`."""
        if server is None:
            return cls(federation_info, federation_info.host, federation_info.port)
        host, _, port = server.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 65_535):
            raise InputError(f"--server must be HOST:PORT, not {server!r}")
        return cls(federation_info, host.strip("[]"), int(port))

    def open_channel(
        self, port_offset: int = 0, key: bytes | None = None, certificate: bytes | None = None
    ) -> grpc.aio.Channel:
        """Trust only the federation's CA, and only for the host name in `federation_info`."""
        return grpc.aio.secure_channel(
            f"dns:///{format_address(self.host, self.port + port_offset)}",
            grpc.ssl_channel_credentials(self.federation_info.ca_certificate, key, certificate),
            [
                *CONNECTION_OPTIONS,
                ("grpc.ssl_target_name_override", self.federation_info.host),
                ("grpc.max_receive_message_length", MAX_FRAME_BYTES),
                *build_proxy_options(self.host),
                ("grpc.service_config_disable_resolution", True),
                ("grpc.enable_retries", False),
                # With the global pool, a new channel inherits the previous channel's backoff.
                ("grpc.use_local_subchannel_pool", True),
            ],
        )


def build_proxy_options(host: str) -> list[tuple[str, str | bool]]:
    """gRPC reads only the lower-case variables, so HTTPS_PROXY and NO_PROXY are applied here."""
    if is_loopback(host) or proxy_bypass(host):
        return [("grpc.enable_http_proxy", False)]
    if not (url := getproxies_environment().get("https")):
        return []
    scheme, _, address = url.rpartition("://")
    if scheme.lower() not in ("", "http"):
        raise InputError("HTTPS_PROXY must be an http:// URL; TLS runs inside the proxy's tunnel")
    return [("grpc.http_proxy", f"http://{address}")]


def is_certificate_error(error: grpc.aio.AioRpcError) -> bool:
    """Whether the server's certificate failed verification. gRPC has no status code for that."""
    details = (error.details() or "").lower()
    return "certificate_verify_failed" in details or "verification check failed" in details


def format_rpc_error(error: grpc.aio.AioRpcError) -> str:
    if is_certificate_error(error):
        return (
            "the server's certificate is not from this federation's CA for this host, "
            "or this machine's clock is outside its validity period"
        )
    return error.details() or error.code().name
