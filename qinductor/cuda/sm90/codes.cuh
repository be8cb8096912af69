// The device functions of ops/scale_groups.py: FP8 codes whose scale is a power of two, which is given by its exponent.
#pragma once

#include "fragment.cuh"

using Code = float8_e4m3fn;

inline float power_of_two(int exponent) { return __int_as_float(max(exponent + 127, 0) << 23); }

inline float largest(float so_far, const Eight& x) {
#pragma unroll
  for (int i = 0; i < 8; ++i) so_far = fmaxf(so_far, fabsf(x[i]));
  return so_far;
}

// The least one that keeps a magnitude within 448, which is 1.75 × 2^8.
inline int needed_exponent(float magnitude) {
  return min(max(((__float_as_int(magnitude) + 0x1FFFFF) >> 23) - 127 - 8, -EXPONENT_LIMIT), EXPONENT_LIMIT);
}

inline Eight times(const Eight& x, float factor) {
  return each_of_eight([=](float x) { return x * factor; }, x);
}

inline void store_codes(Fragment x, Row<Code, WHOLE> codes, Row<signed char, WHOLE> exponents) {
  const Place& at = codes.at;
  float magnitude = 0;
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece)
    if (at.has(piece)) magnitude = largest(magnitude, x.pieces[piece]);
  int exponent = needed_exponent(across_fragment(magnitude, [](float a, float b) { return fmaxf(a, b); }));
  if (USUAL_EXPONENT - SLACK < exponent && exponent < USUAL_EXPONENT) exponent = USUAL_EXPONENT;

#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) x.pieces[piece] = times(x.pieces[piece], power_of_two(-exponent));
  store(x, codes);
  if (at.exists && at.has(0) && own_column() == 0) exponents.data[at.start / SCALE_GROUP] = exponent;
}
