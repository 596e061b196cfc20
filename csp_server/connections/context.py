"""The dependencies that the running provider's handlers and servicers share."""

from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Self

from chargefed.runtime.clock import Clock
from csp_server.connections.dispatcher import MessageDispatcher
from csp_server.connections.metrics import Metrics
from csp_server.connections.registry import ConnectionRegistry
from csp_server.connections.state_store import StateStore
from csp_server.provider import Provider
from csp_server.settings import Settings
from csp_server.storage.leadership import Leadership


@dataclass(frozen=True)
class ServerContext:
    """Valid for one leadership term. Use its parts only on the event loop."""

    provider: Provider
    metrics: Metrics
    store: StateStore
    connections: ConnectionRegistry
    dispatcher: MessageDispatcher

    @classmethod
    def from_provider(
        cls, provider: Provider, leadership: Leadership, executor: Executor, metrics: Metrics
    ) -> Self:
        store, dispatcher = StateStore(provider.database, leadership, executor), MessageDispatcher()
        connections = ConnectionRegistry(provider, store, dispatcher, metrics)
        store.reload_listeners.append(connections.disconnect_unauthorized_stations)
        store.reload_listeners.append(lambda: metrics.recovering.set(store.is_recovering))
        store.change_listeners.append(lambda: metrics.observe_state(store.state))
        store.change_listeners.append(dispatcher.notify_state_change)
        return cls(provider, metrics, store, connections, dispatcher)

    @property
    def settings(self) -> Settings:
        return self.provider.settings

    @property
    def clock(self) -> Clock:
        return self.provider.clock
