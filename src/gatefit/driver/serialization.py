"""Reading and validating the files of a design directory."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gatefit.errors import GatefitError
from gatefit.ir.serialization import DESERIALIZATION_ERRORS
from gatefit.support.atomic_write import _MANIFEST_PATH, _read_manifest, recover_pending_write

# Format 2 of design.json adds optional keys to format 1.
METADATA_FORMAT = 2
METADATA_PATH, EXAMPLES_PATH = "design/design.json", "design/examples.npz"
REPORT_PATH = "report.json"


def read_file(directory: str | os.PathLike[str], name: str) -> bytes:
    try:
        return Path(directory, name).read_bytes()
    except OSError as error:
        raise GatefitError(
            f"cannot read {Path(directory, name)} ({error.strerror}). Give a directory that gatefit wrote."
        ) from None


def _hash_json(content: Any) -> str:
    """Return the SHA-256 of `content` as `write` formats it, whatever the file's whitespace is now."""
    return hashlib.sha256(f"{json.dumps(content, indent=1)}\n".encode()).hexdigest()


def check_checksum(directory: Path, name: str, content: Any) -> bool:
    """Return whether the manifest confirms `content`, from design.json or report.json.

    Raise ValueError if the file was edited. A null is a valid value for many keys, so only a checksum shows
    that it replaced another value. A copy of the directory can have no manifest, or an earlier design's,
    which matches neither of the two files.
    """
    other_name, is_edited = REPORT_PATH if name == METADATA_PATH else METADATA_PATH, False
    with suppress(GatefitError, OSError, KeyError, ValueError):
        checksums = _read_manifest(directory, _MANIFEST_PATH)
        if checksums[name] == _hash_json(content):
            return True
        is_edited = checksums[other_name] == _hash_json(json.loads(read_file(directory, other_name)))
    if is_edited:
        raise ValueError(f"{name} does not match its checksum in {_MANIFEST_PATH}")
    return False


@contextmanager
def open_metadata(directory: Path) -> Iterator[dict[str, Any]]:
    """Yield the content of design.json, and report any error in the block as a damaged `directory`."""
    recover_pending_write(directory)
    try:
        metadata = json.loads(read_file(directory, METADATA_PATH))
        if metadata["format"] > METADATA_FORMAT:
            raise GatefitError(
                f"it has format {metadata['format']}, and this gatefit reads format {METADATA_FORMAT}. "
                "Upgrade gatefit."
            )
        check_checksum(directory, METADATA_PATH, metadata)
        yield metadata
    except GatefitError as error:
        raise GatefitError(f"Cannot load the design in {directory}: {error}") from error
    except (*DESERIALIZATION_ERRORS, AttributeError, RecursionError) as error:
        raise GatefitError(
            f"Cannot load the design in {directory}: its design/ files are damaged ({error}). "
            "Compile the model again."
        ) from error
