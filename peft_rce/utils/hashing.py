"""SHA-256 digests of files and of JSON values."""

import hashlib
import json
from functools import lru_cache
from pathlib import Path


def hash_value(value: object) -> str:
    """Return 16 hexadecimal digits that identify a JSON value. Sets are sorted, and other objects become strings."""
    text = json.dumps(value, sort_keys=True, default=lambda item: sorted(item) if isinstance(item, set) else str(item))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def hash_file(path: Path) -> str:
    """Return the digest of a file's content. A process reads an unmodified file once, since weights are large."""
    status = path.stat()
    return _hash_file_version(path.resolve(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=1024)
def _hash_file_version(path: Path, _version: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
