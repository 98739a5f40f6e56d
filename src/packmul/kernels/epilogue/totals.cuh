// The kernel that follows a matmul with reductions. A warp takes one row of each matrix of
// partials (partials.cuh), and then evaluates what the epilogue does with their results.
#pragma once
#include "epilogue/matrix.cuh"
#include "ptx/sync.cuh"

// Lanes take units of `unit` cells in turn, and a unit is joined as a binary tree.
//
// Along channels, a unit is what a whole warp of the matmul would hold. The tree then continues the
// one that the matmul began, so a token's sum has the same bits for any width of tile.
template <class Op>
DEVICE Vector<1> total(const Partials& partials, u32 row_index) {
  const i64 cells = partials.row_cells;
  const int unit = partials.unit;
  const F32::Bits* row = partials.data + row_index * cells;
  float mine = Op::identity();
  for (i64 first = threadIdx.x % 32 * unit; first < cells; first += 32 * unit) {
    Vector<kMaxUnit> run;
#pragma unroll
    for (int i = 0; i < kMaxUnit; ++i)
      run.values[i] = i < unit && first + i < cells ? F32::widen(row[first + i]) : Op::identity();
    mine = Op::join(mine, fold<Op>(run).values[0]);
  }
  return {across_lanes<Op, 32>(mine)};
}

// Generated. Stores element `index` of each output that has one, if `wanted`.
DEVICE void store_totals(const Arguments& a, int m, u32 n, u32 index, bool wanted);

extern "C" __global__ void __launch_bounds__(32 * kWarps)
    packmul_totals(const __grid_constant__ Totals totals) {
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  const u32 index = blockIdx.x * kWarps + threadIdx.x / 32;
  store_totals(totals.arguments, totals.m, totals.n, index, threadIdx.x % 32 == 0);
}
