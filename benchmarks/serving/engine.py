"""Starts a vLLM engine in a new process."""

import multiprocessing
import operator
import os
from pathlib import Path
from typing import Any

import torch
from torch.fx.passes import split_module as splitting

SWITCHES = {"packmul": "1", "packmul-all": "all"}
"""Any other choice of kernels is "stock", or the name of one of vLLM's back ends."""

_VARIABLES = {
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}


def processes() -> Any:
    """A context of `multiprocessing` whose processes begin with vLLM imported."""
    os.environ.update(_VARIABLES)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["vllm.entrypoints.llm", "torch._inductor.compile_fx"])
    return context


def prepare(kernels: str, caches: Path) -> None:
    """Every cache lies in that folder, so that a new one makes a cold start."""
    os.environ.update(_VARIABLES, PACKMUL_VLLM=SWITCHES.get(kernels, "0"))
    folders = "VLLM_CACHE_ROOT", "PACKMUL_CACHE_DIR", "HUMMING_CACHE_DIR", "TRITON_CACHE_DIR"
    for variable in (*folders, "TORCHINDUCTOR_CACHE_DIR"):
        os.environ[variable] = str(caches / variable.lower())
    adapt()


def adapt() -> None:
    """Patches vLLM for a quick start, and torch if it is older than vLLM asks for."""
    if not hasattr(torch.accelerator, "empty_host_cache"):
        _adapt_old_torch()

    from vllm import SamplingParams
    from vllm.model_executor.models import registry

    # These spare a second import of vLLM, and a minute of compiling samplers that go unused.
    registry._run_in_subprocess = lambda inspect: inspect()
    SamplingParams.for_sampler_warmup = staticmethod(SamplingParams)


def start(model: Path, kernels: str, caches: Path, apart: bool = False, **options: Any) -> Any:
    """With `apart`, the scheduler and the model get a process of their own, as in a server."""
    prepare(kernels, caches)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = str(int(apart))
    from vllm import LLM

    if kernels not in ("stock", *SWITCHES):
        options |= {"linear_backend": kernels, "moe_backend": kernels}
    defaults = {
        "dtype": "bfloat16",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_num_seqs": 64,
        "gpu_memory_utilization": 0.01,  # it is only a demand, as the cache's size is given
        "kernel_config": {"enable_jit_warmup": False},  # it would compile those samplers too
        "compilation_config": {"cudagraph_capture_sizes": [1, 16, 64]},
    }
    return LLM(str(model), **defaults | options)


def _adapt_old_torch() -> None:
    """Supplies the two things that vLLM expects and torch 2.11 lacks."""
    split = splitting.split_module

    def split_into_tuples(*arguments: Any, tuple_return: bool = False, **options: Any) -> Any:
        whole = split(*arguments, **options)
        for call in whole.graph.find_nodes(op="call_module") if tuple_return else ():
            part = whole.get_submodule(call.target)
            end = part.graph.output_node()
            if isinstance(end.args[0], torch.fx.Node):
                end.args = ((end.args[0],),)
                part.recompile()
                with whole.graph.inserting_after(call):
                    item = whole.graph.call_function(operator.getitem, (call, 0))
                call.replace_all_uses_with(item, lambda user, item=item: user is not item)
        whole.recompile()
        return whole

    torch.accelerator.empty_host_cache = lambda: None
    splitting.split_module = split_into_tuples
