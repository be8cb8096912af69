// `attend` on 8-bit heads of 128, on sm_90a. The values are FP8, and queries and keys are FP8 or INT8.
//
// A block stays on its SM and walks over tiles of 128 queries. One thread loads the keys and values that a tile
// sees, and notes down their scales. Two warpgroups have 64 of its queries each and take turns to multiply, so
// that one's softmax runs under the other's products.
#include "softmax.cuh"

// Where a tensor's entries lie for each sample, head and block of queries, in its own elements.
template <class T>
struct Rows {
  const T* data;
  int strides[3];

  const T* at(int sample, int head, int block) const {
    return data + static_cast<long long>(sample) * strides[0] + static_cast<long long>(head) * strides[1] + block * strides[2];
  }
};

struct alignas(64) KeysAndValues {
  TensorMap k, v;
  const float *k_scales, *v_scales;
  int count;
};

struct Arguments {
  TensorMap q;
  KeysAndValues own, pooled;
  Output* out;
  const float* q_scales;
  int* tickets;  // listed tiles differ in length, so they are handed out by a counter from zero
  Rows<int> kept, biased;
  Rows<float> bias, pooled_bias;
  int heads, group, tiles, queries;
};

static_assert(sizeof(KeysAndValues) == 320 && sizeof(Rows<int>) == 24, "as attention.py packs them");

constexpr int BOX_BYTES = SIDE * SIDE, ONES_BYTES = 8 * SIDE;  // a head is as wide as a block is long

using Queries = RingOf<2, BOX_BYTES>;
using Keys = RingOf<STAGES, 2 * BOX_BYTES + ONES_BYTES>;  // then their values, and eight more channels of ones
using Product = float[HELD + 4];

// What the loader tells of each stage. A tile whose index is negative is the end.
struct alignas(16) Tile {
  int index, steps, biased;  // the steps that have a bias come first
};
struct alignas(16) Step {
  float factor, v_scale;
  int keys;
};
struct Notes {
  Tile tiles[2];
  Step steps[STAGES];
  const float* biases[STAGES];  // or null
};

// A short block is filled up from the next head. Those keys are masked.
void load_keys(const KeysAndValues& from, int head, int number, float q_scale, const float* bias, Keys& keys, Notes& notes) {
  const int block = head * count_blocks(from.count) + number;
  const Step note{q_scale * from.k_scales[block], from.v_scales[block], from.count - number * SIDE};
  keys.emptied().wait(keys.lap ^ 1);
  notes.steps[keys.stage] = note;
  if (BIASED || POOLED) notes.biases[keys.stage] = bias ? bias + number * SIDE : nullptr;
  keys.filled().expect(2 * BOX_BYTES);
  load_box<1>(keys.start(), from.k, {0, head * from.count + number * SIDE}, keys.filled());
  load_box<1>(keys.start() + BOX_BYTES, from.v, {0, 0, 0, 0, block * (SIDE / 32)}, keys.filled());
  keys.advance();
}

// So is a short block of queries, which are not stored.
void load_tiles(const Arguments& a, Queries queries, Keys keys, Notes& notes) {
  const int query_blocks = count_blocks(a.queries);
  for (int tile = blockIdx.x; tile < a.tiles; tile = gridDim.x + (LISTED ? atomicAdd(a.tickets, 1) : tile)) {
    const int head = tile / query_blocks, block = tile % query_blocks, shared = head / a.group;
    const auto row = [&](const auto& rows) { return rows.at(head / a.heads, head % a.heads, block); };
    const int kept = LISTED ? *row(a.kept) : count_blocks(a.own.count), biased = BIASED ? *row(a.biased) : 0;
    const int pooled = POOLED ? a.pooled.count / SIDE : 0;
    const float q_scale = INTEGERS ? 1 : a.q_scales[tile];
    queries.emptied().wait(queries.lap ^ 1);
    notes.tiles[queries.stage] = {tile, biased + pooled + kept, biased + pooled};
    queries.filled().expect(BOX_BYTES);
    load_box<1>(queries.start(), a.q, {0, head * a.queries + block * SIDE}, queries.filled());
    queries.advance();
#pragma unroll 1
    for (int step = 0; step < biased; ++step) load_keys(a.own, shared, row(a.biased)[1 + step], q_scale, row(a.bias), keys, notes);
#pragma unroll 1
    for (int step = 0; step < pooled; ++step) load_keys(a.pooled, shared, step, q_scale, row(a.pooled_bias), keys, notes);
#pragma unroll 1
    for (int step = 0; step < kept; ++step) load_keys(a.own, shared, LISTED ? row(a.kept)[1 + step] : step, q_scale, nullptr, keys, notes);
  }
  queries.emptied().wait(queries.lap ^ 1);
  notes.tiles[queries.stage] = {-1};
  queries.filled().arrive();
}

inline float reciprocal_of_power(float x) { return __int_as_float((254 << 23) - __float_as_int(x)); }

// Shift two values into the low half of a word, each rounded to a byte. They saturate, and a NaN gives zero.
inline unsigned push_bytes(unsigned word, float low, float high) {
  asm("{ .reg .s32 high, low; cvt.rni.s32.f32 high, %1; cvt.rni.s32.f32 low, %2; cvt.pack.sat.u8.s32.b32 %0, high, low, %0; }"
      : "+r"(word) : "f"(high), "f"(low));
  return word;
}

// Triton's `add_codes`, in the parts that wait for one product or the other.
//
// An exponential and a conversion for each score would take longer than both products. But e4m3's codes are nearly
// a logarithmic scale, eight to a doubling, so a weight's code is taken to be linear in its score. That errs by
// 3.1% where rounding errs by 2.7%. The total is of these very weights: it is their product with a row of ones.
// It starts as Triton's `one_faint_key`.
struct Softmax {
  float sums[HELD] = {}, scale = 1, total[2] = {1, 1};
  float highest[2] = {-1e36f, -1e36f}, level[2] = {-1e36f, -1e36f};
  float q_scale[2] = {1, 1};  // unless the block of queries has one, which is in each step's factor
  // What a block does to the sums and the total before it: that of `weights`, and that of the last product.
  struct Fading {
    float sums[2] = {1, 1}, total[2] = {1, 1};
  } weighed, multiplied;
  unsigned weights[HELD / 4];

  // A block's scores as floats, what makes logits of each line, and the largest score of each line.
  struct Scores {
    float values[HELD], factor[2], top[2];
  };

  void read(Scores& scores, Score (&products)[HELD], const Step& step, const float* bias) const {
    pin_all(products);
#pragma unroll
    for (int line = 0; line < 2; ++line) scores.factor[line] = step.factor * q_scale[line];
    if (INTEGERS && !bias && (BIASED || step.keys >= SIDE)) {
      const float2 top = largest_in_lines(products, 1);
      scores.top[0] = top.x, scores.top[1] = top.y;
#pragma unroll
      for (int i = 0; i < HELD; ++i) scores.values[i] = products[i];
      return;
    }
#pragma unroll
    for (int i = 0; i < HELD; ++i) scores.values[i] = products[i];
    if (bias) {
#pragma unroll
      for (int i = 0; i < HELD; ++i)
        scores.values[i] = fmaf(scores.values[i], scores.factor[i / 2 % 2], __ldg(bias + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2) * LOG2_E);
      scores.factor[0] = scores.factor[1] = 1;
    }
    if (!BIASED && step.keys < SIDE) {
      const int keys = step.keys - threadIdx.x % 4 * 2;
#pragma unroll
      for (int i = 0; i < HELD; ++i) scores.values[i] = i / 4 * 8 + i % 2 < keys ? scores.values[i] : -INFINITE;
    }
    const float2 top = largest_in_lines(scores.values, 1);
    scores.top[0] = top.x, scores.top[1] = top.y;
  }

  void weigh(const Scores& scores, const Step& step) {
    constexpr float TOP = 126, DOUBLING = 8;  // in codes
    // The last term is a NaN if a query or a key is not finite, which saturating would hide.
    const float ratio = scale * reciprocal_of_power(step.v_scale) + step.factor * 0;
    scale = step.v_scale;
    float slope[2], offset[2];
#pragma unroll
    for (int line = 0; line < 2; ++line) {
      const float own = __fmul_rn(scores.top[line], scores.factor[line]), before = level[line];
      highest[line] = fmaxf(highest[line], own);
      level[line] = fmaxf(own, highest[line] - DEPTH);
      weighed.total[line] = power_of_two(before - level[line]);
      weighed.sums[line] = weighed.total[line] * ratio;
      // Beyond this slope, rounding would take the largest score away from its code.
      slope[line] = fminf(scores.factor[line] * DOUBLING, __fdividef(0x1p20f, fabsf(scores.top[line])));
      // If all of a line's keys are dead, this is a NaN.
      offset[line] = fmaf(scores.top[line], -slope[line], (own - level[line]) * DOUBLING + TOP);
    }
    const auto code = [&](int i) { return fmaf(scores.values[i], slope[i / 2 % 2], offset[i / 2 % 2]); };
    // The values' keys are in the order that makes a thread's own weights its part of the operand.
#pragma unroll
    for (int word = 0; word < HELD / 4; ++word) {
      const int i = word / 2 * 8 + word % 2 * 2;
      weights[word] = push_bytes(push_bytes(0, code(i + 4), code(i + 5)), code(i), code(i + 1));
    }
  }

  void add(Product& product, const Fading& fading) {
    pin_all(product);
#pragma unroll
    for (int i = 0; i < HELD; ++i) sums[i] = sums[i] * fading.sums[i / 2 % 2] + product[i];
#pragma unroll
    for (int line = 0; line < 2; ++line) total[line] = total[line] * fading.total[line] + product[HELD + 2 * line];
  }
};

void start_scores(Score (&scores)[HELD], unsigned queries, const Keys& keys) {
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
    const float factor = __fdividef(softmax.scale, softmax.total[line]) + softmax.q_scale[line] * 0;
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

void finish_step(Softmax& softmax, Keys& keys) {
  Product product;
  pin_all(softmax.weights);
  start_product(product, softmax.weights, keys);
  wait_for_products<0>();
  keys.emptied().release<1>();
  keys.advance();
  softmax.add(product, softmax.weighed);
}

void attend(Softmax& softmax, const Tile& tile, const Queries& queries, Keys& keys, const Notes& notes, int group) {
  const unsigned own = queries.start() + group * BOX_BYTES / 2;
  Score products[HELD];
  Softmax::Scores scores;

  // The first step goes alone. So does each that has a bias, for which a product under way leaves no registers.
  int taken = 1;
#pragma unroll 1
  for (;; ++taken) {
    keys.filled().wait(keys.lap);
    const Step step = notes.steps[keys.stage];
    wait_for_turn(1 + group);
    start_scores(products, own, keys);
    give_turn(2 - group);
    wait_for_products<0>();
    softmax.read(scores, products, step, BIASED || POOLED ? notes.biases[keys.stage] : nullptr);
    softmax.weigh(scores, step);
    if (!(BIASED || POOLED) || taken >= tile.biased) break;
    finish_step(softmax, keys);
  }
  if (tile.steps > taken) wait_for_next(keys);

  // Each turn starts the scores of one block, and the product of the block before it. In between, while the
  // scores are under way, it adds the product of the turn before.
  Product product = {};
#pragma unroll 1
  for (int left = tile.steps - taken; left; --left) {
    const Keys previous = keys;
    keys.advance();
    const Step step = notes.steps[keys.stage];
    pin_all(softmax.weights), pin_all(softmax.sums);
    wait_for_turn(1 + group);
    start_scores(products, own, keys);
    softmax.add(product, softmax.multiplied);
    pin_all(softmax.sums), pin_all(softmax.total);
    softmax.multiplied = softmax.weighed;
    start_product(product, softmax.weights, previous);
    give_turn(2 - group);
    wait_for_products<1>();
    softmax.read(scores, products, step, nullptr);
    pin_all(scores.top);
    // This branch also keeps ptxas from waiting for the product before it has worked on the scores.
    if (left > 1) wait_for_next(keys);
    wait_for_products<0>();
    previous.emptied().release<1>();
    pin_all(product);
    softmax.weigh(scores, step);
  }

  queries.emptied().release<1>();
  softmax.add(product, softmax.multiplied);
  finish_step(softmax, keys);
}

void compute_tiles(const Arguments& a, Queries queries, Keys keys, const Notes& notes, int group) {
  if (group) give_turn(1);
  for (;; queries.advance()) {
    queries.filled().wait(queries.lap);
    const Tile tile = notes.tiles[queries.stage];
    if (tile.index < 0) break;
    Softmax softmax;
    const int blocks = count_blocks(a.queries);
#pragma unroll
    for (int line = 0; line < 2 * INTEGERS; ++line)
      softmax.q_scale[line] = a.q_scales[tile.index / blocks * a.queries + min(tile.index % blocks * SIDE + query_of(line), a.queries - 1)];
    if (!BIASED || __shfl_sync(~0u, tile.steps, 0)) attend(softmax, tile, queries, keys, notes, group);
    else queries.emptied().release<1>();  // its mask leaves no key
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
  if (threadIdx.x == LOADER) prefetch(a.q), prefetch(a.own.k), prefetch(a.own.v);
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
