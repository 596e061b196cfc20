"""Reading a directory of input files, so that one invalid file does not affect the others."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from stat import S_ISREG

from chargefed.runtime.errors import InputError

TEMPORARY_SUFFIXES = ("~", ".part", ".tmp", ".crdownload")


@dataclass(frozen=True)
class FileVersion:
    path: Path
    modified_ns: int
    size: int
    changed_ns: int  # also changes with the permissions


@dataclass(frozen=True)
class ReadResults[Content]:
    """Each file is a key of `contents` or of `errors`, in the order in which it was listed."""

    contents: dict[FileVersion, Content] = field(default_factory=dict)
    errors: dict[FileVersion, InputError] = field(default_factory=dict)
    # An OSError depends on more than the file's content, so these are read again every time.
    unreadable: set[FileVersion] = field(default_factory=set)


def list_input_files(directory: Path) -> list[FileVersion]:
    """List regular files, newest first, without hidden files and incomplete downloads."""
    files = []
    for path in directory.glob("[!.~]*"):
        try:
            status = path.stat()
        except OSError:
            continue  # The file was renamed after `glob`, or is a dangling symbolic link.
        if S_ISREG(status.st_mode) and not path.name.endswith(TEMPORARY_SUFFIXES):
            files.append(FileVersion(path, status.st_mtime_ns, status.st_size, status.st_ctime_ns))
    return sorted(files, key=lambda file: (-file.modified_ns, file.path.name))


def read_input_files[Content](
    files: Iterable[FileVersion],
    read_file: Callable[[Path], Content],
    previous: ReadResults[Content] | None = None,
) -> ReadResults[Content]:
    """Call `read_file` on each of `files` for which `previous` has no result."""
    results: ReadResults[Content] = ReadResults()
    for file in files:
        if previous and file in previous.contents:
            results.contents[file] = previous.contents[file]
        elif previous and file in previous.errors and file not in previous.unreadable:
            results.errors[file] = previous.errors[file]
        else:
            try:
                results.contents[file] = read_file(file.path)
            except (InputError, OSError) as error:
                # A new exception, because the traceback would keep the parser's data in memory.
                results.errors[file] = InputError(str(error))
                if isinstance(error, OSError) or isinstance(error.__cause__, OSError):
                    results.unreadable.add(file)
            except Exception as error:
                # No parser failure on an operator's file may stop a running provider.
                cause = type(error).__name__
                results.errors[file] = InputError(f"{file.path} cannot be read ({cause})")
    return results
