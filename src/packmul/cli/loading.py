"""Loads a model for `run` and `serve`: as it is stored, or else as int4."""

from typing import Annotated, Any

import torch
import typer

from packmul.checkpoints import Checkpoint
from packmul.cli import options
from packmul.formats import FORMATS
from packmul.models.conversion.quantize import describe_activations

Model = Annotated[str, typer.Argument(help="A Hugging Face hub id, a folder or a GGUF file.")]
Format = Annotated[
    list[str] | None,
    typer.Option(
        help=f"For a dense model: {', '.join(FORMATS)}, or dense to compare. The default is int4. "
        + options.RULES
    ),
]

INT4_ADVICE = """\
Note:   Plain int4 costs accuracy, most in small models: SmolLM2-135M's perplexity rises by 36%.
        `packmul eval` measures it. `--calibration self` loses much less, at the same size."""
_AS_STORED = "as stored"


class Quantization:
    def __init__(
        self,
        format: list[str] | None,
        group_size: str,
        activations: str,
        scale: str,
        head: str | None = None,
        calibration: str | None = None,
    ) -> None:
        self.format = options.parse_formats(format, "dense")
        self.head = options.parse_head(head)
        self.groups = options.parse_group_size(group_size)
        self.rounding = options.parse_rounding(activations, scale, calibration is not None)
        self.calibration = options.parse_calibration(calibration)
        if self.format == "dense" and calibration is not None:
            raise ValueError(f"--calibration is {calibration!r}, which needs quantized weights")
        if self.format == "dense" and activations not in ("auto", "none"):
            raise ValueError(f"--activations is {activations!r}, which needs quantized weights")

    def settle(self, checkpoint: Checkpoint) -> tuple[str, dict[str, Any]]:
        """Returns what to call the format, and the keywords of `load`."""
        label, keywords = self._settle_layers(checkpoint)
        if self.head is None:
            return label, keywords
        return f"{label}, {self.head} head", keywords | {"head": self.head}

    def _settle_layers(self, checkpoint: Checkpoint) -> tuple[str, dict[str, Any]]:
        if self.format in (None, "dense") and checkpoint.open().is_quantized:
            problem = f"{checkpoint.source} is already quantized, so"
            if self.format is not None:
                raise ValueError(f"{problem} --format cannot be dense")
            if self.calibration is not None:
                raise ValueError(f"{problem} it takes no --calibration")
            if self.groups != "auto":
                raise ValueError(f"{problem} --group-size needs a --format")
            return _AS_STORED, self.rounding
        if (format := self.format or "int4") == "dense":
            return "dense", {}
        keywords = self.rounding | {"format": format, "group_size": self.groups}
        label = options.describe_formats(format)
        if self.calibration is None:
            return label, keywords
        return f"{label}, calibrated", keywords | {"calibration": self.calibration}


def describe_memory(
    model: torch.nn.Module, checkpoint: Checkpoint, format: str, place: object
) -> str:
    from packmul.models.engine.generation import weight_bytes

    cost = format.startswith(_AS_STORED) and checkpoint.gguf and checkpoint.gguf.describe_lattices()
    if rounding := describe_activations(model):
        format = f"{format}, {rounding}"
    before, after = weight_bytes(model)
    memory = (
        f"Memory: {before / 1e6:,.1f} MB of weights before, {after / 1e6:,.1f} MB after "
        f"({format}, on {place})"
    )
    if cost:
        return f"{memory}\n        {cost}"
    return f"{memory}\n{INT4_ADVICE}" if format == "int4" else memory
