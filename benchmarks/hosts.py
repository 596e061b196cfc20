"""Simulated hosts: network namespaces connected by an isolated bridge.

Needs root, iproute2 and nftables, and for delay vde-switch and vde-wirefilter.
"""

import secrets
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

from tenacity import Retrying, retry_if_not_result, stop_after_delay, wait_fixed

REQUIRED_PROGRAMS = ("ip", "nft", "vde_switch", "wirefilter")
_SWITCH = "switch"


def wait_until(predicate: Callable[[], object], timeout_s: float, interval_s: float) -> None:
    """Poll `predicate` until it is true. Raise `tenacity.RetryError` after `timeout_s`."""
    Retrying(
        retry=retry_if_not_result(bool),
        stop=stop_after_delay(timeout_s),
        wait=wait_fixed(interval_s),
    )(predicate)


class Network:
    def __init__(self, hosts: Sequence[str], directory: Path) -> None:
        self.addresses = {host: f"10.84.70.{n}" for n, host in enumerate(hosts, 1)}
        self._ports = {host: f"port{n}" for n, host in enumerate(hosts, 1)}
        self._directory, self._namespace_prefix = directory, f"chargefed-{secrets.token_hex(3)}"

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            for host in (_SWITCH, *self.addresses):
                subprocess.run(["ip", "netns", "add", self._get_namespace(host)], check=True)
                cleanup.callback(
                    subprocess.run, ["ip", "netns", "delete", self._get_namespace(host)]
                )
            self._run_ip(_SWITCH, "link add lan up type bridge")
            for host, port in self._ports.items():
                peer = f"peer name eth0 netns {self._get_namespace(host)}"
                self._run_ip(
                    _SWITCH, f"link add {port} type veth {peer}", f"link set {port} master lan up"
                )
                address = f"address add {self.addresses[host]}/24 dev eth0"
                self._run_ip(host, address, "link set eth0 up", "link set lo up")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def get_command_prefix(self, host: str) -> list[str]:
        """Return a command prefix that runs a command on `host` without forking."""
        return ["ip", "netns", "exec", self._get_namespace(host)]

    def write_hosts_file(self, **aliases: Iterable[str]) -> Path:
        """Write an /etc/hosts file. Each alias resolves to all of its hosts."""
        names = {host: [host] for host in self.addresses} | aliases
        lines = [f"{self.addresses[host]} {name}\n" for name in names for host in names[name]]
        (path := self._directory / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
        return path

    @contextmanager
    def partition_host(self, host: str, others: Iterable[str]) -> Iterator[None]:
        """Drop all packets between `host` and `others`."""
        peer_addresses = "{ " + ", ".join(self.addresses[other] for other in others) + " }"
        host_address, table = self.addresses[host], f"bridge cut-{secrets.token_hex(3)}"
        rules = f"""table {table} {{ chain crossing {{
            type filter hook forward priority 0
            ip saddr {host_address} ip daddr {peer_addresses} drop
            ip daddr {host_address} ip saddr {peer_addresses} drop
        }}
        }}"""
        self._run_on_host(_SWITCH, ["nft", "--file", "-"], rules)
        try:
            yield
        finally:
            self._run_on_host(_SWITCH, ["nft", f"delete table {table}"])

    @contextmanager
    def delay_packets(self, host: str, delay_ms: int, jitter_ms: int) -> Iterator[None]:
        """Route the host's link through wirefilter, which adds `delay_ms` in each direction."""
        port = self._ports[host]
        delay_bridge, host_tap, lan_tap = f"{port}-detour", f"{port}-near", f"{port}-far"
        hub = self._directory / f"hub-{secrets.token_hex(3)}"
        with ExitStack() as cleanup:
            self._run_ip(
                _SWITCH,
                f"link add {delay_bridge} up type bridge",
                *(f"tuntap add {tap} mode tap" for tap in (host_tap, lan_tap)),
                f"link set {host_tap} master {delay_bridge} up",
                f"link set {lan_tap} master lan up",
            )
            cleanup.callback(
                self._run_ip,
                _SWITCH,
                *(f"link delete {link}" for link in (delay_bridge, host_tap, lan_tap)),
            )
            cleanup.enter_context(
                self._start_process("vde_switch", "--hub", "--tap", host_tap, "--sock", hub)
            )
            wait_until((hub / "ctl").exists, timeout_s=10, interval_s=0.02)
            filter_arguments = "-v", f"{hub}:tap://{lan_tap}", "-d", f"{delay_ms}+{jitter_ms}"
            cleanup.enter_context(self._start_process("wirefilter", *filter_arguments))
            self._run_ip(_SWITCH, f"link set {port} master {delay_bridge}")
            cleanup.callback(self._run_ip, _SWITCH, f"link set {port} master lan")
            yield

    @contextmanager
    def throttle_link(self, host: str, rate_kbit: int, delay_ms: int) -> Iterator[None]:
        """Limit each direction to `rate_kbit` per second with a deep queue, and add `delay_ms`."""
        limit = ["root", "tbf", "rate", f"{rate_kbit}kbit", "burst", "1600", "latency", "10s"]
        with self.delay_packets(host, delay_ms, 0), ExitStack() as cleanup:
            for side, device in ((host, "eth0"), (_SWITCH, self._ports[host])):
                self._run_on_host(side, ["tc", "qdisc", "add", "dev", device, *limit])
                cleanup.callback(
                    self._run_on_host, side, ["tc", "qdisc", "del", "dev", device, "root"]
                )
            yield

    @contextmanager
    def _start_process(self, *command: object) -> Iterator[None]:
        """Keep stdin open, because vde_switch and wirefilter exit at EOF."""
        with subprocess.Popen(
            [*self.get_command_prefix(_SWITCH), *map(str, command)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as process:
            try:
                yield
                if process.poll() is not None:
                    raise RuntimeError(
                        f"{command[0]} exited early with status {process.returncode}"
                    )
            finally:
                process.kill()

    def _get_namespace(self, host: str) -> str:
        return f"{self._namespace_prefix}-{host}"

    def _run_ip(self, host: str, *commands: str) -> None:
        self._run_on_host(host, ["ip", "-batch", "-"], "\n".join(commands))

    def _run_on_host(self, host: str, command: list[str], text: str = "") -> None:
        subprocess.run(
            [*self.get_command_prefix(host), *command], input=text + "\n", text=True, check=True
        )
