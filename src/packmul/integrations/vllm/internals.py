"""All of the plug-in's contact with vLLM's private names, which change from release to release.

Importing this module fails if a name is gone, and `changes` finds those that mean something new.
"""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.config.quantization import user_activation_override
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear import LinearKernel
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    LinearMethodBase,
    MergedColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_w4a4_nvfp4,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod
from vllm.model_executor.layers.quantization.online.fp8 import OnlineLinearBase
from vllm.model_executor.layers.quantization.online.moe_base import OnlineMoEMethodBase
from vllm.model_executor.layers.quantization.utils.gptq_utils import get_linear_quant_method
from vllm.model_executor.layers.quantization.utils.marlin_utils import MARLIN_SUPPORTED_GROUP_SIZES
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8DynamicTensorSym,
    kFp8DynamicTokenSym,
    kMxfp4Dynamic,
    kMxfp4Static,
    kMxfp8Dynamic,
    kMxfp8Static,
    kNvfp4Dynamic,
)
from vllm.model_executor.model_loader import ShardedStateLoader, TensorizerLoader
from vllm.model_executor.model_loader import utils as loading
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing
from vllm.model_executor.models.utils import WeightsMapper
from vllm.model_executor.parameter import (
    ChannelQuantScaleParameter,
    PackedColumnParameter,
    PackedvLLMParameter,
)
from vllm.model_executor.utils import replace_parameter, set_weight_attrs
from vllm.platforms import PlatformEnum, current_platform
from vllm.scalar_type import ScalarType

__all__ = [
    "MARLIN_SUPPORTED_GROUP_SIZES",
    "AutoGPTQConfig",
    "ChannelQuantScaleParameter",
    "GateLinear",
    "GeluAndMul",
    "LinearBase",
    "LinearKernel",
    "LinearMethodBase",
    "MergedColumnParallelLinear",
    "OnlineLinearBase",
    "OnlineMoEMethodBase",
    "PackedColumnParameter",
    "PackedvLLMParameter",
    "ReplicatedLinear",
    "RoutedExperts",
    "ScalarType",
    "SiluAndMul",
    "UnquantizedLinearMethod",
    "WeightsMapper",
    "envs",
    "get_current_vllm_config",
    "get_linear_quant_method",
    "initialize_online_processing",
    "kFp8DynamicTensorSym",
    "kFp8DynamicTokenSym",
    "kMxfp4Dynamic",
    "kMxfp4Static",
    "kMxfp8Dynamic",
    "kMxfp8Static",
    "kNvfp4Dynamic",
    "register_weight_loader_v2_supported_method",
    "replace_parameter",
    "set_weight_attrs",
]

CANDIDATES = {
    "integers": kernels._POSSIBLE_KERNELS,
    "int8": kernels._POSSIBLE_INT8_KERNELS,
    "fp8": kernels._POSSIBLE_FP8_KERNELS,
    "fp8 blocks": kernels._POSSIBLE_FP8_BLOCK_KERNELS,
    "fp8 weights": kernels._POSSIBLE_WFP8A16_KERNELS,
    "mxfp4": kernels._POSSIBLE_MXFP4_KERNELS,
    "mxfp8": kernels._POSSIBLE_MXFP8_KERNELS,
    "nvfp4": kernels._POSSIBLE_NVFP4_KERNELS,
}
"""vLLM's lists of linear kernels for each platform. The first that accepts a layer serves it."""

# Models outside vLLM's usual folder bring kernels of their own, and most read weights directly.
_SPECIAL_PACKAGE = "vllm.models."
_ORDINARY_SPECIALS = ("minicpm5_moe", "mistral", "nemotron_h", "qwen3_5")
# These families take a dtype or values from a layer's `weight`. Kimi also moves its tower to the
# GPU before loading, which a weight on the meta device refuses.
_DENSE_LAYERS = {
    "gemma4_unified": ["embedding_projection"],
    "isaac": ["vision_embedding.1"],
    "k2_horizon": ["v_experts.*"],
    "kimi_k25": ["vision_tower.*", "mm_projector.*"],
    "transformers": ["multihead_attn.out_proj", "head.attention.out_proj"],  # in torch's attention
}
# These loaders bring tensors that kernels have already processed, in another engine.
_STATE_FORMATS = (
    *("ipc_cache", "model_share", "modelexpress"),
    *("runai_streamer_sharded", "sharded_state", "tensorizer"),
)
_GPT_OSS_STACK = re.compile(r"(.*\.mlp\.experts)\.(?:\D+\.)?(w(?:13|2)_(?:weight|bias))")

_PARAMETERS = {
    (LinearKernel, "can_implement"): "config",
    (LinearKernel, "process_weights_after_loading"): "self layer",
    (LinearKernel, "apply_weights"): "self layer x bias",
    (OnlineMoEMethodBase, "apply"): (
        "self layer x topk_weights topk_ids shared_experts shared_experts_input"
    ),
    (RoutedExperts, "_get_quant_method"): "self prefix quant_config moe_config",
    (DefaultModelLoader, "get_all_weights"): "self model_config model",
    (ShardedStateLoader, "save_model"): "model path pattern max_size",
    (TensorizerLoader, "save_model"): "model tensorizer_config model_config",
    (loading, "finalize_model_weights"): "model target_device",
    (loading, "get_model_cls"): "model_config",
    (modelopt, "init_nvfp4_linear_kernel"): "use_a16 act_dtype",
    (compressed_tensors_w4a4_nvfp4, "init_nvfp4_linear_kernel"): "use_a16 act_dtype",
}
# A new field of these may change what a layer computes.
_FIELDS = {
    "MPLinearLayerConfig": (
        "full_weight_shape partition_weight_shape weight_type act_type group_size zero_points "
        "out_type"
    ),
    "Int8LinearLayerConfig": (
        "is_static_input_scheme is_channelwise input_symmetric is_fused_module"
    ),
    "Fp8LinearLayerConfig": (
        "weight_quant_key activation_quant_key weight_shape input_dtype out_dtype "
        "activation_scale_ue8m0"
    ),
}
# No import or signature shows these attributes, so the file that sets each must still name it.
_ATTRIBUTES = {
    "config/model.py": "enable_cumem_allocator",
    "config/offload.py": "cpu_offload_gb offload_group_size prefetch uva",
    "config/vllm.py": "model_share_config offload_config",
    "model_executor/layers/attention/mla_attention.py": "is_mla_kv_b_proj",
    "model_executor/layers/fused_moe/routed_experts.py": "_loaded_expert_biases",
    "model_executor/layers/quantization/base_config.py": (
        "online_quantization_config supports_pre_processed_weights"
    ),
    "model_executor/layers/quantization/compressed_tensors/schemes/compressed_tensors_wNa8o8.py": (
        "output_scale"
    ),
    "model_executor/layers/quantization/compressed_tensors/transform/linear.py": (
        "input_tfms output_tfms"
    ),
    "model_executor/layers/quantization/fp8.py": (
        "input_scale moe_block_shape use_deep_gemm weight_block_size weight_scale_inv"
    ),
    "model_executor/layers/quantization/modelopt.py": "_pbwo_logical_out scale_block_size",
    "model_executor/model_loader/reload/direct.py": "_ckpt",
    "model_executor/models/deepseek_v2.py": "_use_min_latency_gemm",
    "model_executor/models/gpt_oss.py": "GptOssModel _try_load_streamed_expert",
}


def changes() -> Iterator[str]:
    """Returns the hooks that differ from those of the tested release."""
    for (owner, name), expected in _PARAMETERS.items():
        hook = getattr(owner, name, None)
        if hook is None or [*inspect.signature(hook).parameters] != expected.split():
            yield f"{owner.__name__}.{name}"
    for name, expected in _FIELDS.items():
        config = getattr(kernels, name, None)
        if config is None or {f.name for f in dataclasses.fields(config)} != {*expected.split()}:
            yield name
    for name, expected in _ATTRIBUTES.items():
        file = Path(envs.__file__).parent / name
        words = re.findall(r"\w+", file.read_text("utf-8")) if file.exists() else ()
        yield from sorted({*expected.split()}.difference(words))


def capability() -> int | None:
    """Returns a number such as 90 for an H100, or None for the CPU."""
    found = current_platform.get_device_capability()
    return None if found is None else int(found.to_int())


def reads_weights_itself(engine: Any) -> bool:
    """Says whether the model's own code may expect the layouts of vLLM's kernels."""
    modules = _modules(engine)
    families = {name.split(".")[2] for name in modules if name.startswith(_SPECIAL_PACKAGE)}
    return bool(families.difference(_ORDINARY_SPECIALS))


def dense_layers(engine: Any) -> list[str]:
    """Returns patterns for the layers whose weights the model's own code needs dense."""
    families = (name.rpartition(".")[2] for name in _modules(engine))
    return [pattern for family in families for pattern in _DENSE_LAYERS.get(family, ())]


def _modules(engine: Any) -> set[str]:
    """With `--convert`, the model's class is only a base of the one that runs."""
    return {kind.__module__ for kind in loading.get_model_cls(engine.model_config).__mro__}


def overrides_experts_activations(engine: Any) -> bool:
    """Says whether `--quantization-config` says how experts round their input."""
    return bool(user_activation_override("moe", engine)[1])


def requantizes(engine: Any) -> bool:
    """Says whether `--quantization-config` may put one of vLLM's online methods over a layer."""
    return engine.quant_config.online_quantization_config is not None


def offloads(engine: Any) -> bool:
    settings = engine.offload_config
    return bool(settings.prefetch.offload_group_size or settings.uva.cpu_offload_gb)


def manages_memory(engine: Any) -> bool:
    """Says whether vLLM offloads parameters, or loads them into the pool of its sleep mode."""
    return offloads(engine) or bool(engine.model_config.enable_cumem_allocator)


def shares_state(engine: Any) -> bool:
    """Says whether processed parameters come from another engine, or go to one."""
    return engine.load_config.load_format in _STATE_FORMATS or engine.model_share_config is not None


def alters_result(layer: Any) -> bool:
    """Says whether the layer's method rotates, rounds or trims what its kernel returns."""
    rotates = bool(getattr(layer.quant_method, "output_tfms", None))
    return rotates or hasattr(layer, "output_scale") or hasattr(layer, "_pbwo_logical_out")


def passes_input_on(layer: Any) -> bool:
    """Says whether the layer gives its kernel the very x that it gets, whatever its width."""
    if type(layer) is not RowParallelLinear or not layer.input_is_parallel:
        return False
    return not getattr(layer.quant_method, "input_tfms", None) and not alters_result(layer)


def swaps_loader(layer: Any) -> bool:
    """Says whether the weight has another loader, as Mamba-2's `in_proj` may have."""
    is_in_proj = type(layer) is ColumnParallelLinear and layer.prefix.endswith(".in_proj")
    return is_in_proj and layer.tp_size > 1


def is_gpt_oss(layer: Module) -> bool:
    return isinstance(layer, RoutedExperts) and layer.moe_config.activation.value == "swigluoai"


def is_absorbed(layer: Any) -> bool:
    """Says whether MLA also reads the layer's weight, by multiplying it by the identity."""
    return getattr(layer, "is_mla_kv_b_proj", False)


def has_bias(experts: Any, name: str) -> bool:
    """vLLM's GPTQ method makes biases for all experts, and drops those that were not loaded."""
    is_wanted = experts.moe_config.has_bias or name in experts._loaded_expert_biases
    return is_wanted and getattr(experts, name, None) is not None


def hide_weight(layer: Any) -> None:
    """Turns off MLA's shortcuts past a layer's method, which would read the packed buffer."""
    if hasattr(layer.quant_method, "use_deep_gemm"):  # it then decodes `fp8` by multiplying by I
        layer.quant_method.use_deep_gemm = True
    if hasattr(layer, "_use_min_latency_gemm"):  # set for a weight that starts out in bfloat16
        layer._use_min_latency_gemm = False


def reloaded_dtype(parameter: Tensor) -> torch.dtype | None:
    """Returns the checkpoint tensor's dtype, if updates write it into this storage."""
    record = getattr(parameter, "_ckpt", None)
    return None if record is None else record[1][2]


def rebind(parameter: Any, data: Tensor) -> None:
    """Updates then write the checkpoint's tensor from the start of `data` on."""
    parameter.data = data
    if hasattr(parameter, "_ckpt"):  # its last field is an address, which may be allocated again
        parameter._ckpt = (*parameter._ckpt[:3], None)


def key_compiled_graphs(variable: str, digest: Callable[[], str]) -> None:
    """vLLM keys its graphs by this table's values, and gives Ray's workers these variables."""
    envs.environment_variables[variable] = digest


def put_first(candidates: Mapping[str, type]) -> None:
    """`register_linear_kernel` appends, which would leave us only what all others decline."""
    for kind, kernel in candidates.items():
        for platform in (PlatformEnum.CUDA, PlatformEnum.CPU):
            CANDIDATES[kind].setdefault(platform, []).insert(0, kernel)


def offer_nvfp4_weights(kernel: Any) -> None:
    """For weights alone vLLM chooses from a fixed tuple, so `kernel` is asked before it does."""
    stock = kernels.init_nvfp4_linear_kernel

    @functools.wraps(stock)
    def choose(use_a16: bool = False, act_dtype: torch.dtype | None = None) -> Any:
        is_open = (
            use_a16
            and not kernels.LinearKernelOracle.maybe_skip_for_requantization_source()
            and kernels._get_linear_backend(quantization="nvfp4_w4a16") == "auto"
        )
        if is_open and kernels.is_supported_and_can_implement_kernel(kernel, None, None)[0]:
            return kernel(None, rounds_x=False)
        return stock(use_a16, act_dtype)

    for module in (modelopt, compressed_tensors_w4a4_nvfp4):
        module.init_nvfp4_linear_kernel = choose


def offer_experts(consider: Callable[[Any, Any], Any]) -> None:
    """`consider` gets each layer of experts and vLLM's method, and returns the method to use."""
    stock = RoutedExperts._get_quant_method

    @functools.wraps(stock)
    def choose(self: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        return consider(self, stock(self, prefix, quant_config, moe_config))

    RoutedExperts._get_quant_method = choose


@functools.cache
def load_gpt_oss_by_expert(method: str) -> None:
    """Cuts gpt-oss's stacks into single experts, in the models of this quantization method.

    Its loader copies a stack straight into the parameter. vLLM does not see that, and so drops it
    when it loads or updates a layer at a time.
    """
    from vllm.model_executor.models.gpt_oss import GptOssModel

    stock = GptOssModel.load_weights

    def cut(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            if stack := _GPT_OSS_STACK.fullmatch(name):
                yield from ((f"{stack[1]}.{i}.{stack[2]}", each) for i, each in enumerate(tensor))
            else:
                yield name, tensor

    @functools.wraps(stock)
    def load_weights(self: Any, weights: Iterable[tuple[str, Tensor]]) -> Any:
        is_ours = self.quant_config is not None and self.quant_config.get_name() == method
        return stock(self, cut(weights) if is_ours else weights)

    GptOssModel.load_weights = load_weights


def after_packing(finish: Callable[[Module], None]) -> None:
    """`finish` gets each model as soon as all of its layers have processed their weights."""
    stock = loading.finalize_model_weights

    @functools.wraps(stock)
    def finalize(model: Module, target_device: torch.device | None = None) -> None:
        finish(model)
        stock(model, target_device)

    loading.finalize_model_weights = finalize


def before_saving(check: Callable[[Module], None]) -> None:
    """`check` gets each model whose parameters vLLM is about to save as they are."""

    def checked(stock: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(stock)
        def save_model(model: Module, *arguments: Any, **options: Any) -> None:
            check(model)
            stock(model, *arguments, **options)

        return save_model

    for loader in (ShardedStateLoader, TensorizerLoader):
        loader.save_model = staticmethod(checked(loader.save_model))


def keep_from_weight_cache(kernel: type) -> None:
    """These two methods offer their layers to the cache without a look at their kernel."""

    def unless_ours(stock: Any) -> property:
        def is_offered(self: Any) -> bool:
            is_ours = any(isinstance(value, kernel) for value in vars(self).values())
            return not is_ours and bool(stock if type(stock) is bool else stock.__get__(self))

        return property(is_offered)

    for method in (Fp8LinearMethod, modelopt.ModelOptLinearMethod):
        method.supports_pre_processed_weights = unless_ours(method.supports_pre_processed_weights)


def offer_checkpoints(read: Callable[[Any, Module], Iterator[tuple[str, Tensor]] | None]) -> None:
    """`read` gets the model's config and the model, and gives its tensors or None."""
    stock = DefaultModelLoader.get_all_weights

    @functools.wraps(stock)
    def get_all_weights(self: Any, model_config: Any, model: Module) -> Any:
        return read(model_config, model) or stock(self, model_config, model)

    DefaultModelLoader.get_all_weights = get_all_weights
