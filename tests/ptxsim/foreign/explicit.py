"""Kernels in Gluon, for what Triton does not choose by itself. We place the barriers, but the
compiler works out every descriptor, address, mask and fragment layout."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell as bw
from triton.experimental.gluon.language.nvidia.blackwell import mbarrier, tma
from triton.experimental.gluon.language.nvidia.hopper import cluster


@gluon.jit
def row_major(rows: gl.constexpr, columns: gl.constexpr, layout: gl.constexpr):
    down = gl.arange(0, rows, gl.SliceLayout(1, layout))[:, None]
    return down * columns + gl.arange(0, columns, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def _put(source, tile, shape: gl.constexpr = "32x32b", blocks: gl.constexpr = ()):
    layout: gl.constexpr = bw.get_tmem_reg_layout(
        tile.dtype, tile.shape, tile.layout, gl.num_warps(), shape, blocks
    )
    tile.store(gl.load(source + row_major(tile.shape[0], tile.shape[1], layout)))


@gluon.jit
def _get(target, tile, shape: gl.constexpr = "32x32b", blocks: gl.constexpr = ()):
    layout: gl.constexpr = bw.get_tmem_reg_layout(
        tile.dtype, tile.shape, tile.layout, gl.num_warps(), shape, blocks
    )
    gl.store(target + row_major(tile.shape[0], tile.shape[1], layout), tile.load(layout))


@gluon.jit
def new_barrier(count: gl.constexpr = 1, pair: gl.constexpr = False):
    barrier = mbarrier.allocate_mbarrier(two_ctas=pair)
    mbarrier.init(barrier, count=count)
    return barrier


@gluon.jit
def _fetch(source):
    tile, full = (
        gl.allocate_shared_memory(source.dtype, source.block_shape, source.layout),
        new_barrier(),
    )
    mbarrier.expect(full, source.nbytes_per_cta)
    tma.async_copy_global_to_shared(source, [0, 0], full, tile)
    mbarrier.wait(full, 0)
    mbarrier.invalidate(full)
    return tile


@gluon.jit
def round_trip(
    x, y, width: gl.constexpr, stride: gl.constexpr, put: gl.constexpr, get: gl.constexpr
):
    layout: gl.constexpr = bw.TensorMemoryLayout((128, width), stride)
    tile = bw.allocate_tensor_memory(x.dtype.element_ty, (128, width), layout)
    _put(x, tile, put)
    _get(y, tile, get)


@gluon.jit
def copy_in(x, y):
    layout: gl.constexpr = bw.TensorMemoryLayout(x.block_shape, 1)
    tile, done = bw.allocate_tensor_memory(x.dtype, x.block_shape, layout), new_barrier()
    bw.tcgen05_copy(_fetch(x), tile)
    bw.tcgen05_commit(done)
    mbarrier.wait(done, 0)
    _get(y, tile)


@gluon.jit
def in_a_cluster(
    a, b, c, steps, left, split: gl.constexpr, blocks: gl.constexpr, pair: gl.constexpr
):
    """`split` counts the blocks along M and N. Copies are multicast to those that share a tile.
    With `left`, a pointer, A goes through tensor memory instead."""
    m: gl.constexpr = a.block_shape[0]
    k: gl.constexpr = a.block_shape[1]
    n: gl.constexpr = b.block_shape[0]
    layout: gl.constexpr = bw.TensorMemoryLayout((m // split[0], n // split[1]), 1, split, pair)
    sums = bw.allocate_tensor_memory(c.dtype.element_ty, (m, n), layout)
    a_tile = gl.allocate_shared_memory(a.dtype, a.block_shape, a.layout)
    b_tile = gl.allocate_shared_memory(b.dtype, b.block_shape, b.layout)
    operand = a_tile
    if left is not None:
        held: gl.constexpr = bw.TensorMemoryLayout((m // split[0], k), 1, split, pair)
        operand = bw.allocate_tensor_memory(a.dtype, (m, k), held)
        _put(left, operand, "32x32b", blocks)
    full = new_barrier(1, pair)
    done = new_barrier(bw.tcgen05_mma_barrier_count([a_tile, b_tile], True))
    mbarrier.sync_cluster_init()
    for step in range(steps):
        mbarrier.expect(full, a.nbytes_per_cta + b.nbytes_per_cta)
        tma.async_copy_global_to_shared(a, [0, step * k], full, a_tile, multicast=True)
        tma.async_copy_global_to_shared(b, [0, step * k], full, b_tile, multicast=True)
        mbarrier.wait(full, step & 1)
        bw.tcgen05_mma(
            operand,
            b_tile.permute((1, 0)),
            sums,
            use_acc=step > 0,
            multicast=True,
            mbarriers=[done],
        )
        mbarrier.wait(done, step & 1)
    _get(c, sums, "32x32b", blocks)
    cluster.arrive()
    cluster.wait()


@gluon.jit
def scaled_from_tensor_memory(
    a, b, a_scales, b_scales, c, a_type: gl.constexpr, b_type: gl.constexpr,
    a_bytes: gl.constexpr, scales: gl.constexpr,
):  # fmt: skip
    n: gl.constexpr = b.block_shape[0]
    kind: gl.constexpr = a_scales.dtype.element_ty
    sums = bw.allocate_tensor_memory(gl.float32, (128, n), bw.TensorMemoryLayout((128, n), 1))
    left = bw.allocate_tensor_memory(
        a.dtype.element_ty, (128, a_bytes), bw.TensorMemoryLayout((128, a_bytes), 1)
    )
    left_scales = bw.allocate_tensor_memory(kind, (128, scales), bw.TensorMemoryScalesLayout())
    right_scales = bw.allocate_tensor_memory(kind, (n, scales), bw.TensorMemoryScalesLayout())
    _put(a, left)
    _put(a_scales, left_scales)
    _put(b_scales, right_scales)
    right, done = _fetch(b).permute((1, 0)), new_barrier()
    bw.tcgen05_mma_scaled(
        left,
        right,
        sums,
        left_scales,
        right_scales,
        a_type,
        b_type,
        use_acc=False,
        mbarriers=[done],
    )
    mbarrier.wait(done, 0)
    _get(c, sums)
