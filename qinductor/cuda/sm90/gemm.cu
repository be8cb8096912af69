// out = EPILOGUE(x @ w.T) for 8-bit x[m, k] and w[n, k], on sm_90a.
//
// A block stays on its SM and walks over tiles. One thread loads their operands into a ring of stages.
// Two consumer warpgroups take the tiles in turn (ping-pong): one's epilogue runs while the other multiplies.
// Or COOPERATIVE warpgroups are one consumer and share a larger tile, which loads less: that suits a long K.
// The blocks of a cluster have neighbouring tiles, and each loads its share of a common operand for all.
//
// With a HEAD_COUNT, that of a section in ops/heads.py, a tile is one block of one head and goes to attention.
// Each sample then starts a new tile, and `m` counts the rows that this skips.
//
// A GATED tile has the same columns of both halves of the weights, and writes one value for each two.
// The rows of `w` may be those of several WEIGHTS, which begin at STARTS.
#include "codes.cuh"
#include "heads.cuh"
#include "hopper.cuh"
#include "low_rank.cuh"
#include "prims.cuh"

struct Arguments {
  TensorMap x, w[WEIGHTS];
  Operand operands[OPERANDS];
  int m, n, k, inner_size, band;
  int first_token, tokens;  // with HEAD_COUNT: where this stream starts, and the length of all
};

// Of the recipe: the operands of `rescale`; `add_terms`, for `low_rank`; and `finish`, which runs the later
// primitives and stores the result. With HEAD_COUNT it keeps the result for `write_results`.
EPILOGUE

constexpr int BLOCK_K = 128;  // of a stage: the longest row that TMA can swizzle
constexpr int X_BYTES = ROWS * BLOCK_K, W_BYTES = COLUMNS * BLOCK_K, STAGE_BYTES = X_BYTES + W_BYTES;
constexpr int CLUSTER = CLUSTER_ROWS * CLUSTER_COLUMNS;
constexpr int CONSUMERS = GROUPS / COOPERATIVE, OWN_ROWS = ROWS / COOPERATIVE;
constexpr int SLABS = OWN_ROWS / 64;  // a wgmma takes 64 rows
constexpr int LOADER = 128 * GROUPS, LOADER_REGISTERS = 24, OWN_REGISTERS = (512 - LOADER_REGISTERS) / GROUPS / 8 * 8;

using Sums = Sum[SLABS][COLUMNS / 2];
using Ring = RingOf<STAGES, STAGE_BYTES>;  // a stage has x, then w

// Clusters go down a band of tiles before they go right, so those at work share much in L2.
struct TileScheduler {
  int down, across, band;  // in clusters

  TileScheduler(const Arguments& a)
      : down((a.m + ROWS * CLUSTER_ROWS - 1) / (ROWS * CLUSTER_ROWS)),
        across((a.n + COLUMNS * CLUSTER_COLUMNS - 1) / (COLUMNS * CLUSTER_COLUMNS)),
        band(a.band) {}

  static int first() { return blockIdx.x / CLUSTER; }
  static int stride() { return gridDim.x / CLUSTER; }
  static int row_in_cluster() { return blockIdx.x % CLUSTER_ROWS; }
  static int column_in_cluster() { return blockIdx.x % CLUSTER / CLUSTER_ROWS; }
  int count() const { return down * across; }

  // The first row and column of this block's tile.
  int2 origin(int index) const {
    const int top = index / (band * across) * band, height = min(band, down - top), within = index - top * across;
    return {((top + within % height) * CLUSTER_ROWS + row_in_cluster()) * ROWS,
            (within / height * CLUSTER_COLUMNS + column_in_cluster()) * COLUMNS};
  }
};

inline int count_blocks(int tokens) { return (tokens + SIDE - 1) / SIDE; }

// With HEAD_COUNT: the sample of a tile, and its first token.
int2 start_of(const Arguments& a, int top) {
  const unsigned padded = count_blocks(a.inner_size) * SIDE, sample = BATCHED ? top / padded : 0;
  return {static_cast<int>(sample), static_cast<int>(top - sample * padded)};
}

// The row of the weights behind a column of the tile that begins at `left`.
int weight_row(const Arguments& a, int left, int column) {
  if (!GATED) return left + column;
  return left / 2 + column % (COLUMNS / 2) + column / (COLUMNS / 2) * (a.n / 2);
}

// Which of the weights has a row, and its number there.
int2 place_in_stack(int row) {
  constexpr int starts[] = {STARTS};
  int2 place{0, row};
#pragma unroll
  for (int weight = 1; weight < WEIGHTS; ++weight)
    if (row >= starts[weight]) place = {weight, row - starts[weight]};
  return place;
}

void load_tiles(const Arguments& a, Ring ring) {
  const TileScheduler scheduler(a);
  const int x_share = scheduler.column_in_cluster() * (ROWS / CLUSTER_COLUMNS);
  const int w_share = scheduler.row_in_cluster() * (COLUMNS / CLUSTER_ROWS);
  const int same_rows = ((1 << CLUSTER) - 1) / ((1 << CLUSTER_ROWS) - 1) << scheduler.row_in_cluster();
  const int same_columns = ((1 << CLUSTER_ROWS) - 1) << scheduler.column_in_cluster() * CLUSTER_ROWS;
  for (int index = scheduler.first(); index < scheduler.count(); index += scheduler.stride()) {
    const auto [top, column] = scheduler.origin(index);
    const auto [sample, token] = start_of(a, top);
    const int row = HEAD_COUNT ? sample * a.inner_size + token : top;
    for (int k = 0; k < a.k; k += BLOCK_K, ring.advance()) {
      ring.emptied().wait(ring.lap ^ 1);
      ring.filled().expect(STAGE_BYTES);
      load_box<CLUSTER_COLUMNS>(ring.start() + x_share * BLOCK_K, a.x, {k, row + x_share}, ring.filled(), same_rows);
#pragma unroll
      for (int box = 0; box < COLUMNS / CLUSTER_ROWS; box += W_ROWS) {
        const auto [weight, first] = place_in_stack(weight_row(a, column, w_share + box));
        load_box<CLUSTER_ROWS>(ring.start() + X_BYTES + (w_share + box) * BLOCK_K, a.w[weight], {k, 0, 0, 0, first / PIECE}, ring.filled(), same_columns);
      }
    }
  }
}

void pin_all(Sums& sums) {
#pragma unroll
  for (int i = 0; i < SLABS * COLUMNS / 2; ++i) pin(sums[i / (COLUMNS / 2)][i % (COLUMNS / 2)]);
}

// Returns the last stage, whose products are still under way.
Barrier start_products(Sums& sums, Ring& ring, int first_row, int steps) {
  Barrier previous;
  __builtin_assume(steps > 0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    ring.filled().wait(ring.lap);
    const auto x = describe_rows(ring.start() + first_row * BLOCK_K), w = describe_rows(ring.start() + X_BYTES);
    begin_products();
#pragma unroll
    for (int k = 0; k < BLOCK_K; k += 32)
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab) wgmma(sums[slab], x + (slab * 64 * BLOCK_K + k) / 16, w + k / 16);
    commit_products();
    wait_for_products<1>();
    if (step) previous.release<CLUSTER>();
    previous = ring.emptied();
  }
  return previous;
}

constexpr int LINES = 2 * SLABS;

Place place_of(const Arguments& a, int line, int top, int start) {
  if (HEAD_COUNT) {
    const auto [sample, token] = start_of(a, top);
    return {sample, min(row_of(line, token), a.inner_size - 1), start, a.n, row_of(line, token) < a.inner_size};
  }
  const int wanted = row_of(line, top);
  const unsigned index = min(wanted, a.m - 1), outer = BATCHED ? index / a.inner_size : 0;
  return {static_cast<int>(outer), static_cast<int>(index - outer * a.inner_size), start, a.n, wanted < a.m};
}

// A warp's operands of `rescale`. They arrive under the products, when no register can be spared for them.
struct Scales {
  Packed<float> columns[COLUMNS / 8], biases[COLUMNS / 8];
  float rows[LINES][8];
};

void fetch_scales(const Arguments& a, Scales& scales, int top, int left) {
  const int lane = threadIdx.x % 32;
  const int own = lane / 4 * PIECE;
  const Place corner{0, 0, GATED ? weight_row(a, left, own) - own : left, a.n};
  __syncwarp();
  if (lane < COLUMNS / 8) {
    scales.columns[lane] = pack<float>(column_scale(a, corner)[lane / 4]);
    scales.biases[lane] = pack<float>(bias(a, corner)[lane / 4]);
  }
#pragma unroll
  for (int line = 0; line < LINES; ++line) scales.rows[line][lane / 4] = row_scale(a, place_of(a, line, top, left))[0][0];
  __syncwarp();
}

template <int COUNT>
void finish_block(const Arguments& a, const auto& lines, Exchange& exchange, int top, int left) {
  if constexpr (COUNT > 0) {
    const auto [sample, token] = start_of(a, top);
    const long long head = sample * COUNT + left / SIDE % COUNT;
    const int first = a.first_token + token;
    const long long index = head * count_blocks(a.tokens) + first / SIDE, first_row = head * a.tokens + first;
    write_results(a, left / SIDE / COUNT, Block<Product>{lines, exchange, a.inner_size - token, index, first_row});
  }
}

// In a line, wgmma gives a thread two columns out of every eight. The map of `w` orders the weights so that four
// such pairs are neighbours in the output, which can then be written 16 bytes at a time.
void run_epilogue(const Arguments& a, const Sums& sums, const Scales& scales, Exchange& exchange, int top, int left) {
  // `rescale` rounds as a layer's output is rounded, which frees half the registers for the later primitives.
  Packed<Product> products[LINES][COLUMNS / PIECE];
#pragma unroll
  for (int piece = 0; piece < COLUMNS / PIECE; ++piece) {
    const int own = piece * 4 + threadIdx.x % 4;
    const Eight columns = unpack(scales.columns[own]), biases = unpack(scales.biases[own]);
#pragma unroll
    for (int line = 0; line < LINES; ++line) {
      const float row = scales.rows[line][threadIdx.x % 32 / 4];
      Eight values;
#pragma unroll
      for (int i = 0; i < 8; ++i)
        values[i] = fmaf(sums[line / 2][piece * 16 + i / 2 * 4 + line % 2 * 2 + i % 2] * row, columns[i], biases[i]);
      products[line][piece] = pack<Product>(values);
      for (unsigned& word : products[line][piece].words) pin(word);
    }
  }

  // The branch also keeps the compiler from loading the factors of all pieces at once, for which it has no registers.
#pragma unroll
  for (int piece = 0; piece < COLUMNS / PIECE; ++piece)
    if (const int column = weight_row(a, left, piece * PIECE); column < a.n)
      add_terms(a, products, piece, column, [&](int line) { return place_of(a, line, top, left); });

#pragma unroll
  for (int line = 0; line < LINES; ++line) {
    // The branch also keeps the compiler from starting on a line while earlier work still needs the registers.
    if (line % 2 == 0 && top + line / 2 * 64 >= a.m) return;
#pragma unroll
    for (int first = 0; first < COLUMNS / PIECE / (1 + GATED); first += PIECES)
      finish(a, place_of(a, line, top, left / (1 + GATED) + first * PIECE), products[line] + first);
  }
  finish_block<HEAD_COUNT>(a, products, exchange, top, left);
}

struct Spare {  // the shared memory behind the ring
  Scales scales[4 * GROUPS];
  Exchange exchanges[GROUPS];  // only with HEAD_COUNT
};

void compute_tiles(const Arguments& a, Ring ring, Spare& spare, int group) {
  Scales& scales = spare.scales[threadIdx.x / 32];
  const TileScheduler scheduler(a);
  const int steps = (a.k + BLOCK_K - 1) / BLOCK_K;
  const int consumer = CONSUMERS > 1 ? group : 0, first_row = CONSUMERS > 1 ? 0 : group * OWN_ROWS;
  ring.skip(consumer * steps);
  for (int index = scheduler.first() + consumer * scheduler.stride(); index < scheduler.count(); index += CONSUMERS * scheduler.stride()) {
    const auto [top, left] = scheduler.origin(index);
    fetch_scales(a, scales, top + first_row, left);
    Sums sums = {};
    pin_all(sums);
    if (CONSUMERS > 1 && index != scheduler.first()) wait_for_turn(1 + group);
    const Barrier last = start_products(sums, ring, first_row, steps);
    if (CONSUMERS > 1 && index + scheduler.stride() < scheduler.count()) give_turn(2 - group);
    wait_for_products<0>();
    last.release<CLUSTER>();
    pin_all(sums);

    run_epilogue(a, sums, scales, spare.exchanges[group], top + first_row, left);
    ring.skip((CONSUMERS - 1) * steps);
  }
}

extern "C" __global__ void __cluster_dims__(CLUSTER) __launch_bounds__(LOADER + 128, 1)
    qinductor_gemm(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char shared[];
  const Ring ring{static_cast<unsigned>(__cvta_generic_to_shared(shared))};
  if (threadIdx.x < STAGES) {
    const Ring own{ring.base, threadIdx.x};
    own.filled().init(1);
    own.emptied().init(4 * COOPERATIVE * CLUSTER);
    publish_barriers();
  }
  if (threadIdx.x == LOADER) prefetch(a.x);
  if (threadIdx.x < WEIGHTS) prefetch(a.w[threadIdx.x]);
  sync_cluster();
  follow_previous_kernel();

  // The shuffle shows the compiler that the whole warp goes one way.
  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (group == GROUPS) {
    shrink_registers<LOADER_REGISTERS>();
    if (threadIdx.x == LOADER) load_tiles(a, ring);
  } else {
    grow_registers<OWN_REGISTERS>();
    compute_tiles(a, ring, *reinterpret_cast<Spare*>(shared + STAGES * (STAGE_BYTES + 16)), group);
  }
  // A block's shared memory must outlast what the others do to it.
  sync_cluster();
}
