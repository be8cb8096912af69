// What the kernels of attention share. Two warpgroups have 64 queries each, and one thread of a third loads.
#pragma once

#include "floats.cuh"
#include "hopper.cuh"

#define INFINITE __int_as_float(0x7F800000)

constexpr int SIDE = 128;  // the tokens of a block
constexpr int LOADER = 256;
constexpr int HELD = SIDE / 2;  // by a thread, of a block's scores: in two lines, two columns out of every eight

inline int count_blocks(int tokens) { return (tokens + SIDE - 1) / SIDE; }

// Within a block of queries.
inline int query_of(int line) { return threadIdx.x / 32 * 16 + line * 8 + threadIdx.x % 32 / 4; }

inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline float largest_in_line(float own) {
  own = fmaxf(own, __shfl_xor_sync(~0u, own, 1));
  return fmaxf(own, __shfl_xor_sync(~0u, own, 2));
}

inline float larger(float a, float b) { return fmaxf(a, b); }
inline int larger(int a, int b) { return max(a, b); }  // which Hopper can do for three at once

template <class T>
float2 largest_in_lines(const T (&scores)[HELD], float factor) {
  T most[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
  for (int i = 4; i < HELD; ++i) most[i % 4] = larger(most[i % 4], scores[i]);
  return {largest_in_line(larger(most[0], most[1])) * factor, largest_in_line(larger(most[2], most[3])) * factor};
}

template <class T, int COUNT>
void pin_all(T (&values)[COUNT]) {
#pragma unroll
  for (T& value : values) pin(value);
}

template <class Ring>
void wait_for_next(Ring ring) {
  ring.advance();
  ring.filled().wait(ring.lap);
}

// Each warp of so many `blocks` releases a stage.
template <class Ring>
void prepare(Ring ring, unsigned stages, int blocks = 1) {
  if ((ring.stage = threadIdx.x) < stages) ring.filled().init(1), ring.emptied().init(blocks * LOADER / 32);
}
