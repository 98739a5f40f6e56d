"""A folder of compiled kernels that any number of processes can share.

An entry is a SHA-256 digest followed by its payload. It appears by an atomic rename, and one whose
digest does not match counts as absent. The cache is an optimisation: no fault in it fails a call.
"""

import contextlib
import hashlib
import os
import tempfile
import uuid
import warnings
from pathlib import Path

import platformdirs

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_dir() -> Path:
    chosen = os.environ.get("PACKMUL_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("packmul")


def kernel_dir() -> Path:
    return cache_dir() / "kernels"


def make_writable(folder: Path) -> None:
    """Creates the folder if need be, and raises `OSError` unless a file can be written in it."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def read(key: str) -> bytes | None:
    try:
        entry = (kernel_dir() / key).read_bytes()
    except OSError:
        return None
    digest, payload = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return payload if digest == _digest(key, payload) else None


def write(key: str, payload: bytes) -> None:
    folder = kernel_dir()
    draft = folder / f".{uuid.uuid4().hex}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_digest(key, payload) + payload)
        draft.replace(folder / key)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        warnings.warn(
            f"packmul cannot write to its kernel cache {folder} ({error.strerror}), so every "
            "process will compile again; PACKMUL_CACHE_DIR chooses another folder",
            stacklevel=1,
        )


def _digest(key: str, payload: bytes) -> bytes:
    # With the key inside, a whole entry under another's name is refused too.
    return hashlib.sha256(key.encode() + payload).digest()
