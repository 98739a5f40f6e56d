"""One reader for each `quant_method`. It takes the tensors that it knows, and leaves the rest."""

from collections.abc import Callable

from packmul.checkpoints.contents import Contents
from packmul.checkpoints.readers import (
    auto_round,
    awq,
    bitnet,
    bitsandbytes,
    compressed_tensors,
    fp8,
    gptq,
    modelopt,
    mxfp4,
    native,
    quark,
)
from packmul.checkpoints.settings import Settings
from packmul.checkpoints.tensors import Tensors

READERS: dict[str, Callable[[Settings, Tensors, Contents], None]] = {
    "auto-round": auto_round.read,
    "awq": awq.read,
    "bitnet": bitnet.read,
    "bitsandbytes": bitsandbytes.read,
    "compressed-tensors": compressed_tensors.read,
    "fbgemm_fp8": fp8.read_fbgemm,
    "fp8": fp8.read,
    "gptq": gptq.read,
    "modelopt": modelopt.read,
    "mxfp4": mxfp4.read,
    "mxfp8": fp8.read_mx,
    native.METHOD: native.read,
    "quark": quark.read,
}
# Labels that other releases of those producers wrote.
ALIASES = {
    "auto_round": "auto-round",
    "intel/auto-round": "auto-round",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
    "modelopt_mxfp8": "modelopt",
}
