"""BitNet's ternary weights, as transformers stores them.

weight        uint8 [N / 4, K]; bits 2i and up of row r belong to row r + i * N / 4
weight_scale  [1]; `bitlinear` divides by it, `autobitlinear` multiplies

In `online` mode the weights are floats, which the layer rounds each time that it runs.
"""

import torch

from packmul.checkpoints.contents import Contents, Matrix, Packed, Plain
from packmul.checkpoints.settings import Patterns, Settings
from packmul.checkpoints.tensors import Entry, Tensors
from packmul.formats import FLOAT_DTYPES, FORMATS, Activations, Quantized, Scheme
from packmul.layouts.base import row_ranges

_SMALLEST_MEAN = 1e-5  # transformers' floor
_ACTIVATIONS = Activations(torch.int8, "token")


def read(settings: Settings, tensors: Tensors, contents: Contents) -> None:
    kind = settings.choice(
        "linear_class", among=["bitlinear", "autobitlinear"], default="bitlinear"
    )
    mode = settings.choice("quantization_mode", among=["offline", "online"], default="offline")
    if settings.flag("use_rms_norm", False):
        settings.lacks("use_rms_norm", "packmul does not implement a norm inside the layer")
    if (kind, mode) == ("autobitlinear", "online"):
        for module in _online_layers(settings, tensors):
            contents.items[f"{module}.weight"] = _rounded(tensors.take(f"{module}.weight", dims=2))
        return
    for module in tensors.modules_with(".weight_scale"):
        codes = tensors.take(f"{module}.weight", torch.uint8, dims=2)
        scale = tensors.take_number(f"{module}.weight_scale")
        contents.items[codes.name] = _packed(codes, scale, divides=kind == "bitlinear")
        if kind == "autobitlinear" and f"{module}.bias" in tensors:
            contents.items[f"{module}.bias"] = _scaled(tensors.take(f"{module}.bias"), scale)


def _packed(codes: Entry, scale: Entry, divides: bool) -> Packed:
    quarter, k = codes.shape

    def open() -> Matrix:
        stored, value = codes.read(), scale.read().view(1, 1)
        # A reciprocal would be rounded, so a divisor is kept as an outer scale.
        inner = torch.ones_like(value) if divides else value

        def rows(span: slice) -> Quantized:
            index = torch.arange(span.start, span.stop, device="cpu")
            shifts = (index // quarter * 2).to(torch.uint8)[:, None]
            return Quantized(stored[index % quarter] >> shifts & 3, inner.expand(len(index), 1))

        matrix = Matrix(Scheme(FORMATS["ternary"], None, scale.dtype, False), 4 * quarter, k, rows)
        return matrix.with_outer(value, divides=True) if divides else matrix

    return Packed(codes, open, _ACTIVATIONS)


def _scaled(bias: Entry, scale: Entry) -> Plain:
    """`autobitlinear` scales its output after adding the bias."""
    return Plain(bias, lambda values: values * scale.read().item())


def _online_layers(settings: Settings, tensors: Tensors) -> list[str]:
    """Returns every matrix but the embeddings, the head and those that the config spares."""
    names = settings.names("modules_to_not_convert")
    patterns = Patterns({name: rf"(?:{name})(?:(?<=\.)|\.|$)" for name in names}, settings.file)
    return [
        module
        for module in tensors.modules_with(".weight")
        if len((entry := tensors.entries[f"{module}.weight"]).shape) == 2
        and entry.dtype in FLOAT_DTYPES
        and "embed" not in module.rpartition(".")[2]
        and not module.endswith(("lm_head", *names))
        and patterns.first_match(module) is None
    ]


def _rounded(dense: Entry) -> Packed:
    n, k = dense.shape

    def open() -> Matrix:
        spans = row_ranges(n, k, torch.device("cpu"))
        total = sum(dense.read(span).abs().sum(dtype=torch.float64).item() for span in spans)
        mean = torch.tensor([[total / (n * k)]], dtype=torch.float32, device="cpu")
        mean.clamp_(min=_SMALLEST_MEAN)

        def rows(span: slice) -> Quantized:
            levels = dense.read(span).float().mul_(1 / mean).round_().clamp_(-1, 1)
            return Quantized(levels.add_(1).to(torch.uint8), mean.expand(len(levels), 1))

        return Matrix(Scheme(FORMATS["ternary"], None, torch.float32, False), n, k, rows)

    return Packed(dense, open, _ACTIVATIONS)
