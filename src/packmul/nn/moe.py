"""`MoE`: the experts of a mixture-of-experts layer."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import Parameter

from packmul.epilogues import swiglu
from packmul.epilogues.matching import Function
from packmul.formats import ActivationScale, Codebook, GroupSize, ZeroKind
from packmul.nn.base import QuantizedModule, bias_for, copy_of
from packmul.nn.low_rank import Update, add_updates
from packmul.ops.activations import autocast
from packmul.ops.linear import grouped_linear
from packmul.ops.moe import combine_rows, moe, product_dtype, sort_rows
from packmul.weight import Weight, quantize
from packmul.weight.checks import check_dense, check_flag, check_weight


class MoE(QuantizedModule):
    """Runs `moe` on experts whose weights are frozen `Weight`s. The router is the caller's.

    Args:
        gate_up: `[E, 2I, H]`, in which the rows of gate and up alternate; see `interleave`.
        down: `[E, H, I]`. The layer shares the memory of both, as a `Parameter` does.
        gate_up_bias: `[E, 2I]`, in the order of those rows.
        down_bias: `[E, H]`.
        epilogue: Makes the I inputs of `down` from the result of `gate_up`.
        round_products: Rounds each expert's result to x's dtype, before the weighted sum.
        batch_invariant: Gives a token the same bits in any batch.
        top_k: How many experts a token usually has, for `warmup` and `tune`. Calls may differ.
    """

    gate_up: Weight
    down: Weight
    gate_up_bias: Parameter | None
    down_bias: Parameter | None
    round_products: bool = False
    _BIAS_OF: ClassVar = {"gate_up": "gate_up_bias", "down": "down_bias"}

    def __init__(
        self,
        gate_up: Weight,
        down: Weight,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        *,
        epilogue: Function = swiglu,
        round_products: bool = False,
        batch_invariant: bool = False,
        top_k: int | None = None,
    ) -> None:
        check_weight("gate_up", gate_up)
        check_weight("down", down)
        _check_pair(gate_up, down)
        if not callable(epilogue):
            raise TypeError(f"epilogue is {epilogue!r}; it must be a function, such as swiglu")
        check_flag("round_products", round_products)
        check_flag("batch_invariant", batch_invariant)
        if top_k is not None and (type(top_k) is not int or top_k < 1):
            raise ValueError(f"top_k is {top_k!r}; it must be a positive whole number, or None")
        biases = (
            bias_for(gate_up, "gate_up_bias", gate_up_bias),
            bias_for(down, "down_bias", down_bias),
        )
        super().__init__()
        self._adopt((gate_up, down), biases, epilogue, batch_invariant, top_k)
        self.round_products = round_products

    @classmethod
    def from_dense(
        cls,
        gate_up: Tensor,
        down: Tensor,
        format: str | Codebook,
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        group_size: GroupSize = "auto",
        symmetric: bool = True,
        zero_kind: ZeroKind = "integer",
        scale_dtype: torch.dtype | None = None,
        activations: str | None = None,
        activation_scale: ActivationScale = "token",
        epilogue: Function = swiglu,
        round_products: bool = False,
        batch_invariant: bool = False,
        top_k: int | None = None,
    ) -> Self:
        """Makes a layer of quantized copies. The arguments are those of `MoE` and `quantize`."""
        _check_pair(check_dense("gate_up", gate_up), check_dense("down", down))
        pack = partial(
            quantize,
            format=format,
            group_size=group_size,
            symmetric=symmetric,
            zero_kind=zero_kind,
            scale_dtype=scale_dtype,
            activations=activations,
            activation_scale=activation_scale,
        )
        biases = [
            None if bias is None else copy_of(check_dense(name, bias))
            for name, bias in {"gate_up_bias": gate_up_bias, "down_bias": down_bias}.items()
        ]
        return cls(
            pack(gate_up),
            pack(down),
            *biases,
            epilogue=epilogue,
            round_products=round_products,
            batch_invariant=batch_invariant,
            top_k=top_k,
        )

    def forward(
        self,
        x: Tensor,
        expert_ids: Tensor,
        expert_weights: Tensor,
        *,
        updates: Sequence[Update] = (),
    ) -> Tensor:
        """`x` is `[..., H]`, as is the result. The ids and their weights are `[..., top_k]`.

        An adapter around the layer passes its `updates`.
        """
        return self._mix(x, expert_ids, expert_weights, None, updates)

    def _mix(
        self,
        x: Tensor,
        expert_ids: Tensor,
        expert_weights: Tensor,
        out_dtype: torch.dtype | None,
        updates: Sequence[Update] = (),
    ) -> Tensor:
        if updates:
            x = autocast(x)
            return self._mix_updated(x, expert_ids, expert_weights, updates).to(
                out_dtype or x.dtype
            )
        own: dict[str, Any] = self._parameters  # faster than Module.__getattr__
        return moe(
            x,
            own["gate_up"],
            own["down"],
            expert_ids,
            expert_weights,
            epilogue=self.epilogue,
            gate_up_bias=own["gate_up_bias"],
            down_bias=own["down_bias"],
            out_dtype=out_dtype,
            round_products=self.round_products,
            batch_invariant=self.batch_invariant,
        )

    def _mix_updated(
        self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor, updates: Sequence[Update]
    ) -> Tensor:
        """Does what `moe` does, in steps, as an update of `gate_up` comes before the epilogue."""
        count = self.down.shape[0]
        ids, weights = (t.reshape(-1, t.shape[-1]) for t in (expert_ids, expert_weights))
        rows, offsets, places = sort_rows(x.reshape(-1, x.shape[-1]), ids, count)
        multiply = partial(grouped_linear, batch_invariant=self.batch_invariant)

        def updated(rows: Tensor, name: str) -> Tensor:
            w, bias = getattr(self, name), getattr(self, self._BIAS_OF[name])
            sums = multiply(rows, w, offsets, bias, out_dtype=torch.float32)
            return add_updates(sums, rows, offsets, [u for u in updates if u.name == name])

        if any(update.name == "gate_up" for update in updates):
            hidden = self.epilogue(updated(rows, "gate_up")).to(x.dtype)
        else:
            hidden = multiply(
                rows, self.gate_up, offsets, self.gate_up_bias, epilogue=self.epilogue
            )
        products = updated(hidden, "down").to(product_dtype(x.dtype, self.round_products))
        results = products.index_select(0, places.flatten()).unflatten(0, places.shape)
        return combine_rows(results, ids, weights, count).view(x.shape)

    def extra_repr(self) -> str:
        experts, hidden, intermediate = self.down.shape
        function = getattr(self.epilogue, "func", self.epilogue)
        kinds = dict.fromkeys(weight._describe() for weight in self._weights().values())
        parts = [
            f"experts={experts}, hidden={hidden}, intermediate={intermediate}",
            f"bias={self.gate_up_bias is not None or self.down_bias is not None}",
            f"epilogue={getattr(function, '__name__', type(function).__name__)}",
            "; down: ".join(kinds),
        ]
        flags = [name for name in ("round_products", "batch_invariant") if getattr(self, name)]
        return ", ".join([*parts, *(f"{name}=True" for name in flags)])

    def _adopt(
        self,
        weights: tuple[Tensor, Tensor],
        biases: tuple[Parameter | None, Parameter | None],
        epilogue: Function,
        batch_invariant: bool,
        top_k: int | None,
    ) -> None:
        self.epilogue, self.batch_invariant, self.top_k = epilogue, batch_invariant, top_k
        for names, weight, bias in zip(self._BIAS_OF.items(), weights, biases, strict=True):
            self._set_weight(names[0], weight)
            self.register_parameter(names[1], bias)


def _check_pair(gate_up: Tensor, down: Tensor) -> None:
    if down.dim() != 3:
        raise ValueError(f"down has shape {list(down.shape)}; it must be [E, H, I]")
    experts, hidden, intermediate = down.shape
    gated = [experts, 2 * intermediate, hidden]
    if list(gate_up.shape) not in (gated, [experts, intermediate, hidden]):
        raise ValueError(
            f"gate_up has shape {list(gate_up.shape)}; "
            f"as down is {list(down.shape)}, it must be {gated}"
        )
    if gate_up.device != down.device:
        raise ValueError(f"down is on {down.device}; it must be with gate_up, on {gate_up.device}")
