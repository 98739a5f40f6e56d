"""Runs vLLM's routed experts with `moe`. The router and the shared experts stay vLLM's."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from packmul.checkpoints.readers.common import ceil_div
from packmul.epilogues import clamped_swiglu, geglu, swiglu
from packmul.epilogues.matching import Function
from packmul.integrations.vllm import internals, parameters, policy, slabs
from packmul.integrations.vllm.expert_formats import FORMATS, Format
from packmul.models import gating
from packmul.nn import MoE
from packmul.ops.interleave import interleave
from packmul.ops.moe import moe
from packmul.tuning.warmup import warmup
from packmul.weight import Weight
from packmul.weight.stacking import stack_in_chunks

NAME = "PackmulExperts"
"""This is their name in the log, and in `VLLM_DISABLED_KERNELS`."""

STAGES = ("w13", "w2")
"""vLLM's names for gate and up, and for down."""

Packer = Callable[[str, bool], Weight]
"""Makes a stage's weight, given its name and whether its rows must be interleaved."""

_warm: set[tuple[object, ...]] = set()


class PackmulExperts:
    """Runs one layer's experts."""

    def __init__(self, config: Any, codes: str, spent: tuple[str, ...] = ()) -> None:
        self._config, self._engine = config, policy.Engine.current()
        self._homes = [
            parameters.Home(f"{stage}_{codes}", [f"{stage}_{name}" for name in spent])
            for stage in STAGES
        ]
        self._biases: list[str | None] = []
        epilogue = _epilogue(config)
        assert epilogue is not None
        self._epilogue = epilogue

    @property
    def interleaves(self) -> bool:
        """gpt-oss stores the rows of gate and up in turns, and the others one after the other."""
        return bool(self._config.is_act_and_mul and self._config.activation.value != "swigluoai")

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """Returns N and K of each stage, on this rank."""
        hidden, inner = self._config.hidden_dim, self._config.intermediate_size_per_partition
        return {"w13": (self._config.w13_num_shards * inner, hidden), "w2": (hidden, inner)}

    @property
    def is_stored(self) -> bool:
        return bool(self._biases)

    def store(self, layer: Any, packer: Packer) -> None:
        for stage, home in zip(STAGES, self._homes, strict=True):
            home.store(layer, packer(stage, stage == "w13" and self.interleaves))
        if not self.is_stored:
            names = [f"{stage}_bias" for stage in STAGES]
            self._biases = [name if internals.has_bias(layer, name) else None for name in names]
            self._warm_up(layer)
            slabs.admit(layer, self._engine, *self._homes)
        if self._biases[0] is not None and self.interleaves:
            layer.w13_bias.data.copy_(interleave(*layer.w13_bias.data.chunk(2, -1), dim=-1))

    def __call__(self, layer: Any, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        if layer.expert_map is not None:  # it holds -1 for the experts of other ranks
            ids = layer.expert_map[ids].masked_fill_(ids < 0, -1)
        if layer.apply_router_weight_on_input:  # then each token has one expert
            x, weights = x * weights.to(x.dtype), torch.ones_like(weights)
        gate_up, down, gate_up_bias, down_bias = self._parts(layer)
        return moe(
            x,
            gate_up,
            down,
            ids,
            weights,
            self._epilogue,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            round_products=True,  # vLLM's own experts also keep them in 16 bits
            batch_invariant=self._engine.batch_invariant,
        )

    def _parts(self, layer: Any) -> tuple[Weight, Weight, Tensor | None, Tensor | None]:
        gate_up, down = (home.weight(layer, self._engine.dtype) for home in self._homes)
        first, second = (getattr(layer, name).data if name else None for name in self._biases)
        return gate_up, down, first, second

    def _warm_up(self, layer: Any) -> None:
        engine, parts, top_k = self._engine, self._parts(layer), layer.top_k
        policy.log("%s serves %s", NAME, parts[0]._describe())
        kinds = [(w._cell.text, len(w), w.device) for w in parts[:2]]
        if (key := (*kinds, *self._biases, self._config.activation, top_k, engine)) not in _warm:
            module = MoE(*parts, epilogue=self._epilogue, round_products=True, top_k=top_k)
            warmup(module, engine.max_tokens, batch_invariant=engine.batch_invariant)
            _warm.add(key)


class Method:
    """What a vLLM method needs in order to hand its layer to `experts`."""

    experts: PackmulExperts
    moe: Any

    # vLLM's own versions of these speak for the back end that it had chosen.
    is_monolithic = skip_forward_padding = has_unpadded_output = False
    supports_eplb = supports_expert_substitution = supports_pre_processed_weights = False
    accepts_quantized_input = False

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        return self.experts(layer, x, topk_weights, topk_ids)


class _Borrowed(Method):
    """Goes before one of vLLM's methods, which still creates and loads the parameters."""

    format: Format

    def maybe_roundup_sizes(self, hidden: int, inner: int, *_: object) -> tuple[int, int]:
        """Our kernels take any shape, where vLLM's need padding."""
        multiple = self.format.shard_multiple
        return hidden, ceil_div(inner, multiple) * multiple

    def process_weights_after_loading(self, layer: Any) -> None:
        def pack(stage: str, interleaves: bool) -> Weight:
            n, k = self.experts.shapes[stage]
            named = layer.named_parameters(recurse=False, remove_duplicate=False)
            stored = {
                name.removeprefix(f"{stage}_"): parameter.data
                for name, parameter in named
                if name.startswith(f"{stage}_")
            }

            def tall(chunk: slice) -> Weight:
                rows = self.format.read(stored, chunk, n, k)
                return (rows.interleaved() if interleaves else rows).pack()

            return stack_in_chunks(len(stored[self.format.codes]), n, k, tall)

        self.experts.store(layer, pack)
        self.experts_cls = PackmulExperts  # or vLLM's log would name the back end that it chose


def consider(layer: Any, method: Any) -> Any:
    """Returns our method with the same settings if we serve the layer, and otherwise vLLM's."""
    if (kind := FORMATS.get(type(method).__name__)) is None:
        return method
    format = kind(method)
    if reason := _declined(layer) or objection(layer.moe_config) or format.objection():
        policy.log("%s leaves layers to vLLM: %s", NAME, reason)
        return method
    ours: Any = object.__new__(_borrowing(method.__class__))
    vars(ours).update(vars(method))
    ours.format = kind(ours)
    ours.experts = PackmulExperts(layer.moe_config, format.codes, format.spent)
    return ours


def objection(config: Any) -> str | None:
    """Says why we cannot run experts of any format in this layer."""
    parallel = config.moe_parallel_config
    needs = {
        "LoRA": config.is_lora_enabled,
        "load balancing": parallel.enable_eplb,
        "data parallel": parallel.dp_size > 1,
        "sequence or context parallel": parallel.is_sequence_parallel or parallel.pcp_size > 1,
        "expert substitution": config.require_partial_expert_execution,
        f"the activation {config.activation.value}": _epilogue(config) is None,
    }
    lacking = [name for name, is_needed in needs.items() if is_needed]
    return f"our experts lack {lacking[0]}" if lacking else policy.objection()


def _declined(layer: Any) -> str | None:
    """Returns the user's own setting, if one gives the experts to vLLM."""
    if NAME in internals.envs.VLLM_DISABLED_KERNELS:
        return "VLLM_DISABLED_KERNELS names it"
    if (backend := layer.moe_config.moe_backend) != "auto":
        return f"--moe-backend is {backend}"
    if internals.overrides_experts_activations(internals.get_current_vllm_config()):
        return "--quantization-config chooses the activations"
    return policy.for_storage()


@functools.cache
def _borrowing(stock: type) -> type:
    """It keeps the name, by which vLLM's loaders tell the formats apart."""
    return type(stock.__name__, (_Borrowed, stock), {})


def _epilogue(config: Any) -> Function | None:
    name, limit = config.activation.value, config.swiglu_limit
    alpha, beta = config.swiglu_alpha, config.swiglu_beta
    if name == "swigluoai":
        is_usual = limit in (None, 7) and alpha in (None, 1.702) and beta in (None, 1)
        return clamped_swiglu if is_usual else None
    if name == "swigluoai_uninterleave" and limit is not None and beta == 1:
        return functools.partial(gating.shifted_swiglu, limit=limit, alpha=alpha or 1.0)
    if alpha not in (None, 1) or beta not in (None, 0):
        return None
    if limit is not None:
        return functools.partial(gating.limited_swiglu, limit=limit) if name == "silu" else None
    plain: dict[str, Function] = {
        "silu": swiglu,
        "gelu": geglu,
        "gelu_tanh": gating.tanh_geglu,
        "silu_no_mul": silu,
        "gelu_no_mul": gelu,
        "relu2_no_mul": gating.squared_relu,
    }
    return plain.get(name)
