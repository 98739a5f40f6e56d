"""Describes rounded_gate.cuh: a gate that rounds its result for the next matmul."""

from dataclasses import dataclass, field

from packmul.epilogues.source import Formula
from packmul.formats import ACTIVATION_GROUP, Activations
from packmul.kernels.epilogue import Epilogue
from packmul.kernels.gemm.config import Config
from packmul.kernels.launch import Struct
from packmul.kernels.quantize.activations import scale_parameters
from packmul.kernels.sources import definitions

ARGUMENTS = Struct("Arguments", codes="u8*", scales="float*")
"""They are `[token][channel / 2]` and `[group][token]`."""

_CHANNELS = 2 * ACTIVATION_GROUP


@dataclass(frozen=True)
class RoundedGate(Epilogue):
    """Rounds a gate's result to `out`, and then to `activations`."""

    formula: Formula = field(kw_only=True)
    activations: Activations = field(kw_only=True)

    def objection(self, config: Config) -> str | None:
        if config.transposed and config.channels == _CHANNELS and config.split == 1:
            return None
        return f"only a transposed tile of {_CHANNELS} channels, with no split, rounds a gate"

    def takes_tokens(self) -> bool:
        return True

    def source(self) -> str:
        return (
            '#include "numbers/bytes.cuh"\n'
            f"{definitions(scale_parameters(self.out, self.activations))}"
            f"{ARGUMENTS.declaration()}"
            "constexpr int kVectorChannels = 2;\n"
            '#include "epilogue/vectors.cuh"\n'
            f"{self.formula.gate_source()}"
            '#include "epilogue/rounded_gate.cuh"\n'
        )

    def describe(self) -> str:
        return f"{self.formula.graph}\nThe output is rounded to {self.activations}."


def has_groups(activations: Activations | None) -> bool:
    """Tells whether they have a float32 scale for each `ACTIVATION_GROUP` values."""
    return activations is not None and activations.scaling == "group" and not activations.block


def can_round(n: int, activations: Activations | None) -> bool:
    """Tells whether a gate on `n` channels can round to these."""
    return has_groups(activations) and n % _CHANNELS == 0
