"""Dashboard authentication, by the token or by a session that was opened with it."""

import hmac
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from cachetools import TTLCache

from chargefed.runtime.clock import Clock
from chargefed.runtime.errors import ChargefedError

SESSION_LIFETIME_S = 12 * 3600
MAX_SESSIONS = 1000
MIN_TOKEN_LENGTH = 20


@dataclass(frozen=True)
class Session:
    cookie: str = field(repr=False)
    form_key: str = field(repr=False)  # the CSRF token
    token: str = field(repr=False)

    def has_form_key(self, form_key: str) -> bool:
        return _is_equal(form_key, self.form_key)


class Authenticator:
    """The token's file is read for every request, so replacing it ends all sessions at once."""

    def __init__(self, token_file: Path, clock: Clock) -> None:
        self._token_file = token_file
        self._sessions = TTLCache[str, Session](MAX_SESSIONS, SESSION_LIFETIME_S, clock.now)

    def is_valid_token(self, candidate: str) -> bool:
        try:
            token = self._token_file.read_text(encoding="utf-8-sig").strip()
        except OSError, UnicodeDecodeError:
            token = ""
        if len(token) < MIN_TOKEN_LENGTH:
            raise ChargefedError(
                f"nobody can log in until {self._token_file.name} in the provider's directory "
                f"holds at least {MIN_TOKEN_LENGTH} random characters"
            )
        return _is_equal(candidate.strip(), token)

    def log_in(self, token: str) -> Session | None:
        if not self.is_valid_token(token):
            return None
        cookie, form_key = secrets.token_urlsafe(32), secrets.token_urlsafe(32)
        self._sessions[cookie] = Session(cookie, form_key, token)
        return self._sessions[cookie]

    def get_session(self, cookie: str) -> Session | None:
        session = self._sessions.get(cookie)
        return session if session and self.is_valid_token(session.token) else None

    def log_out(self, session: Session) -> None:
        self._sessions.pop(session.cookie, None)


def _is_equal(candidate: str, secret: str) -> bool:
    return hmac.compare_digest(candidate.encode(errors="replace"), secret.encode())
