"""Launches norm.cuh, and after it top_k.cuh if the next block is a mixture of experts."""

from typing import NamedTuple

import torch

from packmul.formats import Activations
from packmul.kernels.decoder import FLOAT_TYPES
from packmul.kernels.launch import COPY_BYTES, Buffer, Parameters, Recipe, Struct, small_kernel
from packmul.kernels.quantize.activations import scale_parameters
from packmul.runtime import LaunchShape

WIDTHS = range(4, 32769, 4)
"""These are the widths of a row that the kernel takes."""
MAX_TOP_K = 32

_NORMALIZING = Struct(
    "Normalizing",
    result="const Input::Bits*",
    residual="const Input::Bits*",
    result_gain="const Input::Bits*",
    gain="const Input::Bits*",
    router="const Input::Bits*",
    router_bias="const Input::Bits*",
    hidden="Input::Bits*",
    x="Input::Bits*",
    logits="float*",
    experts="int",
    token_ctas="int",
    multiplier="float",
    epsilon="float",
    gain_offset="float",
    codes="u8*",
    scales="float*",  # [group][token]
    static_scale="const float*",
)
_PICKING = Struct(
    "Picking", logits="const float*", ids="int*", weights="float*", top_k="int", renormalizes="int"
)
_ROUTER_VALUES = 1 << 15  # that a CTA holds in its registers
_MAX_EXPERTS = 8  # of a CTA


def can_round(width: int, activations: Activations) -> bool:
    """Tells whether the kernel can write x in these, as rows that a matmul reads where they lie."""
    return not activations.block and width % COPY_BYTES == 0


class NormCall(NamedTuple):
    """Returns `hidden = residual + multiplier * result`, and its RMSNorm times `gain`.

    With a `result_gain`, the result has an RMSNorm of its own first. With a `router`, which is
    `[experts, width]`, the call also returns the ids and the weights of each token's `top_k`
    experts. All inputs are contiguous and have one dtype. Only the first two are required.

    With `activations`, which rule out a router, the norm comes as 8-bit codes and their scales.
    Static ones need a `static_scale`, which is float32.
    """

    epsilon: float
    gain_offset: float = 0.0  # Gemma's norms multiply by 1 + gain
    multiplier: float = 1.0
    top_k: int = 0
    renormalizes: bool = True  # the softmax is over those experts, and not over all
    activations: Activations | None = None

    def record(
        self,
        recipe: Recipe,
        _: object,
        result: Buffer,
        gain: Buffer,
        residual: Buffer | None,
        result_gain: Buffer | None,
        router: Buffer | None,
        router_bias: Buffer | None,
        static_scale: Buffer | None = None,
    ) -> None:
        hardware, tokens, width = recipe.hardware, result.rows, result.shape[-1]
        hidden, x, codes, scales = recipe.output(result.shape, result.dtype), None, None, None
        experts = router.shape[0] if router else 0
        logits = recipe.temporary((tokens, experts), torch.float32) if router else None
        own_experts = min(experts, _MAX_EXPERTS, _ROUTER_VALUES // width)
        token_ctas, threads = (
            -(-experts // own_experts) if router else 1,
            256 if width <= 4096 else 512,
        )
        common: Parameters = {"Input": FLOAT_TYPES[result.dtype].cuda}
        parameters = common | {"kWidth": width, "kThreads": threads, "kExperts": own_experts}
        if (activations := self.activations) is None:
            x = recipe.output(result.shape, result.dtype)
        else:
            codes = recipe.output(result.shape, activations.dtype)
            scales = recipe.output((tokens, activations.groups(width)), torch.float32, (1, tokens))
            parameters |= scale_parameters(result.dtype, activations)
            parameters |= {"ROUNDS_X": "", "kGroupScales": activations.scaling == "group"}
        shared_bytes = 2 * 4 * (threads // 32) * (1 + own_experts)
        recipe.launch(
            small_kernel(
                hardware, "norm", "numbers/bytes.cuh", parameters, _NORMALIZING, "step/norm.cuh"
            ),
            LaunchShape(tokens * token_ctas, threads, shared_bytes, dependent=hardware.has_tma),
            _NORMALIZING(
                result=result,
                residual=residual,
                result_gain=result_gain,
                gain=gain,
                router=router,
                router_bias=router_bias,
                hidden=hidden,
                x=x,
                logits=logits,
                experts=experts,
                token_ctas=token_ctas,
                multiplier=self.multiplier,
                epsilon=self.epsilon,
                gain_offset=self.gain_offset,
                codes=codes,
                scales=scales,
                static_scale=static_scale,
            ),
        )
        if not router:
            return
        shape = (*result.shape[:-1], self.top_k)
        ids, weights = recipe.output(shape, torch.int32), recipe.output(shape, torch.float32)
        source = common | {"kExperts": experts}, _PICKING, "step/top_k.cuh"
        recipe.launch(
            small_kernel(hardware, "top_k", "ptx/types.cuh", *source),
            LaunchShape(tokens, 32, dependent=hardware.has_tma),
            _PICKING(
                logits=logits,
                ids=ids,
                weights=weights,
                top_k=self.top_k,
                renormalizes=self.renormalizes,
            ),
        )
