"""`packmul serve`."""

from functools import partial
from typing import Annotated, Any

import torch
import typer

from packmul.checkpoints import Checkpoint, Hub, Source
from packmul.checkpoints.devices import get_device
from packmul.cli import loading, options
from packmul.models.hf.configs import model_class, read_config
from packmul.models.hf.loading import load, require_transformers


def serve(
    model: loading.Model,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Anyone who reaches it can use the model.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    format: loading.Format = None,
    group_size: options.Groups = "auto",
    activations: options.Rounding = "auto",
    activation_scale: options.RoundingScale = "auto",
    head: options.Head = None,
    calibration: options.CalibrationText = None,
    device: options.Device = None,
    attn_implementation: Annotated[
        str | None, typer.Option(help="As for transformers: sdpa, eager, ...")
    ] = None,
    continuous_batching: Annotated[
        bool, typer.Option("--continuous-batching", help="Answer requests together, not in turn.")
    ] = False,
    revision: options.Revision = None,
    token: options.Token = None,
    cache_dir: options.CacheDir = None,
    subfolder: options.Subfolder = None,
    local_files_only: options.LocalFilesOnly = False,
) -> None:
    """Serve a model with transformers' OpenAI-style server, quantizing it if it is dense."""
    quantization = loading.Quantization(
        format, group_size, activations, activation_scale, head, calibration
    )
    if not host.strip():
        raise ValueError("--host is empty; it must be an address, such as 127.0.0.1")
    target = get_device(device)
    require_transformers()
    from transformers.utils.import_utils import is_serve_available

    if not is_serve_available():
        raise ImportError("serving needs more packages: pip install 'transformers[serving]'")
    source = Source.at(model, Hub(revision, token, cache_dir, subfolder, local_files_only))
    checkpoint = Checkpoint(source)
    if not (kind := model_class(read_config(checkpoint))).can_generate():
        raise ValueError(f"{source} is a {kind.__name__}, which does not generate text")
    label, keywords = quantization.settle(checkpoint)
    build = partial(
        _load, source, target, label, attn_implementation=attn_implementation, **keywords
    )
    from packmul.integrations.serving import run_server

    run_server(model, source, build, host=host, port=port, continuous_batching=continuous_batching)


def _load(source: Source, device: torch.device, label: str, **keywords: Any) -> Any:
    model = load(source, device, **keywords)
    typer.echo(loading.describe_memory(model, Checkpoint(source), label, device), err=True)
    return model
