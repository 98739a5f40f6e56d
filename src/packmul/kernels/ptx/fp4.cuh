// Blackwell's conversion to e2m1, which needs an `a` target.
#pragma once
#include "ptx/types.cuh"

// Eight values, the first in the lowest nibble. The instruction's result is a single byte, for
// which inline assembly has no constraint, so four of them go together.
DEVICE u32 cvt_satfinite_e2m1x8(const float (&v)[8]) {
  u32 d;
  asm("{\n.reg .b8 b0, b1, b2, b3;\n"
      "cvt.rn.satfinite.e2m1x2.f32 b0, %2, %1;\n"
      "cvt.rn.satfinite.e2m1x2.f32 b1, %4, %3;\n"
      "cvt.rn.satfinite.e2m1x2.f32 b2, %6, %5;\n"
      "cvt.rn.satfinite.e2m1x2.f32 b3, %8, %7;\n"
      "mov.b32 %0, {b0, b1, b2, b3};\n}"
      : "=r"(d)
      : "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]), "f"(v[4]), "f"(v[5]), "f"(v[6]), "f"(v[7]));
  return d;
}
