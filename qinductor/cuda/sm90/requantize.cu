// Give a row of codes one scale: the largest among its groups'. Groups that have it already are not touched.
// The row may start with columns that are still floats, which are quantized here. A warp takes one row.
#include "codes.cuh"
#include "hopper.cuh"

struct Arguments {
  Code* codes;
  float* scales;
  const signed char* exponents;
  Operand floats;
  int rows, columns;  // the columns that the GEMM wrote
};

constexpr int STRIDE = 32 * 8;  // the columns that a warp takes at a time

extern "C" __global__ void __launch_bounds__(THREADS) qinductor_requantize(const Arguments a) {
  const int lane = threadIdx.x % 32, groups = (a.columns + SCALE_GROUP - 1) / SCALE_GROUP;
  const long long index = (1ll * blockIdx.x * THREADS + threadIdx.x) / 32;
  follow_previous_kernel();
  if (index >= a.rows) return;
  const int inner_size = a.floats.inner_size;
  const Place at{static_cast<int>(index) / inner_size, static_cast<int>(index) % inner_size};
  const Float* floats = row<Float, WHOLE, true, true>(a.floats, at).data;
  const signed char* exponents = a.exponents + index * groups;
  Code* codes = a.codes + index * (FLOATS + a.columns);

  float magnitude = 0;
#pragma unroll 12
  for (int column = lane * 8; column < FLOATS; column += STRIDE) magnitude = largest(magnitude, load_eight(floats + column));
  int highest = needed_exponent(magnitude), lowest = EXPONENT_LIMIT;
  for (int group = lane; group < groups; group += 32)
    highest = max(highest, exponents[group]), lowest = min(lowest, exponents[group]);
  highest = __reduce_max_sync(~0u, highest), lowest = __reduce_min_sync(~0u, lowest);
  if (lane == 0) a.scales[index] = power_of_two(highest);

#pragma unroll 12
  for (int column = lane * 8; column < FLOATS; column += STRIDE)
    eight_at(codes + column) = pack<Code>(times(load_eight(floats + column), power_of_two(-highest)));
  if (lowest == highest) return;

  // All loads of a batch come before its stores, so that they are in flight together.
  constexpr int BATCH = 4;
  for (int first = lane * 8; first < a.columns; first += BATCH * STRIDE) {
    int shifts[BATCH];
    Packed<Code> values[BATCH];
#pragma unroll
    for (int i = 0, column = first; i < BATCH; ++i, column += STRIDE) {
      shifts[i] = column < a.columns ? exponents[column / SCALE_GROUP] - highest : 0;
      if (shifts[i]) values[i] = eight_at(codes + FLOATS + column);
    }
#pragma unroll
    for (int i = 0, column = first; i < BATCH; ++i, column += STRIDE)
      if (shifts[i]) eight_at(codes + FLOATS + column) = pack<Code>(times(unpack(values[i]), power_of_two(shifts[i])));
  }
}
