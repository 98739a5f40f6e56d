"""`packmul run`."""

from typing import Annotated

import typer

from packmul.checkpoints import Checkpoint, Source
from packmul.cli.options import (
    Device,
    Groups,
    Rounding,
    RoundingScale,
    parse_group_size,
    parse_rounding,
)
from packmul.formats import FORMATS
from packmul.models.convert import describe_activations
from packmul.models.loading import get_device, load, require_transformers


def run(
    model: Annotated[str, typer.Argument(help="A Hugging Face hub id, a folder or a GGUF file.")],
    format: Annotated[
        str | None,
        typer.Option(
            help=f"For a dense model: {', '.join(FORMATS)}, or dense to compare. "
            "The default is int4."
        ),
    ] = None,
    prompt: Annotated[str, typer.Option(help="What to ask.")] = "What is the capital of France?",
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 128,
    group_size: Groups = "auto",
    activations: Rounding = "auto",
    activation_scale: RoundingScale = "auto",
    device: Device = None,
) -> None:
    """Load a language model, quantizing it if it is dense, and stream its answer to a prompt."""
    if format not in (None, "dense", *FORMATS):
        raise ValueError(f"--format is {format!r}; it must be {', '.join(FORMATS)} or dense")
    groups, keywords = parse_group_size(group_size), parse_rounding(activations, activation_scale)
    if format == "dense" and activations not in ("auto", "none"):
        raise ValueError(f"--activations is {activations!r}, which needs quantized weights")
    if not prompt.strip():
        raise ValueError("--prompt is empty; it must hold some text")
    target = get_device(device)
    require_transformers()
    from packmul.models import generation

    checkpoint = Checkpoint(Source.at(model))
    tokenizer, ids = generation.prepare(checkpoint, prompt, max_new_tokens)
    if format in (None, "dense") and checkpoint.open().is_quantized:
        if format is not None:
            raise ValueError(f"{model} is already quantized, so --format cannot be dense")
        if groups != "auto":
            raise ValueError(f"{model} is already quantized, so --group-size needs a --format")
        format, loaded = "as stored", load(model, target, **keywords)
    elif format == "dense":
        loaded = load(model, target)
    else:
        format = format or "int4"
        loaded = load(model, target, format=format, group_size=groups, **keywords)
    if rounding := describe_activations(loaded):
        format = f"{format}, {rounding}"

    # The answer alone goes to stdout, so that it can be piped.
    answer = generation.generate(
        loaded, tokenizer, ids, max_new_tokens, lambda text: typer.echo(text, nl=False)
    )
    typer.echo()
    before, after = generation.weight_bytes(loaded)
    rate = f", then {answer.tokens_per_second:.1f} tokens/s" if answer.tokens_per_second else ""
    typer.echo(
        f"\nMemory: {before / 1e6:,.1f} MB of weights before, {after / 1e6:,.1f} MB after "
        f"({format}, on {target})\n"
        f"Speed:  {answer.new_tokens} tokens, first in {answer.first_token_seconds:.2f} s{rate}",
        err=True,
    )
