"""A merged linear (`Joint`) holds the rows of several layers, so one matmul serves them all.

Each layer becomes a slice of it (`Part`), and stays a module under its own name, with its hooks,
its adapters and its entries in a state dict. The first slice to be called multiplies for all, and
leaves the product on its input for the others.

Pickles of models name both classes and their attributes, so those cannot be moved or renamed.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn, Self, cast

import torch
from torch import Tensor
from torch.nn import Parameter

from packmul._torch import disabled_torch_function, uncompiled
from packmul.epilogues.matching import Function
from packmul.layouts.tiles import TiledLayout
from packmul.nn.base import QuantizedModule, change_class, check_gathered, copy_of, unfold_weights
from packmul.nn.linear import Linear
from packmul.nn.optimizers import note_replaced
from packmul.ops.interleave import interleave
from packmul.ops.linear import linear
from packmul.weight import Weight
from packmul.weight.order import same_order
from packmul.weight.overwriting import REMEDY, graphs_exist
from packmul.weight.slicing import disown, window


class Joint(QuantizedModule):
    """Holds the rows of several layers: in turn, or with an `epilogue`, alternating."""

    weight: Weight
    bias: Parameter | None
    _BIAS_OF: ClassVar = {"weight": "bias"}

    def __init__(self, layers: Sequence[Linear], epilogue: Function | None) -> None:
        super().__init__()
        self.epilogue, self.sizes = epilogue, [layer.out_features for layer in layers]
        self._strays: dict[int, Linear] = {}
        self._set_weight("weight", self._join([layer.weight for layer in layers]))
        bias = None
        if (first := layers[0].bias) is not None:
            bias = Parameter(self._join([x.bias.detach() for x in layers]), first.requires_grad)
        self.register_parameter("bias", bias)

    def rows(self, index: int) -> slice:
        if self.epilogue is not None:
            return slice(index, None, 2)
        start = sum(self.sizes[:index])
        return slice(start, start + self.sizes[index])

    def split(self, y: Tensor) -> Sequence[Tensor]:
        """Cuts a product into each layer's channels, whose gradients one pass joins again."""
        if self.epilogue is not None:
            return y.view(*y.shape[:-1], self.sizes[0], 2).unbind(-1)
        return torch.split(y, self.sizes, -1)

    def suits(self, state: dict[str, Any], prefix: str) -> bool:
        """Tells whether a layer's state agrees in what all rows share."""
        shared = {"columns": self.weight._columns, "x_scale": self.weight._x_scale}
        pairs = [(own, state.get(f"{prefix}weight_{name}")) for name, own in shared.items()]
        return all(
            own is None
            or own.is_meta
            or not isinstance(new, Tensor)
            or new.is_meta
            or new.tolist() == own.tolist()
            for own, new in pairs
        )

    def take_back(self, index: int, layer: Linear) -> None:
        """Notes a slice that left to load a state. Once all have left and agree, they return."""
        self._strays[index] = layer
        if layers := self.refill(self._strays):
            self._strays = {}
            _enter(self, layers)

    def refill(self, by_index: dict[int, Linear]) -> list[Linear]:
        """Takes the layers' values in place and returns the layers, if they are all and alike."""
        layers = [by_index[i] for i in sorted(by_index)]
        if len(layers) < len(self.sizes) or not can_join(layers, self.epilogue is not None):
            return []
        new = Joint(layers, self.epilogue)
        with torch.no_grad():
            for own, values in zip(self.parameters(), new.parameters(), strict=True):
                own.copy_(values)
        return layers

    def extra_repr(self) -> str:
        return f"rows={self.sizes}"

    def _join(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts) if self.epilogue is None else interleave(*parts)

    # Each `Part` saves and loads its own rows, unless FSDP has sharded them as bytes.

    def _save_to_state_dict(self, *arguments: Any) -> None:
        if self.under_fsdp:
            super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        if self.under_fsdp:
            super()._load_from_state_dict(*arguments)


class _BiasView(Tensor):
    """Refuses the changes that would reach only this view, and so be lost."""

    __torch_function__ = disabled_torch_function

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" or (name == "requires_grad" and value != self.requires_grad):
            _refuse_for_bias(f"its {name} cannot be set")
        super().__setattr__(name, value)

    def requires_grad_(self, mode: bool = True) -> Tensor:
        self.requires_grad = mode
        return self

    def register_hook(self, hook: Any) -> NoReturn:
        _refuse_for_bias("it takes no hook")


def _refuse_for_bias(consequence: str) -> NoReturn:
    raise NotImplementedError(
        f"a fused layer's bias is part of a longer one, so {consequence}; "
        "load or quantize the model with fuse=False"
    )


class Part(Linear):
    """This is a slice of a merged linear. Assigning to its weight or bias takes it out."""

    joint: Joint
    index: int
    _BIAS_OF: ClassVar = {}

    @property
    @uncompiled
    def weight(self) -> Weight:  # type: ignore[override]
        """Returns a copy of the slice's rows. Writing to the copy writes to them too."""
        whole = self.joint.weight  # or a shard of FSDP's, which has no rows
        return window(whole, self.joint.rows(self.index)) if isinstance(whole, Weight) else whole

    @property
    def bias(self) -> Tensor | None:  # type: ignore[override]
        bias = self.joint.bias
        if bias is None or not isinstance(self.joint.weight, Weight):
            return bias
        return bias[self.joint.rows(self.index)].as_subclass(_BiasView)

    def forward(self, input: Tensor) -> Tensor:
        joint, rows = self.joint, self.joint.rows(self.index)
        takers: list[Part] = getattr(input, "_packmul_takers", [])
        if not any(taker is self for taker in takers):
            return self.multiply(input)[..., rows].contiguous()
        shared: list[Any] = input._packmul_product  # type: ignore[attr-defined]
        if not shared or shared[0] is not joint:
            whole = self.multiply(input)
            # The gradient of each slice would be as large as the whole.
            shared[:] = joint, whole, joint.split(whole) if whole.requires_grad else None
        y: Tensor = shared[1][..., rows] if shared[2] is None else shared[2][self.index]
        # The block's own hooks may keep the input, and use it after it or the weights have changed.
        takers[:] = [taker for taker in takers if taker is not self]
        if not takers:
            shared.clear()
        return y.clone() if y.requires_grad else y  # autograd counts a write against all the rows

    def multiply(self, x: Tensor, epilogue: Function | None = None) -> Tensor:
        """Multiplies by all rows of the merged linear."""
        own: dict[str, Any] = self.joint._parameters
        invariant = self.batch_invariant
        y: Tensor = linear(
            x, own["weight"], own["bias"], epilogue=epilogue, batch_invariant=invariant
        )
        return y

    def leave(self) -> None:
        """Becomes a plain `Linear`, with a copy of its rows."""
        check_gathered(self, "unfused")
        weight, bias = disown(self.weight), self.bias
        note_replaced(self.joint.weight, self, "weight")
        if bias is not None:
            note_replaced(shared := cast(Tensor, self.joint.bias), self, "bias")
            bias = Parameter(bias.detach().clone(), shared.requires_grad)
        del self.joint, self.index
        change_class(self, Linear)
        self._set_weight("weight", weight)
        self.register_parameter("bias", bias)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        bias = self.joint.bias
        if bias is not None and bias.requires_grad != requires_grad:
            if _may_be_captured(self.joint):
                raise RuntimeError(f"a fused layer has to move for its bias to differ; {REMEDY}")
            self.leave()  # or the other layers' biases would change too
        torch.nn.Module.requires_grad_(self, requires_grad)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias"):
            self.leave()
        torch.nn.Module.__setattr__(self, name, value)

    def _description(self) -> str:
        return self.joint.weight._describe()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self.joint.under_fsdp:
            return
        bias = None if self.bias is None else self.bias.detach().clone()
        Linear(self.weight, bias)._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *reports: Any
    ) -> None:
        joint, index, errors = self.joint, self.index, reports[-1]
        if joint.under_fsdp:
            return
        unfold_weights(state, [f"{prefix}weight"])
        is_named = any(key.startswith(prefix) for key in state)
        assigns = is_named and metadata.get("assign_to_params_buffers")
        if not assigns and joint.suits(state, prefix):
            bias = None if self.bias is None else self.bias.detach()
            self._stand_in(self.weight, bias)._load_from_state_dict(
                state, prefix, metadata, *reports
            )
        elif not assigns and _may_be_captured(joint):
            copy, count = self._stand_in(disown(self.weight), copy_of(self.bias)), len(errors)
            copy._load_from_state_dict(state, prefix, metadata, *reports)
            if len(errors) == count:
                _postpone(joint, index, copy, prefix, errors)
        else:
            self.leave()
            self._load_from_state_dict(state, prefix, metadata, *reports)  # now `Linear`'s
            if not assigns:
                joint.take_back(index, self)

    def _stand_in(self, weight: Weight, bias: Tensor | None) -> Linear:
        layer = Linear(weight, bias)
        layer._load_state_dict_pre_hooks = self._load_state_dict_pre_hooks
        return layer


def can_join(layers: Sequence[object], alternate: bool = False) -> bool:
    """Tells whether these are plain layers, whose rows a `Joint` would give back unchanged."""
    plain = [layer for layer in layers if type(layer) is Linear]
    if len(plain) != len(layers):
        return False
    kinds = {_kind(layer, alternate) for layer in plain}
    first = plain[0].weight
    return len(kinds) == 1 and all(same_order(x.weight._order, first._order) for x in plain)


def join(layers: Sequence[Linear], epilogue: Function | None = None) -> None:
    _enter(Joint(layers, epilogue), layers)


def _enter(joint: Joint, layers: Sequence[Linear]) -> None:
    for index, layer in enumerate(layers):
        if (bias := layer.bias) is not None:
            note_replaced(bias, joint, "bias")
        layer._parameters.clear()
        layer.joint, layer.index = joint, index  # type: ignore[assignment]
        change_class(layer, Part)


def sharing(x: Tensor, takers: list[Part]) -> Tensor:
    """Returns an alias of x, on which the first slice leaves its product for the others.

    Nothing may write to x until each of them has been called.
    """
    alias: Any = x.view_as(x)
    alias._packmul_product, alias._packmul_takers = [], takers
    return cast(Tensor, alias)


def _kind(layer: Linear, with_rows: bool) -> tuple[object, ...]:
    w, bias = layer.weight, layer.bias
    x_scale = None if w._x_scale is None or w.is_meta else w._x_scale.item()
    numbers = w._layout.scheme, x_scale, w.dtype, w.device, w.shape[0 if with_rows else 1 :]
    return *numbers, layer.batch_invariant, bias is not None and (bias.dtype, bias.requires_grad)


def _may_be_captured(joint: Joint) -> bool:
    return type(joint.weight._layout) is TiledLayout and graphs_exist()


class _Waiting(str):
    """This is an error of `load_state_dict`, withdrawn once all of the slices have their values."""

    joint: Joint
    layers: dict[int, Linear]


def _postpone(joint: Joint, index: int, values: Linear, prefix: str, errors: list[str]) -> None:
    """Loads a layer whose act-order or static scale changes, while a graph may use its `Joint`.

    A graph would not see the layer leave, and a layer sees only its own part of a state. So the new
    values wait until there are some for all rows, and the load fails if there never are.
    """
    earlier = (each for each in errors if isinstance(each, _Waiting) and each.joint is joint)
    if (error := next(earlier, None)) is None:
        error = _Waiting(
            f"cannot load {prefix}weight: its act-order or static activation scale differs from "
            f"that of the layers that it is fused with, so it has to move; {REMEDY}"
        )
        error.joint, error.layers = joint, {}
        errors.append(error)
    error.layers[index] = values
    if joint.refill(error.layers):
        errors[:] = [each for each in errors if each is not error]
