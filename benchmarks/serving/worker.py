"""The client of one engine, which times a case whenever it is asked to."""

import os
import random
import time
import traceback
from collections.abc import Iterator
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from benchmarks.serving import engine, models

Kernels = list[tuple[float, float, str]]
"""The start, the end and the name of each, in order."""


class Case(NamedTuple):
    sequences: int
    prompt_tokens: int
    new_tokens: int  # with one, it is the prompt that is timed
    turns: int = 1  # in each round, as a case that waits for the host scatters more


CASES = {
    "decode 1": Case(1, 128, 129, turns=5),
    "decode 16": Case(16, 128, 65),
    "decode 64": Case(64, 128, 65),
    "prefill": Case(4, 2000, 1, turns=3),
}
_CACHED_TOKENS = 14_336
_TRACED_TOKENS = 12
_last_traces: dict[Case, Kernels] = {}


def serve(model: str, kernels: str, layers: int | None, folder: Path, pipe: Connection) -> None:
    """Answers first with how the start went, and then with each result that is asked for."""
    os.setpgrp()  # so that the engine's process can be killed with this one
    with (folder / "log").open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    try:
        llm, report = _start(model, kernels, layers, folder)
        pipe.send(report)
        while request := pipe.recv():
            action, case = request
            pipe.send(action(llm, CASES[case]))
    except Exception:
        traceback.print_exc()
        pipe.send({"error": traceback.format_exc()[-1500:]})


def tokens_per_second(llm: Any, case: Case) -> float:
    """Decoding is timed over the steps in which every sequence gets a token."""
    begin = time.perf_counter()
    steps = [(tokens, time.perf_counter()) for tokens in _generate(llm, case)]
    if case.new_tokens == 1:
        return case.sequences * case.prompt_tokens / (steps[-1][1] - begin)
    ends = [end for tokens, end in steps if tokens == case.sequences]
    return case.sequences * (len(ends) - 1) / (ends[-1] - ends[0])


def gpu_microseconds(llm: Any, case: Case) -> float:
    """Returns the time for which a step keeps the GPU busy. Kernels that overlap count once."""
    total = reached = 0.0
    _last_traces[case] = _trace_step(llm, case)
    for start, end, _ in _last_traces[case]:
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def profile(llm: Any, case: Case) -> list[str]:
    """Lists the kernels of the step that was timed last, with starts and durations in us."""
    kernels = _last_traces[case]
    origin = kernels[0][0]
    return [f"{start - origin:9.1f} {end - start:8.1f} {name}" for start, end, name in kernels]


def _start(model: str, kernels: str, layers: int | None, folder: Path) -> tuple[Any, Any]:
    begin = time.perf_counter()
    options: dict[str, Any] = {
        "load_format": "dummy",
        "kv_cache_memory_bytes": _CACHED_TOKENS * models.write_config(model, folder, layers),
        "max_model_len": 2048,
        "max_num_batched_tokens": 8192,
        "worker_extension_cls": "benchmarks.serving.probe.Probe",
    }
    if layers is not None:
        graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 16, 64]}
        options["compilation_config"] = {"mode": 0, **graphs}
    llm = engine.start(folder, kernels, folder, apart=True, **options)
    for case in CASES.values():
        list(_generate(llm, case._replace(new_tokens=min(case.new_tokens, 5))))
    (weights,) = llm.collective_rpc("weight_bytes")
    return llm, {"start_s": time.perf_counter() - begin, "weight_bytes": weights}


def _generate(llm: Any, case: Case) -> Iterator[int]:
    """Streams random prompts through the engine, and yields the number of tokens of each step."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    settings = SamplingParams(
        max_tokens=case.new_tokens,
        ignore_eos=True,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )
    for _ in range(case.sequences):
        prompt = random.choices(range(models.SMALL_VOCABULARY), k=case.prompt_tokens)
        llm.llm_engine.add_request(uuid4().hex, {"prompt_token_ids": prompt}, settings)
    while llm.llm_engine.has_unfinished_requests():
        yield len(llm.llm_engine.step())


def _trace_step(llm: Any, case: Case) -> Kernels:
    """Returns the kernels of a whole prefill, or of one step from the middle of decoding."""
    llm.collective_rpc("start_trace")
    list(_generate(llm, case._replace(new_tokens=min(case.new_tokens, _TRACED_TOKENS))))
    (kernels,) = llm.collective_rpc("stop_trace")
    if case.new_tokens == 1:
        return kernels
    starts = [i for i, (_, _, name) in enumerate(kernels) if "gumbel_sample" in name]
    first, last = list(pairwise(starts))[-_TRACED_TOKENS // 2]
    return kernels[first:last]
