"""Extract the fixtures of release 0.1.0 and relocate their absolute paths.

Imports no Chargefed code: the cache naming below is that of 0.1.0 and must not follow later
releases, so that the relocated files are what 0.1.0 would have written in the target directory.
"""

import hashlib
import json
import tarfile
from io import BytesIO
from pathlib import Path

import polars as pl

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "0.1.0"
GENERATION_ROOT = Path("/srv/chargefed-fixture")


def extract_fixtures(target_directory):
    """Extract every archive into the absolute path `target_directory`, ready to open."""
    for archive_path in sorted(FIXTURE_DIRECTORY.glob("*.tar.xz")):
        with tarfile.open(archive_path) as archive:
            archive.extractall(target_directory, filter="tar")
    for options_path in target_directory.glob("stations/*/options.json"):
        options = json.loads(relocate_json(options_path.read_text(), target_directory))
        options_path.write_text(json.dumps(options, indent=1) + "\n")
        for entry_path in sorted(options_path.parent.glob("cache/*.rows")):
            relocate_cache_entry(entry_path, options, target_directory)


def relocate_json(text, target_directory):
    return text.replace(str(GENERATION_ROOT), json.dumps(str(target_directory))[1:-1])


def relocate_cache_entry(entry_path, options, target_directory):
    """Rewrite the export's path in the Parquet metadata, and both digests in the file name."""
    content = entry_path.read_bytes()
    metadata = pl.read_parquet_metadata(BytesIO(content))["chargefed"]
    metadata = relocate_json(metadata, target_directory)
    request = {
        "paths": options["data"],
        "timezone": options["timezone"],
        "options": options["reading"],
    }
    prefix = compute_digest(json.dumps(request, separators=(",", ":"), ensure_ascii=False))
    suffix = compute_digest(json.loads(metadata)["export"]["path"])
    pl.read_parquet(BytesIO(content)).write_parquet(entry_path, metadata={"chargefed": metadata})
    entry_path.rename(entry_path.with_name(f"{prefix}-{suffix}.rows"))


def compute_digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]
