"""Keeps a GPU's unproven features out of use until they have passed their self-check there.

A GPU is opened with all such features untrusted. When the first weight that could use one arrives,
compare.py runs in a process of its own, where a fault cannot spoil our CUDA context.
"""

import hashlib
import json
import os
import subprocess
import sys
import threading
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from packmul.formats import Scheme
from packmul.hardware import BUILDS_ON
from packmul.ops import prepared
from packmul.runtime import Gpu, cache
from packmul.runtime.compiler import find_compiler
from packmul.weight import storage

COMMAND = "-m", "packmul.selfcheck.compare"
TIME_LIMIT_SECONDS = 300.0  # it is mostly spent compiling; the process bounds each launch itself

_PACKAGE = Path(__file__).parents[1]


class Verdict(NamedTuple):
    outcome: Literal["passed", "failed", "undecided"]
    """A self-check is undecided if something else stopped it. The next process then tries again."""
    findings: tuple[str, ...]
    """Each kernel that ran has a line. Unless all passed, the last says what went wrong."""


_lock = threading.Lock()
_settled: set[tuple[Gpu, str]] = set()


def install() -> None:
    storage.before_gpu_layout.append(settle)


def settle(gpu: Gpu, scheme: Scheme) -> None:
    """Settles, for the life of the process, which features such a weight may use on this GPU."""
    if not gpu.hardware.untrusted:
        return
    with _lock:
        for feature in gpu.hardware.unproven:
            base = BUILDS_ON.get(feature)
            wanted = base is None or (scheme.is_block_scaled and gpu.hardware.offers(base))
            if wanted and feature in gpu.hardware.untrusted and (gpu, feature) not in _settled:
                verdict = remembered(gpu, feature) or check(gpu, feature)
                _settled.add((gpu, feature))
                _apply(gpu, feature, verdict)


def remembered(gpu: Gpu, feature: str) -> Verdict | None:
    if (payload := cache.read(_key(gpu, feature))) is None:
        return None
    outcome, findings = json.loads(payload)
    return Verdict(outcome, tuple(findings))


def check(gpu: Gpu, feature: str) -> Verdict:
    """Runs the self-check, whatever is remembered, and remembers what it decides."""
    verdict = _run_process(gpu.index, feature, gpu.hardware.name)
    if verdict.outcome != "undecided":
        cache.write(_key(gpu, feature), json.dumps(verdict).encode())
    return verdict


def _apply(gpu: Gpu, feature: str, verdict: Verdict) -> None:
    hardware = gpu.hardware
    if verdict.outcome == "passed":
        gpu.hardware = replace(hardware, untrusted=hardware.untrusted - {feature})
        prepared.forget()
        return
    what = "failed" if verdict.outcome == "failed" else "could not finish"
    warnings.warn(
        f"packmul's {feature} kernels {what} their self-check on {hardware.name} "
        f"({verdict.findings[-1]}), so it uses slower ones; "
        "please send us the output of `packmul doctor --full`",
        stacklevel=1,
    )


def _key(gpu: Gpu, feature: str) -> str:
    hardware, compiler = gpu.hardware, find_compiler()
    card = hardware.name, hardware.capability, hardware.sms
    identity = [feature, card, gpu.driver, compiler.version, _sources_digest()]
    return "verdict-" + hashlib.sha256(json.dumps(identity).encode()).hexdigest()


def _sources_digest() -> str:
    """Hashes the whole package, as most of its layers have a say in what a kernel does."""
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE.rglob("*")):
        if path.suffix in (".py", ".cuh"):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _run_process(index: int, feature: str, name: str) -> Verdict:
    if not sys.executable or getattr(sys, "frozen", False):
        return Verdict("undecided", ("this program has no Python interpreter to start",))
    try:
        process = subprocess.run(
            # With -P, nothing in the working folder can stand in for a module.
            [sys.executable, "-P", *COMMAND, str(index), feature, name],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            timeout=TIME_LIMIT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return Verdict("undecided", (f"it took more than {TIME_LIMIT_SECONDS:g} s",))
    except OSError as error:
        return Verdict("undecided", (f"its process did not start: {error}",))

    findings, running = [], None
    for line in process.stdout.splitlines():
        match line.split(": ", 1):  # libraries may print other lines
            case ["running", case]:
                running = case
            case ["passed", finding]:
                findings.append(finding)
                running = None
            case ["failed", finding]:
                return Verdict("failed", (*findings, finding))
            case ["undecided", finding]:
                return Verdict("undecided", (*findings, finding))
            case ["done"] if findings:
                return Verdict("passed", tuple(findings))
    if running and process.returncode > 0:  # a signal would be somebody else's doing
        return Verdict("failed", (*findings, f"{running}: it never finished"))
    complaint = process.stderr.strip().rpartition("\n")[2] or f"status {process.returncode}"
    return Verdict("undecided", (*findings, f"its process ended with {complaint}"))
