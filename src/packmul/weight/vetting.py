"""Keeps code that has never run on its hardware out of use, until it has passed a trial there.

A GPU is opened with all such features untrusted. When the first weight that could use one arrives,
`packmul.selfcheck.trial` runs in a process of its own, where a fault cannot spoil our CUDA context.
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
from packmul.kernels.gemm.base import headers
from packmul.runtime import Gpu, cache
from packmul.runtime.compiler import find_compiler

TRIAL = "-m", "packmul.selfcheck.trial"
TIME_LIMIT_SECONDS = 300.0  # it is mostly spent compiling; the trial bounds each launch itself


class Verdict(NamedTuple):
    outcome: Literal["passed", "failed", "undecided"]
    """A trial is undecided if something else stopped it. The next process then tries again."""
    findings: tuple[str, ...]
    """A line for each kernel that was tried. Unless all passed, the last says what went wrong."""


_lock = threading.Lock()
_tried: set[tuple[Gpu, str]] = set()


def vet(gpu: Gpu, scheme: Scheme) -> None:
    """Settles, for the life of the process, which features such a weight may use on this GPU."""
    if not gpu.hardware.untrusted:
        return
    with _lock:
        for feature in gpu.hardware.unproven:
            base = BUILDS_ON.get(feature)
            wanted = base is None or (scheme.is_block_scaled and gpu.hardware.offers(base))
            if wanted and feature in gpu.hardware.untrusted and (gpu, feature) not in _tried:
                verdict = remembered(gpu, feature) or try_out(gpu, feature)
                _tried.add((gpu, feature))
                _apply(gpu, feature, verdict)


def remembered(gpu: Gpu, feature: str) -> Verdict | None:
    if (payload := cache.read(_key(gpu, feature))) is None:
        return None
    outcome, findings = json.loads(payload)
    return Verdict(outcome, tuple(findings))


def try_out(gpu: Gpu, feature: str) -> Verdict:
    """Runs the trial, whatever is remembered, and remembers what it decides."""
    verdict = _run_trial(gpu.index, feature, gpu.hardware.name)
    if verdict.outcome != "undecided":
        cache.write(_key(gpu, feature), json.dumps(verdict).encode())
    return verdict


def _apply(gpu: Gpu, feature: str, verdict: Verdict) -> None:
    hardware = gpu.hardware
    if verdict.outcome == "passed":
        gpu.hardware = replace(hardware, untrusted=hardware.untrusted - {feature})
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
    identity = [feature, card, gpu.driver, compiler.version, headers(), _generators()]
    return "verdict-" + hashlib.sha256(json.dumps(identity).encode()).hexdigest()


def _generators() -> list[str]:
    """The Python that writes the rest of a kernel, lays out its weights, or lists the cases."""
    root = Path(__file__).parents[1]
    patterns = "kernels/**/*.py", "layouts/*.py", "selfcheck/*.py"
    return [path.read_text("utf-8") for each in patterns for path in sorted(root.glob(each))]


def _run_trial(index: int, feature: str, name: str) -> Verdict:
    if not sys.executable or getattr(sys, "frozen", False):
        return Verdict("undecided", ("this program has no Python interpreter to start",))
    try:
        process = subprocess.run(
            # With -P, nothing in the working folder can stand in for a module.
            [sys.executable, "-P", *TRIAL, str(index), feature, name],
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
