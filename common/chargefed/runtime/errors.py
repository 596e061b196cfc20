"""Exceptions that are reported as a one-line message without a traceback."""

from pydantic import ValidationError


class ChargefedError(Exception):
    """An expected failure. The message names the cause and, where there is one, the remedy."""

    exit_status = 1


class InputError(ChargefedError):
    """A file, option or setting from the user is invalid."""

    exit_status = 2


class PeerError(ChargefedError):
    """The remote peer sent an invalid or unauthorized message."""


def format_validation_error(error: ValidationError) -> str:
    """Format `error` as one line. Input values are omitted, since they may be secret."""
    problems = []
    for problem in error.errors(include_input=False):
        location = ".".join(str(part) for part in problem["loc"])
        message = "unknown setting" if problem["type"] == "extra_forbidden" else problem["msg"]
        message = message.removeprefix("Value error, ")
        problems.append(f"{location}: {message}" if location else message)
    return "; ".join(problems)
