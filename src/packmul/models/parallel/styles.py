"""The ways to shard a module: what a rank keeps of its tensors, and how it then joins the others.

A style looks only at shapes. It gives the same answer for a skeleton on the meta device as for the
quantized or fused module that the skeleton becomes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from packmul.models.conversion.experts import DOWN, Experts
from packmul.nn import Linear, MoE, parallel
from packmul.nn.joint import Part
from packmul.nn.ranks import Ranks
from packmul.weight import Weight
from packmul.weight.sharding import divide, take

_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_MLPS = (("gate_proj", "up_proj", DOWN), ("gate_up_proj", DOWN), ("up_proj", DOWN))
_GROUP_SIZES = (256, 128, 64, 32, 16)
_TOLERATED_EXCESS = 1 / 16  # of the largest shard over an even one

Cut = Callable[[Tensor], Tensor]


class Share(NamedTuple):
    cuts: dict[str, Cut]  # by the tensor's name in the module
    install: Callable[[Any], None]  # takes the module, once it holds what the cuts gave
    summed_channels: int = 0  # the outputs of its row-parallel layer


def column(layer: Module, ranks: Ranks, multiple: int | None) -> Share:
    rows = divide(_shape(layer)[0], ranks.count, multiple or 1, "outputs")[ranks.rank]

    def install(layer: Module) -> None:
        _resize(layer)
        parallel.mark_inputs(layer, ranks)

    return Share({"weight": _keep(0, rows), "bias": _keep(0, rows)}, install)


def gather(layer: Module, ranks: Ranks, multiple: int | None) -> Share:
    size = _shape(layer)[0]
    multiple = multiple or _group_boundary(size, ranks.count)
    share = column(layer, ranks, multiple)

    def install(layer: Module) -> None:
        share.install(layer)
        parallel.gather_output(layer, ranks, [*map(len, divide(size, ranks.count, multiple))])

    return Share(share.cuts, install)


def row(layer: Module, ranks: Ranks, multiple: int | None) -> Share:
    columns = divide(_shape(layer)[1], ranks.count, multiple or 1, "inputs")[ranks.rank]

    def install(layer: Module) -> None:
        _resize(layer)
        parallel.make_row_shard(layer, ranks)

    return Share({"weight": _keep(1, columns)}, install, _shape(layer)[0])


def mlp(block: Module, ranks: Ranks, multiple: int | None) -> Share:
    if (names := mlp_layers(block)) is None:
        raise ValueError(
            "it must consist of the linear layers down_proj and up_proj, with or without "
            "gate_proj, or of down_proj and gate_up_proj"
        )
    size = _shape(block.get_submodule(DOWN))[1]
    own = _intermediate_span(size, ranks, multiple)
    rows = {name: _halves(own, size) if name == "gate_up_proj" else [own] for name in names[:-1]}
    return _block(block, ranks, rows, DOWN, own)


def attention(block: Any, ranks: Ranks, multiple: int | None) -> Share:
    if multiple is not None:
        raise ValueError("attention is cut by whole heads, so it takes no multiple")
    if not is_attention(block):
        raise ValueError(
            f"like Llama's, it must have head_dim, num_key_value_groups and the linear layers "
            f"{', '.join(_ATTENTION)}, and besides only sinks and norms that all heads share"
        )
    size, groups = block.head_dim, block.num_key_value_groups
    kv_heads = _shape(block.k_proj)[0] // size
    queries, keys = _divide_heads(kv_heads, groups, ranks.count)[ranks.rank]
    q, kv = _scaled(queries, size), _scaled(keys, size)
    share = _block(block, ranks, {"q_proj": [q], "k_proj": [kv], "v_proj": [kv]}, "o_proj", q)
    # Of what several ranks hold, each sees only a part of the gradient, so they would drift apart.
    # q goes with k and v, since only layers that are alike in this are fused.
    trainable = ["sinks", *(_ATTENTION if kv_heads >= ranks.count else ["o_proj"])]

    def install(block: Module) -> None:
        share.install(block)
        vars(block).update(num_key_value_groups=len(queries) // len(keys))
        for name, parameter in block.named_parameters():
            if name.partition(".")[0] not in trainable:
                parameter.requires_grad_(False)

    return share._replace(cuts=share.cuts | {"sinks": _keep(0, queries)}, install=install)


def expert(module: Module, ranks: Ranks, multiple: int | None) -> Share:
    count, _ = experts_shape(module)
    own = divide(count, ranks.count, multiple or 1, "experts")[ranks.rank]
    cuts = {name: _keep(0, own) for name, _ in module.named_parameters()}
    return Share(cuts, lambda module: parallel.make_experts_shard(module, ranks, own))


def intermediate(module: Module, ranks: Ranks, multiple: int | None) -> Share:
    count, size = experts_shape(module)
    own = _intermediate_span(size, ranks, multiple)
    found = Experts.of(module)
    first, down = found.arrangement.names if found else MoE._BIAS_OF
    is_transposed = bool(found and found.arrangement.is_transposed)
    is_concatenated = bool(found and found.arrangement.parts(first) == 2)

    def rows(tensor: Tensor) -> Tensor:
        """A weight is laid out as in a `MoE`, and anything dense as in the module."""
        is_dense = not isinstance(tensor, Weight)
        dim = -1 if is_dense and is_transposed else 1
        if is_dense and is_concatenated:
            return take(tensor, dim, _halves(own, size))
        return take(tensor, dim, [_scaled(own, tensor.shape[dim] // size)])

    def columns(tensor: Tensor) -> Tensor:
        return take(tensor, 1 if is_transposed and not isinstance(tensor, Weight) else 2, [own])

    def install(module: Module) -> None:
        parallel.make_experts_shard(module, ranks, range(count))
        # The zeros must stay zeros, and ranks must agree on what needs a gradient.
        for name, parameter in module.named_parameters():
            if name in ("down_bias", f"{DOWN}_bias"):
                parameter.requires_grad_(False)

    once = torch.zeros_like if ranks.rank else torch.clone
    return Share({first: rows, f"{first}_bias": rows, down: columns, f"{down}_bias": once}, install)


STYLES = {
    style.__name__: style for style in (column, row, gather, mlp, attention, expert, intermediate)
}


def is_linear(module: object) -> bool:
    """A subclass may compute anything, and pruning or weight_norm recomputes the parameters."""
    if not isinstance(module, Module) or type(module) not in (torch.nn.Linear, Linear):
        return type(module) is Part
    return module._parameters.keys() == {"weight", "bias"}


def mlp_layers(block: Module) -> Sequence[str] | None:
    """Names an MLP's linear layers, with `down_proj` last."""
    return next((names for names in _MLPS if _besides(block, names) == {}), None)


def is_attention(block: Any) -> bool:
    size, groups = (getattr(block, name, None) for name in ("head_dim", "num_key_value_groups"))
    others = _besides(block, _ATTENTION)
    if others is None or type(size) is not int or type(groups) is not int:
        return False
    q, k, v, o = (_shape(block.get_submodule(name)) for name in _ATTENTION)
    if k[0] % size or not q[0] == o[1] == groups * k[0] == groups * v[0]:
        return False
    return all(
        tensor.shape == (q[0] // size,)
        if name == "sinks"
        else "norm" in name and tensor.shape == (size,)
        for name, tensor in others.items()
    )


def is_experts(module: Module) -> bool:
    found = Experts.of(module)
    return (found.kind if found else type(module)) is MoE


def experts_shape(module: Module) -> tuple[int, int]:
    """Returns the number of experts, and their intermediate size."""
    if type(module) is MoE:
        shape = module.down.shape
    elif (found := Experts.of(module)) and found.kind is MoE:
        shape = found.arrangement.shape(found.weights[DOWN].shape)
    else:
        raise ValueError("it must be a packmul MoE, or transformers' experts that can become one")
    return shape[0], shape[2]


def _shape(layer: Any) -> tuple[int, int]:
    if not is_linear(layer):
        raise ValueError("it must be a plain torch.nn.Linear or a packmul Linear")
    return layer.out_features, layer.in_features


def _besides(block: Module, layers: Sequence[str]) -> dict[str, Tensor] | None:
    """Returns the parameters outside these linear layers, if the block has them all."""
    if not all(is_linear(block._modules.get(name)) for name in layers):
        return None
    return {name: p for name, p in block.named_parameters() if name.partition(".")[0] not in layers}


def _block(
    block: Module, ranks: Ranks, rows: dict[str, list[range]], last: str, columns: range
) -> Share:
    """Shards column-parallel layers that feed a row-parallel one.

    Their common input is marked at the block. So its gradient takes one all-reduce, and the layers
    stay plain ones, which can be fused.
    """
    cuts = {f"{name}.{own}": _keep(0, *rows[name]) for name in rows for own in ("weight", "bias")}

    def install(block: Module) -> None:
        for name in (*rows, last):
            _resize(block.get_submodule(name))
        parallel.make_row_shard(block.get_submodule(last), ranks)
        parallel.mark_inputs(block, ranks)

    return Share(
        cuts | {f"{last}.weight": _keep(1, columns)}, install, _shape(block.get_submodule(last))[0]
    )


def _divide_heads(kv_heads: int, groups: int, count: int) -> list[tuple[range, range]]:
    """Returns each rank's query and key-value heads. `groups` queries share a key-value head."""
    divide(kv_heads * groups, count, what="heads")
    if kv_heads >= count:
        return [(_scaled(keys, groups), keys) for keys in divide(kv_heads, count)]
    return [
        (_shifted(queries, head * groups), range(head, head + 1))
        for head, holders in enumerate(divide(count, kv_heads))
        for queries in divide(groups, len(holders))
    ]


def _intermediate_span(size: int, ranks: Ranks, multiple: int | None) -> range:
    multiple = multiple or _group_boundary(size, ranks.count)
    return divide(size, ranks.count, multiple, "intermediate channels")[ranks.rank]


def _group_boundary(size: int, count: int) -> int:
    """A cut inside a group costs more scales, and one off a multiple of 16 gathers x."""
    possible = [unit for unit in _GROUP_SIZES if size >= unit * count]
    limit = size / count * (1 + _TOLERATED_EXCESS)
    even = (unit for unit in possible if len(divide(size, count, unit)[0]) <= limit)
    return next(even, min(possible, default=1))


def _resize(layer: Any) -> None:
    layer.out_features, layer.in_features = layer.weight.shape
    parallel.mark_sharded(layer)


def _keep(dim: int, *spans: range) -> Cut:
    return lambda tensor: take(tensor, dim, spans)


def _halves(span: range, size: int) -> list[range]:
    """Returns the same channels of a gate, and of the up projection that follows it."""
    return [span, _shifted(span, size)]


def _scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


def _shifted(span: range, offset: int) -> range:
    return range(span.start + offset, span.stop + offset)
