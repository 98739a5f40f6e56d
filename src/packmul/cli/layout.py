"""`packmul layout`."""

from pathlib import Path
from typing import Annotated

import typer

from packmul.cli import options
from packmul.layouts import pictures


def layout(
    format: options.Format = "int4",
    group_size: options.Groups = "auto",
    zeros: options.Zeros = False,
    activations: options.AnyActivations = "bf16",
    latex: Annotated[bool, typer.Option("--latex", help="Write LaTeX, not SVG.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .svg or .tex file. Default: print.")
    ] = None,
    force: options.Force = False,
) -> None:
    """Draw a packed weight tile, and which thread holds which value."""
    scheme, _ = options.parse_scheme(format, group_size, zeros, activations)
    if output is None:
        typer.echo(pictures.latex(scheme) if latex else pictures.svg(scheme), nl=False)
        return
    suffixes = (".tex",) if latex else (".svg", ".tex")
    if (suffix := output.suffix.lower()) not in suffixes:
        raise ValueError(f"--output is '{output}'; it must end in {' or '.join(suffixes)}")
    options.check_output("--output", output, force)
    draw = pictures.latex if suffix == ".tex" else pictures.svg
    output.write_text(draw(scheme), encoding="utf-8")
