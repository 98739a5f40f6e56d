"""Puts a checkpoint's files in place only once all of them are written."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from packmul.checkpoints.reading import CONFIG, SIDE_CONFIGS
from packmul.checkpoints.tensors import INDEX

_PREFIX = ".packmul-"
_WEIGHT_FILE = re.compile(r"model(-[0-9]+-of-[0-9]+)?\.safetensors")


def check_target(folder: str | os.PathLike[str], overwrite: bool, option: str) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise TypeError(f"folder is {folder!r}; it must be a path")
    target = Path(folder).expanduser().resolve()
    nearest = next(path for path in (target, *target.parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is a file; a checkpoint needs a folder")
    in_use = target.exists() and any(not p.name.startswith(_PREFIX) for p in target.iterdir())
    if in_use and not overwrite:
        raise FileExistsError(f"{folder} is not empty; {option} replaces the checkpoint in it")
    return target


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yields an empty folder whose files end up in `target`, unless the block raises."""
    exists = target.exists()
    stage = (target if exists else target.parent) / f"{_PREFIX}{secrets.token_hex(4)}"
    stage.mkdir(parents=True)
    try:
        yield stage
        for path in stage.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        if exists:
            _swap(stage, target)
        else:
            stage.rename(target)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _swap(stage: Path, target: Path) -> None:
    """Replaces a checkpoint's files, and leaves all others.

    `config.json` goes first and comes back last, so that no reader sees a mixture of old and new.
    """
    new = sorted((path.name for path in stage.iterdir()), key=lambda name: name == CONFIG)
    replaced = {*new, INDEX, *SIDE_CONFIGS}
    old = [
        path.name
        for path in target.iterdir()
        if (path.name in replaced or _WEIGHT_FILE.fullmatch(path.name)) and not path.is_dir()
    ]
    backup = stage.with_name(f"{stage.name}-old")
    moves = [(target / name, backup / name) for name in sorted(old, key=lambda n: n != CONFIG)]
    moves += [(stage / name, target / name) for name in new]
    backup.mkdir()
    done = []
    try:
        for source, destination in moves:
            source.rename(destination)
            done.append((source, destination))
    except BaseException:
        for source, destination in reversed(done):
            destination.rename(source)
        backup.rmdir()
        raise
    shutil.rmtree(backup)
