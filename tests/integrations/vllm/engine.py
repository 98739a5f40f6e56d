"""As much of a vLLM worker as runs without vLLM's compiled extensions.

The official wheel has none for the CPU, so attention is torch's, and there is no scheduler.
"""

import contextlib
import os
from unittest import mock

import torch
from vllm import _custom_ops, distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import get_model, get_model_loader, reload, utils
from vllm.model_executor.models import registry
from vllm.platforms import PlatformEnum, current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype

from tests.checkpoints.folders import integers, normal

TOKENS = integers(512, 12, dtype=torch.int64)
_UNCALLED_KERNELS = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")


def attend(layer, *qkv, **_):
    """Causal, over one sequence, and without a cache."""
    q, k, v = (part.unflatten(1, (-1, layer.head_size)).transpose(0, 1)[None] for part in qkv)
    y = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return y[0].transpose(0, 1).flatten(1)


def round_to_fp8(dense, scale):
    return (dense.float() / scale).to(torch.float8_e4m3fn), scale


def route(weights, ids, _, logits, renormalize=False, *others, **named):
    chosen = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(chosen.values / chosen.values.sum(-1, keepdim=True) ** renormalize)
    ids.copy_(chosen.indices)


@contextlib.contextmanager
def worker(folder):
    with (
        mock.patch.dict(os.environ, VLLM_CACHE_ROOT=str(folder), VLLM_CONFIG_ROOT=str(folder)),
        mock.patch.object(Attention, "forward", attend),
        mock.patch.object(_custom_ops, "scaled_fp8_quant", round_to_fp8),
        mock.patch.object(_custom_ops, "topk_softmax", route),
        mock.patch.object(torch.accelerator, "empty_cache"),  # which needs a GPU
        mock.patch.object(torch.accelerator, "max_memory_allocated", return_value=0),
        mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()),  # 9 s each
        mock.patch.object(GateLinear, "_register_sm90_bf16x3_warmup"),  # which imports CUTLASS
        mock.patch.object(utils, "release_device_memory_under_pressure"),
        mock.patch.multiple(torch.ops._C, create=True, **dict.fromkeys(_UNCALLED_KERNELS)),
        # It would demand the CPU build's Triton, and swap vLLM's compiler for plain Inductor.
        mock.patch.object(type(current_platform), "check_and_update_config"),
    ):
        load_general_plugins()
        with set_current_vllm_config(VllmConfig()):
            distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            distributed.initialize_model_parallel()
        yield
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


@contextlib.contextmanager
def choosing_for(sm):
    """vLLM selects kernels as it would on this GPU."""
    platform, capability = type(current_platform), DeviceCapability(*divmod(sm, 10))
    with (
        mock.patch.object(platform, "_enum", PlatformEnum.CUDA),
        mock.patch.object(platform, "get_device_capability", return_value=capability),
        mock.patch.object(platform, "supports_fp8", return_value=sm >= 89),
        mock.patch.object(_custom_ops, "cutlass_scaled_mm_supports_fp8", return_value=sm >= 89),
    ):
        yield


@contextlib.contextmanager
def as_rank(rank, ranks):
    """Layers that are made here take this rank's shard."""
    place = {"rank_in_group": rank, "world_size": ranks}
    with (
        mock.patch.multiple(distributed.get_tp_group(), **place),
        mock.patch.multiple(distributed.get_ep_group(), **place),
    ):
        yield


def kernel_of(layer):
    owner = getattr(layer, "scheme", layer.quant_method)
    (name,) = {"kernel", "fp8_linear", "linear_kernel"} & vars(owner).keys()
    return getattr(owner, name)


def experts_of(model):
    return [module for module in model.modules() if isinstance(module, RoutedExperts)]


def linear_layers(model):
    return [module for module in model.modules() if isinstance(module, LinearBase)]


def configure(folder, compilation=None, **arguments):
    return EngineArgs(
        str(folder),
        skip_tokenizer_init=True,
        max_model_len=16,
        max_num_batched_tokens=16,
        max_num_seqs=1,
        compilation_config={"mode": 0, "custom_ops": ["none"]} | (compilation or {}),
        **arguments,
    ).create_engine_config()


def load(config):
    with set_current_vllm_config(config):
        return get_model(vllm_config=config)


def build(folder, sm=90, **arguments):
    """A model without its weights, which vLLM's own kernels would need a GPU to load."""
    config = configure(folder, **arguments)
    with set_current_vllm_config(config), choosing_for(sm), set_default_torch_dtype(torch.bfloat16):
        return utils.initialize_model(config)


@torch.inference_mode()
def logits(model, config, tokens):
    with set_current_vllm_config(config), set_forward_context(None, config):
        hidden = model(tokens, torch.arange(len(tokens)))
    return hidden.float() @ model.lm_head.weight.float().T


def error(found, expected):
    """The largest difference, as a share of the spread of the right values."""
    return ((found.float() - expected.float()).abs().max() / expected.float().std()).item()


class Served:
    """A model that vLLM has loaded as it would on an H100, as one rank of several."""

    def __init__(self, folder, rank=0, ranks=1, sm=90, **arguments):
        self.folder, self.place, self.sm = folder, (rank, ranks), sm
        self.config = configure(folder, **arguments)
        self.config.parallel_config.tensor_parallel_size = ranks
        with choosing_for(sm), as_rank(rank, ranks):
            self.model = load(self.config)

    def logits(self):
        return logits(self.model, self.config, TOKENS)

    @torch.inference_mode()
    def assert_matches(self, reference):
        # With 8-bit activations, a small difference in x can change how it is rounded.
        share = 0.2 if "activations" in repr(reference) else 0.06
        assert error(self.logits(), reference(TOKENS[None]).logits[0]) < share

    @torch.inference_mode()
    def routed(self, x, ids, weights):
        (layer,) = experts_of(self.model)
        return layer.forward_modular(x, weights, ids)

    def assert_experts_match(self, reference, others=(), share=0.04):
        """Together with the other ranks."""
        x, weights = normal(9, 256, dtype=torch.bfloat16), normal(9, 2).softmax(1)
        ids = integers(9, 9, 2, dtype=torch.int32) - 1
        found = sum(served.routed(x, ids, weights).float() for served in (self, *others))
        assert error(found, reference.model.layers[0].mlp.experts(x, ids, weights)) < share

    def update(self):
        """From the folder, as it is now."""
        settings = self.config.model_config
        with set_current_vllm_config(self.config), choosing_for(self.sm), as_rank(*self.place):
            loader = get_model_loader(self.config.load_config)
            reload.start_reload(self.model)
            self.model.load_weights(loader.get_all_weights(settings, self.model))
            reload.finish_reload(self.model, settings, torch.device("cpu"))

    def addresses(self):
        return {name: p.data_ptr() for name, p in self.model.named_parameters() if p.numel()}

    def memory(self):
        storages = (p.untyped_storage() for p in self.model.parameters())
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
