"""A station's life cycle: validating its options and data, enrolling, running and leaving."""

import asyncio
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import structlog

from chargefed.runtime.clock import Clock
from chargefed.runtime.errors import InputError
from chargefed.runtime.files import lock_directory
from chargefed.runtime.identifiers import StationId
from chargefed.runtime.local_time import find_zone
from chargefed.runtime.tasks import run_until_first_completed, run_until_stopped
from chargefed.security.identity import Identity
from chargefed.security.invitation import Invitation
from cs_client.handlers.aggregation import AggregationHandler
from cs_client.handlers.forecaster import StationForecaster
from cs_client.handlers.leaving import notify_provider, wait_for_departure
from cs_client.handlers.planning import StationPlanner
from cs_client.handlers.rewards import RewardsHandler
from cs_client.handlers.settlement import SpreadsReceiver
from cs_client.handlers.training import TrainingHandler
from cs_client.handlers.weather import WeatherHandler
from cs_client.privacy.budget import validate_privacy_support
from cs_client.privacy.ledger_location import LedgerLocation
from cs_client.privacy.policy import PrivacyPolicy
from cs_client.sites.station_sites import StationSites
from cs_client.sites.weather_source import WeatherSource
from cs_client.storage.settings import RunOptions, StationSettings
from cs_client.storage.station_store import Departure, StationStore
from cs_client.training.learner import Learner
from cs_client.training.learner_factory import open_learner
from cs_client.training.station_learner import StationLearner
from cs_client.transport.channel import ProviderEndpoint
from cs_client.transport.connection import ProviderConnection, StationHandler
from cs_client.transport.enrolment import enrol_station

type LearnerFactory = Callable[[StationId, PrivacyPolicy, LedgerLocation], Learner]

# A restarted station connects after this time, even if it is still reading its data.
STARTUP_READ_TIMEOUT_S = 30
STOP_TIMEOUT_S = 60  # for a running station to release its directory after `leave`

log = structlog.get_logger()


def run_station(
    store: StationStore,
    options: RunOptions,
    clock: Clock,
    create_learner: LearnerFactory = open_learner,
) -> None:
    """Run until stopped. Only simulations and tests pass `create_learner`."""
    store.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    with lock_directory(store.path, "station"):
        run_until_stopped(_run_station(store, options, clock, create_learner))


def leave_federation(store: StationStore, clock: Clock) -> StationId:
    """Stop the station if it runs, and tell the provider. Repeating this is harmless."""
    options, credentials = store.load_options(), store.load_credentials()
    departure = store.load_departure() or Departure(left_at=int(clock.now()))
    if not departure.is_confirmed:
        departure.save(store.departure_file)
        endpoint = ProviderEndpoint.from_federation_info(
            credentials.federation_info, options.server
        )
        with lock_directory(store.path, "station", timeout_s=STOP_TIMEOUT_S):
            # The stopped station may have renewed its certificate.
            connection = ProviderConnection(store, store.load_credentials(), endpoint, clock)
            asyncio.run(notify_provider(connection))
            departure.model_copy(update={"is_confirmed": True}).save(store.departure_file)
    return credentials.station_id


async def _run_station(
    store: StationStore, options: RunOptions, clock: Clock, create_learner: LearnerFactory
) -> None:
    settings = store.load_settings()
    validate_privacy_support(settings.privacy)
    invitation = _load_unused_invitation(store, options.invitation)
    if store.departure_file.exists() and not invitation:
        raise InputError(
            f"{store.path} has left its federation; to rejoin, add --invitation with a new "
            f"invitation, or ask the operator to reinstate it and delete {store.departure_file}"
        )
    federation_info = (
        invitation.federation_info if invitation else store.load_credentials().federation_info
    )
    endpoint = ProviderEndpoint.from_federation_info(federation_info, options.server)
    sites = StationSites(store, options, federation_info.resolution_minutes, poll_feed=True)
    with closing(sites):
        # Read first, so that an invalid option neither uses the invitation nor is stored.
        await _read_initial_data(sites, options, is_enrolled=invitation is None)
        options.save(store.options_file)
        credentials = (
            await enrol_station(store, invitation, endpoint, clock)
            if invitation
            else store.load_credentials()
        )
        options.model_copy(update={"invitation": None}).save(store.options_file)
        connection = ProviderConnection(store, credentials, endpoint, clock)
        if invitation:
            store.departure_file.unlink(missing_ok=True)
        handlers = _create_handlers(connection, sites, options, settings, create_learner)
        await run_until_first_completed(connection.run(handlers), wait_for_departure(store))


async def _read_initial_data(
    sites: StationSites, options: RunOptions, *, is_enrolled: bool
) -> None:
    store = sites.store
    is_restart = (
        is_enrolled
        and store.options_file.exists()
        and store.load_options() == options.model_copy(update={"invitation": None})
    )
    reading = asyncio.ensure_future(sites.refresh_in_thread())
    await asyncio.wait([reading], timeout=STARTUP_READ_TIMEOUT_S if is_restart else None)
    if reading.done():
        reading.result()
        sites.validate()
        sites.migrate_ledgers()
        log.info("data read", sites=len(sites.sites), timezone=options.timezone)


def _create_handlers(
    connection: ProviderConnection,
    sites: StationSites,
    options: RunOptions,
    settings: StationSettings,
    create_learner: LearnerFactory,
) -> list[StationHandler]:
    station_id, privacy = connection.credentials.station_id, settings.privacy
    forecaster = StationForecaster(sites, privacy, connection.clock)
    planner = StationPlanner(connection, forecaster, privacy)
    weather_source = WeatherSource(sites.store.path, options.weather_file, options.timezone)
    handlers: list[StationHandler] = [
        WeatherHandler(weather_source, sites.calendar, connection.clock, forecaster.set_weather),
        forecaster,
        TrainingHandler(StationLearner(partial(create_learner, station_id, privacy)), sites),
        AggregationHandler(connection, forecaster, planner, privacy, options.timezone),
        RewardsHandler(),
        SpreadsReceiver(),
        planner,
    ]
    if options.traffic_log:
        # Deferred, so that a station without a traffic log does not import the guard.
        from cs_client.handlers.guard import GuardHandler

        zone = find_zone(options.timezone)
        handlers.append(GuardHandler(connection, options.traffic_log, zone, options.learning_hours))
    return handlers


def _load_unused_invitation(store: StationStore, path: Path | None) -> Invitation | None:
    """Return None if the invitation at `path` was used or deleted, so restarts can repeat it."""
    if not store.credentials_file.exists():
        return Invitation.load(path) if path else None
    if path is None or not path.exists():
        return None
    invitation, identity = Invitation.load(path), store.load_credentials().signer.identity
    invited_identity = Identity.from_bytes(invitation.identity)
    if (invited_identity.federation, invited_identity.name) != (identity.federation, identity.name):
        raise InputError(
            f"{store.path} belongs to {identity.name} of federation {identity.federation}, but "
            f"{path} invites {invited_identity.name} to {invited_identity.federation}; "
            "use another directory"
        )
    is_newer = invited_identity != identity and invited_identity.not_after >= identity.not_after
    return invitation if is_newer else None
