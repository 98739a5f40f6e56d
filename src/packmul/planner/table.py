"""The winners of tuning, on disk: one JSON file for each GPU and kernel version.

    {"format": 1, "gpu": "NVIDIA H100 80GB HBM3, 132 SMs", "kernels": 1, "entries": {call: config}}

The table is an optimisation, so one that cannot be used costs a warning and never fails a call.
"""

import functools
import hashlib
import json
import re
import uuid
import warnings
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from packmul.formats.scheme import dtype_name
from packmul.hardware import Hardware
from packmul.kernels import KERNEL_VERSION, Config, Epilogue
from packmul.kernels.moe.combine import CombiningEpilogue
from packmul.planner.request import Request
from packmul.runtime.cache import cache_dir, make_writable

FORMAT = 1
MAX_BYTES = 16 << 20  # about a hundred thousand entries

_STORED_SPELLINGS = {
    "block_scaled": "micro",
    "Vector": "Run",
    '#include "epilogue/traced.cuh"': '#define EPILOGUE "fused.cuh"',
    "epilogue/": "",
    "constexpr int kOperandRows = 0;\n": "",
    "constexpr bool kReleasesEarly = false;\n": "",
    ", kPrefetchesRow = false": "",
    ", kPrefetchesRow = true": "",
    "  DEVICE void reduce_rows(const Arguments& a, const Tile& tile) {}\n\n": "",
    "over_group<Amax, ": "group_amax<",
}
"""An entry's name holds the kind of x's scales and a digest of the epilogue's source. These keep
the names that stored tables have."""


class Table(NamedTuple):
    gpu: str
    entries: dict[str, Config]


class UnusableTable(ValueError):
    """A file that is damaged, or was made for other kernels."""


def lookup(request: Request) -> Config | None:
    entries = _entries(_path(gpu_name(request.hardware)))
    return entries.get(entry_name(request)) if entries else None


def stored(gpu: str) -> Table:
    return Table(gpu, dict(_entries(_path(gpu))))


def check_writable() -> None:
    folder = cache_dir() / "tuning"
    try:
        make_writable(folder)
    except OSError as error:
        raise OSError(
            f"cannot write a tuning table to {folder} ({error.strerror}); "
            "PACKMUL_CACHE_DIR chooses another folder"
        ) from None


def add(table: Table) -> Path:
    """Merges `table` into the stored one for its GPU, and returns where that lies."""
    path = _path(table.gpu)
    check_writable()
    with FileLock(path.with_suffix(".lock")):
        try:
            entries = read(path).entries
        except FileNotFoundError:
            entries = {}
        except UnusableTable:
            entries = {}
            path.replace(path.with_suffix(f".{uuid.uuid4().hex[:8]}.unusable"))
        write(Table(table.gpu, entries | table.entries), path)
    _entries.cache_clear()
    return path


def read(path: Path) -> Table:
    with path.open("rb") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise UnusableTable(f"{path} is no tuning table: it is larger than {MAX_BYTES >> 20} MiB")
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UnusableTable(f"{path} is damaged: {error}") from None
    match content:
        case {"format": int(version)} if version != FORMAT:
            raise UnusableTable(f"{path} has format {version}, and this packmul reads {FORMAT}")
        case {"kernels": int(version)} if version != KERNEL_VERSION:
            raise UnusableTable(
                f"{path} is stale: it is for kernel version {version}, not {KERNEL_VERSION}"
            )
        case {"format": int(), "kernels": int(), "gpu": str(gpu), "entries": dict(entries)}:
            try:
                return Table(gpu, {name: Config.parse(str(v)) for name, v in entries.items()})
            except ValueError as error:
                raise UnusableTable(f"{path} is damaged: {error}") from None
    raise UnusableTable(f"{path} is damaged: it needs format, gpu, kernels and entries")


def write(table: Table, path: Path) -> None:
    entries = {name: str(config) for name, config in sorted(table.entries.items())}
    content = {"format": FORMAT, "gpu": table.gpu, "kernels": KERNEL_VERSION, "entries": entries}
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        draft.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def gpu_name(hardware: Hardware) -> str:
    return f"{hardware.name}, {hardware.sms} SMs"  # slices of one card share its name


def entry_name(request: Request) -> str:
    """Leaves out what hardly affects speed: the bias, a plain output's form, and a combine."""
    types = request.types
    words = [f"{request.n}x{request.k}", f"{request.m} tokens of {dtype_name(types.x)}"]
    words.append(str(types.scheme) + (", wide" if types.wide_scales else ""))
    if types.x_scales:
        words.append(f"x scaled by {_STORED_SPELLINGS.get(types.x_scales, types.x_scales)}")
    if (grouping := request.grouping) is not None:
        words.append(f"{grouping.experts} experts" + ("" if grouping.sorted else ", unsorted"))
        words[-1] += ", gathered" if grouping.gathers else ""
    if type(types.epilogue) not in (Epilogue, CombiningEpilogue):
        words.append(f"epilogue {_digest(types.epilogue)}")
    if types.backward:
        words.append("backward")
    if request.batch_invariant:
        words.append("batch-invariant")
    return "; ".join(words)


def _digest(epilogue: Epilogue) -> str:
    source = epilogue.source()
    for spelling, stored in _STORED_SPELLINGS.items():
        source = source.replace(spelling, stored)
    return hashlib.sha256(source.encode()).hexdigest()[:16]


def _path(gpu: str) -> Path:
    stem = re.sub("[^a-z0-9]+", "-", gpu.lower())[:100]
    return cache_dir() / "tuning" / f"{stem}.v{KERNEL_VERSION}.json"


@functools.cache
def _entries(path: Path) -> dict[str, Config]:
    # A table of other kernels is read only to say why it does not count.
    others = path.parent.glob(path.name.partition(".")[0] + ".v*.json")
    try:
        found = path if path.exists() else max(others, default=None)
        return {} if found is None else read(found).entries
    except (OSError, UnusableTable) as error:
        warnings.warn(
            f"packmul ignores its tuning table until it tunes again: {error}", stacklevel=1
        )
        return {}
