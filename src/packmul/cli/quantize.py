"""`packmul quantize`."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from shutil import copyfile
from typing import Annotated

import typer

from packmul.checkpoints import Checkpoint, Hub, Source
from packmul.checkpoints.companions import companions, outdated
from packmul.checkpoints.reading import ADAPTER_CONFIG
from packmul.checkpoints.staging import check_target, staged
from packmul.cli import engines, options, sizing
from packmul.cli.loading import INT4_ADVICE
from packmul.formats import FORMATS
from packmul.models.calibration.data import Calibration
from packmul.models.conversion.quantize import describe_activations
from packmul.models.hf.configs import read_config
from packmul.models.hf.loading import load, require_transformers
from packmul.models.hf.saving import write_model
from packmul.models.quality.budget import mean_bits


def quantize(
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")],
    out: Annotated[Path, typer.Argument(help="The folder to write.")],
    format: Annotated[
        list[str] | None,
        typer.Option(
            help=f"{', '.join(FORMATS)}. Default, for a dense model: int4. {options.RULES}"
        ),
    ] = None,
    bits: Annotated[
        float | None,
        typer.Option(
            help="In place of --format: the mean bits of a weight, scales included. It measures "
            "the layers, and gives more to those that need them. With --head auto, the head too."
        ),
    ] = None,
    group_size: options.Groups = "auto",
    zeros: options.Zeros = False,
    activations: options.Rounding = "auto",
    activation_scale: options.RoundingScale = "auto",
    skip: options.Skip = None,
    head: options.Head = None,
    calibration: options.CalibrationText = None,
    device: options.Device = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a checkpoint in OUT.")] = False,
    revision: options.Revision = None,
    token: options.Token = None,
    cache_dir: options.CacheDir = None,
    subfolder: options.Subfolder = None,
    local_files_only: options.LocalFilesOnly = False,
) -> None:
    """Quantize a model and save it, as compressed-tensors if that can hold the format."""
    formats = options.parse_formats(format)
    keywords = options.parse_rounding(activations, activation_scale, calibration is not None)
    data = options.parse_calibration(calibration)
    keywords["head"] = head if head == "auto" else options.parse_head(head)
    sizing.check_options(bits, formats, head)
    hub = Hub(revision, token, cache_dir, subfolder, local_files_only)
    groups, source = options.parse_group_size(group_size), Source.at(model, hub)
    if out.expanduser().resolve() == Path(source.place).resolve():
        raise ValueError(f"OUT is the folder of {model}, whose weights would be lost")
    target = check_target(out, force, "--force")
    replaced = {target / name for name in outdated(target, tokenizer=False, settings=False)}
    if any(path.resolve() in replaced for path in Path(source.place).glob("*.safetensors")):
        raise ValueError(f"the weights of {model} are links into OUT, and would be lost")
    checkpoint = Checkpoint(source)
    if formats is None and (bits is not None or not checkpoint.open().is_quantized):
        formats = "int4"
    if formats is None and head is None:
        raise ValueError(
            f"{model} is already quantized; give a --format to quantize it again, or a --head "
            "alone to keep its other layers"
        )
    if head is None and checkpoint.gguf is not None:
        keywords["head"] = "dense"  # as no other engine would read them in a GGUF's types
    usual = engines.usual_groups(formats, keywords, checkpoint) if groups == "auto" else None
    spared = engines.dense_parts(formats, usual, skip or [], checkpoint) if formats else []
    groups, skip = usual if groups == "auto" else groups, [*(skip or ()), *spared]
    keywords |= {"group_size": groups, "symmetric": not zeros, "skip": skip}
    files = companions(source, target)
    # An adapter in the folder is among those files, so it stays out of the weights.
    source = replace(source, adapted=False)
    keywords["format"] = formats
    label = options.describe_formats(formats) if formats else "as stored"
    if bits is not None:
        if data is not None:
            _check_text(data, checkpoint)
        chosen = sizing.choose_widths(source, device, bits, keywords)
        keywords |= sizing.as_keywords(chosen)
        label = f"{mean_bits(chosen):.2f} bits a weight"
        typer.echo(sizing.summary(chosen))
    loaded = load(source, device, calibration=data, **keywords)
    with staged(target, outdated(target, tokenizer=True, settings=True)) as stage:
        for name, path in files.items():
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            copyfile(path, stage / name)
        if _holds_a_tokenizer(checkpoint):
            from packmul.models.engine.generation import load_tokenizer

            load_tokenizer(checkpoint, loaded.config).save_pretrained(stage)
        from packmul.models.hf.coverage import draft_layers

        written = write_model(loaded, stage, target, draft_layers(loaded, checkpoint.open().items))
    kinds = {None: "dense", "packmul": "in packmul's own format"}
    label += "" if data is None else ", calibrated"
    label += f", {keywords['head']} head" if head else ""
    if rounding := describe_activations(loaded):
        label = f"{label}, {rounding}"
    kind = kinds.get(written.method, f"as {written.method}")
    typer.echo(f"Wrote {out}: {label}, {written.size / 1e6:,.1f} MB, {kind}")
    opening = engines.that_open(written, loaded, has_adapter=Path(ADAPTER_CONFIG) in files)
    typer.echo(f"Opens in: {', '.join(opening)}")
    if spared:
        names = dict.fromkeys(re.sub(r"\.[0-9]+\.", ".*.", name) for name in spared)
        typer.echo(f"Left dense for vLLM: {', '.join(names)}")
    if keywords["format"] == "int4" and data is None:
        typer.echo(INT4_ADVICE, err=True)


def _check_text(data: Calibration, checkpoint: Checkpoint) -> None:
    """Refuses a bad text now, as `load` would only after the layers have been measured."""
    require_transformers()
    from packmul.models.engine.generation import load_tokenizer

    config = read_config(checkpoint)
    data.tokenized(partial(load_tokenizer, checkpoint, config), config)


def _holds_a_tokenizer(checkpoint: Checkpoint) -> bool:
    kind = checkpoint.gguf and checkpoint.gguf.metadata.get("tokenizer.ggml.model")
    return kind not in (None, "none", "no_vocab")
