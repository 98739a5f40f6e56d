"""Matmuls in Triton's own language. The compiler chooses every instruction, layout and barrier."""

import triton
import triton.language as tl


@triton.jit
def with_pointers(
    a, b, c, m, n, k,
    tile_m: tl.constexpr, tile_n: tl.constexpr, tile_k: tl.constexpr, transposed: tl.constexpr,
):  # fmt: skip
    """An A of a narrower type than B is widened in registers, as weights would be."""
    rows = tl.program_id(0) * tile_m + tl.arange(0, tile_m)[:, None]
    columns = tl.program_id(1) * tile_n + tl.arange(0, tile_n)[None, :]
    sums = tl.zeros((tile_m, tile_n), tl.int32 if b.dtype.element_ty.is_int() else tl.float32)
    for start in range(0, k, tile_k):
        depth = start + tl.arange(0, tile_k)
        across, down = depth[None, :], depth[:, None]
        left = tl.load(a + rows * k + across, (rows < m) & (across < k), 0.0)
        at = columns * k + down if transposed else down * n + columns
        right = tl.load(b + at, (down < k) & (columns < n), 0.0)
        sums = tl.dot(left.to(right.dtype), right, sums, out_dtype=sums.dtype)
    tl.store(c + rows * n + columns, sums, (rows < m) & (columns < n))


@triton.jit
def with_descriptors(a, b, c, k, specialised: tl.constexpr):
    row, column = tl.program_id(0) * c.block_shape[0], tl.program_id(1) * c.block_shape[1]
    sums = tl.full(c.block_shape, 0, tl.float32)
    for start in tl.range(0, k, a.block_shape[1], warp_specialize=specialised):
        sums = tl.dot(a.load([row, start]), b.load([column, start]).T, sums)
    c.store([row, column], sums.to(c.dtype))


@triton.jit
def _scales(blocks, step):
    """Scales come in blocks of 128 rows by 4, as [row % 32, row // 32, scale]."""
    tiles: tl.constexpr = blocks.block_shape[0]
    width: tl.constexpr = blocks.block_shape[1]
    scales = blocks.load([0, step * width, 0, 0]).reshape(tiles, width, 32, 4, 4)
    return scales.trans(0, 3, 2, 1, 4).reshape(128 * tiles, 4 * width)


@triton.jit
def scaled_with_descriptors(
    a, b, a_scales, b_scales, c, steps, a_type: tl.constexpr, b_type: tl.constexpr
):
    sums = tl.full(c.block_shape, 0, tl.float32)
    for step in range(steps):
        left, right = a.load([0, step * a.block_shape[1]]), b.load([0, step * b.block_shape[1]])
        sums = tl.dot_scaled(
            left, _scales(a_scales, step), a_type, right.T, _scales(b_scales, step), b_type, sums
        )
    c.store([0, 0], sums)


@triton.jit
def _tile(matrix, rows: tl.constexpr, width: tl.constexpr, step, steps):
    starts = tl.arange(0, rows)[:, None] * steps + step
    return tl.load(matrix + starts * width + tl.arange(0, width)[None, :])


@triton.jit
def scaled_with_pointers(
    a, b, a_scales, b_scales, c, steps, a_type: tl.constexpr, b_type: tl.constexpr,
    m: tl.constexpr, n: tl.constexpr, tile_k: tl.constexpr, block: tl.constexpr,
):  # fmt: skip
    sums = tl.zeros((m, n), tl.float32)
    for step in range(steps):
        left = _tile(a, m, tile_k // 2 if a_type == "e2m1" else tile_k, step, steps)
        right = _tile(b, n, tile_k // 2 if b_type == "e2m1" else tile_k, step, steps)
        left_scales = _tile(a_scales, m, tile_k // block, step, steps)
        right_scales = _tile(b_scales, n, tile_k // block, step, steps)
        sums = tl.dot_scaled(left, left_scales, a_type, right.T, right_scales, b_type, sums)
    tl.store(c + tl.arange(0, m)[:, None] * n + tl.arange(0, n)[None, :], sums)
