"""`explain`: what a call would run, and why."""

from collections.abc import Sequence

import torch
from torch import Tensor

from packmul import hardware, planner, runtime
from packmul.epilogues.matching import Function, Operand
from packmul.kernels import Compiled, Epilogue, Types
from packmul.kernels.epilogue import RUN_CHANNELS
from packmul.kernels.fused import FusedEpilogue
from packmul.layouts.factors import has_wide_scales
from packmul.layouts.records import RecordLayout
from packmul.ops import cpu
from packmul.ops.bindings import check_invariance
from packmul.ops.fused import fused_types
from packmul.ops.linear import autocast
from packmul.ops.strides import lies_aligned, padded
from packmul.planner.report import report, whole_source
from packmul.weight import Weight, checks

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
    batch_invariant: bool = False,
    config: str | None = None,
    arch: str | None = None,
) -> Explanation:
    """Tells what `linear` runs for the same arguments. Needs no GPU.

    Args:
        arch: Plans for a typical card of this architecture, such as `"sm_80"`. The default is the
            weight's GPU, or `"sm_90"` if it is on none.
    """
    checks.check_weight("w", w)
    layout, k = w._layout, w.shape[1]
    if not checks.check_dense("x", x).dim() or x.shape[-1] != k:
        raise ValueError(f"x has shape {list(x.shape)}; for this weight it must be [..., {k}]")
    x = autocast(x)
    checks.check_float("x.dtype", x.dtype)
    checks.check_flag("batch_invariant", batch_invariant)
    if bias is not None:
        checks.check_operand("bias", checks.check_dense("bias", bias), [layout.n], bias.device)
    if not isinstance(operands, tuple | list):
        raise TypeError(f"operands is a {type(operands).__name__}; it must be a tuple")
    if config is not None and not isinstance(config, str):
        raise TypeError(f"config is {config!r}; it must be a string from explain, or None")
    gpu = runtime.gpu_for(w.device)
    if gpu is None or arch is not None:
        card = hardware.named(DEFAULT_ARCH if arch is None else arch)
    else:
        card = gpu.hardware

    m, preface = x.numel() // k, ""
    if w._order is not None:
        preface = f"Act-order: torch first gathers x into the {layout.k} stored columns.\n"
    elif m and not lies_aligned(x, k):
        preface = "x is first copied, as its rows are not dense and 16-byte aligned.\n"
    tensors = [each for each in (x, bias, *operands) if isinstance(each, Tensor)]
    unfused = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    if epilogue is not None and unfused:
        preface += "An argument requires grad, so the epilogue runs in torch, after this kernel.\n"
    if gpu is None and w.device.type == "cpu":
        sums = torch.float32 if epilogue else out_dtype or x.dtype
        aten = cpu.uses_aten(layout, x.dtype, sums, m, batch_invariant)
        how = "ATen's packed kernel" if aten else "weights decoded a block at a time"
        preface += f"On the CPU this runs with {how}. On a GPU it would be:\n\n"
    if x.dtype == torch.float32:
        if gpu is not None:
            raise TypeError(f"x.dtype is {x.dtype}; on a GPU it must be torch.float16 or bfloat16")
        x = torch.empty(x.shape, dtype=torch.bfloat16, device="meta")

    types = types_for(x, w, bias, epilogue, operands, out_dtype)
    if isinstance(types.epilogue, FusedEpilogue):
        check_invariance(types.epilogue.formula.graph.keeps_tokens_apart, batch_invariant)
        if unfused:
            types = types_for(x, w, bias, None, (), torch.float32)
    request = planner.Request(card, types, max(m, 1), layout.n, padded(layout.k), batch_invariant)
    plan = planner.plan(request, config)
    summary, program = preface + report(request, plan), plan.kernel.program()
    text = Explanation(f"{summary}\n\n{program.source}")
    text.summary, text.config = summary, str(plan.kernel.config)
    text.source, text._kernel = whole_source(program), plan.kernel
    return text


def types_for(
    x: Tensor,
    w: Weight,
    bias: Tensor | None,
    epilogue: Function | None,
    operands: Sequence[Operand],
    out_dtype: torch.dtype | None = None,
) -> Types:
    """What a GPU's kernel for this call is compiled for, wherever the tensors are now."""
    layout = w._layout
    if epilogue is not None or len(operands):
        types = fused_types(x, w, bias, epilogue, operands, out_dtype)
    else:
        out_dtype = x.dtype if out_dtype is None else out_dtype
        checks.check_float("out_dtype", out_dtype)
        plain = Epilogue(out_dtype, aligned=layout.n % RUN_CHANNELS == 0)
        bias_dtype = x.dtype if bias is None else bias.dtype
        types = Types(layout.scheme, x.dtype, bias_dtype, plain, layout.wide_scales)
    if isinstance(layout, RecordLayout) or w.is_meta:
        return types
    wide = any(has_wide_scales(layout.scheme, block) for block in w._blocks())
    return types._replace(wide_scales=wide)
