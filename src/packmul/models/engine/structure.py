"""Reads a model's decoder layers as the blocks that the fused step runs.

The step never calls a layer, its attention or its norms, so those must be the family's own, with
nothing attached. Below them it takes whatever it finds: a plain quantized layer is `Packed`, and
anything else, such as a dense layer, an adapter or a layer with a hook, is called as a module.
So is a layer that rounds x, unless the norm before it can do that.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from packmul import runtime
from packmul._torch import has_any_global_hook
from packmul.epilogues.matching import Function
from packmul.kernels.step import attention, norm
from packmul.models.engine.launching import Packed
from packmul.models.families import Layer, family_of
from packmul.models.fusion import Gated, share_input
from packmul.nn import Linear, MoE
from packmul.nn.base import is_observed
from packmul.nn.joint import Part
from packmul.nn.parallel import is_sharded
from packmul.weight.checks import HALF_DTYPES


class Attention(NamedTuple):
    module: Any
    readers: list[Packed]  # one for q, k and v, or one for each; none if they are called as modules
    writer: Packed | Module


class GatedMlp(NamedTuple):
    reader: Packed
    gate: Function
    writer: Packed | Module | None
    down: Packed | None = None  # in place of a writer, if both matmuls are one call


class Experts(NamedTuple):
    router: Any
    module: MoE


class Block(NamedTuple):
    """This is half of a decoder layer, which adds to the residual."""

    norm: Any  # before it, or None
    body: Attention | GatedMlp | Experts | Module
    result_norm: Any  # after it, or None
    multiplier: float

    @property
    def reader(self) -> Packed | None:
        """Returns one of its first matmuls, which all take x alike, unless they are modules."""
        if isinstance(self.body, Attention):
            return next(iter(self.body.readers), None)
        return self.body.reader if isinstance(self.body, GatedMlp) else None

    @property
    def folds_norm(self) -> bool:
        """Tells whether its first matmuls can apply the scale of its norm."""
        reader = self.reader
        return reader is not None and reader.activations is None and self.norm is not None


_NORMS = {  # before and after the attention, and before and after the MLP
    "before": ("input_layernorm", None, "post_attention_layernorm", None),
    "after": (None, "post_attention_layernorm", None, "post_feedforward_layernorm"),
    "around": (
        *("input_layernorm", "post_attention_layernorm"),
        *("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    ),
}


def find_blocks(model: Any) -> list[Block]:
    """Returns none if the model needs the general step."""
    kind = family_of(type(model), "ForCausalLM").layer
    if kind is None or not _suits(model, kind):
        return []
    blocks = []
    for layer in layers_of(model):
        norms = [name and getattr(layer, name) for name in _NORMS[kind.norms]]
        multiplier = getattr(layer, "residual_multiplier", 1.0)
        blocks.append(Block(norms[0], _attention(layer.self_attn, kind), norms[1], multiplier))
        blocks.append(Block(norms[2], _mlp(layer.mlp, kind, model.dtype), norms[3], multiplier))
    return blocks


def layers_of(model: Any) -> list[Any]:
    return list(model.model.layers)[: model.config.num_hidden_layers]


def window_of(attention: Any) -> int | None:
    """Returns how many tokens it sees, or None for all."""
    kind = family_of(type(attention), "Attention").layer
    owner = attention.config if kind and kind.window_in_config else attention
    return getattr(owner, "sliding_window", None)


def epsilon_of(module: Any) -> float:
    epsilon: float = getattr(module, "eps", None) or getattr(module, "variance_epsilon", 0.0)
    return epsilon


def _suits(model: Any, kind: Layer) -> bool:
    base, layers = model.model, layers_of(model)
    attentions = [layer.self_attn for layer in layers]
    names = [name for name in _NORMS[kind.norms] if name]
    norms = [base.norm, *(getattr(layer, name) for layer in layers for name in names)]
    norms += [
        x._modules[name] for x in attentions for name in ("q_norm", "k_norm") if name in x._modules
    ]
    roles = {"DecoderLayer": layers, "Attention": attentions, "RMSNorm": norms}
    roles["RotaryEmbedding"] = [base.rotary_emb]
    return (
        runtime.gpu_for(model.device) is not None
        and model.dtype in HALF_DTYPES
        and model.config.hidden_size in norm.WIDTHS
        and not (is_sharded(model) or has_any_global_hook())
        and all(p.device == model.device for p in model.parameters())
        and _can_skip(base)
        and all(_is_own(m, role, kind, model.dtype) for role in roles for m in roles[role])
        and all(x.head_dim in attention.WIDTHS for x in attentions)
        and len({epsilon_of(each) for each in norms}) == 1
        and "dynamic" not in str(base.rotary_emb.rope_type)
    )


def _is_own(module: Module, role: str, kind: Layer, dtype: torch.dtype) -> bool:
    """Tells whether the step's kernels can take the module's place, and read its parameters."""
    readable = (_is_readable(p, dtype) for p in module.parameters(recurse=False))
    return family_of(type(module), role).layer == kind and _can_skip(module) and all(readable)


def _is_readable(p: Tensor, dtype: torch.dtype) -> bool:
    is_plain = type(p) is torch.nn.Parameter and p.dtype == dtype
    return is_plain and p.is_contiguous() and p.data_ptr() % 8 == 0


def _can_skip(module: Module) -> bool:
    """Two hooks do not count: ours, and the one that transformers leaves for `output_*` options."""
    hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    recorder = "transformers.utils.output_capturing"
    is_idle = (hook is share_input or getattr(hook, "__module__", "") == recorder for hook in hooks)
    return all(is_idle) and "forward" not in vars(module) and not module.training


def _attention(module: Any, kind: Layer) -> Attention:
    layers = module.q_proj, module.k_proj, module.v_proj
    is_joined = all(
        type(layer) is Part
        and layer.joint is layers[0].joint
        and layer.index == i
        and not is_observed(layer)
        for i, layer in enumerate(layers)
    )
    readers = [_joint(layers[0])] if is_joined else [_single(layer) for layer in layers]
    return Attention(module, _readers(readers, kind), _writer(module.o_proj))


def _mlp(module: Module, kind: Layer, dtype: torch.dtype) -> GatedMlp | Experts | Module:
    if not _can_skip(module):
        return module
    parts: dict[str, Any] = module._modules
    if isinstance(module, Gated) and module.uses_epilogue():
        gate, down = parts["gate_proj"], parts["down_proj"]
        for reader in _readers([_joint(gate)], kind):
            if reader.activations and module.is_one_call():
                return GatedMlp(reader, gate.joint.epilogue, None, _single(down))
            return GatedMlp(reader, gate.joint.epilogue, _writer(down))
    elif kind.experts and _is_own(module, kind.experts, kind, dtype):
        router = parts.get("gate") or parts["router"]
        is_own = _is_own(router, "TopKRouter", kind, dtype) and router.top_k <= norm.MAX_TOP_K
        if is_own and type(experts := parts["experts"]) is MoE and not is_observed(experts):
            return Experts(router, experts)
    return module


def _readers(layers: list[Packed | None], kind: Layer) -> list[Packed]:
    """Returns them all if one x can serve them, and otherwise none."""
    packed = [layer for layer in layers if layer is not None]
    if len(packed) < len(layers) or len({layer.activations for layer in packed}) > 1:
        return []
    if (activations := packed[0].activations) is None:
        return packed
    # Separate static scales may agree now, but a state can be loaded into them under a graph.
    agree = len(packed) == 1 or activations.scaling != "static"
    can_round = kind.norms != "after" and norm.can_round(packed[0].weight.shape[1], activations)
    return packed if agree and can_round else []


def _writer(layer: Module) -> Packed | Module:
    packed = _single(layer)
    return layer if packed is None or packed.activations else packed


def _joint(part: Part) -> Packed | None:
    return _packed(Packed(part.joint.weight, part.joint.bias, part.batch_invariant))


def _single(layer: Module) -> Packed | None:
    if type(layer) is not Linear or is_observed(layer):
        return None
    return _packed(Packed(layer.weight, layer.bias, layer.batch_invariant))


def _packed(layer: Packed) -> Packed | None:
    """Act-order has torch between the kernels."""
    return layer if layer.weight._columns is None else None
