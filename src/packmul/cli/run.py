"""`packmul run`."""

import math
from typing import TYPE_CHECKING, Annotated, Any

import typer

from packmul.checkpoints import Checkpoint, Hub, Source
from packmul.cli import loading, options
from packmul.cli.team import Team, joining
from packmul.models.hf.loading import load, require_transformers

if TYPE_CHECKING:
    from packmul.models.engine.generation import Answer, Message, Prompter, Writer


def run(
    model: loading.Model,
    format: loading.Format = None,
    prompt: Annotated[
        str | None, typer.Option(help="What to ask. Without it, each line of input is a message.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 128,
    system: Annotated[str | None, typer.Option(help="A system message, for every answer.")] = None,
    temperature: Annotated[
        float | None, typer.Option(help="Sample at this temperature. Without it, or at 0: greedy.")
    ] = None,
    top_p: Annotated[
        float | None, typer.Option(help="Sample from the likeliest tokens that add up to this.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampled answers repeat.")] = None,
    group_size: options.Groups = "auto",
    activations: options.Rounding = "auto",
    activation_scale: options.RoundingScale = "auto",
    head: options.Head = None,
    calibration: options.CalibrationText = None,
    device: options.Device = None,
    compile: Annotated[
        bool,
        typer.Option("--compile", help="Compile the layers that have no fused step, and prompts."),
    ] = False,
    fused_all_reduce: Annotated[
        bool, typer.Option("--fused-all-reduce", help="Under torchrun, sum inside the matmuls.")
    ] = False,
    revision: options.Revision = None,
    token: options.Token = None,
    cache_dir: options.CacheDir = None,
    subfolder: options.Subfolder = None,
    local_files_only: options.LocalFilesOnly = False,
) -> None:
    """Load a language model, quantizing it if it is dense, and answer a prompt or chat.

    Under torchrun, the ranks share the model.
    """
    quantization = loading.Quantization(
        format, group_size, activations, activation_scale, head, calibration
    )
    if prompt is not None and not prompt.strip():
        raise ValueError("--prompt is empty; it must hold some text")
    sampling = _sampling(temperature, top_p, seed)
    require_transformers()
    from packmul.models.engine import generation

    with joining(device) as team:
        if fused_all_reduce and team.group is None:
            raise ValueError("--fused-all-reduce needs ranks; start packmul with torchrun")
        hub = Hub(revision, token, cache_dir, subfolder, local_files_only)
        checkpoint = Checkpoint(Source.at(model, hub))
        prompter = generation.Prompter(checkpoint, max_new_tokens, system)
        ids = None if prompt is None else prompter.encode([{"role": "user", "content": prompt}])
        label, keywords = quantization.settle(checkpoint)
        sharing: dict[str, Any] = {"group": team.group, "fused_all_reduce": fused_all_reduce}
        loaded = load(checkpoint.source, team.device, **keywords, **sharing)
        if compile:
            _check_adapters(loaded, checkpoint)
        memory = loading.describe_memory(loaded, checkpoint, label, team)
        writer = generation.Writer(loaded, prompter.tokenizer, compile, **sampling)
        team.seed(seed)
        if ids is None:
            team.note(f"{memory}\n/clear starts anew, and /exit or Ctrl-D ends the chat.")
            _chat(team, prompter, writer)
        else:
            answer = writer.answer(ids, max_new_tokens, team.write)
            team.write("\n")
            team.note(f"\n{memory}\n{_speed(answer)}")
        writer.decoder.release()  # or NCCL would wait for its graph


def _sampling(temperature: float | None, top_p: float | None, seed: int | None) -> dict[str, float]:
    """Returns transformers' options, of which there are none for greedy decoding."""
    if temperature is not None and not 0 <= temperature < math.inf:
        raise ValueError(f"--temperature is {temperature}; it must be 0 or a positive number")
    if top_p is not None and not 0 < top_p <= 1:
        raise ValueError(f"--top-p is {top_p}; it must be above 0, and at most 1")
    if seed is not None and not 0 <= seed < 2**64:
        raise ValueError(f"--seed is {seed}; it must be from 0 to 2**64 - 1")
    given = {"temperature": temperature, "top_p": top_p}
    return {} if temperature == 0 else {k: v for k, v in given.items() if v is not None}


def _check_adapters(model: Any, checkpoint: Checkpoint) -> None:
    for config in getattr(model, "peft_config", {}).values():
        if (kind := config.peft_type.value) != "LORA":
            raise ValueError(
                f"{checkpoint.source} holds an adapter of type {kind}, and packmul compiles only "
                "LoRA; omit --compile"
            )


def _chat(team: Team, prompter: "Prompter", writer: "Writer") -> None:
    messages: list[Message] = []
    while (line := team.read()) not in (None, "/exit"):
        if line == "/clear":
            messages = []
        elif line:
            try:
                kept, ids = prompter.fit([*messages, {"role": "user", "content": line}])
            except ValueError as error:
                team.note(f"error: {error}")
                continue
            if len(kept) <= len(messages):
                team.note("The oldest messages no longer fit the model's context.")
            answer = writer.answer(ids, prompter.max_new_tokens, team.write)
            messages = [*kept, {"role": "assistant", "content": answer.text}]
            team.write("\n")
            team.note(_speed(answer))


def _speed(answer: "Answer") -> str:
    rate = f", then {answer.tokens_per_second:.1f} tokens/s" if answer.tokens_per_second else ""
    first = f"first in {answer.first_token_seconds:.2f} s"
    return f"Speed:  {answer.new_tokens} tokens, {first}{rate} ({answer.method})"
