"""One weight of a model while it is calibrated: it is read when needed, and then quantized."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.functional import linear

from packmul.formats import Activations, get_activations
from packmul.formats.activations import SMALLEST_SCALE, quantize_rows, widen_rows
from packmul.formats.block_scaled import quantize_blocks, widen_blocks
from packmul.formats.moments import Moments, Tokens
from packmul.models.calibration.copying import to_working, working_dtype
from packmul.models.conversion.recipe import Recipe
from packmul.ops.interleave import interleave
from packmul.weight import Weight
from packmul.weight.create import Measured

# Other text may give larger inputs than the sample did, and a float's code loses nothing by room.
_HEADROOM = 1.5


class Stored(Protocol):
    """A dense parameter that is still in its file."""

    def read(self) -> Tensor: ...

    def expert(self, index: int) -> Tensor: ...


class Rounding(NamedTuple):
    """What a weight rounds its inputs to."""

    kind: Activations | None
    static_scale: float | None

    def apply(self, x: Tensor) -> Tensor:
        if self.kind is None or not x.numel():
            return x
        scale = None
        if self.static_scale is not None:
            scale = x.new_full((1,), self.static_scale, dtype=torch.float32)
        rows, kind = x.reshape(-1, k := x.shape[-1]), self.kind
        if kind.block:
            rows = widen_blocks(quantize_blocks(rows, kind, scale), kind, k, torch.float32)
        else:
            rows = widen_rows(*quantize_rows(rows, kind, scale), torch.float32)
        return rows.to(x.dtype).view(x.shape)

    def moments(self, tokens: Sequence[Tokens]) -> Moments | None:
        return Moments.of([part._replace(x=self.apply(part.x)) for part in tokens])


@dataclass(eq=False)
class Pending:
    """A matrix, or a stack of `experts`. An `index` picks an expert, and is 0 for a matrix."""

    name: str
    recipe: Recipe
    source: Tensor | Stored
    cut: Callable[[Tensor], tuple[Tensor, ...]]  # into `[N, K]`: the whole, or gate and up
    experts: int | None
    device: torch.device  # where the work is done
    is_static: bool  # whether the scale of its inputs is to be measured
    place: Callable[[str, Tensor], Tensor]  # moves the finished weight to where it will stay
    partners: Sequence["Pending"] = ()  # those that share NVFP4's divisor, itself included
    weight: Tensor | None = None

    def read(self) -> Tensor:
        """Returns the whole parameter, as the dense model has it."""
        return self.source.detach() if isinstance(self.source, Tensor) else self.source.read()

    def parts(self, index: int) -> tuple[Tensor, ...]:
        if self.experts is None:
            values = self.read()
        elif isinstance(self.source, Tensor):
            values = self.source.detach()[index]
        else:
            values = self.source.expert(index)
        return self.cut(values.to(self.device))

    def dense(self, index: int) -> Tensor:
        parts = self.parts(index)
        return to_working(interleave(*parts) if parts[1:] else parts[0], self.device)

    def product(self, index: int, is_quantized: bool) -> Callable[..., Tensor]:
        """Returns a function of x and a bias, which multiplies as one of the two models does."""
        rounding = self.rounding if is_quantized else Rounding(None, None)
        if is_quantized:
            assert self.weight is not None
            weight = self.weight if self.experts is None else self.weight[index]
            assert isinstance(weight, Weight)
            matrix = weight.dequantize(working_dtype(weight.dtype, self.device)).to(self.device)
        else:
            matrix = self.dense(index)
        return lambda x, bias=None: linear(rounding.apply(x.to(matrix.dtype)), matrix, bias)

    @property
    def rounding(self) -> Rounding:
        kind, scale = get_activations(self.recipe.activations, self.recipe.activation_scale)
        return Rounding(kind, None if scale is None else scale.item())

    def observe(self, tokens: Iterable[Tokens]) -> None:
        """Checks all its inputs, and takes a static scale from them if that is wanted."""
        inputs = (x for part in tokens for x in (part.x, part.dense_x) if x is not None)
        ends = [end.float() for x in inputs if x.numel() for end in x.aminmax()]
        largest = torch.stack(ends).abs().max().item() if ends else 0.0
        if not math.isfinite(largest):
            raise ValueError(
                f"cannot calibrate {self.name}: its inputs hold {largest}; the data, or a layer "
                "before it, is not finite or overflows the model's dtype"
            )
        if self.is_static and largest and (kind := self.rounding.kind):
            scale = largest / kind.largest
            if kind.has_outer:  # it multiplies the scales of the blocks
                scale /= torch.finfo(kind.block_scale_dtype).max
            if kind.dtype != torch.int8:  # a power of two also has an exact reciprocal
                scale = 2.0 ** math.ceil(math.log2(scale * _HEADROOM))
            self.recipe = replace(self.recipe, activation_scale=max(scale, SMALLEST_SCALE))

    def quantize(self, moments_of: Callable[[int], Moments | None] = lambda _: None) -> Tensor:
        """Makes the `weight`. A matrix without moments gets the search of `pm.quantize`."""
        if self.experts is None:
            measured = Measured(moments_of(0), self._shared_peak())
            weight: Tensor = self.recipe.quantize_matrix(self.name, self.parts(0)[0], measured)
        else:
            parts = map(self.parts, range(self.experts))
            weight = self.recipe.quantize_experts(self.name, parts, moments_of)
        self.weight = Parameter(self.place(self.name, weight.detach()), requires_grad=False)
        return self.weight

    def _shared_peak(self) -> float:
        peaks = (float(partner.read().abs().max()) for partner in self.partners)
        return max(filter(math.isfinite, peaks), default=0.0)
