// The device function of `low_rank`. It runs on the tensor cores, whose sums lie in a warp as wgmma's do.
#pragma once

#include "fragment.cuh"

// Two rows, eight apart, by a pair of neighbouring columns, in each thread. The sum has 16 terms.
#define DEFINE_MMA(T, name)                                                                                          \
  inline void mma(T, float* upper, float* lower, uint2 upper_row, uint2 lower_row, uint2 column) {                   \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." name "." name ".f32 "                                               \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                            \
        : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])                                             \
        : "r"(upper_row.x), "r"(lower_row.x), "r"(upper_row.y), "r"(lower_row.y), "r"(column.x), "r"(column.y));     \
  }
DEFINE_MMA(bfloat16, "bf16")
DEFINE_MMA(float16, "f16")
#undef DEFINE_MMA

// Eight neighbouring terms. A sum may take its terms in any order, so these serve as a thread's share of two steps.
struct Terms {
  uint2 steps[2];

  Terms() = default;
  Terms(const void* row) {
    const uint4 words = __ldg(static_cast<const uint4*>(row) + threadIdx.x % 4);
    steps[0] = {words.x, words.y}, steps[1] = {words.z, words.w};
  }
};

// Add `down @ up.T` to one piece of each line. `down` gives a line's row, and the piece begins at `column`.
template <int RANK, class T, int LINES, int COUNT>
void add_low_rank(Packed<T> (&products)[LINES][COUNT], int piece, auto down, const Operand& factor, int column) {
  Eight sums[LINES];
#pragma unroll
  for (int line = 0; line < LINES; ++line) sums[line] = unpack(products[line][piece]);
  // Four threads load each of the 8 columns of an mma. Columns 2 t and 2 t + 1 end in thread t of every four.
  const int stride = factor.inner_stride;
  const T* up = reinterpret_cast<T*>(factor.data) + (column + threadIdx.x % 32 / 8 * 8 + threadIdx.x / 4 % 2) * stride;
#pragma unroll 1
  for (int k = 0; k < RANK; k += 32) {
    Terms rows[LINES];
#pragma unroll
    for (int line = 0; line < LINES; ++line) rows[line] = Terms(down(line) + k);
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const Terms weights(up + i * stride + k);
#pragma unroll
      for (int line = 0; line < LINES; line += 2)
#pragma unroll
        for (int step = 0; step < 2; ++step)
          mma(T{}, &sums[line][i], &sums[line + 1][i], rows[line].steps[step], rows[line + 1].steps[step], weights.steps[step]);
    }
  }
#pragma unroll
  for (int line = 0; line < LINES; ++line) products[line][piece] = pack<T>(sums[line]);
}
