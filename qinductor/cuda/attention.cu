// `attend` on FP8 heads of 128, on sm_90a.
//
// A block stays on its SM and walks over tiles of 128 queries. One thread loads the keys and values that a tile
// sees, and notes down their scales. Two warpgroups have 64 of its queries each and take turns to multiply, so
// that one's softmax runs under the other's products.
#include "floats.cuh"
#include "hopper.cuh"

struct Arguments {
  TensorMap q, k, v;
  Output* out;
  const float *q_scales, *k_scales, *v_scales;
  // Null if attention is dense. Sparse tiles differ in length, so they are handed out by a counter from zero.
  const int* kept;
  int* tickets;
  int heads, tiles, queries, keys;
};

constexpr int SIDE = 128;  // the tokens of a block, and the width of a head
constexpr int BOX_BYTES = SIDE * SIDE, LOADER = 256;
constexpr int HELD = SIDE / 2;  // by a thread, of a product: in two lines, two columns out of every eight

using Queries = RingOf<2, BOX_BYTES>;
using Keys = RingOf<STAGES, 2 * BOX_BYTES>;  // and their values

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

inline int count_blocks(int tokens) { return (tokens + SIDE - 1) / SIDE; }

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
    load_box<2, false>(queries.start(), a.q, 0, head * a.queries + tile % query_blocks * SIDE, queries.filled(), 0);
    queries.advance();
#pragma unroll 1
    for (int step = 0; step < steps; ++step, keys.advance()) {
      const int number = a.kept ? listed[1 + step] : step, block = head * key_blocks + number;
      const Step note{q_scale * a.k_scales[block], a.v_scales[block], a.keys - number * SIDE};
      keys.emptied().wait(keys.lap ^ 1);
      notes.steps[keys.stage] = note;
      keys.filled().expect(2 * BOX_BYTES);
      load_box<2, false>(keys.start(), a.k, 0, head * a.keys + number * SIDE, keys.filled(), 0);
      load_box<5, false>(keys.start() + BOX_BYTES, a.v, 0, block * (SIDE / 32), keys.filled(), 0);
    }
  }
  queries.emptied().wait(queries.lap ^ 1);
  notes.tiles[queries.stage] = {};
  queries.filled().arrive();
}

inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <class T, int COUNT>
void pin_all(T (&values)[COUNT]) {
#pragma unroll
  for (T& value : values) pin(value);
}

// The twin of `add_codes` in Triton, in the parts that wait for one product or the other.
struct Softmax {
  float sums[HELD] = {}, scale = 1, total[2] = {}, level[2] = {-INFINITE, -INFINITE};
  float fading[2];  // what the block of `weights` does to `sums`
  unsigned weights[HELD / 4];

  // The levels after a block.
  float2 raised(float (&scores)[HELD], const Step& step) const {
    if (step.keys < SIDE) {
      const int keys = step.keys - threadIdx.x % 4 * 2;
#pragma unroll
      for (int i = 0; i < HELD; ++i) scores[i] = i / 4 * 8 + i % 2 < keys ? scores[i] : -INFINITE;
    }
    float largest[4] = {scores[0], scores[1], scores[2], scores[3]}, levels[2];
#pragma unroll
    for (int i = 4; i < HELD; ++i) largest[i % 4] = fmaxf(largest[i % 4], scores[i]);
#pragma unroll
    for (int line = 0; line < 2; ++line) {
      float most = fmaxf(largest[2 * line], largest[2 * line + 1]);
      most = fmaxf(most, __shfl_xor_sync(~0u, most, 1));
      most = fmaxf(most, __shfl_xor_sync(~0u, most, 2));
      levels[line] = fmaxf(level[line], most * step.factor - OFFSET);
    }
    return {levels[0], levels[1]};
  }

  void weigh(float (&scores)[HELD], const Step& step, float2 raised) {
    const float levels[2] = {raised.x, raised.y};
    // The reciprocal of a power of two.
    const float ratio = scale * __int_as_float((254 << 23) - __float_as_int(step.v_scale));
    scale = step.v_scale;
#pragma unroll
    for (int line = 0; line < 2; ++line) {
      const float faded = power_of_two(level[line] - levels[line]);
      total[line] *= faded, fading[line] = faded * ratio, level[line] = levels[line];
    }
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      scores[i] = power_of_two(scores[i] * step.factor - levels[i / 2 % 2]);
      total[i / 2 % 2] += scores[i];
    }
    // The values' keys are in the order that makes a thread's own weights its part of the operand.
#pragma unroll
    for (int word = 0; word < HELD / 4; ++word) {
      const float* four = scores + word / 2 * 8 + word % 2 * 2;
      weights[word] = pack_pair(float8_e4m3fn{}, four[0], four[1]) | pack_pair(float8_e4m3fn{}, four[4], four[5]) << 16;
    }
  }

  void add(float (&product)[HELD]) {
    pin_all(product);
#pragma unroll
    for (int i = 0; i < HELD; ++i) sums[i] = sums[i] * fading[i / 2 % 2] + product[i];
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

void start_product(float (&product)[HELD], const unsigned (&weights)[HELD / 4], const Keys& keys) {
  const auto v = describe_rows(keys.start() + BOX_BYTES);
  begin_products();
  first_wgmma(product, weights, v);
#pragma unroll
  for (int depth = 32; depth < SIDE; depth += 32) wgmma(product, weights + depth / 8, v + depth / 16);
  commit_products();
}

inline void release(Barrier emptied) {
  if (threadIdx.x % 32 == 0) emptied.arrive();
}

inline void wait_for_next(Keys keys) {
  keys.advance();
  keys.filled().wait(keys.lap);
}

// The map of `v` orders its channels as the GEMM's does the weights, so a thread has eight neighbours at a time.
void store(const Arguments& a, const Softmax& softmax, int tile) {
  const int blocks = count_blocks(a.queries), head = tile / blocks;
#pragma unroll
  for (int line = 0; line < 2; ++line) {
    float total = softmax.total[line];
    total += __shfl_xor_sync(~0u, total, 1);
    total += __shfl_xor_sync(~0u, total, 2);
    const float factor = __fdividef(softmax.scale, total);
    const int query = tile % blocks * SIDE + threadIdx.x / 32 * 16 + line * 8 + threadIdx.x % 32 / 4;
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
  if (TURNS && group) give_turn(1);
  for (;; queries.advance(), keys.advance()) {
    queries.filled().wait(queries.lap);
    const Tile tile = notes.tiles[queries.stage];
    if (!tile.steps) break;
    const unsigned own = queries.start() + group * BOX_BYTES / 2;
    Softmax softmax;
    float scores[HELD], product[HELD];

    keys.filled().wait(keys.lap);
    const Step first = notes.steps[keys.stage];
    if (TURNS) wait_for_turn(1 + group);
    start_scores(scores, own, keys);
    if (TURNS) give_turn(2 - group);
    wait_for_products<0>();
    pin_all(scores);
    softmax.weigh(scores, first, softmax.raised(scores, first));
    if (tile.steps > 1) wait_for_next(keys);

#pragma unroll 1
    for (int left = tile.steps - 1; left; --left) {
      const Keys previous = keys;
      keys.advance();
      const Step step = notes.steps[keys.stage];
      pin_all(softmax.weights), pin_all(softmax.sums);
      if (TURNS) wait_for_turn(1 + group);
      start_scores(scores, own, keys);
      start_product(product, softmax.weights, previous);
      if (TURNS) give_turn(2 - group);
      wait_for_products<1>();
      pin_all(scores);
      float2 raised = softmax.raised(scores, step);
      pin(raised.x), pin(raised.y);
      // This branch also keeps ptxas from waiting for the product before it has worked on the scores.
      if (left > 1) wait_for_next(keys);
      wait_for_products<0>();
      release(previous.emptied());
      softmax.add(product);
      softmax.weigh(scores, step, raised);
    }

    release(queries.emptied());
    pin_all(softmax.weights);
    start_product(product, softmax.weights, keys);
    wait_for_products<0>();
    release(keys.emptied());
    softmax.add(product);
    store(a, softmax, tile.index);
  }
  if (TURNS && !group) wait_for_turn(1);
}

template <class Ring>
void prepare(Ring ring, unsigned stages) {
  if ((ring.stage = threadIdx.x) < stages) ring.filled().init(1), ring.emptied().init(LOADER / 32);
}

extern "C" __global__ void __launch_bounds__(LOADER + 128, 1) qinductor_attention(const __grid_constant__ Arguments a) {
  // The notes, and then each ring, start at a multiple of 1024 bytes, as swizzled rows need.
  extern __shared__ __align__(1024) char shared[];
  Notes& notes = *reinterpret_cast<Notes*>(shared);
  const Queries queries{static_cast<unsigned>(__cvta_generic_to_shared(shared)) + 1024};
  const Keys keys{queries.base + 2 * BOX_BYTES + 1024};
  prepare(queries, 2), prepare(keys, STAGES);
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
