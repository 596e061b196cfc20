"""Discovery of export files, and detection of changes to them."""

from collections.abc import Collection, Iterable
from pathlib import Path

from chargefed.runtime.errors import InputError

MAX_FILES = 20_000
SUFFIXES = [
    "csv",
    "tsv",
    "txt",
    "gz",
    "zip",
    "xlsx",
    "xlsm",
    "xls",
    "ods",
    "json",
    "jsonl",
    "ndjson",
    "parquet",
]


def list_files(paths: Iterable[Path], *, excluded: Collection[Path] = ()) -> list[Path]:
    """Expand the directories in `paths` recursively, skipping hidden, lock and non-table files.

    The directories in `excluded` are skipped where they are strictly below one of `paths`.
    """
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        root = path.resolve()
        skipped_directories = [
            path / directory.relative_to(root)
            for directory in map(Path.resolve, excluded)
            if root in directory.parents
        ]
        for file in sorted(path.rglob("*")):
            hidden = any(part.startswith((".", "~$")) for part in file.relative_to(path).parts)
            is_documentation = file.stem.lower() in ("readme", "license", "licence", "notes")
            if (
                file.suffix.lower()[1:] in SUFFIXES
                and not hidden
                and not is_documentation
                and not any(map(file.is_relative_to, skipped_directories))
                and file.is_file()
            ):
                files.append(file)
    if len(files) > MAX_FILES:
        raise InputError(
            f"{len(files):,} files exceed the limit of {MAX_FILES:,}; merge or archive some"
        )
    return files


def get_file_fingerprint(path: Path) -> list[int]:
    """Return the size, mtime and ctime of `path`, or [] if `stat` fails."""
    try:
        status = path.stat()
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
