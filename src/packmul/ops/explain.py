"""`explain`: what a call would run, and why."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from packmul import hardware, planner, runtime
from packmul.epilogues.gates import training_name
from packmul.epilogues.graph import parse
from packmul.epilogues.matching import Function, Operand
from packmul.kernels import Compiled, Epilogue
from packmul.kernels.epilogue.binding import Binding
from packmul.kernels.launch import Buffer, Recipe
from packmul.kernels.moe.routing import Grouping
from packmul.kernels.sources import whole_source
from packmul.layouts.blocks import may_have_blocks
from packmul.layouts.row_scales import has_wide_scales
from packmul.layouts.tiles import TiledLayout
from packmul.ops import cpu
from packmul.ops.activations import XScales, autocast, check_scales, check_width
from packmul.ops.epilogue import check_epilogue, check_invariance, trace
from packmul.ops.gated import graphs_of
from packmul.ops.matmul import request_for
from packmul.ops.prepared import describe
from packmul.planner.report import report
from packmul.weight import Weight, checks
from packmul.weight.storage import has_room

DEFAULT_ARCH = "sm_90"


class Explanation(str):
    """The summary and then the generated source. At a prompt it shows as it prints."""

    summary: str
    config: str  # for `linear(config=...)`
    source: str  # with its headers
    _kernel: Compiled

    @property
    def ptx(self) -> str:
        return self._kernel.binary().ptx

    def __repr__(self) -> str:
        return str(self)


def explain(
    x: Tensor,
    w: Weight,
    bias: Tensor | None = None,
    *,
    epilogue: Function | None = None,
    operands: Sequence[Operand] = (),
    out_dtype: torch.dtype | None = None,
    x_scales: XScales = None,
    batch_invariant: bool = False,
    config: str | None = None,
    arch: str | None = None,
) -> Explanation:
    """Tells what `linear` runs for the same arguments. Needs no GPU.

    For experts, it tells that of `grouped_linear`, whose plan does not depend on the offsets.

    Args:
        arch: Plans for a typical card of this architecture, such as `"sm_80"`. The default is the
            weight's GPU, or `"sm_90"` if it is on none.
    """
    checks.check_weight("w", w)
    check_width(checks.check_dense("x", x), w)
    layout, x = w._layout, autocast(x)
    x_scales = check_scales(x, w, x_scales)
    checks.check_flag("batch_invariant", batch_invariant)
    if bias is not None:
        checks.check_operand("bias", checks.check_dense("bias", bias), [*w.shape[:-1]], bias.device)
    check_epilogue(epilogue, operands, device=None)
    if config is not None and not isinstance(config, str):
        raise TypeError(f"config is {config!r}; it must be a string from explain, or None")
    gpu = runtime.gpu_for(w.device)
    if gpu is None or arch is not None:
        card = hardware.named(DEFAULT_ARCH if arch is None else arch)
    else:
        card = gpu.hardware

    m, preface = x.numel() // x.shape[-1], ""
    if w._order is not None:
        preface = f"Act-order: torch first gathers x into the {layout.k} stored columns.\n"
    elif m and not Buffer.of(x, 0).has_aligned_rows:
        preface = "x is first copied, as its rows are not dense and 16-byte aligned.\n"
    preface += rounding_steps(_layout_on(card, w), x.itemsize == 1)
    if w.dim() == 3:
        preface += "A kernel before it cuts each expert's rows into M-tiles.\n"
    learns = epilogue is not None and checks.needs_grad(x, bias, *operands)
    gate = training_name(epilogue) if epilogue and learns else None
    if gate is not None:
        preface += "An argument requires grad, so this kernel also stores the sums of the gate.\n"
    elif learns:
        preface += "An argument requires grad, so the epilogue runs in torch, after this kernel.\n"
    if gpu is None and w.device.type == "cpu":
        sums = torch.float32 if epilogue else out_dtype or x.dtype
        aten = cpu.uses_aten(layout, x.dtype, sums, m, batch_invariant)
        how = "ATen's packed kernel" if aten else "weights decoded a block at a time"
        preface += f"On the CPU this runs with {how}. On a GPU it would be:\n\n"
    if x.dtype == torch.float32:
        x = torch.empty(x.shape, dtype=torch.bfloat16, device="meta")

    groups = x_scales.shape[1] if x_scales is not None and x.itemsize == 1 else None
    request = request_of(card, x, w, bias, epilogue, operands, out_dtype, batch_invariant, groups)
    if learns and gate is None:
        request = request_of(card, x, w, bias, None, (), torch.float32, batch_invariant, groups)
    plan = planner.plan(request, config)
    if gate is not None:  # which keeps the configuration of inference
        request = _storing_sums(request, gate, x, w, _out_dtype(x, w, out_dtype))
        plan = planner.plan(request, str(plan.kernel.config))._replace(basis=plan.basis)
    summary, program = preface + report(request, plan), plan.kernel.program()
    text = Explanation(f"{summary}\n\n{program.source}")
    text.summary, text.config = summary, str(plan.kernel.config)
    text.source, text._kernel = whole_source(program), plan.kernel
    return text


def rounding_steps(layout: TiledLayout, comes_quantized: bool) -> str:
    """Tells what happens to x on its way to the matmul, in whole lines."""
    activations, text = layout.scheme.activations, ""
    if activations is not None and not comes_quantized:
        text = f"A kernel before it makes {activations}.\n"
    if layout.widens_x:
        how = "that kernel writes" if text else "a kernel before it writes"
        text += f"This GPU offers no block-scaled MMA, so {how} x's values in bfloat16.\n"
    return text


def _storing_sums(
    request: planner.Request, gate: str, x: Tensor, w: Weight, out_dtype: torch.dtype
) -> planner.Request:
    """Returns what `gated_linear` asks for in place of this request of inference."""
    n, lead = w.shape[-2], (request.m,)
    _, graph = graphs_of(gate, x.dtype, w._cell.text, out_dtype)
    store = Binding(graph, lead, n, (), out_dtype, Recipe(request.hardware, 0).temporary).epilogue
    return request._replace(types=request.types._replace(epilogue=store))


def _out_dtype(x: Tensor, w: Weight, given: torch.dtype | None) -> torch.dtype:
    return given or (x.dtype if x.itemsize > 1 else w.dtype)


def _layout_on(card: hardware.Hardware, w: Weight) -> TiledLayout:
    """Returns the weight's own if it serves that card. Another has yet to see the scales."""
    own, gpu = w._layout, runtime.gpu_for(w.device)
    stays = not own.scheme.is_block_scaled or (gpu is not None and gpu.hardware == card)
    if isinstance(own, TiledLayout) and stays:
        return own
    return TiledLayout.on(card, own.scheme, own.n, own.k)


def _for_scales_of(w: Weight, layout: TiledLayout) -> TiledLayout:
    """Adds what packing would find in the weight's scales."""
    scheme = layout.weight_tile.scheme
    if scheme.is_block_scaled:
        return layout
    layout = replace(layout, wide_scales=any(has_wide_scales(scheme, b) for b in w._blocks()))
    in_blocks = replace(layout, arrangement="blocks")
    if not may_have_blocks(scheme) or not has_room(in_blocks, w._source()):
        return layout
    scales = (torch.cat([rows.scales.float() for rows in matrix]) for matrix in w._matrices())
    return in_blocks if any((each != each[0, 0]).any() for each in scales) else layout


def request_of(
    card: hardware.Hardware,
    x: Tensor,
    w: Weight,
    bias: Tensor | None,
    epilogue: Function | None = None,
    operands: Sequence[Operand] = (),
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
    x_groups: int | None = None,
) -> planner.Request:
    """Returns what this call would ask the planner on that GPU, wherever the tensors are now."""
    layout = _layout_on(card, w)
    out_dtype = _out_dtype(x, w, out_dtype)
    checks.check_float("out_dtype", out_dtype)
    store = Epilogue.for_dense_rows(out_dtype, layout.n)
    if epilogue is not None:
        outline, _, folded = trace(epilogue, layout.n, lead := x.shape[:-1], operands)
        check_invariance(outline, batch_invariant)
        buffers, room = [each for each in describe(folded) if each], Recipe(card, 0).temporary
        store = Binding(parse(outline.text), lead, layout.n, buffers, out_dtype, room).epilogue
    if layout is not w._layout and not w.is_meta:
        layout = _for_scales_of(w, layout)
    m, bias_dtype = max(x.numel() // x.shape[-1], 1), None if bias is None else bias.dtype
    grouping = Grouping(len(w)) if w.dim() == 3 else None
    types = x.dtype, bias_dtype, store
    return request_for(card, layout, m, *types, batch_invariant, grouping, x_groups)
