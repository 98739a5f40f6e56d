"""One reader for each `quant_method`. It takes the tensors that it knows, and leaves the rest."""

from collections.abc import Callable

from packmul.checkpoints.contents import Contents
from packmul.checkpoints.readers import (
    awq,
    bitnet,
    bitsandbytes,
    compressed_tensors,
    fp8,
    gptq,
    modelopt,
    mxfp4,
    native,
)
from packmul.checkpoints.settings import Settings
from packmul.checkpoints.tensors import Tensors

READERS: dict[str, Callable[[Settings, Tensors, Contents], None]] = {
    "awq": awq.read,
    "bitnet": bitnet.read,
    "bitsandbytes": bitsandbytes.read,
    "compressed-tensors": compressed_tensors.read,
    "fp8": fp8.read,
    "gptq": gptq.read,
    "modelopt": modelopt.read,
    "mxfp4": mxfp4.read,
    native.METHOD: native.read,
}
