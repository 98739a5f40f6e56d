"""Finds a checkpoint's files, in a folder or on the hub."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packmul.checkpoints.hub import Hub

MAX_CONFIG_BYTES = 16 << 20

_WORD = r"\w(?:[\w.-]*\w)?"
_HUB_ID = re.compile(rf"(?:{_WORD}/)?{_WORD}", re.ASCII)
_HUB_GGUF = re.compile(rf"({_WORD}/{_WORD})/((?:{_WORD}/)*{_WORD}\.gguf)", re.ASCII)
_SUFFIXES = (".safetensors", ".gguf")
_DEFAULTS = Hub()


@dataclass(frozen=True)
class Source:
    place: str  # a folder or a hub id
    file: str | None = None  # the one file of weights that the user named
    adapted: bool = True  # whether an adapter in the folder counts as part of the model
    hub: Hub = _DEFAULTS  # for a hub id

    @staticmethod
    def at(source: str | os.PathLike[str], hub: Hub = _DEFAULTS) -> "Source":
        if isinstance(source, Source):
            return source
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"source is {source!r}; it must be a folder, a file or a hub id")
        path = os.path.expanduser(source)
        if hub.subfolder and os.path.exists(path):
            if not os.path.isdir(inner := os.path.join(path, hub.subfolder)):
                raise FileNotFoundError(f"{path} has no subfolder {hub.subfolder!r}")
            path = inner
        if os.path.isdir(path):
            return Source(path)
        if os.path.isfile(path):
            if not path.lower().endswith(_SUFFIXES) and not _starts_as_gguf(path):
                raise NotADirectoryError(
                    f"{path} is a file; pass the folder that holds config.json. "
                    "packmul reads only safetensors and GGUF"
                )
            return Source(os.path.dirname(path) or ".", os.path.basename(path))
        if isinstance(source, str) and ".." not in source:
            if (match := _HUB_GGUF.fullmatch(source)) and not os.path.isdir(match[1]):
                return Source(match[1], match[2], hub=hub)
            if _HUB_ID.fullmatch(source) and not source.lower().endswith(_SUFFIXES):
                return Source(source, hub=hub)
        raise FileNotFoundError(f"{path!r} is neither a folder nor a hub id, nor a file")

    def __str__(self) -> str:
        return self.place if self.file is None else os.path.join(self.place, self.file)

    def __fspath__(self) -> str:
        return str(self)

    def find(self, name: str, *, rare: bool = False) -> Path | None:
        """Returns a file's local path, after downloading it if need be, or None if there is none.

        Offline, a `rare` file is taken to be absent unless it is in the cache.
        """
        if os.path.isdir(self.place):
            path = Path(self.place, name)
            return path if path.is_file() else None
        return self.hub.fetch(self.place, name, rare)

    def require(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            inside = os.path.join(self.hub.subfolder or "", name)
            raise FileNotFoundError(f"{self.place} has no {inside}{self.hub.describe()}")
        return path

    def list(self, pattern: str) -> list[str]:
        """Lists the matching names in a folder. The hub is not searched."""
        if not os.path.isdir(self.place):
            return []
        return sorted(path.name for path in Path(self.place).glob(pattern) if path.is_file())

    def read_json(self, name: str, limit: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
        path = self.require(name)
        if (size := path.stat().st_size) > limit:
            raise ValueError(f"{path} has {size:,} bytes; the limit is {limit:,}")
        return parse_json(str(path), path.read_bytes())


def _starts_as_gguf(path: str) -> bool:
    """Ollama and the hub's cache name a file by its hash."""
    with open(path, "rb") as file:
        return file.read(4) == b"GGUF"


def parse_json(name: str, text: bytes) -> dict[str, Any]:
    """Given bytes, `json` detects UTF-16 and a byte order mark."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{name} must hold a JSON object")
    return content
