"""Each weight format on a GPU, beside Humming where it is installed and has the format.

python benchmarks/formats.py
"""

import argparse
from statistics import geometric_mean

import torch

from packmul.bench.measure import measure, random_weight
from packmul.bench.peers import OURS
from packmul.bench.results import Cell
from packmul.weight import Weight

NAMES = ("int4", "int2", "int3", "int8", "fp8", "mxfp4", "nvfp4", "nf4", "Q4_K")
SHAPES = ((8192, 8192), (4096, 14336))
TOKENS = (1, 64, 4096)
Q4_K = {"group_size": 32, "symmetric": False, "zero_kind": "offset", "scale_dtype": torch.int8}


def weight(name: str, n: int, k: int) -> Weight:
    format, options = ("int4", Q4_K) if name == "Q4_K" else (name, {})
    return random_weight(n, k, format, torch.device("cuda"), **options)


def ratios(above: list[Cell], below: list[Cell]) -> str:
    """Chained and spaced, as geometric means over the cells."""
    if len(above) != len(below):
        return "-"
    pairs = list(zip(above, below, strict=True))
    chained = geometric_mean(a.chained / b.chained for a, b in pairs)
    return f"{chained:.2f} / {geometric_mean(a.spaced / b.spaced for a, b in pairs):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", action="store_true", help="also print every timing")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}: microseconds, chained / spaced")
    print(
        "| Format |", *(f"M = {m} |" for m in TOKENS), "Time against int4 | Speed-up over Humming |"
    )
    int4: list[Cell] = []
    for name in NAMES:
        cells = [cell for shape in SHAPES for cell in measure(weight(name, *shape), TOKENS)]
        ours, theirs = ([c for c in cells if c.name == who] for who in (OURS, "Humming"))
        int4 = int4 or ours
        times = [
            " / ".join(
                f"{geometric_mean(getattr(c, mode) for c in ours if c.m == m):.1f}"
                for mode in ("chained", "spaced")
            )
            for m in TOKENS
        ]
        print("|", " | ".join([name, *times, ratios(ours, int4), ratios(theirs, ours)]), "|")
        if arguments.cells:
            print(*ours, *theirs, sep="\n")


if __name__ == "__main__":
    main()
