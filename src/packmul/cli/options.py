"""Options that several commands share."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from packmul.formats import FORMATS, GroupSize, IntegerFormat, Scheme, get_activations, get_format
from packmul.formats.activations import ACTIVATION_KINDS, get_static_scale
from packmul.models.calibration.data import SELF, Calibration
from packmul.models.texts import read_text
from packmul.weight.checks import MAX_DIMENSION
from packmul.weight.create import make_scheme

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_ALIASES = {"bfloat16": "bf16", "float16": "fp16"}
_ROUNDINGS = ", ".join(ACTIVATION_KINDS)

Format = Annotated[str, typer.Option(help=f"{', '.join(FORMATS)}.")]
RULES = "Rules mix formats, and the first match wins: down_proj=int8,int4."
Head = Annotated[
    str | None,
    typer.Option(
        help="A format, such as int8, for the output layer and a tied embedding; or dense."
    ),
]
Groups = Annotated[str, typer.Option(help="auto, row, or a multiple of 16.")]
Zeros = Annotated[bool, typer.Option("--zeros", help="Give each group a zero point.")]
Skip = Annotated[list[str] | None, typer.Option(help="A module to leave dense. May be repeated.")]
AnyActivations = Annotated[
    str, typer.Option(help=f"The type of x: {', '.join(_DTYPES)}, {_ROUNDINGS}.")
]
Rounding = Annotated[
    str,
    typer.Option(
        help=f"{_ROUNDINGS}: rounds each layer's input. none keeps 16 bits; auto is as stored."
    ),
]
RoundingScale = Annotated[
    str,
    typer.Option(
        help="With fp8, int8 or nvfp4: auto, token, group, one number for all layers, or static "
        "to have --calibration measure one for each."
    ),
]
CalibrationText = Annotated[
    str | None,
    typer.Option(
        metavar="FILE|self",
        help="Quantize for the text in a UTF-8 file. With self, the model samples its own.",
    ),
]
BatchInvariant = Annotated[
    bool, typer.Option("--batch-invariant", help="Give a token the same bits in any batch.")
]
Force = Annotated[bool, typer.Option("--force", help="Overwrite files that exist.")]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N. The default is a GPU if there is one.")
]
Revision = Annotated[str | None, typer.Option(help="A branch, a tag or a commit on the hub.")]
Token = Annotated[
    str | None, typer.Option(help="For the hub. Other users can see it here; prefer HF_TOKEN.")
]
CacheDir = Annotated[Path | None, typer.Option(help="Where to keep the hub's files.")]
Subfolder = Annotated[str | None, typer.Option(help="The model's folder inside MODEL.")]
LocalFilesOnly = Annotated[
    bool, typer.Option("--local-files-only", help="Use the cache, and download nothing.")
]


def parse_formats(texts: list[str] | None, *others: str) -> str | dict[str, str] | None:
    """Reads `--format`: a name, or rules such as `down_proj=int8,int4`, in one option or several.

    `others` are further names that the command takes, but not in a rule.
    """
    if not texts:
        return None
    text = ",".join(texts)
    if text in (*FORMATS, *others):
        return text
    rules: dict[str, str] = {}
    for rule in text.split(","):
        pattern, sign, format = (part.strip() for part in rule.rpartition("="))
        if format not in FORMATS or (sign and not pattern):
            raise ValueError(
                f"--format is {text!r}; it must be one of {', '.join([*FORMATS, *others])}, "
                "or rules as in down_proj=int8,int4"
            )
        if (pattern := pattern or "*") in rules:
            raise ValueError(f"--format is {text!r}, which has two formats for {pattern}")
        rules[pattern] = format
    return rules


def parse_head(text: str | None) -> str | None:
    if text not in (None, *FORMATS, "dense"):
        raise ValueError(f"--head is {text!r}; it must be one of {', '.join(FORMATS)}, dense")
    return text


def describe_formats(format: str | Mapping[str, str]) -> str:
    """Returns a name or a mixed recipe as `--format` takes it."""
    if isinstance(format, str):
        return format
    return ",".join(name if key == "*" else f"{key}={name}" for key, name in format.items())


def parse_group_size(text: str) -> GroupSize:
    if text in ("auto", "row"):
        return "auto" if text == "auto" else None
    if not (size := _count(text)) or size % 16:
        raise ValueError(f"--group-size is {text!r}; it must be auto, row or a multiple of 16")
    return size


def parse_dtype(option: str, text: str, *others: str) -> torch.dtype:
    if (name := _ALIASES.get(text, text)) not in _DTYPES:
        names = ", ".join([*_DTYPES, *others])
        raise ValueError(f"{option} is {text!r}; it must be one of {names}")
    return _DTYPES[name]


def parse_calibration(text: str | None) -> Calibration | None:
    if text is None:
        return None
    if text == SELF:
        return Calibration("--calibration")
    return Calibration(f"--calibration {text}", read_text("--calibration", text))


def parse_rounding(activations: str, scale: str, is_calibrated: bool = False) -> dict[str, Any]:
    """Returns `load`'s keywords for `--activations` and `--activation-scale`."""
    if activations not in ("auto", "none", *ACTIVATION_KINDS):
        raise ValueError(f"--activations is {activations!r}; it must be auto, none, {_ROUNDINGS}")
    if scale != "auto" and activations in ("auto", "none"):
        raise ValueError(
            f"--activation-scale is {scale!r}, which needs --activations fp8, int8 or nvfp4"
        )
    value: str | float = scale
    if scale == "static" and not is_calibrated:
        raise ValueError("--activation-scale is 'static', which needs --calibration to measure it")
    if scale not in ("auto", "token", "group", "static"):
        try:
            value = get_static_scale("", float(scale)).item()
        except ValueError:
            raise ValueError(
                f"--activation-scale is {scale!r}; "
                "it must be auto, token, group, static or a positive number"
            ) from None
    name = None if activations == "none" else activations
    return {"activations": name, "activation_scale": value}


def parse_scheme(
    format: str, group_size: str, zeros: bool, activations: str
) -> tuple[Scheme, torch.dtype]:
    """Returns a weight's scheme, and the dtype of x before the weight rounds it."""
    if activations in ACTIVATION_KINDS:
        dtype, kind = torch.bfloat16, get_activations(activations)[0]
    else:
        dtype, kind = parse_dtype("--activations", activations, *ACTIVATION_KINDS), None
    if zeros and not isinstance(get_format(format), IntegerFormat):
        raise ValueError(f"--zeros is given, but {format} is no integer format")
    groups = parse_group_size(group_size)
    return make_scheme(format, groups, dtype, not zeros, activations=kind), dtype


def parse_counts(option: str, text: str) -> list[int]:
    counts = [_count(word) for word in text.split(",")]
    if not all(counts):
        raise ValueError(
            f"{option} is {text!r}; it must hold numbers from 1 to {MAX_DIMENSION}, as in 1,16"
        )
    return list(dict.fromkeys(counts))


def parse_shapes(option: str, text: str) -> list[tuple[int, int]]:
    pairs = [word.lower().partition("x") for word in text.split(",")]
    shapes = [(_count(n), _count(k)) for n, _, k in pairs]
    if not all(n and k for n, k in shapes):
        raise ValueError(
            f"{option} is {text!r}; a shape must be NxK, as in 4096x14336, "
            f"with sides from 1 to {MAX_DIMENSION}"
        )
    return list(dict.fromkeys(shapes))


def check_output(option: str, path: Path, force: bool) -> None:
    """Comes before the work, so that none is wasted."""
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"{option} is '{path}'; it must name a file in a folder that exists")
    if path.exists() and not force:
        raise ValueError(f"{option} is '{path}', which exists; --force overwrites it")


def print_table(rows: list[list[str]], align: str = ">") -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{cell:{align}{width}}" for cell, width in zip(row, widths, strict=True))
        typer.echo("  ".join(cells).rstrip())


def _count(word: str) -> int:
    """Returns 0 for anything that is no size."""
    return int(word) if re.fullmatch(r" *[0-9]{1,10} *", word) and int(word) <= MAX_DIMENSION else 0
