"""Checks packmul against llama.cpp, on files that llama-quantize makes of a small Llama.

For each type, every weight must equal what llama-quantize turns it back into, bit for bit, and the
logits after a prompt must be those that llama.cpp computes from these values. llama.cpp's programs
must be on the PATH.
"""

import argparse
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import packmul as pm
from benchmarks import llama_gguf
from benchmarks.harness import Benchmark, print_table, text
from packmul.bench.results import Cell, Results

PROMPT = "The quickest way from Paris to London is"
TOLERANCE = 0.01  # of the largest logit; llama.cpp keeps keys and values in float16


def write_dense(name: str, path: Path) -> None:
    """Writes a Llama with SmolLM's tokenizer. conda-forge's llama.cpp comes without a converter."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, config = AutoTokenizer.from_pretrained(name), model.config
    writer = llama_gguf.begin(path, config)
    words = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    added, types = tokenizer.get_added_vocab(), gguf.TokenType
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(words)
    writer.add_token_types([types.CONTROL if word in added else types.NORMAL for word in words])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)
    tensors = {key: parameter.detach() for key, parameter in model.named_parameters()}
    for key, values in tensors.items():
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # RoPE's pairs become adjacent
            halves = values.unflatten(0, (-1, 2, config.head_dim // 2))
            tensors[key] = halves.transpose(1, 2).flatten(0, 2)
    llama_gguf.finish(writer, config, tensors.items())


def call(*command: object, env: dict[str, str] | None = None) -> str:
    """Runs a program, and returns what it printed."""
    words = [*map(str, command)]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", env=env)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def check(kind: str, dense: Path, down: bool) -> Cell:
    folder = dense.parent
    packed, decoded = folder / f"{kind}.gguf", folder / "decoded.gguf"
    options, mix = (["--tensor-type", f"ffn_down={kind.lower()}"], "Q8_0") if down else ([], kind)
    call("llama-quantize", *options, dense, packed, mix)
    call("llama-quantize", "--allow-requantize", packed, decoded, "F32")
    ours, theirs = pm.load_weights(packed), pm.load_weights(decoded)
    weights = {name: weight for name, weight in ours.items() if isinstance(weight, pm.Weight)}
    equal = sum(weight.dequantize().equal(theirs[name]) for name, weight in weights.items())
    stored = [each for each in gguf.GGUFReader(packed).tensors if len(each.shape) == 2]
    types = ", ".join(sorted({tensor.tensor_type.name for tensor in stored}))
    growth = sum(w.nbytes for w in weights.values()) / sum(tensor.n_bytes for tensor in stored)

    call("llama-debug", "-m", decoded, "-p", PROMPT, "--save-logits", "--logits-output-dir", folder)
    ids = torch.from_numpy(np.fromfile(folder / "llamacpp-decoded-tokens.bin", np.int32))
    expected = torch.from_numpy(np.fromfile(folder / "llamacpp-decoded.bin", np.float32))
    found = pm.load(packed, "cpu", dtype=torch.float32)(ids[None].long()).logits[0, -1]
    error = float((found - expected).abs().max() / expected.abs().max())
    counts = {"equal": equal, "packed": len(weights), "stored": len(stored)}
    file = f"{kind} in `ffn_down`" if down else kind
    return Cell(file, {"types": types}, counts | {"growth": growth, "error": error})


def measure(options: argparse.Namespace) -> Iterator[Cell]:
    options.setup["model"] = options.model
    with TemporaryDirectory() as folder:
        write_dense(options.model, dense := Path(folder, "dense.gguf"))
        for kind in options.types:
            cell = check(kind, dense, options.down)
            equal, packed, stored, _, error = cell.figures.values()
            if not (equal == packed == stored and error < TOLERANCE):
                options.failures.append(f"packmul and llama.cpp disagree on {kind}")
            yield cell


def show(results: Results) -> None:
    rows = []
    for file, case, figures in results.cells:
        equal = f"{figures['equal']:.0f} of {figures['packed']:.0f}"
        rows.append(
            [file, case["types"], equal, text(figures["growth"]), f"{figures['error']:.2%}"]
        )
    titles = ["File", "Its matrices", "Equal", "Size against the file's", "Error of logits"]
    print_table(titles, rows, labels=2)


def main() -> None:
    benchmark = Benchmark("llama_cpp", __doc__, "cpu")
    benchmark.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    benchmark.add_argument("--types", nargs="+", default=["Q2_K", "Q3_K_M", "IQ4_XS", "Q4_K_M"])
    benchmark.add_argument(
        "--down", action="store_true", help="give ffn_down the type, others Q8_0"
    )
    benchmark.run(measure, show)


if __name__ == "__main__":
    main()
