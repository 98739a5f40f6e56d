"""Times matmuls with 8-bit activations, on the projections of Llama-3-8B and Llama-3-70B.

Every contender is given the same codes and bf16 tokens, so rounding the tokens is inside the
timing. Humming uses its own quantizer, and counts with the fastest of its settings for PDL.
`scaled_mm` is `torch._scaled_mm` behind one Triton kernel. The peers need Hopper or later, and
those for block FP8 need vLLM.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import packmul as pm
from benchmarks import fp8_blocks
from benchmarks.harness import (
    LLAMA_3_8B,
    LLAMA_3_70B,
    Benchmark,
    print_table,
    speed_up,
    take_turns,
    text,
)
from benchmarks.weights import Coded, random_coded
from packmul.bench.measure import attempt, check, checked_rows, copies, normal
from packmul.bench.peers import DENSE, OURS, Humming, Matmul
from packmul.bench.results import Cell, Results

UNROUNDED, SCALED_MM, FAST_MM = "packmul in 16 bits", "scaled_mm", "scaled_mm with use_fast_accum"
DEEP_GEMM, CUBLAS_BLOCKS, UNFOLDED = "DeepGEMM", "cuBLAS block FP8", "packmul without folding"


class Mode(NamedTuple):
    format: str
    group_size: int | tuple[int, int] | None
    activations: str
    activation_scale: str = "token"
    peers: tuple[str, ...] = (DENSE,)
    tokens: tuple[int, ...] = (1, 64, 512, 4096)


MODES = {  # each is named after its weights and its activations
    "int4-fp8": Mode("int4", 128, "fp8", peers=("Humming", DENSE, UNROUNDED)),
    "fp8-fp8": Mode("fp8", None, "fp8", peers=(SCALED_MM, FAST_MM), tokens=(1, 16, 64, 4096)),
    "int4-folded": Mode("int4", 128, "fp8_folded", peers=(DENSE, UNFOLDED)),
    "int4-int8": Mode("int4", 128, "int8"),
    "int8-int8": Mode("int8", None, "int8"),
    "ternary-int8": Mode("ternary", 128, "int8"),
    "block-fp8": Mode("fp8", (128, 128), "fp8", "group", (DEEP_GEMM, CUBLAS_BLOCKS, DENSE)),
    "mxfp4-fp8": Mode("mxfp4", 32, "fp8", peers=("Humming", DENSE)),
    "fp6-fp8": Mode("fp6", 128, "fp8"),
}
HUMMING_SETTINGS = {  # whether its quantizer uses PDL, and whether its matmul does
    "plain": (False, False),
    "pdl-matmul": (False, True),
    "pdl": (True, True),
}
# The reference never rounds the tokens. Rounding them to e4m3 alone leaves an RMS error of 0.027.
TOLERANCES = {"int8": 0.1, "fp8": 0.2, DENSE: 0.05, UNROUNDED: 0.05, FAST_MM: 0.5}
TOLERANCES["fp8_folded"] = 0.3  # nor does it round the weights, which adds almost as much


def packmul(w: Coded, mode: Mode) -> dict[str, Matmul]:
    weight = w.pack(activations=mode.activations, activation_scale=mode.activation_scale)
    return {OURS: Matmul(pm.linear, [weight])}


def unrounded(w: Coded, mode: Mode) -> dict[str, Matmul]:
    return {UNROUNDED: Matmul(pm.linear, [w.pack()])}


def unfolded(w: Coded, mode: Mode) -> dict[str, Matmul]:
    return {UNFOLDED: Matmul(pm.linear, [w.pack(activations="fp8")])}


def cublas(w: Coded, mode: Mode) -> dict[str, Matmul]:
    return {DENSE: Matmul(torch.nn.functional.linear, [w.dense().bfloat16()])}


def scaled_mm(name: str, w: Coded, mode: Mode) -> dict[str, Matmul]:
    """With fast accumulation, sums stay in the tensor cores, and the error grows with K."""
    from benchmarks.fp8_rows import quantize_rows

    scales = w.scales.float().view(1, -1)

    def multiply(x: Tensor, codes: Tensor) -> Tensor:
        x, x_scales = quantize_rows(x)
        return torch._scaled_mm(
            x, codes.T, x_scales, scales, out_dtype=torch.bfloat16, use_fast_accum=name == FAST_MM
        )

    return {name: Matmul(multiply, [w.codes.view(torch.float8_e4m3fn)])}


def in_blocks(name: str, w: Coded, mode: Mode) -> dict[str, Matmul]:
    multiply = fp8_blocks.deep_gemm if name == DEEP_GEMM else fp8_blocks.cublas
    return {name: Matmul(multiply, [w.codes.view(torch.float8_e4m3fn), w.scales.float()])}


def humming(w: Coded, mode: Mode) -> dict[str, Matmul]:
    layer, found = Humming(w.pack(), fp8=True), {}
    for setting, (quantizer_pdl, matmul_pdl) in HUMMING_SETTINGS.items():
        multiply, tensors, _ = layer.matmul(pdl=matmul_pdl)
        found[f"Humming/{setting}"] = Matmul(partial(multiply, use_pdl=quantizer_pdl), tensors)
    return found


CONTENDERS: dict[str, Callable[[Coded, Mode], dict[str, Matmul]]] = {
    OURS: packmul,
    "Humming": humming,
    SCALED_MM: partial(scaled_mm, SCALED_MM),
    FAST_MM: partial(scaled_mm, FAST_MM),
    DEEP_GEMM: partial(in_blocks, DEEP_GEMM),
    CUBLAS_BLOCKS: partial(in_blocks, CUBLAS_BLOCKS),
    DENSE: cublas,
    UNROUNDED: unrounded,
    UNFOLDED: unfolded,
}


def measure_shape(label: str, n: int, k: int, options: argparse.Namespace) -> Iterator[Cell]:
    mode, case = MODES[label], {"mode": label, "shape": f"{n}x{k}"}
    generator = torch.Generator(options.device).manual_seed(0)
    w, matmuls = random_coded(mode.format, (n, k), generator, mode.group_size), {}
    for name in (OURS, *mode.peers):
        if name in options.contenders:
            with attempt(name, case):
                matmuls |= CONTENDERS[name](w, mode)
    dense, cold = w.dense(), {name: copies(matmul.tensors) for name, matmul in matmuls.items()}
    for m in options.tokens or mode.tokens:
        x, entries = normal(m, k, device=options.device, seed=m), {}
        expected = x[checked_rows(m)].float() @ dense.T
        for name, matmul in matmuls.items():
            most = TOLERANCES.get(name, TOLERANCES[mode.activations])
            calls = [partial(matmul.multiply, x, *copy) for copy in cold[name]]
            entries[name] = calls, partial(check, expected, most=most, rms=most / 5)
        yield from take_turns(case | {"m": m}, entries, options)


def measure(options: argparse.Namespace) -> Iterator[Cell]:
    for label in options.modes:
        for n, k in options.shapes:
            yield from measure_shape(label, n, k, options)
            torch.cuda.empty_cache()  # which the allocator cannot do by itself during a capture


def show(results: Results) -> None:
    """Cells are chained / spaced, as geometric means over the shapes."""
    for label in results.values("mode"):
        own, rows = results.where(mode=label), []
        peers = [name for name in own.names if name != OURS]
        for m in own.values("m"):
            point = own.where(m=m)
            ratios = [text(*(speed_up(point, mode, peer) for mode in own.modes)) for peer in peers]
            rows.append(
                [m, text(*(point.mean(mode, OURS) for mode in own.modes), digits=1), *ratios]
            )
        print(f"\n{label}, on {', '.join(own.values('shape'))}")
        print_table(["M", "us", *(f"Over {peer}" for peer in peers)], rows, labels=0)


def main() -> None:
    benchmark = Benchmark("activations", __doc__)
    benchmark.add_device()
    benchmark.add_choices("--modes", MODES, default=[*MODES][:2])
    benchmark.add_argument(
        "--others",
        action="store_const",
        const=[*MODES][2:],
        dest="modes",
        help="the other modes, in place of the usual two",
    )
    benchmark.add_choices("--contenders", CONTENDERS)
    benchmark.add_shapes([*LLAMA_3_8B.values(), *LLAMA_3_70B])
    benchmark.add_counts("--tokens", None, "each mode has a default")
    benchmark.add_counts("--rounds", 3)
    benchmark.run(measure, show)


if __name__ == "__main__":
    main()
