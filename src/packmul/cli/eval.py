"""`packmul eval`."""

import json
import math
from pathlib import Path
from typing import Annotated, Any, cast

import torch
import typer
from torch import Tensor

from packmul.checkpoints import Checkpoint, Hub, Source
from packmul.checkpoints.devices import get_device
from packmul.cli import loading, options
from packmul.cli.scored import language_config, widen_on_cpu
from packmul.formats import FORMATS
from packmul.models.hf.configs import read_config
from packmul.models.hf.loading import load
from packmul.models.quality import scoring, sensitivity
from packmul.models.texts import check_ids, context_of, cut_windows, read_text, words_of
from packmul.progress import track, working
from packmul.weight import Weight

_TEXT_WINDOW = 1024
_FEWEST_TOKENS = 32
_LONGEST_TOKEN = 256  # in characters, so that only the start of a large file is tokenized
_LAYERS_SHOWN = 10
_TITLES = {
    "perplexity": ("Perplexity", "{:.2f}"),
    "reference_perplexity": ("  of the reference", "{:.2f}"),
    "perplexity_ratio": ("  ratio", "{:.3f}"),
    "kl_divergence": ("KL divergence", "{:.4f}"),
    "top_token_agreement": ("Same top token", "{:.1%}"),
}


def eval(
    model: loading.Model,
    against: Annotated[
        str | None,
        typer.Option(help="The dense model to compare with. With --format, the default is MODEL."),
    ] = None,
    text: Annotated[
        Path | None,
        typer.Option(help="A UTF-8 file to score. The default is text that the reference writes."),
    ] = None,
    tokens: Annotated[
        int, typer.Option(min=_FEWEST_TOKENS, help="How much of the text to read, from its start.")
    ] = 8192,
    window: Annotated[
        int | None,
        typer.Option(
            min=4,
            help=f"Tokens of context. Default: {_TEXT_WINDOW}, "
            f"or {scoring.SAMPLE_WINDOW} without --text.",
        ),
    ] = None,
    layers: Annotated[
        bool, typer.Option("--layers", help="Also show the layers whose rounding costs the most.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    format: Annotated[
        list[str] | None,
        typer.Option(help=f"Quantizes MODEL first: {', '.join(FORMATS)}. {options.RULES}"),
    ] = None,
    group_size: options.Groups = "auto",
    zeros: options.Zeros = False,
    activations: options.Rounding = "auto",
    activation_scale: options.RoundingScale = "auto",
    skip: options.Skip = None,
    head: options.Head = None,
    calibration: options.CalibrationText = None,
    dtype: Annotated[
        str | None,
        typer.Option(help="bf16 or fp16, to compute in. Default: fp32 on a CPU, else as stored."),
    ] = None,
    device: options.Device = None,
    against_device: Annotated[
        str | None, typer.Option(help="Another device for the reference, if both do not fit.")
    ] = None,
    revision: options.Revision = None,
    token: options.Token = None,
    cache_dir: options.CacheDir = None,
    subfolder: options.Subfolder = None,
    local_files_only: options.LocalFilesOnly = False,
) -> None:
    """Measure a model's perplexity, and how far its predictions are from the dense model's."""
    keywords = _load_keywords(format, group_size, zeros, skip, head, calibration)
    keywords |= options.parse_rounding(activations, activation_scale, calibration is not None)
    precision = None if dtype is None else options.parse_dtype("--dtype", dtype)
    is_changed = bool(format or head) or activations != "auto"
    if against is None and not is_changed:
        needs = {"--layers": layers, "--against-device": against_device, "no --text": not text}
        for option in filter(needs.get, needs):
            raise ValueError(
                f"with {option} it needs a reference: give --against DENSE, "
                "or a --format for a dense MODEL"
            )
    content = None if text is None else read_text("--text", text)
    devices = get_device(device), get_device(against_device or device)
    subject = Checkpoint(
        Source.at(model, Hub(revision, token, cache_dir, subfolder, local_files_only))
    )
    original = subject if is_changed else None
    if against is not None:
        original = Checkpoint(
            Source.at(against, Hub(None, token, cache_dir, None, local_files_only))
        )
    length = _window(window, text is not None, subject, original or subject)
    if against is not None:
        _check_tokenizers(subject, cast(Checkpoint, original))
    windows = None if content is None else _read(content, original or subject, tokens, length)

    scored = load(subject.source, devices[0], dtype=precision, **keywords)
    reference: Any = original and load(original.source, devices[1], dtype=precision)
    report: dict[str, Any] = {"model": model, "reference": original and (against or model)}
    for key, each in {"bytes": scored, "reference_bytes": reference}.items():
        if each is not None:
            report[key] = sum(parameter.nbytes for parameter in each.parameters())
            if precision is None:
                widen_on_cpu(each)
    if layers:
        sensitivity.check_comparable(scored, reference)
    if windows is None:
        with working("Sampling text"):
            windows = scoring.sample_windows(reference, tokens, length, scoring.SCORING_SEED)
    # The second token of a sample may be its random prompt, which no model could predict.
    batches = track(scoring.batched(windows), "Scoring")
    count, figures = scoring.score(scored, reference, batches, first=1 if text else 2)
    report |= {"text": text and str(text), "window": length, "predicted_tokens": count}
    for name, (value, error) in figures.items():
        report |= {name: value, f"{name}_error": error}
    if layers:
        report["layers"] = _layers(scored, reference, windows)
    if as_json:
        typer.echo(_as_json(report))
    else:
        _show(report)


def _load_keywords(
    format: list[str] | None,
    group_size: str,
    zeros: bool,
    skip: list[str] | None,
    head: str | None,
    calibration: str | None,
) -> dict[str, Any]:
    formats, groups = options.parse_formats(format), options.parse_group_size(group_size)
    if formats is None and (groups != "auto" or zeros or skip or calibration):
        raise ValueError("--group-size, --zeros, --skip and --calibration need a --format")
    keywords: dict[str, Any] = {"group_size": groups, "symmetric": not zeros, "skip": skip or ()}
    keywords["calibration"] = options.parse_calibration(calibration)
    return keywords | {"format": formats, "head": options.parse_head(head)}


def _window(given: int | None, has_text: bool, subject: Checkpoint, original: Checkpoint) -> int:
    """Returns the tokens in a window. It raises unless both models can be scored on the same."""
    configs = [language_config(checkpoint) for checkpoint in (subject, original)]
    if (ours := configs[0].vocab_size) != (theirs := configs[1].vocab_size):
        raise ValueError(
            f"{subject.source} has a vocabulary of {ours}, and {original.source} one of {theirs}; "
            "--against must name the model that it was made from"
        )
    limit = min(map(context_of, configs))
    if given and given > limit:
        raise ValueError(f"--window is {given}; the model's context holds only {limit}")
    return given or min(_TEXT_WINDOW if has_text else scoring.SAMPLE_WINDOW, limit)


def _check_tokenizers(subject: Checkpoint, original: Checkpoint) -> None:
    """Vocabularies of one size may still differ. A converter respells only a few tokens."""
    try:
        ours, theirs = (words_of(_tokenizer(each)).items() for each in (subject, original))
    except ValueError:  # a checkpoint need not have a tokenizer
        return
    if 2 * len(ours & theirs) < min(len(ours), len(theirs)):
        raise ValueError(
            f"{subject.source} and {original.source} have different tokenizers; "
            "--against must name the model that it was made from"
        )


def _tokenizer(checkpoint: Checkpoint) -> Any:
    from packmul.models.engine.generation import load_tokenizer

    return load_tokenizer(checkpoint, read_config(checkpoint))


def _read(content: str, checkpoint: Checkpoint, tokens: int, length: int) -> list[Tensor]:
    start = content[: tokens * _LONGEST_TOKEN]
    ids = torch.cat(cut_windows("--text", start, _tokenizer(checkpoint), length, _FEWEST_TOKENS))
    windows = [window for window in ids[:tokens].split(length) if len(window) > 1]
    check_ids("--text", windows, read_config(checkpoint))
    return windows


def _layers(model: Any, reference: Any, windows: list[Tensor]) -> list[dict[str, Any]]:
    batches = track(scoring.batched(windows, sensitivity.BATCH_TOKENS), "Measuring layers")
    costs = sensitivity.weight_costs(model, reference, batches)
    weights = ((name, cast(Weight, sensitivity.counterpart(model, name))) for name in costs)
    rows = [
        {
            "name": name.removesuffix(".weight").replace(".base_layer", ""),  # under an adapter
            "format": w._layout.scheme.format.name,
            "bytes": w.nbytes,
            "kl_divergence": costs[name],
        }
        for name, w in weights
    ]
    return sorted(rows, key=lambda row: row["kl_divergence"], reverse=True)


def _as_json(report: dict[str, Any]) -> str:
    """JSON has no infinity, which a broken model's perplexity may reach, so that becomes null."""
    lost = [key for key, v in report.items() if isinstance(v, float) and not math.isfinite(v)]
    return json.dumps(report | dict.fromkeys(lost), indent=2, allow_nan=False)


def _show(report: dict[str, Any]) -> None:
    rows = [["Model", f"{report['model']}, {report['bytes'] / 1e6:,.1f} MB"]]
    if report["reference"]:
        size = report["reference_bytes"] / 1e6
        rows.append(["Reference", f"{report['reference']}, {size:,.1f} MB"])
    source, count = report["text"] or "written by the reference", report["predicted_tokens"]
    rows.append(
        ["Text", f"{source}, {count:,} tokens predicted in windows of {report['window']:,}"]
    )
    for key, (title, number) in _TITLES.items():
        if key in report:
            rows.append([title, f"{number} ± {number}".format(report[key], report[f"{key}_error"])])
    options.print_table(rows, "<")
    if layers := report.get("layers"):
        total = sum(layer["kl_divergence"] for layer in layers) or 1
        rows = [["Layer", "Format", "MB", "KL divergence", "Share"]]
        for name, format, size, cost in map(dict.values, layers[:_LAYERS_SHOWN]):
            rows.append([name, format, f"{size / 1e6:.1f}", f"{cost:.4f}", f"{cost / total:.1%}"])
        typer.echo(
            f"\nThe costliest of {len(layers)} quantized layers, as estimated from gradients:"
        )
        options.print_table(rows, "<")
