"""The stored result of the price feed's last fetch. Reading it needs no HTTP client."""

from pathlib import Path

from chargefed.planning.price_settings import PriceSettings
from chargefed.runtime.documents import Document
from chargefed.runtime.errors import ChargefedError

STATUS_FILE = ".feed-status.json"


class _FeedStatus(Document):
    error: str


def load_feed_error(directory: Path, settings: PriceSettings) -> str:
    """Return the cause of the last fetch's failure, or an empty string."""
    try:
        return _FeedStatus.load(directory / STATUS_FILE).error if settings.feed else ""
    except ChargefedError, OSError:
        return ""


def save_feed_error(directory: Path, settings: PriceSettings, error: str) -> None:
    """An empty `error` records a success."""
    if not error:
        (directory / STATUS_FILE).unlink(missing_ok=True)
    elif error != load_feed_error(directory, settings):
        _FeedStatus(error=error).save(directory / STATUS_FILE)
