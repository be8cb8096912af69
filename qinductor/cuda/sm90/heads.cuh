// The device functions of the results in ops/heads.py, for a warpgroup whose tile is one block of tokens of one head.
#pragma once

#include "codes.cuh"

constexpr int SIDE = 128;  // the tokens of a block, and the width of a head

// What the four warps tell each other. They all meet before the next tile, so it is not overwritten too early.
// A second result of one tile may rewrite `largest` while it is read, but with the same value.
struct Exchange {
  float sums[4][SIDE];
  unsigned largest[4];

  static int warp() { return threadIdx.x / 32 % 4; }
  static void meet() { asm volatile("bar.sync %0, 128;" ::"r"(3 + threadIdx.x / 128) : "memory"); }
};

template <class T>
struct Block {
  const Packed<T> (&lines)[4][SIDE / PIECE];  // with zeros past the last token
  Exchange& exchange;
  int tokens;  // from the block's first to its stream's last
  long long index, first_row;  // among the blocks and among the tokens of all the section's heads
};

// Put a finished fragment in the place of its products.
template <class T>
void keep(const Fragment& x, Packed<T>* pieces, const Place& at) {
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) pieces[piece] = at.exists ? pack<T>(x.pieces[piece]) : Packed<T>{};
}

template <class To, class T>
void store_rows(const Block<T>& block, const Operand& out, auto convert) {
#pragma unroll
  for (int line = 0; line < 4; ++line) {
    To* row = reinterpret_cast<To*>(out.data) + (block.first_row + row_of(line)) * SIDE + own_column();
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece)
      if (row_of(line) < block.tokens) eight_at(row + piece * PIECE) = convert(block.lines[line][piece]);
  }
}

template <class T>
void write_floats(const Block<T>& block, const Operand& out) {
  store_rows<T>(block, out, [](const Packed<T>& x) { return x; });
}

// Two threads that are HALF apart hold the same columns. Each takes over half of them.
template <int HALF>
void fold(float* sums) {
  const bool upper = threadIdx.x & HALF;
#pragma unroll
  for (int i = 0; i < HALF; ++i) {
    const float low = sums[i], high = sums[HALF + i];
    sums[i] = (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, HALF);
  }
}

template <class T>
void write_sums(const Block<T>& block, const Operand& out) {
  float sums[8 * PIECES] = {};
#pragma unroll
  for (int i = 0; i < 4 * 8 * PIECES; ++i) sums[i / 4] += unpack(block.lines[i % 4][i / 32])[i / 4 % 8];
  fold<16>(sums), fold<8>(sums), fold<4>(sums);
  const int column = threadIdx.x % 32 / 8 * PIECE + own_column() + (threadIdx.x & 4);
#pragma unroll
  for (int i = 0; i < 4; ++i) block.exchange.sums[Exchange::warp()][column + i] = sums[i];
  Exchange::meet();
  const auto by_warp = [&](int warp) { return block.exchange.sums[warp][threadIdx.x % SIDE]; };
  reinterpret_cast<float*>(out.data)[block.index * SIDE + threadIdx.x % SIDE] = by_warp(0) + by_warp(1) + by_warp(2) + by_warp(3);
}

// Returns what the values must be multiplied by. Magnitudes are compared as integers, where a NaN is the largest.
template <class T>
float write_scale(const Block<T>& block, const Operand& out, float factor) {
  unsigned pair = 0;
#pragma unroll
  for (int i = 0; i < 4 * PIECES * 4; ++i) pair = __vmaxu2(pair, block.lines[i / 16][i / 4 % 4].words[i % 4] & 0x7FFF7FFF);
  unsigned* largest = block.exchange.largest;
  largest[Exchange::warp()] = __reduce_max_sync(~0u, max(pair & 0xFFFF, pair >> 16));
  Exchange::meet();
  const T magnitude{static_cast<unsigned short>(max(max(largest[0], largest[1]), max(largest[2], largest[3])))};
  const int bits = min(__float_as_int(widen(magnitude) * factor), 0x7F800000);
  const int exponent = max((bits + EXPONENT_SHIFT) >> 23, LEAST_EXPONENT);
  if (threadIdx.x % 128 == 0) reinterpret_cast<int*>(out.data)[block.index] = max(exponent << 23, bits == 0x7F800000 ? bits : 0);
  return factor * power_of_two(127 - exponent);
}

template <class T>
void write_codes(const Block<T>& block, const Operand& out, const Operand& scales, float factor) {
  factor = write_scale(block, scales, factor);
  store_rows<Code>(block, out, [=](const Packed<T>& x) { return pack<Code>(times(unpack(x), factor)); });
}

// A word of the result has tokens 2t, 2t + 1, 2t + 8 and 2t + 9 of one channel. A thread's two lines are eight
// apart, so their codes travel in pairs, as the 16-bit elements of a matrix that the warp transposes.
template <class T>
void write_transposed(const Block<T>& block, const Operand& out, const Operand& scales, float factor) {
  factor = write_scale(block, scales, factor);
  const int lane = threadIdx.x % 32;
  char* own = out.data + (block.index * SIDE + lane / 8 * 8 + lane / 4 % 2) * SIDE + Exchange::warp() * 16 + lane % 4 * 4;
#pragma unroll
  for (int slab = 0; slab < 2; ++slab)
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      const Eight upper = times(unpack(block.lines[2 * slab][piece]), factor);
      const Eight lower = times(unpack(block.lines[2 * slab + 1][piece]), factor);
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        unsigned word = pack_pair(Code{}, upper[i], lower[i]) | pack_pair(Code{}, upper[i + 1], lower[i + 1]) << 16;
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
        *reinterpret_cast<unsigned*>(own + (piece * PIECE + i) * SIDE + slab * 64) = __byte_perm(word, 0, 0x3120);
      }
    }
}
