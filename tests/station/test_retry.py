import pytest
from structlog.testing import capture_logs

from cs_client.transport.retry import RetryableError, create_retry_policy

pytestmark = pytest.mark.anyio


async def record_delays(errors):
    """Raise each of `errors` in one attempt, then succeed. Return the delays between attempts."""
    delays, remaining_errors = [], iter(errors)

    async def record_delay(delay_s):
        delays.append(delay_s)

    async def run_attempt():
        if error := next(remaining_errors, None):
            raise error

    await create_retry_policy().copy(sleep=record_delay)(run_attempt)
    return delays


async def test_delay_doubles_up_to_three_seconds_with_jitter():
    first, second, *remaining = await record_delays([RetryableError("refused")] * 2000)

    assert 0.5 <= first <= 1 <= second <= 2
    assert 1.5 <= min(remaining) < 2 < 2.5 < max(remaining) <= 3


async def test_extra_delay_is_added_to_the_backoff():
    (delay_s,) = await record_delays([RetryableError("outdated", (100, 200))])

    assert 100.5 <= delay_s <= 201


async def test_cause_is_sanitized_and_logged_only_when_it_changes():
    causes = ["refused", "refused", "revoked\x1b", "revoked\x1b", "refused"]
    with capture_logs() as logs:
        await record_delays(map(RetryableError, causes))

    assert [entry["cause"] for entry in logs] == ["refused", "revoked ", "refused"]


async def test_other_errors_are_not_retried():
    with pytest.raises(KeyError):
        await record_delays([RetryableError("refused"), KeyError()])
