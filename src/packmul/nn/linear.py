"""`Linear`: `torch.nn.Linear` with a quantized weight."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from packmul.formats import ActivationScale, Codebook, GroupSize, ZeroKind
from packmul.nn.base import QuantizedModule, bias_for, copy_of
from packmul.ops.linear import linear
from packmul.weight import Weight, quantize
from packmul.weight.checks import check_dense, check_flag, check_weight


class Linear(QuantizedModule, torch.nn.Linear):
    """This is a linear layer whose weight is a frozen `Weight`. Its input and bias take gradients.

    Args:
        weight: `[N, K]`. The layer shares its memory, as a `Parameter` does.
        bias: `[N]`, on the weight's device.
        batch_invariant: Gives a token the same bits in any batch.
    """

    weight: Weight
    _BIAS_OF: ClassVar = {"weight": "bias"}

    def __init__(
        self, weight: Weight, bias: Tensor | None = None, *, batch_invariant: bool = False
    ) -> None:
        check_weight("weight", weight)
        if weight.dim() != 2:
            raise ValueError(
                f"weight has shape {list(weight.shape)}; it must be [N, K]. MoE takes experts"
            )
        check_flag("batch_invariant", batch_invariant)
        bias = bias_for(weight, "bias", bias)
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
        activations: str | None = None,
        activation_scale: ActivationScale = "token",
        batch_invariant: bool = False,
    ) -> Self:
        """Makes a quantized copy of `layer`. The arguments are those of `quantize`."""
        if not isinstance(layer, torch.nn.Linear):
            raise TypeError(f"layer is a {type(layer).__name__}; it must be a torch.nn.Linear")
        weight = quantize(
            check_dense("layer.weight", layer.weight),
            format,
            group_size=group_size,
            symmetric=symmetric,
            zero_kind=zero_kind,
            scale_dtype=scale_dtype,
            activations=activations,
            activation_scale=activation_scale,
        )
        bias = copy_of(layer.bias)
        return cls(weight, bias, batch_invariant=batch_invariant).train(layer.training)

    def forward(self, input: Tensor) -> Tensor:
        # `self.weight` would go through Module.__getattr__, which costs as much as all our checks.
        own: dict[str, Any] = self._parameters
        return linear(input, own["weight"], own["bias"], batch_invariant=self.batch_invariant)

    def extra_repr(self) -> str:
        invariant = ", batch_invariant=True" if self.batch_invariant else ""
        return f"{super().extra_repr()}, {self._description()}{invariant}"

    def _description(self) -> str:
        return self.weight._describe()

    def _adopt(self, weight: Tensor, batch_invariant: bool) -> None:
        self.out_features, self.in_features = weight.shape
        self.batch_invariant = batch_invariant
        self._set_weight("weight", weight)
