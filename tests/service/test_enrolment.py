import asyncio
import stat
import time

import grpc
import pytest

from chargefed.protocol.network import ENROLMENT_PORT_OFFSET
from chargefed.protocol.service_pb2 import EnrolRequest
from chargefed.protocol.service_pb2_grpc import EnrolmentStub
from chargefed.runtime.clock import SYSTEM_CLOCK
from chargefed.runtime.errors import InputError
from chargefed.security import tls
from cs_client.transport.channel import ProviderEndpoint
from cs_client.transport.connection import ProviderConnection
from cs_client.transport.enrolment import renew_expired_certificate
from csp_server.admin import operations
from csp_server.certificates import CertificateAuthority
from csp_server.storage.audit import list_latest_entries
from tests.support.in_process_federation import (
    ToyTrainer,
    cancel_task,
    create_in_process_federation,
    wait_until,
)

pytestmark = pytest.mark.anyio

IDLE_SCHEDULE = {"min_stations": 99}
DAYS_PER_SECOND = 1 / 86_400


async def request_enrolment(invitation, key, auth=None):
    request = EnrolRequest(
        auth=auth or invitation.auth_token, request_pem=tls.create_certificate_request(key)
    )
    async with ProviderEndpoint.from_federation_info(invitation.federation_info).open_channel(
        ENROLMENT_PORT_OFFSET
    ) as channel:
        return await EnrolmentStub(channel).Enrol(request, wait_for_ready=True, timeout=20)


def start_trainer(federation, connection, **changes):
    credentials = connection.credentials.model_copy(update=changes)
    credentials.__dict__.pop("signer", None)
    endpoint = ProviderEndpoint.from_federation_info(credentials.federation_info)
    trainer = ToyTrainer(ProviderConnection(connection.store, credentials, endpoint, SYSTEM_CLOCK))
    trainer.task = federation.start_task(trainer.connection.run([trainer]))
    return trainer


async def renew_certificate(store, credentials):
    endpoint = ProviderEndpoint.from_federation_info(credentials.federation_info)
    return await renew_expired_certificate(store, credentials, endpoint, SYSTEM_CLOCK)


async def wait_for_rejection(federation, name, cause):
    await wait_until(lambda: cause in federation.get_status(name).reason)


async def test_enrolment_waits_for_the_provider_and_keeps_secrets_private(tmp_path):
    async with create_in_process_federation(tmp_path, schedule=IDLE_SCHEDULE) as federation:
        enrolment_task = federation.start_task(federation.enrol_station("depot"))
        await asyncio.sleep(0.3)
        assert federation.get_status("depot").state == "invited"
        federation.start_provider()
        connection = await enrolment_task
        assert federation.get_status("depot").state == "active"

        provider_files = [
            *federation.provider.directory.iterdir(),
            *(tmp_path / "authority").iterdir(),
        ]
        for path in [
            *provider_files,
            connection.store.credentials_file,
            tmp_path / "depot.invitation",
        ]:
            assert stat.S_IMODE(path.stat().st_mode) == 0o600, path
        for path in provider_files:
            assert connection.credentials.tls_key not in path.read_bytes()
            assert connection.credentials.signing_key not in path.read_bytes()


async def test_invitation_is_single_use_and_idempotent_for_the_same_key(tmp_path):
    async with create_in_process_federation(tmp_path, schedule=IDLE_SCHEDULE) as federation:
        federation.start_provider()
        invitation, key = federation.invite_station("depot"), tls.generate_key()
        assert await request_enrolment(invitation, key) == await request_enrolment(invitation, key)
        with pytest.raises(InputError, match="already been used"):
            await federation.enrol_station("depot", invitation)
        await wait_for_rejection(federation, "depot", "already been used")


async def test_expired_invitation_is_rejected_with_the_reason_in_the_status(tmp_path):
    async with create_in_process_federation(
        tmp_path, schedule=IDLE_SCHEDULE, limits={"invitation_days": DAYS_PER_SECOND / 1000}
    ) as federation:
        federation.start_provider()
        with pytest.raises(InputError, match="has expired"):
            await federation.enrol_station("depot")
        await wait_for_rejection(federation, "depot", "has expired")
        assert federation.get_status("depot").state == "invited"


async def test_invitation_is_not_sent_to_a_server_of_another_ca(tmp_path):
    async with create_in_process_federation(tmp_path, schedule=IDLE_SCHEDULE) as federation:
        federation.start_provider()
        invitation, now = federation.invite_station("depot"), time.time()
        other = CertificateAuthority("other", tls.generate_key()).issue_root_certificate(now + 1000)
        info = invitation.federation_info.model_copy(update={"ca_certificate": other})
        with pytest.raises(InputError, match="not from this federation's CA"):
            await federation.enrol_station(
                "depot", invitation.model_copy(update={"federation_info": info})
            )
        await federation.enrol_station("depot", invitation)


async def test_failed_enrolments_are_rate_limited(tmp_path):
    async with create_in_process_federation(
        tmp_path, schedule=IDLE_SCHEDULE, limits={"failed_enrolments_per_minute": 3}
    ) as federation:
        federation.start_provider()
        invitation, key, codes = federation.invite_station("depot"), tls.generate_key(), []
        for _ in range(5):
            with pytest.raises(grpc.aio.AioRpcError) as exception_info:
                await request_enrolment(invitation, key, auth=b"guess")
            codes.append(exception_info.value.code().name)
        assert codes == ["PERMISSION_DENIED"] * 3 + ["RESOURCE_EXHAUSTED"] * 2


async def test_mismatched_credentials_are_rejected_without_affecting_their_owner(tmp_path):
    async with create_in_process_federation(tmp_path, schedule=IDLE_SCHEDULE) as federation:
        federation.start_provider()
        depot, mall = (
            await federation.start_station("depot"),
            await federation.enrol_station("mall"),
        )
        depot_credentials, now = depot.connection.credentials, time.time()
        mismatched = start_trainer(
            federation,
            mall,
            identity=depot_credentials.identity,
            signing_key=depot_credentials.signing_key,
        )
        ca = CertificateAuthority(depot_credentials.federation_info.federation, tls.generate_key())
        request = tls.create_certificate_request(depot_credentials.tls_key)
        foreign_ca = start_trainer(
            federation,
            depot.connection,
            certificate=ca.issue_station_certificate(
                request, depot_credentials.signer.identity, 9, now + 1000
            ),
        )
        await wait_for_rejection(federation, "mall", "came with the identity of depot")
        assert (depot.session_count, mismatched.session_count, foreign_ca.session_count) == (
            1,
            0,
            0,
        )
        assert federation.get_status("depot").connected


async def test_revocation_closes_the_stream_and_reinstatement_allows_reconnecting(tmp_path):
    async with create_in_process_federation(tmp_path, schedule=IDLE_SCHEDULE) as federation:
        federation.start_provider()
        depot, mall = (
            await federation.start_station("depot"),
            await federation.start_station("mall"),
        )
        await wait_until(lambda: federation.get_status("depot").connected)
        operations.revoke_station(federation.provider, "depot")
        await wait_until(lambda: not federation.get_status("depot").connected)
        assert (federation.get_status("depot").state, depot.session_count) == ("revoked", 1)
        with pytest.raises(grpc.aio.AioRpcError, match="revoked"):
            connection = depot.connection
            await renew_certificate(connection.store, connection.credentials)
        operations.reinstate_station(federation.provider, "depot")
        await wait_until(lambda: depot.session_count == 2)
        assert mall.session_count == 1
        actions = [entry.action for entry in federation.run_query(list_latest_entries, 99)]
        assert {"init", "invite", "enrol", "revoke", "reinstate"} <= set(actions)
        assert federation.run_query(federation.provider.audit.verify) == len(actions)


async def test_second_enrolment_invalidates_the_previous_credentials(tmp_path):
    async with create_in_process_federation(tmp_path, schedule=IDLE_SCHEDULE) as federation:
        federation.start_provider()
        original = await federation.start_station("depot")
        invitation = federation.invite_station("depot")
        await wait_until(lambda: federation.get_status("depot").connected)
        connection = await federation.enrol_station("depot", invitation, directory="replacement")
        await wait_for_rejection(federation, "depot", "not the enrolled one")
        replacement = start_trainer(federation, connection)
        await wait_until(lambda: replacement.session_count)
        assert original.session_count == 1


async def test_both_sides_renew_certificates_and_the_old_one_is_invalidated(tmp_path):
    async with create_in_process_federation(
        tmp_path, schedule=IDLE_SCHEDULE, limits={"certificate_days": 4 * DAYS_PER_SECOND}
    ) as federation:
        federation.start_provider()
        depot = await federation.start_station("depot")
        first_credentials = depot.connection.credentials
        await wait_until(
            lambda: time.time() > tls.get_expiry_time(first_credentials.certificate) + 1
        )
        session_count = depot.session_count
        await wait_until(lambda: depot.session_count > session_count)
        assert depot.connection.store.load_credentials().tls_key != first_credentials.tls_key
        with pytest.raises(grpc.aio.AioRpcError, match="has been replaced"):
            await renew_certificate(depot.connection.store, first_credentials)


async def test_renewal_after_expiry_requires_both_station_keys(tmp_path):
    async with create_in_process_federation(
        tmp_path, schedule=IDLE_SCHEDULE, limits={"certificate_days": 3 * DAYS_PER_SECOND}
    ) as federation:
        provider_task = federation.start_provider()
        connection, other = (
            await federation.enrol_station("depot"),
            await federation.enrol_station("mall"),
        )
        old_credentials = connection.credentials
        await cancel_task(provider_task)
        await wait_until(lambda: time.time() > tls.get_expiry_time(old_credentials.certificate) + 1)
        federation.start_provider()
        await federation.enrol_station("readiness-probe")
        for key in ("tls_key", "signing_key"):
            mixed_credentials = old_credentials.model_copy(
                update={key: getattr(other.credentials, key)}
            )
            mixed_credentials.__dict__.pop("signer", None)
            with pytest.raises(grpc.aio.AioRpcError, match="authentication failed"):
                await renew_certificate(connection.store, mixed_credentials)
        depot = start_trainer(federation, connection)
        await wait_until(lambda: depot.session_count)
        assert depot.connection.credentials.certificate != old_credentials.certificate
