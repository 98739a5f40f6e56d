// Folds a group's scale into int4's numbers, and rounds them to e4m3. formats/decode.py defines
// the result, and layouts/tiles.py the codes' order.
#pragma once
#include "numbers/bytes.cuh"
#include "ptx/bits.cuh"

// `prmt` looks up eight bytes, and int4 has sixteen numbers. So one look-up gives the odd number of
// a pair, and a second gives what turns that into the even one. For an odd code, the top bit of its
// nibble makes that second one repeat a byte's sign instead, which is 0: a pair has one sign.
struct FoldedTable {
  u32 odd[2], to_even[2];  // the positive numbers, and the negative ones

  // The scale's size is 0, or from 2**-6 to 2**5, so that no product is subnormal or saturates.
  DEVICE FoldedTable(float scale) {
    odd[0] = F8E4M3::pack_nearest({scale, 3 * scale, 5 * scale, 7 * scale});
    odd[1] = odd[0] ^ 0x80808080;
    // 2, 4, 6 and 8 are 1, 1, 3 and 1, with 1, 2, 1 and 3 added to their exponents. As a float,
    // that word is 2e-24. So the minimum gives it for every scale but 0, whose table stays 0.
    const u32 doublings = __float_as_uint(fminf(fabsf(scale), __uint_as_float(0x18081008)));
    const u32 even = prmt(odd[0], 0, 0x0100) + doublings;
    to_even[0] = lop3<kLopA ^ (kLopB & kLopC)>(odd[0], even, 0x80ffffff);  // 0 in place of +8
    to_even[1] = odd[0] ^ even;
  }

  // The weights of the four codes in one half of `word`.
  DEVICE u32 look_up(u32 word, int half) const {
    const u32 pairs = and_or(word, 0x77777777, 0);  // with `&`, each half would be masked by itself
    const u32 odds = prmt(odd[0], odd[1], pairs >> 16 * half);
    return odds ^ prmt(to_even[0], to_even[1], word >> 16 * half);
  }
};

// A scale is the product of these two. Times 2**24, a subnormal one is normal.
DEVICE float lift_of(float scale) { return fabsf(scale) < 0x1p-126f ? 0x1p24f : 1; }
DEVICE float mantissa_of(float scale) {
  return __uint_as_float(and_or(__float_as_uint(scale * lift_of(scale)), 0x807fffff, 0x3f800000));
}
DEVICE float power_of(float scale) {
  const float lift = lift_of(scale);
  return __uint_as_float(__float_as_uint(scale * lift) & 0x7f800000) * (lift == 1 ? 1 : 0x1p-24f);
}
