"""File reading, decompression and decoding, with size limits checked before allocation."""

import codecs
import gzip
import io
import math
import re
import zipfile
import zlib
from pathlib import Path
from typing import IO

from charset_normalizer import from_bytes

from chargefed.runtime.errors import InputError

MIB = 2**20
MAX_BYTES = 2048 * MIB
# Typical tables compress 5 to 30 times. Output up to the minimum limit may exceed the ratio.
MAX_COMPRESSION_RATIO = 100
MIN_DECOMPRESSION_LIMIT_BYTES = 64 * MIB

# The first valid encoding is used: a table has too little text for detection by language.
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
ARCHIVE_ERRORS = (OSError, EOFError, zlib.error, zipfile.BadZipFile, RuntimeError, ValueError)


def read_file_bytes(path: Path) -> bytes:
    """Return the content of `path`, decompressed if it is gzip or a single-file zip."""
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}; check the path")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES // MIB:,} MiB; split it")
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    return unpack_bytes(path, data)


def unpack_bytes(path: Path, data: bytes) -> bytes:
    """Decompress `data` if it is gzip or a single-file zip. `path` names it in errors."""
    try:
        if data.startswith(b"\x1f\x8b"):
            return _decompress_stream(path, gzip.open(io.BytesIO(data)), len(data))
        if data.startswith(b"PK\x03\x04"):
            return _extract_zip(path, data)
    except ARCHIVE_ERRORS as error:
        raise InputError(
            f"{path} is a truncated or damaged archive ({error}); export or copy it again"
        ) from error
    return data


def _extract_zip(path: Path, data: bytes) -> bytes:
    archive = zipfile.ZipFile(io.BytesIO(data))
    _check_decompressed_size(
        path, sum(member.file_size for member in archive.infolist()), len(data)
    )
    names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
    if {"[Content_Types].xml", "mimetype"} & set(names):
        # A workbook. fastexcel does not check members against their declared size.
        if corrupt_member := archive.testzip():
            raise zipfile.BadZipFile(f"bad checksum in {corrupt_member!r}")
        return data
    files = [name for name in names if not name.endswith("/")]
    if len(files) != 1:
        raise InputError(f"{path} holds {len(files)} files; unpack it and pass the directory")
    return _decompress_stream(path, archive.open(files[0]), len(data))


def _decompress_stream(
    path: Path, stream: IO[bytes] | gzip.GzipFile, compressed_size: int
) -> bytes:
    with stream:
        content = stream.read(MIN_DECOMPRESSION_LIMIT_BYTES)
        if not stream.read(1):
            return content
        # Check the decompressed size before loading the content.
        while stream.read(MIB):
            _check_decompressed_size(path, stream.tell(), compressed_size)
        stream.seek(0)
        return stream.read()


def _check_decompressed_size(path: Path, decompressed_size: int, compressed_size: int) -> None:
    limit = min(
        MAX_BYTES, max(MIN_DECOMPRESSION_LIMIT_BYTES, MAX_COMPRESSION_RATIO * compressed_size)
    )
    if decompressed_size > limit:
        raise InputError(
            f"{path} unpacks to more than {limit // MIB:,} MiB, the limit for a file of its size; "
            "if it is a real table, pass it as uncompressed CSV"
        )


def to_utf8(path: Path, data: bytes) -> bytes:
    if not data.isascii():
        matches = from_bytes(
            data, threshold=math.inf, cp_isolation=ENCODINGS, preemptive_behaviour=False
        )
        text = min(matches, key=lambda match: ENCODINGS.index(match.encoding), default=None)
        if text is None:
            raise build_not_a_table_error(path)
        data = str(text).encode()
    if re.search(b"[\x01-\x08]", data[:4096]):
        raise build_not_a_table_error(path)
    # Fixed-width exports pad with NUL, and concatenated files contain several byte-order marks.
    return data.replace(b"\0", b"").replace(codecs.BOM_UTF8, b"")


def build_not_a_table_error(path: Path) -> InputError:
    return InputError(
        f"{path} is not a table; export it as CSV in UTF-8, xlsx, JSON, JSON Lines or Parquet"
    )
