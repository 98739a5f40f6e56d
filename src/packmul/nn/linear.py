"""`Linear`: `torch.nn.Linear` with a quantized weight."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Parameter

from packmul.formats import Codebook, GroupSize, ZeroKind
from packmul.ops.linear import linear
from packmul.weight import Weight, quantize
from packmul.weight.checks import check_flag, check_operand, check_weight
from packmul.weight.copies import check_same_kind, overwrite
from packmul.weight.state import PARTS, Stored, part_names, to_state


class Linear(torch.nn.Linear):
    """A linear layer whose weight is a frozen `Weight`. Its input and bias take gradients.

    Args:
        weight: `[N, K]`. The layer shares its memory, as a `Parameter` does.
        bias: `[N]`, on the weight's device.
        batch_invariant: Gives a token the same bits in any batch.
    """

    weight: Weight

    def __init__(
        self, weight: Weight, bias: Tensor | None = None, *, batch_invariant: bool = False
    ) -> None:
        check_weight("weight", weight)
        check_flag("batch_invariant", batch_invariant)
        if bias is not None:
            check_operand("bias", bias, [len(weight)], weight.device)
            if not isinstance(bias, Parameter):
                bias = Parameter(bias, bias.requires_grad)
        torch.nn.Module.__init__(self)  # not Linear's, which would allocate a dense weight
        self._adopt(weight, batch_invariant)
        self.register_parameter("bias", bias)

    @classmethod
    def from_dense(
        cls,
        layer: torch.nn.Linear,
        format: str | Codebook,
        *,
        group_size: GroupSize = "auto",
        symmetric: bool = True,
        zero_kind: ZeroKind = "integer",
        scale_dtype: torch.dtype | None = None,
        batch_invariant: bool = False,
    ) -> Self:
        """A quantized copy of `layer`. The arguments are those of `quantize`."""
        if not isinstance(layer, torch.nn.Linear):
            raise TypeError(f"layer is a {type(layer).__name__}; it must be a torch.nn.Linear")
        weight = quantize(
            layer.weight,
            format,
            group_size=group_size,
            symmetric=symmetric,
            zero_kind=zero_kind,
            scale_dtype=scale_dtype,
        )
        bias = None
        if layer.bias is not None:
            bias = Parameter(layer.bias.detach().clone(), layer.bias.requires_grad)
        return cls(weight, bias, batch_invariant=batch_invariant).train(layer.training)

    def forward(self, input: Tensor) -> Tensor:
        # `self.weight` would go through Module.__getattr__, which costs as much as all our checks.
        own: dict[str, Any] = self._parameters
        return linear(input, own["weight"], own["bias"], batch_invariant=self.batch_invariant)

    def reset_parameters(self) -> None:
        raise NotImplementedError("a quantized layer cannot be initialised; load or copy_ a weight")

    def extra_repr(self) -> str:
        invariant = ", batch_invariant=True" if self.batch_invariant else ""
        return f"{super().extra_repr()}, {self.weight._describe()}{invariant}"

    def _adopt(self, weight: Tensor, batch_invariant: bool) -> None:
        self.out_features, self.in_features = weight.shape
        self.batch_invariant = batch_invariant
        frozen = weight if isinstance(weight, Parameter) else Parameter(weight, False)
        self.register_parameter("weight", frozen)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Module would use `swap_tensors` on a subclass, and that fails once a compiled function
        # or a backward graph refers to it.
        weight = self.weight
        with torch.no_grad():
            moved = fn(weight)
        self._parameters["weight"] = None
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._parameters["weight"] = weight  # type: ignore[assignment]
        if moved.is_meta != weight.is_meta or moved.is_inference() != weight.is_inference():
            self._adopt(moved, self.batch_invariant)
        elif moved is not weight:
            weight.data = moved
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for part, tensor in to_state(self.weight).items():
            destination[f"{prefix}weight_{part}"] = tensor
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[f"{prefix}weight"]

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        # Hooks may rename keys, so they run before the weight is looked for, and not again.
        arguments = prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        hooks = self._load_state_dict_pre_hooks
        for hook in hooks.values():
            hook(state_dict, *arguments)
        name, assign = f"{prefix}weight", local_metadata.get("assign_to_params_buffers", False)
        keys = [f"{name}_{part}" for part in PARTS]
        try:
            stored = self._check_state(state_dict, prefix, assign)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"cannot load {name}: {error}")
            return

        # Module loads the rest. To it the weight looks like a missing key.
        rest = {key: value for key, value in state_dict.items() if key not in keys}
        errors, self._load_state_dict_pre_hooks = len(error_msgs), {}
        try:
            super()._load_from_state_dict(rest, *arguments)
        finally:
            self._load_state_dict_pre_hooks = hooks
        if name in missing_keys:
            missing_keys.remove(name)
        if stored is None:
            missing_keys += [f"{name}_{part}" for part in part_names(self.weight)]
        elif len(error_msgs) > errors:
            return
        elif assign:
            weight = stored.to_weight(self.weight.dtype, stored.packed.codes.device)
            self._adopt(weight, self.batch_invariant)
        else:
            overwrite(self.weight, stored.blocks(self.weight.device), stored.order)

    def _check_state(self, state: dict[str, Any], prefix: str, assign: bool) -> Stored | None:
        """Returns None if the state has no weight for this layer."""
        name, weight = f"{prefix}weight", self.weight
        if name in state:
            raise ValueError("the state has a dense layer's key; load it before quantizing")
        if not any(f"{name}_{part}" in state for part in PARTS):
            return None
        stored = Stored.parse(state, f"{name}_")
        # Assignment replaces the weight, so only the layer's shape binds it.
        if not assign or (stored.n, stored.k) != weight.shape:
            check_same_kind(weight, stored.header)
        if self.bias is None and f"{prefix}bias" in state:
            raise ValueError("the state has a bias, and the layer has none")
        if stored.packed.codes.is_meta and not (assign or weight.is_meta):
            raise ValueError("the state is on the meta device, so it has no data")
        return stored
