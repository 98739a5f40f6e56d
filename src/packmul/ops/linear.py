"""`linear` and `grouped_linear`: checks a call, and gives it to kernels, an operator or torch."""

from collections.abc import Callable, Sequence
from typing import Any, overload

import torch
from torch import Tensor

from packmul.epilogues.gates import training_name
from packmul.formats import FLOAT_DTYPES
from packmul.formats.activations import FP4
from packmul.layouts.tiles import TiledLayout
from packmul.ops import operators
from packmul.ops.activations import Packed, XScales, autocast, stored_columns
from packmul.ops.checks import check_experts, check_options, check_out, check_tensors
from packmul.ops.eager import differentiable
from packmul.ops.epilogue import (
    as_result,
    as_tensor,
    check_epilogue,
    check_invariance,
    run_in_torch,
    trace,
)
from packmul.ops.gated import gated_linear
from packmul.ops.matmul import LinearCall
from packmul.ops.prepared import Runnable, find, is_direct, is_traced, recall, remember
from packmul.weight.checks import check_dense, check_weight, needs_grad
from packmul.weight.tensor import Weight, implements

SEQUENCES = (tuple, list)
_Product = Callable[..., Tensor]


@overload
def linear(
    x: Tensor,
    w: Weight,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    x_scales: XScales = None,
    batch_invariant: bool = False,
    config: str | None = None,
) -> Tensor: ...


@overload
def linear(
    x: Tensor,
    w: Weight,
    bias: Tensor | None = None,
    *,
    epilogue: Callable[..., Any] | None,
    operands: Sequence[Tensor | float] = (),
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    x_scales: XScales = None,
    batch_invariant: bool = False,
    config: str | None = None,
) -> Any: ...


def linear(
    x: Tensor,
    w: Weight,
    bias: Tensor | None = None,
    *,
    epilogue: Callable[..., Any] | None = None,
    operands: Sequence[Tensor | float] = (),
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    x_scales: XScales = None,
    batch_invariant: bool = False,
    config: str | None = None,
) -> Any:
    """Computes `epilogue(x @ w.T + bias, *operands)`, accumulating in float32.

    Args:
        x: `[..., K]` with any strides, in float16 or bfloat16; on the CPU also float32. A weight
            with `activations` rounds it to them, or takes it in their dtype, with `x_scales`.
            In FP4 that is `[..., ceil(K / 2)]`.
        w: An `[N, K]` weight on x's device. Its dtype need not be x's.
        bias: `[N]` in float16, bfloat16 or float32.
        epilogue: A torch function of the float32 `[M, N]` result, to run in the same kernel. It
            returns a tensor or a tuple of them, and so does the call. See docs/epilogues.md.
        operands: The epilogue's further arguments, tensors or numbers.
        out: Where to write the result, if there is one. Not for calls that need gradients.
        out_dtype: float16, bfloat16 or float32. The default is x's dtype, or w's for a quantized x.
        x_scales: What an 8-bit x is multiplied by: one number, one a token, or one per 128 of K.
            For MX and NVFP4, the scales of its blocks: see docs/formats.md.
        batch_invariant: Gives a token the same bits in any batch.
        config: Forces a GPU kernel configuration, named as `explain` prints it.
    """
    if type(w) is not Weight:
        check_weight("w", w)
    return multiply(
        x, w, bias, x_scales, None, epilogue, operands, out, out_dtype, batch_invariant, config
    )


@implements(torch.nn.functional.linear)
def _functional_linear(input: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    return linear(input, weight, bias)


def grouped_linear(
    x: Tensor,
    experts: Weight,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    epilogue: Callable[..., Any] | None = None,
    operands: Sequence[Tensor | float] = (),
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    x_scales: XScales = None,
    batch_invariant: bool = False,
    config: str | None = None,
) -> Any:
    """Multiplies rows `offsets[e - 1]` to `offsets[e]` of x by expert `e`, as `linear` would.

    The host never reads the offsets, so they cannot be checked. One that is out of range counts as
    0 or M, and one below an earlier one as that one. Rows after the last get sums of zero.

    Args:
        x: `[M, K]`.
        experts: `[E, N, K]`.
        offsets: int32 or int64 `[E]` on x's device: where each expert's rows end.
        bias: `[E, N]`.

    The other arguments are those of `linear`. An epilogue sees all `[M, N]` sums as one matrix.
    """
    check_experts("experts", experts)
    options = epilogue, operands, out, out_dtype, batch_invariant, config
    return multiply(x, experts, bias, x_scales, check_dense("offsets", offsets), *options)


def multiply(
    x: Tensor,
    w: Packed,
    bias: Tensor | None,
    x_scales: XScales = None,
    offsets: Tensor | None = None,
    epilogue: Callable[..., Any] | None = None,
    operands: Sequence[Tensor | float] = (),
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
    config: str | None = None,
) -> Any:
    """Does the work of `linear`, or with `offsets` that of `grouped_linear`."""
    data, text, columns, signature = w._packed, w._cell.text, w._columns, None
    if type(operands) in SEQUENCES:
        given = x, data, bias, w._x_scale if x_scales is None else x_scales, offsets, *operands
        # The result for a quantized x has w's dtype, which is too slow to read for other calls.
        scaled = x_scales is not None and (out_dtype is not None or w.dtype)
        facts = text, columns is not None and w._cell.k, out_dtype, scaled, config
        signature, known = recall(given, out, epilogue, batch_invariant, facts)
        if known is not None:
            if columns is not None:
                given = stored_columns(x, columns, offsets), *given[1:]
            return known.run(given, out)

    x = autocast(check_dense("x", x)) if out is None else check_dense("x", x)
    scales, layout = check_tensors(x, w, bias, x_scales, offsets), w._cell.layout
    if out_dtype is None and x.itemsize == 1:
        out_dtype = w.dtype if w.dtype in FLOAT_DTYPES else torch.float32
        signature = None if x_scales is None else signature  # without them, it lacks w's dtype
    out_dtype = x.dtype if out_dtype is None else out_dtype
    check_options(layout, out_dtype, batch_invariant, config)
    check_epilogue(epilogue, operands, data.device)
    values = x, data, bias, scales, offsets, out, *operands
    learns, direct = needs_grad(*values), is_direct(values)
    if out is not None:
        shape = [*x.shape[:-1], layout.n] if epilogue is None else None
        check_out(out, shape, out_dtype, data.device, learns)

    ungathered = x.view(torch.uint8) if x.dtype == FP4 else x  # torch can copy and trace bytes
    x = ungathered if columns is None else stored_columns(ungathered, columns, offsets)
    fuses, graph, gate = type(layout) is TiledLayout, None, None
    if epilogue is not None:
        outline, readings, operands = trace(epilogue, layout.n, x.shape[:-1], operands)
        check_invariance(outline, batch_invariant)
        graph, gate = outline.text, training_name(epilogue) if learns else None
        fuses = fuses and x.numel() > 0 and (gate is not None or not learns)

    if not (fuses and direct):  # a tracer needs an operator, or torch has some of the work
        options = batch_invariant, config, scales, offsets
        product: _Product = operators.run_linear if direct and not learns else operators.linear
        if epilogue is None:
            return _plain(product, (x, data, text, bias), out, out_dtype, options)
        if fuses and gate is not None:
            return gated_linear(x, data, text, bias, out_dtype, *options, gate)[0]
        matmul = x.reshape(-1, x.shape[-1]), data, text, bias
        tensors = [as_tensor(each, x) for each in operands]
        if fuses:
            results = operators.fused_linear(*matmul, graph, tensors, out_dtype, *options)
        else:
            acc = product(*matmul, torch.float32, *options)
            results = run_in_torch(epilogue, outline, acc, tensors, readings, batch_invariant)
        return as_result(results, outline, x.shape[:-1], out, out_dtype)

    inputs = x, data, bias, scales, offsets, *operands
    call = LinearCall(text, graph, out_dtype, batch_invariant, config)
    prepared: Runnable = differentiable(call, gate, inputs) if learns else find(call, inputs, out)
    # The gradient of a quantized x needs its scales in their checked shape.
    if signature is not None and not (learns and x.itemsize == 1):
        remember(signature, prepared, given, (ungathered, *inputs[1:]), epilogue)
    return prepared.run(inputs, out)


def _plain(
    product: _Product,
    matmul: tuple[Any, ...],
    out: Tensor | None,
    out_dtype: torch.dtype,
    options: tuple[Any, ...],
) -> Tensor:
    if out is not None and is_traced():
        operators.linear_out(*matmul, out, *options)
        return out
    y = product(*matmul, out_dtype, *options)
    return y if out is None else out.copy_(y)
