"""The command line."""

import os
import sys
import warnings

import typer

from packmul.cli.bench import bench
from packmul.cli.doctor import doctor
from packmul.cli.eval import eval
from packmul.cli.explain import explain
from packmul.cli.layout import layout
from packmul.cli.quantize import quantize
from packmul.cli.run import run
from packmul.cli.serve import serve
from packmul.cli.tune import tune

app = typer.Typer(
    help="Low-bit matrix multiplication for LLM inference on NVIDIA GPUs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (run, serve, quantize, eval, bench, tune, explain, layout, doctor):
    app.command()(command)


def main() -> None:
    if not sys.stderr.isatty():  # transformers' bars follow this too, and would fill a log
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if not os.environ.get("PACKMUL_TRACEBACK"):
        warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="packmul")
    except Exception as error:
        if os.environ.get("PACKMUL_TRACEBACK"):
            raise
        expected = (ImportError, OSError, RuntimeError, TypeError, ValueError)
        kind = "" if isinstance(error, expected) else f"{type(error).__name__}: "
        typer.echo(f"error: {kind}{' '.join(str(error).split())}", err=True)
        sys.exit(1)
