"""`packmul tune`."""

from pathlib import Path
from typing import Annotated

import torch
import typer

from packmul import runtime
from packmul.checkpoints import Checkpoint, Hub, Source
from packmul.checkpoints.devices import get_device
from packmul.cli import options
from packmul.models import load
from packmul.planner import table
from packmul.tuning import tune as tuning
from packmul.weight import quantize


def tune(
    model: Annotated[str | None, typer.Argument(help="A Hugging Face hub id, or a folder.")] = None,
    shapes: Annotated[
        str | None, typer.Option("--shapes", "--shape", help="NxK,NxK,... in place of a model.")
    ] = None,
    tokens: Annotated[str, typer.Option(help="M,M,...")] = ",".join(map(str, tuning.TOKENS)),
    format: Annotated[
        str | None, typer.Option(help="For shapes or a dense model. The default is int4.")
    ] = None,
    group_size: options.Groups = "auto",
    zeros: options.Zeros = False,
    activations: Annotated[
        str | None, typer.Option(help="The type of x: bf16, fp16. Default: the model's, or bf16.")
    ] = None,
    batch_invariant: options.BatchInvariant = False,
    device: options.Device = None,
    import_: Annotated[
        Path | None, typer.Option("--import", help="First add this file to the stored table.")
    ] = None,
    export: Annotated[Path | None, typer.Option(help="Last, write the table to this file.")] = None,
    force: options.Force = False,
    revision: options.Revision = None,
    token: options.Token = None,
    cache_dir: options.CacheDir = None,
    subfolder: options.Subfolder = None,
    local_files_only: options.LocalFilesOnly = False,
) -> None:
    """Time the best few kernels for a model or for shapes, and keep the winners."""
    if model is not None and shapes is not None:
        raise ValueError("a model and --shapes are both given; choose one")
    if (model, shapes, import_, export) == (None,) * 4:
        raise ValueError("nothing to do: give a model, --shapes, --import or --export")
    counts = options.parse_counts("--tokens", tokens)
    sizes = [] if shapes is None else options.parse_shapes("--shapes", shapes)
    dtype = None if activations is None else options.parse_dtype("--activations", activations)
    groups = options.parse_group_size(group_size)
    if export is not None:
        options.check_output("--export", export, force)

    if import_ is not None:
        imported = table.read(import_)
        table.add(imported)
        typer.echo(f"Imported {len(imported.entries)} entries for {imported.gpu}")
    if (model, shapes, export) == (None,) * 3:
        return
    target = get_device(device)
    if (gpu := runtime.gpu_for(target)) is None:
        raise RuntimeError("tuning and --export need a GPU")

    results = []
    if model is not None:
        source = Source.at(model, Hub(revision, token, cache_dir, subfolder, local_files_only))
        if format is None and not Checkpoint(source).open().is_quantized:
            format = "int4"
        loaded = load(source, target, format=format, group_size=groups, symmetric=not zeros)
        results += tuning.tune(loaded, counts, dtype=dtype, batch_invariant=batch_invariant)
    for size in sizes:
        dense = torch.randn(size, dtype=dtype or torch.bfloat16, device=target)
        w = quantize(dense, format or "int4", group_size=groups, symmetric=not zeros)
        results += tuning.tune(w, counts, batch_invariant=batch_invariant)
    if results:
        _print(results)
    if export is not None:
        stored = table.stored(table.gpu_name(gpu.hardware))
        table.write(stored, export)
        typer.echo(f"Exported {len(stored.entries)} entries to {export}")


def _print(results: list[tuning.Tuned]) -> None:
    rows = [
        [
            "{}x{}".format(*each.shape),
            str(each.tokens),
            f"{1e6 * each.seconds:.1f}",
            f"{each.estimated_seconds / each.seconds - 1:.0%}",
            each.config,
        ]
        for each in results
    ]
    options.print_table([["Shape", "M", "us", "Gain", "Winner"], *rows], "<")
