"""Folders in packmul's own format. Their weights reach the layers exactly, as they were saved."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module

from packmul.checkpoints.contents import Contents, Packed, Plain
from packmul.checkpoints.readers.native import METHOD
from packmul.checkpoints.unpacking import Choice, Unpacker
from packmul.integrations.vllm import experts, internals, methods, policy
from packmul.integrations.vllm.config import PackmulConfig, checkpoint_at
from packmul.integrations.vllm.stand_ins import Copy, Matrix, StandIn, copies_into, is_filled
from packmul.ops.interleave import interleave
from packmul.weight import Weight
from packmul.weight.checks import HALF_DTYPES
from packmul.weight.sharding import take
from packmul.weight.state import Stored

_DOWN = (".down_proj", ".down", ".output_linear.weight")
_EXPERTS = re.compile(r"\.experts\.|_moe\.(in|out)put_linear\.")  # the second are Granite's
_ONE_EXPERT = re.compile(r"\.experts\.[0-9]")
# GPT-2's `Conv1D` layers, whose dense weights are `[K, N]`.
_CONV1D = re.compile(r"\.c_(attn|proj|fc)\.weight$")
# `save_pretrained` writes the names of `MoE`. gpt-oss, the one family with these, has their order.
_BIAS = re.compile(r"(?<=\.experts\.)(gate_up|down)_bias$")


class StoredLinearMethod(methods.LinearMethod):
    def pack(self, layer: Any, interleaves: bool) -> Weight:
        return _joined(copies_into(layer.weight, layer.prefix), interleaves, self.device)


class RenamedLinearMethod(StoredLinearMethod):
    """Serves a layer that the checkpoint names otherwise. Only loading shows if it is packed."""

    dense_device = None

    def __init__(self) -> None:
        super().__init__()
        self.dense = internals.UnquantizedLinearMethod()

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.projection.home.cell is None and not is_filled(layer.weight):
            layer.quant_method = self.dense
            self.dense.process_weights_after_loading(layer)
        else:
            super().process_weights_after_loading(layer)


class StoredExpertsMethod(methods.ExpertsMethod):
    """Serves checkpoints that have a matrix for each expert and projection."""

    def pack(self, layer: Any, stage: str, interleaves: bool) -> Weight:
        parameter = getattr(layer, f"{stage}_weight")
        copies = copies_into(parameter, f"{layer.layer_name}.{stage}")
        by_expert = itertools.groupby(copies, lambda copy: copy.start // parameter.shape[1])
        matrices = [_joined([*own], interleaves, self.device) for _, own in by_expert]
        return cast(Weight, torch.stack([*matrices]))


class StackedExpertsMethod(methods.ExpertsMethod):
    """Serves experts stored as two `[E, N, K]` weights, which vLLM's loaders do not expect."""

    def __init__(self, config: Any, source: tuple[str, str | None], names: dict[str, str]) -> None:
        super().__init__(config)
        self.source, self.names = source, names

    def pack(self, layer: Any, stage: str, interleaves: bool) -> Weight:
        contents = _open(*self.source)
        item = contents.items[self.names[stage]]
        weight: Any = _read(contents, cast(Packed, item), layer.params_dtype, self.device)
        if layer.expert_map is not None:
            own = [expert for expert, local in enumerate(layer.expert_map.tolist()) if local >= 0]
            weight = take(weight, 0, [range(expert, expert + 1) for expert in own])
        if self.moe.tp_size > 1:  # the rows of gate and up are interleaved already
            dim = 1 if stage == "w13" else 2
            size = self.experts.shapes[stage][dim - 1]
            weight = take(
                weight, dim, [range(size * self.moe.tp_rank, size * (self.moe.tp_rank + 1))]
            )
        return cast(Weight, weight)


def method_for(config: PackmulConfig, layer: Module, prefix: str) -> Any:
    """None leaves a layer dense. If it is stored quantized after all, it gets those values."""
    if (reason := policy.objection()) is not None:
        raise ValueError(f"packmul cannot serve this model: {reason}")
    if policy.Engine.current().starts_with_dummies:
        raise ValueError(
            "--load-format is dummy, but in packmul's own format only the stored weights say how "
            "each layer is packed; start without that option"
        )
    _intercept_loading()
    if isinstance(layer, internals.LinearBase):
        return _linear_method(config, layer, prefix)
    if not isinstance(layer, internals.RoutedExperts):
        return None
    names = _experts_at(prefix, [*config.packed, *config.plain])
    if not (own := {name: config.packed[name] for name in names if name in config.packed}):
        return None
    if (reason := experts.objection(layer.moe_config)) is not None:
        raise ValueError(f"packmul cannot serve {prefix}, which only it can read: {reason}")
    if any(map(_ONE_EXPERT.search, own)):
        return StoredExpertsMethod(layer.moe_config)
    stages = {"w2" if saved.endswith(_DOWN) else "w13": saved for saved in own.values()}
    if len(stages) != 2 or len(own) != 2:
        raise ValueError(f"the experts {', '.join(own.values())} are not a gate_up and a down")
    assert config.source is not None
    return StackedExpertsMethod(layer.moe_config, config.source, stages)


def _experts_at(prefix: str, names: list[str]) -> list[str]:
    """If vLLM's loader renames them, as for MiniMax-M2, only their block's name is the same."""
    block = re.sub(r"(?<=[0-9]\.)[^0-9]*$", "", prefix)
    found = [name for name in names if name.startswith(f"{prefix}.")]
    found = found or [name for name in names if name.startswith(block) and _EXPERTS.search(name)]
    if not found:
        raise ValueError(f"the checkpoint has nothing under {prefix}, vLLM's name for experts")
    return found


def _linear_method(config: PackmulConfig, layer: Any, prefix: str) -> Any:
    names = [f"{name}.weight" for name in methods.names_of(config, prefix)]
    is_plain = any(name in config.plain for name in names)
    if is_plain or layer.params_dtype not in HALF_DTYPES or methods.must_be_dense(prefix):
        return internals.UnquantizedLinearMethod()
    is_packed = names[0] in config.packed or all(map(config.packed.get, names[1:] or names))
    return StoredLinearMethod() if is_packed else RenamedLinearMethod()


@functools.cache
def _intercept_loading() -> None:
    def read(model_config: Any, model: Module) -> Iterator[tuple[str, Tensor]] | None:
        stored = getattr(model_config.hf_config, "quantization_config", None) or {}
        return _tensors(model_config, model) if stored.get("quant_method") == METHOD else None

    internals.offer_checkpoints(read)


def _tensors(model_config: Any, model: Module) -> Iterator[tuple[str, Tensor]]:
    """Returns the checkpoint as vLLM would read it if it were dense."""
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        if isinstance(method, StackedExpertsMethod) and method.experts.is_stored:
            raise NotImplementedError("experts that packmul saved as one stack cannot be updated")
    _open.cache_clear()  # an update may have replaced the files
    contents = _open(model_config.model, model_config.revision)
    family = model_config.hf_config.model_type
    for name, item in contents.items.items():
        if isinstance(item, Plain):
            yield _BIAS.sub(r"\1_proj_bias", name) if family == "gpt_oss" else name, item.read()
            continue
        assert isinstance(item, Packed)
        shape = cast(Stored, item.open()).header.shape
        if len(shape) == 2:
            read = functools.partial(_read, contents, item, model_config.dtype)
            stand_in = StandIn.of(Matrix(name, shape, read), model_config.dtype)
            yield name, stand_in.t() if family == "gpt2" and _CONV1D.search(name) else stand_in


@functools.lru_cache(maxsize=1)
def _open(model: str, revision: str | None) -> Contents:
    return checkpoint_at(model, revision).open()


def _read(contents: Contents, item: Packed, dtype: torch.dtype, device: torch.device) -> Weight:
    return Unpacker(contents, dtype, device, Choice()).weight(item)


def _joined(copies: list[Copy], interleaves: bool, device: torch.device) -> Weight:
    parts: list[Any] = [copy.read(device) for copy in copies]
    if interleaves and len(parts) == 2 and len(parts[0]) == len(parts[1]):
        return cast(Weight, interleave(*parts))
    whole = parts[0] if len(parts) == 1 else torch.cat(parts)
    half = len(whole) // 2
    return cast(Weight, interleave(whole[:half], whole[half:]) if interleaves else whole)
