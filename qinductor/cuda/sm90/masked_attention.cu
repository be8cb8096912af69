// `attend` on 16-bit heads under a mask of keys, on sm_90a.
//
// A block stays on its SM and walks over tiles of 128 queries. One thread loads the listed blocks of keys and
// values. Two warpgroups take turns to multiply, so that one's softmax runs under the other's products.
// The blocks of a cluster have neighbouring tiles of one head, and each loads its share of the keys for all.
#include "softmax.cuh"

struct Arguments {
  TensorMap q, k, v;
  Element* out;
  const int *kept, *biased;
  const float* bias;
  int heads, group, tiles, queries, key_blocks;  // a tile is that of a cluster
  int masks_a_sample, masks_a_head;              // from one to the next; 0 if they share a mask
  float factor;                                  // from a score to its logit, in doublings
};

// TMA swizzles rows of 128 bytes, so a block lies as one box for each 64 channels.
constexpr int BOX_BYTES = SIDE * 128, BOXES = HEAD / 64, STAGES = 2, RING_BYTES = STAGES * BOXES * BOX_BYTES + 1024;

using Ring = RingOf<STAGES, BOXES * BOX_BYTES>;

// What the loader tells of each stage.
struct Notes {
  int steps[STAGES];            // with the queries
  const float* biases[STAGES];  // with the keys, or null
};

struct Tile {
  int sample, head, first_query;

  Tile(const Arguments& a, int index) {
    const int each = (count_blocks(a.queries) + CLUSTER - 1) / CLUSTER;
    sample = index / each / a.heads, head = index / each % a.heads;
    first_query = (index % each * CLUSTER + blockIdx.x % CLUSTER) * SIDE;
  }
};

// The caller has waited for the stage.
template <int SHARERS>
void load_block(Ring& ring, const TensorMap& map, int token, int head, int sample) {
  const int share = blockIdx.x % SHARERS * (SIDE / SHARERS);
  ring.filled().expect(BOXES * BOX_BYTES);
#pragma unroll
  for (int box = 0; box < BOXES; ++box)
    load_box<SHARERS>(ring.start() + box * BOX_BYTES + share * 128, map, {box * 128, token + share, head, sample}, ring.filled());
  ring.advance();
}

void load_tiles(const Arguments& a, Ring queries, Ring keys, Ring values, Notes& notes) {
  for (int index = blockIdx.x / CLUSTER; index < a.tiles; index += gridDim.x / CLUSTER) {
    const Tile tile(a, index);
    const int mask = tile.sample * a.masks_a_sample + tile.head * a.masks_a_head, head = tile.head / a.group;
    const int *kept = a.kept + mask * (1 + a.key_blocks), *biased = a.biased + mask * (1 + a.key_blocks);
    const int plain = kept[0], steps = plain + biased[0];
    queries.emptied().wait(queries.lap ^ 1);
    notes.steps[queries.stage] = steps;
    load_block<1>(queries, a.q, tile.first_query, tile.head, tile.sample);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int number = step < plain ? kept[1 + step] : biased[1 + step - plain];
      keys.emptied().wait(keys.lap ^ 1);
      notes.biases[keys.stage] = step < plain ? nullptr : a.bias + (mask * a.key_blocks + number) * static_cast<long long>(SIDE);
      load_block<CLUSTER>(keys, a.k, number * SIDE, head, tile.sample);
      values.emptied().wait(values.lap ^ 1);
      load_block<CLUSTER>(values, a.v, number * SIDE, head, tile.sample);
    }
  }
}

// It starts as Triton's `one_faint_key`. A total is split among the four threads of a line.
struct Softmax {
  static constexpr float SLACK = 8;  // the doublings by which a score may pass its level, so that sums seldom fade
  float sums[HEAD / 2] = {}, total[2] = {0.25f, 0.25f}, level[2] = {-1e36f, -1e36f};
  float fading[2];
  unsigned weights[HELD / 2];

  // The scores become weights, in place. Its rare parts are loops, since ptxas would issue an `if` on every step.
  void weigh(float (&scores)[HELD], float factor, const float* bias) {
#pragma unroll 1
    for (; __any_sync(~0u, bias != nullptr); bias = nullptr, factor = 1) {
#pragma unroll
      for (int i = 0; i < HELD; ++i) scores[i] = fmaf(scores[i], factor, __ldg(bias + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2) * LOG2_E);
    }
    const float2 largest = largest_in_lines(scores, factor);
#pragma unroll
    for (int line = 0; line < 2; ++line) {
      const float before = level[line], own = line ? largest.y : largest.x;
      level[line] = own > before + SLACK ? own : before;
      fading[line] = power_of_two(before - level[line]);
      total[line] *= fading[line];
    }
    // Beside a huge level, the fma below would leave that level's rounding error in the exponent.
#pragma unroll 1
    for (; __any_sync(~0u, factor != 1 && fabsf(level[0]) + fabsf(level[1]) > 0x1p16f); factor = 1) {
#pragma unroll
      for (float& score : scores) score *= factor;
    }
#pragma unroll
    for (int i = 0; i < HELD; ++i) total[i / 2 % 2] += scores[i] = power_of_two(fmaf(scores[i], factor, -level[i / 2 % 2]));
  }

  // Once no product is under way. A thread's weights are its part of the next product's operand.
  void take(const float (&weighed)[HELD]) {
#pragma unroll
    for (int word = 0; word < HELD / 2; ++word) weights[word] = pack_pair(Element{}, weighed[2 * word], weighed[2 * word + 1]);
#pragma unroll 1
    for (; __any_sync(~0u, fminf(fading[0], fading[1]) < 1); fading[0] = fading[1] = 1) {
#pragma unroll
      for (int i = 0; i < HEAD / 2; ++i) sums[i] *= fading[i / 2 % 2];
    }
    pin_all(weights), pin_all(sums);
  }
};

void start_scores(float (&scores)[HELD], unsigned queries, const Ring& keys) {
  const auto q = describe_rows(queries), k = describe_rows(keys.start());
  begin_products();
  first_wgmma(scores, q, k);
#pragma unroll
  for (int depth = 32; depth < 2 * HEAD; depth += 32) {
    const int offset = depth / 128 * BOX_BYTES + depth % 128;
    wgmma(scores, q + offset / 16, k + offset / 16);
  }
  commit_products();
}

void start_product(Softmax& softmax, const Ring& values) {
  const auto v = describe_rows(values.start(), BOX_BYTES);
  begin_products();
#pragma unroll
  for (int key = 0; key < SIDE; key += 16) wgmma(softmax.sums, softmax.weights + key / 4, v + key * 128 / 16);
  commit_products();
}

template <int SHARERS>
void release(Ring& ring) {
  ring.emptied().release<SHARERS>();
  ring.advance();
}

void store(const Arguments& a, const Softmax& softmax, const Tile& tile) {
#pragma unroll
  for (int line = 0; line < 2; ++line) {
    float total = softmax.total[line];
    total += __shfl_xor_sync(~0u, total, 1);
    const float factor = __fdividef(1, total + __shfl_xor_sync(~0u, total, 2));
    const int query = tile.first_query + query_of(line);
    const long long row = (static_cast<long long>(tile.sample) * a.queries + query) * a.heads + tile.head;
    unsigned* pairs = reinterpret_cast<unsigned*>(a.out + row * HEAD) + threadIdx.x % 4;
    if (query < a.queries)
#pragma unroll
      for (int i = 2 * line; i < HEAD / 2; i += 4) pairs[i / 4 * 4] = pack_pair(Element{}, softmax.sums[i] * factor, softmax.sums[i + 1] * factor);
  }
}

// Each turn starts the scores of one block, and the product of the block before it.
void attend(const Arguments& a, Softmax& softmax, int steps, Ring& queries, Ring& keys, Ring& values, const Notes& notes, int group) {
  const unsigned own = queries.start() + group * BOX_BYTES / 2;
  float scores[HELD];
  keys.filled().wait(keys.lap);
  const float* bias = notes.biases[keys.stage];
  wait_for_turn(1 + group);
  start_scores(scores, own, keys);
  give_turn(2 - group);
  wait_for_products<0>();
  pin_all(scores);
  release<CLUSTER>(keys);
  softmax.weigh(scores, a.factor, bias);
  softmax.take(scores);
  if (steps > 1) keys.filled().wait(keys.lap);

#pragma unroll 1
  for (int left = steps - 1; left; --left) {
    bias = notes.biases[keys.stage];
    values.filled().wait(values.lap);
    wait_for_turn(1 + group);
    start_scores(scores, own, keys);
    start_product(softmax, values);
    give_turn(2 - group);
    wait_for_products<1>();
    pin_all(scores);
    release<CLUSTER>(keys);
    softmax.weigh(scores, a.factor, bias);
    pin_all(scores);
    // This branch also keeps ptxas from waiting for the product before it has worked on the scores.
    if (left > 1) keys.filled().wait(keys.lap);
    wait_for_products<0>();
    pin_all(softmax.sums);
    release<CLUSTER>(values);
    softmax.take(scores);
  }

  release<1>(queries);
  values.filled().wait(values.lap);
  start_product(softmax, values);
  wait_for_products<0>();
  pin_all(softmax.sums);
  release<CLUSTER>(values);
}

void compute_tiles(const Arguments& a, Ring queries, Ring keys, Ring values, const Notes& notes, int group) {
  if (group) give_turn(1);
  for (int index = blockIdx.x / CLUSTER; index < a.tiles; index += gridDim.x / CLUSTER) {
    Softmax softmax;
    queries.filled().wait(queries.lap);
    if (const int steps = __shfl_sync(~0u, notes.steps[queries.stage], 0)) attend(a, softmax, steps, queries, keys, values, notes, group);
    else release<1>(queries);
    store(a, softmax, Tile(a, index));
  }
  if (!group) wait_for_turn(1);
}

extern "C" __global__ void __cluster_dims__(CLUSTER) __launch_bounds__(LOADER + 128, 1)
    qinductor_masked_attention(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char shared[];
  const unsigned base = __cvta_generic_to_shared(shared);
  const Ring queries{base}, keys{base + RING_BYTES}, values{base + 2 * RING_BYTES};
  Notes& notes = *reinterpret_cast<Notes*>(shared + 3 * RING_BYTES);
  prepare(queries, STAGES), prepare(keys, STAGES, CLUSTER), prepare(values, STAGES, CLUSTER);
  publish_barriers();
  if (threadIdx.x == LOADER) prefetch(a.q), prefetch(a.k), prefetch(a.v);
  sync_cluster();
  follow_previous_kernel();

  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (group == 2) {
    shrink_registers<40>();
    if (threadIdx.x == LOADER) load_tiles(a, queries, keys, values, notes);
  } else {
    grow_registers<232>();
    compute_tiles(a, queries, keys, values, notes, group);
  }
  // A block's shared memory must outlast what the others do to it.
  sync_cluster();
}
