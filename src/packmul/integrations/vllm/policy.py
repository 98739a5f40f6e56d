"""What decides, for linear layers and experts alike, whether we serve them, and what is logged."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from packmul.checkpoints.engines import FP8_BLOCK
from packmul.hardware import OLDEST_SM
from packmul.integrations.vllm import SWITCH, internals, logger, setting
from packmul.weight.checks import HALF_DTYPES

FP8_SM, HOPPER_SM, BLOCK_SCALED_SM = 89, 90, 100
USUAL_BLOCK = FP8_BLOCK, FP8_BLOCK


@dataclass(frozen=True)
class Engine:
    """The settings that a layer needs. vLLM shows them only while it builds the model."""

    device: torch.device
    dtype: torch.dtype
    max_tokens: int
    batch_invariant: bool
    has_lora: bool
    manages_memory: bool
    starts_with_dummies: bool

    @staticmethod
    def current() -> "Engine":
        config = internals.get_current_vllm_config()
        return Engine(
            torch.device(config.device_config.device),
            config.model_config.dtype,
            config.scheduler_config.max_num_batched_tokens,
            bool(internals.envs.VLLM_BATCH_INVARIANT),
            config.lora_config is not None,
            internals.manages_memory(config),
            config.load_config.load_format == "dummy",
        )


def objection() -> str | None:
    """Says why no layer of the model that is being built can be ours."""
    config = internals.get_current_vllm_config()
    if (sm := internals.capability()) is not None and sm < OLDEST_SM:
        return f"the GPU is sm{sm}; packmul needs sm{OLDEST_SM} or later"
    if (dtype := config.model_config.dtype) not in HALF_DTYPES:
        return f"the model's dtype is {dtype}; it must be float16 or bfloat16"
    if internals.reads_weights_itself(config):
        return "this model brings kernels of its own, which read weights in vLLM's layouts"
    return None


def for_storage() -> str | None:
    """Returns the objection, if vLLM moves parameters about, to a layer that it can run itself."""
    config = internals.get_current_vllm_config()
    if internals.offloads(config):  # packing would bring a weight back to the GPU for good
        return "it offloads weights"
    if internals.shares_state(config):
        return "the weights are shared with another engine, in the layouts of vLLM's kernels"
    return None


def has_sm(oldest: int) -> bool:
    return (internals.capability() or 0) >= oldest


def for_speed(keeps_up: bool = False) -> str | None:
    """Returns the objection to a layer whose input vLLM would round to FP8.

    `keeps_up` says that ours was measured in the engine, and is as fast on long prompts too.
    """
    if internals.capability() != HOPPER_SM or setting() == "all" or keeps_up:
        return None
    return (
        "on Hopper, ours for FP8 activations may be slower on long prompts "
        f"({SWITCH}=all takes these layers anyway)"
    )


@functools.cache
def log(message: str, *values: Any) -> None:
    """Says each thing once, however many layers it is true of."""
    logger.info(message, *values)
