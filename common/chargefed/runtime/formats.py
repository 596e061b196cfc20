"""Versions of stored formats, and migration from older ones."""

from collections.abc import Callable, Mapping

from chargefed.runtime.errors import ChargefedError

type Migrations[Content] = Mapping[int, Callable[[Content], Content]]
"""Key `n` maps to the function that converts version `n` to version `n + 1`."""


def migrate_format[Content](
    description: str,
    content: Content,
    stored_version: object,
    current_version: int,
    migrations: Migrations[Content] | None = None,
) -> Content:
    """Convert `content` from `stored_version` to `current_version`, or raise ChargefedError."""
    if not isinstance(stored_version, int) or isinstance(stored_version, bool):
        raise ChargefedError(f"{description} is damaged: its format version is {stored_version!r}")
    if stored_version > current_version:
        raise ChargefedError(
            f"{description} has format version {stored_version}, but this release reads up to "
            f"version {current_version}; upgrade Chargefed"
        )
    for version in range(stored_version, current_version):
        if not migrations or version not in migrations:
            raise ChargefedError(
                f"{description} has format version {stored_version}, which no release has written"
            )
        try:
            content = migrations[version](content)
        except (KeyError, TypeError, ValueError) as error:
            raise ChargefedError(
                f"{description} is damaged: it does not match format version {version}"
            ) from error
    return content
