"""Finds and opens a Hugging Face checkpoint's files, in a folder or on the hub."""

import json
import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    source: str

    @staticmethod
    def at(source: str | os.PathLike[str]) -> "Checkpoint":
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"source is {source!r}; it must be a folder or a hub id")
        from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

        path = os.path.expanduser(source)
        if os.path.isfile(path):
            raise NotADirectoryError(f"{path} is a file; pass the folder that holds config.json")
        if not os.path.isdir(path):
            try:
                validate_repo_id(source)  # type: ignore[arg-type]
            except ValueError:
                raise FileNotFoundError(f"{path!r} is neither a folder nor a hub id") from None
        return Checkpoint(path)

    def find(self, name: str) -> Path | None:
        """A file's local path, after downloading it if need be. None if there is no such file."""
        if os.path.isdir(self.source):
            path = Path(self.source, name)
            return path if path.is_file() else None
        from transformers.utils.hub import cached_file

        try:
            found = cached_file(self.source, name, _raise_exceptions_for_missing_entries=False)
        except OSError as error:
            reason = str(error).strip().splitlines()[0]
            raise OSError(
                f"{self.source} is not a folder, and the hub did not supply its {name}: {reason}"
            ) from error
        return None if found is None else Path(found)

    def require(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            raise FileNotFoundError(f"{self.source} has no {name}")
        return path

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.require(name)
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object")
        return content

    def open_tensors(self, stack: ExitStack) -> dict[str, Any]:
        """Every tensor by name, as a safetensors slice that is read only when it is indexed."""
        tensors: dict[str, Any] = {}
        for path in self._shards():
            try:
                # Not mapped: the pages of a mapping would stay resident, dense model and all.
                file = stack.enter_context(safe_open(path, "pt", backend="pread"))
            except SafetensorError as error:
                raise ValueError(f"{path} is truncated or damaged: {error}") from None
            tensors |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return tensors

    def _shards(self) -> list[Path]:
        if path := self.find(_WEIGHTS):
            return [path]
        if not self.find(_INDEX):
            raise FileNotFoundError(
                f"{self.source} has neither {_WEIGHTS} nor {_INDEX}; packmul reads only safetensors"
            )
        files = self.read_json(_INDEX).get("weight_map")
        if not isinstance(files, dict) or not files:
            raise ValueError(f"{_INDEX} of {self.source} has no weight_map")
        for name in files.values():
            if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
                raise ValueError(f"{_INDEX} of {self.source} names {name!r}, outside the folder")
        return [self.require(name) for name in sorted(set(files.values()))]
