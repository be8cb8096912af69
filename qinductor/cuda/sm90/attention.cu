// `attend` on FP8 heads of 128, on sm_90a.
//
// A block stays on its SM and walks over tiles of 128 queries. One thread loads the keys and values that a tile
// sees, and notes down their scales. Two warpgroups have 64 of its queries each and take turns to multiply, so
// that one's softmax runs under the other's products.
#include "softmax.cuh"

struct Arguments {
  TensorMap q, k, v;
  Output* out;
  const float *q_scales, *k_scales, *v_scales;
  // Null if attention is dense. Sparse tiles differ in length, so they are handed out by a counter from zero.
  const int* kept;
  int* tickets;
  int heads, tiles, queries, keys;
};

constexpr int BOX_BYTES = SIDE * SIDE, ONES_BYTES = 8 * SIDE;  // a head is as wide as a block is long

using Queries = RingOf<2, BOX_BYTES>;
using Keys = RingOf<STAGES, 2 * BOX_BYTES + ONES_BYTES>;  // then their values, and eight more channels of ones
using Product = float[HELD + 4];

// What the loader tells of each stage. A tile without steps is the end.
struct Tile {
  int index, steps;
};
struct alignas(16) Step {
  float factor, v_scale;
  int keys;
};
struct Notes {
  Tile tiles[2];
  Step steps[STAGES];
};

// A short block is filled up from the next head. Those queries are not stored, and those keys are masked.
void load_tiles(const Arguments& a, Queries queries, Keys keys, Notes& notes) {
  const int query_blocks = count_blocks(a.queries), key_blocks = count_blocks(a.keys);
  for (int tile = blockIdx.x; tile < a.tiles; tile = gridDim.x + (a.kept ? atomicAdd(a.tickets, 1) : tile)) {
    const int* listed = a.kept + static_cast<long long>(tile) * (1 + key_blocks);
    const int head = tile / query_blocks, steps = a.kept ? listed[0] : key_blocks;
    const float q_scale = a.q_scales[tile];
    queries.emptied().wait(queries.lap ^ 1);
    notes.tiles[queries.stage] = {tile, steps};
    queries.filled().expect(BOX_BYTES);
    load_box<1>(queries.start(), a.q, {0, head * a.queries + tile % query_blocks * SIDE}, queries.filled());
    queries.advance();
#pragma unroll 1
    for (int step = 0; step < steps; ++step, keys.advance()) {
      const int number = a.kept ? listed[1 + step] : step, block = head * key_blocks + number;
      const Step note{q_scale * a.k_scales[block], a.v_scales[block], a.keys - number * SIDE};
      keys.emptied().wait(keys.lap ^ 1);
      notes.steps[keys.stage] = note;
      keys.filled().expect(2 * BOX_BYTES);
      load_box<1>(keys.start(), a.k, {0, head * a.keys + number * SIDE}, keys.filled());
      load_box<1>(keys.start() + BOX_BYTES, a.v, {0, 0, 0, 0, block * (SIDE / 32)}, keys.filled());
    }
  }
  queries.emptied().wait(queries.lap ^ 1);
  notes.tiles[queries.stage] = {};
  queries.filled().arrive();
}

inline float reciprocal_of_power(float x) { return __int_as_float((254 << 23) - __float_as_int(x)); }

// Triton's `add_codes`, in the parts that wait for one product or the other.
//
// An exponential and a conversion for each score would take longer than both products. But e4m3's codes are nearly
// a logarithmic scale, eight to a doubling, so a weight's code is taken to be linear in its score. That errs by
// 3.1% where rounding errs by 2.7%. The total is of these very weights: it is their product with a row of ones.
struct Softmax {
  float sums[HELD] = {}, scale = 1, total[2] = {};
  float highest[2] = {-INFINITE, -INFINITE}, level[2] = {-INFINITE, -INFINITE};
  float fading[2], ratio;  // what the block of `weights` does to the total, and what else to the sums
  unsigned weights[HELD / 4];

  static float2 largest(float (&scores)[HELD], const Step& step) {
    if (step.keys < SIDE) {
      const int keys = step.keys - threadIdx.x % 4 * 2;
#pragma unroll
      for (int i = 0; i < HELD; ++i) scores[i] = i / 4 * 8 + i % 2 < keys ? scores[i] : -INFINITE;
    }
    return largest_in_lines(scores, step.factor);
  }

  void weigh(const float (&scores)[HELD], const Step& step, float2 largest) {
    constexpr float TOP = 126, SLOPE = 8 / TOP;  // the largest code, and a doubling as a part of it
    // The last term is a NaN if a query or a key is not finite, which saturating would hide.
    ratio = scale * reciprocal_of_power(step.v_scale) + step.factor * 0;
    scale = step.v_scale;
    float offset[2];
#pragma unroll
    for (int line = 0; line < 2; ++line) {
      const float own = line ? largest.y : largest.x, before = level[line];
      highest[line] = fmaxf(highest[line], own);
      level[line] = fmaxf(own, highest[line] - DEPTH);
      fading[line] = power_of_two(before - level[line]);
      // Rounded up, so that the largest score reaches the top however large it is.
      offset[line] = __fmaf_ru(level[line], -SLOPE, 1);
    }
    // Adding 2**23 leaves the code in the low byte.
    const auto code = [&](int i) {
      return __float_as_uint(__saturatef(scores[i] * (step.factor * SLOPE) + offset[i / 2 % 2]) * TOP + 0x1p23f);
    };
    // The values' keys are in the order that makes a thread's own weights its part of the operand.
#pragma unroll
    for (int word = 0; word < HELD / 4; ++word) {
      const int i = word / 2 * 8 + word % 2 * 2;
      weights[word] = __byte_perm(__byte_perm(code(i), code(i + 1), 0x40), __byte_perm(code(i + 4), code(i + 5), 0x40), 0x5410);
    }
  }

  void add(Product& product) {
    pin_all(product);
#pragma unroll
    for (int i = 0; i < HELD; ++i) sums[i] = sums[i] * (fading[i / 2 % 2] * ratio) + product[i];
#pragma unroll
    for (int line = 0; line < 2; ++line) total[line] = total[line] * fading[line] + product[HELD + 2 * line];
  }
};

void start_scores(float (&scores)[HELD], unsigned queries, const Keys& keys) {
  const auto q = describe_rows(queries), k = describe_rows(keys.start());
  begin_products();
  first_wgmma(scores, q, k);
#pragma unroll
  for (int depth = 32; depth < SIDE; depth += 32) wgmma(scores, q + depth / 16, k + depth / 16);
  commit_products();
}

void start_product(Product& product, const unsigned (&weights)[HELD / 4], const Keys& keys) {
  const auto v = describe_rows(keys.start() + BOX_BYTES);
  begin_products();
  first_wgmma(product, weights, v);
#pragma unroll
  for (int depth = 32; depth < SIDE; depth += 32) wgmma(product, weights + depth / 8, v + depth / 16);
  commit_products();
}

// The map of `v` orders its channels as the GEMM's does the weights, so a thread has eight neighbours at a time.
void store(const Arguments& a, const Softmax& softmax, int tile) {
  const int blocks = count_blocks(a.queries), head = tile / blocks;
#pragma unroll
  for (int line = 0; line < 2; ++line) {
    const float factor = __fdividef(softmax.scale, softmax.total[line]);
    const int query = tile % blocks * SIDE + query_of(line);
    const long long row = (static_cast<long long>(head / a.heads) * a.queries + query) * a.heads + head % a.heads;
#pragma unroll
    for (int piece = 0; piece < SIDE / 32; ++piece) {
      Eight values;
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = softmax.sums[piece * 16 + i / 2 * 4 + line * 2 + i % 2] * factor;
      if (query < a.queries) eight_at(a.out + row * SIDE + piece * 32 + threadIdx.x % 4 * 8) = pack<Output>(values);
    }
  }
}

// Each turn starts the scores of one block, and the product of the block before it.
void compute_tiles(const Arguments& a, Queries queries, Keys keys, const Notes& notes, int group) {
  if (group) give_turn(1);
  for (;; queries.advance(), keys.advance()) {
    queries.filled().wait(queries.lap);
    const Tile tile = notes.tiles[queries.stage];
    if (!tile.steps) break;
    const unsigned own = queries.start() + group * BOX_BYTES / 2;
    Softmax softmax;
    float scores[HELD];
    Product product;

    keys.filled().wait(keys.lap);
    const Step first = notes.steps[keys.stage];
    wait_for_turn(1 + group);
    start_scores(scores, own, keys);
    give_turn(2 - group);
    wait_for_products<0>();
    pin_all(scores);
    softmax.weigh(scores, first, Softmax::largest(scores, first));
    if (tile.steps > 1) wait_for_next(keys);

#pragma unroll 1
    for (int left = tile.steps - 1; left; --left) {
      const Keys previous = keys;
      keys.advance();
      const Step step = notes.steps[keys.stage];
      pin_all(softmax.weights), pin_all(softmax.sums);
      wait_for_turn(1 + group);
      start_scores(scores, own, keys);
      start_product(product, softmax.weights, previous);
      give_turn(2 - group);
      wait_for_products<1>();
      pin_all(scores);
      float2 largest = Softmax::largest(scores, step);
      pin(largest.x), pin(largest.y);
      // This branch also keeps ptxas from waiting for the product before it has worked on the scores.
      if (left > 1) wait_for_next(keys);
      wait_for_products<0>();
      previous.emptied().release<1>();
      softmax.add(product);
      softmax.weigh(scores, step, largest);
    }

    queries.emptied().release<1>();
    pin_all(softmax.weights);
    start_product(product, softmax.weights, keys);
    wait_for_products<0>();
    keys.emptied().release<1>();
    softmax.add(product);
    store(a, softmax, tile.index);
  }
  if (!group) wait_for_turn(1);
}

extern "C" __global__ void __launch_bounds__(LOADER + 128, 1) qinductor_attention(const __grid_constant__ Arguments a) {
  // The notes, and then each ring, start at a multiple of 1024 bytes, as swizzled rows need.
  extern __shared__ __align__(1024) char shared[];
  Notes& notes = *reinterpret_cast<Notes*>(shared);
  const Queries queries{static_cast<unsigned>(__cvta_generic_to_shared(shared)) + 1024};
  const Keys keys{queries.base + 2 * BOX_BYTES + 1024};
  prepare(queries, 2), prepare(keys, STAGES);
  for (Keys stage = keys; stage.stage < STAGES && threadIdx.x < ONES_BYTES / 4; ++stage.stage)
    store_shared(stage.start() + 2 * BOX_BYTES + 4 * threadIdx.x, 0x38383838);
  publish_to_products();
  publish_barriers();
  if (threadIdx.x == LOADER) prefetch(a.q), prefetch(a.k), prefetch(a.v);
  __syncthreads();
  follow_previous_kernel();

  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (group == 2) {
    shrink_registers<24>();
    if (threadIdx.x == LOADER) load_tiles(a, queries, keys, notes);
  } else {
    grow_registers<240>();
    compute_tiles(a, queries, keys, notes, group);
  }
}
