"""The retry policy for connecting to the provider."""

import random

import structlog
from cachetools import TTLCache
from tenacity import (
    AsyncRetrying,
    RetryCallState,
    retry_if_exception_type,
    wait_exponential,
    wait_random_exponential,
)

from chargefed.protocol.codec import sanitize_text

INITIAL_RETRY_DELAY_S = 1.0  # A provider takes longer than this to restart.
MAX_RETRY_DELAY_S = 3.0
REPEAT_LOG_INTERVAL_S = 300

log = structlog.get_logger()


class RetryableError(Exception):
    """A failed connection attempt. A random delay from `extra_delay_s` is added to the backoff."""

    def __init__(self, cause: str, extra_delay_s: tuple[float, float] = (0, 0)) -> None:
        super().__init__(sanitize_text(cause))
        self.extra_delay_s = extra_delay_s


def create_retry_policy() -> AsyncRetrying:
    """Retry on RetryableError without limit, with exponential backoff.

    Half of each delay is jitter, so that the stations of a fleet do not reconnect simultaneously.
    A repeated cause is logged once per REPEAT_LOG_INTERVAL_S.
    """
    initial_s, max_s = INITIAL_RETRY_DELAY_S / 2, MAX_RETRY_DELAY_S / 2
    backoff = wait_exponential(initial_s, max_s) + wait_random_exponential(initial_s, max_s)
    logged_causes: TTLCache[str, None] = TTLCache(maxsize=1, ttl=REPEAT_LOG_INTERVAL_S)

    def compute_delay(state: RetryCallState) -> float:
        return backoff(state) + random.uniform(*_get_error(state).extra_delay_s)

    def log_failure(state: RetryCallState) -> None:
        cause = str(_get_error(state))
        if state.attempt_number == 1 or cause not in logged_causes:
            logged_causes[cause] = None
            log.warning(
                "not connected to the provider; trying again",
                cause=cause,
                retry_in_s=round(state.upcoming_sleep, 1),
            )

    return AsyncRetrying(
        retry=retry_if_exception_type(RetryableError), wait=compute_delay, before_sleep=log_failure
    )


def _get_error(state: RetryCallState) -> RetryableError:
    error = state.outcome.exception() if state.outcome else None
    assert isinstance(error, RetryableError)
    return error
