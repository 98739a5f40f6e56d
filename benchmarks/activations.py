"""Matmuls with 8-bit activations on a GPU, on the projections of Llama-3-8B and Llama-3-70B.

    python -m benchmarks.activations

Every contender is given bf16 tokens, so quantizing them is inside the timing. Calls replay from a
CUDA graph, with cold weights. `humming` uses its own quantizer, and is the fastest of its settings
for dependent launch. `scaled_mm` is `torch._scaled_mm` behind one Triton kernel, and
`scaled_mm-fast` adds `use_fast_accum`. `cublas` and `packmul-bf16` leave the tokens in bf16.
"""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from benchmarks import race
from benchmarks.activation_contenders import CONTENDERS, Mode, Way
from benchmarks.weights import random_coded

SHAPES = (
    *((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)),
    *((10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)),
)
WITH_PEERS = {
    "int4-fp8": Mode("int4", 128, "fp8", peers=("humming", "cublas", "packmul-bf16")),
    "fp8-fp8": Mode(
        "fp8", None, "fp8", peers=("scaled_mm", "scaled_mm-fast"), tokens=(1, 16, 64, 4096)
    ),
}
OTHERS = {
    "int4-int8": Mode("int4", 128, "int8"),
    "int8-int8": Mode("int8", None, "int8"),
    "ternary-int8": Mode("ternary", 128, "int8"),
    "block-fp8": Mode("fp8", (128, 128), "fp8", "group"),
    "mxfp4-fp8": Mode("mxfp4", 32, "fp8"),
    "fp6-fp8": Mode("fp6", 128, "fp8"),
}
MODES = WITH_PEERS | OTHERS


def shape(text: str) -> tuple[int, int]:
    n, k = map(int, text.split("x"))
    return n, k


def entry(way: Way, x: Tensor, expected: Tensor) -> race.Entry:
    count = race.call_count(way.copies, way.nbytes, 2 * x.numel() * expected.shape[1])
    return race.Entry([way.bind(x, i % way.copies) for i in range(count)], expected, way.tolerance)


def measure(
    runner: race.Race, name: str, n: int, k: int, tokens: Sequence[int], names: Sequence[str]
) -> Iterator[dict[str, race.Result]]:
    """A cell for each number of tokens."""
    mode, generator = MODES[name], torch.Generator("cuda").manual_seed(0)
    w = random_coded(mode.format, (n, k), generator, mode.group_size)
    ways: dict[str, Way] = {}
    for make in dict.fromkeys(CONTENDERS[contender] for contender in names):
        with runner.attempt(make.__name__):
            ways |= {c: way for c, way in make(w, mode).items() if c.partition("/")[0] in names}
    dense = w.dense()
    for m in tokens:
        x = torch.randn(m, k, generator=generator, dtype=torch.bfloat16, device="cuda")
        expected = x[race.checked_rows(m)].float() @ dense.T
        makers = {contender: partial(entry, way, x, expected) for contender, way in ways.items()}
        yield runner.run(makers, rest=m >= 64, mode=name, n=n, k=k, m=m)


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument(
        "--modes", nargs="+", choices=list(MODES), default=list(WITH_PEERS), help="weights-tokens"
    )
    modes.add_argument(
        "--others",
        action="store_const",
        const=list(OTHERS),
        dest="modes",
        help="the modes whose only peer is cuBLAS, in place of the usual two",
    )
    parser.add_argument("--shapes", type=shape, nargs="+", default=SHAPES, metavar="NxK")
    parser.add_argument("--tokens", type=int, nargs="+", help="each mode has a default")
    parser.add_argument("--contenders", nargs="+", choices=list(CONTENDERS), default=CONTENDERS)
    parser.add_argument("--json", type=Path, help="gets every setting's times as they come")
    return parser


def main() -> None:
    options = parser().parse_args()
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (9, 0):
        raise SystemExit("This benchmark needs an NVIDIA GPU from Hopper on.")

    runner = race.Race(options.json)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: us, chained / spaced")
    for name in options.modes:
        tokens = options.tokens or MODES[name].tokens
        names = [c for c in ("packmul", *MODES[name].peers) if c in options.contenders]
        if not names:
            continue
        race.print_header(["Mode", "N x K", "M"], names)
        cells: dict[int, list[dict[str, race.Result]]] = {m: [] for m in tokens}
        for n, k in options.shapes:
            for m, cell in zip(tokens, measure(runner, name, n, k, tokens, names), strict=True):
                cells[m].append(cell)
                race.print_row(name, f"{n}x{k}", m, *race.columns([cell], names))
            torch.cuda.empty_cache()
        for m in tokens:
            race.print_row(name, "geometric mean", m, *race.columns(cells[m], names))
    if runner.failed:
        raise SystemExit(f"Failed or wrong: {', '.join(sorted(runner.failed))}")


if __name__ == "__main__":
    main()
