"""The command `packmul bench`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer

from packmul.bench.measure import describe, measure, random_weight
from packmul.bench.peers import DENSE, OURS
from packmul.bench.plot import check_plot
from packmul.bench.plot import plot as draw
from packmul.bench.results import Results
from packmul.checkpoints.devices import get_device
from packmul.cli import options
from packmul.progress import track

_COMMAND = "packmul bench"
_DEFAULTS = {  # shapes and tokens: on a GPU, the four projections of Llama-3-8B
    "cuda": ("6144x4096,4096x4096,28672x4096,4096x14336", "1,8,16,32,64,128,256,512,1024,4096"),
    "cpu": ("4096x4096", "1,8"),
}


def bench(
    shapes: Annotated[
        str | None, typer.Option("--shapes", "--shape", help="NxK,NxK,... Default: Llama-3-8B's.")
    ] = None,
    tokens: Annotated[str | None, typer.Option(help="M,M,... Default: 1 to 4096.")] = None,
    format: options.Format = "int4",
    device: options.Device = None,
    plot: Annotated[Path | None, typer.Option(help="Draw speed against M: svg, png, pdf.")] = None,
    save: Annotated[Path | None, typer.Option(help="Write every timing as JSON.")] = None,
    load: Annotated[Path | None, typer.Option(help="Show a saved run; measure nothing.")] = None,
    force: options.Force = False,
) -> None:
    """Time packmul beside dense bf16 and every peer that is installed."""
    for option, path in (("--plot", plot), ("--save", save)):
        if path is not None:
            options.check_output(option, path, force)
    if plot is not None:
        check_plot(plot)
    if load is None:
        results = _run(shapes, tokens, format, get_device(device))
    else:
        results = Results.load(load, _COMMAND)
    if save is not None:
        results.save(save)

    formats, sizes = (", ".join(results.values(label)) for label in ("format", "shape"))
    typer.echo(f"{formats} on {results.setup['device']}: microseconds a call, and speed-ups")
    typer.echo(f"Geometric means over {sizes}")
    for mode in results.modes:
        typer.echo(f"\n{mode.capitalize()}" if len(results.modes) > 1 else "")
        options.print_table(_table(results, mode))
    if plot is not None:
        draw(results, plot)


def _table(results: Results, mode: str) -> list[list[str]]:
    rivals = {"over dense": [DENSE]}
    if peers := [name for name in results.names if name not in (OURS, DENSE)]:
        rivals["over the best peer"] = peers
    rows = [["M", *results.names, *rivals]]
    for m in sorted(results.values("m")):
        mean = partial(results.where(m=m).mean, mode)
        texts = [f"{mean(name):.1f}" for name in results.names]
        texts += [f"{mean(*names) / mean(OURS):.2f}" for names in rivals.values()]
        rows.append([str(m), *(text.replace("nan", "-") for text in texts)])
    return rows


def _run(shapes: str | None, tokens: str | None, format: str, device: torch.device) -> Results:
    usual_shapes, usual_tokens = _DEFAULTS[device.type]
    sizes = options.parse_shapes("--shapes", usual_shapes if shapes is None else shapes)
    counts = options.parse_counts("--tokens", usual_tokens if tokens is None else tokens)
    with torch.no_grad():
        cells = [
            cell
            for n, k in track(sizes, "Timing")
            for cell in measure(random_weight(n, k, format, device), format, counts)
        ]
    return Results(_COMMAND, describe(device), cells)
