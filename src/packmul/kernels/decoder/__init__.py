"""Generates the CUDA that turns a weight tile into MMA fragments."""

import functools
from typing import NamedTuple

import torch

from packmul.kernels.decoder import groups, quads, values
from packmul.kernels.decoder.floats import FLOAT_TYPES
from packmul.layouts.tiles import MMA_CHANNELS, TILE_K, WeightTile

__all__ = ["FLOAT_TYPES", "Decoder", "decoder"]

_TEMPLATE = """\
constexpr int kMmaChannels = {channels}, kTileK = {tile_k}, kTileSteps = {steps}, kStepK = {step_k};
constexpr u32 kWeightTileBytes = {nbytes};

// One lane's share of a weight tile. gemm/params.cuh explains each member.
struct Decoder {{
{input}  static constexpr int kGroupSteps = {group_steps};
  static constexpr float kRebias = 0x1p{rebias}f;
{members}

  static DEVICE void prepare(int thread, int threads) {{{prepare}}}

  DEVICE void load(u32 weight_tile, int lane) {{
{code_loads}
    load_scales(weight_tile, lane);
  }}

  DEVICE void load_scales(u32 weight_tile, int lane) {{
{scale_loads}
  }}

  DEVICE float scale(int step, int channel) const {{
    const int group = step / kGroupSteps;
    return {scale};
  }}

  DEVICE void decode(int step, u32 (&a)[4]) {{
    const int group = step / kGroupSteps;
{decode}
  }}
}};
"""


class Decoder(NamedTuple):
    includes: str
    body: str
    table_bytes: int  # of shared memory, at `kTableOffset`
    registers: int  # which hold a lane's share of one weight tile
    instructions: int  # about how many a warp issues for one weight tile
    group_instructions: int  # those of them that prepare one group
    sum_groups: int  # of a k-tile, if sums are scaled: each group's by themselves

    @property
    def source(self) -> str:
        return f"{self.includes}\n{self.body}"


@functools.cache
def decoder(
    tile: WeightTile, x_dtype: torch.dtype, scale_sums: bool = False, in_order: bool = True
) -> Decoder:
    """With `scale_sums` or an 8-bit x, fragments lack the scale that `Decoder::scale` gives.

    With both, that is all of the scale, even where some of it could be folded into the fragments.
    Without `in_order`, a step can be decoded by itself.
    """
    scheme = tile.scheme
    if scheme.activations is None:
        method = values.choose_method(tile, x_dtype, scale_sums)
    else:
        method = quads.choose_method(tile, x_dtype, scale_sums)
    method.in_order = in_order
    arrays = [_codes(tile), *method.arrays()]
    decode = method.before_step()
    for step in range(tile.steps):
        fragments = (f"  a[{r}] = {method.weights(4 * step + r)};" for r in range(4))
        decode += [f"if (step == {step}) {{", *fragments, "}"]
    headers = ["ptx/bits.cuh", "ptx/memory.cuh", *method.headers]
    includes = "".join(f'#include "{header}"\n' for header in headers)
    body = _TEMPLATE.format(
        input="" if scheme.activations else f"  using Input = {FLOAT_TYPES[x_dtype].cuda};\n",
        channels=MMA_CHANNELS,
        tile_k=TILE_K,
        steps=tile.steps,
        step_k=TILE_K // tile.steps,
        nbytes=tile.nbytes,
        group_steps=max(tile.steps // method.sum_groups, 1),
        rebias=method.rebias,
        members=_indent([f"u32 {array.name}[{array.words}];" for array in arrays], 2),
        prepare="".join(f"\n    {line}\n  " for line in method.fill()),
        code_loads=_indent(arrays[0].loads),
        scale_loads=_indent([line for array in arrays[1:] for line in array.loads]),
        scale=method.scale(),
        decode=_indent(decode),
    )

    fragment_registers = tile.placement.registers
    pieces = [piece for register in range(fragment_registers) for piece in method.pieces(register)]
    shifts = {(piece.word, piece.shift) for piece in pieces if piece.shift}
    arithmetic = fragment_registers * method.operations + tile.groups * method.group_operations
    registers = sum(array.words for array in arrays) + method.table_registers
    instructions = len(pieces) + len(shifts) + arithmetic
    costs = method.table_bytes, registers, instructions, method.group_operations
    return Decoder(includes, body, *costs, method.sum_groups)


def _codes(tile: WeightTile) -> groups.Array:
    chunks, rest = divmod(tile.code_bytes, 512)
    loads = groups.load("codes", 16 * chunks, "lane * 16", pitch=512).loads if chunks else []
    if tile.arrangement == "blocks":  # the same addresses are rows of core matrices
        loads = [line.replace("ld_shared_b128", "ldmatrix_x4") for line in loads]
    if rest:
        loads.append(
            f"ld_shared_b64(codes + {4 * chunks}, weight_tile + {512 * chunks} + lane * 8);"
        )
    return groups.Array("codes", tile.code_bytes // 128, loads)


def _indent(lines: list[str], spaces: int = 4) -> str:
    return "\n".join(line if line.startswith("#") else " " * spaces + line for line in lines)
