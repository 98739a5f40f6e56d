"""`packmul explain`."""

from typing import Annotated

import torch
import typer

from packmul import hardware, planner, runtime
from packmul.checkpoints.devices import get_device
from packmul.cli import options
from packmul.kernels import Epilogue
from packmul.kernels.sources import whole_source
from packmul.layouts.tiles import TiledLayout
from packmul.ops.explain import DEFAULT_ARCH, rounding_steps
from packmul.ops.gradients import gradient_type
from packmul.ops.matmul import backward_request, request_for
from packmul.planner.report import report
from packmul.selfcheck import verdicts


def explain(
    shape: Annotated[str, typer.Option(help="The weight's, as NxK.")],
    tokens: Annotated[str, typer.Option(help="M.")] = "1",
    format: options.Format = "int4",
    group_size: options.Groups = "auto",
    zeros: options.Zeros = False,
    activations: options.AnyActivations = "bf16",
    arch: Annotated[
        str | None,
        typer.Option(help=f"{', '.join(hardware.NAMED)}. Default: this GPU, or {DEFAULT_ARCH}."),
    ] = None,
    batch_invariant: options.BatchInvariant = False,
    backward: Annotated[
        bool, typer.Option("--backward", help="Explain the gradient of x, dy @ W.")
    ] = False,
    config: Annotated[str | None, typer.Option(help="Explain this configuration.")] = None,
    source: Annotated[bool, typer.Option("--source", help="Print the CUDA source.")] = False,
    ptx: Annotated[bool, typer.Option("--ptx", help="Print the PTX.")] = False,
) -> None:
    """Show the kernel that a matmul would get, and why. Needs no GPU."""
    if source and ptx:
        raise ValueError("--source and --ptx are both given; choose one")
    if backward and batch_invariant:
        raise ValueError("--batch-invariant covers only the forward pass; omit it with --backward")
    shapes = options.parse_shapes("--shape", shape)
    counts = options.parse_counts("--tokens", tokens)
    if len(shapes) * len(counts) > 1:
        raise ValueError("explain takes one --shape and one count of --tokens")
    [(n, k)], [m] = shapes, counts
    scheme, dtype = options.parse_scheme(format, group_size, zeros, activations)
    gpu = runtime.gpu_for(get_device(None)) if arch is None and torch.cuda.is_available() else None
    if gpu:
        verdicts.settle(gpu, scheme)  # as a weight would
    card = gpu.hardware if gpu else hardware.named(DEFAULT_ARCH if arch is None else arch)

    epilogue = Epilogue.for_dense_rows(dtype, k if backward else n)
    layout = TiledLayout.on(card, scheme, n, k)
    if backward:
        preface = "This is dy @ W, so N and K have traded places, and x stands for dy.\n"
        request = backward_request(card, layout, m, gradient_type(layout, dtype), epilogue)
    else:
        preface = rounding_steps(layout, comes_quantized=False)
        request = request_for(card, layout, m, dtype, None, epilogue, batch_invariant)
    plan = planner.plan(request, config)
    if source:
        typer.echo(whole_source(plan.kernel.program()))
    elif ptx:
        typer.echo(plan.kernel.binary().ptx)
    else:
        typer.echo(preface + report(request, plan))
