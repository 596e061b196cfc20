"""Federation creation and station invitations. No other module reads the master key."""

import hashlib
import secrets
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import tomlkit
from pydantic import Field

from chargefed.demand.series import DemandSeries
from chargefed.forecasting.network import LAYOUT
from chargefed.protocol.network import NAME_PATTERN
from chargefed.runtime.clock import SYSTEM_CLOCK, Clock
from chargefed.runtime.documents import Document
from chargefed.runtime.errors import InputError
from chargefed.runtime.files import write_atomically
from chargefed.runtime.identifiers import StationId
from chargefed.security import tls
from chargefed.security.handshake import PROVIDER_NAME
from chargefed.security.identity import Identity, MasterKey
from chargefed.security.invitation import Invitation
from csp_server.certificates import CertificateAuthority
from csp_server.federation.first_model import prepare_first_model
from csp_server.federation.state import FederationState, create_initial_state
from csp_server.paths import DATABASE_FILE, MASTER_KEY_FILE, SECRETS_FILE, SETTINGS_FILE, TOKEN_FILE
from csp_server.provider import Provider, Secrets
from csp_server.settings import Settings
from csp_server.storage import history, registry
from csp_server.storage.audit import AuditEvent, AuditLog
from csp_server.storage.database import Database, migrate_schema

DAY_S = 86_400
FEDERATION_LIFETIME_S = 30 * 365 * DAY_S
IDENTITY_LIFETIME_S = 10 * 365 * DAY_S


class Authority(Document):
    """The schema of `MASTER_KEY_FILE`."""

    federation: str = Field(alias="federation")
    master: MasterKey = Field(alias="master", repr=False)


def get_default_authority_directory(directory: Path) -> Path:
    directory = directory.resolve()
    return directory.with_name(f"{directory.name}-authority")


def require_unused_directories(directory: Path, authority_directory: Path) -> None:
    if authority_directory.resolve().is_relative_to(directory.resolve()):
        raise InputError(
            f"--authority must be outside {directory}, which the running provider reads"
        )
    for name in (SECRETS_FILE, SETTINGS_FILE, DATABASE_FILE):
        if (directory / name).exists():
            raise InputError(
                f"{directory} already holds a federation ({name}); nothing was changed"
            )
    if (authority_directory / MASTER_KEY_FILE).exists():
        raise InputError(
            f"{authority_directory} already holds a federation's master key; move it, or select "
            "another directory with --authority"
        )


def create_federation_from_history(
    directory: Path,
    authority_directory: Path,
    settings: Settings,
    resolution_minutes: int,
    demand_history: Sequence[DemandSeries],
    clock: Clock = SYSTEM_CLOCK,
) -> None:
    """Prepare the first model from `demand_history`, or from simulated sites if it is empty."""
    weights, reference = prepare_first_model(demand_history, resolution_minutes)
    create_federation(
        directory,
        authority_directory,
        settings,
        resolution_minutes,
        create_initial_state(weights, LAYOUT),
        reference.to_bytes(),
        clock,
    )


def create_federation(
    directory: Path,
    authority_directory: Path,
    settings: Settings,
    resolution_minutes: int,
    state: FederationState,
    reference: bytes,
    clock: Clock = SYSTEM_CLOCK,
) -> None:
    """Create the keys, settings and database. On failure, delete the files so a retry can run."""
    require_unused_directories(directory, authority_directory)
    master_key, now = MasterKey.generate(), clock.now()
    provider_secrets = _generate_secrets(master_key, resolution_minutes, now)
    federation = provider_secrets.federation
    for path in (directory, authority_directory):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        if not settings.database_url:
            (directory / DATABASE_FILE).touch(mode=0o600)
        with closing(Database(settings.database_url or directory / DATABASE_FILE)) as database:
            database.require_empty()
            with database.begin_write() as db:
                migrate_schema(db)
                history.initialize_federation(db, federation, state, reference)
                history.add_model(db, state.published, "first model", now, max_models=1)
                audit_log = AuditLog(provider_secrets.audit_key, clock)
                audit_log.append(db, AuditEvent("operator", "init", federation))
                authority = Authority(federation=federation, master=master_key)
                authority.save(authority_directory / MASTER_KEY_FILE, secret=True)
                write_atomically(directory / SETTINGS_FILE, _format_settings(settings), secret=True)
                write_atomically(directory / TOKEN_FILE, secrets.token_urlsafe(32), secret=True)
                provider_secrets.save(directory / SECRETS_FILE, secret=True)
    except BaseException:
        for name in (DATABASE_FILE, SETTINGS_FILE, TOKEN_FILE, SECRETS_FILE):
            (directory / name).unlink(missing_ok=True)
        (authority_directory / MASTER_KEY_FILE).unlink(missing_ok=True)
        raise


def invite_stations(
    provider: Provider,
    authority_directory: Path,
    station_ids: Sequence[StationId],
    output_directory: Path,
) -> list[Path]:
    """Write NAME.invitation for each of `station_ids`, and return the paths."""
    for station_id in station_ids:
        if not NAME_PATTERN.fullmatch(station_id):
            raise InputError(
                f"{station_id!r} is not a valid station name: use up to 63 ASCII letters, digits, "
                "dots, hyphens and underscores, starting with a letter or digit"
            )
    master_key, now = _load_master_key(provider, authority_directory), provider.clock.now()
    expires = int(now + provider.settings.limits.invitation_days * DAY_S)
    invitations, sealed_keys = {}, {}
    for station_id in station_ids:
        identity = Identity.generate(
            provider.secrets.federation, "station", station_id, int(now + IDENTITY_LIFETIME_S)
        )
        invitation = invitations[station_id] = Invitation(
            federation_info=provider.federation_info,
            identity=identity.encoded,
            token=secrets.token_bytes(32),
            expires_at=expires,
        )
        sealed_keys[station_id] = invitation.wrap_key(master_key.extract_signing_key(identity))
    _reject_case_conflicts(provider, station_ids)
    # Write the files before the rows. A file without a row is harmless, whereas a row without a
    # file invalidates the previous invitation and provides no replacement.
    paths = [output_directory / f"{station_id}.invitation" for station_id in invitations]
    for path, invitation in zip(paths, invitations.values(), strict=True):
        invitation.save(path, secret=True)
    with provider.database.begin_admin_write() as db:
        for station_id, invitation in invitations.items():
            auth_digest = hashlib.sha256(invitation.auth_token).digest()
            registry.add_invitation(
                db, station_id, invitation.identity, auth_digest, sealed_keys[station_id], expires
            )
        events = (AuditEvent("operator", "invite", station_id) for station_id in invitations)
        provider.audit.append(db, *events)
    return paths


def _reject_case_conflicts(provider: Provider, station_ids: Sequence[StationId]) -> None:
    with provider.database.begin_read() as db:
        ids_by_lowercase = {name.lower(): name for name in registry.list_registrations(db)}
    for station_id in station_ids:
        existing_id = ids_by_lowercase.setdefault(station_id.lower(), station_id)
        if existing_id != station_id:
            raise InputError(
                f"{station_id} differs from the station {existing_id} only in letter case"
            )


def _load_master_key(provider: Provider, authority_directory: Path) -> MasterKey:
    if not (authority_directory / MASTER_KEY_FILE).is_file():
        raise InputError(
            f"no master key in {authority_directory}; specify its directory with --authority"
        )
    authority = Authority.load(authority_directory / MASTER_KEY_FILE)
    if authority.federation != provider.secrets.federation:
        raise InputError(
            f"the master key in {authority_directory} belongs to another federation: "
            f"expected {provider.secrets.federation}, got {authority.federation!r}"
        )
    return authority.master


def _generate_secrets(master_key: MasterKey, resolution_minutes: int, now: float) -> Secrets:
    federation, expires = secrets.token_hex(8), int(now + FEDERATION_LIFETIME_S)
    identity = Identity.generate(federation, "provider", PROVIDER_NAME, expires)
    ca = CertificateAuthority(federation, tls.generate_key())
    return Secrets(
        federation=federation,
        resolution_minutes=resolution_minutes,
        public=master_key.public,
        identity=identity.encoded,
        ca_certificate=ca.issue_root_certificate(expires),
        ca_key=ca.key,
        signing_key=master_key.extract_signing_key(identity),
        decryption_key=master_key.extract_decryption_key(identity),
        audit_key=secrets.token_bytes(32),
    )


def _format_settings(settings: Settings) -> str:
    """Format the options of `init` as TOML. All other settings keep their defaults."""
    values = settings.model_dump(
        include={"format", "host", "port", "database_url", "timezone"}, exclude_none=True
    )
    if (budget_share := settings.federation.budget_share) is not None:
        values["federation"] = {"budget_share": budget_share}
    header = "# See the manual's settings page for all available settings.\n"
    return header + tomlkit.dumps(values)
