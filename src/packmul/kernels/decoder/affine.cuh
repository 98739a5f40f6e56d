// Groups whose weight of 0 may fall between two codes: offsets and fractional zero points.
//
// In 16 bits, `code * scale + offset` would cancel and leave little but the rounding of its terms.
// So the line is pivoted, in fp32, on the code whose weight is nearest 0:
//
//   weight = (code - pivot) * slope + intercept
//
// The intercept is then at most half a slope, or has the sign of the other term. Nothing cancels by
// more than a half, and every weight stays within 2 ulp.
#pragma once
#include "ptx/math.cuh"

struct Line {
  u32 pivot;  // in its low byte
  float slope, intercept;

  static DEVICE Line with_zero_point(float scale, float zero, float max_code) {
    const float pivot = nearest_code(zero * (1 / max_code), max_code);
    return {__float_as_uint(pivot), scale, (pivot - kRounder - zero) * scale};
  }

  static DEVICE Line with_offset(float scale, float offset, float max_code) {
    const float pivot = nearest_code(offset * (-1 / max_code) * rcp_approx_ftz(scale), max_code);
    return {__float_as_uint(pivot), scale, fmaf(pivot - kRounder, scale, offset)};
  }

  // Divides the line by its size, which it returns, so that any line fits fp16.
  DEVICE float normalise() {
    const float size = fmaxf(fabsf(slope), fabsf(intercept));
    if (size != 0) slope /= size, intercept /= size;
    return size;
  }

 private:
  static constexpr float kRounder = 0x1p23f;  // in a sum with it, the mantissa is a whole number

  // To this share of the largest, plus kRounder. A NaN gives code 0.
  static DEVICE float nearest_code(float share, float max_code) {
    return fmaf(__saturatef(share), max_code, kRounder);
  }
};

// Each packs a lane's two channels into a word.

DEVICE u32 pack_pivots(const Line (&lines)[2], int second_offset) {
  return (lines[0].pivot & 0xff) | lines[1].pivot << (16 + second_offset);
}

template <class Type>
DEVICE u32 pack_slopes(const Line (&lines)[2], float first_unit, float second_unit) {
  return Type::pack(lines[0].slope * first_unit, lines[1].slope * second_unit);
}

template <class Type>
DEVICE u32 pack_intercepts(const Line (&lines)[2], float unit) {
  return Type::pack(lines[0].intercept * unit, lines[1].intercept * unit);
}
