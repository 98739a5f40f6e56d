"""Compiles CUDA C++ with NVRTC. Needs neither a GPU nor a driver."""

import contextlib
import functools
import hashlib
import importlib
import json
import os
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

from packmul.runtime import cache

_ENTRY_FORMAT = 1  # of a cache entry's payload; part of the key
_OLDEST_NVRTC = (13, 0)
# Their own instructions need an `a` target, whose code runs on no other GPU.
_SPECIFIC = ((9, 0), (10, 0), (10, 3), (12, 0), (12, 1))

# NVRTC fails to find its built-ins if a second thread calls it while it loads or first compiles.
_starting = threading.Lock()
_has_compiled = threading.Event()


@dataclass(frozen=True)
class Program:
    """One kernel's complete source."""

    name: str  # of its `extern "C"` function
    source: str
    headers: tuple[tuple[str, str], ...] = ()  # name, text


class Binary(NamedTuple):
    name: str
    capability: tuple[int, int]  # of the cubin; the PTX of a plain target serves later GPUs too
    cubin: bytes
    ptx: str
    log: str  # with ptxas's report of registers and spills

    @property
    def registers(self) -> int:
        """That each thread is launched with."""
        return int(re.findall(r"Used (\d+) registers", self.log)[0])

    @property
    def is_clean(self) -> bool:
        """Neither spills nor has its wgmma serialised, which ptxas reports as C75xx."""
        return not re.search(r"\b[1-9]\d* bytes (spill|stack)|\(C75\d\d\)", self.log)


class Compiler(NamedTuple):
    version: tuple[int, int]
    path: str
    capabilities: tuple[tuple[int, int], ...]


def find_compiler() -> Compiler:
    """Loads the NVRTC that torch brought, or else any that cuda-pathfinder can find."""
    with _starting:
        return _load_compiler()


@functools.cache
def _load_compiler() -> Compiler:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        path = load_nvidia_dynamic_lib("nvrtc").abs_path or ""
        major, minor = _check(_nvrtc().nvrtcVersion())
    except (ImportError, RuntimeError, OSError) as error:
        raise RuntimeError(
            "packmul compiles its GPU kernels with NVRTC 13 and found none: install a torch built "
            "for CUDA 13, or the package nvidia-cuda-nvrtc"
        ) from error
    if (major, minor) < _OLDEST_NVRTC:
        raise RuntimeError(f"NVRTC is {major}.{minor} ({path}); packmul needs 13.0 or later")
    (archs,) = _check(_nvrtc().nvrtcGetSupportedArchs())
    return Compiler((major, minor), path, tuple(divmod(arch, 10) for arch in archs))


def has_compiler() -> bool:
    """A torch that is built without CUDA brings none."""
    try:
        find_compiler()
    except RuntimeError:
        return False
    return True


def build(program: Program, capability: tuple[int, int]) -> Binary:
    """Returns `program` compiled for a GPU, from the disk cache if it is there.

    For a GPU that NVRTC does not know it targets the newest older one, whose PTX the driver
    translates.
    """
    compiler = find_compiler()
    major, minor = target = max(known for known in compiler.capabilities if known <= capability)
    options = [
        f"--gpu-architecture=sm_{major}{minor}{'a' if capability in _SPECIFIC else ''}",
        "--std=c++20",
        "--generate-line-info",
        "--diag-suppress=177",  # not every kernel uses every constant
        "--ptxas-options=--verbose",
        "--no-cache",  # NVRTC's own cache would start the driver, and it drops ptxas's report
    ]
    # NVRTC does not report its patch level, so the library's size stands in for it.
    release = compiler.version, os.path.getsize(compiler.path) if compiler.path else 0
    identity = [_ENTRY_FORMAT, release, options, program.name, program.source, program.headers]
    key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()

    payload = cache.read(key)
    if payload is None:
        payload = _compile(program, options)
        cache.write(key, payload)
    log, ptx, cubin = payload.split(b"\0", 2)
    return Binary(program.name, target, cubin, ptx.decode(), log.decode())


def _compile(program: Program, options: list[str]) -> bytes:
    """Returns the log and the PTX, each ending in its NUL, and then the cubin."""
    nvrtc = _nvrtc()
    names = [name.encode() for name, _ in program.headers]
    texts = [text.encode() for _, text in program.headers]
    source, file = program.source.encode(), f"{program.name}.cu".encode()
    (handle,) = _check(nvrtc.nvrtcCreateProgram(source, file, len(names), texts, names))

    def fetch(part: str) -> bytes:
        (size,) = _check(getattr(nvrtc, f"nvrtcGet{part}Size")(handle))
        buffer = bytearray(size)
        _check(getattr(nvrtc, f"nvrtcGet{part}")(handle, buffer))
        return bytes(buffer)

    try:
        with _alone_if_first():
            encoded = [option.encode() for option in options]
            (status,) = nvrtc.nvrtcCompileProgram(handle, len(encoded), encoded)
        log = fetch("ProgramLog").rstrip(b"\0")
        if status:
            raise RuntimeError(f"NVRTC could not compile {program.name}:\n{log.decode()}")
        return b"\0".join([log, fetch("PTX").rstrip(b"\0"), fetch("CUBIN")])
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


@contextlib.contextmanager
def _alone_if_first() -> Iterator[None]:
    with _starting:
        if not _has_compiled.is_set():
            yield
            _has_compiled.set()
            return
    yield


def _nvrtc() -> ModuleType:
    return importlib.import_module("cuda.bindings.nvrtc")


def _check(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[1:]
