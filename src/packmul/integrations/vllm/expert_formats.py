"""Reads the parameters that vLLM's methods create for experts.

Each layer has two weights, `w13` (gate and up) and `w2` (down). The names of a weight's parameters
begin with its own, and each has the experts first.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from packmul.checkpoints.readers import awq
from packmul.checkpoints.readers.common import unpack
from packmul.formats import ACTIVATION_GROUP
from packmul.formats.scheme import BYTE_GROUP_MULTIPLE, GROUP_MULTIPLE
from packmul.integrations.vllm import policy
from packmul.integrations.vllm.rows import Rows, for_each_row


class Format(ABC):
    """One layer's way of storing its weights, as its method describes it."""

    codes: ClassVar[str]
    """How the name of the parameter with the codes ends."""
    spent: ClassVar[tuple[str, ...]]
    """The same for those that are not needed after packing."""
    shard_multiple: ClassVar[int] = 1
    """vLLM's loader rounds a rank's share of the intermediate size up to a multiple of this."""

    def __init__(self, method: Any) -> None:
        self.method = method

    def objection(self) -> str | None:
        """Says why we leave such experts to vLLM."""
        return None

    @abstractmethod
    def read(self, stored: dict[str, Tensor], chunk: slice, n: int, k: int) -> Rows:
        """Reads some experts. The keys of `stored` are the ends of the parameters' names."""


class _Integers(Format):
    @property
    @abstractmethod
    def numbers(self) -> tuple[int, int]:
        """Returns the bits of a code, and the size of a group or -1."""

    def objection(self) -> str | None:
        if (size := self.numbers[1]) != -1 and size % GROUP_MULTIPLE:
            return f"group_size is {size}; it must be a multiple of {GROUP_MULTIPLE}"
        return None

    def _rows(self, **parts: Tensor) -> Rows:
        bits, size = self.numbers
        return Rows(f"int{bits}", parts, {"group_size": None if size == -1 else size})


class CompressedIntegers(_Integers):
    """Codes `[E, N, K * bits / 32]`, and zero points `[E, N * bits / 32, groups]`."""

    codes, spent = "weight_packed", ("weight_scale", "weight_zero_point")

    @property
    def numbers(self) -> tuple[int, int]:
        return self.method.num_bits, self.method.group_size

    def read(self, stored: dict[str, Tensor], chunk: slice, n: int, k: int) -> Rows:
        bits, zeros = self.numbers[0], {}
        if not self.method.symmetric:
            zeros["zeros"] = _fields(stored["weight_zero_point"][chunk].mT, bits, n).mT
        codes = _fields(stored[self.codes][chunk], bits, k)
        return self._rows(codes=codes, scales=stored["weight_scale"][chunk], **zeros)


class Gptq(_Integers):
    """Codes `[E, K * bits / 32, N]`. vLLM takes only those that are symmetric and in order."""

    codes, spent = "qweight", ("scales", "qzeros")

    @property
    def numbers(self) -> tuple[int, int]:
        return self.method.quant_config.weight_bits, self.method.quant_config.group_size

    def read(self, stored: dict[str, Tensor], chunk: slice, n: int, k: int) -> Rows:
        codes = _fields(stored[self.codes][chunk].mT, self.numbers[0], k)
        return self._rows(codes=codes, scales=stored["scales"][chunk].mT)


class Awq(Gptq):
    """Codes `[E, K, N / 8]`, and zero points `[E, groups, N / 8]`."""

    def read(self, stored: dict[str, Tensor], chunk: slice, n: int, k: int) -> Rows:
        def channels(words: Tensor) -> Tensor:
            side_by_side = awq.rows(words.flatten(0, 1))
            return side_by_side.view(n, *words.shape[:2]).transpose(0, 1)

        parts = {"codes": channels(stored[self.codes][chunk]), "scales": stored["scales"][chunk].mT}
        if self.method.quant_config.zero_point:
            parts["zeros"] = channels(stored["qzeros"][chunk])
        return self._rows(**parts)


class Fp8(Format):
    """A scale for each block, each row, or each of gate, up and down."""

    codes, spent = "weight", ("weight_scale", "weight_scale_inv")

    @property
    def block(self) -> tuple[int, int] | tuple[None, None]:
        """vLLM cuts blocks into smaller ones where a rank's shard would split them."""
        names = "scale_block_size", "moe_block_shape", "weight_block_size"
        sizes = (getattr(self.method, name, None) for name in names)
        return next(((size[0], size[1]) for size in sizes if size), (None, None))

    def objection(self) -> str | None:
        if (width := self.block[1]) is not None and width % BYTE_GROUP_MULTIPLE:
            return f"blocks are {width} wide; that must be a multiple of {BYTE_GROUP_MULTIPLE}"
        return policy.for_speed(keeps_up=self.block == policy.USUAL_BLOCK)

    def read(self, stored: dict[str, Tensor], chunk: slice, n: int, k: int) -> Rows:
        height, width = self.block
        scales = stored["weight_scale_inv" if "weight_scale_inv" in stored else "weight_scale"]
        if scales.dim() < 3:
            scales = scales.view(len(scales), -1, 1)
        options: dict[str, Any] = {"group_size": width}
        if policy.has_sm(policy.FP8_SM):
            # A weight has one static scale. The largest clips nothing that any expert has seen.
            # Those of dummy weights may all be negative.
            static = stored["input_scale"].abs().max() if "input_scale" in stored else None
            dynamic = "group" if width is not None and width <= ACTIVATION_GROUP else "token"
            options |= {"activations": "fp8", "activation_scale": static or dynamic}
        codes = stored[self.codes][chunk].view(torch.uint8)
        return Rows(
            "fp8", {"codes": codes, "scales": for_each_row(scales[chunk], n, height)}, options
        )


class _FourBitFloats(Format):
    """Two codes in a byte. x stays in 16 bits."""

    codes, spent = "weight", ("weight_scale",)

    def objection(self) -> str | None:
        if policy.has_sm(policy.BLOCK_SCALED_SM):
            return "on Blackwell, its kernels for 4-bit floats round x to gain speed"
        return None


class Mxfp4(_FourBitFloats):
    """An exponent for each 32."""

    shard_multiple = 32

    def objection(self) -> str | None:
        rounds_x = self.method.activation_key or self.method.moe.qat_activation_key
        return super().objection() or (policy.for_speed() if rounds_x else None)

    def read(self, stored: dict[str, Tensor], chunk: slice, n: int, k: int) -> Rows:
        codes = _fields(stored[self.codes][chunk], 4, k)
        return Rows("mxfp4", {"codes": codes, "scales": stored["weight_scale"][chunk]})


class CompressedMxfp4(Mxfp4):
    codes = "weight_packed"


class Nvfp4(_FourBitFloats):
    """An FP8 scale for each 16, and a second one for each of gate, up and down."""

    def read(self, stored: dict[str, Tensor], chunk: slice, n: int, k: int) -> Rows:
        outer = self._outer(stored)[chunk]
        parts = {
            "codes": _fields(stored[self.codes][chunk], 4, k),
            "scales": stored["weight_scale"][chunk].view(torch.uint8),
            "outer_scales": for_each_row(outer.view(len(outer), -1, 1), n),
        }
        return Rows("nvfp4", parts)

    def _outer(self, stored: dict[str, Tensor]) -> Tensor:
        return stored["weight_scale_2"]


class CompressedNvfp4(Nvfp4):
    codes = "weight_packed"

    def _outer(self, stored: dict[str, Tensor]) -> Tensor:
        return stored["weight_global_scale"].reciprocal()


FORMATS: dict[str, type[Format]] = {
    "AutoAWQMoEMethod": Awq,
    "AutoGPTQMoEMethod": Gptq,
    "CompressedTensorsWNA16MoEMethod": CompressedIntegers,
    "CompressedTensorsW8A8Fp8MoEMethod": Fp8,
    "Fp8MoEMethod": Fp8,
    "ModelOptFp8MoEMethod": Fp8,
    "GptOssMxfp4MoEMethod": Mxfp4,
    "Mxfp4MoEMethod": Mxfp4,
    "PackedMxfp4MoEMethod": CompressedMxfp4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": CompressedMxfp4,
    "ModelOptNvFp4FusedMoE": Nvfp4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": CompressedNvfp4,
}
"""The keys are the names of vLLM's methods. A subclass may store anything, and is not ours."""


def _fields(words: Tensor, bits: int, count: int) -> Tensor:
    """Applies `unpack` to each expert."""
    fields: Tensor = unpack(words.flatten(0, 1), bits, count).unflatten(0, words.shape[:2])
    return fields
