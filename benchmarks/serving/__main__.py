"""Starts an engine for each MODEL:KERNELS, all at once, and then times them in turns.

A MODEL is a family and a format from models.py, such as llama-int4. KERNELS is packmul, packmul-all
(which never declines for speed), stock, or one of vLLM's back ends, such as humming or marlin.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import time
from collections.abc import Callable, Iterator
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.serving import engine, report, worker
from benchmarks.serving.report import Results

_ANSWER_SECONDS = 60
_PACKAGES = "packmul", "torch", "vllm", "humming-kernels"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", metavar="MODEL:KERNELS")
    parser.add_argument("--rounds", type=int, default=7, help="noisy cases get several turns each")
    parser.add_argument("--layers", type=int, help="only so many, uncompiled, in the GPU's time")
    parser.add_argument("--profile", action="store_true", help="times and saves a step's kernels")
    parser.add_argument("--patience", type=float, default=600, help="seconds for the start")
    parser.add_argument("--save", type=Path, help="a JSON file for the results and the logs")
    parser.add_argument("--load", type=Path, help="shows such a file, and runs nothing")
    arguments = parser.parse_args()
    if arguments.load:
        return report.show(json.loads(arguments.load.read_text())["engines"])
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or the engines would outlive us
    versions = {name: metadata.version(name) for name in _PACKAGES}
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        homes = {name: Path(folder, str(i)) for i, name in enumerate(arguments.engines)}
        for results in compare(homes, arguments):
            for name, home in homes.items():
                results[name]["log"] = (home / "log").read_text().splitlines()
            if arguments.save:
                record = {"gpu": torch.cuda.get_device_name(), **versions, "engines": results}
                arguments.save.write_text(json.dumps(record, indent=1))
    report.show(results)


def compare(homes: dict[str, Path], arguments: argparse.Namespace) -> Iterator[Results]:
    """Gives the results so far after each step, so that a run that is cut short loses little."""
    context, pipes, processes = engine.processes(), {}, {}
    for name, home in homes.items():
        home.mkdir()
        (home / "log").touch()
        pipes[name], theirs = context.Pipe()
        call = *name.split(":"), arguments.layers, home, theirs
        processes[name] = context.Process(target=worker.serve, args=call)
        processes[name].start()
        theirs.close()
    results: Results = {name: {} for name in homes}

    def ask(action: Callable[..., Any], case: str) -> None:
        # A GPU that is hot from one engine's turn slows the next, so the order changes.
        for name, result in random.sample([*results.items()], len(results)):
            if "error" in result:
                kill(processes[name].pid)
                continue
            pipes[name].send((action, case))
            if isinstance(found := answer(pipes[name], _ANSWER_SECONDS), dict):
                result |= found
            else:
                result.setdefault(action.__name__, {}).setdefault(case, []).append(found)

    try:
        deadline = time.monotonic() + arguments.patience
        for name, pipe in pipes.items():
            results[name] = answer(pipe, deadline - time.monotonic())
            yield results
        for action, case, turns in schedule(arguments):
            for _ in range(turns):
                ask(action, case)
            yield results
    finally:
        for process in processes.values():
            kill(process.pid)


def schedule(arguments: argparse.Namespace) -> Iterator[tuple[Callable[..., Any], str, int]]:
    """Gives each measure with a case and its number of turns.

    The profiler slows all later launches, so the clock goes first.
    """
    rounds, cases = arguments.rounds, worker.CASES
    if arguments.layers:
        yield from ((worker.gpu_microseconds, name, rounds) for name in cases)
    else:
        yield from ((worker.tokens_per_second, name, rounds * cases[name].turns) for name in cases)
        yield from ((worker.gpu_microseconds, name, 1) for name in cases if arguments.profile)
    yield from ((worker.profile, name, 1) for name in cases if arguments.profile)


def kill(group: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def answer(pipe: Connection, seconds: float) -> Any:
    try:
        return pipe.recv() if pipe.poll(max(0, seconds)) else {"error": "it did not answer in time"}
    except EOFError:
        return {"error": "its process died"}


if __name__ == "__main__":
    main()
