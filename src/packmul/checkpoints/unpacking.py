"""Turns a checkpoint's quantized items into weights, with the activations that are wanted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, cast

import torch
from torch import Tensor

from packmul.checkpoints.contents import Contents, Packed, PackedExperts
from packmul.checkpoints.heap import release_temporaries
from packmul.formats import Activations, ActivationScale, get_activations
from packmul.formats.activations import ACTIVATION_KINDS
from packmul.ops.interleave import interleave
from packmul.weight import Weight
from packmul.weight.regrouping import widened
from packmul.weight.state import Stored

ScaleChoice = ActivationScale | Literal["auto"]


@dataclass(frozen=True)
class Choice:
    """What the caller said about activations. The default is to follow the checkpoint."""

    forced: bool = False
    kind: Activations | None = None
    scale: Tensor | None = None
    keeps_scaling: bool = False  # of a layer whose activations have that type already

    @staticmethod
    def parse(activations: object, activation_scale: object) -> "Choice":
        if activations not in ("auto", None, *ACTIVATION_KINDS):
            names = ", ".join(map(repr, ACTIVATION_KINDS))
            raise ValueError(f"activations is {activations!r}; it must be 'auto', None, {names}")
        unsaid = isinstance(activation_scale, str) and activation_scale == "auto"
        if activations in ("auto", None) and not unsaid:
            raise ValueError(
                f"activation_scale is {activation_scale!r}, "
                "which needs activations='fp8', 'int8' or 'nvfp4'"
            )
        if activations == "auto":
            return Choice()
        kind, scale = get_activations(activations, "token" if unsaid else activation_scale)
        return Choice(True, kind, scale, unsaid)

    def keywords(self) -> tuple[str | None, ActivationScale]:
        """Returns `quantize`'s `activations` and `activation_scale`."""
        if self.kind is None:
            return None, "token"
        if self.scale is not None:
            return self.kind.name, self.scale
        return self.kind.name, "group" if self.kind.scaling == "group" else "token"

    def overrides(self, own: Activations | None) -> bool:
        if self.keeps_scaling and own and self.kind:
            return own.name != self.kind.name
        return self.forced


SIXTEEN_BITS = Choice(forced=True)


@dataclass(frozen=True)
class Unpacker:
    contents: Contents  # takes the notes
    dtype: torch.dtype
    device: torch.device
    choice: Choice

    def weight(self, item: Packed | PackedExperts) -> Weight:
        if isinstance(item, PackedExperts):
            return self.experts([(expert,) for expert in item.experts])
        return self._read(item, _static_scale([item]))

    def experts(self, experts: Sequence[Sequence[Packed]], halves: bool = False) -> Weight:
        """Each expert is one matrix, or a gate and an up projection whose rows will alternate.

        With `halves`, one matrix is a gate above an up projection.
        """
        scale = _static_scale([item for parts in experts for item in parts])
        weights: list[Weight] = []
        for parts in experts:
            matrices = [self._read(item, scale) for item in parts]
            try:
                if halves and len(parts) == 1:
                    whole, half = matrices[0], len(matrices[0]) // 2
                    matrices = [cast(Weight, whole[:half]), cast(Weight, whole[half:])]
                weights.append(interleave(*widened(matrices)) if matrices[1:] else matrices[0])
            except ValueError as error:
                names = f"{parts[0].origin.name} and {parts[-1].origin}"
                raise ValueError(f"cannot join {names}: {error}") from None
        try:
            return cast(Weight, torch.stack([*widened(weights)]))
        except ValueError as error:
            first = experts[0][0].origin
            raise ValueError(f"cannot stack the experts that start with {first}: {error}") from None

    def _read(self, item: Packed, scale: Tensor | None) -> Weight:
        if self.contents.activation_refusal and not self.choice.forced:
            raise ValueError(self.contents.activation_refusal)
        try:
            matrix = item.open()
            kind = item.activations
            if isinstance(matrix, Stored):
                kind, scale = matrix.scheme.activations, matrix.x_scale
            if self.choice.overrides(kind):
                kind, scale = self.choice.kind, self.choice.scale
            elif kind and kind.scaling == "static" and scale is None:
                self.contents.note_activations("are static, but some experts have no input_scale")
                kind = None
            try:
                scheme = replace(matrix.scheme, activations=kind)
            except ValueError as error:
                if self.choice.forced:
                    raise
                self.contents.note_activations(f"do not suit its weights ({error})")
                scheme, scale = matrix.scheme, None
            if isinstance(matrix, Stored):
                matrix = replace(matrix, header=matrix.header._replace(scheme=scheme))
            else:
                matrix = replace(matrix, scheme=scheme)
            weight = replace(matrix, x_scale=scale).to_weight(self.dtype, self.device)
        except ValueError as error:
            raise ValueError(f"cannot read {item.origin}: {error}") from None
        release_temporaries(weight.numel())
        return weight


def _static_scale(items: Sequence[Packed]) -> Tensor | None:
    """A weight has one. The largest clips nothing that any of its parts was calibrated for."""
    scales = []
    for item in items:
        if item.x_scale is not None:
            number = item.x_scale.read().float().view(1)
            scales.append(number.reciprocal() if item.x_scale_divides else number)
    # An expert that calibration never reached may have none, or its observer's first value.
    scales = [scale for scale in scales if 0 < scale < torch.inf] or scales
    return torch.cat(scales).amax(0, keepdim=True) if scales else None
