"""Puts our classes where vLLM looks for its own."""

from typing import Any

from vllm.model_executor.layers.quantization import register_quantization_config

from packmul.integrations.vllm import experts, gptq, internals, kernels, linear, online, parameters

KERNELS = {
    "integers": kernels.PackmulIntKernel,
    "int8": kernels.PackmulInt8Kernel,
    "fp8": kernels.PackmulFp8Kernel,
    "fp8 blocks": kernels.PackmulFp8BlockKernel,
    "fp8 weights": kernels.PackmulFp8A16Kernel,
    "mxfp4": kernels.PackmulMxfp4Kernel,
    "mxfp8": kernels.PackmulMxfp8Kernel,
    "nvfp4": kernels.PackmulNvfp4Kernel,
}


def changes() -> list[str]:
    """Says what vLLM has changed, or has come to demand of our classes."""
    methods = gptq.PackmulGptqMethod, online.OnlineLinearMethod, online.OnlineExpertsMethod
    ours: list[Any] = [*KERNELS.values(), *methods]
    demands = {name for kind in ours for name in kind.__abstractmethods__}
    return [*internals.changes(), *(f"a new method, {name}" for name in sorted(demands))]


def join() -> None:
    parameters.declare()  # in every process, so that Ray hands the switch to its workers
    internals.put_first(KERNELS)
    internals.offer_nvfp4_weights(kernels.PackmulNvfp4Kernel)
    internals.keep_from_weight_cache(linear.Kernel)
    internals.offer_experts(experts.consider)
    register_quantization_config(gptq.NAME)(gptq.PackmulGptqConfig)
