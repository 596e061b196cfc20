"""Names, addresses, ports and the gRPC options that both sides must agree on."""

import ipaddress
import re

# Station and federation names must be safe in file names, certificates and tables.
NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")

DEFAULT_PORT = 8470
ENROLMENT_PORT_OFFSET = 1
DASHBOARD_PORT_OFFSET = 2

# The maximum payload of a station's record, other than an update.
MAX_RECORD_BYTES = 256 * 1024

CONNECTION_OPTIONS = [
    # Either side detects a dead peer within 90 s. Pings are most of the CPU time and traffic of
    # an idle connection. The minimum ping interval must be below the keepalive time, or idle
    # streams fail with "Too many pings".
    ("grpc.keepalive_time_ms", 30_000),
    # A ping's acknowledgement queues behind all data in transit: up to 120 kB at 16 kbit/s.
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.ping_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.enable_channelz", False),
]


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
