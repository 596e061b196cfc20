"""Answers each of the provider's tasks with one update for all of the station's sites."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import structlog

from chargefed.forecasting.round_types import SkippedRound
from chargefed.protocol import codec
from chargefed.protocol.handler import Message, MessageHandler
from chargefed.protocol.rounds_pb2 import Decline
from chargefed.protocol.service_pb2 import DECLINE, TASK, UPDATE
from chargefed.runtime.errors import ChargefedError, PeerError
from cs_client.sites.station_sites import StationSites
from cs_client.training.station_learner import StationLearner
from cs_client.transport.connection import ProviderConnection

log = structlog.get_logger()


class TrainingHandler(MessageHandler[ProviderConnection]):
    message_types = (TASK,)

    def __init__(self, learner: StationLearner, sites: StationSites) -> None:
        self._learner, self._sites = learner, sites
        self._executor = ThreadPoolExecutor(1, "training")  # Only its thread uses `_learner`.

    async def handle_message(self, connection: ProviderConnection, message: Message) -> None:
        loop = asyncio.get_running_loop()
        reply, summary = await loop.run_in_executor(self._executor, self._run_task, message)
        await connection.send_message(reply, summary)

    def _run_task(self, message: Message) -> tuple[Message, str]:
        """Return the reply to the task in `message`, and its summary for the sent log."""
        # Masking by the whole history would let one privacy block influence another.
        series_by_site = {site_id: site.series for site_id, site in self._sites.sites.items()}
        if not series_by_site:
            return _decline_task(message.round, "the station has not read its data yet")
        try:
            task = codec.decode_task(message.payload, message.round)
            result = self._learner.train(task, series_by_site, self._sites.locate_ledgers())
        except PeerError as error:
            return _decline_task(message.round, str(error))
        except (ChargefedError, OSError) as error:
            # The cause has a local path, so the provider does not get it.
            log.error("the privacy ledger cannot be used", cause=str(error))
            return _decline_task(message.round, "the station's privacy ledger cannot be used")
        if isinstance(result, SkippedRound):
            return _decline_task(message.round, result.reason)
        log.info("trained", round=message.round)
        loss_note = "" if result.held_out_loss is None else ", and a held-out loss"
        summary = f"a change to the model, an example count of {result.example_count}{loss_note}"
        return Message(UPDATE, codec.encode_update(result), result.round), summary


def _decline_task(round_number: int, reason: str) -> tuple[Message, str]:
    log.warning("sitting this round out", round=round_number, reason=reason)
    return Message(DECLINE, Decline(reason=reason).SerializeToString(), round_number), reason
