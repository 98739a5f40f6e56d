"""Humming's matmul, with the schedule that its own heuristics choose for a number of rows."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.weights import Coded

_SCHEMAS = {
    "int4": {"dtype": "uint4", "group_size": 128},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
}


class Schedule(NamedTuple):
    compute: str  # as JSON
    tuning: str
    tile_rows: int


def layer_config(
    format: str, n: int, k: int, *, experts: int = 0, bias: bool = False, fp8: bool = False
) -> Any:
    from humming.schema import BaseInputSchema, BaseWeightSchema
    from humming.transform import prepare_layer_config

    native = {"quant_method": "humming"}
    return prepare_layer_config(
        shape_n=n,
        shape_k=k,
        weight_schema=BaseWeightSchema.from_config(native | _SCHEMAS[format]),
        input_schema=BaseInputSchema.from_config(
            native | {"dtype": "float8e4m3" if fp8 else "bfloat16"}
        ),
        num_experts=experts,
        pad_n_to_multiple=256,  # vLLM's choices. Inputs and outputs keep their own shapes.
        pad_k_to_multiple=128,
        has_bias=bias,
        torch_dtype=torch.bfloat16,
    )


def schedule(config: Any, kind: str, rows: int, dependent: bool) -> Schedule:
    """One row of its table. Given the whole table, a first call would compile all of it."""
    from humming.tune import get_heuristics_config

    choice = get_heuristics_config(config, shape_m=rows, gemm_type=kind) | {"use_pdl": dependent}
    return Schedule(json.dumps({"gemm_type": kind}), json.dumps(choice), choice["block_shape"][0])


class Matmul:
    """Copies of a weight, or of a stack of experts, in Humming's layout."""

    def __init__(self, config: Any, w: Coded, bias: Tensor | None, copies: int) -> None:
        from humming.ops import get_stream_k_locks_numel
        from humming.transform import transform_humming_tensors

        words = (w.codes[..., 0::2] | w.codes[..., 1::2] << 4).view(torch.int32)
        tensors = {"weight": words, "weight_scale": w.scales}
        if bias is not None:
            tensors["bias"] = bias
        tensors = transform_humming_tensors(config, tensors)
        self.config = config
        self._copies = [{name: t.clone() for name, t in tensors.items()} for _ in range(copies)]
        self._locks = words.new_zeros(get_stream_k_locks_numel())

    def bind(self, plan: Schedule, copy: int) -> Callable[..., Tensor]:
        """A function of the input and of the keywords that describe a routing."""
        from humming.forward import humming_forward

        return partial(
            humming_forward,
            self.config,
            **self._copies[copy],
            locks=self._locks,
            compute_config=plan.compute,
            tuning_config=plan.tuning,
        )
