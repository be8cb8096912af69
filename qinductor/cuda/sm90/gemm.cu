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
// With a RANK, the factors of `low_rank` follow a tile's codes through the ring, for each of the LAYERS in it.
#include "codes.cuh"
#include "heads.cuh"
#include "hopper.cuh"
#include "prims.cuh"

struct Arguments {
  TensorMap x, w[WEIGHTS + 2 * (RANK > 0)];  // then `down` and `up`
  Operand operands[OPERANDS];
  int m, n, k, inner_size, band;
  int first_token, tokens;  // with HEAD_COUNT: where this stream starts, and the length of all
};

// Of the recipe: the operands of `rescale`; and `finish`, which runs the primitives after `low_rank` and stores
// the result. With HEAD_COUNT it keeps the result for `write_results`.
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

// The layers that have columns in a cluster's tiles. Its blocks share their loads, so each takes all of those.
struct Layers {
  static constexpr int STEPS = (2 * RANK - 1) / BLOCK_K + 1;  // for each of them
  int first, last;

  static int of(int row) {
    constexpr int starts[] = {LAYERS};
    int layer = -1;
#pragma unroll
    for (const int start : starts) layer += row >= start;
    return layer;
  }

  Layers(const Arguments& a, int left) {
    left -= TileScheduler::column_in_cluster() * COLUMNS;
    first = of(weight_row(a, left, 0)), last = of(weight_row(a, left + (CLUSTER_COLUMNS - 1) * COLUMNS, COLUMNS - 1));
  }

  int steps() const { return (last - first + 1) * STEPS; }
};

// `load_weights` is given a function that loads a box, and that box's row of the weights.
void load_stage(const Arguments& a, Ring& ring, const TensorMap& x, int k, int row, int left, auto load_weights) {
  const int x_share = TileScheduler::column_in_cluster() * (ROWS / CLUSTER_COLUMNS);
  const int w_share = TileScheduler::row_in_cluster() * (COLUMNS / CLUSTER_ROWS);
  const int same_rows = ((1 << CLUSTER) - 1) / ((1 << CLUSTER_ROWS) - 1) << TileScheduler::row_in_cluster();
  const int same_columns = ((1 << CLUSTER_ROWS) - 1) << TileScheduler::column_in_cluster() * CLUSTER_ROWS;
  ring.emptied().wait(ring.lap ^ 1);
  ring.filled().expect(STAGE_BYTES);
  load_box<CLUSTER_COLUMNS>(ring.start() + x_share * BLOCK_K, x, {k, row + x_share}, ring.filled(), same_rows);
#pragma unroll(WEIGHTS > 1 ? 1 : COLUMNS)  // the loader has no registers for the places of a stack's boxes
  for (int box = 0; box < COLUMNS / CLUSTER_ROWS; box += W_ROWS) {
    const auto load = [&](const TensorMap& w, int depth, int first) {
      load_box<CLUSTER_ROWS>(ring.start() + X_BYTES + (w_share + box) * BLOCK_K, w, {depth, 0, 0, 0, first / PIECE}, ring.filled(), same_columns);
    };
    load_weights(load, weight_row(a, left, w_share + box));
  }
  ring.advance();
}

void load_tiles(const Arguments& a, Ring ring) {
  const TileScheduler scheduler(a);
  for (int index = scheduler.first(); index < scheduler.count(); index += scheduler.stride()) {
    const int2 origin = scheduler.origin(index);
    const auto [sample, token] = start_of(a, origin.x);
    const int row = HEAD_COUNT ? sample * a.inner_size + token : origin.x, left = origin.y;
    for (int k = 0; k < a.k; k += BLOCK_K)
      load_stage(a, ring, a.x, k, row, left, [&](auto load, int first) {
        const auto [weight, own] = place_in_stack(first);
        load(a.w[weight], k, own);
      });
    if constexpr (RANK > 0) {
      const Layers layers(a, left);
#pragma unroll 1
      for (int step = 0; step < layers.steps(); ++step) {
        const int layer = layers.first + step / Layers::STEPS, k = step % Layers::STEPS * BLOCK_K;
        // The other layers' columns are read from past the edge, as zeros.
        load_stage(a, ring, a.w[WEIGHTS], layer * 2 * RANK + k, row, left,
                   [&](auto load, int first) { load(a.w[WEIGHTS + 1], k, Layers::of(first) == layer ? first : a.n); });
      }
    }
  }
}

void pin_all(auto& sums) {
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
auto& sum_at(auto& sums, int line, int piece, int i) { return sums[line / 2][piece * 16 + i / 2 * 4 + line % 2 * 2 + i % 2]; }

// `keep` is given the values of each line and piece.
void rescale(const Sums& sums, const Scales& scales, auto keep) {
#pragma unroll
  for (int piece = 0; piece < COLUMNS / PIECE; ++piece) {
    const int own = piece * 4 + threadIdx.x % 4;
    const Eight columns = unpack(scales.columns[own]), biases = unpack(scales.biases[own]);
#pragma unroll
    for (int line = 0; line < LINES; ++line) {
      const float row = scales.rows[line][threadIdx.x % 32 / 4];
      Eight values;
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = fmaf(sum_at(sums, line, piece, i) * row, columns[i], biases[i]);
      keep(line, piece, values);
    }
  }
}

// As `rescale`, and the tensor cores then add `down @ up.T` to the values where they are.
void rescale_and_add_terms(const Sums& sums, const Scales& scales, Ring& ring, int first_row, int steps, auto keep) {
  float totals[SLABS][COLUMNS / 2];
  rescale(sums, scales, [&](int line, int piece, const Eight& values) {
#pragma unroll
    for (int i = 0; i < 8; ++i) pin(sum_at(totals, line, piece, i) = values[i]);
  });
  __builtin_assume(steps > 0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    ring.filled().wait(ring.lap);
    const auto down = describe_rows(ring.start() + first_row * BLOCK_K), up = describe_rows(ring.start() + X_BYTES);
    begin_products();
#pragma unroll
    for (int k = 0; k < 2 * RANK && k < BLOCK_K; k += 32)
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab) terms::wgmma(totals[slab], down + (slab * 64 * BLOCK_K + k) / 16, up + k / 16);
    commit_products();
    wait_for_products<0>();
    ring.emptied().release<CLUSTER>();
  }
  pin_all(totals);
#pragma unroll
  for (int at = 0; at < LINES * COLUMNS / PIECE; ++at) {
    Eight values;
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = sum_at(totals, at % LINES, at / LINES, i);
    keep(at % LINES, at / LINES, values);
  }
}

using Products = Packed<Product>[LINES][COLUMNS / PIECE];

void run_epilogue(const Arguments& a, Products& products, Exchange& exchange, int top, int left) {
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

// A barrier's parity tells only two laps apart, so a consumer must have seen all its stages filled before it gives
// its turn. It can wait for so many stages of terms without releasing any.
constexpr int TERMS_AHEAD = 2;

void compute_tiles(const Arguments& a, Ring ring, Spare& spare, int group) {
  Scales& scales = spare.scales[threadIdx.x / 32];
  const TileScheduler scheduler(a);
  const int steps = (a.k + BLOCK_K - 1) / BLOCK_K;
  const int consumer = CONSUMERS > 1 ? group : 0, first_row = CONSUMERS > 1 ? 0 : group * OWN_ROWS;
  const auto count_terms = [&](int left) { return RANK ? Layers(a, left).steps() : 0; };
  const auto skip_tile = [&](int index) { ring.skip(steps + count_terms(scheduler.origin(index).y)); };
  if (consumer) skip_tile(scheduler.first());
  for (int index = scheduler.first() + consumer * scheduler.stride(); index < scheduler.count(); index += CONSUMERS * scheduler.stride()) {
    const bool is_followed = CONSUMERS > 1 && index + scheduler.stride() < scheduler.count();
    const auto [top, left] = scheduler.origin(index);
    fetch_scales(a, scales, top + first_row, left);
    Sums sums = {};
    pin_all(sums);
    if (CONSUMERS > 1 && index != scheduler.first()) wait_for_turn(1 + group);
    const Barrier last = start_products(sums, ring, first_row, steps);
    const int terms = count_terms(left);
    if (is_followed && terms <= TERMS_AHEAD) {
      Ring ahead = ring;
#pragma unroll 1
      for (int step = 0; step < terms; ++step, ahead.advance()) ahead.filled().wait(ahead.lap);
      give_turn(2 - group);
    }
    wait_for_products<0>();
    last.release<CLUSTER>();
    pin_all(sums);

    // The values are rounded as a layer's output is, which frees half the registers for the later primitives.
    Products products;
    const auto keep = [&](int line, int piece, const Eight& values) {
      products[line][piece] = pack<Product>(values);
      for (unsigned& word : products[line][piece].words) pin(word);
    };
    if constexpr (RANK > 0) rescale_and_add_terms(sums, scales, ring, first_row, terms, keep);
    else rescale(sums, scales, keep);
    if (is_followed && terms > TERMS_AHEAD) give_turn(2 - group);
    run_epilogue(a, products, spare.exchanges[group], top + first_row, left);
    if (CONSUMERS > 1 && (!RANK || is_followed)) skip_tile(index + scheduler.stride());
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
  if (threadIdx.x < sizeof a.w / sizeof *a.w) prefetch(a.w[threadIdx.x]);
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
