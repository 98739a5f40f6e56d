"""Quantized rows as they are read from vLLM's parameters, on their way to `pack`."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from packmul.ops.interleave import interleave
from packmul.weight import Weight, pack
from packmul.weight.packing import hurried


def in_turns(rows: Tensor) -> Tensor:
    """vLLM stores all of the gate's rows before up's, and an epilogue needs them in turns."""
    return interleave(*rows.chunk(2, -2))


@dataclass(frozen=True)
class Rows:
    """`pack`'s arguments, with a row of every part for each channel, even if channels share one."""

    format: str
    parts: dict[str, Tensor]  # the codes, the scales, and so on: `[N, ...]` or `[E, N, ...]`
    options: dict[str, Any] = field(default_factory=dict)

    def interleaved(self) -> "Rows":
        return replace(self, parts={name: in_turns(part) for name, part in self.parts.items()})

    def unsigned(self) -> "Rows":
        """vLLM draws dummy scales with either sign. `pack` wants some of them without."""
        parts, options = dict(self.parts), dict(self.options)
        if isinstance(scale := options.get("activation_scale"), Tensor):
            options["activation_scale"] = scale.abs()
        if self.format == "nvfp4":
            parts["scales"] = parts["scales"] & 0x7F
        return Rows(self.format, parts, options)

    def pack(self) -> Weight:
        """Packs one matrix, in which experts come one below the other."""
        parts: dict[str, Any] = {name: part.flatten(0, -2) for name, part in self.parts.items()}
        with hurried():
            return pack(format=self.format, **parts, **self.options)


def for_each_row(values: Tensor, n: int, height: int | None = None) -> Tensor:
    """Repeats each block's values for its rows. Without a height, the blocks are equal."""
    return values.repeat_interleave(height or n // values.shape[-2], -2)[..., :n, :]
