// An epilogue works on fragments. A fragment is part of one row, and lies in four neighbouring threads.
// It has pieces of 32 columns, and each thread holds 8 neighbouring columns of each piece.
#pragma once

#include "floats.cuh"

constexpr int PIECE = 32, PIECES = FRAGMENT / PIECE;

struct Fragment {
  Eight pieces[PIECES];
  int start;  // its first column

  const Eight& operator[](int piece) const { return pieces[piece]; }
};

// This thread's first column within a piece.
inline int own_column() { return threadIdx.x % 4 * 8; }

// wgmma gives a thread two rows, eight apart, of each slab of 64. These are its lines.
inline int row_of(int line, int top = 0) {
  return top + line / 2 * 64 + threadIdx.x / 32 % 4 * 16 + line % 2 * 8 + threadIdx.x % 32 / 4;
}

template <class Combine>
float across_fragment(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(~0u, value, 1));
  return combine(value, __shfl_xor_sync(~0u, value, 2));
}

// A tensor [outer, inner, columns] whose columns are adjacent.
struct Operand {
  char* data;
  long long outer_stride, inner_stride, inner_size;
};

// Where a fragment lies in the output.
struct Place {
  int outer, inner, start, columns;
  bool exists;  // if its row does not, the last row stands in for it and nothing is stored

  bool has(int piece) const { return !RAGGED || start + piece * PIECE < columns; }
};

// One row of an operand. Its WIDTH is that of the output, 1, or that of a head, which it repeats for.
constexpr int WHOLE = 0;

template <class T, int WIDTH, bool SHARED = false>  // whether neighbouring rows have the same one
struct Row {
  T* data;
  const Place& at;

  T* address(int piece) const {
    if constexpr (WIDTH == WHOLE) return data + (at.has(piece) ? at.start + piece * PIECE : 0) + own_column();
    else return data + piece * PIECE % WIDTH + own_column();
  }

  Eight operator[](int piece) const {
    if constexpr (WIDTH == 1) return repeated(widen(*data));
    else return load_eight<SHARED>(address(piece));
  }
};

// The flags tell along which dimensions the operand varies.
template <class T, int WIDTH, bool OUTER, bool INNER>
Row<T, WIDTH, !INNER> row(const Operand& x, const Place& at, int inner_start = 0) {
  long long offset = (OUTER ? at.outer * x.outer_stride : 0) + (INNER ? (at.inner - inner_start) * x.inner_stride : 0);
  return {reinterpret_cast<T*>(x.data) + offset, at};
}

// Stands for an operand that is left out.
struct Constant {
  float value;

  Eight operator[](int) const { return repeated(value); }
};

template <class Function, class... Eights>
Eight each_of_eight(Function function, const Eights&... arguments) {
  Eight result;
#pragma unroll
  for (int i = 0; i < 8; ++i) result[i] = function(arguments[i]...);
  return result;
}

template <class Function, class... Rows>
Fragment each(Function function, Fragment x, const Rows&... rows) {
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) x.pieces[piece] = each_of_eight(function, x.pieces[piece], rows[piece]...);
  return x;
}

template <class T>
Fragment unpack(const Packed<T>* pieces, const Place& at) {
  Fragment x{.start = at.start};
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) x.pieces[piece] = unpack(pieces[piece]);
  return x;
}

template <class T>
void store(const Packed<T>* pieces, Row<T, WHOLE> out) {
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece)
    if (out.at.exists && out.at.has(piece)) eight_at(out.address(piece)) = pieces[piece];
}

template <class T>
void store(const Fragment& x, Row<T, WHOLE> out) {
  Packed<T> pieces[PIECES];
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) pieces[piece] = pack<T>(x.pieces[piece]);
  store(pieces, out);
}
