"""`packmul doctor`."""

import platform
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Annotated

import torch
import typer

from packmul import planner, runtime
from packmul.hardware import NAMED, TCGEN05
from packmul.kernels import Epilogue, Types
from packmul.ops.explain import DEFAULT_ARCH
from packmul.ops.linear import linear
from packmul.planner import table
from packmul.runtime import cache
from packmul.runtime.compiler import find_compiler, has_compiler
from packmul.selfcheck import verdicts
from packmul.weight import pack
from packmul.weight.create import make_scheme

_TOKENS = (1, 20, 300)
_SHAPE = 264, 1152


def doctor(
    full: Annotated[
        bool,
        typer.Option("--full", help="Repeat the self-check of Blackwell's kernels, in detail."),
    ] = False,
) -> None:
    """Check the GPU, the driver, NVRTC and the cache, and multiply on every device."""
    gpus = _gpus()
    _report("Versions", _versions)
    sound = [_report("Driver", _driver) if gpus else _report("GPU", _no_gpu)]
    # Without a GPU these two serve only `explain`.
    sound += [_report("NVRTC", _nvrtc) or not gpus, _report("Cache", _cache) or not gpus]
    for device in gpus:
        sound.append(_report(str(device), partial(_card, device)))
        if full:
            sound.append(_report("Hardware", partial(_hardware, device)))
        for feature in _unproven(device):
            sound.append(_report("Self-check", partial(_self_check, device, feature, full)))
    for device in (torch.device("cpu"), *gpus):
        sound.append(_report("Matmul", partial(_matmuls, device)))
    if not all(sound):
        raise typer.Exit(1)


def _gpus() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def _report(title: str, check: Callable[[], str]) -> bool:
    try:
        typer.echo(f"{title:12}{check()}")
    except Exception as error:  # whatever is broken, the other checks still tell something
        typer.echo(f"{title:12}FAILED: {' '.join(str(error).split())}")
        return False
    return True


def _versions() -> str:
    try:
        own = metadata.version("packmul")
    except metadata.PackageNotFoundError:
        own = "(not installed)"
    return f"packmul {own}, torch {torch.__version__}, Python {platform.python_version()}"


def _no_gpu() -> str:
    why = "torch sees none" if torch.version.cuda else "this torch is built without CUDA"
    return f"{why}, so everything runs on the CPU"


def _driver() -> str:
    from packmul.runtime.driver import driver_version

    return "for CUDA {}.{}; torch is built for {}".format(*driver_version(), torch.version.cuda)


def _nvrtc() -> str:
    if not has_compiler() and not torch.cuda.is_available():
        return "none; on the CPU only `explain --ptx` needs it"
    compiler, dtype = find_compiler(), torch.bfloat16
    types = Types(make_scheme("int4", "auto", dtype, True), dtype, dtype, Epilogue(dtype))
    planner.plan(planner.Request(NAMED[DEFAULT_ARCH], types, 1, *_SHAPE)).kernel.binary()
    return "{}.{} compiles, from {}".format(*compiler.version, compiler.path)


def _cache() -> str:
    folder = cache.kernel_dir()
    cache.make_writable(folder)
    sizes = [entry.stat().st_size for entry in folder.glob("[!.]*")]
    return (
        f"{cache.cache_dir()} is writable, with {len(sizes)} kernels in {sum(sizes) / 1e6:.1f} MB"
    )


def _open(device: torch.device) -> runtime.Gpu:
    gpu = runtime.gpu_for(device)
    assert gpu is not None
    return gpu


def _card(device: torch.device) -> str:
    hardware = _open(device).hardware
    name = table.gpu_name(hardware)
    unproven = f"{TCGEN05} (if it passes) or mma" if TCGEN05 in hardware.unproven else "mma"
    pipeline = "wgmma" if hardware.has_wgmma else unproven
    return f"{name}, {hardware.arch}: {pipeline} pipeline, {len(table.stored(name).entries)} tuned"


def _hardware(device: torch.device) -> str:
    gpu = _open(device)
    card = gpu.hardware
    return (
        f"{card.sms} SMs with {card.shared_bytes >> 10} KB at {card.clock_hz / 1e9:.2f} GHz, "
        f"{card.memory_bytes_per_s / 1e12:.2f} TB/s, room for {list(card.cluster_capacity)} "
        f"clusters of each size, driver {gpu.driver}"
    )


def _unproven(device: torch.device) -> tuple[str, ...]:
    try:
        return _open(device).hardware.unproven
    except Exception:  # which `_card` has reported
        return ()


def _self_check(device: torch.device, feature: str, full: bool) -> str:
    gpu = _open(device)
    verdict = (None if full else verdicts.remembered(gpu, feature)) or verdicts.check(gpu, feature)
    if full:
        for finding in verdict.findings:
            typer.echo(f"{'Case':12}{finding}")
    if verdict.outcome != "passed":
        raise RuntimeError(f"{feature} is not used: {verdict.findings[-1]}")
    return f"{feature} is right in {len(verdict.findings)} cases"


def _matmuls(device: torch.device) -> str:
    """Multiplies small whole numbers, whose sums float32 holds exactly."""
    (n, k), generator = _SHAPE, torch.Generator().manual_seed(0)
    for bits, dtype in ((4, torch.bfloat16), (8, torch.float16)):
        codes = torch.randint(2**bits, (n, k), generator=generator, dtype=torch.uint8)
        scales = torch.randint(1, 3, (n, k // 128), generator=generator).to(dtype)
        w = pack(codes.to(device), f"int{bits}", scales=scales.to(device), group_size=128)
        dense = (codes.float() - 2 ** (bits - 1)) * scales.repeat_interleave(128, 1)
        for m in _TOKENS:
            x = torch.randint(-2, 3, (m, k), generator=generator).float()
            y = linear(x.to(device, dtype), w, out_dtype=torch.float32)
            if not torch.equal(y.cpu(), x @ dense.T):
                raise RuntimeError(f"int{bits} in {dtype} is wrong on {device} for {m} tokens")
    return f"int4 and int8 are exact on {device}"
