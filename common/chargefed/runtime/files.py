"""Atomic writes, TOML settings and directory locks."""

import json
import os
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from chargefed.runtime.errors import ChargefedError, InputError, format_validation_error

_MIN_SHARED_COLUMNS = 5
_MAX_COMPARED_CHARACTERS = 1 << 26
_PAGE_MARKER = '<header class="bar"><div><strong>Chargefed</strong>'  # see rendering's file.html


def write_atomically(path: Path, content: bytes | str, *, secret: bool = False) -> None:
    """Replace `path` durably: after a crash it holds the old content or the new, never a mix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            os.fchmod(descriptor, 0o600 if secret else 0o644)
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(descriptor)
        Path(temporary).replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        Path(temporary).unlink(missing_ok=True)
    sync_to_disk(path.parent)


def write_result(path: Path, text: str, *, secret: bool = False) -> None:
    """Write `text` to a user-supplied `path`, replacing only an earlier result of the same kind.

    The check keeps a mistyped `path` from overwriting an export or a settings file.
    """
    if path.exists() and not (path.is_file() and _has_same_kind(path, text)):
        raise InputError(f"{path} exists and is something else; remove it, or use another name")
    write_atomically(path, text, secret=secret)


def _has_same_kind(path: Path, text: str) -> bool:
    """Whether `path` is empty, or has the CSV columns, the JSON keys or the page frame of `text`.

    A later release may append columns or add keys, so `path` may lack some.
    """
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        existing = file.read(_MAX_COMPARED_CHARACTERS)
    if not existing:
        return True
    if text.startswith("<"):
        return _PAGE_MARKER in existing
    if text.startswith("{"):
        existing_keys, keys = _parse_json_keys(existing), _parse_json_keys(text)
        return existing_keys <= keys and 2 * len(existing_keys) > len(keys)
    existing_columns, columns = (
        content.partition("\n")[0].split(",") for content in (existing, text)
    )
    return existing_columns == columns[: max(_MIN_SHARED_COLUMNS, len(existing_columns))]


def _parse_json_keys(text: str) -> set[str]:
    """Return the keys of the object at the start of JSON or JSON Lines."""
    try:
        document, _ = json.JSONDecoder().raw_decode(text)
    except ValueError, RecursionError:
        return set()
    return set(document) if isinstance(document, dict) else set()


def sync_to_disk(path: Path) -> None:
    """Flush a file, or a directory's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_toml[Model: BaseModel](path: Path, model: type[Model]) -> Model:
    try:
        return model(**tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}") from error
    except ValidationError as error:
        raise InputError(f"{path}: {format_validation_error(error)}") from error


@contextmanager
def lock_directory(directory: Path, process_name: str, *, timeout_s: float = 0) -> Iterator[None]:
    """Lock `directory` exclusively. The operating system releases the lock at process exit."""
    lock = FileLock(directory / "run.lock", timeout=timeout_s)
    try:
        lock.acquire()
    except Timeout as error:
        raise ChargefedError(f"another {process_name} is already running on {directory}") from error
    try:
        yield
    finally:
        lock.release()
