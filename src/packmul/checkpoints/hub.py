"""The Hugging Face hub's usual options, and fetching files with them."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any


@dataclass(frozen=True)
class Hub:
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None
    subfolder: str | None = None
    local_files_only: bool = False
    # Only a patched `from_pretrained` has these two.
    force_download: bool = False
    proxies: dict[str, str] | None = field(default=None, repr=False, compare=False)
    _fetched: set[tuple[str, str]] = field(default_factory=set, repr=False, compare=False)

    def __post_init__(self) -> None:
        allowed: dict[str, tuple[Any, str]] = {
            "revision": (str | None, "a branch, a tag or a commit, as a string"),
            "token": (str | bool | None, "a string, True or False"),
            "cache_dir": (str | os.PathLike | None, "a path"),
            "subfolder": (str | None, "a string"),
            "local_files_only": (bool, "True or False"),
        }
        for name, (kinds, wanted) in allowed.items():
            if not isinstance(value := getattr(self, name), kinds):
                raise TypeError(f"{name} is of type {type(value).__name__}; it must be {wanted}")

    def keywords(self) -> dict[str, Any]:
        """Returns the options as transformers' functions take them."""
        cache_dir = None if self.cache_dir is None else os.path.expanduser(self.cache_dir)
        options = {name: value for name, value in vars(self).items() if name != "_fetched"}
        return options | {"cache_dir": cache_dir, "subfolder": "/".join(self._folders)}

    def fetch(self, repository: str, name: str, rare: bool) -> Path | None:
        """Returns a file's path in the cache, or None if the repository has no such file."""
        if find_spec("transformers") is None:
            raise FileNotFoundError(
                f"{repository} is not a folder, and a hub id needs transformers: "
                "pip install 'transformers>=5.17'"
            )
        from transformers.utils.hub import cached_file

        # A file is asked for several times, and one new download is enough.
        is_forced = self.force_download and (repository, name) not in self._fetched
        if is_forced:
            self._fetched.add((repository, name))
        try:
            found = cached_file(
                repository,
                name,
                **self.keywords() | {"force_download": is_forced},
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=not rare,
            )
        except OSError as error:
            reason = str(error).strip().splitlines()[0]
            raise OSError(
                f"{repository} is not a folder, and the hub did not supply its {name}: {reason}"
            ) from error
        return None if found is None else Path(found)

    def complete(self, repository: str, folder: Path, left_out: Iterable[str]) -> None:
        """Downloads the other files of a model's `folder` in the cache, from the same commit."""
        from huggingface_hub import is_offline_mode, snapshot_download

        if self.local_files_only or is_offline_mode():
            return
        prefix = "".join(f"{name}/" for name in self._folders)
        snapshot_download(
            repository,
            revision=folder.parts[-1 - len(self._folders)],
            token=self.token,
            cache_dir=self.keywords()["cache_dir"],
            allow_patterns=f"{prefix}*",
            ignore_patterns=[prefix + pattern for pattern in left_out],
        )

    def describe(self) -> str:
        """Says where a file was looked for, to end a message that it is missing."""
        at = f" at revision {self.revision}" if self.revision else ""
        return f"{at} in the cache, and local_files_only is set" if self.local_files_only else at

    @property
    def _folders(self) -> tuple[str, ...]:
        return PurePosixPath(self.subfolder or "").parts
