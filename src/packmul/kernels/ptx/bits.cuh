// Moving bits within registers.
#pragma once
#include "ptx/types.cuh"

// A lop3 table is the wanted expression, evaluated on these three.
constexpr u8 kLopA = 0xf0, kLopB = 0xcc, kLopC = 0xaa;

template <u8 kTable>
DEVICE u32 lop3(u32 a, u32 b, u32 c) {
  u32 d;
  asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(d) : "r"(a), "r"(b), "r"(c), "n"(kTable));
  return d;
}

// (a & mask) | ones. With constant operands the compiler would spend two instructions on it.
DEVICE u32 and_or(u32 a, u32 mask, u32 ones) {
  return lop3<(kLopA & kLopB) | kLopC>(a, mask, ones);
}

// Nibble i of `selector` picks byte i of the result: 0-3 from `a`, 4-7 from `b`.
DEVICE u32 prmt(u32 a, u32 b, u32 selector) {
  u32 d;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(selector));
  return d;
}

// One half of `pair`, in both halves. Spelled this way it folds into the instruction that uses it.
DEVICE u32 splat_half(u32 pair, int half) {
  u16 halves[2];
  u32 d;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(d) : "h"(halves[half]));
  return d;
}

// One byte of `word`, in the low byte of both halves.
DEVICE u32 splat_byte(u32 word, int byte) { return prmt(word, 0, 0x4040 + 0x0101 * byte); }

// The two bytes of one half of `word`, each in a half of its own: above them zeros, or their signs.
DEVICE u32 spread_bytes(u32 word, int half) { return prmt(word, 0, 0x4140 + 0x0202 * half); }
DEVICE u32 spread_signed_bytes(u32 word, int half) {
  return prmt(word, 0, 0x9180 + 0x2222 * half);  // a selector's top bit asks for the sign
}

// `sum` plus the products of the four bytes of `a` and of `b`.
DEVICE u32 dp4a(u32 a, u32 b, u32 sum) {
  u32 d;
  asm("dp4a.u32.u32 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(sum));
  return d;
}

// The distance between each byte of `a` and of `b`.
DEVICE u32 vabsdiff4(u32 a, u32 b) {
  u32 d;
  asm("vabsdiff4.u32.u32.u32 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(0));
  return d;
}

// `a - b` for bytes under 128, each as a sign and a size. a + 128 - b is under 128 just if a < b.
DEVICE u32 signed_distances(u32 a, u32 b) {
  return lop3<(~kLopA & kLopB) | kLopC>(a + (0x80808080 - b), 0x80808080, vabsdiff4(a, b));
}
