// The device functions of ops/prims.py. Each takes a fragment, the rows of its other operands, and its constants.
// Each fma is spelled out, as in the Triton device functions, so that all tiles and kernels give the same bits.
#pragma once

#include "fragment.cuh"

inline float fast_tanh(float x) {  // good to 2^-11
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

Fragment add(Fragment x, auto residual) {
  return each([](float x, float r) { return x + r; }, x, residual);
}

Fragment adapt(Fragment x, auto term) { return add(x, term); }

Fragment gate_residual(Fragment x, auto gate, auto residual) {
  return each([](float x, float g, float r) { return fmaf(g, x, r); }, x, gate, residual);
}

inline Fragment gelu(Fragment x) {
  return each([](float x) { return fmaf(0.5f * x, erff(x * 0.7071067811865476f), 0.5f * x); }, x);
}

inline Fragment gelu_tanh(Fragment x) {
  auto inner = [](float x) { return x * fmaf(0.035677408136300125f * x, x, 0.7978845608028654f); };
  return each([=](float x) { return fmaf(0.5f * x, fast_tanh(inner(x)), 0.5f * x); }, x);
}

inline Fragment silu(Fragment x) {
  return each([](float x) { return __fdividef(x, 1 + __expf(-x)); }, x);
}

Fragment multiply(Fragment x, auto factor) {
  return each([](float x, float f) { return x * f; }, x, factor);
}

// Call `change` with the first piece of each head that lies between two columns.
template <int HEAD>
void each_head(const Fragment& x, int start, int stop, auto change) {
#pragma unroll
  for (int first = 0; first < PIECES; first += HEAD / PIECE)
    if (int column = x.start + first * PIECE; start <= column && column < stop) change(first);
}

template <class T, int HEAD, bool SHARED>
Fragment head_norm(Fragment x, Row<T, HEAD, SHARED> weight, float eps, int start, int stop) {
  each_head<HEAD>(x, start, stop, [&](int first) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < HEAD / 4; ++i) squares = fmaf(x.pieces[first + i / 8][i % 8], x.pieces[first + i / 8][i % 8], squares);
    float factor = rsqrtf(across_fragment(squares, [](float a, float b) { return a + b; }) / HEAD + eps);
#pragma unroll
    for (int piece = first; piece < first + HEAD / PIECE; ++piece)
      x.pieces[piece] = each_of_eight([=](float x, float w) { return x * factor * w; }, x.pieces[piece], weight[piece]);
  });
  return x;
}

// `turn` gets each pair of neighbouring columns, and the same pair of both tables.
template <class T, int HEAD, bool SHARED>
Fragment turn_pairs(Fragment x, Row<T, HEAD, SHARED> first_table, auto second_table, int start, int stop, auto turn) {
  each_head<HEAD>(x, start, stop, [&](int first) {
#pragma unroll
    for (int piece = first; piece < first + HEAD / PIECE; ++piece) {
      Eight &v = x.pieces[piece], a = first_table[piece], b = second_table[piece];
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        float2 turned = turn(float2{v[i], v[i + 1]}, float2{a[i], a[i + 1]}, float2{b[i], b[i + 1]});
        v[i] = turned.x, v[i + 1] = turned.y;
      }
    }
  });
  return x;
}

Fragment head_rope(Fragment x, auto cos, auto sin, int start, int stop) {
  return turn_pairs(x, cos, sin, start, stop, [](float2 v, float2 cos, float2 sin) {
    return float2{fmaf(v.x, cos.x, -v.y * sin.x), fmaf(v.y, cos.y, v.x * sin.y)};
  });
}

Fragment head_rope_matrix(Fragment x, auto on_even, auto on_odd, int start, int stop) {
  return turn_pairs(x, on_even, on_odd, start, stop, [](float2 v, float2 on_even, float2 on_odd) {
    return float2{fmaf(on_even.x, v.x, on_odd.x * v.y), fmaf(on_even.y, v.x, on_odd.y * v.y)};
  });
}

// The row of the part that holds it. `second` starts at `boundary` along the inner dimension.
template <class Part>
Part join(Part first, Part second, int boundary) {
  return {first.at.inner < boundary ? first.data : second.data, first.at};
}

// The row of a table that `index` numbers.
template <class Table>
Table gather(Table first, auto index, long long stride) {
  return {first.data + __ldg(index.data) * stride, first.at};
}
