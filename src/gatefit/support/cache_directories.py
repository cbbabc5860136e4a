"""Cache directories for an install that is read-only and has no writable home directory."""

import atexit
import os
import shutil
import stat
import tempfile
from functools import cache
from pathlib import Path


def is_writable_directory(directory: Path) -> bool:
    """Create `directory` if necessary, and return whether a file can be created in it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return False
    return True


@cache
def get_fallback_cache_directory() -> Path | None:
    """Return a private directory in the temporary directory, or None if none can be created.

    The caches hold executable code, so a directory that another user can write is never used.
    """
    try:
        directory = Path(tempfile.gettempdir(), f"gatefit-cache-{os.getuid()}")
        if not os.path.lexists(directory):
            directory.mkdir(mode=0o700, exist_ok=True)
        status = directory.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077:
            return directory
        directory = Path(tempfile.mkdtemp(prefix="gatefit-cache-"))
    except OSError:
        return None
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory
