// The way of the activations: from global memory into their ring.
//
// A slot is a row of boxes, each [token][128 bytes of K] with the 128-byte swizzle, which wgmma
// reads as it lies and ldmatrix reads without bank conflicts. A block of FP4 has only 64 bytes, and
// so have its rows and their swizzle. If each block of K has scales of its own, they lie beside the
// ring, as [slot][part][word][token].
//
// wgmma is fed by tensor copies, unless rows must be gathered. Otherwise kCopyWarps warps use
// cp.async. Either way, columns past the edge of x are zeroed, since they reach real sums. Rows
// past the tile's last may hold anything: they reach only tokens that are never stored.
#pragma once
#include EPILOGUE
#include "gemm/ring.cuh"
#include "gemm/schedule.cuh"

constexpr int kBoxTokens = kTileTokens / kPair;
constexpr u32 kBoxRowBytes = kInputBits == 4 ? 64 : 128, kBoxBytes = kBoxTokens * kBoxRowBytes;
constexpr int kElementK = kInputBits == 4 ? 2 : 1;  // values in one `Input::Bits`
constexpr int kBoxSteps = kBoxRowBytes / kStepBytes, kBoxK = kBoxSteps * kStepK;
constexpr int kBlockBoxes = kTileK / kBoxK, kSlotBoxes = kActivationSlotBytes / kBoxBytes;
static_assert(kSlotBoxes == kParts * kBlockBoxes || (kSlotBoxes == 1 && kParts == 1));
static_assert(kActivationsOffset % 1024 == 0, "the swizzle repeats every 1024 bytes");

// Of the 16 bytes that are number `chunk` in a row of a box.
DEVICE u32 swizzled_offset(u32 row, u32 chunk) {
  return row * kBoxRowBytes + (chunk ^ row % 8 / (128 / kBoxRowBytes)) * 16;
}

// Where a part's boxes and its block's scales begin in the ring's current slot.
DEVICE u32 boxes_of(const ActivationRing& ring, int part) {
  return ring.data() + part * kBlockBoxes * kBoxBytes;
}
DEVICE u32 scales_of(const ActivationRing& ring, int part) {
  return shared_base() + kInputScalesOffset +
         (ring.index() * kParts + part) * 4 * kScaleWords * kScaleTokens;
}

// Of a token's word. tcgen05.cp takes 128 tokens at a time, as 32 rows of every 32nd.
DEVICE u32 scale_offset(int word, int token) {
  if constexpr (kTensorScales) token = token / 128 * 128 + token % 32 * 4 + token / 32 % 4;
  return 4 * (word * kScaleTokens + token);
}

// One warp's share of a tile's rows. It takes several at a time, with a lane for each 16 bytes.
template <int kTokens>
class Rows {
  static constexpr int kRowLanes = kBoxRowBytes / 16, kWarpRows = 32 / kRowLanes;
  static constexpr int kLapRows = kWarpRows * kCopyWarps, kLaps = ceil_div(kTokens, kLapRows);
  static constexpr int kHeld = ceil_div(kLaps, kRowLanes);

  const Problem& problem;
  const Tile& tile;
  const int first_row, chunk;
  int sources[kHeld];  // a row's lanes hold those of as many laps; -1 past the last row

  DEVICE int held_row(int i) const { return first_row + (kRowLanes * i + chunk) * kLapRows; }

 public:
  DEVICE Rows(const Problem& problem, const Tile& tile, int warp, int lane)
      : problem(problem), tile(tile), first_row(kWarpRows * warp + lane / kRowLanes),
        chunk(lane % kRowLanes) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      sources[i] = held_row(i) < tile.tokens ? tile.source(problem, held_row(i)) : -1;
  }

  // Each block of a pair loads half of the values, but needs all of the scales.
  DEVICE decltype(auto) whole(const Tile& whole_tile, int warp, int lane) const {
    if constexpr (kPair == 1) return *this;
    else return Rows<kTileTokens>(problem, whole_tile, warp, lane);
  }

  DEVICE void copy_values(const ActivationRing& ring, int first_box, int boxes) const {
    const int column = first_box * kBoxK + chunk * (kBoxK / kRowLanes);
    const u8* x = problem.x + i64(column / kElementK) * sizeof(Input::Bits);
    asm("" : "+l"(x));  // or its terms are added again for every row
    const u32 corners[] = {ring.data() + swizzled_offset(first_row, chunk),  // the swizzle repeats
                           ring.data() + swizzled_offset(first_row + kLapRows, chunk)};
    // Unrolled, since these few warps have to keep up with all the others.
#pragma unroll
    for (int lap = 0; lap < kLaps; ++lap) {
      if (lap % 4 == 0 && lap > 0 && lap * kLapRows >= tile.tokens) break;
      const int row = first_row + lap * kLapRows;
      const int held = sources[lap / kRowLanes];
      const int source =
          kGathers ? __shfl_sync(~0u, held, lap % kRowLanes, kRowLanes) : tile.token + row;
      const bool inside = kGathers ? source != -1 : row < tile.tokens;
      const u8* values = x + u64(u32(source)) * problem.x_pitch;
#pragma unroll
      for (int i = 0; i < kSlotBoxes; ++i)
        cp_async_if(inside && (kParts == 1 || i < boxes),
                    corners[lap % 2] + lap / 2 * 2 * kLapRows * kBoxRowBytes + i * kBoxBytes,
                    values + i * kBoxRowBytes, column >= problem.k - i * kBoxK);
    }
  }

  DEVICE void copy_scales(const ActivationRing& ring, int first_block, int blocks) const {
    const auto& [data, token_step, block_step] = problem.x_scales;
#pragma unroll
    for (int part = 0; part < kParts; ++part)
#pragma unroll
      for (int i = 0; i < kHeld; ++i)
#pragma unroll
        for (int word = 0; word < kScaleWords; ++word)
          if (part < blocks && sources[i] != -1)
            cp_async_b32(
                scales_of(ring, part) + scale_offset(word, held_row(i)),
                data + sources[i] * token_step +
                    (kTokenScales + (first_block + part) * kScaleWords + word) * block_step);
  }
};

// A tensor copy takes kCopyTokens rows: the whole tile's, unless pieces may be much shorter.
DEVICE void copy_boxes(const ActivationRing& ring, const TensorMap& x_map, const Tile& tile,
                       int first_box, int boxes) {
  const int tokens = kGrouped ? ceil_div(tile.tokens, kCopyTokens) * kCopyTokens : kBoxTokens;
  mbarrier_arrive_expect_tx(ring.full(), boxes * tokens * kBoxRowBytes);
#pragma unroll
  for (int token = 0; token < kBoxTokens; token += kCopyTokens)
#pragma unroll
    for (int i = 0; i < kSlotBoxes; ++i)
      if (token < tokens && i < boxes)
        cp_async_bulk_tensor(ring.data() + i * kBoxBytes + token * kBoxRowBytes, x_map,
                             (first_box + i) * (kBoxK / kElementK), tile.token + token,
                             ring.full());
}

// The activation loader. `warp` counts from the first of its kCopyWarps.
DEVICE void load_activations(const Parameters& parameters, int warp, int lane) {
  const Problem& problem = parameters.problem;
  if (warp == 0) ActivationRing::open();
  else sync_opening();
  const bool elected = kBulkActivations && elect_sync(), copies = elected || kLanesCopy;
  if (!copies && !Epilogue::kPrefetches) return;
  if constexpr (kBulkActivations) prefetch_tensormap(parameters.x_map);

  ActivationRing ring;
  for (Schedule schedule(problem); schedule.has_tile(); schedule.advance()) {
    const Tile tile = schedule.tile();
    const Tile& loaded = tile.loaded_part();
    const Rows<kBoxTokens> rows(problem, loaded, warp, lane);
    const auto& scaled_rows = rows.whole(tile, warp, lane);
    const int end_box = tile.end_block * kBlockBoxes;
    const int release_box = schedule.release_block(tile) * kBlockBoxes;
    griddepcontrol_wait();
#pragma unroll 1
    for (int box = tile.first_block * kBlockBoxes; box < end_box; box += kSlotBoxes) {
      const int boxes = kParts == 1 ? kSlotBoxes : min(kSlotBoxes, end_box - box);
      if (copies) ring.wait_empty();
      if constexpr (!kBulkActivations) rows.copy_values(ring, box, boxes);
      else if (elected) copy_boxes(ring, parameters.x_map, loaded, box, boxes);
      if constexpr (kBlockScales) scaled_rows.copy_scales(ring, box, boxes);
      if constexpr (kLanesCopy) cp_async_mbarrier_arrive(ring.full());
      ring.advance();
      if (warp == 0) Epilogue::prefetch<kSlotBoxes * kBoxK>(problem, tile, (end_box - box) * kBoxK);
      if (box >= release_box) griddepcontrol_launch_dependents();
    }
  }
  if constexpr (kLanesCopy) cp_async_wait_all();
}
