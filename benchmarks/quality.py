"""Measures size and quality: packmul's recipes beside llama.cpp's files and llm-compressor's GPTQ.

Each checkpoint is made by its own tool, and scored by `packmul eval` on the first tokens of a text.
Those that take calibration text all get the same tokens, from the middle of that text on.
llama.cpp's programs must be on the PATH.
"""

import argparse
import hashlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from benchmarks.harness import Benchmark, print_table, text
from benchmarks.llama_cpp import call, write_dense
from packmul.bench.results import Cell, Results

PACKMUL = (sys.executable, "-m", "packmul")
Maker = Callable[[Path, argparse.Namespace], None]

WINDOW = 512  # of the peers' calibration; it is llama-imatrix's default


def ours(flags: str, calibration: str, out: Path, options: argparse.Namespace) -> None:
    given = {"self": "self", "text": options.calibration}
    more = ["--calibration", given[calibration]] if calibration in given else []
    call(
        *PACKMUL, "quantize", options.model, out, *flags.split(), *more, "--device", options.device
    )


def gptq(out: Path, options: argparse.Namespace) -> None:
    script = Path(__file__).with_name("gptq.py")
    arguments = options.model, options.calibration, WINDOW, out
    env = os.environ | {"PYTHONPATH": options.llm_compressor}
    call(sys.executable, "-P", script, *arguments, env=env)


def llama_cpp(kind: str, out: Path, options: argparse.Namespace) -> None:
    dense, matrix = out.with_name("dense.gguf"), out.with_name("imatrix.gguf")
    threads = torch.get_num_threads()
    if not matrix.exists():
        write_dense(options.model, dense)
        files = "-m", dense, "-f", options.calibration, "-o", matrix
        call("llama-imatrix", *files, "-c", WINDOW, "-t", threads, "--no-ppl")
    call("llama-quantize", "--imatrix", matrix, dense, out, kind, threads)


def ours_with(flags: str, *calibrations: str) -> dict[tuple[str, str], Maker]:
    return {(flags, each): partial(ours, flags, each) for each in calibrations}


# By the tool's setting and the calibration.
MAKERS: dict[tuple[str, str], Maker] = {
    **ours_with("--format int4", "none", "self", "text"),
    **ours_with("--format int4 --group-size 64", "text"),
    ("llm-compressor GPTQ, int4 in groups of 64", "text"): gptq,
    **ours_with("--format int6 --head int6", "none"),
    **ours_with("--bits 6.15 --head auto", "none", "text"),
    ("llama.cpp Q4_K_M", "text"): partial(llama_cpp, "Q4_K_M"),
    **ours_with("--bits 5.25 --head auto", "none"),
    ("llama.cpp IQ4_XS", "text"): partial(llama_cpp, "IQ4_XS"),
    **ours_with("--format int8", "none"),
}
for format in ("int3", "nf4", "mxfp4", "nvfp4"):
    MAKERS |= ours_with(f"--format {format}", "none", "self")


def write_calibration(options: argparse.Namespace) -> None:
    """Writes the tokens that follow the middle line of the text."""
    lines = options.text.read_text("utf-8").splitlines(keepends=True)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    halves = ["".join(half) for half in (lines[: len(lines) // 2], lines[len(lines) // 2 :])]
    first, second = tokenizer(halves, add_special_tokens=False, verbose=False)["input_ids"]
    if len(first) < options.tokens or len(second) < options.calibration_tokens:
        raise SystemExit(
            f"The halves of {options.text} have {len(first)} and {len(second)} tokens."
        )
    options.calibration = options.folder / "calibration.txt"
    options.calibration.write_text(tokenizer.decode(second[: options.calibration_tokens]), "utf-8")


def tensor_bytes(path: Path) -> int:
    """Leaves out the tokenizer, which is inside a GGUF file and beside the others."""
    if path.is_file():
        return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)
    return sum(t.nbytes for file in path.glob("*.safetensors") for t in load_file(file).values())


def measure(options: argparse.Namespace) -> Iterator[Cell]:
    if options.text is None:
        raise SystemExit("Name a text file, or a saved run with --load.")
    digest = hashlib.sha256(options.text.read_bytes()).hexdigest()[:16]
    options.setup.update(
        model=options.model,
        text=f"{options.text.name} (SHA-256 {digest})",
        tokens=f"{options.tokens} scored, {options.calibration_tokens} for calibration",
    )
    options.folder.mkdir(exist_ok=True)
    write_calibration(options)
    for (name, calibration), make in MAKERS.items():
        if not re.search(options.rows, f"{name} {calibration}"):
            continue
        stem = re.sub(r"\W+", "-", f"{name} {calibration}").strip("-")
        out = options.folder / (f"{stem}.gguf" if "llama.cpp" in name else stem)
        if not out.exists():
            make(out, options)
        scoring = "--text", options.text, "--tokens", options.tokens, "--device", options.device
        found = json.loads(
            call(*PACKMUL, "eval", out, "--against", options.model, *scoring, "--json")
        )
        figures = {key: value for key, value in found.items() if isinstance(value, float)}
        yield Cell(name, {"calibration": calibration}, figures | {"bytes": tensor_bytes(out)})


def show(results: Results) -> None:
    rows = [
        [
            f"`{name}`" if name.startswith("--") else name,
            case["calibration"],
            text(figures["bytes"] / 1e6, digits=1),
            f"{figures['kl_divergence']:.4f} ± {figures['kl_divergence_error']:.4f}",
            f"{figures['top_token_agreement']:.1%}",
            text(figures["perplexity"]),
        ]
        for name, case, figures in results.cells
    ]
    titles = ["Made by", "Calibration", "MB", "KL divergence", "Same top token", "Perplexity"]
    print_table(titles, rows, labels=2)


def main() -> None:
    benchmark = Benchmark("quality", __doc__, "cpu")
    benchmark.add_argument("text", type=Path, nargs="?", help="a UTF-8 text file")
    benchmark.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    benchmark.add_argument("--rows", default="", help="a regular expression, such as 'int4 self'")
    benchmark.add_argument(
        "--folder", type=Path, default="checkpoints", help="for the checkpoints, which are reused"
    )
    benchmark.add_argument(
        "--llm-compressor", default="", help="the folder that pip's --target installed it to"
    )
    benchmark.add_device()
    benchmark.add_counts("--tokens", 8192)
    benchmark.add_counts("--calibration-tokens", 16384)
    benchmark.run(measure, show)


if __name__ == "__main__":
    main()
